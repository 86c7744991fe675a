//! One rank's threads and actors: how they are wired together, and how they end.

use crate::relay::keep_relaying;
use crate::shrink::FIRST_EPOCH;
use crate::threads::DataThreads;
use crate::{Addresses, OpenedRails, RailPlan, embeds_coordinator, log_without_blocking};
use actix::prelude::*;
use allrail_actor::{ActorThread, JobChange, PanicGuard, PendingCalls, Report};
use allrail_barrier::{Barrier, IsWaiting};
use allrail_coordinator::Coordinator;
use allrail_group::{Actors, ask};
use allrail_grpc::{Access, Authenticator, Peers};
use allrail_membership::{Leave, Locate, Membership, MembershipConfig};
use allrail_orders::OrderService;
use allrail_plane::DataPlane;
use allrail_proto::{Application, Contact};
use allrail_scheduler::{Drain, Scheduler};
use allrail_settings::{Config, Progress};
use allrail_status::inspector::{Inspector, InspectorConfig};
use allrail_telemetry::{Exporter, Recorder};
use allrail_topology::Topology;
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result, Timeout};
use allrail_wire::Token;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::watch;
use tonic::service::Routes;

/// One rank's threads and actors. Dropping the node closes it.
// The threads are dropped in the order of their fields, and the exporter after them.
pub struct Node {
    pub(crate) actors: Actors,
    pub(crate) peers: Arc<Peers>,
    pub(crate) inspector: Arc<Inspector>,
    /// What start-up is waiting for.
    pub(crate) waiting: watch::Receiver<String>,
    pub(crate) rails: OpenedRails,
    pub(crate) contact: Contact,
    pub(crate) token: Token,
    /// Set when start-up has ended. A rank that closes before then fails the others' start-up.
    pub(crate) topology: Option<Arc<Topology>>,
    pub(crate) data_threads: DataThreads,
    _scheduler_thread: ActorThread,
    /// Runs gRPC, membership, barriers and an embedded coordinator, and never moves data.
    pub(crate) control: ActorThread,
    pub(crate) exporter: Option<Arc<Exporter>>,
    coordinator: Arc<OnceLock<Coordinator>>,
    pub(crate) me: Member,
    /// The latest epoch on which a fixed job's survivors have agreed.
    pub(crate) epoch: u32,
    /// For each rank of a fixed job, the epoch in which its links began. Zero if it is excluded.
    pub(crate) join_epochs: Vec<u32>,
    /// Whether this rank has begun to compare its links with the other survivors', and not ended.
    pub(crate) is_shrinking: bool,
    close_timeout: Timeout,
    heartbeat_timeout: Duration,
    closed: bool,
}

