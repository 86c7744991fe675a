//! The TCP rail: one network device, and non-blocking connections through it.
#![allow(unsafe_code)]

mod link;
mod port;

pub use port::Port;

use allrail_net::Stream;
use allrail_rail::{
    Credentials, DialError, Hardware, Health, Link, LinkId, Links, Rail, Sink, Transfer,
    accept_all, in_parallel,
};
use allrail_wire::{Identity, Label};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{LocalBoxStream, select_all};
use link::TcpLink;
use std::io;
use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use tokio_stream::wrappers::TcpListenerStream;

/// Up to this many links are read in turn, which saves a call to epoll.
const READ_ALL_UP_TO: usize = 2;

/// Carries frames over TCP. Its endpoints read `address:port/prefix`.
pub struct TcpRail {
    name: String,
    port: Arc<Port>,
    listeners: Vec<TcpListener>,
    endpoints: Vec<String>,
    links: Links<TcpLink>,
    /// The links that have frames to write.
    writing: Vec<LinkId>,
    /// New links whose first frames TLS has already read, along with the handshake.
    unread: Vec<LinkId>,
    /// Whether the last flush has both read and written the links that carry long frames.
    is_streaming: bool,
}

impl TcpRail {
    /// Listens on `port`.
    pub fn bind(mut port: Port) -> io::Result<Self> {
        let listeners = port.listen()?;
        let endpoint = |(listener, net): (&TcpListener, &ipnet::IpNet)| {
            let address = std::net::SocketAddr::new(net.addr(), listener.local_addr()?.port());
            Ok(format!("{address}/{}", net.prefix_len()))
        };
        Ok(Self {
            name: format!("tcp:{}", port.name),
            endpoints: listeners
                .iter()
                .zip(&port.addresses)
                .map(endpoint)
                .collect::<io::Result<_>>()?,
            port: Arc::new(port),
            listeners,
            links: Links::new()?,
            writing: Vec::new(),
            unread: Vec::new(),
            is_streaming: false,
        })
    }

    /// If several links carry long frames and there are helpers, gives each link a turn on some thread.
    /// Returns whether anything moved.
    #[inline]
    fn stream_in_parallel(&mut self, sink: &mut dyn Sink) -> bool {
        if self.links.count() < 2 || sink.helpers().is_none() {
            return false;
        }
        let streaming = self.links.iter_mut().filter(|(_, link)| link.is_streaming());
        let mut turns = Vec::from_iter(streaming.map(|(id, link)| (id, link, Ok(false))));
        if turns.len() < 2 {
            return false;
        }
        in_parallel(sink, &mut turns, |(id, link, outcome), sink| {
            *outcome = link.stream(*id, sink)
        });
        let outcomes = Vec::from_iter(turns.into_iter().map(|(id, _, outcome)| (id, outcome)));
        outcomes
            .into_iter()
            .fold(false, |any, (id, outcome)| self.links.settle(id, outcome, sink) | any)
    }

    fn read_from(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        let Some(link) = self.links.get(id) else { return false };
        let outcome = link.read(id, sink);
        self.links.settle(id, outcome, sink)
    }
}

fn into_link(stream: Stream, peer: u32, label: Label) -> io::Result<Link> {
    Ok(Link { peer, label, state: Box::new(TcpLink::new(port::into_polled(stream, &label)?)) })
}

impl Rail for TcpRail {
    fn name(&self) -> &str {
        &self.name
    }

    fn lossless(&self) -> bool {
        false
    }

    fn hardware(&self) -> Hardware {
        let device = self.port.device.as_deref();
        Hardware {
            gigabits: device.and_then(allrail_devices::megabits).unwrap_or(0) / 1000,
            numa_node: device.and_then(allrail_devices::numa_node),
        }
    }

    fn endpoints(&self) -> Vec<String> {
        self.endpoints.clone()
    }

    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>> {
        let listeners = self.listeners.drain(..).map(tokio::net::TcpListener::from_std);
        let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
        let port = self.port.clone();
        Ok(accept_all(
            select_all(listeners.into_iter().map(TcpListenerStream::new)),
            move |stream| {
                let credentials = credentials.clone();
                let port = port.clone();
                async move {
                    let mut stream = port.accept(stream).await?;
                    let (peer, label) = credentials.challenge(&mut stream).await?;
                    into_link(stream, peer, label)
                }
            },
        ))
    }

    fn dial(
        &self,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: &str,
        label: Label,
    ) -> LocalBoxFuture<'static, Result<Link, DialError>> {
        let port = self.port.clone();
        let address = endpoint.split('/').next().unwrap_or("").parse();
        async move {
            let address = address.map_err(|_| DialError::Refused("it has no address".into()))?;
            let mut stream = port.dial(address).await?;
            credentials.introduce(&mut stream, peer, label).await?;
            Ok(into_link(stream, peer.member, label)?)
        }
        .boxed_local()
    }

    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()> {
        let state = link.state.downcast::<TcpLink>().map_err(|_| io::ErrorKind::InvalidInput)?;
        self.unread.extend(state.has_unread().then_some(id));
        self.links.insert(id, *state)
    }

    // The kernel copies within each system call, so closing the socket is enough.
    fn fence(&mut self, id: LinkId) {
        self.links.remove(id);
        self.writing.retain(|&other| other != id);
    }

    fn health(&mut self, id: LinkId) -> Option<Health> {
        allrail_net::health(self.links.get(id)?).ok()
    }

    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        if let Some(link) = self.links.get(transfer.link) {
            if link.is_flushed() {
                self.writing.push(transfer.link);
            }
            // SAFETY: the caller's promise.
            unsafe { link.queue(transfer.header, transfer.memory) };
        }
        false
    }

    fn flush(&mut self, sink: &mut dyn Sink) -> bool {
        self.is_streaming = self.stream_in_parallel(sink);
        let mut progress = self.is_streaming;
        self.writing.retain(|&id| {
            let Some(link) = self.links.get(id) else { return false };
            let is_served = link.is_flushed() || (self.is_streaming && link.is_streaming());
            let outcome = if is_served { Ok(false) } else { link.write(id, sink) };
            let unfinished = !link.is_flushed();
            let changed = std::mem::replace(&mut link.watching_writes, unfinished) != unfinished;
            let watch = |moved| {
                if changed {
                    self.links.watch_writes(id, unfinished).map(|()| moved)
                } else {
                    Ok(moved)
                }
            };
            match outcome.and_then(watch) {
                Ok(moved) => {
                    progress |= moved;
                    unfinished
                }
                Err(cause) => {
                    self.links.remove(id);
                    sink.down(id, cause);
                    progress = true;
                    false
                }
            }
        });
        progress
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        if let Some(id) = self.unread.pop() {
            self.read_from(id, sink);
            return true;
        }
        if self.is_streaming {
            let mut others = self.links.ready();
            others.retain(|id| self.links.get(*id).is_some_and(|link| !link.is_streaming()));
            self.is_streaming = false;
            return others.into_iter().fold(true, |any, id| self.read_from(id, sink) | any);
        }
        if self.links.count() <= READ_ALL_UP_TO {
            return self.links.each(
                sink,
                |sink, id, link| link.read(id, sink),
                |sink, id, cause| sink.down(id, cause),
            );
        }
        self.links
            .ready()
            .into_iter()
            .fold(false, |progress, id| self.read_from(id, sink) | progress)
    }

    fn backlogged(&self) -> bool {
        !self.writing.is_empty()
    }

    fn arm(&mut self, _: &mut dyn Sink) -> bool {
        self.unread.is_empty() && self.links.ready().is_empty()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.links.readiness()
    }
}
