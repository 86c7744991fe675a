//! This host's RDMA ports, as the kernel lists them. It needs no verbs library.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq)]
pub struct RdmaPort {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// Why the port cannot be used at present, if it cannot.
    pub problem: Option<String>,
    /// Whether the port is RoCE. If not, it is InfiniBand.
    pub ethernet: bool,
    /// The port's rate in Gbit/s.
    pub gbit: f32,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
    /// The port's folder in sysfs.
    pub folder: PathBuf,
}

/// One of a port's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// The index in the port's GID table, which can change when the link goes down.
    pub index: u8,
    /// The GID itself.
    pub ip: IpAddr,
    /// Whether the GID is for RoCE v2.
    pub v2: bool,
    /// The network device that has this address.
    pub netdev: Option<String>,
}

/// An entry of a port's table of InfiniBand partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionKey {
    /// The index in the table, which may differ between hosts.
    pub index: u16,
    /// The partition's number, and in the top bit whether the port is a full member.
    pub key: u16,
}

impl PartitionKey {
    const FULL: u16 = 0x8000;
    /// The one key of RoCE.
    const DEFAULT: Self = Self { index: 0, key: 0xffff };

    /// Whether ports with these keys can talk. Two limited members of a partition cannot.
    pub fn reaches(self, other: u16) -> bool {
        (self.key ^ other) & !Self::FULL == 0 && (self.key | other) & Self::FULL != 0
    }
}

/// Every port of every RDMA device, sorted by name.
pub fn rdma_ports() -> Vec<RdmaPort> {
    rdma_ports_in(Path::new("/sys/class/infiniband"))
}

fn rdma_ports_in(root: &Path) -> Vec<RdmaPort> {
    let mut all = Vec::new();
    for device in names(root) {
        let kind = read(&root.join(&device).join("node_type")).unwrap_or_default();
        for number in numbers(&root.join(&device).join("ports")) {
            let folder = root.join(&device).join(format!("ports/{number}"));
            let field = |name| read(&folder.join(name)).unwrap_or_default();
            let state = field("state");
            let gids = gids(&folder);
            let problem = if kind != "CA" {
                Some("is neither InfiniBand nor RoCE".into())
            } else if state != "ACTIVE" {
                Some(format!("is not active but {state}"))
            } else {
                gids.is_empty().then(|| "has no GID".into())
            };
            let ethernet = field("link_layer") == "Ethernet";
            let gbit = field("rate").split(' ').next().and_then(|rate| rate.parse().ok());
            let device = device.clone();
            let gbit = gbit.unwrap_or(0.0);
            all.push(RdmaPort { device, number, problem, ethernet, gbit, gids, folder });
        }
    }
    all
}

impl RdmaPort {
    /// The device's name, with the port's number unless that is 1.
    pub fn name(&self) -> String {
        match self.number {
            1 => self.device.clone(),
            number => format!("{}:{number}", self.device),
        }
    }

    /// The NUMA node of the port's device.
    pub fn numa_node(&self) -> Option<u32> {
        crate::numa::node_of(self.folder.ancestors().nth(2)?)
    }

    /// Chooses which of the `wanted` GIDs to offer to peers. For RoCE, these are the first IPv4
    /// address and the first routable IPv6 address of the newest RoCE version. Failing those, and
    /// for InfiniBand, it is the first GID.
    pub fn best_gids(&self, wanted: impl Fn(&Gid) -> bool) -> Vec<Gid> {
        let v2 = self.gids.iter().any(|gid| gid.v2);
        let first = |fits: fn(IpAddr) -> bool| {
            self.gids.iter().find(|gid| gid.v2 == v2 && wanted(gid) && fits(gid.ip)).cloned()
        };
        let routable =
            [first(|ip| ip.is_ipv4()), first(|ip| ip.is_ipv6() && !crate::is_link_local(ip))];
        let routable: Vec<_> = routable.into_iter().flatten().filter(|_| self.ethernet).collect();
        if routable.is_empty() { Vec::from_iter(first(|_| true)) } else { routable }
    }

    /// The port's key for the `wanted` partition, or else for any. The first key with full
    /// membership is preferred. RoCE has no partitions, and ignores `wanted`.
    pub fn partition_key(&self, wanted: Option<u16>) -> Option<PartitionKey> {
        if self.ethernet {
            return Some(PartitionKey::DEFAULT);
        }
        let entry = |index| {
            let text = read(&self.folder.join(format!("pkeys/{index}")))?;
            Some(PartitionKey {
                index,
                key: u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()?,
            })
        };
        let partition = |key| key & !PartitionKey::FULL;
        let mut keys = (0..=u16::MAX).map_while(entry).filter(|own| {
            // Partition 0 marks a free entry.
            partition(own.key) != 0 && wanted.is_none_or(|key| partition(key) == partition(own.key))
        });
        keys.clone().find(|own| own.key & PartitionKey::FULL != 0).or_else(|| keys.next())
    }

