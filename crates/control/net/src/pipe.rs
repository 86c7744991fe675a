//! A connection that has left tokio, for threads that poll it themselves.

use crate::Stream;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use tokio_rustls::TlsStream;

/// A non-blocking connection. With TLS it holds back some bytes in each direction.
pub struct Pipe {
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

impl Pipe {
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

    /// Returns how many bytes it has finished with, or `None` if nothing could be done.
    #[inline]
    pub fn send(&mut self, slices: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        let Some(tls) = &mut self.tls else {
            return unless_blocked(self.socket.write_vectored(slices));
        };
        let taken = tls.writer().write_vectored(slices)?;
        let written = unless_blocked(tls.write_tls(&mut self.socket))?;
        Ok((taken > 0 || written.is_some()).then_some(taken))
    }

    /// Whether bytes that it has taken wait for another [`send`](Self::send).
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Returns how many bytes came, or `None` if none has. The end of the stream is an error.
    #[inline]
    pub fn receive(&mut self, rooms: &mut [IoSliceMut<'_>]) -> io::Result<Option<usize>> {
        let outcome = match (&mut self.tls, rooms) {
            (None, [room]) => rustix::net::recv(&self.socket.0, &mut **room, RecvFlags::empty())
                .map(|(count, _)| count)
                .map_err(Into::into),
            (None, rooms) => rustix::io::readv(&self.socket.0, rooms).map_err(Into::into),
            (Some(tls), rooms) => decrypt(tls, &mut self.socket.0, rooms),
        };
        match unless_blocked(outcome)? {
            Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")),
            count => Ok(count),
        }
    }

    /// Whether [`receive`](Self::receive) has something though the socket may not be readable.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.wants_read())
    }
}

fn decrypt(
    tls: &mut rustls::Connection,
    socket: &mut TcpStream,
    rooms: &mut [IoSliceMut<'_>],
) -> io::Result<usize> {
    while tls.wants_read() {
        if tls.read_tls(socket)? == 0 {
            return Ok(0);
        }
        // Damage on the way is the link's fault and not the peer's, so it is no `InvalidData`.
        tls.process_new_packets().map_err(io::Error::other)?;
    }
    tls.reader().read_vectored(rooms)
}

impl AsFd for Pipe {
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
