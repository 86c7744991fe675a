//! Decides whether a rank uses RDMA, and says why if it does not.

mod ports;
#[cfg(feature = "rdma")]
mod verbs;

use allrail_devices::Device;
use allrail_grpc::Peers;
use allrail_proto::Placement;
use allrail_rail::{DialError, Rail};
use allrail_settings::{Config, RailSettings, Selector, Transport};
use allrail_topology::{Candidate, Kind};
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};
use ports::ChosenPort;
use std::collections::HashMap;
use std::sync::Arc;
use tonic::service::Routes;
#[cfg(feature = "rdma")]
pub use verbs::explain;

/// The most ports that a rank uses. Only those that open count: a container may see all of its
/// host's virtual functions, and be allowed just one.
const MAX_PORTS: usize = 16;

const NO_DEVICE: &str = "the host has no RDMA device";
const REBUILD: &str = "this build has no RDMA: build it with `--features rdma`, or the Python package with `MATURIN_PEP517_ARGS='--features extension,rdma' pip install .`";

/// A rank's RDMA rails before anything is opened.
#[derive(Default)]
pub(crate) struct RdmaPlan {
    choices: Vec<ChosenPort>,
    /// Why each other port was not chosen. Empty if the user has excluded them all.
    problems: Vec<String>,
    /// Whether it is an error to have no RDMA rail.
    required: bool,
}

/// What a rank knows of its RDMA rails once they are open.
#[derive(Clone, Default)]
pub(crate) struct OpenedRdma {
    /// Why the rank has no RDMA rail, if its user may expect one.
    pub why_none: String,
    /// Why some ports were left out, if the rank uses others.
    pub left_out: String,
    #[cfg(feature = "rdma")]
    exchange: allrail_rail_rdma::Exchange,
}

/// Refuses what this build cannot do.
pub(crate) fn check(config: &Config) -> Result<()> {
    let named = config
        .rail_settings()?
        .include
        .iter()
        .any(|selector| matches!(selector, Selector::Rdma(_)));
    if !cfg!(feature = "rdma") && (named || config.transport == Transport::Rdma) {
        return Err(Error::invalid(format!("RDMA is asked for, but {REBUILD}")));
    }
    Ok(())
}

impl RdmaPlan {
    /// Chooses the ports. This removes the entries that name RDMA devices from `rail_settings`.
    pub fn new(
        config: &Config,
        rail_settings: &mut RailSettings,
        devices: &[Device],
        may_span_hosts: bool,
    ) -> Result<Self> {
        let all = allrail_devices::rdma_ports();
        let selectors = ports::RdmaSelectors::take(rail_settings, &all, devices);
        let required = !selectors.include.is_empty() || config.transport == Transport::Rdma;
        let wanted = required || may_span_hosts || config.transport == Transport::Network;
        if !wanted || config.transport == Transport::Tcp || selectors.exclude_all() {
            return Ok(Self { required: config.transport == Transport::Rdma, ..Self::default() });
        }
        let (mut choices, mut problems) = ports::choose(&selectors, rail_settings, &all, devices)?;
        let obstacle = if !cfg!(feature = "rdma") {
            Some(REBUILD)
        } else {
            (config.tls.is_some() && !required)
                .then_some("ALLRAIL_TLS is set, and RDMA is not encrypted")
        };
        if let Some(obstacle) = obstacle {
            let first = std::mem::take(&mut choices).into_iter().next();
            problems = Vec::from_iter(
                first.map(|first| format!("the host has {}, but {obstacle}", first.port.name())),
            );
        } else if all.is_empty() {
            problems.push(NO_DEVICE.into());
        }
        Ok(Self { choices, problems, required })
    }

    /// The rails that a tuning profile lists.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.choices.iter().take(MAX_PORTS).map(rail_name)
    }

    /// How many links each rail is to have to a peer, by the rail's name.
    pub fn connections(&self) -> HashMap<String, u32> {
        self.choices.iter().map(|choice| (rail_name(choice), choice.connections)).collect()
    }

    /// Adds the rails that can be opened.
    #[cfg_attr(not(feature = "rdma"), expect(unused_mut, clippy::ptr_arg))]
    pub fn open(
        mut self,
        config: &Config,
        names: &MemberNames,
        rails: &mut Vec<Box<dyn Rail>>,
    ) -> Result<OpenedRdma> {
        let before = rails.len();
        let mut outcome = OpenedRdma::default();
        let idle = if self.required { 0 } else { self.problems.len() };
        #[cfg(feature = "rdma")]
        verbs::open(config, self.choices, &outcome.exchange, rails, &mut self.problems);
        let why = self.problems.join("; ");
        if rails.len() == before && self.required {
            let why = if why.is_empty() { "ALLRAIL_RAILS leaves it no port" } else { &why };
            let message = format!("{} cannot use RDMA: {why}", names.one(config.rank as Member));
            return Err(Error::blaming(ErrorKind::System, &[config.rank as Member], message));
        } else if rails.len() == before {
            outcome.why_none = why;
        } else if self.problems.len() > idle {
            // A port with no cable is nothing to warn of, unless RDMA was asked for.
            outcome.left_out = self.problems[idle..].join("; ");
        }
        Ok(outcome)
    }
}

