//! Listening and dialling.

use allrail_fork::keep_from_children;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;

/// How long a host's first address is tried alone, before its others are tried too.
const HEAD_START: Duration = Duration::from_millis(200);
/// How long a host's other addresses get to answer after the first has refused. They get twice as
/// long as the refusal took, if that is more. If one answers, the refusal came from a firewall. If
/// none does, the process has ended.
const REFUSAL_GRACE: Duration = Duration::from_millis(150);
/// How often a host that does not answer is dialled again.
const REDIAL: Duration = Duration::from_secs(1);
/// The shortest idle time before a keep-alive probe. A large job has thousands of connections.
const IDLE_PROBE: Duration = Duration::from_secs(10);

/// The local end of a connection. The routing table chooses whatever is not given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin<'a> {
    /// The source address.
    pub ip: Option<IpAddr>,
    /// The device that all of the connection's packets must use.
    pub device: Option<&'a str>,
}

fn socket(address: SocketAddr, device: Option<&str>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    keep_from_children(&socket);
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    match device.map(|device| socket.bind_device(Some(device.as_bytes()))) {
        // Before Linux 5.7 this needs privileges. Without them, the routing table decides.
        Some(Err(cause)) if cause.kind() != io::ErrorKind::PermissionDenied => Err(cause),
        _ => Ok(socket),
    }
}

/// Listens on `address`, even if the kernel still holds an earlier job's connections to it. An
/// unspecified address stands for all addresses, both IPv4 and IPv6.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip().is_unspecified() {
        match listen_on((Ipv6Addr::UNSPECIFIED, address.port()).into(), None) {
            Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    listen_on(address, None)
}

/// Binds exactly `address`, for connections that come in by `device` if one is given.
pub fn listen_on(address: SocketAddr, device: Option<&str>) -> io::Result<TcpListener> {
    let socket = socket(address, device)?;
    socket.set_reuse_address(true)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// Connects to `address`.
///
/// One long attempt gets through a slow network, but the kernel retries it less and less often. So
/// short attempts run alongside it, which notice at once when an outage ends.
pub async fn dial(address: SocketAddr, origin: Origin<'_>) -> io::Result<TcpStream> {
    let short_attempts = async {
        tokio::time::sleep(REDIAL).await;
        loop {
            if let Ok(outcome) = tokio::time::timeout(REDIAL, connect(address, origin)).await {
                return outcome;
            }
        }
    };
    tokio::select! {
        biased;
        outcome = connect(address, origin) => outcome,
        outcome = short_attempts => outcome,
    }
}

async fn connect(address: SocketAddr, origin: Origin<'_>) -> io::Result<TcpStream> {
    let socket = socket(address, origin.device)?;
    if let Some(ip) = origin.ip {
        socket.bind(&SocketAddr::new(ip, 0).into())?;
    }
    TcpSocket::from_std_stream(socket.into()).connect(address).await
}

/// Connects to whichever of one host's addresses answers. Only `first` is known to belong to that
/// host, so any error that is returned is the one from `first`.
pub async fn dial_first(first: SocketAddr, others: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let any_other = async |pause: Duration| {
        let mut attempts = JoinSet::new();
        for (position, &address) in (4..).zip(&others) {
            attempts.spawn(async move {
                tokio::time::sleep(pause / 4 * position).await;
                dial(address, Origin::default()).await
            });
        }
        while let Some(attempt) = attempts.join_next().await {
            if let Ok(Ok(stream)) = attempt {
                return Some(stream);
            }
        }
        None
    };
    let start = Instant::now();
    let cause = tokio::select! {
        outcome = dial(first, Origin::default()) => match outcome {
            Ok(stream) => return Ok(stream),
            Err(cause) => cause,
        },
        Some(stream) = any_other(HEAD_START) => return Ok(stream),
    };
    let limit = if cause.kind() == io::ErrorKind::ConnectionRefused {
        REFUSAL_GRACE.max(2 * start.elapsed().min(REDIAL))
    } else {
        Duration::MAX
    };
    // The outage of `first` may end while the others are still silent.
    let first_again = async {
        loop {
            tokio::time::sleep(REDIAL).await;
            if let Ok(stream) = dial(first, Origin::default()).await {
                return stream;
            }
        }
    };
    tokio::select! {
        other = tokio::time::timeout(limit, any_other(Duration::ZERO)) => {
            other.ok().flatten().ok_or(cause)
        }
        stream = first_again => Ok(stream),
    }
}

/// Makes the kernel probe a connection that has been idle for `idle`, and again after each
/// `interval`. The kernel resets the connection when nine probes in a row go unanswered.
pub fn keep_alive(stream: &impl AsFd, idle: Duration, interval: Duration) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(9);
    SockRef::from(stream).set_tcp_keepalive(&probes)
}

/// Sets up a connection that carries a few short messages. The kernel resets it when the peer's
/// host has acknowledged nothing for `limit`. A busy or stopped peer does not cause that, since its
/// kernel still acknowledges.
pub fn tune_for_control(stream: &impl AsFd, limit: Duration) -> io::Result<()> {
    keep_alive(stream, limit.max(IDLE_PROBE), limit / 10)?;
    let socket = SockRef::from(stream);
    // Where bulk data overflows a queue, this connection gets through only if it retransmits
    // without backing off. Linux does that only after slow start, which BBR never leaves on so
    // quiet a connection. A sandbox may lack both options.
    let _ = socket.set_tcp_congestion(b"reno");
    let _ = socket.set_tcp_thin_linear_timeouts(true);
    socket.set_tcp_user_timeout(Some(limit))
}
