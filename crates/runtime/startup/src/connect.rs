//! The connect phase of start-up: sets the paths to the peers, and opens the first links.

use crate::Startup;
use allrail_actor::ActorThread;
use allrail_engine::{EngineConfig, Limits};
use allrail_group::{RawGroup, ask};
use allrail_plane::CoreSupply;
use allrail_proto::Readiness;
use allrail_rail::Credentials;
use allrail_scheduler::{Connect, Listen, SetPaths, Timeouts};
use allrail_settings::{Config, RailThreads};
use allrail_telemetry::Exporter;
use allrail_topology::Topology;
use allrail_types::{Member, Result, count};
use allrail_wire::Identity;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// From this round trip on, the kernel's buffer limits a connection. A ring then gains from sending
/// in both directions.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(200);
/// Striping needs many short pieces in flight, so that each link can get its share.
const STRIPED_PIECE_BYTES: usize = 64 << 10;
const STRIPED_LANES: usize = 96;

/// Lets gRPC use the same relays as data.
struct TopologyRouting(Arc<Topology>);

impl allrail_grpc::Routing for TopologyRouting {
    fn relay_routes(&self, member: Member, attempt: u64) -> Vec<Vec<Member>> {
        self.0.relays(member, attempt)
    }

    fn is_verified(&self, ip: std::net::IpAddr) -> bool {
        self.0.leads_to(ip)
    }
}

impl Startup {
    /// Gives the paths to the peers to the engine, gRPC and the scheduler.
    pub(super) fn set_paths(&mut self, topology: &Arc<Topology>) -> Result<()> {
        self.configure(topology)?;
        let routing = Arc::new(TopologyRouting(topology.clone()));
        self.node.peers.set_routing(self.config.rank as Member, routing);
        let timeouts =
            Timeouts { link: self.config.link_timeout, heartbeat: self.config.heartbeat_timeout };
        let set_paths = SetPaths(topology.clone(), timeouts);
        self.run(ask(&self.actors().scheduler, set_paths))
    }

    /// Returns once every rank has its first links. The result lists the rails in use, for the log.
    pub(super) fn open_links(&mut self, group: &RawGroup) -> Result<String> {
        let connect = Connect {
            group: group.index(),
            epoch: self.view.epoch,
            timeout: self.config.startup_timeout,
            span: self.phase_span.clone(),
        };
        let links = self.run(ask(&self.actors().scheduler, connect))??;
        let mut totals = BTreeMap::<_, usize>::new();
        let all = self.exchange(&Readiness { links }, "finished connecting")?;
        for (rail, links) in all.into_iter().flat_map(|ready| ready.links) {
            *totals.entry(rail).or_default() += links as usize;
        }
        let topology = group.topology();
        let shape =
            if topology.hosts() > 2 { format!(" in a {}", topology.shape) } else { String::new() };
        self.reporter.end(&format!("{}{shape}", count(totals.values().sum(), "link")));
        let rails: Vec<_> = totals
            .iter()
            .map(|(rail, &links)| format!("{rail} ({})", count(links, "link")))
            .collect();
        Ok(if rails.is_empty() { "none needed".into() } else { rails.join(", ") })
    }

    /// Makes the rails accept links. With spare cores, each rail's actor gets a thread of its own.
    pub(super) fn listen(&mut self, core_supply: CoreSupply) -> Result<()> {
        let mut core_supply = match (self.config.rail_threads, core_supply) {
            (RailThreads::On, _) => CoreSupply::Spare,
            (RailThreads::Off, CoreSupply::Spare) => CoreSupply::Even,
            (_, core_supply) => core_supply,
        };
        let is_first = !std::mem::replace(&mut self.has_listened, true);
        if core_supply == CoreSupply::Spare && is_first {
            for name in &self.node.actors.data_plane.rail_names {
                let dispatch = self.node.exporter.as_deref().map(Exporter::dispatch);
                self.node.rail_threads.push(ActorThread::start(name, dispatch)?);
            }
        } else if core_supply == CoreSupply::Spare && self.node.rail_threads.is_empty() {
            // The rails' actors stay on the threads that the first epoch chose.
            core_supply = CoreSupply::Even;
        }
        let incarnations =
            self.node.peers.contacts().iter().map(|contact| contact.1.into()).collect();
        let me = Identity {
            member: self.config.rank as Member,
            incarnation: self.node.contact.incarnation,
        };
        let listen = Listen {
            core_supply,
            credentials: Credentials {
                token: self.node.token.clone(),
                job: self.view.job,
                me,
                incarnations,
            },
            threads: self.node.rail_threads.iter().map(|thread| thread.arbiter().clone()).collect(),
        };
        self.run(ask(&self.actors().scheduler, listen))
    }

    pub(super) fn engine_config(&self, topology: &Topology) -> EngineConfig {
        let Config { memory, inbox, world_size, strict, deterministic, .. } = self.config;
        let limits = Limits::new(memory.0, inbox.0, world_size as u32);
        let mut engine_config = EngineConfig {
            epoch: self.view.epoch,
            limits,
            strict,
            deterministic,
            ..EngineConfig::default()
        };
        engine_config.networks.across.hops = topology.hops;
        engine_config.networks.cores = self.shared_cores;
        // Behind a switch, both directions of a ring would compete for one port.
        engine_config.networks.across.one_way =
            topology.switched && topology.round_trip < LONG_ROUND_TRIP;
        if topology.striped {
            engine_config.networks.across.piece_bytes = STRIPED_PIECE_BYTES;
            engine_config.lanes = STRIPED_LANES;
        }
        engine_config
    }
}
