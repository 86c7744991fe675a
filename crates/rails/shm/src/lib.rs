//! The shared-memory rail: a pair of rings in anonymous memory for each peer.
//!
//! Peers meet on an abstract Unix socket. It passes the memory's descriptor, wakes a sleeping peer,
//! and shows when the peer has gone. Neither the socket nor the memory has a name in a file system,
//! so nothing outlives a killed process, and the size of `/dev/shm` does not matter.
#![allow(unsafe_code)]

mod arena;
mod copy;
mod link;
mod memory;
mod ring;
mod setup;
mod socket;
mod sync;
#[cfg(test)]
mod tests;

use allrail_rail::{
    Credentials, DialError, DirectLink, Link, LinkId, Links, Rail, Registry, Sink, Transfer,
    accept_all, in_parallel,
};
use allrail_wire::{Identity, Label};
use arena::Arena;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use link::{LONG_BYTES, ShmLink};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use tokio_stream::wrappers::UnixListenerStream;

pub use ring::MAX_FRAME_BYTES;

/// Carries frames between processes that share a kernel and a network namespace.
pub struct ShmRail {
    listener: Option<UnixListener>,
    name: String,
    links: Links<ShmLink>,
    arena: Arc<Arena>,
    backlogged: bool,
    /// Whether the last driver had helpers. Long frames then wait for a flush, which can use those.
    has_helpers: bool,
}

impl ShmRail {
    /// Listens under a new name. Fails if this process may not create shared memory.
    pub fn bind() -> io::Result<Self> {
        memory::create()?;
        let id = u128::from_le_bytes(allrail_wire::random().map_err(io::Error::other)?);
        let name = format!("allrail-{id:032x}");
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        allrail_fork::keep_from_children(&listener);
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener: Some(listener),
            name,
            links: Links::new()?,
            arena: Arc::default(),
            backlogged: false,
            has_helpers: false,
        })
    }

    /// If several rings have long frames to write or to read, gives each busy ring a turn on some thread.
    /// Returns whether anything moved.
    fn stream_in_parallel(&mut self, sink: &mut dyn Sink) -> bool {
        let mut long = 0;
        let mut turns = Vec::new();
        for (id, link) in self.links.iter_mut() {
            for mut half in link.halves() {
                let Some(bytes) = half.next_frame_bytes() else { continue };
                long += usize::from(bytes >= LONG_BYTES);
                turns.push((id, half, Ok(false)));
            }
        }
        if long < 2 {
            return false;
        }
        in_parallel(sink, &mut turns, |(id, half, outcome), sink| {
            *outcome = half.take_turn(*id, sink, &self.arena)
        });
        let outcomes = Vec::from_iter(turns.into_iter().map(|(id, _, outcome)| (id, outcome)));
        outcomes
            .into_iter()
            .fold(false, |any, (id, outcome)| self.links.settle(id, outcome, sink) | any)
    }
}

fn down(sink: &mut (dyn Sink + '_), id: LinkId, cause: io::Error) {
    sink.down(id, cause);
}

impl Rail for ShmRail {
    fn name(&self) -> &str {
        "shm"
    }

    fn lossless(&self) -> bool {
        true
    }

    fn endpoints(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>> {
        let listener = self.listener.take().ok_or(io::ErrorKind::AlreadyExists)?;
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?);
        Ok(accept_all(incoming, move |stream| setup::accept(stream, credentials.clone())))
    }

    fn dial(
        &self,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: &str,
        label: Label,
    ) -> LocalBoxFuture<'static, Result<Link, DialError>> {
        setup::dial(credentials, peer, endpoint.to_owned(), label).boxed_local()
    }

    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()> {
        let state = link.state.downcast::<ShmLink>().map_err(|_| io::ErrorKind::InvalidInput)?;
        self.links.insert(id, *state)
    }

    // The peer never writes to a caller's buffer, and discards whatever it reads from one after this.
    fn fence(&mut self, id: LinkId) {
        self.links.remove(id);
    }

    fn registry(&self) -> Option<Arc<dyn Registry>> {
        Some(self.arena.clone())
    }

    fn direct(&mut self, link: LinkId) -> Option<&mut dyn DirectLink> {
        Some(self.links.get(link)?)
    }

    #[inline]
    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        match self.links.get(transfer.link) {
            Some(link) => {
                self.backlogged = true;
                let wait = self.has_helpers && transfer.memory.len() >= LONG_BYTES;
                // SAFETY: the caller's promise.
                unsafe { link.post(&transfer.header, transfer.memory, &self.arena, wait) }
            }
            None => false,
        }
    }

    fn flush(&mut self, sink: &mut dyn Sink) -> bool {
        if self.has_helpers && self.stream_in_parallel(sink) {
            return true;
        }
        if !std::mem::take(&mut self.backlogged) {
            return false;
        }
        let flush = |sink: &mut (dyn Sink + '_), id, link: &mut ShmLink| {
            let progress = link.flush(id, sink, &self.arena);
            self.backlogged |= link.backlogged();
            Ok(progress)
        };
        self.links.each(sink, flush, down)
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        self.has_helpers = sink.helpers().is_some();
        (self.has_helpers && self.stream_in_parallel(sink))
            || self.links.each(sink, |sink, id, link| link.receive(id, sink), down)
    }

    fn backlogged(&self) -> bool {
        self.backlogged
    }

    fn arm(&mut self, sink: &mut dyn Sink) -> bool {
        let ready = self.links.ready();
        for &id in &ready {
            if let Some(link) = self.links.get(id) {
                link.answer_doorbell();
            }
        }
        let busy = self.links.each(
            sink,
            |sink, id, link| Ok(link.arm(id, sink, &self.arena)? || !ready.is_empty()),
            down,
        );
        !busy
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.links.readiness()
    }
}
