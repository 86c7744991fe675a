//! Where a TCP rail listens, and how its connections are bound to its device.

use allrail_net::{Origin, PolledStream, Stream, Tls};
use allrail_wire::Label;
use ipnet::IpNet;
use socket2::SockRef;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;
use tokio::net::TcpStream;

/// TCP keep-alive keeps an idle connection known to a NAT, and ends one that has been dead for minutes. It
/// is slow on purpose: the channel decides whether to close a silent link, which may be its only one.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// A peer with a longer round trip is not on this LAN, whatever its subnet.
const LAN_ROUND_TRIP: Duration = Duration::from_micros(500);
/// How much of a striped link's queue the kernel may hold. An acknowledgement cannot overtake those
/// bytes, and a late acknowledgement makes the other direction look slow.
const STRIPED_UNSENT_BYTES: u32 = 32 << 10;

/// One network device, as a TCP rail uses it.
#[derive(Clone, Debug)]
pub struct Port {
    /// The rail's name after `tcp:`.
    pub name: String,
    /// The device that packets for its subnets must use. None for loopback.
    pub device: Option<String>,
    /// The addresses to listen on and dial from.
    pub addresses: Vec<IpNet>,
    /// The port to listen on. Zero takes a free one.
    pub number: u16,
    /// Whether another device is in one of this device's subnets, so that routing cannot tell them apart.
    pub has_twin: bool,
    /// What to encrypt with.
    pub tls: Option<Tls>,
}

impl Port {
    /// Opens a listener for each address. Addresses that cannot be bound yet are dropped, such as
    /// an IPv6 address during duplicate address detection.
    pub(crate) fn listen(&mut self) -> io::Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        let mut failure = None;
        for net in std::mem::take(&mut self.addresses) {
            let bound = self.has_twin || allrail_devices::is_link_local(net.addr());
            let device = self.device.as_deref().filter(|_| bound);
            match allrail_net::listen_on(SocketAddr::new(net.addr(), self.number), device) {
                Ok(listener) => {
                    listeners.push(listener);
                    self.addresses.push(net);
                }
                Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
                    failure = Some(cause)
                }
                Err(cause) => return Err(cause),
            }
        }
        failure.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }

    /// The address and device to reach `peer` from. Only a peer in one of this device's subnets is
    /// bound to the device, since a peer behind a router may answer through another.
    fn origin(&self, peer: IpAddr) -> Origin<'_> {
        let near = self.addresses.iter().find(|net| net.contains(&peer));
        let alike = |net: &&IpNet| {
            net.addr().is_ipv4() == peer.is_ipv4() && !allrail_devices::is_link_local(net.addr())
        };
        Origin {
            ip: near.or(self.addresses.iter().find(alike)).map(IpNet::addr),
            device: near.and(self.device.as_deref()),
        }
    }

    pub(crate) async fn dial(&self, address: SocketAddr) -> io::Result<Stream> {
        let stream = allrail_net::dial(address, self.origin(address.ip())).await?;
        self.avoid_bbr(&stream, address.ip());
        Stream::connect(stream, self.tls.as_ref()).await
    }

    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<Stream> {
        if let Some(device) = self.origin(stream.peer_addr()?.ip()).device {
            // This fails if the socket has inherited the listener's device, or on a kernel before 5.7.
            let _ = SockRef::from(&stream).bind_device(Some(device.as_bytes()));
        }
        self.avoid_bbr(&stream, stream.peer_addr()?.ip());
        Stream::accept(stream, self.tls.as_ref()).await
    }

    /// Replaces BBR on a LAN. BBR paces a connection at the share that it last had. A collective's
    /// connections take turns on one device, so pacing leaves the device idle. Behind a router or
    /// far away, BBR may be there for a reason, so it stays.
    fn avoid_bbr(&self, stream: &TcpStream, peer: IpAddr) {
        let socket = SockRef::from(stream);
        let near = peer.is_loopback() || self.addresses.iter().any(|net| net.contains(&peer));
        let near = near
            && allrail_net::health(stream).is_ok_and(|health| health.round_trip < LAN_ROUND_TRIP);
        if near && socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
            // Only Reno is always allowed.
            let _ =
                socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
        }
    }
}

/// Prepares a connection for frames, once it has passed the handshake.
pub fn into_polled(stream: Stream, label: &Label) -> io::Result<PolledStream> {
    allrail_net::keep_alive(stream.socket(), KEEP_ALIVE, KEEP_ALIVE)?;
    if label.has(Label::STRIPED) {
        SockRef::from(stream.socket()).set_tcp_notsent_lowat(STRIPED_UNSENT_BYTES)?;
    }
    PolledStream::new(stream)
}
