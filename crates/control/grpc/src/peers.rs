//! Connections to the other members and the coordinator, by whatever way is left.

use crate::client::{Connection, Io, connect_by, dial};
use crate::tunnel::OPEN_LIMIT;
use crate::watched::Watched;
use crate::{Access, RoundTrip};
use allrail_types::Member;
use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::runtime::Handle;
use tonic::Status;

/// Past this many open connections to peers, all are dropped, to be made again when needed.
const MAX_CONNECTIONS: usize = 256;
/// How long the direct way has before each detour is tried beside it.
const HEAD_START: Duration = Duration::from_millis(400);
/// The pause between rounds of detours doubles up to this.
const LAST_PAUSE: Duration = Duration::from_secs(4);

/// What start-up has found out about the cables.
pub trait Map: Send + Sync {
    /// The members between this one and `member` on some ways there. They differ between attempts.
    fn detours(&self, member: Member, attempt: u64) -> Vec<Vec<Member>>;

    /// Whether a handshake has shown a member behind `ip`.
    fn is_proved(&self, ip: IpAddr) -> bool;
}

/// By member, its addresses and its incarnation. A vacant seat has no address.
pub type Contacts = Arc<[(Vec<SocketAddr>, u64)]>;

/// What attempts to connect need to know. They outlive a borrow of [`Peers`].
pub(crate) struct Directory {
    pub access: Access,
    pub round_trip: RoundTrip,
    contacts: Mutex<Contacts>,
    coordinator: Mutex<Vec<SocketAddr>>,
    map: Mutex<Option<(Member, Arc<dyn Map>)>>,
    attempts: AtomicU64,
}

/// Connections to the other members, shared by the actors.
pub struct Peers {
    pub(crate) directory: Arc<Directory>,
    /// The control thread's, so that no connection waits for a thread that is moving data.
    runtime: Handle,
    connections: DashMap<Member, Connection>,
}

impl Peers {
    /// A directory that is empty until [`introduce`](Self::introduce).
    pub fn new(access: Access, round_trip: RoundTrip, runtime: Handle) -> Self {
        let directory = Arc::new(Directory {
            access,
            round_trip,
            contacts: Default::default(),
            coordinator: Default::default(),
            map: Default::default(),
            attempts: Default::default(),
        });
        Self { directory, runtime, connections: DashMap::new() }
    }

    /// Sets every member's addresses and incarnation.
    pub fn introduce(&self, contacts: Vec<(Vec<SocketAddr>, u64)>) {
        let contacts = Contacts::from(contacts);
        let before = std::mem::replace(&mut *self.directory.contacts.lock(), contacts.clone());
        self.connections
            .retain(|&member, _| before.get(member as usize) == contacts.get(member as usize));
    }

    /// From now on a connection of member `me` that has no direct way goes through other members.
    pub fn follow(&self, me: Member, map: Arc<dyn Map>) {
        *self.directory.map.lock() = Some((me, map));
    }

    /// Every member's addresses and incarnation.
    pub fn contacts(&self) -> Contacts {
        self.directory.contacts.lock().clone()
    }

    /// By member, whether it has the address of `me`, and so is on its host.
    pub fn beside(&self, me: Member) -> Vec<bool> {
        let contacts = self.contacts();
        let ip = |member: usize| contacts.get(member)?.0.first().map(SocketAddr::ip);
        (0..contacts.len()).map(|member| ip(member) == ip(me as usize)).collect()
    }

    /// The job's round trip.
    pub fn round_trip(&self) -> &RoundTrip {
        &self.directory.round_trip
    }

    /// The connection to `member`.
    pub fn connection(&self, member: Member) -> Result<Connection, Status> {
        let incarnation =
            self.directory.contact(member).map_err(|_| Status::unavailable("no view yet"))?.1;
        if self.connections.len() >= MAX_CONNECTIONS && !self.connections.contains_key(&member) {
            self.connections.clear();
        }
        Ok(self
            .connections
            .entry(member)
            .or_insert_with(|| self.connect(Some(member), Some(incarnation)))
            .clone())
    }

    /// A new connection to the coordinator, which has these addresses.
    pub fn coordinator(&self, addresses: Vec<SocketAddr>) -> Connection {
        *self.directory.coordinator.lock() = addresses;
        self.connect(None, None)
    }

