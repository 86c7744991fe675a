//! Opens links on one port.
//!
//! The dialler sends its queue pair's record over gRPC. The acceptor answers once its own queue pair is
//! ready. The dialler then connects its queue pair and sends first, so nothing is sent before both are
//! ready. The job's handshake runs over the queue pair itself, which proves that the cable works.

use crate::completions::{
    COMPLETIONS_PER_CONNECTION, CompletionShare, CompletionUsers, queue_size,
};
use crate::connection::{self, Connection};
use crate::exchange::{Exchange, PairRequest};
use crate::handshake::HandshakeStream;
use crate::pool::SlotPair;
use crate::runs::frames_in_flight;
use crate::verbs::{Device, Quality};
use allrail_devices::{Gid, PartitionKey, RdmaPort};
use allrail_proto::{QueuePairRecord, QueuePairRequest};
use allrail_rail::{Credentials, DialError, Link};
use allrail_wire::{Identity, Label};
use ibverbs_sys::ibv_port_state::IBV_PORT_ACTIVE;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

/// The port flag that says that packets need a global route header.
const GRH_REQUIRED: u8 = 1;

/// A GID that a rail offers.
#[derive(Clone, Debug)]
pub struct Address {
    /// The GID.
    pub gid: Gid,
    /// The length of its subnet's prefix.
    pub prefix: u8,
}

/// The settings of one rail.
#[derive(Clone, Debug)]
pub struct Options {
    /// The port to use.
    pub port: RdmaPort,
    /// The GIDs to offer. There must be at least one.
    pub addresses: Vec<Address>,
    /// The key of the InfiniBand partition to use. With `None`, the port's best.
    pub partition: Option<u16>,
    /// The quality of service and the retransmission settings.
    pub quality: Quality,
    /// How many links the rail should have room for, if the device allows.
    pub links: usize,
    /// The longest RDMA write. The device's own limit applies if it is lower.
    pub message_bytes: u32,
}

/// The state that a rail shares with its attempts to open links.
pub struct Connector {
    pub device: Arc<Device>,
    pub options: Options,
    pub slots: SlotPair,
    partition_key: PartitionKey,
    exchange: Exchange,
    serials: AtomicU32,
    pub users: Arc<CompletionUsers>,
    pub dead: AtomicBool,
}

/// A new connection, its record, and the index of its GID.
type Prepared = (HandshakeStream, QueuePairRecord, u8);

impl Connector {
    pub fn open(options: Options, exchange: Exchange) -> io::Result<Self> {
        let partition_key = options.port.partition_key(options.partition).ok_or_else(|| {
            io::Error::other(match options.partition {
                Some(key) => format!(
                    "it lacks the key {key:#06x}, which ALLRAIL_RDMA_PARTITION_KEY asks for"
                ),
                None => "it is in no partition".into(),
            })
        })?;
        let completions = queue_size(options.links);
        let device = Device::open(&options.port.device, completions)?;
        if device.depth < connection::LEAST_DEPTH {
            return Err(io::Error::other(format!(
                "its queues hold only {} requests",
                device.depth
            )));
        }
        let RdmaPort { number, ethernet, gbit, .. } = options.port;
        let port = options.port.name();
        let mtu = 128 << device.port(number)?.active_mtu;
        tracing::info!(
            port,
            ethernet,
            gbit,
            mtu,
            partition_key = partition_key.key,
            windows = device.has_windows(),
            "opened an RDMA port"
        );
        Ok(Self {
            slots: SlotPair::new(&device, options.port.numa_node())?,
            device,
            options,
            partition_key,
            exchange,
            serials: Default::default(),
            users: Default::default(),
            dead: Default::default(),
        })
    }

    pub fn endpoints(&self) -> Vec<String> {
        let port = self.options.port.number.into();
        let show = |address: &Address| {
            format!("{}/{}", SocketAddr::new(address.gid.ip, port), address.prefix)
        };
        self.options.addresses.iter().map(show).collect()
    }

