//! Joining a job, and leaving it.

use crate::{Agreement, Group, Settings};
use allrail_actor::ActorThread;
use allrail_settings::{Config, Transport, check_timeout};
use allrail_startup::{Node, SharedCoordinator, Startup};
use allrail_types::{Error, Result};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// One rank's membership of a job. It dereferences to the [`Group`] of all ranks.
///
/// Dropping a communicator [closes](Self::close) it. A process may hold several, each of which is a
/// rank of its own.
pub struct Communicator {
    world: Group,
    /// The peer id of each rank. Empty if the job was joined by rank.
    ids: Arc<[u64]>,
    transport: Transport,
    /// `None` only during `drop`. The coordinator is dropped after the node.
    parts: Option<(Node, Option<Arc<SharedCoordinator>>)>,
}

impl Communicator {
    /// Joins the job that the environment describes.
    pub fn from_env() -> Result<Self> {
        Self::connect(Settings::new())
    }

    /// Joins a job, and returns once every rank is ready.
    pub fn connect(settings: Settings) -> Result<Self> {
        Self::admit(settings)?.connect()
    }

    /// The first half of [`connect`](Self::connect): returns once every rank has been admitted. The
    /// program then knows that all ranks have started. It can load its model, and call
    /// [`Admitted::connect`] afterwards.
    pub fn admit(settings: Settings) -> Result<Admitted> {
        Startup::admit(settings, Vec::new()).map(Admitted)
    }

    /// Joins a job of `nodes` processes that each hold one or more ranks, such as one for each
    /// device. Returns a communicator for each of this process's peer `ids`, in that order.
    ///
    /// The settings need no rank or world size. The coordinator orders the processes by their first
    /// id, and numbers the ranks. [`rank_of`](Self::rank_of) gives any peer's rank.
    pub fn connect_node(settings: Settings, nodes: usize, ids: &[u64]) -> Result<Vec<Self>> {
        if nodes == 0 || ids.is_empty() {
            return Err(Error::invalid(
                "a job needs at least one node, and a node at least one peer id",
            ));
        }
        let environment = allrail_settings::environment();
        let config = Config::resolve_node(settings.clone(), &environment)?;
        let settings = settings.job(config.job.clone());
        let (all, coordinator) = allrail_startup::assign_ranks(&config, nodes, ids)?;
        let all = Arc::<[u64]>::from(all);
        let coordinator = Arc::new(coordinator);
        let connect = |id| {
            let rank = rank_in(&all, id)?;
            let mut world =
                Self::connect(settings.clone().rank(rank).world_size(all.len()).standalone(true))?;
            world.ids = all.clone();
            world.parts.iter_mut().for_each(|parts| parts.1 = Some(coordinator.clone()));
            Ok(world)
        };
        std::thread::scope(|scope| {
            let start = |&id| std::thread::Builder::new().spawn_scoped(scope, move || connect(id));
            let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| {
                let outcome =
                    thread.map_err(|cause| Error::system("start a thread", cause))?.join();
                outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            ids.iter().map(start).collect::<Vec<_>>().into_iter().map(finish).collect()
        })
    }

    /// The rank of the peer with this `id`, for use as a root or in a message. Ids come from
    /// [`connect_node`](Self::connect_node). In any other job, each rank's id is its rank.
    pub fn rank_of(&self, id: u64) -> Result<usize> {
        if self.ids.is_empty() && id < self.size() as u64 {
            Ok(id as usize)
        } else {
            rank_in(&self.ids, id)
        }
    }

    /// Measures the links between all ranks, and returns the text of a [profile](Settings::profile)
    /// for later jobs. The running job is not tuned.
    ///
    /// Every rank must call it, and all must have the same transport. All get the same text. Other
    /// traffic spoils the measurements. The job may have at most 128 ranks.
    pub fn tune(&self) -> Result<String> {
        let (node, _) = self.parts.as_ref().ok_or_else(Error::closed)?;
        let profile =
            allrail_probe::run(&self.world.0, self.transport, node.planned_rails(), None)?;
        Ok(profile.to_string())
    }

    #[cfg(feature = "unstable")]
    pub(crate) fn node(&mut self) -> Result<&mut Node> {
        self.parts.as_mut().map(|(node, _)| node).ok_or_else(Error::closed)
    }

    /// Returns the first cause of the job's failure, or `Ok` if it has not failed.
    pub fn health(&self) -> Result<()> {
        self.world.0.data_plane().health()
    }

    /// Sets how long a call may wait for live peers. It also applies to calls that are already
    /// running. `None` means no limit.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.world.0.data_plane().set_timeout(
            timeout.into().map(|timeout| check_timeout("the timeout", timeout)).transpose()?,
        );
        Ok(())
    }

    /// Finishes the queued calls, waits until all that this rank sent has arrived, and leaves the
    /// job. On other ranks, only the calls that still need this rank fail. Returns the job's
    /// failure, if it had one.
    pub fn close(mut self) -> Result<()> {
        self.parts
            .as_mut()
            .filter(|_| !ActorThread::is_current())
            .map_or(Ok(()), |(node, _)| node.close())
    }
}

fn rank_in(ids: &[u64], id: u64) -> Result<usize> {
    ids.iter()
        .position(|&known| known == id)
        .ok_or_else(|| Error::invalid(format!("no peer of this job has the id {id}")))
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A buffer's destructor or a waker may drop the communicator on an actor's thread. Closing
        // waits for those threads, so it must run on another.
        if ActorThread::is_current() {
            let parts = self.parts.take();
            std::thread::spawn(move || drop(parts));
        }
    }
}

impl std::ops::Deref for Communicator {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.world
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.world.fmt(f)
    }
}

/// A rank of a job whose ranks have all been admitted, but have no links yet. It comes from
/// [`Communicator::admit`]. Dropping it makes the other ranks' start-up fail.
pub struct Admitted(pub(crate) Startup);

impl Admitted {
    /// This rank's number in the world.
    pub fn rank(&self) -> usize {
        self.0.config().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.config().world_size
    }

    /// [`Group::agree`] for the group of all ranks. An agreement needs no links, so it can be made
    /// before connecting.
    pub fn agree(&self, name: &str) -> Agreement {
        self.0.agreement(name)
    }

    /// Opens the links, and returns once every rank is ready.
    pub fn connect(self) -> Result<Communicator> {
        let transport = self.0.config().transport;
        let (node, world) = self.0.connect()?;
        Ok(Communicator {
            world: Group(world),
            ids: Arc::default(),
            transport,
            parts: Some((node, None)),
        })
    }
}

impl fmt::Debug for Admitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}, admitted", self.rank(), self.size())
    }
}
