//! A rail as a user would write one, from the public API alone: frames on a Unix socket.
#![allow(unsafe_code)]

use allrail::unstable::*;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

struct Wire {
    stream: UnixStream,
    unwritten: Vec<u8>,
    unread: Vec<u8>,
    /// The highest frame number that it has been given.
    highest: u32,
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// What a test sees of its rails, and does to them.
#[derive(Default)]
pub struct Panel {
    pub bytes: AtomicUsize,
    pub broken: AtomicBool,
    /// How many frames a link was given after one with a higher number.
    pub overtaken: AtomicUsize,
}

pub struct OwnRail {
    name: String,
    listener: Option<UnixListener>,
    wires: Links<Wire>,
    writing: Vec<LinkId>,
    panel: Arc<Panel>,
}

pub fn rail(panel: &Arc<Panel>) -> Box<dyn Rail> {
    let name = format!("own-rail-{:x}", fastrand::u128(..));
    let listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let wires = Links::new().unwrap();
    Box::new(OwnRail {
        name,
        listener: Some(listener),
        wires,
        writing: Vec::new(),
        panel: panel.clone(),
    })
}

fn link(stream: tokio::net::UnixStream, peer: u32, label: Label) -> io::Result<Link> {
    let wire = Wire {
        stream: stream.into_std()?,
        unwritten: Default::default(),
        unread: Default::default(),
        highest: 0,
    };
    Ok(Link { peer, label, state: Box::new(wire) })
}

impl Rail for OwnRail {
    fn name(&self) -> &str {
        "own"
    }

    fn lossless(&self) -> bool {
        false
    }

    fn endpoints(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>> {
        let listener = tokio::net::UnixListener::from_std(self.listener.take().unwrap())?;
        Ok(accept_all(
            tokio_stream::wrappers::UnixListenerStream::new(listener),
            move |mut stream| {
                let credentials = credentials.clone();
                async move {
                    let (peer, label) = credentials.challenge(&mut stream).await?;
                    link(stream, peer, label)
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
        let name =
            if self.panel.broken.load(Relaxed) { "\0".into() } else { format!("\0{endpoint}") };
        Box::pin(async move {
            let mut stream = tokio::net::UnixStream::connect(name).await?;
            credentials.introduce(&mut stream, peer, label).await?;
            Ok(link(stream, peer.member, label)?)
        })
    }

    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()> {
        self.wires.insert(id, *link.state.downcast().unwrap())
    }

    fn fence(&mut self, id: LinkId) {
        self.wires.remove(id);
    }

    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        let Some(wire) = self.wires.get(transfer.link) else { return false };
        self.writing.extend(wire.unwritten.is_empty().then_some(transfer.link));
        if !matches!(transfer.header.kind(), Some(Kind::Ack | Kind::Filler)) {
            self.panel.overtaken.fetch_add((transfer.header.number < wire.highest).into(), Relaxed);
            wire.highest = wire.highest.max(transfer.header.number);
        }
        wire.unwritten.extend_from_slice(transfer.header.as_bytes());
        // SAFETY: the link is there, so the caller's promise holds.
        wire.unwritten.extend_from_slice(unsafe { transfer.memory.bytes() });
        self.panel.bytes.fetch_add(transfer.memory.len(), Relaxed);
        true
    }

    // A broken socket shows when it is read.
    fn flush(&mut self, _: &mut dyn Sink) -> bool {
        let mut progress = false;
        self.writing.retain(|&id| {
            let Some(wire) = self.wires.get(id) else { return false };
            progress |= wire
                .stream
                .write(&wire.unwritten)
                .is_ok_and(|count| wire.unwritten.drain(..count).len() > 0);
            let more = !wire.unwritten.is_empty();
            self.wires.watch_writes(id, more).is_ok() && more
        });
        progress
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let read = |sink: &mut (dyn Sink + '_), id, wire: &mut Wire| {
            let before = wire.unread.len();
            match wire.stream.read_to_end(&mut wire.unread) {
                Err(cause)
                    if cause.kind() == io::ErrorKind::WouldBlock
                        && !self.panel.broken.load(Relaxed) => {}
                _ => return Err(io::Error::other("it broke")),
            }
            let progress = wire.unread.len() > before;
            while let Some(header) = Header::read(&wire.unread)
                && let Some(payload) = wire.unread[Header::BYTES..].get(..header.len as usize)
            {
                sink.frame(id, &header, payload);
                wire.unread.drain(..Header::BYTES + header.len as usize);
            }
            Ok(progress)
        };
        self.wires.each(sink, read, |sink, id, cause| sink.down(id, cause))
    }

    fn backlogged(&self) -> bool {
        !self.writing.is_empty()
    }

    fn arm(&mut self, _: &mut dyn Sink) -> bool {
        self.wires.ready().is_empty()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.wires.readiness()
    }
}
