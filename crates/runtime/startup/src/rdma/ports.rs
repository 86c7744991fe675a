//! Turns a host's RDMA ports and the settings into its RDMA rails.

use allrail_devices::{Device, Gid, RdmaPort};
use allrail_settings::{PerRail, RailSettings, Selector};
use allrail_types::{Error, Result};

/// A port, and the GIDs that it is to offer, each with the length of its subnet's prefix.
pub struct ChosenPort {
    pub port: RdmaPort,
    #[cfg_attr(not(any(test, feature = "rdma")), expect(dead_code))]
    pub gids: Vec<(Gid, u8)>,
    /// The partition that the user has asked for.
    #[cfg_attr(not(feature = "rdma"), expect(dead_code))]
    pub partition: Option<u16>,
    /// How many queue pairs it is to have to each peer.
    pub connections: u32,
}

/// The entries of `ALLRAIL_RAILS` and `ALLRAIL_CONNECTIONS` that name RDMA devices.
pub struct RdmaSelectors {
    pub include: Vec<Selector>,
    exclude: Vec<Selector>,
    connections: PerRail<u32>,
}

impl RdmaSelectors {
    pub fn take(rail_settings: &mut RailSettings, ports: &[RdmaPort], devices: &[Device]) -> Self {
        let is_rdma = |selector: &mut Selector| {
            let is_netdev = devices.iter().any(|device| selector.names(&device.name, 0));
            matches!(selector, Selector::Rdma(_))
                || (!is_netdev
                    && ports.iter().any(|port| selector.names(&port.device, port.number)))
        };
        let take = |selectors: &mut Vec<Selector>| selectors.extract_if(.., is_rdma).collect();
        // A bare number is for TCP alone, since each queue pair locks memory.
        let PerRail { variable, named, .. } = &mut rail_settings.connections;
        let shared =
            named.extract_if(.., |(name, _)| name == "rdma").next().map(|(_, count)| count);
        let named =
            named.extract_if(.., |(name, _)| ports.iter().any(|port| is_called(port, name)));
        Self {
            connections: PerRail { variable, shared, named: named.collect() },
            include: take(&mut rail_settings.include),
            exclude: take(&mut rail_settings.exclude),
        }
    }

    pub fn exclude_all(&self) -> bool {
        self.exclude.iter().any(|selector| selector.names("", 0))
    }
}

/// Returns the chosen ports in order of preference, and what is wrong with other ports that were
/// wanted.
pub fn choose(
    rdma: &RdmaSelectors,
    rail_settings: &RailSettings,
    ports: &[RdmaPort],
    devices: &[Device],
) -> Result<(Vec<ChosenPort>, Vec<String>)> {
    check_names(&rail_settings.gids, ports)?;
    check_names(&rail_settings.partition_keys, ports)?;
    let mut ranked = Vec::new();
    let mut problems = Vec::new();
    if rdma
        .include
        .iter()
        .any(|selector| !ports.iter().any(|port| selector.names(&port.device, port.number)))
    {
        let all: Vec<_> = ports.iter().map(RdmaPort::name).collect();
        problems.push(format!("ALLRAIL_RAILS names a port that is not among [{}]", all.join(", ")));
    }
    for port in ports {
        let named = |selectors: &[Selector]| {
            selectors.iter().position(|selector| selector.names(&port.device, port.number))
        };
        let position = |selectors: &[Selector], gid: &Gid| {
            selectors
                .iter()
                .position(|selector| selector.matches(gid.netdev.as_deref().unwrap_or(""), gid.ip))
        };
        // Selectors for network devices also apply to RoCE on them, unless RDMA devices are named.
        let free = !port.ethernet || rail_settings.include.is_empty() || !rdma.include.is_empty();
        let wanted = |gid: &Gid| {
            !port.ethernet
                || (position(&rail_settings.exclude, gid).is_none()
                    && (free || position(&rail_settings.include, gid).is_some()))
        };
        let left_out = named(&rdma.exclude).is_some()
            || (!rdma.include.is_empty() && named(&rdma.include).is_none())
            || (!port.gids.is_empty() && !port.gids.iter().any(wanted));
        let forced = value_for(port, &rail_settings.gids);
        let gids = match forced {
            Some(index) => port.gids.iter().filter(|gid| gid.index == index).cloned().collect(),
            None => port.best_gids(wanted),
        };
        match (&port.problem, gids.first()) {
            _ if left_out => {}
            (Some(problem), _) => problems.push(format!("{} {problem}", port.name())),
            (None, None) => problems.push(match forced {
                Some(index) => {
                    format!("{} has no GID {index}, which ALLRAIL_RDMA_GID asks for", port.name())
                }
                None => format!("{} has no RoCE v2 GID that ALLRAIL_RAILS allows", port.name()),
            }),
            (None, Some(first)) => {
                let order = named(&rdma.include).or(position(&rail_settings.include, first));
                let gids = gids.iter().map(|gid| (gid.clone(), prefix(gid, devices)));
                let choice = ChosenPort {
                    port: port.clone(),
                    gids: gids.collect(),
                    partition: value_for(port, &rail_settings.partition_keys),
                    connections: value_for(port, &rdma.connections).unwrap_or(1),
                };
                ranked.push((order, choice));
            }
        }
    }
    ranked.sort_by(|(a, first), (b, second)| {
        a.cmp(b).then(second.port.gbit.total_cmp(&first.port.gbit))
    });
    Ok((ranked.into_iter().map(|(_, choice)| choice).collect(), problems))
}

