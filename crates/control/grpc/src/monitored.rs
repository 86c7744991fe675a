//! A gRPC stream that is dropped for silence only once a new connection to its target works.

use crate::RoundTrip;
use allrail_net::Stream;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

/// How long a host on a LAN may acknowledge nothing before a new connection is tried.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);
/// How often a silent connection is checked while a new one is being tried.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Opens another connection to the same target, and returns whether that was answered.
pub(crate) type TryAnother = Arc<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

/// A stream that fails when it is silent while a new connection gets through. Nothing is lost by
/// that, since calls are retried. If the silence is only a long queue, the old connection is
/// answered first, and is kept.
pub(crate) struct MonitoredStream {
    stream: Stream,
    round_trip: RoundTrip,
    try_another: TryAnother,
    /// When to check next. It is set only after a write, so that an idle connection costs nothing.
    timer: Option<Pin<Box<Sleep>>>,
    /// The new connection that is being tried.
    attempt: Option<BoxFuture<'static, bool>>,
}

impl MonitoredStream {
    pub fn new(stream: Stream, round_trip: RoundTrip, try_another: TryAnother) -> Self {
        Self { stream, round_trip, try_another, timer: None, attempt: None }
    }

    fn check_silence(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while let Some(timer) = &mut self.timer {
            let answer = self.attempt.as_mut().map(|attempt| attempt.poll_unpin(context));
            self.attempt.take_if(|_| answer.is_some_and(|answer| answer.is_ready()));
            let is_answered = answer == Some(Poll::Ready(true));
            if !is_answered && timer.poll_unpin(context).is_pending() {
                break;
            }
            let health = allrail_net::health(self.stream.socket())?;
            let limit = self.round_trip.stretch(SILENCE_LIMIT);
            if !health.is_waiting {
                self.timer = None;
                self.attempt = None;
            } else if health.since_acknowledgement < limit {
                self.attempt = None;
                timer.as_mut().reset(Instant::now() + (limit - health.since_acknowledgement));
            } else if is_answered {
                return Err(io::ErrorKind::TimedOut.into());
            } else {
                self.attempt.get_or_insert_with(&*self.try_another);
                timer.as_mut().reset(Instant::now() + CHECK_INTERVAL);
            }
        }
        Ok(())
    }
}

impl AsyncRead for MonitoredStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_pending() {
            self.check_silence(context)?;
        }
        read
    }
}

impl AsyncWrite for MonitoredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(SILENCE_LIMIT)));
        self.check_silence(context)?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
