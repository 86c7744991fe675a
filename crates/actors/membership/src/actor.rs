//! The actor that connects [`MembershipState`] to gRPC and to a clock.

use crate::Decision;
use crate::state::{Action, MembershipConfig, MembershipState};
use crate::stream::{self, Locate};
use actix::prelude::*;
use allrail_actor::{Clock, JobChange, PanicGuard, PendingCalls};
use allrail_grpc::{Peers, is_gone};
use allrail_proto::membership_client::MembershipClient;
use allrail_proto::notice::News;
use allrail_proto::{
    Empty, Epoch, Hello, MemberMessage, Notice, Pong, View, coordinator_message, member_message,
};
use allrail_types::{Error, Member, Result};
use futures_util::StreamExt;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot, watch};

/// How long a peer has to answer a notice or a ping.
pub(crate) const ANSWER_LIMIT: Duration = Duration::from_millis(400);
pub(crate) const NOTICES_AT_ONCE: usize = 64;
/// The most messages queued for the stream. Later ones are dropped: a coordinator that is so far
/// behind will be abandoned for its silence.
const MAX_UNSENT: usize = 256;

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct PeerNotice(pub News, pub u32);

#[derive(Message)]
#[rtype(result = "Pong")]
pub(crate) struct Pinged;

/// A reply on the stream with this number.
#[derive(Message)]
#[rtype(result = "()")]
struct Reply(u64, coordinator_message::Body);

/// What the actor is connected to.
pub struct Wiring {
    /// Finds the coordinator.
    pub locate: Locate,
    /// Filled in from the view.
    pub peers: Arc<Peers>,
    /// The actors that get each [`JobChange`].
    pub subscribers: Vec<Recipient<JobChange>>,
    /// Gets what start-up is waiting for.
    pub progress: watch::Sender<String>,
    /// Gets each warning. It must not block.
    pub warn: fn(String),
    /// Gets the members that an elastic job's commit or new epoch is waiting for.
    pub pending_calls: PendingCalls,
    /// Fails the communicator when the actor is dropped.
    pub panic_guard: PanicGuard,
}

type Waiter<T> = Option<oneshot::Sender<Result<T>>>;

/// The caller that waits for each kind of answer.
#[derive(Default)]
pub(crate) struct Waiters {
    pub joining: Waiter<View>,
    pub exchanging: Waiter<Vec<Vec<u8>>>,
    pub entering: Waiter<(u64, Epoch)>,
    pub voting: Waiter<Decision>,
}

/// The membership actor.
pub struct Membership {
    pub(crate) state: MembershipState,
    pub(crate) rank: Member,
    pub(crate) world_size: usize,
    pub(crate) is_elastic: bool,
    heartbeat_timeout: Duration,
    clock: Clock,
    pub(crate) wiring: Wiring,
    /// The open stream. Dropping the sender ends the stream once the queued messages are sent.
    stream: Option<mpsc::Sender<MemberMessage>>,
    streams_opened: u64,
    /// The peers that have not answered their latest ping.
    pinging: HashSet<Member>,
    /// The epoch and the number of its latest round.
    pub(crate) round: (u32, u32),
    /// The epoch in which a fixed job last shrank, or zero. News of other epochs is ignored.
    pub(crate) shrunk_in: u32,
    /// The error for every later request, once the job has failed or this member has left.
    pub(crate) failure: Option<Error>,
    pub(crate) waiters: Waiters,
    pub(crate) has_ended: watch::Sender<bool>,
}

impl Membership {
    /// An actor that does nothing until it gets [`Join`](crate::Join).
    pub fn new(config: MembershipConfig, wiring: Wiring) -> Self {
        Self {
            rank: config.rank,
            world_size: config.world_size as usize,
            is_elastic: config.application.is_some(),
            heartbeat_timeout: config.heartbeat_timeout.time,
            state: MembershipState::new(config),
            clock: Clock::default(),
            wiring,
            stream: None,
            streams_opened: 0,
            pinging: HashSet::new(),
            round: (0, 0),
            shrunk_in: 0,
            failure: None,
            waiters: Waiters::default(),
            has_ended: watch::Sender::new(false),
        }
    }

