//! What start-up, closing and an elastic job's steps ask of the membership actor.

use crate::actor::{Membership, register_waiter};
use actix::prelude::*;
use allrail_actor::{Clock, Report};
use allrail_grpc::{MAX_RESPONSE_BYTES, describe, is_gone};
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Contact, Contribution, Epoch, View, Vote};
use allrail_types::{Error, ErrorKind, GroupId, Result, Timeout};
use std::net::SocketAddr;
use std::time::Duration;

/// Asks for a seat, with this timeout. In a fixed job it also waits for all other ranks to join.
#[derive(Message)]
#[rtype(result = "Result<View>")]
pub struct Join(pub Duration);

/// Registers the addresses of a view's members, and returns the view. If the view lists no members,
/// they are fetched from the coordinator, with this timeout. A vacant seat has an empty contact.
#[derive(Message)]
#[rtype(result = "Result<View>")]
pub struct Introduce(pub View, pub Duration);

/// Contributes to the next round of start-up, and returns every member's part by rank.
#[derive(Message)]
#[rtype(result = "Result<Vec<Vec<u8>>>")]
pub struct Exchange {
    /// The epoch that is starting.
    pub epoch: u32,
    /// This member's part.
    pub value: Vec<u8>,
    /// The verb for the timeout error, which reads "rank 2 never {task}".
    pub task: &'static str,
    /// How long to wait.
    pub timeout: Duration,
}

/// Waits, with this timeout, for this epoch or a later one. Returns the job's id and the epoch.
#[derive(Message)]
#[rtype(result = "Result<(u64, Epoch)>")]
pub struct Enter(pub u32, pub Duration);

/// Votes on a step.
#[derive(Message)]
#[rtype(result = "Result<Decision>")]
pub struct StepVote {
    /// The vote.
    pub vote: Vote,
    /// How long the others have to vote.
    pub timeout: Option<Duration>,
}

/// The coordinator's answer to a vote.
#[derive(Default)]
pub struct Decision {
    /// Whether the step is committed.
    pub is_committed: bool,
    /// Whether members wait to join or leave, after a step whose votes are not early.
    pub is_change_planned: bool,
}

/// Asks to be dismissed at the next step boundary.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Retire;

/// Leaves the job, having completed this many calls in each group. It returns once the coordinator
/// or the peers have been told, or at the close timeout if the user has set one.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Leave(pub Vec<(GroupId, u64)>, pub Timeout);

impl Handler<Join> for Membership {
    type Result = ResponseFuture<Result<View>>;

    fn handle(&mut self, Join(timeout): Join, context: &mut Context<Self>) -> Self::Result {
        let outcome = register_waiter(&mut self.waiters.joining, &self.failure);
        self.step(context, |state, now| state.join(timeout, now));
        outcome
    }
}

impl Handler<Introduce> for Membership {
    type Result = ResponseActFuture<Self, Result<View>>;

    fn handle(&mut self, Introduce(view, limit): Introduce, _: &mut Context<Self>) -> Self::Result {
        let coordinator = (self.wiring.locate)().0;
        let peers = self.wiring.peers.clone();
        let addresses = allrail_grpc::addresses(coordinator, &self.state.coordinator_addresses());
        let fetch = async move {
            if !view.members.is_empty() {
                return Ok(view);
            }
            let client = CoordinatorClient::new(peers.coordinator(addresses));
            let mut client = client.max_decoding_message_size(MAX_RESPONSE_BYTES);
            let ask = async {
                loop {
                    match client.contacts(view.clone()).await {
                        Err(status) if !is_gone(&status) => tokio::time::sleep(Clock::TICK).await,
                        answer => return answer,
                    }
                }
            };
            let answer = tokio::time::timeout(limit, ask).await;
            let problem = match answer {
                Ok(Ok(view)) => return Ok(view.into_inner()),
                Ok(Err(status)) => describe(&status),
                Err(_) => "it does not answer".into(),
            };
            Err(Error::system("get the ranks' addresses from the coordinator", problem))
        };
        Box::pin(fetch.into_actor(self).map(move |view, this, _| {
            let view = view?;
            let contacts: Option<Vec<_>> =
                view.members.iter().map(|member| parse_contact(member, coordinator)).collect();
            let unfit =
                || Error::new(ErrorKind::Protocol, "the ranks' addresses do not fit this job");
            this.wiring.peers.set_contacts(
                contacts.filter(|all| all.len() == this.world_size).ok_or_else(unfit)?,
            );
            if !this.is_elastic {
                this.state.same_host = this.wiring.peers.same_host_as(this.rank);
            }
            Ok(view)
        }))
    }
}

fn parse_contact(contact: &Contact, coordinator: SocketAddr) -> Option<(Vec<SocketAddr>, u64)> {
    if contact.address.is_empty() {
        return Some(Default::default());
    }
    let mut address: SocketAddr = contact.address.parse().ok()?;
    if address.ip().is_unspecified() {
        address.set_ip(coordinator.ip());
    }
    Some((allrail_grpc::addresses(address, &contact.others), contact.incarnation))
}

impl Handler<Exchange> for Membership {
    type Result = ResponseFuture<Result<Vec<Vec<u8>>>>;

    fn handle(&mut self, exchange: Exchange, context: &mut Context<Self>) -> Self::Result {
        let Exchange { epoch, value, task, timeout } = exchange;
        let round = if self.round.0 == epoch { self.round.1 + 1 } else { 1 };
        self.round = (epoch, round);
        let outcome = register_waiter(&mut self.waiters.exchanging, &self.failure);
        let part = Contribution { round, value, epoch };
        self.step(context, |state, now| state.contribute(part, task, timeout, now));
        outcome
    }
}

impl Handler<Enter> for Membership {
    type Result = ResponseFuture<Result<(u64, Epoch)>>;

    fn handle(
        &mut self,
        Enter(least, timeout): Enter,
        context: &mut Context<Self>,
    ) -> Self::Result {
        let outcome = register_waiter(&mut self.waiters.entering, &self.failure);
        self.step(context, |state, now| state.await_epoch(least, timeout, now));
        outcome
    }
}

impl Handler<StepVote> for Membership {
    type Result = ResponseFuture<Result<Decision>>;

    fn handle(&mut self, vote: StepVote, context: &mut Context<Self>) -> Self::Result {
        let StepVote { vote, timeout } = vote;
        let outcome = register_waiter(&mut self.waiters.voting, &self.failure);
        let timeout = timeout.unwrap_or(Duration::MAX);
        self.step(context, |state, now| state.vote(vote, timeout, now));
        outcome
    }
}

impl Handler<Retire> for Membership {
    type Result = ();

    fn handle(&mut self, _: Retire, context: &mut Context<Self>) {
        self.step(context, |state, _| state.retire());
    }
}

impl Handler<Leave> for Membership {
    type Result = ResponseFuture<()>;

    fn handle(
        &mut self,
        Leave(call_counts, limit): Leave,
        context: &mut Context<Self>,
    ) -> Self::Result {
        let limit = if limit.is_explicit { limit.time } else { Duration::MAX };
        self.step(context, |state, now| state.leave(call_counts, limit, now));
        let mut has_ended = self.has_ended.subscribe();
        Box::pin(async move {
            drop(tokio::time::timeout(limit, has_ended.wait_for(|has_ended| *has_ended)).await)
        })
    }
}

impl Handler<Report> for Membership {
    type Result = ();

    fn handle(&mut self, report: Report, context: &mut Context<Self>) {
        if report.epoch >= self.shrunk_in {
            self.step(context, |state, now| state.handle_report(&report, now));
        }
    }
}
