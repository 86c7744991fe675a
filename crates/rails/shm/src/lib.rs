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
    accept_all,
};
use allrail_wire::{Identity, Label};
use arena::Arena;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use link::ShmLink;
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
        })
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
                // SAFETY: the caller's promise.
                unsafe { link.post(&transfer.header, transfer.memory, &self.arena) }
            }
            None => false,
        }
    }

    fn flush(&mut self, sink: &mut dyn Sink) -> bool {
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
        self.links.each(sink, |sink, id, link| link.receive(id, sink), down)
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