    fn connect(&self, goal: Option<Member>, incarnation: Option<u64>) -> Connection {
        let _inside = self.runtime.enter();
        let directory = self.directory.clone();
        connect_by(move || directory.clone().reach(goal), &self.directory.access, incarnation)
    }
}

impl Directory {
    pub fn contact(&self, member: Member) -> io::Result<(Vec<SocketAddr>, u64)> {
        let contact = self.contacts.lock().get(member as usize).cloned();
        Ok(contact.filter(|contact| !contact.0.is_empty()).ok_or(io::ErrorKind::NotFound)?)
    }

    /// A stream straight to `next`, as the first step to `goal`. Each is a member, or else the coordinator.
    pub async fn direct(
        self: Arc<Self>,
        next: Option<Member>,
        goal: Option<Member>,
    ) -> io::Result<Box<dyn Io>> {
        let addresses = match next {
            Some(member) => self.contact(member)?.0,
            None => self.coordinator.lock().clone(),
        };
        let map = self.map.lock().clone();
        let proved = |ip| map.as_ref().is_some_and(|(_, map)| map.is_proved(ip));
        let stream = dial(&addresses, self.access.tls.as_ref(), &self.round_trip, proved).await?;
        let round_trip = self.round_trip.clone();
        let another = Arc::new(move || self.clone().is_answered(goal));
        Ok(Box::new(Watched::new(stream, round_trip, another)))
    }

    /// Whether a new connection to `goal` is accepted or refused.
    fn is_answered(self: Arc<Self>, goal: Option<Member>) -> BoxFuture<'static, bool> {
        let is_refusal = |cause: io::Error| cause.kind() == io::ErrorKind::ConnectionRefused;
        self.reach(goal).map(move |outcome| outcome.err().is_none_or(is_refusal)).boxed()
    }

    /// A stream to `goal` by any way. A refusal is final, since it shows that the direct way works.
    async fn reach(self: Arc<Self>, goal: Option<Member>) -> io::Result<Box<dyn Io>> {
        let mut direct = self.clone().direct(goal, goal).boxed();
        let mut pause = HEAD_START;
        loop {
            let detour = async {
                self.round_trip.sleep(pause).await;
                self.round_trip.within(OPEN_LIMIT, self.clone().detour(goal)).await.flatten()
            };
            let cause = tokio::select! {
                outcome = &mut direct => match outcome {
                    Err(cause) if cause.kind() != io::ErrorKind::ConnectionRefused => cause,
                    outcome => return outcome,
                },
                stream = detour.boxed() => match stream {
                    Some(stream) => return Ok(stream),
                    None => {
                        pause = LAST_PAUSE.min(2 * pause);
                        continue;
                    }
                },
            };
            if self.map.lock().is_some() {
                // The direct way may fail at once, and many times in a row.
                tokio::time::sleep(HEAD_START).await;
            }
            let detour = self.round_trip.within(OPEN_LIMIT, self.clone().detour(goal));
            return detour.await.flatten().ok_or(cause);
        }
    }

    async fn detour(self: Arc<Self>, goal: Option<Member>) -> Option<Box<dyn Io>> {
        let (me, map) = self.map.lock().clone()?;
        let attempt = self.attempts.fetch_add(1, Relaxed);
        let members = self.contacts.lock().len().max(1) as u64;
        // The coordinator is mostly on rank 0's host. If not, any other rank may still reach it.
        let any = me == 0 || self.contact(0).is_err();
        let last = goal.unwrap_or(if any { (attempt % members) as Member } else { 0 });
        let mut routes = map.detours(last, attempt);
        routes.extend((goal.is_none() && last != me).then(Vec::new));
        let open = |(place, mut route): (u32, Vec<Member>)| -> BoxFuture<'static, _> {
            route.push(last);
            let tunnel = crate::tunnel::open(self.clone(), route, goal.is_none());
            Box::pin(
                tokio::time::sleep(self.round_trip.stretch(HEAD_START) / 2 * place)
                    .then(|()| tunnel),
            )
        };
        let attempts: Vec<_> = (0..).zip(routes).map(open).collect();
        Some((!attempts.is_empty()).then(|| select_ok(attempts))?.await.ok()?.0)
    }
}
