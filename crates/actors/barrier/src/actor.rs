//! The actor that connects [`BarrierState`] to gRPC and to a clock.

use crate::state::{Action, BarrierCall, BarrierState, News, RoundId};
use actix::prelude::*;
use allrail_actor::{Clock, JobChange, PanicGuard, PendingCalls, Report, Waiter};
use allrail_grpc::Peers;
use allrail_proto::barrier_client::BarrierClient;
use allrail_proto::{Arrival, PendingCall};
use allrail_telemetry::Caller;
use allrail_telemetry::context::join_shared_trace;
use allrail_types::{Error, GroupId, Member, MemberNames, Result, mix};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tracing::{Instrument, Span};

/// An unanswered arrival is sent again after this long, so that a stopped rank delays no other.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const CALLS_AT_ONCE: usize = 64;

/// Tells the actor that this member has reached a barrier.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Wait {
    /// Which barrier, and this member's value.
    pub barrier_call: BarrierCall,
    /// Gets the outcome.
    pub done: WaitOutcome,
    /// The caller's tracing context.
    pub caller: Caller,
}

/// Where a wait's outcome goes. Dropping it fails the wait, in case the message is never handled.
pub struct WaitOutcome {
    /// Is signalled when the wait ends.
    pub waiter: Arc<dyn Waiter>,
    /// Gets every member's value, by rank, before the waiter is signalled.
    pub values: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Drop for WaitOutcome {
    fn drop(&mut self) {
        self.waiter.signal().set(Err(Error::closed()));
    }
}

/// Tells the actor that this member has dropped a group.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ForgetGroup(pub GroupId);

/// Asks whether this member waits at any barrier.
#[derive(Message)]
#[rtype(result = "bool")]
pub struct IsWaiting;

/// Lets later waits succeed though the job has failed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ClearFailure;

/// The most barriers that are shown as pending.
const MAX_SHOWN: usize = 64;

#[derive(Message)]
#[rtype(result = "Result<Option<Arc<[u8]>>>")]
pub(crate) struct Arrived(pub RoundId, pub News);

/// The barrier actor.
pub struct Barrier {
    state: BarrierState<(WaitOutcome, Span)>,
    pending_calls: Option<PendingCalls>,
    me: Member,
    peers: Arc<Peers>,
    membership: Recipient<Report>,
    permits: Arc<Semaphore>,
    timeout: Box<dyn Fn() -> Option<Duration>>,
    started: Instant,
    ticking: bool,
    _panic_guard: PanicGuard,
}

impl Barrier {
    /// The actor of `me`. `timeout` returns the communicator's timeout, which can change mid-wait.
    pub fn new(
        (me, world_size): (Member, u32),
        names: MemberNames,
        peers: Arc<Peers>,
        membership: Recipient<Report>,
        timeout: impl Fn() -> Option<Duration> + 'static,
        pending_calls: PendingCalls,
        panic_guard: PanicGuard,
    ) -> Self {
        let mut state = BarrierState::new(me, world_size);
        state.names = names;
        Self {
            state,
            pending_calls: Some(pending_calls),
            me,
            peers,
            membership,
            permits: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            timeout: Box::new(timeout),
            started: Instant::now(),
            ticking: false,
            _panic_guard: panic_guard,
        }
    }

    /// Applies `input` to the state machine, and carries out the resulting actions.
    fn step<R>(
        &mut self,
        context: &mut Context<Self>,
        input: impl FnOnce(&mut BarrierState<(WaitOutcome, Span)>, Duration) -> R,
    ) -> R {
        self.state.timeout = (self.timeout)();
        let answer = input(&mut self.state, self.started.elapsed());
        while let Some(action) = self.state.actions.pop_front() {
            match action {
                Action::Announce(id, members) => {
                    for member in members {
                        self.announce(id.clone(), member, context);
                    }
                }
                Action::Report(error, epoch) => self.membership.do_send(Report::new(error, epoch)),
                Action::Finish((done, span), outcome) => {
                    if let Err(error) = &outcome {
                        span.record("otel.status_description", error.to_string());
                    }
                    drop(span);
                    done.waiter.signal().set(outcome.map(|values| *done.values.lock() = values))
                }
            }
        }
        if !self.ticking && self.state.is_waiting() {
            self.ticking = true;
            context.run_later(Clock::TICK, |this, context| {
                this.ticking = false;
                this.step(context, BarrierState::tick);
                this.publish();
            });
        }
        answer
    }

