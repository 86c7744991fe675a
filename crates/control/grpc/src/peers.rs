//! Connections to the other members and the coordinator, over any route that works.

use crate::client::{Connection, connect_with};
use crate::connector::{Connector, Contacts, Routing};
use crate::{Access, RoundTrip};
use allrail_types::Member;
use dashmap::DashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::runtime::Handle;
use tonic::Status;

/// When this many connections to peers are open, all are dropped. They are reopened when needed.
const MAX_CONNECTIONS: usize = 256;

/// Connections to the other members, shared by the actors.
pub struct Peers {
    pub(crate) connector: Arc<Connector>,
    /// The control thread's runtime, so that no connection waits for a thread that is moving data.
    runtime: Handle,
    connections: DashMap<Member, Connection>,
}

impl Peers {
    /// Knows no member until [`set_contacts`](Self::set_contacts) is called.
    pub fn new(access: Access, round_trip: RoundTrip, runtime: Handle) -> Self {
        let connector = Arc::new(Connector {
            access,
            round_trip,
            contacts: Default::default(),
            coordinator: Default::default(),
            routing: Default::default(),
            attempts: Default::default(),
        });
        Self { connector, runtime, connections: DashMap::new() }
    }

    /// Sets every member's addresses and incarnation, and drops the connections to those that
    /// changed.
    pub fn set_contacts(&self, contacts: Vec<(Vec<SocketAddr>, u64)>) {
        let contacts = Contacts::from(contacts);
        let before = std::mem::replace(&mut *self.connector.contacts.lock(), contacts.clone());
        self.connections
            .retain(|&member, _| before.get(member as usize) == contacts.get(member as usize));
    }

    /// Lets connections go through other members when no direct route works. `me` is this member.
    pub fn set_routing(&self, me: Member, routing: Arc<dyn Routing>) {
        *self.connector.routing.lock() = Some((me, routing));
    }

    /// Every member's addresses and incarnation.
    pub fn contacts(&self) -> Contacts {
        self.connector.contacts.lock().clone()
    }

    /// For each member, whether it has the same IP address as `me`, and so is on the same host.
    pub fn same_host_as(&self, me: Member) -> Vec<bool> {
        let contacts = self.contacts();
        let ip = |member: usize| contacts.get(member)?.0.first().map(SocketAddr::ip);
        (0..contacts.len()).map(|member| ip(member) == ip(me as usize)).collect()
    }

    /// The job's round trip.
    pub fn round_trip(&self) -> &RoundTrip {
        &self.connector.round_trip
    }

    /// The connection to `member`.
    pub fn connection(&self, member: Member) -> Result<Connection, Status> {
        let incarnation =
            self.connector.contact(member).map_err(|_| Status::unavailable("no view yet"))?.1;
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
        *self.connector.coordinator.lock() = addresses;
        self.connect(None, None)
    }

    fn connect(&self, target: Option<Member>, incarnation: Option<u64>) -> Connection {
        let _inside = self.runtime.enter();
        let connector = self.connector.clone();
        connect_with(move || connector.clone().connect(target), &self.connector.access, incarnation)
    }
}