impl Node {
    /// Binds this rank's ports and starts its actors. Nothing is sent yet.
    pub(crate) fn start(
        config: &Config,
        access: Access,
        addresses: Addresses,
        plan: RailPlan,
        application: Option<Application>,
    ) -> Result<Self> {
        let me = config.rank as Member;
        let size = config.world_size as u32;
        let is_elastic = application.is_some();
        let names = match is_elastic {
            true => MemberNames::elastic([(me, config.name.clone())]),
            false => MemberNames::RANKS,
        };
        check_descriptors(config, plan.sockets(), &names)?;
        let recorder = Arc::new(Recorder::new());
        let log = if config.progress == Progress::Off { drop } else { log_without_blocking };
        let exporter =
            Exporter::from_env(me, &names.one(me), size, recorder.clone(), log).map(Arc::new);
        let (rails, offers) = plan.open(config, &addresses, &access, &names)?;
        let mut data_plane = DataPlane::new(me, size, rails, recorder, names);
        data_plane.rail_spans = config.rail_spans && exporter.is_some();
        data_plane.set_timeout(config.timeout);
        let data_plane = Arc::new(data_plane);
        let pending_calls = <[PendingCalls; 2]>::default();
        let (host, pod) = allrail_telemetry::place();
        let host = pod.unwrap_or(host);
        let inspector_config = InspectorConfig {
            rank: me,
            world_size: size,
            host: host.clone(),
            writes_files: config.writes_files(),
            folder: config.records.clone(),
            log,
        };
        let inspector = Inspector::new(inspector_config, data_plane.clone(), pending_calls.clone());

        let cannot_listen =
            move |cause| Error::system(format_args!("listen on {}", addresses.listen), cause);
        let listener = allrail_grpc::listen(addresses.listen).map_err(cannot_listen)?;
        let port = listener.local_addr().map_err(cannot_listen)?.port();
        let address =
            SocketAddr::new(addresses.advertise, addresses.advertised_port.unwrap_or(port));
        // Behind a NAT its own addresses may lead peers to a stranger.
        let has_others = addresses.listen.ip().is_unspecified() && !addresses.is_translated;
        let others = offers.addresses.iter().filter(|ip| has_others && !ip.is_loopback());
        let others = others.map(|&ip| SocketAddr::new(ip, port).to_string()).collect();
        let incarnation = u64::from_le_bytes(allrail_wire::random()?);
        let contact = Contact { incarnation, address: address.to_string(), others, host };
        let membership_config = MembershipConfig {
            rank: me,
            world_size: size,
            contact: contact.clone(),
            application,
            startup_timeout: config.startup_timeout,
            names: data_plane.names.clone(),
            job_name: config.job.clone(),
            coordinator: config.coordinator.clone(),
            heartbeat_timeout: config.heartbeat_timeout,
        };

        let thread = |name| ActorThread::start(name, exporter.as_deref().map(Exporter::dispatch));
        let control = thread("control")?;
        let scheduler_thread = thread("sched")?;
        let peers = Arc::new(Peers::new(
            access.clone(),
            data_plane.round_trip.clone(),
            control.runtime().clone(),
        ));
        let order_service =
            OrderService::new(peers.clone(), data_plane.names.clone(), control.runtime().clone());
        let coordinator = Arc::new(OnceLock::new());
        let token = access.token.clone();
        let (progress, waiting) = watch::channel(String::new());
        let start_actors = {
            let config = config.clone();
            let peers = peers.clone();
            let coordinator = coordinator.clone();
            let rdma = offers.rdma.clone();
            let inspector = inspector.clone();
            let exporter = exporter.clone();
            let arbiter = scheduler_thread.arbiter().clone();
            async move || {
                let membership_context = Context::<Membership>::new();
                let barrier_context = Context::<Barrier>::new();
                let membership = membership_context.address();
                let barrier = barrier_context.address();
                let panic_guard =
                    make_panic_guard(data_plane.clone(), membership.clone(), barrier.clone());
                let timeout_source = data_plane.clone();
                barrier_context.run(Barrier::new(
                    (me, size),
                    data_plane.names.clone(),
                    peers.clone(),
                    membership.clone().recipient(),
                    move || timeout_source.timeout(),
                    pending_calls[0].clone(),
                    panic_guard.for_actor("barrier"),
                ));

                let (failed, mut failure) = watch::channel(false);
                let failure_inspector = inspector.clone();
                let wiring = allrail_scheduler::Wiring {
                    me,
                    peers: peers.clone(),
                    membership: membership.clone().recipient(),
                    on_failure: Box::new(move |error| {
                        exporter.iter().for_each(|exporter| exporter.set_failure(error));
                        failure_inspector.record(Some(error));
                        failed.send_replace(true);
                    }),
                    on_event: Box::new(log),
                    panic_guard: panic_guard.for_actor("scheduler"),
                };
                let scheduler = Scheduler::start_on(&arbiter, &data_plane, wiring);

                let locate = locator(&config, &access, addresses, coordinator);
                let subscribers = vec![scheduler.clone().recipient(), barrier.clone().recipient()];
                let wiring = allrail_membership::Wiring {
                    locate,
                    peers: peers.clone(),
                    subscribers,
                    progress,
                    warn: log,
                    pending_calls: pending_calls[1].clone(),
                    panic_guard,
                };
                membership_context.run(Membership::new(membership_config, wiring));

                let routes = Routes::new(allrail_membership::service(membership.clone()))
                    .add_service(allrail_grpc::tunnel_service(&peers))
                    .add_service(allrail_status::inspector::service(inspector.clone()))
                    .add_service(allrail_orders::service(order_service.clone()))
                    .add_service(allrail_barrier::service(barrier.clone()))
                    .add_service(allrail_scheduler::service(scheduler.clone()));
                let guard = Authenticator { access, incarnation: Some(incarnation) };
                actix::spawn(inspector.watch_for_stalls(peers.clone(), config.stall_warning));
                let health = allrail_grpc::serve(listener, guard, rdma.serve(routes, peers))
                    .map_err(cannot_listen)?;
                actix::spawn(async move {
                    let _ = failure.wait_for(|&failed| failed).await.map(drop);
                    health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
                });
                Ok(Actors {
                    data_plane,
                    scheduler,
                    membership,
                    barrier,
                    order_service,
                    progress: config.progress,
                    is_elastic,
                })
            }
        };
        Ok(Self {
            actors: control.run(start_actors)?,
            peers,
            inspector,
            waiting,
            rails: offers,
            contact,
            token,
            topology: None,
            data_threads: DataThreads::default(),
            _scheduler_thread: scheduler_thread,
            control,
            exporter,
            coordinator,
            me,
            epoch: FIRST_EPOCH,
            join_epochs: vec![FIRST_EPOCH; config.world_size],
            is_shrinking: false,
            close_timeout: config.close_timeout,
            heartbeat_timeout: config.heartbeat_timeout.time,
            closed: false,
        })
    }

    /// The names of all rails that this rank tried to open.
    pub fn planned_rails(&self) -> &[String] {
        &self.rails.planned
    }

