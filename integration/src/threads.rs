//! Jobs whose ranks are threads of the test, on real rails.

use crate::TEST_TIMEOUT;
use allrail::{Communicator, Progress, Settings, Transport};
use allrail_actor::ActorThread;
use allrail_coordinator::{Coordinator, Options, Storage};
use allrail_grpc::Access;
use allrail_wire::Token;
use std::net::SocketAddr;
use std::panic::resume_unwind;

/// The transports that each select a single rail.
pub const RAILS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

type Adjust = Box<dyn Fn(usize, Settings) -> Settings + Sync>;

/// A standalone coordinator, and the settings of its ranks.
pub struct Job {
    /// Where the coordinator listens.
    pub address: SocketAddr,
    size: usize,
    adjust: Vec<Adjust>,
    _coordinator: ActorThread,
    _folder: tempfile::TempDir,
}

impl Job {
    /// The token of every such job.
    pub const TOKEN: &str = "test";

    /// A job of `size` ranks.
    pub fn new(size: usize) -> Self {
        let listener = allrail_grpc::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let options = Options {
            access: Access { token: Token::new(Self::TOKEN), tls: None },
            world_size: None,
            embedded: None,
            state: Some(Storage::File(folder.path().join("state"))),
            log: |_| {},
        };
        let thread = ActorThread::start("test", None).unwrap();
        thread.run(async move || Coordinator::start(listener, options)).unwrap();
        Self { address, size, adjust: Vec::new(), _coordinator: thread, _folder: folder }
    }

    /// Changes each rank's settings.
    pub fn with(mut self, adjust: impl Fn(usize, Settings) -> Settings + Sync + 'static) -> Self {
        self.adjust.push(Box::new(adjust));
        self
    }

    /// Uses only this rail.
    pub fn over(self, transport: Transport) -> Self {
        self.with(move |_, settings| settings.transport(transport))
    }

    /// The settings of `rank`.
    pub fn settings(&self, rank: usize) -> Settings {
        let settings = Settings::new()
            .rank(rank)
            .world_size(self.size)
            .coordinator(self.address.to_string())
            .standalone(true)
            .token(Self::TOKEN)
            .timeout(TEST_TIMEOUT)
            .startup_timeout(TEST_TIMEOUT)
            .progress(Progress::Off);
        self.adjust.iter().fold(settings, |settings, adjust| adjust(rank, settings))
    }

    /// Runs `body` for each rank on a thread of its own, and returns the results by rank.
    pub fn each<R: Send>(&self, body: impl Fn(usize, Settings) -> R + Sync) -> Vec<R> {
        std::thread::scope(|scope| {
            let body = &body;
            let spawn = |rank| {
                let settings = self.settings(rank);
                scope.spawn(move || body(rank, settings))
            };
            let threads = Vec::from_iter((0..self.size).map(spawn));
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
        })
    }

    /// Like [`Self::each`], but connects each rank first.
    pub fn run<R: Send>(&self, body: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
        self.each(|_, settings| body(Communicator::connect(settings).unwrap()))
    }
}
