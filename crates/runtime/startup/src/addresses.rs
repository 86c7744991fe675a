//! Where the coordinator is, and where this rank serves gRPC.

use crate::progress::Reporter;
use allrail_actor::ActorThread;
use allrail_settings::{Config, RailSettings, check_exposure};
use allrail_types::{Backoff, Error, ErrorKind, Result};
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

/// How long the coordinator's addresses get to answer before its name is looked up again. Each
/// round gets a second more, up to `MAX_LIMIT`, for a slow network.
const FIRST_LIMIT: Duration = Duration::from_secs(1);
const MAX_LIMIT: Duration = Duration::from_secs(10);
/// The longest pause between rounds.
const MAX_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Addresses {
    /// Where this rank reaches the coordinator.
    pub coordinator: SocketAddr,
    /// Where an embedded coordinator listens.
    pub embedded: SocketAddr,
    /// This host's end of the route to the coordinator.
    pub route_source: IpAddr,
    /// Whether the job may have other hosts.
    pub may_span_hosts: bool,
    /// Where this rank's gRPC server listens.
    pub listen: SocketAddr,
    /// The address that peers are told. If it is unspecified, they use the address at which they
    /// reach the coordinator.
    pub advertise: IpAddr,
    /// The port that peers are told, if it differs from the port in `listen`.
    pub advertised_port: Option<u16>,
    /// Whether the advertised address is not this host's, as behind a NAT.
    pub is_translated: bool,
}

impl Addresses {
    /// Finds an address of the coordinator that this host can use.
    ///
    /// The coordinator's name may have several addresses, a stale one, or none yet. So this waits
    /// until one answers. If this process `may_host` the coordinator, an address of this host will
    /// also do.
    pub fn find(config: &Config, may_host: bool, reporter: &mut Reporter) -> Result<Self> {
        let rail_settings = config.rail_settings()?;
        let deadline = Instant::now() + config.startup_timeout;
        let mut round = 0;
        let mut backoff = Backoff::new(Duration::from_millis(10), MAX_PAUSE);
        loop {
            let cause = match Self::candidates(config, &rail_settings) {
                Ok(mut all) => {
                    all[0].check_exposure(config)?;
                    let is_here = |one: &&Self| may_host && is_local(one.embedded.ip());
                    if let Some(own) =
                        all.iter().find(is_here).or(all.first().filter(|_| !is_name(config)))
                    {
                        return own.check_exposure(config).map(|()| *own);
                    }
                    // A refusal from the first address cuts the others' time short, so rotate them.
                    let first = round as usize % all.len();
                    all.rotate_left(first);
                    let limit = MAX_LIMIT.min(FIRST_LIMIT * (round + 1));
                    let left = deadline.saturating_duration_since(Instant::now());
                    match first_to_answer(all, limit.min(left.max(MAX_PAUSE)))? {
                        Ok(found) => return found.check_exposure(config).map(|()| found),
                        Err(cause) => format!("the coordinator at {}: {cause}", config.coordinator),
                    }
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
            allrail_actor::interrupted()?;
            std::thread::sleep(backoff.pause());
            round += 1;
        }
    }

    fn check_exposure(&self, config: &Config) -> Result<()> {
        let exposed = if self.listen.ip().is_loopback() { self.embedded } else { self.listen };
        check_exposure(exposed.ip(), &config.token, config.insecure)
    }

    /// One candidate for each of the coordinator's addresses that has a route. Fails if there is
    /// none. They are sorted, so that the ranks of a host pick the same.
    fn candidates(config: &Config, rail_settings: &RailSettings) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        let mut cause = io::ErrorKind::NotFound.into();
        for address in BTreeSet::from_iter(config.coordinator.to_socket_addrs()?) {
            match Self::with_coordinator(address, config, rail_settings) {
                Ok(addresses) => all.push(addresses),
                Err(error) => cause = error,
            }
        }
        if all.is_empty() { Err(cause) } else { Ok(all) }
    }

    fn with_coordinator(
        coordinator: SocketAddr,
        config: &Config,
        rail_settings: &RailSettings,
    ) -> io::Result<Self> {
        let any: IpAddr = if coordinator.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let route_source = allrail_devices::source_for(coordinator.ip())?;
        // Debian resolves a host's own name to loopback, though the other hosts see its real
        // address. Listening on that address by default is safe only with a token.
        let own_name = is_name(config)
            && route_source.is_loopback()
            && (config.insecure || !config.token.reveal().is_empty());
        let listen = rail_settings.listen.control();
        let advertise = rail_settings.advertise.control();
        let may_span_hosts = own_name
            || !route_source.is_loopback()
            || listen.ip.is_some_and(|ip| !ip.is_loopback());
        let ip = listen.ip.unwrap_or(if may_span_hosts { any } else { route_source });
        // The coordinator listens on all addresses, so that ranks can fail over to another. Its own
        // address must still be this host's.
        let everywhere = (ip.is_unspecified() || own_name) && is_local(coordinator.ip());
        let is_translated = advertise.ip.is_some_and(|ip| !is_local(ip));
        // Behind a NAT, rank 0 cannot listen on its public address, and may not be able to reach
        // it.
        let is_published =
            is_translated && advertise.ip == Some(coordinator.ip()) && embeds_coordinator(config);
        let coordinator = match listen.ip.filter(|ip| !ip.is_unspecified()) {
            own if is_published => SocketAddr::new(own.unwrap_or(route_source), coordinator.port()),
            _ => coordinator,
        };
        let reachable = Some(ip).filter(|ip| !ip.is_unspecified());
        Ok(Self {
            coordinator,
            embedded: if everywhere {
                SocketAddr::new(any, coordinator.port())
            } else {
                coordinator
            },
            route_source,
            may_span_hosts,
            listen: SocketAddr::new(ip, listen.port.unwrap_or(0)),
            advertise: advertise.ip.or(reachable).unwrap_or(
                if may_span_hosts && route_source.is_loopback() { any } else { route_source },
            ),
            advertised_port: advertise.port,
            is_translated,
        })
    }
}

/// Whether this rank runs the job's coordinator.
pub(crate) fn embeds_coordinator(config: &Config) -> bool {
    config.rank == 0 && !config.standalone
}

/// Whether the coordinator is given by a name that could stand for any address.
fn is_name(config: &Config) -> bool {
    config.coordinator.parse::<SocketAddr>().is_err()
        && !config.coordinator.starts_with("localhost")
}

fn is_local(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// The candidate whose coordinator accepts a connection within `limit`. The outer error means that
/// the wait was interrupted.
fn first_to_answer(all: Vec<Addresses>, limit: Duration) -> Result<io::Result<Addresses>> {
    let dial = async move || {
        let others = all[1..].iter().map(|other| other.coordinator).collect();
        let stream = allrail_net::dial_first(all[0].coordinator, others);
        let stream = tokio::time::timeout(limit, stream).await;
        let stream = stream.unwrap_or_else(|_| Err(io::Error::other("it does not answer")));
        let find = |address| *all.iter().find(|one| one.coordinator == address).unwrap_or(&all[0]);
        Ok(stream.and_then(|stream| stream.peer_addr()).map(find))
    };
    ActorThread::start("host", None)?.run_watched(dial, allrail_actor::interrupted)
}
