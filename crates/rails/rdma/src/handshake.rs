//! A connection that is not a link yet, as a byte stream for the handshake.

use crate::completions::CompletionShare;
use crate::connection::{Connection, Kind, SHORT_BYTES, invalid};
use ibverbs::ibv_wc;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc::UnboundedReceiver;

/// No handshake has more unread bytes.
const MAX_UNREAD_BYTES: usize = SHORT_BYTES;

pub struct HandshakeStream {
    pub connection: Connection,
    pub share: CompletionShare,
    /// This connection's completions, which the rail forwards. The queue pair's depth bounds their number.
    completions: UnboundedReceiver<ibv_wc>,
    unread: VecDeque<u8>,
    /// Messages from a peer that has already finished its handshake.
    early: Vec<ibv_wc>,
    written: u64,
    written_at: Option<Instant>,
    /// The shortest time from a write to its acknowledgement.
    pub round_trip: Option<Duration>,
}

impl HandshakeStream {
    pub fn new(
        connection: Connection,
        share: CompletionShare,
        completions: UnboundedReceiver<ibv_wc>,
    ) -> Self {
        Self {
            connection,
            share,
            completions,
            unread: VecDeque::new(),
            early: Vec::new(),
            written: 0,
            written_at: None,
            round_trip: None,
        }
    }

    /// The completions that the link is to take over.
    pub fn leftovers(&mut self) -> impl Iterator<Item = ibv_wc> {
        self.early.drain(..).chain(std::iter::from_fn(|| self.completions.try_recv().ok()))
    }

    fn poll_completion(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let completion =
            ready!(self.completions.poll_recv(context)).ok_or(io::ErrorKind::BrokenPipe)?;
        if completion.is_valid()
            && Kind::of(&completion).is_some_and(|kind| kind != Kind::Handshake)
        {
            self.early.push(completion);
        } else if let Some(message) = self.connection.complete(&completion)? {
            self.unread.extend(self.connection.bytes(&message));
            self.connection.release(message);
        }
        let fits = self.unread.len() <= MAX_UNREAD_BYTES;
        Poll::Ready(if fits { Ok(()) } else { Err(invalid("too long a greeting")) })
    }
}

impl AsyncRead for HandshakeStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        room: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            ready!(self.poll_completion(context))?;
        }
        let count = self.unread.read(room.initialize_unfilled())?;
        room.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HandshakeStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        while !self.connection.can_send() {
            ready!(self.poll_completion(context))?;
        }
        let count = bytes.len().min(SHORT_BYTES);
        self.connection.send(Kind::Handshake, [&bytes[..count], &[]]);
        self.written = self.connection.mark();
        self.written_at = Some(Instant::now());
        Poll::Ready(self.connection.commit().map(|_| count))
    }

    // Waits for delivery, since bytes that have not arrived are lost when the connection is dropped.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.connection.is_done(self.written) {
            ready!(self.poll_completion(context))?;
        }
        let latest = self.written_at.take().map(|at| at.elapsed());
        self.round_trip = self.round_trip.into_iter().chain(latest).min();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
