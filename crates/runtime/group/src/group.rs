//! A set of ranks, and the options of a handle to it.

use crate::{Actors, Agreement, RawCall};
use allrail_actor::{Clock, Signal, Waiter};
use allrail_barrier::{BarrierCall, ForgetGroup, WaitOutcome};
use allrail_engine::GroupIndex;
use allrail_plane::{DataPlane, Mode};
use allrail_topology::Topology;
use allrail_types::{
    Algorithm, Compression, Error, ErrorKind, Extents, GroupId, Member, Rank, Result,
};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A handle to ranks that make calls together. A clone is another handle to the same group.
#[derive(Clone)]
pub struct RawGroup {
    shared: Arc<Shared>,
    /// The options of all calls that are made through this handle.
    pub options: Options,
}

/// The options of a handle.
#[derive(Clone, Copy)]
pub struct Options {
    /// The algorithm for collectives.
    pub algorithm: Algorithm,
    /// The algorithms within and across hosts, if `algorithm` is hierarchical.
    pub levels: [Algorithm; 2],
    /// The compression of the calls that take one.
    pub compression: Compression,
    /// The shape that ranks compare in collectives, except in uneven ones.
    pub shape: Extents,
    /// A timeout in place of the communicator's.
    pub timeout: Option<Duration>,
    /// The index of the rail to which messages are pinned.
    pub rail: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            algorithm: Algorithm::Auto,
            levels: [Algorithm::Auto; 2],
            compression: Compression::None,
            shape: Extents::NONE,
            timeout: None,
            rail: None,
        }
    }
}

struct Shared {
    actors: Actors,
    topology: Arc<Topology>,
    index: GroupIndex,
    id: GroupId,
    epoch: u32,
    rank: usize,
    members: Vec<Member>,
    /// Counts the sub-groups with each list of members. The key is the id of the first such
    /// sub-group.
    children: Mutex<HashMap<GroupId, u64>>,
}

// A queued call holds a handle to its group, so all calls have finished by now.
impl Drop for Shared {
    fn drop(&mut self) {
        if self.index != GroupIndex::WORLD {
            self.actors.data_plane.remove_group(self.index);
            self.actors.barrier.do_send(ForgetGroup(self.id));
        }
    }
}

impl RawGroup {
    /// The group `id` of these `members`, in which this member has `rank`.
    pub fn new(
        actors: Actors,
        topology: Arc<Topology>,
        (id, epoch): (GroupId, u32),
        rank: usize,
        members: Vec<Member>,
    ) -> Self {
        let index = match id {
            GroupId::WORLD => GroupIndex::WORLD,
            _ => actors.data_plane.add_group(id, epoch, rank as Rank, members.clone()),
        };
        let children = Mutex::default();
        let shared = Shared { actors, topology, index, id, epoch, rank, members, children };
        Self { shared: Arc::new(shared), options: Options::default() }
    }

