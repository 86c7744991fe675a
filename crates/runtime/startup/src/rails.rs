//! Opens this rank's rails, and says what it offers to the others.

use crate::{Addresses, embeds_coordinator, ports, rdma};
use allrail_grpc::Access;
use allrail_proto::Offer;
use allrail_rail::Rail;
use allrail_rail_shm::ShmRail;
use allrail_rail_tcp::{Port, TcpRail};
use allrail_settings::{Config, PartialAddress, Transport, check_exposure};
use allrail_topology::Kind;
use allrail_types::{Error, MemberNames, Result};
use std::net::{IpAddr, SocketAddr};

/// The most rails of the user's own.
const MAX_CUSTOM: usize = 8;

/// A rank's rails before anything listens.
pub(crate) struct RailPlan {
    custom: Vec<Box<dyn Rail>>,
    rdma: rdma::RdmaPlan,
    ports: Vec<Port>,
}

/// What a rank knows of its rails once they listen.
#[derive(Default)]
pub(crate) struct OpenedRails {
    /// What each rail offers to the peers, in the order of the rails.
    pub offers: Vec<Offer>,
    /// The TCP rails' own addresses.
    pub addresses: Vec<IpAddr>,
    pub rdma: rdma::OpenedRdma,
    /// The [names](RailPlan::names) of all planned rails, even those that could not listen.
    pub planned: Vec<String>,
}

impl RailPlan {
    pub fn new(config: &Config, addresses: &Addresses, custom: Vec<Box<dyn Rail>>) -> Result<Self> {
        for (index, name) in custom.iter().map(|rail| rail.name()).enumerate() {
            if index == MAX_CUSTOM
                || Kind::of(name) != Kind::Custom
                || custom[..index].iter().any(|rail| rail.name() == name)
            {
                return Err(Error::invalid(format!(
                    "cannot add the rail {name:?}: there can be {MAX_CUSTOM}, with different names other than shm, rdma and tcp"
                )));
            }
        }
        if config.transport == Transport::Shm {
            return Ok(Self { custom, rdma: rdma::RdmaPlan::default(), ports: Vec::new() });
        }
        let devices = allrail_devices::devices()
            .map_err(|cause| Error::system("list the network devices", cause))?;
        let mut rail_settings = config.rail_settings()?;
        let rdma =
            rdma::RdmaPlan::new(config, &mut rail_settings, &devices, addresses.may_span_hosts)?;
        if config.transport == Transport::Rdma {
            return Ok(Self { custom, rdma, ports: Vec::new() });
        }
        let Addresses { route_source, may_span_hosts, .. } = *addresses;
        let ports = ports::choose(&rail_settings, &devices, route_source, may_span_hosts)?;
        let embeds = embeds_coordinator(config);
        if let Some(port) =
            ports.iter().find(|port| embeds && port.number == addresses.embedded.port())
        {
            return Err(Error::invalid(format!(
                "ALLRAIL_LISTEN gives port {} to the rail tcp:{}, but that is the coordinator's",
                port.number, port.name
            )));
        }
        for net in ports.iter().flat_map(|port| &port.addresses) {
            check_exposure(net.addr(), &config.token, config.insecure)?;
        }
        Ok(Self { custom, rdma, ports })
    }

    /// The names that the rails will have.
    pub fn names(&self, config: &Config) -> Vec<String> {
        let shm = shares_memory(config).then(|| "shm".to_owned());
        let custom = self.custom.iter().map(|rail| rail.name().to_owned());
        let tcp = self.ports.iter().map(|port| format!("tcp:{}", port.name));
        shm.into_iter().chain(custom).chain(self.rdma.names()).chain(tcp).collect()
    }

    /// How many links this rank may have to one peer, if each device has one connection.
    pub fn sockets(&self) -> usize {
        self.ports.iter().filter(|port| port.device.is_some()).count().max(1)
    }