    /// Applies `input` to the state machine, and carries out the resulting actions.
    pub(crate) fn step(
        &mut self,
        context: &mut Context<Self>,
        input: impl FnOnce(&mut MembershipState, Duration),
    ) {
        let now = self.clock.now();
        self.state.just_suspended = self.clock.just_suspended();
        input(&mut self.state, now);
        self.wiring.peers.round_trip().set(self.state.round_trip());
        while let Some(action) = self.state.actions.pop_front() {
            match action {
                Action::Connect(hello) => self.connect(hello, context),
                Action::Disconnect => self.stream = None,
                Action::Send(body) => self.send(body),
                Action::Admitted(view) => answer(&mut self.waiters.joining, Ok(view)),
                Action::RoundEnded(values) => answer(&mut self.waiters.exchanging, values),
                Action::Entered(job, epoch) => answer(&mut self.waiters.entering, Ok((job, epoch))),
                Action::Decided(is_committed) => {
                    let is_change_planned = self.state.is_change_planned();
                    answer(
                        &mut self.waiters.voting,
                        Ok(Decision { is_committed, is_change_planned }),
                    )
                }
                Action::Progress(line) => drop(self.wiring.progress.send_replace(line)),
                Action::Warn(line) => {
                    tracing::warn!("{line}");
                    (self.wiring.warn)(line)
                }
                Action::JobChange(change) => self.publish(change),
                Action::Notify(news, peers) => self.notify_peers(news, peers, context),
                Action::Ping(peer) => self.ping(peer, context),
                Action::Departed => {
                    self.has_ended.send_replace(true);
                    let error = self.failure.get_or_insert_with(Error::closed);
                    answer(&mut self.waiters.joining, Err(error.clone()));
                    answer(&mut self.waiters.exchanging, Err(error.clone()));
                    answer(&mut self.waiters.entering, Err(error.clone()));
                    answer(&mut self.waiters.voting, Err(error.clone()));
                }
            }
        }
    }