    /// Leaves the job in good order if it can, and fails it if not.
    pub fn close(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) {
            return Ok(());
        }
        let Actors { data_plane, scheduler, membership, barrier, is_elastic, .. } =
            self.actors.clone();
        let limit = self.close_timeout;
        let me = self.me;
        let leave = async move || {
            let mut drained_at = None;
            if is_elastic {
                // Nothing needs draining. A committed step's data has arrived, and any other step
                // is discarded.
                return ask(&membership, Leave(Vec::new(), limit))().await;
            }
            // Drain again in each round, since peers go on sending meanwhile.
            loop {
                ask(&scheduler, Drain(limit))().await??;
                if !ask(&barrier, IsWaiting)().await? {
                    break;
                }
                let waited = drained_at.get_or_insert_with(Instant::now).elapsed();
                if waited >= limit.at(data_plane.round_trip.get()) {
                    let message = format!(
                        "rank {me} closed its communicator, and after {:?} a named barrier was still unfinished (ALLRAIL_CLOSE_TIMEOUT)",
                        limit.time
                    );
                    return Err(Error::blaming(ErrorKind::Aborted, &[me], message));
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            ask(&membership, Leave(data_plane.completed_calls(), limit))().await
        };
        let data_plane = &self.actors.data_plane;
        if let Err(error) = if self.topology.is_some() || is_elastic {
            self.control.run(leave)
        } else {
            Err(data_plane.names.left(self.me, "start-up"))
        } {
            data_plane.abort(error);
        }
        let health = data_plane.health();
        if let Some(error) = health.as_ref().err().filter(|_| !data_plane.can_move_frames()) {
            self.inspector.record(Some(error));
        }
        self.inspector.close();
        if let Some(topology) = self.topology.as_ref().filter(|_| data_plane.can_move_frames()) {
            data_plane.retire();
            let data_plane = data_plane.clone();
            let peers = self.peers.clone();
            let relay = keep_relaying(topology.dependents(), data_plane, peers, limit);
            let _ = self.control.run(async move || {
                relay.await;
                Ok(())
            });
        }
        data_plane.fail(Error::closed());
        // Another thread may have reached a barrier just as this one closed.
        self.actors
            .barrier
            .do_send(JobChange::Failed(health.clone().err().unwrap_or_else(Error::closed)));
        if let Some(coordinator) = self.coordinator.get() {
            keep_coordinator_up(&self.control, coordinator.clone(), limit, self.heartbeat_timeout);
        }
        health
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

/// Keeps an embedded coordinator running for the remaining ranks. They can do without it, but
/// notice a dead rank sooner with it.
pub(crate) fn keep_coordinator_up(
    thread: &ActorThread,
    mut coordinator: Coordinator,
    limit: Timeout,
    heartbeat_timeout: Duration,
) {
    let _ = thread.run(async move || {
        coordinator.linger(limit, heartbeat_timeout).await;
        Ok(())
    });
}

/// Fails early if the limit on file descriptors is too low. Running out later would look like peers
/// that never connected. `sockets` is the number of links to each peer.
fn check_descriptors(config: &Config, sockets: usize, names: &MemberNames) -> Result<()> {
    let seats = if embeds_coordinator(config) { config.world_size } else { 0 };
    let needed = (36 + seats + sockets * (4 + 4 * config.world_size.ilog2() as usize)) as u64;
    match rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        Some(limit) if limit < needed => {
            let message = format!(
                "{} needs {needed} file descriptors, but may open {limit}: raise `ulimit -n`",
                names.one(config.rank as Member)
            );
            Err(Error::blaming(ErrorKind::System, &[config.rank as Member], message))
        }
        _ => Ok(()),
    }
}

/// The guard that tells the other actors and all callers if an actor panics.
fn make_panic_guard(
    data_plane: Arc<DataPlane>,
    membership: Addr<Membership>,
    barrier: Addr<Barrier>,
) -> PanicGuard {
    let on_panic = move |error: Error| {
        membership.do_send(Report::new(error.clone(), 0));
        barrier.do_send(JobChange::Failed(error.clone()));
        data_plane.fail(error);
    };
    PanicGuard::new("membership", Arc::new(on_panic))
}

/// Returns the function that gives the membership actor the coordinator's address.
///
/// On rank 0, each call also tries to start the embedded coordinator, until the address can be
/// bound. Meanwhile rank 0 calls whichever process holds the address. That may be another
/// coordinator, which can say what is wrong.
fn locator(
    config: &Config,
    access: &Access,
    addresses: Addresses,
    running: Arc<OnceLock<Coordinator>>,
) -> Locate {
    let embeds = embeds_coordinator(config);
    let options = allrail_coordinator::Options {
        access: access.clone(),
        world_size: Some(config.world_size as u32),
        embedded: Some(config.job.clone()),
        state: None,
        log: |line| tracing::info!("{line}"),
    };
    Rc::new(move || {
        let start = || {
            let listener = allrail_grpc::listen(addresses.embedded);
            let listener = listener.map_err(|cause| {
                Error::system(format_args!("run it on {} in rank 0", addresses.embedded), cause)
            })?;
            Coordinator::start(listener, options.clone())
                .map(|coordinator| drop(running.set(coordinator)))
        };
        let problem = (embeds && running.get().is_none()).then(start).and_then(Result::err);
        (addresses.coordinator, problem.map(|problem| problem.to_string()))
    })
}
