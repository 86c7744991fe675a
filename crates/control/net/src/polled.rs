//! A connection outside tokio's reactor, for threads that poll it themselves.

use crate::Stream;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use tokio_rustls::TlsStream;

/// A non-blocking connection. With TLS it buffers some bytes in each direction.
pub struct PolledStream {
    socket: Socket,
    tls: Option<Box<rustls::Connection>>,
}

struct Socket(TcpStream);

impl Write for Socket {
    #[inline]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut control = SendAncillaryBuffer::default();
        Ok(rustix::net::sendmsg(&self.0, slices, &mut control, SendFlags::NOSIGNAL)?)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl PolledStream {
    /// Takes `stream` out of tokio's reactor.
    pub fn new(stream: Stream) -> io::Result<Self> {
        let (socket, tls) = match stream {
            Stream::Plain(socket) => (socket, None),
            Stream::Secure(stream) => match *stream {
                TlsStream::Client(stream) => {
                    let (socket, tls) = stream.into_inner();
                    (socket, Some(Box::new(tls.into())))
                }
                TlsStream::Server(stream) => {
                    let (socket, tls) = stream.into_inner();
                    (socket, Some(Box::new(tls.into())))
                }
            },
        };
        Ok(Self { socket: Socket(socket.into_std()?), tls })
    }

    /// Returns how many bytes of `slices` were taken, or `None` if no progress was possible.
    #[inline]
    pub fn send(&mut self, slices: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        let Some(tls) = &mut self.tls else {
            return unless_blocked(self.socket.write_vectored(slices));
        };
        let taken = tls.writer().write_vectored(slices)?;
        let written = unless_blocked(tls.write_tls(&mut self.socket))?;
        Ok((taken > 0 || written.is_some()).then_some(taken))
    }

    /// Whether buffered bytes are waiting for another [`send`](Self::send).
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Returns how many bytes were read, or `None` if none has arrived. The end of the stream is an
    /// error.
    #[inline]
    pub fn receive(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<Option<usize>> {
        let outcome = match (&mut self.tls, buffers) {
            (None, [buffer]) => {
                rustix::net::recv(&self.socket.0, &mut **buffer, RecvFlags::empty())
                    .map(|(count, _)| count)
                    .map_err(Into::into)
            }
            (None, buffers) => rustix::io::readv(&self.socket.0, buffers).map_err(Into::into),
            (Some(tls), buffers) => decrypt(tls, &mut self.socket.0, buffers),
        };
        match unless_blocked(outcome)? {
            Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")),
            count => Ok(count),
        }
    }

    /// Whether [`receive`](Self::receive) has buffered bytes to return, even if the socket is not
    /// readable.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.wants_read())
    }
}

fn decrypt(
    tls: &mut rustls::Connection,
    socket: &mut TcpStream,
    buffers: &mut [IoSliceMut<'_>],
) -> io::Result<usize> {
    while tls.wants_read() {
        if tls.read_tls(socket)? == 0 {
            return Ok(0);
        }
        // Corruption in transit is the link's fault, not the peer's. So it must not be reported as
        // `InvalidData`.
        tls.process_new_packets().map_err(io::Error::other)?;
    }
    tls.reader().read_vectored(buffers)
}

impl AsFd for PolledStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.0.as_fd()
    }
}

#[inline]
fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
