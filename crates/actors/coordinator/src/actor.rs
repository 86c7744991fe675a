//! The actor that connects the fixed and elastic state machines to streams, storage and a clock.

use crate::action::{Action, Session};
use crate::admission::Refusal;
use crate::elastic::ElasticState;
use crate::fixed::{FixedState, Occupancy};
use crate::storage::{OpenStorage, Storage};
use actix::prelude::*;
use allrail_actor::Clock;
use allrail_grpc::Access;
use allrail_proto::membership_client::MembershipClient;
use allrail_proto::{Contact, CoordinatorMessage, Empty, Hello, Roster, View, member_message};
use allrail_types::{Error, Member, Rank};
use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tonic::Status;

/// How long a member has to answer a probe, and the longest pause between probes, which doubles.
const PROBE_LIMIT: Duration = Duration::from_secs(30);
const LAST_PROBE_PAUSE: Duration = Duration::from_millis(500);

/// How a coordinator is run.
#[derive(Clone, Debug)]
pub struct Options {
    /// The credentials that members must present.
    pub access: Access,
    /// The size of every job. If unset, each job's first member decides.
    pub world_size: Option<u32>,
    /// The name of rank 0's job, if the coordinator runs in that rank. It then serves no other job.
    pub embedded: Option<String>,
    /// Where an elastic job's state is kept. Without it, elastic jobs are refused.
    pub state: Option<Storage>,
    /// Gets a line for each event that an operator would want to know of.
    pub log: fn(&str),
}

/// The outgoing half of every open stream.
pub type Sessions = DashMap<Session, mpsc::Sender<Result<CoordinatorMessage, Status>>>;

#[derive(Message)]
#[rtype(result = "()")]
pub enum Input {
    Hello(Session, Hello),
    Message(Session, member_message::Body),
    Disconnected(Session),
    Exited(Rank),
}

#[derive(Message)]
#[rtype(result = "Option<View>")]
pub struct Contacts(pub u64);

#[derive(Message)]
#[rtype(result = "Result<Member, Refusal>")]
pub struct Reserve(pub Hello);

/// Asks for the job's roster, after optionally resizing the job or retiring members.
#[derive(Message)]
#[rtype(result = "Result<Roster, Status>")]
pub enum Describe {
    Unchanged,
    Resized(u32),
    Retired(Vec<String>),
}

pub struct CoordinatorActor {
    fixed: FixedState,
    elastic: ElasticState,
    storage: Option<OpenStorage>,
    /// Whether the next action must wait for the storage.
    is_waiting: bool,
    /// Gets the error if the coordinator cannot continue.
    fatal_error: watch::Sender<Option<Error>>,
    clock: Clock,
    options: Options,
    sessions: Arc<Sessions>,
    occupancy: watch::Sender<Occupancy>,
}

impl CoordinatorActor {
    pub fn new(
        mut options: Options,
        addresses: Vec<String>,
        sessions: Arc<Sessions>,
        occupancy: watch::Sender<Occupancy>,
        fatal_error: watch::Sender<Option<Error>>,
    ) -> allrail_types::Result<Self> {
        let seed = || allrail_wire::random().map(u64::from_le_bytes);
        let open = |storage: Storage| storage.open(seed()?);
        let (storage, elastic) = options.state.take().map(open).transpose()?.unzip();
        let mut elastic = elastic.unwrap_or_default();
        let mut fixed = FixedState::new(options.world_size, options.embedded.clone(), seed()?);
        fixed.addresses = addresses.clone();
        elastic.addresses = addresses;
        let clock = Clock::default();
        Ok(Self {
            fixed,
            elastic,
            storage,
            is_waiting: false,
            fatal_error,
            clock,
            options,
            sessions,
            occupancy,
        })
    }

    fn act(&mut self, context: &mut Context<Self>) {
        while !self.is_waiting
            && let Some(action) =
                self.fixed.actions.pop_front().or_else(|| self.elastic.actions.pop_front())
        {
            match action {
                // A restart could forget what would be announced here, since saving has failed.
                _ if self.fatal_error.borrow().is_some() => {}
                Action::Save(durable) => {
                    self.call_storage(|storage| storage.save(*durable), context)
                }
                Action::AwaitLease => self.call_storage(OpenStorage::await_lease, context),
                Action::Send(session, body) => {
                    let message = Ok(CoordinatorMessage { body: Some(body) });
                    self.sessions
                        .remove_if(&session, |_, replies| replies.try_send(message).is_err());
                }
                Action::Refuse(session, refusal) => {
                    if let Some((_, replies)) = self.sessions.remove(&session) {
                        let _ = replies.try_send(Err(refusal.into()));
                    }
                }
                Action::Probe(rank, contact) => self.probe(rank, contact, Clock::TICK, context),
                Action::Log(line) => (self.options.log)(&line),
            }
        }
        self.occupancy.send_replace(self.fixed.occupancy());
    }