fn rail_name(choice: &ChosenPort) -> String {
    format!("rdma:{}", choice.port.name())
}

impl OpenedRdma {
    /// Adds the service through which peers open links.
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
    pub fn serve(&self, routes: Routes, peers: Arc<Peers>) -> Routes {
        #[cfg(feature = "rdma")]
        let routes = routes.add_service(self.exchange.service(peers));
        routes
    }
}

/// The warning for a job that uses TCP where it might have used RDMA. By default, a job on plain
/// Ethernet gets none.
pub(crate) fn warning(
    names: &MemberNames,
    all: &[Placement],
    transport: Transport,
) -> Option<String> {
    let lacking: Vec<_> = (0..).zip(all).filter(|(_, own)| !own.without_rdma.is_empty()).collect();
    let has_rdma =
        |own: &Placement| own.rails.iter().any(|rail| Kind::of(&rail.name) == Kind::Rdma);
    let has_device =
        all.iter().any(has_rdma) || lacking.iter().any(|(_, own)| own.without_rdma != NO_DEVICE);
    let matters = |own: &Placement| {
        let is_elsewhere = |other: &Placement| !other.host.is_empty() && other.host != own.host;
        transport == Transport::Network || has_device && all.iter().any(is_elsewhere)
    };
    let (first, Placement { without_rdma, .. }) =
        lacking.first().filter(|first| matters(first.1))?;
    let ranks: Vec<Member> = lacking.iter().map(|&(rank, _)| rank).collect();
    Some(format!(
        "TCP stands in for RDMA on {}; on {}, {without_rdma}",
        names.many(&ranks),
        names.one(*first)
    ))
}

/// Explains the first peer to which all RDMA cables that `me` has `tried` failed. Empty if there is
/// no such peer.
pub(crate) fn problem(
    names: &MemberNames,
    me: Member,
    tried: &[(Candidate, Result<(), DialError>)],
    rails: &[String],
) -> String {
    let rail = |candidate: &Candidate| &rails[candidate.cable.rail as usize];
    let all = || tried.iter().filter(|(candidate, _)| Kind::of(rail(candidate)) == Kind::Rdma);
    let in_vain = all()
        .find(|(own, _)| all().all(|(other, outcome)| other.peer != own.peer || outcome.is_err()));
    let Some((candidate, Err(why))) = in_vain else { return String::new() };
    let Candidate { peer, endpoint, .. } = candidate;
    format!(
        "RDMA does not work between {}: from {} to {endpoint}: {why}",
        names.many(&[me.min(*peer), me.max(*peer)]),
        rail(candidate)
    )
}

/// Returns the `cause` of a failed registration unchanged. In a build without RDMA it comes from a
/// rail of the user's own, which gives its own reason.
#[cfg(not(feature = "rdma"))]
pub fn explain(cause: std::io::Error, _bytes: usize, _rails: &[String]) -> std::io::Error {
    cause
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_proto::Offer;

    #[test]
    fn hosts_are_warned_of_tcp_only_if_one_has_a_device() {
        let host = |host: &str, rail: &str, without_rdma: &str| Placement {
            host: host.into(),
            rails: vec![Offer { name: rail.into(), ..Offer::default() }],
            without_rdma: without_rdma.into(),
            ..Placement::default()
        };
        let beside = |rail, without_rdma| {
            let all = [host("a", "tcp:eth0", NO_DEVICE), host("b", rail, without_rdma)];
            warning(&MemberNames::RANKS, &all, Transport::Auto)
        };
        assert_eq!(beside("tcp:eth0", NO_DEVICE), None);
        assert_eq!(beside("tcp:eth0", ""), None);
        assert!(beside("tcp:eth0", "mlx5_0 is down").unwrap().contains("ranks 0 and 1"));
        assert_eq!(
            beside("rdma:mlx5_0", "").unwrap(),
            "TCP stands in for RDMA on rank 0; on rank 0, the host has no RDMA device"
        );
    }
}
