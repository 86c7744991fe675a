//! Calls to the coordinator from a process that has no rank yet. A process with peer ids asks for
//! its ranks, and a new member of an elastic job asks for a seat.

use crate::Addresses;
use crate::progress::Reporter;
use allrail_actor::ActorThread;
use allrail_coordinator::{Coordinator, Options};
use allrail_grpc::{Access, Connection, MAX_RESPONSE_BYTES, describe, is_auth_failure};
use allrail_proto::Roll;
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_settings::Config;
use allrail_types::{Backoff, Error, ErrorKind, Result, Timeout};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use tonic::{Code, Response, Status};

pub(super) type Client = CoordinatorClient<Connection>;

/// The coordinator that a process with peer ids may run. The process's ranks share it. When the
/// last of them drops it, it stays up for a while for the other processes.
pub struct SharedCoordinator {
    coordinator: Option<Coordinator>,
    close_timeout: Timeout,
    heartbeat_timeout: Duration,
    thread: ActorThread,
}

impl Drop for SharedCoordinator {
    fn drop(&mut self) {
        if let Some(coordinator) = self.coordinator.take() {
            crate::node::keep_coordinator_up(
                &self.thread,
                coordinator,
                self.close_timeout,
                self.heartbeat_timeout,
            );
        }
    }
}

/// Asks the coordinator to number the ranks, and returns each rank's peer id. No process knows that
/// it has rank 0 yet, so whichever can bind the coordinator's address runs the coordinator.
pub fn assign_ranks(
    config: &Config,
    nodes: usize,
    ids: &[u64],
) -> Result<(Vec<u64>, SharedCoordinator)> {
    super::rdma::check(config)?;
    super::profile::open(config)?;
    let access = Access::from_settings(&config.token, config.tls.as_deref(), config.insecure)?;
    let mut reporter = Reporter::new(config);
    reporter.begin("admit");
    let addresses = Addresses::find(config, !config.standalone, &mut reporter)?;
    let mut shared = SharedCoordinator {
        coordinator: None,
        close_timeout: config.close_timeout,
        heartbeat_timeout: config.heartbeat_timeout.time,
        thread: ActorThread::start("host", None)?,
    };
    let SharedCoordinator { coordinator, thread, .. } = &mut shared;
    let try_to_host = || {
        let hosts = !config.standalone && coordinator.is_none();
        if let Some(listener) =
            hosts.then(|| allrail_grpc::listen(addresses.embedded)).and_then(Result::ok)
        {
            let log = |line: &str| tracing::info!("{line}");
            let options = Options {
                access: access.clone(),
                world_size: None,
                embedded: None,
                state: None,
                log,
            };
            *coordinator = Some(thread.run(async move || Coordinator::start(listener, options))?);
        }
        Ok(())
    };
    let roll = Roll {
        nodes: nodes.try_into().unwrap_or(u32::MAX),
        ids: ids.to_vec(),
        timeout_ms: 0,
        job_name: config.job.clone(),
        caller: u64::from_le_bytes(allrail_wire::random()?),
    };
    let assign = async move |mut client: Client, left: Duration| {
        client.assign(Roll { timeout_ms: left.as_millis() as u64, ..roll }).await
    };
    let request =
        CoordinatorRequest { config, access: &access, address: addresses.coordinator, thread };
    let ids = request.run(&mut reporter, "waiting for the other nodes", try_to_host, assign)?.ids;
    Ok((ids, shared))
}

/// A request to the coordinator from a process that has no rank yet.
pub(super) struct CoordinatorRequest<'a> {
    pub config: &'a Config,
    pub access: &'a Access,
    pub address: SocketAddr,
    pub thread: &'a ActorThread,
}

impl CoordinatorRequest<'_> {
    /// Calls `ask` until the coordinator answers or refuses, or start-up times out. `ask` is given
    /// the time that is left. `prepare` runs before each attempt.
    pub fn run<T: Send + 'static>(
        &self,
        reporter: &mut Reporter,
        waiting: &str,
        mut prepare: impl FnMut() -> Result<()>,
        ask: impl AsyncFnOnce(Client, Duration) -> Result<Response<T>, Status> + Clone + Send + 'static,
    ) -> Result<T> {
        let Config { coordinator, startup_timeout, .. } = self.config;
        let deadline = Instant::now() + *startup_timeout;
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(200));
        loop {
            prepare()?;
            let left = deadline.saturating_duration_since(Instant::now());
            let access = self.access.clone();
            let address = self.address;
            let ask = ask.clone();
            let attempt = async move || {
                let client =
                    CoordinatorClient::new(allrail_grpc::connect(vec![address], &access, None));
                let ask = ask(client.max_decoding_message_size(MAX_RESPONSE_BYTES), left);
                let answer = tokio::time::timeout(left + Duration::from_secs(1), ask).await;
                Ok(answer.unwrap_or_else(|_| Err(Status::unavailable("it does not answer"))))
            };
            let meanwhile = || {
                reporter.waiting(waiting);
                allrail_actor::interrupted()
            };
            let status = match self.thread.run_watched(attempt, meanwhile)? {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => status,
            };
            let problem = describe(&status);
            if is_auth_failure(&status)
                || matches!(status.code(), Code::FailedPrecondition | Code::OutOfRange)
            {
                let message =
                    format!("the coordinator at {coordinator} refused this process: {problem}");
                return Err(Error::new(ErrorKind::Refused, message));
            }
            if status.code() == Code::DeadlineExceeded || Instant::now() >= deadline {
                let message = format!(
                    "start-up timed out after {startup_timeout:?} at the coordinator at {coordinator}: {problem} (ALLRAIL_STARTUP_TIMEOUT)"
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            reporter.waiting(&format!("waiting for the coordinator at {coordinator}: {problem}"));
            allrail_actor::interrupted()?;
            std::thread::sleep(backoff.pause());
        }
    }
}