    /// The actor does nothing else until `call` has ended.
    fn call_storage(
        &mut self,
        call: impl FnOnce(&OpenStorage) -> BoxFuture<'static, allrail_types::Result<()>>,
        context: &mut Context<Self>,
    ) {
        let Some(mut call) = self.storage.as_ref().map(call) else { return };
        if let Some(outcome) = (&mut call).now_or_never() {
            return self.stop_on_error(outcome, context);
        }
        self.is_waiting = true;
        context.wait(call.into_actor(self).map(|outcome, this, context| {
            this.is_waiting = false;
            this.stop_on_error(outcome, context);
            this.act(context);
        }));
    }

    fn stop_on_error(&mut self, outcome: allrail_types::Result<()>, context: &mut Context<Self>) {
        if let Err(error) = outcome {
            self.fatal_error.send_replace(Some(error));
            context.stop();
        }
    }

    fn check_elastic(&self) -> Result<(), Refusal> {
        let reason =
            "an elastic job needs `allrail coordinator --state FILE`, or `allrail run --min-size`";
        self.storage.as_ref().map(drop).ok_or_else(|| Refusal::Final(reason.into()))
    }

    /// Pings a disconnected member until it has reconnected or is gone. One ping is not enough,
    /// since a dying process closes its sockets one by one.
    fn probe(
        &mut self,
        rank: Rank,
        contact: Contact,
        pause: Duration,
        context: &mut Context<Self>,
    ) {
        let is_disconnected = self.fixed.is_disconnected(rank, &contact)
            || self.elastic.is_disconnected(rank, &contact);
        let (true, Ok(address)) = (is_disconnected, contact.address.parse()) else { return };
        let mut client = MembershipClient::new(allrail_grpc::connect(
            allrail_grpc::addresses(address, &contact.others),
            &self.options.access,
            Some(contact.incarnation),
        ));
        let ping = async move { tokio::time::timeout(PROBE_LIMIT, client.ping(Empty {})).await };
        context.spawn(ping.into_actor(self).map(move |answer, this, context| {
            match answer.map(|answer| answer.map(tonic::Response::into_inner)) {
                Ok(Err(status)) if allrail_grpc::is_gone(&status) => {
                    this.fixed.vanished(rank, &contact);
                    this.elastic.vanished(rank, &contact);
                }
                Ok(Ok(pong)) if pong.left => this.fixed.has_ended(rank, &contact, pong.fault),
                _ => {}
            }
            this.act(context);
            context.run_later(pause, move |this, context| {
                this.probe(rank, contact, LAST_PROBE_PAUSE.min(2 * pause), context)
            });
        }));
    }
}

impl Actor for CoordinatorActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(Clock::TICK, |this, context| {
            let now = this.clock.now();
            this.fixed.tick(now);
            this.elastic.tick(now);
            this.act(context);
        });
    }
}

impl Handler<Input> for CoordinatorActor {
    type Result = ();

    fn handle(&mut self, input: Input, context: &mut Context<Self>) {
        let now = self.clock.now();
        match input {
            Input::Hello(session, hello) if hello.application.is_some() => match self
                .check_elastic()
            {
                Ok(()) => self.elastic.hello(session, &hello, now),
                Err(refusal) => self.elastic.actions.push_back(Action::Refuse(session, refusal)),
            },
            Input::Hello(session, hello) => self.fixed.hello(session, &hello, now),
            Input::Message(session, body) if self.elastic.has_session(session) => {
                self.elastic.message(session, body, now)
            }
            Input::Message(session, body) => self.fixed.message(session, body, now),
            Input::Exited(rank) => self.fixed.exited(rank),
            Input::Disconnected(session) => {
                self.sessions.remove(&session);
                self.fixed.disconnected(session);
                self.elastic.disconnected(session);
            }
        }
        self.act(context);
    }
}

impl Handler<Contacts> for CoordinatorActor {
    type Result = Option<View>;

    fn handle(&mut self, Contacts(job): Contacts, _: &mut Context<Self>) -> Option<View> {
        self.fixed.contacts(job)
    }
}

impl Handler<Reserve> for CoordinatorActor {
    type Result = Result<Member, Refusal>;

    fn handle(&mut self, Reserve(hello): Reserve, _: &mut Context<Self>) -> Self::Result {
        self.check_elastic()?;
        self.elastic.reserve(&hello, self.clock.now())
    }
}

impl Handler<Describe> for CoordinatorActor {
    type Result = Result<Roster, Status>;

    fn handle(&mut self, change: Describe, context: &mut Context<Self>) -> Self::Result {
        let none = || Status::not_found("it has no elastic job");
        match (change, self.elastic.roster()) {
            (Describe::Unchanged, None) => return self.fixed.roster().ok_or_else(none),
            (_, None) => return Err(none()),
            (Describe::Unchanged, _) => {}
            (Describe::Resized(size), _) => {
                self.elastic.resize(size).map_err(Status::out_of_range)?
            }
            (Describe::Retired(names), _) => self.elastic.retire_by_name(&names),
        }
        self.act(context);
        if let Some(error) = &*self.fatal_error.borrow() {
            return Err(Status::unavailable(error.to_string()));
        }
        self.elastic.roster().ok_or_else(none)
    }
}
