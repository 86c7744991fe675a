//! The settings that choose rails, and that give a value to each.

use crate::parse::Parse;
use allrail_types::{Error, Result};
use ipnet::IpNet;
use std::net::{IpAddr, SocketAddr};
use wildmatch::WildMatch;

/// The name of the gRPC port in settings that give a value for each rail.
pub const CONTROL: &str = "control";
/// The most connections to one peer on one rail.
const MAX_CONNECTIONS: u32 = 16;

/// Selects some of a host's addresses or RDMA ports.
#[derive(Clone, Debug)]
pub enum Selector {
    /// The addresses of the devices whose names match.
    Name(WildMatch),
    /// The addresses in a subnet, which may be a single address.
    Subnet(IpNet),
    /// The RDMA ports whose names match, and no network device.
    Rdma(WildMatch),
}

impl Selector {
    /// Whether it selects `ip`, which is an address of `device`.
    pub fn matches(&self, device: &str, ip: IpAddr) -> bool {
        match self {
            Self::Name(pattern) => pattern.matches(device),
            Self::Subnet(subnet) => subnet.contains(&ip),
            Self::Rdma(_) => false,
        }
    }

    /// Whether it names this port of an RDMA device.
    pub fn names(&self, device: &str, port: u8) -> bool {
        let (Self::Name(pattern) | Self::Rdma(pattern)) = self else { return false };
        pattern.matches(device) || pattern.matches(&format!("{device}:{port}"))
    }
}

/// An address, a port or both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartialAddress {
    /// The address.
    pub ip: Option<IpAddr>,
    /// The port.
    pub port: Option<u16>,
}

/// A setting with a value for all rails, and overrides by rail name.
#[derive(Clone, Debug)]
pub struct PerRail<T> {
    /// The variable that it came from.
    pub variable: &'static str,
    /// The value for the rails that are not named.
    pub shared: Option<T>,
    /// The overrides, with names in lower case.
    pub named: Vec<(String, T)>,
}

impl<T: Copy> PerRail<T> {
    /// The override for `name`. It does not fall back to the shared value.
    pub fn of(&self, name: &str) -> Option<T> {
        self.named
            .iter()
            .find(|(given, _)| given.eq_ignore_ascii_case(name))
            .map(|&(_, value)| value)
    }
}

impl PerRail<PartialAddress> {
    /// The address and port for gRPC.
    pub fn control(&self) -> PartialAddress {
        let own = self.of(CONTROL).unwrap_or_default();
        let shared = self.shared.unwrap_or_default();
        PartialAddress { ip: own.ip.or(shared.ip), port: own.port.or(shared.port) }
    }
}

/// The parsed settings about rails.
#[derive(Clone, Debug)]
pub struct RailSettings {
    /// The rails to use, best first. Empty for all.
    pub include: Vec<Selector>,
    /// The rails not to use.
    pub exclude: Vec<Selector>,
    /// How many connections each rail has to a peer.
    pub connections: PerRail<u32>,
    /// Where each rail listens.
    pub listen: PerRail<PartialAddress>,
    /// The address that peers are given for each rail.
    pub advertise: PerRail<PartialAddress>,
    /// The GID of each RDMA rail.
    pub gids: PerRail<u8>,
    /// The partition of each InfiniBand rail.
    pub partition_keys: PerRail<u16>,
}

impl crate::Config {
    /// Where a host's first rank is to serve metrics. Port zero means any free port.
    pub fn metrics_address(&self) -> Result<Option<SocketAddr>> {
        let Some(text) = Some(self.metrics.trim()).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let has_port = text.parse::<IpAddr>().is_err();
        let PartialAddress { ip, port } = place(text)
            .ok()
            .filter(|_| has_port)
            .ok_or_else(|| refusal("ALLRAIL_METRICS", text, "expected :port or address:port"))?;
        Ok(Some(SocketAddr::new(ip.unwrap_or([0; 4].into()), port.unwrap_or(0))))
    }