    fn publish(&self) {
        let show = |(id, since, missing): (&RoundId, Duration, &BTreeSet<Member>)| PendingCall {
            group: id.group.to_string(),
            sequence: id.generation,
            operation: "named-barrier".into(),
            seconds: (self.started.elapsed() - since).as_secs_f64(),
            needs: missing.iter().copied().collect(),
            barrier: Some(id.name.clone()),
            awaited: true,
            ..PendingCall::default()
        };
        if let Some(pending_calls) = &self.pending_calls {
            *pending_calls.lock() = self.state.waits().take(MAX_SHOWN).map(show).collect();
        }
    }

    /// Sends `member` its news, retrying until that is delivered or the wait has ended. Only the
    /// membership actor decides whether a peer is lost.
    fn announce(&mut self, id: RoundId, member: Member, context: &mut Context<Self>) {
        let Some(news) = self.state.news_for(&id, member) else { return };
        let peers = self.peers.clone();
        let permits = self.permits.clone();
        let call = async move {
            let _permit = permits.acquire().await;
            let arrival = Arrival {
                group: id.group.0,
                name: id.name.clone(),
                generation: id.generation,
                values: news
                    .values
                    .iter()
                    .map(|(member, value)| (*member, value.to_vec()))
                    .collect(),
                is_direct: news.is_direct,
                leaver: news.leaver,
            };
            let arrive =
                async { BarrierClient::new(peers.connection(member)?).arrive(arrival).await };
            let answer = peers.round_trip().within(ANSWER_LIMIT, arrive).await;
            (id, answer.and_then(Result::ok).map(|answer| (news, answer.into_inner().value)))
        };
        context.spawn(call.in_current_span().into_actor(self).map(
            move |(id, delivered), this, context| match delivered {
                Some((news, answer)) => {
                    let answer = answer.map(Arc::from);
                    this.step(context, |state, now| {
                        state.delivered(&id, member, (&news, answer), now)
                    })
                }
                None => {
                    context.run_later(Clock::TICK, move |this, context| {
                        this.announce(id, member, context)
                    });
                }
            },
        ));
    }
}

impl Actor for Barrier {
    type Context = Context<Self>;
}

impl Handler<Wait> for Barrier {
    type Result = ();

    fn handle(&mut self, wait: Wait, context: &mut Context<Self>) {
        let Wait { barrier_call, done, caller } = wait;
        let group = barrier_call.group;
        let name = &barrier_call.name;
        let generation = self.state.generation(group, name);
        let span = tracing::info_span!(
            parent: None,
            "allrail.named-barrier",
            allrail.rank = self.me,
            allrail.group = %group,
            allrail.barrier = name,
            allrail.sequence = generation,
            otel.status_description = tracing::field::Empty,
        );
        let seed = name.bytes().map(u64::from).fold(mix(group.0, generation), mix);
        let span = join_shared_trace(span, seed, caller);
        let _inside = span.clone().entered();
        self.step(context, |state, now| state.wait(barrier_call, (done, span), now));
    }
}

impl Handler<Arrived> for Barrier {
    type Result = Result<Option<Arc<[u8]>>>;

    fn handle(&mut self, Arrived(id, news): Arrived, context: &mut Context<Self>) -> Self::Result {
        let answer = self.state.answer(&id, &news);
        self.step(context, |state, now| state.arrive(&id, news, now)).map(|()| answer)
    }
}

impl Handler<ForgetGroup> for Barrier {
    type Result = ();

    fn handle(&mut self, ForgetGroup(group): ForgetGroup, _: &mut Context<Self>) {
        self.state.forget(group);
    }
}

impl Handler<ClearFailure> for Barrier {
    type Result = ();

    fn handle(&mut self, _: ClearFailure, _: &mut Context<Self>) {
        self.state.clear_failure();
    }
}

impl Handler<IsWaiting> for Barrier {
    type Result = bool;

    fn handle(&mut self, _: IsWaiting, _: &mut Context<Self>) -> bool {
        self.state.is_waiting()
    }
}

impl Handler<JobChange> for Barrier {
    type Result = ();

    fn handle(&mut self, change: JobChange, context: &mut Context<Self>) {
        self.pending_calls.take_if(|_| matches!(change, JobChange::Failed(_)));
        self.step(context, |state, now| match change {
            JobChange::Failed(error) => state.fail(error, now),
            JobChange::Left(member, _) => state.left(member, now),
            JobChange::Regrouped(regroup) => state.regroup(regroup.epoch, regroup.error),
            JobChange::Shrunk(regroup) => {
                state.fail(regroup.error, now);
                state.clear_failure();
            }
        });
    }
}
