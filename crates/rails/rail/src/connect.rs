//! Opens links: the handshake over any byte stream, and a listener that strangers cannot block.

use allrail_types::Member;
use allrail_wire::{Identity, Intro, Label, PROOF_LIMIT, Proof, Role, Token, max_unproven};
use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::{self, FuturesUnordered, LocalBoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use rustix::io::Errno;
use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A connection that has passed the handshake, and is not attached to a rail yet.
pub struct Link {
    /// The member at the other end.
    pub peer: Member,
    /// What the link is for, according to the dialler.
    pub label: Label,
    /// The rail's own state for this connection.
    pub state: Box<dyn Any + Send>,
}

/// Why an attempt to open a link failed.
#[derive(Clone, Debug)]
pub enum DialError {
    /// Nothing listens at the endpoint, or a process other than the peer does.
    Refused(String),
    /// This process is out of descriptors, which is no fault of the peer's.
    Exhausted(String),
    /// Anything else. Another attempt may work.
    Failed(String),
}

impl std::fmt::Display for DialError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Refused(why) | Self::Exhausted(why) | Self::Failed(why)) = self;
        f.write_str(why)
    }
}

impl From<io::Error> for DialError {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused("it refuses connections".into()),
            _ if allrail_net::is_tls_refusal(&cause) => {
                Self::Refused(format!("TLS failed: {cause}"))
            }
            _ if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) => {
                Self::Exhausted(cause.to_string())
            }
            _ => Self::Failed(cause.to_string()),
        }
    }
}

/// What a member needs to authenticate itself and its peers.
pub struct Credentials {
    /// The job's secret.
    pub token: Token,
    /// The job's id.
    pub job: u64,
    /// This member.
    pub me: Identity,
    /// Every member's incarnation. In an elastic job they change, and a vacant seat has zero.
    pub incarnations: Vec<AtomicU64>,
}

impl Credentials {
    /// The dialler's half of the handshake.
    pub async fn introduce<S>(
        &self,
        stream: &mut S,
        peer: Identity,
        label: Label,
    ) -> Result<(), DialError>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let theirs = Intro::read(&read(stream).await?).map_err(DialError::Refused)?;
        if theirs.identity() != peer {
            return Err(DialError::Refused("another process has taken its address".into()));
        }
        let ours = Intro::new(self.me, label).map_err(io::Error::other)?;
        let proof = |role| Proof::new(&self.token, self.job, role, &theirs, &ours);
        stream.write_all(&[ours.as_bytes(), &proof(Role::Dialler).0].concat()).await?;
        stream.flush().await?;
        if !proof(Role::Acceptor).matches(&Proof(read(stream).await?)) {
            return Err(DialError::Refused("it does not hold the job's token".into()));
        }
        Ok(())
    }

    /// The acceptor's half of the handshake. Returns the dialler and its label.
    pub async fn challenge<S>(&self, stream: &mut S) -> io::Result<(Member, Label)>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let ours = Intro::new(self.me, Label::default()).map_err(io::Error::other)?;
        stream.write_all(ours.as_bytes()).await?;
        stream.flush().await?;
        let theirs = Intro::read(&read(stream).await?).map_err(io::Error::other)?;
        let proof = |role| Proof::new(&self.token, self.job, role, &ours, &theirs);
        let Identity { member, incarnation } = theirs.identity();
        let expected = self.incarnations.get(member as usize).map(|known| known.load(Relaxed));
        let known = member != self.me.member && incarnation != 0 && expected == Some(incarnation);
        if !(proof(Role::Dialler).matches(&Proof(read(stream).await?)) && known) {
            return Err(io::Error::other("it is not a member of this job"));
        }
        stream.write_all(&proof(Role::Acceptor).0).await?;
        stream.flush().await?;
        Ok((member, theirs.label))
    }
}

async fn read<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// Runs `handshake` on all incoming connections concurrently, and yields those that pass.
pub fn accept_all<S, F>(
    incoming: impl Stream<Item = io::Result<S>> + 'static,
    handshake: impl Fn(S) -> F + 'static,
) -> LocalBoxStream<'static, Link>
where
    S: std::os::fd::AsFd + 'static,
    F: Future<Output = io::Result<Link>> + 'static,
{
    let mut incoming = Box::pin(incoming.filter_map(async |connection| {
        if connection.is_err() {
            // Out of descriptors, most likely: trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        connection.ok().inspect(allrail_fork::keep_from_children)
    }));
    let mut running = FuturesUnordered::new();
    let mut handles = VecDeque::<AbortHandle>::new();
    let links = stream::poll_fn(move |context| {
        loop {
            while let Poll::Ready(Some(outcome)) = running.poll_next_unpin(context) {
                match outcome {
                    Ok(Ok(Ok(link))) => return Poll::Ready(Some(link)),
                    Ok(Ok(Err(cause))) => tracing::debug!(%cause, "dropped a connection"),
                    _ => tracing::debug!("dropped a stalled connection"),
                }
            }
            let Some(connection) = std::task::ready!(incoming.poll_next_unpin(context)) else {
                return Poll::Ready(None);
            };
            let (attempt, handle) =
                abortable(tokio::time::timeout(PROOF_LIMIT, handshake(connection)));
            // A finished handshake is marked as aborted, so that it does not count towards the limit.
            let ended = handle.clone();
            running.push(attempt.inspect(move |_| ended.abort()));
            handles.retain(|handle| !handle.is_aborted());
            handles.push_back(handle);
            if handles.len() > max_unproven() {
                handles.pop_front().inspect(AbortHandle::abort);
            }
        }
    });
    links.boxed_local()
}
