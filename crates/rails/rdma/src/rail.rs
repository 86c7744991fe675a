//! The rail itself: its links, its completion queue and its device's asynchronous events.

use crate::buffers::Buffers;
use crate::completions::{CompletionShare, MAX_OPENING};
use crate::connection::serial_of;
use crate::connector::{Connector, Options};
use crate::exchange::{Exchange, PairRequest};
use crate::handshake::HandshakeStream;
use crate::link::{RdmaLink, TICK};
use crate::pool::Pool;
use crate::verbs::AsyncEvent;
use allrail_rail::{
    Credentials, DialError, Hardware, Link, LinkId, Rail, Registry, Sink, Transfer, Usage,
};
use allrail_wire::{Identity, Label, PROOF_LIMIT};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use ibverbs::ibv_wc;
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

/// Reading asynchronous events takes a system call, so a rail that never sleeps does it only this often.
const EVENT_PERIOD: Duration = Duration::from_millis(20);
const POLLS_PER_CLOCK: u32 = 64;
const COMPLETIONS_AT_ONCE: usize = 32;

/// Carries frames over RoCE or InfiniBand. Its endpoints read `gid:port/prefix`.
pub struct RdmaRail {
    name: String,
    links: FxHashMap<LinkId, (RdmaLink, CompletionShare)>,
    serials: FxHashMap<u32, LinkId>,
    /// The links that may have work. They take turns, so that they share the pool.
    busy: VecDeque<LinkId>,
    pool: Pool,
    connector: Arc<Connector>,
    requests: Option<mpsc::Receiver<PairRequest>>,
    /// The completions to handle next.
    completions: Vec<ibv_wc>,
    epoll: OwnedFd,
    timer: OwnedFd,
    polls: u32,
    events_read: Instant,
}

impl RdmaRail {
    /// Opens a port. Peers reach it through `exchange`.
    pub fn open(options: Options, exchange: &Exchange) -> io::Result<Self> {
        let name = format!("rdma:{}", options.port.name());
        let connector = Arc::new(Connector::open(options, exchange.clone())?);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let tick = Timespec::try_from(TICK).expect("it is short");
        let period = Itimerspec { it_interval: tick, it_value: tick };
        rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &period)?;
        for source in connector.device.descriptors().into_iter().chain([timer.as_fd()]) {
            epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self {
            name,
            links: FxHashMap::default(),
            serials: FxHashMap::default(),
            busy: VecDeque::new(),
            pool: Pool {
                slots: connector.slots.clone(),
                buffers: Buffers::new(&connector.device),
                usage: Usage::default(),
            },
            requests: Some(exchange.requests(connector.endpoints())),
            connector,
            completions: Vec::with_capacity(COMPLETIONS_AT_ONCE),
            epoll,
            timer,
            polls: 0,
            events_read: Instant::now(),
        })
    }

    /// Runs `work` on a link, if it exists. Then lists the link as busy, or ends it if `work` failed.
    #[inline]
    fn with(
        &mut self,
        id: LinkId,
        sink: &mut dyn Sink,
        work: impl FnOnce(&mut RdmaLink, &mut dyn Sink) -> io::Result<()>,
    ) {
        let Some((link, _)) = self.links.get_mut(&id) else { return };
        match work(link, sink) {
            Ok(()) => self.busy.extend((!std::mem::replace(&mut link.listed, true)).then_some(id)),
            Err(cause) => self.end(id, cause, sink),
        }
    }

    #[cold]
    fn end(&mut self, id: LinkId, cause: io::Error, sink: &mut dyn Sink) {
        self.fence(id);
        sink.down(id, cause);
    }

    #[cold]
    fn end_all(&mut self, why: &str, sink: &mut dyn Sink) {
        for id in Vec::from_iter(self.links.keys().copied()) {
            self.end(id, io::Error::other(why), sink);
        }
    }

    #[cold]
    fn fail_device(&mut self, sink: &mut dyn Sink) {
        self.connector.dead.store(true, Relaxed);
        self.end_all("its device has failed", sink);
    }

    /// Reads the asynchronous events and the timer. Returns whether a link has ended.
    #[cold]
    fn poll_events(&mut self, sink: &mut dyn Sink) -> bool {
        let before = self.links.len();
        self.events_read = Instant::now();
        while let Some(event) = self.connector.device.next_event() {
            match event {
                AsyncEvent::Port(port) if port == self.connector.options.port.number => {
                    self.end_all("its port is down", sink)
                }
                AsyncEvent::Queue(serial) => {
                    if let Some(&id) = self.serials.get(&serial) {
                        self.end(id, io::Error::other("its queue pair has failed"), sink);
                    }
                }
                AsyncEvent::Fatal => self.fail_device(sink),
                AsyncEvent::Port(_) | AsyncEvent::Other => {}
            }
        }
        if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() {
            let retry_time = self.connector.options.quality.retry_time();
            for id in Vec::from_iter(self.links.keys().copied()) {
                self.with(id, sink, |link, _| link.tick(retry_time));
            }
        }
        self.links.len() < before
    }

    /// Hands each completion to its link, or to the handshake that it belongs to.
    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut completions = std::mem::take(&mut self.completions);
        if self.connector.device.poll(&mut completions).is_err() {
            self.fail_device(sink);
        }
        let any = !completions.is_empty();
        for completion in completions.drain(..) {
            let serial = serial_of(&completion);
            if let Some(&id) = self.serials.get(&serial) {
                self.with(id, sink, |link, sink| link.complete(&completion, id, sink));
            } else if let Some(attempt) = self.connector.users.in_handshake.get(&serial) {
                let _ = attempt.send(completion);
            }
        }
        self.completions = completions;
        any
    }
}

