//! Where the coordinator is, and where this rank serves gRPC.

use super::progress::Reporter;
use allrail_settings::{Cabling, Config, check_exposure};
use allrail_types::{Error, ErrorKind, Result};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Addresses {
    pub coordinator: SocketAddr,
    /// What rank 0 binds to run the coordinator.
    pub embed: SocketAddr,
    /// This host's end of the route to the coordinator.
    pub routed: IpAddr,
    /// Whether the job may have other hosts.
    pub outward: bool,
    pub listen: SocketAddr,
    /// Unspecified for "wherever you reach the coordinator".
    pub advertise: IpAddr,
    /// If it is not the one that is listened on.
    pub advertised_port: Option<u16>,
}

impl Addresses {
    /// Waits for the coordinator's name to resolve: a pod's does only once the pod is up.
    pub fn find(config: &Config, reporter: &mut Reporter) -> Result<Self> {
        let (cabling, deadline) = (config.cabling()?, Instant::now() + config.startup_timeout);
        loop {
            let cause = match Self::now(config, &cabling) {
                Ok(addresses) => {
                    let exposed = if addresses.listen.ip().is_loopback() {
                        addresses.embed
                    } else {
                        addresses.listen
                    };
                    return check_exposure(exposed.ip(), &config.token, config.insecure)
                        .map(|()| addresses);
                }
                Err(cause) => {
                    format!("a route to the coordinator at {}: {cause}", config.coordinator)
                }
            };
            if Instant::now() >= deadline {
                let message = format!(
                    "start-up timed out after {:?} without {cause} (ALLRAIL_STARTUP_TIMEOUT)",
                    config.startup_timeout
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            reporter.waiting(&format!("waiting for {cause}"));
            allrail_control::interrupted()?;
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    fn now(config: &Config, cabling: &Cabling) -> io::Result<Self> {
        // The least, so that every rank of a host picks the same.
        let coordinator =
            config.coordinator.to_socket_addrs()?.min().ok_or(io::ErrorKind::NotFound)?;
        let any: IpAddr = if coordinator.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let routed = allrail_net::source_for(coordinator.ip())?;
        // Debian resolves a host's own name to loopback, though the other hosts see its real
        // address. Only a token makes it safe to listen there unasked.
        let named = config.coordinator.parse::<SocketAddr>().is_err()
            && !config.coordinator.starts_with("localhost");
        let own_name =
            named && routed.is_loopback() && (config.insecure || !config.token.reveal().is_empty());
        let (listen, advertise) = (cabling.listen.control(), cabling.advertise.control());
        let outward =
            own_name || !routed.is_loopback() || listen.ip.is_some_and(|ip| !ip.is_loopback());
        let ip = listen.ip.unwrap_or(if outward { any } else { routed });
        // On all addresses, so that ranks can move to another. It must still be this host's.
        let everywhere =
            (ip.is_unspecified() || own_name) && UdpSocket::bind((coordinator.ip(), 0)).is_ok();
        let reachable = Some(ip).filter(|ip| !ip.is_unspecified());
        Ok(Self {
            coordinator,
            embed: if everywhere { SocketAddr::new(any, coordinator.port()) } else { coordinator },
            routed,
            outward,
            listen: SocketAddr::new(ip, listen.port.unwrap_or(0)),
            advertise: advertise.ip.or(reachable).unwrap_or(if outward && routed.is_loopback() {
                any
            } else {
                routed
            }),
            advertised_port: advertise.port,
        })
    }
}