fn is_called(port: &RdmaPort, name: &str) -> bool {
    let names = [port.name(), format!("{}:{}", port.device, port.number)];
    names.iter().any(|own| own.eq_ignore_ascii_case(name))
}

fn value_for<T: Copy>(port: &RdmaPort, setting: &PerRail<T>) -> Option<T> {
    let own = setting.named.iter().find(|(name, _)| is_called(port, name));
    own.map(|&(_, value)| value).or(setting.shared)
}

/// Refuses a setting for a port that this host lacks, unless it has no port at all.
fn check_names<T>(setting: &PerRail<T>, ports: &[RdmaPort]) -> Result<()> {
    let is_unknown = |(name, _): &&(String, T)| !ports.iter().any(|port| is_called(port, name));
    let Some((name, _)) = setting.named.iter().find(is_unknown).filter(|_| !ports.is_empty())
    else {
        return Ok(());
    };
    let all = Vec::from_iter(ports.iter().map(RdmaPort::name)).join(", ");
    Err(Error::invalid(format!("{} names {name:?}, but this host has {all}", setting.variable)))
}

fn prefix(gid: &Gid, devices: &[Device]) -> u8 {
    let own = devices.iter().flat_map(|device| &device.addresses).find(|net| net.addr() == gid.ip);
    own.map_or(if gid.ip.is_ipv4() { 32 } else { 64 }, |net| net.prefix_len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_settings::{Config, Settings};

    /// Each rail as `name index/prefix…`, then the problems, then how many entries are left for TCP.
    fn chosen(settings: Settings) -> Result<String> {
        let port = |device: &str, number, gbit, gids: &[(&str, &str)]| {
            let gid = |(index, &(ip, netdev)): (u8, &(&str, &str))| {
                let netdev = Some(netdev.to_owned()).filter(|name| !name.is_empty());
                Gid { index, ip: ip.parse().unwrap(), v2: netdev.is_some(), netdev }
            };
            let gids: Vec<_> = (0..).zip(gids).map(gid).collect();
            let problem = gids.is_empty().then(|| "is down".into());
            let ethernet = device != "ib";
            RdmaPort {
                device: device.into(),
                number,
                problem,
                ethernet,
                gbit,
                gids,
                folder: "".into(),
            }
        };
        let ports = [
            port("ib", 1, 100.0, &[]),
            port("ib", 2, 100.0, &[("fe80::9", "")]),
            port("r0", 1, 25.0, &[("fe80::1", "eth0"), ("10.0.0.5", "eth0")]),
            port(
                "r1",
                1,
                400.0,
                &[("fe80::2", "eth1"), ("10.1.0.5", "eth1"), ("10.2.0.5", "eth1.2")],
            ),
        ];
        let devices = [("eth0", "10.0.0.5/24"), ("eth1", "10.1.0.5/16")]
            .map(|(name, net)| Device { name: name.into(), addresses: vec![net.parse().unwrap()] });
        let mut rail_settings =
            Config::resolve(settings.rank(0).world_size(1), &Default::default())?
                .rail_settings()?;
        let rdma = RdmaSelectors::take(&mut rail_settings, &ports, &devices);
        let (choices, problems) = choose(&rdma, &rail_settings, &ports, &devices)?;
        let show = |ChosenPort { port, gids, .. }| {
            gids.iter().fold(port.name(), |all, (gid, bits)| format!("{all} {}/{bits}", gid.index))
        };
        let all: Vec<_> = choices.into_iter().map(show).chain(problems).collect();
        Ok(format!("{}, {}", all.join(", "), rail_settings.include.len()))
    }

    #[test]
    fn ports_are_chosen_by_their_own_names_or_by_their_network_devices() {
        for (rails, expected) in [
            ("", "r1 1/16, ib:2 0/64, r0 1/24, ib is down, 0"),
            (" RDMA:r0, ib:2, eth1", "r0 1/24, ib:2 0/64, 1"),
            (
                "r0,rdma:r9",
                "r0 1/24, ALLRAIL_RAILS names a port that is not among [ib, ib:2, r0, r1], 0",
            ),
            ("r*", "r1 1/16, r0 1/24, 0"),
            ("^eth0,ib", "r1 1/16, 0"),
            ("10.2.0.0/16,-rdma:ib", "r1 2/32, 1"),
        ] {
            assert_eq!(chosen(Settings::new().rails(rails)).unwrap(), expected, "{rails}");
        }
    }

    #[test]
    fn a_gid_can_be_forced_for_all_or_for_one() {
        let forced = |gid| chosen(Settings::new().rails("r*").rdma_gid(gid));
        assert_eq!(forced("0, R1:1 = 2").unwrap(), "r1 2/32, r0 0/64, 0");
        assert_eq!(
            forced("2").unwrap(),
            "r1 2/32, r0 has no GID 2, which ALLRAIL_RDMA_GID asks for, 0"
        );
        assert!(
            forced("r7=1").unwrap_err().to_string().ends_with("this host has ib, ib:2, r0, r1")
        );
    }
}