impl Rail for RdmaRail {
    fn name(&self) -> &str {
        &self.name
    }

    fn lossless(&self) -> bool {
        false
    }

    fn hardware(&self) -> Hardware {
        let port = &self.connector.options.port;
        Hardware { gigabits: port.gbit as u32, numa_node: port.numa_node() }
    }

    fn endpoints(&self) -> Vec<String> {
        self.connector.endpoints()
    }

    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>> {
        let requests = self.requests.take().ok_or(io::ErrorKind::AddrInUse)?;
        let connector = self.connector.clone();
        let accept =
            move |call| timeout(PROOF_LIMIT, connector.clone().accept(credentials.clone(), call));
        let attempts = ReceiverStream::new(requests).map(accept).buffer_unordered(MAX_OPENING);
        let note = |cause: &io::Error| tracing::debug!(%cause, "dropped a queue pair");
        Ok(attempts
            .filter_map(move |outcome| async move { outcome.ok()?.inspect_err(note).ok() })
            .boxed_local())
    }

    fn dial(
        &self,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: &str,
        label: Label,
    ) -> LocalBoxFuture<'static, Result<Link, DialError>> {
        let dial = self.connector.clone().dial(credentials, peer, endpoint.to_owned(), label);
        let silent = |_| Err(DialError::Failed("it does not answer".into()));
        Box::pin(async move { timeout(PROOF_LIMIT, dial).await.unwrap_or_else(silent) })
    }

    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()> {
        let mut handshake =
            link.state.downcast::<HandshakeStream>().map_err(|_| io::ErrorKind::InvalidInput)?;
        self.completions.extend(handshake.leftovers());
        self.serials.insert(handshake.connection.serial, id);
        self.links.insert(id, (RdmaLink::new(handshake.connection), handshake.share));
        Ok(())
    }

    fn fence(&mut self, id: LinkId) {
        if let Some((link, _share)) = self.links.remove(&id) {
            self.serials.remove(&link.connection.serial);
            self.busy.retain(|&other| other != id);
        }
    }

    fn registry(&self) -> Option<Arc<dyn Registry>> {
        Some(self.pool.buffers.clone())
    }

    fn usage(&self) -> Usage {
        self.pool.usage
    }

    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        if let Some((link, _)) = self.links.get_mut(&transfer.link) {
            // SAFETY: the caller's promise.
            unsafe { link.queue(transfer) };
            self.busy.extend((!std::mem::replace(&mut link.listed, true)).then_some(transfer.link));
        }
        false
    }

    fn flush(&mut self, sink: &mut dyn Sink) -> bool {
        let mut progress = false;
        for _ in 0..self.busy.len() {
            let Some(id) = self.busy.pop_front() else { break };
            let Some((link, _)) = self.links.get_mut(&id) else { continue };
            match link.advance(&mut self.pool, id, sink) {
                Ok(moved) => {
                    progress |= moved;
                    link.listed = link.is_busy();
                    self.busy.extend(link.listed.then_some(id));
                }
                Err(cause) => {
                    self.end(id, cause, sink);
                    progress = true;
                }
            }
        }
        if progress && self.busy.len() > 1 {
            self.busy.rotate_left(1);
        }
        progress
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        if self.connector.users.count.load(Relaxed) == 0 {
            return false;
        }
        self.polls = self.polls.wrapping_add(1);
        let due = self.polls.is_multiple_of(POLLS_PER_CLOCK)
            && self.events_read.elapsed() >= EVENT_PERIOD;
        let news = self.poll(sink) | (due && self.poll_events(sink));
        news | ((news || due) && self.flush(sink))
    }

    fn backlogged(&self) -> bool {
        !self.busy.is_empty()
    }

    fn arm(&mut self, sink: &mut dyn Sink) -> bool {
        if self.connector.device.notify().is_err() {
            self.fail_device(sink);
        }
        // A completion that came before the request for a notification causes none, so poll once more.
        !(self.poll(sink) | self.poll_events(sink) | self.flush(sink))
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
