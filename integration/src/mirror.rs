//! A rail that costs nothing, to a peer that costs nothing.
//!
//! In an all-reduce between two ranks, each gets the frames that it sends, but for the other block. So
//! the mirror hands every frame back, and the real peer never sees it. Payloads are not copied: each
//! frame arrives in one of a few buffers that hold only ones, as if a NIC had written it there.
#![allow(unsafe_code)]

use allrail::unstable::*;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::wrappers::TcpListenerStream;

const SLOT_VALUES: usize = 64 << 10;
const SLOTS: usize = 16;
/// The most frames that are delivered together, as on RDMA.
const RUN: usize = 8;

/// The rail. Its links are opened over loopback, and use no socket after that.
pub struct Mirror {
    name: String,
    listener: std::net::TcpListener,
    frames: VecDeque<(LinkId, Header)>,
    slots: Vec<f32>,
    delivered: usize,
    /// Never readable, since frames come only from this rank.
    readiness: OwnedFd,
}

impl Mirror {
    /// A mirror that claims to be a port of 100 Gbit/s, which is about what one core can fill.
    pub fn open(name: String) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            name,
            listener,
            frames: VecDeque::new(),
            slots: vec![1.0; SLOTS * SLOT_VALUES],
            delivered: 0,
            readiness: eventfd(0, EventfdFlags::CLOEXEC)?,
        })
    }
}

impl Rail for Mirror {
    fn name(&self) -> &str {
        &self.name
    }

    fn lossless(&self) -> bool {
        false
    }

    fn hardware(&self) -> Hardware {
        Hardware { gigabits: 100, numa_node: None }
    }

    fn endpoints(&self) -> Vec<String> {
        self.listener.local_addr().iter().map(ToString::to_string).collect()
    }

    fn listen(
        &mut self,
        credentials: Arc<Credentials>,
    ) -> io::Result<LocalBoxStream<'static, Link>> {
        let incoming = TcpListenerStream::new(TcpListener::from_std(self.listener.try_clone()?)?);
        Ok(accept_all(incoming, move |mut stream| {
            let credentials = credentials.clone();
            async move {
                let (peer, label) = credentials.challenge(&mut stream).await?;
                Ok(Link { peer, label, state: Box::new(()) })
            }
        }))
    }

    fn dial(
        &self,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: &str,
        label: Label,
    ) -> LocalBoxFuture<'static, Result<Link, DialError>> {
        let endpoint = endpoint.to_owned();
        Box::pin(async move {
            credentials.introduce(&mut TcpStream::connect(endpoint).await?, peer, label).await?;
            Ok(Link { peer: peer.member, label, state: Box::new(()) })
        })
    }

    fn attach(&mut self, _: LinkId, _: Link) -> io::Result<()> {
        Ok(())
    }

    fn fence(&mut self, link: LinkId) {
        self.frames.retain(|frame| frame.0 != link);
    }

    unsafe fn post(&mut self, transfer: &Transfer) -> bool {
        let Transfer { link, header, .. } = *transfer;
        self.frames.push_back((link, Header { slot: header.slot ^ 1, ..header }));
        true
    }

    fn flush(&mut self, _: &mut dyn Sink) -> bool {
        false
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(&(link, _)) = self.frames.front() else { return false };
        let mut run = Vec::new();
        while run.len() < RUN
            && let Some((_, header)) = self
                .frames
                .pop_front_if(|frame| frame.0 == link && (frame.1.len > 0 || run.is_empty()))
        {
            let slot = &self.slots[self.delivered % SLOTS * SLOT_VALUES..][..SLOT_VALUES];
            if header.len == 0 {
                sink.frame(link, &header, &[]);
            } else {
                run.push((header, &bytemuck::cast_slice(slot)[..header.len as usize]));
                self.delivered += 1;
            }
        }
        sink.frames(link, &run);
        true
    }

    fn backlogged(&self) -> bool {
        false
    }

    fn arm(&mut self, _: &mut dyn Sink) -> bool {
        self.frames.is_empty()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
