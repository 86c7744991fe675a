//! Reads a rail's kind and addresses from the offer that its member publishes.

use allrail_proto::Offer;
use ipnet::IpNet;
use std::net::{IpAddr, SocketAddr};

/// The kinds of rail, best first. A pair of members uses only the best that works between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Shared memory.
    Shm = 0,
    /// A rail of the user's own. It pairs with one of the same name.
    Custom = 1,
    /// RoCE or InfiniBand.
    Rdma = 2,
    /// TCP.
    Tcp = 3,
}

impl Kind {
    /// The kind of the rail with this name.
    pub fn of(name: &str) -> Self {
        match name.split(':').next() {
            Some("shm") => Self::Shm,
            Some("rdma") => Self::Rdma,
            Some("tcp") => Self::Tcp,
            _ => Self::Custom,
        }
    }
}

/// A TCP or RDMA rail's addresses, each with its position among the endpoints.
pub fn subnets(offer: &Offer) -> impl Iterator<Item = (u32, IpNet)> + Clone {
    let read = |(index, endpoint): (u32, &String)| {
        let (address, bits) = endpoint.split_once('/')?;
        Some((
            index,
            IpNet::new(address.parse::<SocketAddr>().ok()?.ip(), bits.parse().ok()?).ok()?,
        ))
    };
    (0..).zip(&offer.endpoints).filter(|_| Kind::of(&offer.name) >= Kind::Rdma).filter_map(read)
}

pub fn is_link_local(net: &IpNet) -> bool {
    matches!(net.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}

pub fn is_loopback(offer: &Offer) -> bool {
    subnets(offer).any(|(_, net)| net.addr().is_loopback())
}
