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

struct Connection {
    stream: UnixStream,
    unwritten: Vec<u8>,
    unread: Vec<u8>,
    /// The highest frame number that it has been given.
    highest: u32,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Shared with a test, which reads the rails' counters and can break the rails.
#[derive(Default)]
pub struct RailControls {
    pub bytes: AtomicUsize,
    pub broken: AtomicBool,
    /// How many frames a link was given after one with a higher number.
    pub overtaken: AtomicUsize,
}

pub struct OwnRail {
    name: String,
    listener: Option<UnixListener>,
    connections: Links<Connection>,
    writing: Vec<LinkId>,
    controls: Arc<RailControls>,
}

pub fn rail(controls: &Arc<RailControls>) -> Box<dyn Rail> {
    let name = format!("own-rail-{:x}", fastrand::u128(..));
    let listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let connections = Links::new().unwrap();
    let controls = controls.clone();
    Box::new(OwnRail { name, listener: Some(listener), connections, writing: Vec::new(), controls })
}

fn link(stream: tokio::net::UnixStream, peer: u32, label: Label) -> io::Result<Link> {
    let stream = stream.into_std()?;
    let connection = Connection { stream, unwritten: Vec::new(), unread: Vec::new(), highest: 0 };
    Ok(Link { peer, label, state: Box::new(connection) })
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
            if self.controls.broken.load(Relaxed) { "\0".into() } else { format!("\0{endpoint}") };
        Box::pin(async move {
            let mut stream = tokio::net::UnixStream::connect(name).await?;
            credentials.introduce(&mut stream, peer, label).await?;
            Ok(link(stream, peer.member, label)?)
        })
    }

    fn attach(&mut self, id: LinkId, link: Link) -> io::Result<()> {
        self.connections.insert(id, *link.state.downcast().unwrap())
    }

    fn fence(&mut self, id: LinkId) {
        self.connections.remove(id);
    }

    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        let Some(connection) = self.connections.get(transfer.link) else { return false };
        self.writing.extend(connection.unwritten.is_empty().then_some(transfer.link));
        if !matches!(transfer.header.kind(), Some(Kind::Ack | Kind::Filler)) {
            self.controls
                .overtaken
                .fetch_add((transfer.header.number < connection.highest).into(), Relaxed);
            connection.highest = connection.highest.max(transfer.header.number);
        }
        connection.unwritten.extend_from_slice(transfer.header.as_bytes());
        // SAFETY: the link exists, so the caller guarantees that the memory is valid.
        connection.unwritten.extend_from_slice(unsafe { transfer.memory.bytes() });
        self.controls.bytes.fetch_add(transfer.memory.len(), Relaxed);
        true
    }

    // Errors are ignored here, since `receive` reports a broken socket.
    fn flush(&mut self, _: &mut dyn Sink) -> bool {
        let mut progress = false;
        self.writing.retain(|&id| {
            let Some(connection) = self.connections.get(id) else { return false };
            progress |= connection
                .stream
                .write(&connection.unwritten)
                .is_ok_and(|count| connection.unwritten.drain(..count).len() > 0);
            let more = !connection.unwritten.is_empty();
            self.connections.watch_writes(id, more).is_ok() && more
        });
        progress
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let read = |sink: &mut (dyn Sink + '_), id, connection: &mut Connection| {
            let before = connection.unread.len();
            match connection.stream.read_to_end(&mut connection.unread) {
                Err(cause)
                    if cause.kind() == io::ErrorKind::WouldBlock
                        && !self.controls.broken.load(Relaxed) => {}
                _ => return Err(io::Error::other("it broke")),
            }
            let progress = connection.unread.len() > before;
            while let Some(header) = Header::read(&connection.unread)
                && let Some(payload) = connection.unread[Header::BYTES..].get(..header.len as usize)
            {
                sink.frame(id, &header, payload);
                connection.unread.drain(..Header::BYTES + header.len as usize);
            }
            Ok(progress)
        };
        self.connections.each(sink, read, |sink, id, cause| sink.down(id, cause))
    }

    fn backlogged(&self) -> bool {
        !self.writing.is_empty()
    }

    fn arm(&mut self, _: &mut dyn Sink) -> bool {
        self.connections.ready().is_empty()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.connections.readiness()
    }
}