    /// The current index of `gid` in the port's table.
    pub fn index_of(&self, gid: &Gid) -> Option<u8> {
        let same = |now: &Gid| *now == Gid { index: now.index, ..gid.clone() };
        let moved = || gids(&self.folder).into_iter().find(same);
        entry(&self.folder, gid.index).filter(same).or_else(moved).map(|gid| gid.index)
    }
}

fn gids(folder: &Path) -> Vec<Gid> {
    numbers(&folder.join("gids")).into_iter().filter_map(|index| entry(folder, index)).collect()
}

fn entry(folder: &Path, index: u8) -> Option<Gid> {
    let field = |name| read(&folder.join(format!("{name}/{index}")));
    let ip: Ipv6Addr = field("gids")?.parse().ok()?;
    // InfiniBand shows a free entry as the subnet's prefix alone.
    (ip.to_bits() as u64 != 0).then(|| Gid {
        index,
        ip: ip.to_canonical(),
        v2: field("gid_attrs/types").is_some_and(|kind| kind.ends_with("v2")),
        netdev: field("gid_attrs/ndevs"),
    })
}

/// Reads a one-line file, and strips any leading number, as in `4: ACTIVE`.
fn read(path: &Path) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.rsplit(": ").next()?.trim().to_owned())
}

fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn numbers(folder: &Path) -> Vec<u8> {
    let mut numbers: Vec<_> = names(folder).iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gids_and_partition_keys_are_chosen_past_holes_and_found_again_when_they_move() {
        let root = std::env::temp_dir().join(format!("allrail-sysfs-{}", std::process::id()));
        let put = |path: String, text: &str| {
            std::fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), format!("{text}\n")).unwrap();
        };
        let gid = |port: &str, index: u8, ip: &str, kind: &str| {
            put(format!("{port}/gids/{index}"), ip);
            put(format!("{port}/gid_attrs/types/{index}"), kind);
        };
        for (device, kind, number, state, layer) in [
            ("efa", "7: unspecified", 1, "4: ACTIVE", "Unspecified"),
            ("ib", "1: CA", 1, "2: INIT", "InfiniBand"),
            ("ib", "1: CA", 2, "4: ACTIVE", "InfiniBand"),
            ("roce", "1: CA", 1, "4: ACTIVE", "Ethernet"),
        ] {
            put(format!("{device}/node_type"), kind);
            for (name, text) in
                [("state", state), ("link_layer", layer), ("rate", "2.5 Gb/sec (1X SDR)")]
            {
                put(format!("{device}/ports/{number}/{name}"), text);
            }
        }
        gid("ib/ports/2", 0, "fe80::9", "IB/RoCE v1");
        gid("ib/ports/2", 1, "fe80::", "IB/RoCE v1");
        for (index, ip, kind) in [
            (1, "fe80::1", "RoCE v2"),
            (2, "::", ""),
            (4, "0000:0000:0000:0000:0000:ffff:0a00:0005", "IB/RoCE v1"),
            (9, "fd00::5", "RoCE v2"),
            (11, "::ffff:10.0.0.5", "RoCE v2"),
            (100, "::ffff:10.1.0.5", "RoCE v2"),
        ] {
            gid("roce/ports/1", index, ip, kind);
        }
        let [efa, down, ib, roce] = &rdma_ports_in(&root)[..] else { panic!("not four ports") };
        assert_eq!(efa.problem.as_deref(), Some("is neither InfiniBand nor RoCE"));
        assert_eq!(down.problem.as_deref(), Some("is not active but INIT"));
        assert_eq!((&*ib.name(), ib.ethernet, ib.gbit, ib.gids.len()), ("ib:2", false, 2.5, 1));
        let best = |port: &RdmaPort, wanted: fn(&Gid) -> bool| {
            Vec::from_iter(port.best_gids(wanted).iter().map(|gid| gid.index))
        };
        assert_eq!(best(ib, |_| true), [0]);
        assert_eq!(best(roce, |_| true), [11, 9]);
        assert_eq!(best(roce, |gid| gid.ip == IpAddr::from([10, 1, 0, 5])), [100]);
        assert_eq!(best(roce, |gid| gid.index < 9), [1]);

        for (index, key) in
            ["0x7fff", "0x8000", "0x0005", "0x800b", "0x8005"].into_iter().enumerate()
        {
            put(format!("ib/ports/2/pkeys/{index}"), key);
        }
        let index = |wanted| ib.partition_key(wanted).map(|key| key.index);
        assert_eq!(
            [None, Some(5), Some(0xffff), Some(6)].map(index),
            [Some(3), Some(4), Some(0), None]
        );
        assert_eq!(roce.partition_key(Some(6)), Some(PartitionKey::DEFAULT));
        let limited = PartitionKey { index: 0, key: 5 };
        assert_eq!([0x8005, 5, 0x8006].map(|key| limited.reaches(key)), [true, false, false]);

        let chosen = &roce.best_gids(|_| true)[0];
        gid("roce/ports/1", 11, "::", "");
        assert_eq!(roce.index_of(chosen), None);
        gid("roce/ports/1", 2, "::ffff:10.0.0.5", "RoCE v2");
        assert_eq!(roce.index_of(chosen), Some(2));
        std::fs::remove_dir_all(root).unwrap();
    }
}
