//! Accepts connections for a gRPC server. A connection is *unproven* until one of its calls has
//! shown the job's token. This module limits how many are unproven, and for how long.

use futures_util::Stream;
use parking_lot::Mutex;
use socket2::{SockRef, Socket};
use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

/// The kernel drops a connection whose host is silent for this long. Clients give up much sooner,
/// so this only frees the connections that they have abandoned.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// An unproven connection is not closed to make room until it is this old. Otherwise the members of
/// a large job would evict each other. New connections wait in the kernel meanwhile.
const EVICTION_GRACE: Duration = Duration::from_millis(250);
/// How often a full acceptor checks for room.
const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// A second handle to an unproven connection's socket, through which the acceptor can close it.
pub struct Unproven(Mutex<Option<Socket>>);

impl Unproven {
    pub fn mark_proven(&self) {
        self.0.lock().take();
    }

    fn close(this: &Weak<Self>) {
        if let Some(socket) = this.upgrade().and_then(|this| this.0.lock().take()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub struct Acceptor {
    listener: TcpListener,
    /// How many connections may be unproven at once.
    max_unproven: usize,
    /// How long a connection may stay unproven.
    proof_limit: Duration,
    /// The connections that may still be unproven, with when each was accepted, oldest first.
    unproven: VecDeque<(Instant, Weak<Unproven>)>,
}

impl Acceptor {
    pub fn new(
        listener: std::net::TcpListener,
        max_unproven: usize,
        proof_limit: Duration,
    ) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::from_std(listener)?,
            max_unproven,
            proof_limit,
            unproven: VecDeque::new(),
        })
    }

    pub fn incoming(self) -> impl Stream<Item = (TcpStream, Arc<Unproven>)> {
        futures_util::stream::unfold(self, async |mut acceptor| {
            loop {
                match acceptor.admit().await {
                    Ok(connection) => return Some((connection, acceptor)),
                    // Out of descriptors, most likely: trying again at once would spin.
                    Err(_) => sleep(Duration::from_millis(50)).await,
                }
            }
        })
    }

    async fn admit(&mut self) -> io::Result<(TcpStream, Arc<Unproven>)> {
        let (stream, _) = self.listener.accept().await?;
        allrail_fork::keep_from_children(&stream);
        allrail_net::tune_for_control(&stream, SILENCE_LIMIT)?;
        self.make_room().await;
        let unproven = Arc::new(Unproven(Mutex::new(Some(SockRef::from(&stream).try_clone()?))));
        let handle = Arc::downgrade(&unproven);
        self.unproven.push_back((Instant::now(), handle.clone()));
        let proof_limit = self.proof_limit;
        tokio::spawn(async move {
            sleep(proof_limit).await;
            Unproven::close(&handle);
        });
        Ok((stream, unproven))
    }

    async fn make_room(&mut self) {
        while self.unproven.len() >= self.max_unproven {
            let before = self.unproven.len();
            self.unproven
                .retain(|(_, other)| other.upgrade().is_some_and(|other| other.0.lock().is_some()));
            if self.unproven.len() == before {
                match self.unproven.pop_front_if(|(since, _)| since.elapsed() >= EVICTION_GRACE) {
                    Some((_, oldest)) => Unproven::close(&oldest),
                    None => sleep(ROOM_CHECK_INTERVAL).await,
                }
            }
        }
    }
}