    fn prepare(self: &Arc<Self>, gid: &Gid) -> io::Result<Prepared> {
        let Options { port, message_bytes, .. } = &self.options;
        let state = self.device.port(port.number)?;
        let index = port
            .index_of(gid)
            .filter(|_| state.state == IBV_PORT_ACTIVE && !self.dead.load(Relaxed));
        let index = index.ok_or_else(|| io::Error::other(format!("{} is down", port.name())))?;
        let serial = self.serials.fetch_add(1, Relaxed);
        let others = self.users.count.fetch_add(1, Relaxed);
        let share = CompletionShare(self.users.clone(), serial);
        let (sender, completions) = mpsc::unbounded_channel();
        if others >= self.device.capacity / COMPLETIONS_PER_CONNECTION {
            return Err(io::Error::other(format!(
                "{} has room for only {others} links",
                port.name()
            )));
        }
        self.users.in_handshake.insert(serial, sender);
        let connection =
            Connection::new(&self.device, (port.number, self.partition_key.index), serial)
                .map_err(|cause| crate::explain(cause, crate::locked_now() + crate::LINK_BYTES))?;
        let record = QueuePairRecord {
            gid: match gid.ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets().into(),
                IpAddr::V6(ip) => ip.octets().into(),
            },
            lid: state.lid.into(),
            global: port.ethernet || state.flags & GRH_REQUIRED != 0,
            partition_key: self.partition_key.key.into(),
            number: connection.queue.number(),
            // Random, so that a late packet for an earlier queue pair with this number is rejected.
            first_packet: u32::from_le_bytes(allrail_wire::random().map_err(io::Error::other)?)
                >> 8,
            mtu: 128 << state.active_mtu,
            receives: connection.depth as u32,
            message_bytes: state.max_msg_sz.min(*message_bytes),
        };
        Ok((HandshakeStream::new(connection, share, completions), record, index))
    }

    fn join(
        &self,
        (handshake, own, index): &mut Prepared,
        theirs: &QueuePairRecord,
    ) -> io::Result<()> {
        if (theirs.receives as usize) < connection::LEAST_DEPTH
            || theirs.message_bytes < 2 * connection::SHORT_BYTES as u32
        {
            return Err(io::Error::other("its record makes no sense"));
        }
        if !self.partition_key.reaches(theirs.partition_key as u16) {
            return Err(io::Error::other(format!(
                "the partition keys {:#06x} and {:#06x} cannot reach each other: set ALLRAIL_RDMA_PARTITION_KEY",
                own.partition_key, theirs.partition_key
            )));
        }
        handshake.connection.begin(theirs.receives, own.message_bytes.min(theirs.message_bytes));
        handshake
            .connection
            .queue
            .connect((self.options.port.number, *index), own, theirs, self.options.quality)
            .map_err(|cause| {
                io::Error::other(format!("its queue pair cannot be connected: {cause}"))
            })
    }

    pub async fn dial(
        self: Arc<Self>,
        credentials: Arc<Credentials>,
        peer: Identity,
        endpoint: String,
        label: Label,
    ) -> Result<Link, DialError> {
        let theirs =
            endpoint.split('/').next().and_then(|address| address.parse::<SocketAddr>().ok());
        let fits =
            |own: &&Address| theirs.is_some_and(|theirs| own.gid.ip.is_ipv4() == theirs.is_ipv4());
        let own = self.options.addresses.iter().find(fits);
        let gid = own
            .ok_or_else(|| DialError::Failed("it has no address of this family".into()))?
            .gid
            .clone();
        let this = self.clone();
        let mut prepared = in_background(move || this.prepare(&gid)).await?;
        let request = QueuePairRequest { endpoint, record: Some(prepared.1.clone()) };
        let record = self.exchange.ask(peer.member, request).await?;
        let this = self.clone();
        let mut handshake =
            in_background(move || this.join(&mut prepared, &record).map(|()| prepared.0)).await?;
        handshake.write_u8(0).await?;
        credentials.introduce(&mut handshake, peer, label).await?;
        Ok(self.finish(handshake, peer.member, label))
    }

    pub async fn accept(
        self: Arc<Self>,
        credentials: Arc<Credentials>,
        (request, answer): PairRequest,
    ) -> io::Result<Link> {
        let this = self.clone();
        let ready = in_background(move || {
            let place = this.endpoints().iter().position(|endpoint| *endpoint == request.endpoint);
            let mut prepared = this.prepare(&this.options.addresses[place.unwrap_or(0)].gid)?;
            this.join(&mut prepared, &request.record.unwrap_or_default()).map(|()| prepared)
        });
        let mut handshake = match ready.await {
            Ok((handshake, record, _)) => answer.send(Ok(record)).map(|()| handshake).ok(),
            Err(cause) => answer.send(Err(cause)).ok().and(None),
        }
        .ok_or(io::ErrorKind::ConnectionAborted)?;
        handshake.read_u8().await?;
        let (peer, label) = credentials.challenge(&mut handshake).await?;
        Ok(self.finish(handshake, peer, label))
    }

    /// Sizes a new link for its round trip, and has the pool grow to match.
    fn finish(&self, mut handshake: HandshakeStream, peer: u32, label: Label) -> Link {
        let round_trip = handshake.round_trip.unwrap_or_default();
        let frames = frames_in_flight(self.options.port.gbit, round_trip);
        handshake.connection.frames_in_flight = frames;
        if !label.has(Label::PROBE) {
            let slots = self.slots.clone();
            let note = |cause: &io::Error| tracing::debug!(%cause, "the pool stays small");
            tokio::task::spawn_blocking(move || slots.grow_for(frames).inspect_err(note));
        }
        Link { peer, label, state: Box::new(handshake) }
    }
}

/// Runs verbs on another thread. Some take a second, and the rail's other links must not wait for that.
async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
