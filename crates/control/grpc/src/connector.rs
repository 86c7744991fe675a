//! Opens a stream to a member or the coordinator: directly, or else through other members.
//!
//! A `target` is a member, or `None` for the coordinator.

use crate::client::{Io, connect_with, describe, dial};
use crate::monitored::MonitoredStream;
use crate::tunnel::{CHUNK_BYTES, OPEN_LIMIT, read_chunks, write_chunks};
use crate::{Access, RoundTrip};
use allrail_proto::Passage;
use allrail_proto::tunnel_client::TunnelClient;
use allrail_types::{Backoff, Member};
use allrail_wire::MAX_RELAYS;
use futures_util::future::{BoxFuture, select_ok};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How long a direct connection is tried alone, before relayed ones are tried too.
const HEAD_START: Duration = Duration::from_millis(400);
/// The pause between rounds of relayed attempts doubles up to this.
const MAX_PAUSE: Duration = Duration::from_secs(4);

/// The routes between members, as start-up has discovered them.
pub trait Routing: Send + Sync {
    /// Some routes to `member`, each as the list of its relays. The routes differ between attempts.
    fn relay_routes(&self, member: Member, attempt: u64) -> Vec<Vec<Member>>;

    /// Whether a handshake has shown that `ip` leads to a member of this job.
    fn is_verified(&self, ip: IpAddr) -> bool;
}

/// Each member's addresses and incarnation. A vacant seat has no address.
pub type Contacts = Arc<[(Vec<SocketAddr>, u64)]>;

/// The part of [`Peers`](crate::Peers) that connection attempts use. It is shared, since they
/// outlive any borrow.
pub(crate) struct Connector {
    pub access: Access,
    pub round_trip: RoundTrip,
    pub contacts: Mutex<Contacts>,
    pub coordinator: Mutex<Vec<SocketAddr>>,
    /// This process's own member number and the routes, once start-up has found them.
    pub routing: Mutex<Option<(Member, Arc<dyn Routing>)>>,
    /// Counts the relayed attempts, so that each tries other routes.
    pub attempts: AtomicU64,
}

impl Connector {
    pub fn contact(&self, member: Member) -> io::Result<(Vec<SocketAddr>, u64)> {
        let contact = self.contacts.lock().get(member as usize).cloned();
        Ok(contact.filter(|contact| !contact.0.is_empty()).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Opens a stream directly to `next`, which is the first hop to `target`, or `target` itself.
    pub async fn connect_direct(
        self: Arc<Self>,
        next: Option<Member>,
        target: Option<Member>,
    ) -> io::Result<Box<dyn Io>> {
        let addresses = match next {
            Some(member) => self.contact(member)?.0,
            None => self.coordinator.lock().clone(),
        };
        let routing = self.routing.lock().clone();
        let is_verified = |ip| routing.as_ref().is_some_and(|(_, routing)| routing.is_verified(ip));
        let stream =
            dial(&addresses, self.access.tls.as_ref(), &self.round_trip, is_verified).await?;
        let round_trip = self.round_trip.clone();
        let another = Arc::new(move || self.clone().is_answered(target));
        Ok(Box::new(MonitoredStream::new(stream, round_trip, another)))
    }

    /// Whether a new connection to `target` gets any answer, even a refusal.
    fn is_answered(self: Arc<Self>, target: Option<Member>) -> BoxFuture<'static, bool> {
        let is_refusal = |cause: io::Error| cause.kind() == io::ErrorKind::ConnectionRefused;
        self.connect(target).map(move |outcome| outcome.err().is_none_or(is_refusal)).boxed()
    }

    /// Opens a stream to `target`, directly or through relays. A refusal is final, since it shows
    /// that the direct route works.
    pub async fn connect(self: Arc<Self>, target: Option<Member>) -> io::Result<Box<dyn Io>> {
        let mut direct = self.clone().connect_direct(target, target).boxed();
        let try_relays =
            || self.round_trip.within(OPEN_LIMIT, self.clone().connect_relayed(target));
        let mut backoff = Backoff::new(HEAD_START, MAX_PAUSE);
        loop {
            let relayed = async {
                self.round_trip.sleep(backoff.pause()).await;
                try_relays().await.flatten()
            };
            let cause = tokio::select! {
                outcome = &mut direct => match outcome {
                    Err(cause) if cause.kind() != io::ErrorKind::ConnectionRefused => cause,
                    outcome => return outcome,
                },
                stream = relayed.boxed() => match stream {
                    Some(stream) => return Ok(stream),
                    None => continue,
                },
            };
            if self.routing.lock().is_some() {
                // A direct attempt may fail at once, many times in a row.
                tokio::time::sleep(HEAD_START).await;
            }
            return try_relays().await.flatten().ok_or(cause);
        }
    }

    async fn connect_relayed(self: Arc<Self>, target: Option<Member>) -> Option<Box<dyn Io>> {
        let (me, routing) = self.routing.lock().clone()?;
        let attempt = self.attempts.fetch_add(1, Relaxed);
        let members = self.contacts.lock().len().max(1) as u64;
        // The coordinator is usually on rank 0's host. If not, any other rank may still reach it.
        let any = me == 0 || self.contact(0).is_err();
        let last = target.unwrap_or(if any { (attempt % members) as Member } else { 0 });
        let mut routes = routing.relay_routes(last, attempt);
        routes.extend((target.is_none() && last != me).then(Vec::new));
        let open = |(position, mut route): (u32, Vec<Member>)| -> BoxFuture<'static, _> {
            route.push(last);
            let tunnel = self.clone().tunnel(route, target.is_none());
            Box::pin(
                tokio::time::sleep(self.round_trip.stretch(HEAD_START) / 2 * position)
                    .then(|()| tunnel),
            )
        };
        let attempts: Vec<_> = (0..).zip(routes).map(open).collect();
        Some((!attempts.is_empty()).then(|| select_ok(attempts))?.await.ok()?.0)
    }

    /// Opens a stream to the last member of `route`. With `to_coordinator`, the stream passes
    /// through all of `route`, and ends at the coordinator.
    pub async fn tunnel(
        self: Arc<Self>,
        route: Vec<Member>,
        to_coordinator: bool,
    ) -> io::Result<Box<dyn Io>> {
        let target = route.last().copied().filter(|_| !to_coordinator);
        let (next, rest) = match route[..] {
            [] if to_coordinator => return self.connect_direct(target, target).await,
            [_] if !to_coordinator => return self.connect_direct(target, target).await,
            [next, ref rest @ ..] if rest.len() <= MAX_RELAYS => (next, rest.to_vec()),
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        };
        let access = self.access.clone();
        let incarnation = self.contact(next)?.1;
        let mut client = TunnelClient::new(connect_with(
            move || self.clone().connect_direct(Some(next), target),
            &access,
            Some(incarnation),
        ));
        let (near, far) = tokio::io::duplex(CHUNK_BYTES);
        let (reader, writer) = tokio::io::split(far);
        let first = Passage { route: rest, to_coordinator, bytes: Vec::new() };
        let answer =
            client.open(stream::iter([first]).chain(read_chunks(reader)).boxed()).boxed().await;
        // A relay's error must not be mistaken for a refusal by the target itself.
        let incoming = answer.map_err(|status| io::Error::other(describe(&status)))?.into_inner();
        tokio::spawn(write_chunks(incoming, writer).map(|()| drop(client)));
        Ok(Box::new(near))
    }
}
