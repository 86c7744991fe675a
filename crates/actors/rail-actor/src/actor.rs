//! The actor that owns one rail: it opens links, posts transfers, and watches for traffic.

use actix::prelude::*;
use allrail_actor::PanicGuard;
use allrail_plane::{CoreSupply, DataPlane, PlaneEvent, Transfers};
use allrail_rail::{Credentials, DialError, Link};
use allrail_types::Error;
use allrail_wire::{Identity, Label};
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

/// How long a rail that has just had traffic keeps polling before it sleeps.
const LINGER: Duration = Duration::from_micros(50);

/// The driver or the links have changed, so the actor must check again what to wait for.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Watch;

/// Makes one attempt to open a link. The attempt ends when the receiver of `outcome` is dropped.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Dial {
    pub peer: Identity,
    pub endpoint: String,
    pub label: Label,
    pub outcome: oneshot::Sender<Result<Link, DialError>>,
    /// The span of the message's sender.
    pub span: tracing::Span,
}

/// Opens one rail's links, posts its transfers, and watches it for traffic.
pub struct RailActor {
    plane: Arc<DataPlane>,
    index: usize,
    credentials: Arc<Credentials>,
    /// The rail's readiness descriptor, which is registered with tokio only while the actors drive.
    watch: Option<AsyncFd<OwnedFd>>,
    /// That descriptor while it is not registered. It stays open, since descriptors may run out.
    unwatched: Option<OwnedFd>,
    moved_at: Instant,
    _panic_guard: PanicGuard,
}

impl RailActor {
    /// The actor of rail `index` of `plane`.
    pub fn new(
        plane: Arc<DataPlane>,
        index: usize,
        credentials: Arc<Credentials>,
        panic_guard: PanicGuard,
    ) -> Self {
        Self {
            plane,
            index,
            credentials,
            watch: None,
            unwatched: None,
            moved_at: Instant::now(),
            _panic_guard: panic_guard,
        }
    }

    fn report_fault(&self, doing: &str, cause: &io::Error) {
        let error = Error::system(
            format_args!("{doing} on the {} rail", self.plane.rail_names[self.index]),
            cause,
        );
        self.plane.tell(PlaneEvent::Fault(error));
    }

    /// Sends and receives once. Returns whether to poll again at once.
    fn poll_once(&mut self, waker: &mut task::Context<'_>) -> io::Result<bool> {
        if self.plane.callers_drive() {
            self.unwatched = self.watch.take().map(AsyncFd::into_inner).or(self.unwatched.take());
            return Ok(false);
        }
        let busy = self.plane.with_rail(self.index, |rail, sink| {
            let moved = rail.flush(sink) | rail.receive(sink);
            if moved {
                self.moved_at = Instant::now();
            }
            let lingers =
                self.plane.core_supply() != CoreSupply::Crowded && self.moved_at.elapsed() < LINGER;
            moved || lingers || !rail.arm(sink)
        });
        if busy {
            return Ok(true);
        }
        let watch = match &self.watch {
            Some(watch) => watch,
            None => {
                let readiness = self.unwatched.take().ok_or(io::ErrorKind::NotFound)?;
                // SAFETY: an `OwnedFd` keeps the same descriptor open until the `AsyncFd` drops it.
                self.watch.insert(unsafe {
                    AsyncFd::register_with_interest(readiness, Interest::READABLE)
                }?)
            }
        };
        Ok(watch.poll_read_ready(waker)?.map(|mut ready| ready.clear_ready()).is_ready())
    }
}

/// The future that drives the rail. It is polled after every message, and whenever the rail is ready.
struct PollRail;

impl ActorFuture<RailActor> for PollRail {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut RailActor,
        _: &mut Context<RailActor>,
        waker: &mut task::Context<'_>,
    ) -> Poll<()> {
        match actor.poll_once(waker) {
            // Waking rather than looping lets the thread's other actors run in between.
            Ok(true) => waker.waker().wake_by_ref(),
            Ok(false) => {}
            Err(cause) => actor.report_fault("wait", &cause),
        }
        Poll::Pending
    }
}

impl Actor for RailActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let started = self.plane.with_rail(self.index, |rail, _| {
            io::Result::Ok((
                rail.readiness().try_clone_to_owned()?,
                rail.listen(self.credentials.clone())?,
            ))
        });
        match started {
            Ok((readiness, links)) => {
                self.unwatched = Some(readiness);
                context.add_stream(links);
                context.spawn(PollRail);
            }
            Err(cause) => self.report_fault("listen", &cause),
        }
    }
}

impl StreamHandler<Link> for RailActor {
    fn handle(&mut self, link: Link, _: &mut Context<Self>) {
        let Credentials { me, incarnations, .. } = &*self.credentials;
        let peer = match *link.label.route() {
            _ if link.label.has(Label::PROBE) => return,
            [] => link.peer,
            [first, .., last]
                if last == me.member && first != last && (first as usize) < incarnations.len() =>
            {
                first
            }
            _ => return self.plane.tell(PlaneEvent::Relay(self.index, link)),
        };
        if let Err(cause) = self.plane.attach(self.index, peer, link) {
            self.report_fault("accept a link", &cause);
        }
    }
}

impl Handler<Dial> for RailActor {
    type Result = ();

    fn handle(&mut self, dial: Dial, _: &mut Context<Self>) {
        let Dial { peer, endpoint, label, mut outcome, span } = dial;
        let credentials = self.credentials.clone();
        let attempt = self
            .plane
            .with_rail(self.index, |rail, _| rail.dial(credentials, peer, &endpoint, label));
        actix::spawn(async move {
            tokio::select! {
                link = tracing::Instrument::instrument(attempt, span) => drop(outcome.send(link)),
                () = outcome.closed() => {}
            }
        });
    }
}

impl Handler<Watch> for RailActor {
    type Result = ();

    // Nothing to do here, since `PollRail` is polled after every message.
    fn handle(&mut self, _: Watch, _: &mut Context<Self>) {}
}

impl Handler<Transfers> for RailActor {
    type Result = ();

    fn handle(&mut self, _: Transfers, _: &mut Context<Self>) {
        self.plane.post_outbox(self.index);
    }
}