    /// Reads the settings about rails.
    pub fn rail_settings(&self) -> Result<RailSettings> {
        let mut include = Vec::new();
        let mut exclude = Vec::new();
        // As in NCCL, a leading `^` excludes the whole list.
        let excludes_all = self.rails.trim_start().starts_with('^');
        for entry in entries(&self.rails) {
            let bare = entry.trim_start_matches(['^', '!', '-', ' ']);
            let selector = selector(bare).map_err(|why| refusal("ALLRAIL_RAILS", entry, &why))?;
            if excludes_all || bare != entry {
                exclude.push(selector)
            } else {
                include.push(selector)
            }
        }
        Ok(RailSettings {
            include,
            exclude,
            connections: per_rail("ALLRAIL_CONNECTIONS", &self.connections, connections)?,
            listen: per_rail("ALLRAIL_LISTEN", &self.listen, place)?,
            advertise: per_rail("ALLRAIL_ADVERTISE", &self.advertise, place)?,
            gids: per_rail("ALLRAIL_RDMA_GID", &self.rdma_gid, |text| {
                text.parse().map_err(|_| "expected a number from 0 to 255".into())
            })?,
            partition_keys: per_rail(
                "ALLRAIL_RDMA_PARTITION_KEY",
                &self.rdma_partition_key,
                partition_key,
            )?,
        })
    }
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', '\n']).map(str::trim).filter(|entry| !entry.is_empty())
}

fn refusal(variable: &str, entry: &str, why: &str) -> Error {
    Error::invalid(format!("{variable} has {entry:?}: {why}"))
}

/// Start-up shows a rail as `tcp:eth0`, so people type that too.
fn device(text: &str) -> String {
    let name = text.trim().to_lowercase();
    name.strip_prefix("tcp:").or(name.strip_prefix("rdma:")).unwrap_or(&name).to_owned()
}

fn selector(text: &str) -> Result<Selector, String> {
    let name = device(text);
    let address = Option::<IpAddr>::parse(&name).ok().flatten().map(IpNet::from);
    let has_port = name.split_once(':').is_some_and(|(device, port)| {
        device.starts_with(char::is_alphabetic) && port.parse::<u8>().is_ok()
    });
    let rdma = |name| Ok(Selector::Rdma(WildMatch::new_case_insensitive(name)));
    match name.parse().ok().or(address) {
        Some(subnet) => Ok(Selector::Subnet(subnet)),
        None if name == "rdma" => rdma("*"),
        None if has_port || text.to_lowercase().starts_with("rdma:") => rdma(&name),
        None if name.is_empty() || name.contains(['/', ':', '=', ' ', '\t']) => Err(
            "expected a device such as eth0 or ib*, an address or a subnet, with commas between"
                .into(),
        ),
        None => Ok(Selector::Name(WildMatch::new_case_insensitive(&name))),
    }
}

fn per_rail<T>(
    variable: &'static str,
    text: &str,
    read: fn(&str) -> Result<T, String>,
) -> Result<PerRail<T>> {
    let mut all = PerRail { variable, shared: None, named: Vec::new() };
    for entry in entries(text) {
        let (name, value) = entry
            .split_once('=')
            .map_or((None, entry), |(name, value)| (Some(device(name)), value));
        let value = read(value.trim()).map_err(|why| refusal(variable, entry, &why))?;
        match name {
            None if all.shared.is_none() => all.shared = Some(value),
            Some(name) if all.named.iter().all(|(given, _)| *given != name) => {
                all.named.push((name, value))
            }
            _ => {
                let why = "that is a second value for the same rails: write DEVICE=VALUE for each";
                return Err(refusal(variable, entry, why));
            }
        }
    }
    Ok(all)
}

fn partition_key(text: &str) -> Result<u16, String> {
    let key = u16::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16).ok();
    key.filter(|key| key & 0x7fff != 0).ok_or_else(|| {
        "expected a hexadecimal key such as 0x8001, of a partition other than 0".into()
    })
}

fn connections(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_CONNECTIONS).contains(count));
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_CONNECTIONS}"))
}

fn place(text: &str) -> Result<PartialAddress, String> {
    let both = text.parse::<SocketAddr>().ok().map(|both| (Some(both.ip()), Some(both.port())));
    let ip = || Option::<IpAddr>::parse(text).ok().map(|ip| (ip, None));
    let port =
        || text.strip_prefix(':').unwrap_or(text).parse().ok().map(|port| (None, Some(port)));
    let (ip, port) =
        both.or_else(ip).or_else(port).ok_or("expected an IP address, a :port or both")?;
    Ok(PartialAddress { ip, port: port.filter(|&port| port != 0) })
}
