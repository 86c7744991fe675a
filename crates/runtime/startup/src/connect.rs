//! The connect phase of start-up: sets the paths to the peers, and opens the first links.

use crate::Startup;
use crate::threads::{DataThreads, ThreadPlan};
use allrail_actor::ActorThread;
use allrail_group::{RawGroup, ask};
use allrail_proto::Readiness;
use allrail_rail::Credentials;
use allrail_scheduler::{Connect, Listen, SetPaths, Timeouts};
use allrail_settings::Config;
use allrail_telemetry::Exporter;
use allrail_topology::Topology;
use allrail_types::{Member, Result, count};
use allrail_wire::Identity;
use std::collections::BTreeMap;
use std::sync::Arc;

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

    /// Makes the rails accept links. If this rank has spare `cores`, starts the threads that use them.
    pub(super) fn listen(&mut self, cores: usize) -> Result<()> {
        // The actors stay on the threads that the first epoch chose.
        if !std::mem::replace(&mut self.has_listened, true) {
            let plane = &self.node.actors.data_plane;
            let Config { rail_threads, workers, .. } = self.config;
            let plan = ThreadPlan::new(cores, plane.rail_names.len(), rail_threads, workers);
            let dispatch = self.node.exporter.as_deref().map(Exporter::dispatch);
            self.node.data_threads = DataThreads::start(plan, plane, dispatch)?;
        }
        let threads = &self.node.data_threads;
        let arbiters =
            |all: &[ActorThread]| all.iter().map(|thread| thread.arbiter().clone()).collect();
        let incarnations =
            self.node.peers.contacts().iter().map(|contact| contact.1.into()).collect();
        let me = Identity {
            member: self.config.rank as Member,
            incarnation: self.node.contact.incarnation,
        };
        let listen = Listen {
            core_supply: threads.core_supply(cores),
            credentials: Credentials {
                token: self.node.token.clone(),
                job: self.view.job,
                me,
                incarnations,
            },
            threads: arbiters(&threads.rails),
            workers: arbiters(&threads.workers),
        };
        self.run(ask(&self.actors().scheduler, listen))
    }
}