    /// This rank's position in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.shared.members.len()
    }

    /// Makes `call`, and returns when it has finished.
    #[inline(always)]
    pub fn call(&self, call: RawCall<'_>) -> Result<()> {
        // SAFETY: `call` borrows its memory until this function returns.
        unsafe { self.data_plane().call(&self.prepare(call)?) }
    }

    /// Like [`call`](Self::call), but an interrupt of the calling thread ends it, by
    /// [interrupting](Self::interrupt) the job.
    pub fn call_until_interrupted(&self, call: RawCall<'_>) -> Result<()> {
        let data_plane = self.data_plane();
        let request = self.prepare(call)?;
        // SAFETY: `call` borrows its memory, and this function returns only once the call has ended.
        let started = unsafe { data_plane.start(&request, Mode::Blocking, Arc::<Signal>::default) };
        let Some(signal) = started? else { return Ok(()) };
        loop {
            match data_plane.wait(&signal, Some(Instant::now() + Clock::TICK)) {
                Some(outcome) => return outcome,
                None => {
                    let interrupt = allrail_actor::interrupted().err();
                    interrupt.into_iter().for_each(|error| self.interrupt(&error.to_string()));
                }
            }
        }
    }

    /// Makes a group of the listed `ranks` of this group, with the default options.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let Shared { actors, topology, id, epoch, members, children, .. } = &*self.shared;
        actors.data_plane.check_epoch(*epoch)?;
        let refuse = |reason| Error::invalid(format!("cannot make a sub-group: {reason}"));
        let mut unused: Vec<_> = members.iter().copied().map(Some).collect();
        let member = |&rank: &usize| match unused.get_mut(rank) {
            Some(member) => {
                member.take().ok_or_else(|| refuse(format!("rank {rank} is given twice")))
            }
            None => Err(refuse(format!("a group of {} has no rank {rank}", members.len()))),
        };
        let members = ranks.iter().map(member).collect::<Result<Vec<_>>>()?;
        let rank = ranks.iter().position(|&rank| rank == self.rank());
        let rank = rank.ok_or_else(|| {
            refuse(format!("this is rank {}, which is not in the list", self.rank()))
        })?;
        let uses = *children
            .lock()
            .entry(id.child(&members, 0))
            .and_modify(|uses| *uses += 1)
            .or_default();
        Ok(Self::new(
            actors.clone(),
            topology.clone(),
            (id.child(&members, uses), *epoch),
            rank,
            members,
        ))
    }

    /// Begins an agreement called `name`.
    pub fn agree(&self, name: &str) -> Agreement {
        Agreement::new(self.shared.actors.clone(), self.barrier_call(name))
    }

    /// Ends the job, and blames this rank.
    pub fn abort(&self, reason: &str) {
        let me = self.shared.members[self.rank()];
        let data_plane = self.data_plane();
        data_plane.abort(data_plane.names.blame(
            ErrorKind::Aborted,
            me,
            format_args!("aborted: {reason}"),
        ));
    }

    /// This rank's rails, best first.
    pub fn rails(&self) -> &[String] {
        &self.data_plane().rail_names
    }

    /// For each rank of the group, its rank in the world, or its seat in an elastic job.
    pub fn members(&self) -> &[Member] {
        &self.shared.members
    }

    /// This rank's actors.
    pub fn actors(&self) -> &Actors {
        &self.shared.actors
    }

    /// Fails if the job or this group's epoch has ended.
    pub fn check_epoch(&self) -> Result<()> {
        self.data_plane().check_epoch(self.shared.epoch)
    }

    /// The hosts and the cables between them.
    pub fn topology(&self) -> &Arc<Topology> {
        &self.shared.topology
    }

    /// The rail of `rank` at the other end of this rank's `rail`. `None` if messages to `rank`
    /// cannot be pinned to `rail`.
    pub fn peer_rail(&self, rank: usize, rail: usize) -> Option<usize> {
        let topology = &self.shared.topology;
        if rank == self.rank() {
            Some(rail)
        } else {
            topology.peer_rail(self.shared.members[rank], rail)
        }
    }

    fn barrier_call(&self, name: &str) -> BarrierCall {
        let Shared { id, epoch, members, .. } = &*self.shared;
        let timeout = self.options.timeout;
        let members = members.clone();
        let name = name.to_owned();
        BarrierCall { group: *id, epoch: *epoch, members, name, value: Vec::new(), timeout }
    }

    /// Enters the barrier called `name`. `waiter` is signalled when all ranks have.
    pub fn enter_named_barrier(&self, name: &str, waiter: Arc<dyn Waiter>) -> Result<()> {
        let done = WaitOutcome { waiter, values: Arc::default() };
        self.check_epoch().map(|()| self.shared.actors.enter_barrier(self.barrier_call(name), done))
    }

    /// In an elastic job, takes this member out. In a fixed job, aborts the job.
    pub fn interrupt(&self, reason: &str) {
        if self.shared.actors.is_elastic {
            self.data_plane().abort(Error::new(ErrorKind::System, reason));
        } else {
            self.abort(reason);
        }
    }

    /// The engine and the rails.
    #[inline]
    pub fn data_plane(&self) -> &Arc<DataPlane> {
        &self.shared.actors.data_plane
    }

    /// The group's index in the engine.
    #[inline]
    pub fn index(&self) -> GroupIndex {
        self.shared.index
    }
}

impl std::fmt::Debug for RawGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {} in group {}", self.rank(), self.size(), self.shared.id)
    }
}
