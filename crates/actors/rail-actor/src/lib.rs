//! The actor that owns one rail, and the methods that dial a peer through it.
#![allow(unsafe_code)]

mod actor;

pub use actor::{RailActor, Watch};

use actix::Addr;
use actor::Dial;
use allrail_grpc::Peers;
use allrail_rail::{DialError, Link};
use allrail_types::Member;
use allrail_wire::{Identity, Label};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;

/// The rails' actors, and the peers that they can dial.
pub struct RailActors {
    /// The other members.
    pub peers: Arc<Peers>,
    /// The actors, by rail.
    pub rails: Vec<Addr<RailActor>>,
}

impl RailActors {
    /// Makes one attempt to open a link. It may take `limit`, stretched for the job's round trip.
    pub async fn dial(
        &self,
        rail: usize,
        member: Member,
        endpoint: &str,
        label: Label,
        limit: Duration,
    ) -> Result<Link, DialError> {
        let peer = Identity { member, incarnation: self.peers.contacts()[member as usize].1 };
        let (outcome, answer) = oneshot::channel();
        let span = tracing::Span::current();
        self.rails[rail].do_send(Dial { peer, endpoint: endpoint.into(), label, outcome, span });
        match self.peers.round_trip().within(limit, answer).await {
            Some(outcome) => outcome.map_err(|cause| DialError::Failed(cause.to_string()))?,
            None => Err(DialError::Failed("it does not answer".into())),
        }
    }

    /// Checks that `member` answers at `endpoint`. No link is kept.
    pub async fn probe(
        &self,
        rail: usize,
        member: Member,
        endpoint: &str,
        limit: Duration,
    ) -> Result<(), DialError> {
        let mut label = Label::default();
        label.flags = Label::PROBE;
        self.dial(rail, member, endpoint, label, limit).await.map(drop)
    }
}
