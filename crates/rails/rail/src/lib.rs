//! The [`Rail`] trait, and what its implementations share.
//!
//! A rail is one local device, and a link is one of its connections to a peer. A rail moves frames and
//! knows nothing of calls: numbering, credit and replay belong to the channels.
#![allow(unsafe_code)]

mod connect;
mod direct;
mod links;
mod pages;
mod parallel;
mod span;

pub use allrail_net::Health;
pub use connect::{Credentials, DialError, Link, accept_all};
pub use direct::{DirectLink, Offered, Peeked};
pub use links::Links;
pub use pages::Pages;
pub use parallel::{Helpers, in_parallel};
pub use span::Span;

use allrail_wire::{Header, Identity, Label};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Identifies a link. A member never uses an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// One frame on its way out.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The link to send it on. If that link is gone, the transfer is dropped unread.
    pub link: LinkId,
    /// The header.
    pub header: Header,
    /// The payload.
    pub memory: Span,
}

/// A frame that has arrived: its header and its payload.
pub type Frame<'a> = (Header, &'a [u8]);

/// A rail's counters, if it keeps any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The work requests that the rail has posted to its device.
    pub work_requests: u64,
    /// The payload bytes that the rail has copied through its own buffers, in either direction.
    pub copied_bytes: u64,
}

/// What is known of a rail's device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    /// The port's rate in Gbit/s, or zero if that is unknown.
    pub gigabits: u32,
    /// The NUMA node that the device is attached to.
    pub numa_node: Option<u32>,
}

/// Where a rail reports what happened.
pub trait Sink {
    /// A whole frame has arrived. `payload` is a view of the rail's own memory.
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]);

    /// Several whole frames have arrived, in this order. The sink may read them in parallel.
    fn frames(&mut self, link: LinkId, frames: &[Frame<'_>]) {
        frames.iter().for_each(|(header, payload)| self.frame(link, header, payload));
    }

    /// A whole zero-copy frame has arrived. `payload` is the sender's own memory, which the sender may
    /// change at any time. What was read from it is valid only if `is_intact` returns true afterwards.
    fn lent(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        is_intact: &dyn Fn() -> bool,
    ) {
        let copy = payload.to_vec();
        if is_intact() {
            self.frame(link, header, &copy);
        }
    }

    /// Asks where to write a payload that is still arriving. The span has `header.len` bytes, and
    /// belongs to the rail until it reports [`landed`](Self::landed) or the link ends.
    fn place(&mut self, link: LinkId, header: &Header) -> Span;

    /// Like [`place`](Self::place), for a frame that the peer has only announced. Returns `None` unless a
    /// caller's buffer waits for the frame. A link may claim several spans, and must fill them in order.
    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span>;

    /// Part of a frame has arrived, which shows that a slow link is alive.
    fn heard(&mut self, link: LinkId);

    /// The payload is complete in the oldest span that the link was given.
    fn landed(&mut self, link: LinkId, header: &Header);

    /// The rail has finished with the memory of the transfer that had this header.
    fn sent(&mut self, link: LinkId, header: &Header);

    /// The link broke, and the rail has fenced it.
    fn down(&mut self, link: LinkId, cause: io::Error);

    /// The threads that [`in_parallel`] would use, if there are any.
    fn helpers(&mut self) -> Option<&mut dyn Helpers> {
        None
    }
}

/// Registers callers' memory with one rail. It is a separate object, since registering can take
/// seconds, and the rail must move frames meanwhile.
pub trait Registry: Send + Sync {
    /// Lets a rail that can use only its own memory map that over `pages`, which must be unused so far.
    fn adopt(self: Arc<Self>, pages: &mut Pages) -> io::Result<()> {
        let _ = pages;
        Ok(())
    }

    /// Registers `memory`, which is not empty.
    ///
    /// # Safety
    /// It must stay mapped and writable until [`deregister`](Self::deregister), or the rail's end.
    unsafe fn register(&self, memory: Span) -> io::Result<()>;

    /// Undoes one [`register`](Self::register). Transfers that have begun still finish.
    fn deregister(&self, memory: Span);
}

/// A device that carries frames. No method blocks.
///
/// A link delivers its frames in order, except that a [`Kind::Ack`](allrail_wire::Kind::Ack) may
/// overtake others. The rail is also driven while its links are being opened.
pub trait Rail: Send {
    /// The rail's name, as users see it.
    fn name(&self) -> &str;

    /// Whether a sent frame arrives unless the peer dies. Such a rail's frames are never replayed.
    fn lossless(&self) -> bool;

    /// The device's rate and place, from which the rank sizes its pipelines and places its threads.
    fn hardware(&self) -> Hardware {
        Hardware::default()
    }

    /// The addresses at which a peer can dial this rail. Any one of them will do.
    fn endpoints(&self) -> Vec<String>;

    /// The links that peers open, once they have passed the handshake. Called once, inside tokio.
    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>>;

    /// Makes one attempt to open a link to `peer`.
    fn dial(
        &self,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: &str,
        label: Label,
    ) -> LocalBoxFuture<'static, Result<Link, DialError>>;

    /// Starts to use a link from [`listen`](Self::listen) or [`dial`](Self::dial).
    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()>;

    /// Ends a link, even in mid-frame. Afterwards the device touches no memory that it was given
    /// for that link.
    fn fence(&mut self, link: LinkId);

    /// Where to register callers' memory, if the device needs that for zero-copy transfers.
    fn registry(&self) -> Option<Arc<dyn Registry>> {
        None
    }

    /// The link's health, if the transport has acknowledgements of its own, as TCP does. Without
    /// those, only the answers of the peer's program show that a link is alive.
    fn health(&mut self, link: LinkId) -> Option<Health> {
        let _ = link;
        None
    }

    /// The link, if a calling thread may use it directly.
    #[doc(hidden)]
    fn direct(&mut self, link: LinkId) -> Option<&mut dyn DirectLink> {
        let _ = link;
        None
    }

    /// The rail's counters so far.
    fn usage(&self) -> Usage {
        Usage::default()
    }

    /// Queues a frame. Returns true if the rail has already finished with the memory. Otherwise it
    /// reports that later through [`Sink::sent`], unless the link ends first.
    ///
    /// # Safety
    /// While its link lasts, the transfer's memory must be readable and unchanged until the rail
    /// has finished with it.
    unsafe fn post(&mut self, transfer: &Transfer) -> bool;

    /// Sends as many of the posted frames as it can. Returns whether anything happened.
    fn flush(&mut self, sink: &mut dyn Sink) -> bool;

    /// Delivers what has arrived. Returns whether anything happened.
    fn receive(&mut self, sink: &mut dyn Sink) -> bool;

    /// Whether posted frames wait for room, or for a [`flush`](Self::flush).
    fn backlogged(&self) -> bool;

    /// Prepares to sleep on [`readiness`](Self::readiness). Returns false if there is work already.
    fn arm(&mut self, sink: &mut dyn Sink) -> bool;

    /// After [`arm`](Self::arm), becomes readable when the rail has work.
    fn readiness(&self) -> BorrowedFd<'_>;
}

/// Posts `transfer`, and tells `sink` if the rail has finished with it at once.
///
/// # Safety
/// As for [`Rail::post`].
#[inline]
pub unsafe fn submit(rail: &mut dyn Rail, transfer: Transfer, sink: &mut (impl Sink + ?Sized)) {
    // SAFETY: the caller's promise.
    if unsafe { rail.post(&transfer) } {
        sink.sent(transfer.link, &transfer.header);
    }
}
