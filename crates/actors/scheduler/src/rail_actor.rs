//! The actor that owns one rail: it opens links, posts transfers, and watches for traffic.

use crate::plane::{CoreSupply, DataPlane, Ticket};
use crate::scheduler::Input;
use actix::prelude::*;
use allrail_actor::PanicGuard;
use allrail_engine::Engine;
use allrail_rail::{Credentials, DialError, Link, LinkId, Rail, Sink, Span};
use allrail_types::Error;
use allrail_wire::{Header, Identity, Label};
use parking_lot::Mutex;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

/// How long a rail that has just had traffic keeps looking for more before it sleeps.
const LINGER: Duration = Duration::from_micros(50);

/// The rail's outbox has frames to post.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Transfers;

/// The driver or the links have changed, so the actor is to look again at what it watches.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Watch;

/// Makes one attempt to open a link, which ends when its sender stops waiting for it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Dial {
    pub peer: Identity,
    pub endpoint: String,
    pub label: Label,
    pub outcome: oneshot::Sender<Result<Link, DialError>>,
    /// The sender's.
    pub span: tracing::Span,
}

pub struct RailActor {
    plane: Arc<DataPlane>,
    index: usize,
    credentials: Arc<Credentials>,
    /// The rail's readiness, which tokio knows of only while the actors drive.
    watch: Option<AsyncFd<OwnedFd>>,
    /// The same descriptor while tokio does not. It is kept, since there may be none to be had later.
    unwatched: Option<OwnedFd>,
    moved_at: Instant,
    _panic_guard: PanicGuard,
}

impl RailActor {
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

    fn rail(&self) -> &Mutex<Box<dyn Rail>> {
        self.plane.rails.one(self.index)
    }

    fn broken(&self, doing: &str, cause: &io::Error) {
        let error = Error::system(
            format_args!("{doing} on the {} rail", self.plane.names[self.index]),
            cause,
        );
        self.plane.tell(Input::Report(error));
    }

    /// Moves what can move. Returns whether to come straight back.
    fn turn(&mut self, waker: &mut task::Context<'_>) -> io::Result<bool> {
        if self.plane.callers_drive() {
            self.unwatched = self.watch.take().map(AsyncFd::into_inner).or(self.unwatched.take());
            return Ok(false);
        }
        let mut rail = self.plane.rails.one(self.index).lock();
        let mut sink = Shared { engine: &self.plane.engine, heard: false };
        let moved = rail.flush(&mut sink) | rail.receive(&mut sink);
        if moved {
            self.moved_at = Instant::now();
        }
        let lingers =
            self.plane.core_supply() != CoreSupply::Crowded && self.moved_at.elapsed() < LINGER;
        let busy = moved || lingers || !rail.arm(&mut sink);
        if sink.heard {
            self.plane.tell(Input::Progressed);
        }
        if busy {
            return Ok(true);
        }
        let watch = match &self.watch {
            Some(watch) => watch,
            None => {
                let readiness = self.unwatched.take().ok_or(io::ErrorKind::NotFound)?;
                // SAFETY: an `OwnedFd` stays open, and the same, until the watch drops it.
                self.watch.insert(unsafe {
                    AsyncFd::register_with_interest(readiness, Interest::READABLE)
                }?)
            }
        };
        Ok(watch.poll_read_ready(waker)?.map(|mut ready| ready.clear_ready()).is_ready())
    }
}

/// Polled after every message, and whenever the rail is ready.
struct Pump;

impl ActorFuture<RailActor> for Pump {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut RailActor,
        _: &mut Context<RailActor>,
        waker: &mut task::Context<'_>,
    ) -> Poll<()> {
        match actor.turn(waker) {
            // Waking rather than looping lets the thread's other actors run in between.
            Ok(true) => waker.waker().wake_by_ref(),
            Ok(false) => {}
            Err(cause) => actor.broken("wait", &cause),
        }
        Poll::Pending
    }
}

impl Actor for RailActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let start = |rail: &mut dyn Rail| {
            io::Result::Ok((
                rail.readiness().try_clone_to_owned()?,
                rail.listen(self.credentials.clone())?,
            ))
        };
        let started = start(&mut **self.rail().lock());
        match started {
            Ok((readiness, links)) => {
                self.unwatched = Some(readiness);
                context.add_stream(links);
                context.spawn(Pump);
            }
            Err(cause) => self.broken("listen", &cause),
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
            _ => return self.plane.tell(Input::Relay(self.index, link)),
        };
        if let Err(cause) = self.plane.attach(self.index, peer, link) {
            self.broken("accept a link", &cause);
        }
    }
}

impl Handler<Dial> for RailActor {
    type Result = ();

    fn handle(&mut self, dial: Dial, _: &mut Context<Self>) {
        let Dial { peer, endpoint, label, mut outcome, span } = dial;
        let attempt = self.rail().lock().dial(self.credentials.clone(), peer, &endpoint, label);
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

    // The pump runs after every message.
    fn handle(&mut self, _: Watch, _: &mut Context<Self>) {}
}

impl Handler<Transfers> for RailActor {
    type Result = ();

    fn handle(&mut self, _: Transfers, _: &mut Context<Self>) {
        let mut rail = self.rail().lock();
        let mut sink = Shared { engine: &self.plane.engine, heard: false };
        self.plane.outboxes[self.index].post(&mut **rail, &mut sink);
        rail.flush(&mut sink);
        if sink.heard {
            self.plane.tell(Input::Progressed);
        }
    }
}

/// The engine, locked only for each report, so that rails make their system calls side by side.
struct Shared<'a> {
    engine: &'a Mutex<Engine<Ticket>>,
    heard: bool,
}

impl Shared<'_> {
    fn lock(&mut self) -> parking_lot::MutexGuard<'_, Engine<Ticket>> {
        self.heard = true;
        let mut engine = self.engine.lock();
        engine.now = allrail_telemetry::nanoseconds();
        engine
    }
}

impl Sink for Shared<'_> {
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        self.lock().frame(link, header, payload);
    }

    fn lent(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        is_intact: &dyn Fn() -> bool,
    ) {
        self.lock().lent(link, header, payload, is_intact);
    }

    fn place(&mut self, link: LinkId, header: &Header) -> Span {
        self.lock().place(link, header)
    }

    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span> {
        self.engine.lock().claim(link, header)
    }

    fn heard(&mut self, link: LinkId) {
        self.engine.lock().heard(link);
    }

    fn landed(&mut self, link: LinkId, header: &Header) {
        self.lock().landed(link, header);
    }

    fn sent(&mut self, link: LinkId, header: &Header) {
        self.lock().sent(link, header);
    }

    fn down(&mut self, link: LinkId, cause: io::Error) {
        self.lock().down(link, cause);
    }
}
