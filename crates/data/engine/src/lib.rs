//! Queues each group's calls, and matches frames to their steps.
//!
//! Three independent parts do the rest. Each call's [`Executor`](allrail_executor::Executor) runs its
//! schedule. The [`Mailbox`] matches messages with receives. [`Channels`] carry the frames, and handle
//! credit, replay and striping.
//!
//! The engine has no sockets, threads or clock of its own. Its driver passes in calls and the rails'
//! reports, and takes out transfers, finished calls and [`Event`]s. The engine does touch the callers'
//! memory, so a call finishes only when no rail and no frame in a replay log refers to its buffers.
#![allow(unsafe_code)]

mod call;
mod config;
mod direct;
mod early_frames;
mod failure;
mod group;
mod inbound;
mod links;
mod message;
mod plan;
mod queue;
mod regroup;
mod report;
mod request;
mod run;
mod task;
mod timing;
mod vote;
mod watch;

pub use allrail_channels::{
    ChannelId, FenceReason, Limits, LinkEvent, LinkInfo, LinkState, LinkTimeouts,
};
pub use allrail_direct::{DirectRails, Patience};
pub use allrail_executor::{Allocate, CallExtra, Memory, Reduce};
pub use config::EngineConfig;
pub use direct::{DirectCall, HandOver};
pub use group::{CompletedCalls, GroupIndex};
pub use message::SHORT_MESSAGE_BYTES;
pub use queue::MAX_QUEUED_CALLS;
pub use report::{BlockedMessage, Progress, Unfinished};
pub use request::{Details, Finished, Message, Request};
pub use task::{LEAST_TASK_BYTES, Task};
pub use timing::{Timing, Traffic};
pub use vote::{MAX_DIMENSIONS, mismatch};
pub use watch::{CallStatus, StalledCall};

use allrail_channels::{Channels, Relays};
use allrail_executor::StepRef;
use allrail_mailbox::{Mailbox, MessageId};
use allrail_schedule::Position;
use allrail_types::{Error, GroupId, Member, MemberNames, Rank};
use call::{CallId, RunningCall};
use early_frames::EarlyFrames;
use group::Groups;
use plan::{Planner, Plans};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// Something that the engine's driver must act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A link has changed, or one is needed.
    Link(LinkEvent),
    /// A frame does not match the call that it names, or a member has left after completing that call
    /// without sending its part. The call keeps waiting.
    Disagreement {
        /// The call's group.
        group: GroupId,
        /// The call's position in that group.
        sequence: u64,
        /// The frame's sender, or the member that has left.
        peer: Member,
    },
    /// A likely reason why a call is stuck. It is no error, since the call may still finish.
    Warning(String),
    /// The job cannot go on.
    Fault(Error),
}

/// What the engine knows of the members of an elastic job, or of a fixed one that has shrunk.
struct ElasticJobState {
    /// By seat, the epoch in which its member joined. Zero for a vacant seat.
    join_epochs: Arc<[u32]>,
    /// Why the last epoch ended.
    error: Error,
}

/// One member's calls and its traffic with every other member. `T` is the type of a call's *ticket*:
/// data of the driver's that the engine keeps with the call.
pub struct Engine<T> {
    /// The time in nanoseconds, as the driver last set it. It is used only for [`Timing`], which is not
    /// worth an extra read of the clock.
    pub now: u64,
    /// The members' names, for error messages.
    pub names: MemberNames,
    me: Member,
    /// The rails' names.
    rails: Vec<String>,
    config: EngineConfig,
    planner: Planner,
    plans: Plans,
    groups: Groups,
    calls: Vec<RunningCall<T>>,
    /// The entries of `calls` that are free for reuse.
    free: Vec<CallId>,
    /// Steps whose predecessors have finished.
    ready: VecDeque<StepRef>,
    /// A step that copies or reduces this many bytes becomes a [`Task`], for some thread to take. With
    /// `None`, the engine runs all steps itself, and any tasks that are left.
    pub task_bytes: Option<usize>,
    tasks: VecDeque<Task>,
    finished: VecDeque<CallId>,
    events: VecDeque<Event>,
    channels: Channels,
    relays: Relays,
    early_frames: EarlyFrames,
    mailbox: Mailbox,
    /// By message, the call that sends it, and the call that receives its data.
    sending: FxHashMap<MessageId, CallId>,
    receiving: FxHashMap<MessageId, CallId>,
    /// How many receives have been posted. This gives a sequence number to those with no message yet.
    receives: u64,
    /// How many submitted calls have not been handed back.
    unfinished: usize,
    /// The longest round trip of any link, as a multiple of a LAN's. Calls get that many times more
    /// lanes.
    distance: usize,
    /// How often a rail has read part of a frame.
    partial_reads: u64,
    failure: Option<Error>,
    elastic: Option<ElasticJobState>,
    /// Whether the job may shrink. The loss of a rank then leaves the links to the others open.
    pub may_shrink: bool,
    closing: bool,
    /// Whether a disagreement or a protocol violation has been reported in this epoch.
    fault_reported: bool,
}