    pub fn open(
        self,
        config: &Config,
        addresses: &Addresses,
        access: &Access,
        names: &MemberNames,
    ) -> Result<(Vec<Box<dyn Rail>>, OpenedRails)> {
        let rail_settings = config.rail_settings()?;
        let mut rails = Vec::<Box<dyn Rail>>::new();
        let mut all = OpenedRails { planned: self.names(config), ..OpenedRails::default() };
        if shares_memory(config) {
            match ShmRail::bind() {
                Ok(rail) => rails.push(Box::new(rail)),
                Err(cause) if config.transport == Transport::Shm => {
                    return Err(Error::system("use shared memory", cause));
                }
                Err(cause) => tracing::warn!(%cause, "no shared memory, so only TCP is offered"),
            }
        }
        rails.extend(self.custom);
        let queue_pairs = self.rdma.connections();
        all.rdma = self.rdma.open(config, names, &mut rails)?;
        let offer = |rail: &dyn Rail, connections| Offer {
            name: rail.name().into(),
            endpoints: rail.endpoints(),
            connections,
            gigabits: rail.hardware().gigabits,
            private_address: String::new(),
        };
        all.offers.extend(
            rails
                .iter()
                .map(|rail| offer(&**rail, queue_pairs.get(rail.name()).copied().unwrap_or(1))),
        );
        for port in self.ports {
            let rail = match TcpRail::bind(Port { tls: access.tls.clone(), ..port.clone() }) {
                Ok(rail) => rail,
                // Such as loopback in a network namespace that has not brought it up.
                Err(cause) if cause.kind() == std::io::ErrorKind::AddrNotAvailable => {
                    tracing::warn!(port.name, %cause, "a rail is left out");
                    continue;
                }
                Err(cause) => {
                    return Err(Error::system(
                        format_args!("listen on port {} of {}", port.number, port.name),
                        cause,
                    ));
                }
            };
            let connections =
                rail_settings.connections.of(&port.name).or(rail_settings.connections.shared);
            let mut offer = offer(&rail, connections.unwrap_or(1));
            if port.device.is_some() {
                let shared = rail_settings.listen.shared.and_then(|shared| shared.ip);
                let main =
                    shared.filter(|ip| !ip.is_unspecified()).unwrap_or(addresses.route_source);
                let is_main = port.addresses.iter().any(|net| net.addr() == main);
                let advertised = ports::rail_address(&rail_settings.advertise, &port.name, is_main);
                advertise(&mut offer, advertised);
            }
            all.addresses.extend(port.addresses.iter().map(|net| net.addr()));
            all.offers.push(offer);
            rails.push(Box::new(rail));
        }
        Ok((rails, all))
    }
}

fn shares_memory(config: &Config) -> bool {
    matches!(config.transport, Transport::Auto | Transport::Shm)
}

/// Rewrites the endpoints of `offer` to the `advertised` address and port. An address that is not
/// one of the rail's own, as behind a NAT, stands for the rail's first, and has no subnet.
fn advertise(offer: &mut Offer, advertised: PartialAddress) {
    let mut all: Vec<(SocketAddr, String)> = offer
        .endpoints
        .iter()
        .filter_map(|endpoint| {
            let (address, prefix) = endpoint.split_once('/')?;
            Some((address.parse().ok()?, prefix.to_owned()))
        })
        .collect();
    if let Some(ip) = advertised.ip {
        if all.iter().all(|(own, _)| own.ip() != ip) {
            offer.private_address = all[0].0.ip().to_string();
        }
        let foreign =
            (SocketAddr::new(ip, all[0].0.port()), ipnet::IpNet::from(ip).prefix_len().to_string());
        all = vec![all.into_iter().find(|(own, _)| own.ip() == ip).unwrap_or(foreign)];
    }
    let show = |(address, prefix): (SocketAddr, _)| {
        let port = advertised.port.unwrap_or(address.port());
        format!("{}/{prefix}", SocketAddr::new(address.ip(), port))
    };
    offer.endpoints = all.into_iter().map(show).collect();
}
