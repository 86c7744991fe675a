//! Opens a link: the handshake, then the dialler passes the memory and the acceptor confirms.

use crate::link::ShmLink;
use crate::memory::{self, Mapping};
use crate::ring::Capacity;
use crate::socket::{receive, send_file};
use allrail_rail::{Credentials, DialError, Link};
use allrail_wire::{Identity, Label};
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

/// The acceptor's answer if all is well.
const MAPPED: u8 = 1;

pub async fn dial(
    credentials: Arc<Credentials>,
    peer: Identity,
    name: String,
    label: Label,
) -> Result<Link, DialError> {
    let mut stream = UnixStream::connect(format!("\0{name}")).await?;
    allrail_fork::keep_from_children(&stream);
    credentials.introduce(&mut stream, peer, label).await?;
    let refused = |cause: &dyn std::fmt::Display| {
        DialError::Refused(format!("memory cannot be shared with it: {cause}"))
    };
    let file = memory::create()?;
    let memory = Mapping::new(&file).map_err(|cause| refused(&cause))?;
    stream.async_io(Interest::WRITABLE, || send_file(&stream, &file)).await?;
    // Only an explicit answer is a refusal. A peer that hangs up has merely abandoned this attempt.
    if stream.read_u8().await? != MAPPED {
        return Err(refused(&"it cannot map the memory"));
    }
    let link = ShmLink::new(stream.into_std()?, memory, 0, capacity(&label));
    Ok(Link { peer: peer.member, label, state: Box::new(link) })
}

pub async fn accept(mut stream: UnixStream, credentials: Arc<Credentials>) -> io::Result<Link> {
    let (peer, label) = credentials.challenge(&mut stream).await?;
    let (_, file) = stream.async_io(Interest::READABLE, || receive(&stream, &mut [0])).await?;
    let file = file.ok_or_else(|| io::Error::other("no shared memory came"));
    let memory = file.and_then(|file| Mapping::new(&file));
    stream.write_u8(if memory.is_ok() { MAPPED } else { !MAPPED }).await?;
    let link = ShmLink::new(stream.into_std()?, memory?, 1, capacity(&label));
    Ok(Link { peer, label, state: Box::new(link) })
}

/// The capacity of each of the link's two rings.
fn capacity(label: &Label) -> Capacity {
    match label.memory_bytes {
        0 => Capacity::default(),
        budget => Capacity::within(budget / 2),
    }
}