impl<T> Engine<T> {
    /// Creates the engine of member `me` of `members`, with the world as its only group. `clock` gives
    /// the time since any fixed moment. It is read only to measure striped links.
    pub fn new(me: Member, members: u32, rails: Vec<String>, clock: fn() -> Duration) -> Self {
        let mut groups = Groups::default();
        groups.positions =
            (0..members).map(|member| Position { host: member, place: member }).collect();
        groups.add(GroupId::WORLD, 0, me, (0..members).collect());
        Self {
            now: 0,
            names: MemberNames::default(),
            me,
            channels: Channels::new(me, members, rails.len(), clock),
            events: VecDeque::new(),
            relays: Relays::default(),
            rails,
            config: EngineConfig::default(),
            planner: Planner::default(),
            plans: Plans::default(),
            groups,
            calls: Vec::new(),
            free: Vec::new(),
            ready: VecDeque::new(),
            task_bytes: None,
            tasks: VecDeque::new(),
            finished: VecDeque::new(),
            early_frames: EarlyFrames::default(),
            mailbox: Mailbox::default(),
            sending: FxHashMap::default(),
            receiving: FxHashMap::default(),
            receives: 0,
            unfinished: 0,
            distance: 1,
            partial_reads: 0,
            failure: None,
            elastic: None,
            may_shrink: false,
            closing: false,
            fault_reported: false,
        }
    }

    /// Sets what the members agreed on, and each member's position. No call may be unfinished, and the
    /// world must be the only group of this epoch.
    pub fn configure(&mut self, config: EngineConfig, positions: Vec<Position>) {
        self.groups.positions = positions;
        let world = self.groups.hosts_of(&self.groups[GroupIndex::WORLD].members);
        self.planner.networks = config.networks;
        self.planner.deterministic = config.deterministic;
        self.planner.message_piece_bytes = config.networks.among(&world).piece_bytes;
        self.groups[GroupIndex::WORLD].hosts = world;
        self.groups[GroupIndex::WORLD].epoch = config.epoch;
        self.channels.configure(config.epoch, config.limits);
        self.calls.iter_mut().for_each(|call| call.plan_is_reusable = false);
        self.plans = Plans::default();
        self.config = config;
    }

    /// Adds a group of `epoch` in which this member has `rank`.
    pub fn add_group(
        &mut self,
        id: GroupId,
        epoch: u32,
        rank: Rank,
        members: Vec<Member>,
    ) -> GroupIndex {
        self.groups.add(id, epoch, rank, members)
    }

    /// How many hosts the algorithms of a group see.
    pub fn hosts(&self, index: GroupIndex) -> u32 {
        self.groups[index].hosts.count()
    }

    /// Frees a group that has no unfinished call.
    pub fn remove_group(&mut self, index: GroupIndex) {
        let id = self.groups.remove(index);
        self.plans.forget(id);
        self.discard_early(id, |_| true);
        self.discard_unmatched(id);
    }

    /// Whether [`advance`](Self::advance) or [`next_transfer`](Self::next_transfer) may have work.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
            || self.channels.has_work()
            || self.relays.has_work()
            || self.has_own_tasks()
    }

    /// Whether there are tasks that the engine must run itself.
    #[inline]
    fn has_own_tasks(&self) -> bool {
        !self.tasks.is_empty() && self.task_bytes.is_none()
    }

    /// The size of the largest collective that is running.
    pub fn largest_collective_bytes(&self) -> usize {
        let running = self.groups.iter().filter_map(|group| group.queue.front());
        running.map(|&id| self.calls[id as usize].executor.memory.bytes()).max().unwrap_or(0)
    }

    /// Whether any call is unfinished.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.free.len() < self.calls.len()
    }

    /// The next event that has not been taken.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front().or_else(|| self.channels.next_event().map(Event::Link))
    }
}