    fn connect(&mut self, hello: Hello, context: &mut Context<Self>) {
        let (sender, outgoing) = mpsc::channel(MAX_UNSENT);
        self.stream = Some(sender);
        self.streams_opened = hello.stream;
        self.send(member_message::Body::Hello(hello));
        let number = self.streams_opened;
        let address = context.address();
        let deliver = move |body| address.do_send(Reply(number, body));
        let closed = self.stream.as_ref().map(mpsc::Sender::downgrade);
        let run = stream::run(
            self.wiring.locate.clone(),
            self.wiring.peers.clone(),
            self.state.coordinator_addresses(),
            outgoing,
            deliver,
        );
        let round_trip = self.wiring.peers.round_trip().clone();
        let run = async move {
            // An abandoned stream gets a moment to flush, and is then closed.
            let abandoned = async {
                while closed.as_ref().is_some_and(|sender| sender.strong_count() > 0) {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                round_trip.sleep(ANSWER_LIMIT).await;
            };
            tokio::select! {
                end = run => Some(end),
                () = abandoned => None,
            }
        };
        let address = context.address();
        actix::spawn(async move {
            run.await.into_iter().for_each(|end| address.do_send(Ended(number, end)))
        });
    }

    fn is_current(&self, stream: u64) -> bool {
        self.stream.is_some() && stream == self.streams_opened
    }

    fn send(&self, body: member_message::Body) {
        if let Some(stream) = &self.stream {
            let _ = stream.try_send(MemberMessage { body: Some(body) });
        }
    }

    fn publish(&mut self, change: JobChange) {
        self.wiring.subscribers.iter().for_each(|subscriber| subscriber.do_send(change.clone()));
        if let JobChange::Failed(error) = change {
            tracing::error!(%error, "the job failed");
            self.failure = Some(error);
        }
    }

    fn notify_peers(&self, news: News, members: Vec<Member>, context: &mut Context<Self>) {
        let peers = self.wiring.peers.clone();
        let epoch = self.shrunk_in;
        let notice = Notice { news: Some(news.clone()), epoch };
        // Retry a departure for longer: a peer that missed it would fail needlessly, whereas a peer
        // that missed a fault fails anyway.
        let limit =
            if let News::Departure(_) = news { self.heartbeat_timeout } else { ANSWER_LIMIT };
        let notify_peers = futures_util::stream::iter(members).for_each_concurrent(
            NOTICES_AT_ONCE,
            move |member| {
                let peers = peers.clone();
                let notice = notice.clone();
                let round_trip = peers.round_trip().clone();
                let notify = async move {
                    let once = async || {
                        MembershipClient::new(peers.connection(member)?)
                            .notify(notice.clone())
                            .await
                    };
                    while once().await.is_err_and(|status| !is_gone(&status)) {
                        tokio::time::sleep(Clock::TICK).await;
                    }
                };
                async move { _ = round_trip.within(limit, notify).await }
            },
        );
        context.spawn(
            notify_peers
                .into_actor(self)
                .map(move |(), this, context| this.handle(PeerNotice(news, epoch), context)),
        );
    }

    fn ping(&mut self, peer: Member, context: &mut Context<Self>) {
        if !self.pinging.insert(peer) {
            return;
        }
        let peers = self.wiring.peers.clone();
        let ping = async move {
            let call =
                async { MembershipClient::new(peers.connection(peer)?).ping(Empty {}).await };
            peers.round_trip().within(10 * ANSWER_LIMIT, call).await
        };
        context.spawn(ping.into_actor(self).map(move |answer, this, context| {
            this.pinging.remove(&peer);
            let pong = match answer {
                Some(Ok(pong)) if pong.get_ref().epoch == this.shrunk_in => Some(pong.into_inner()),
                Some(Err(status)) if is_gone(&status) => None,
                _ => return,
            };
            this.step(context, |state, now| state.pinged(peer, pong, now));
        }));
    }
}

/// Registers `waiter`, and returns the future of its answer.
pub(crate) fn register_waiter<T: 'static>(
    waiter: &mut Waiter<T>,
    failure: &Option<Error>,
) -> ResponseFuture<Result<T>> {
    let (sender, outcome) = oneshot::channel();
    let failure = failure.clone();
    *waiter = Some(sender);
    Box::pin(async move {
        failure.map_or(Ok(()), Err)?;
        outcome.await.unwrap_or_else(|_| Err(Error::closed()))
    })
}

#[derive(Message)]
#[rtype(result = "()")]
struct Ended(u64, crate::state::StreamEnd);

fn answer<T>(waiter: &mut Option<oneshot::Sender<T>>, value: T) {
    if let Some(waiter) = waiter.take() {
        let _ = waiter.send(value);
    }
}

impl Actor for Membership {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(Clock::TICK, |this, context| {
            this.step(context, MembershipState::tick);
            if this.is_elastic && this.failure.is_none() {
                *this.wiring.pending_calls.lock() =
                    Vec::from_iter(this.state.pending(this.clock.now()));
            }
        });
    }
}

impl Handler<PeerNotice> for Membership {
    type Result = ();

    fn handle(&mut self, PeerNotice(news, epoch): PeerNotice, context: &mut Context<Self>) {
        if epoch == self.shrunk_in {
            self.step(context, |state, _| state.apply_news(news));
        }
    }
}

impl Handler<Pinged> for Membership {
    type Result = MessageResult<Pinged>;

    fn handle(&mut self, _: Pinged, _: &mut Context<Self>) -> Self::Result {
        MessageResult(Pong { epoch: self.shrunk_in, ..self.state.pong(self.clock.now()) })
    }
}

impl Handler<Reply> for Membership {
    type Result = ();

    fn handle(&mut self, Reply(stream, body): Reply, context: &mut Context<Self>) {
        if self.is_current(stream) {
            self.step(context, |state, now| state.message(body, now));
        }
    }
}

impl Handler<Ended> for Membership {
    type Result = ();

    fn handle(&mut self, Ended(stream, end): Ended, context: &mut Context<Self>) {
        if self.is_current(stream) {
            self.step(context, |state, now| state.ended(end, now));
        }
    }
}
