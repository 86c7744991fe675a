//! The coordinator: admission, the rounds of start-up, liveness, and the first cause of failure.
//!
//! It runs inside rank 0 or as a standalone service, and serves one job at a time. An elastic job
//! needs the service, because its coordinator keeps state and must outlive any member.

mod action;
mod actor;
mod admission;
mod assign;
mod elastic;
mod fixed;
mod heartbeats;
mod service;
mod storage;

pub use action::{Action, Session};
pub use actor::Options;
pub use admission::Refusal;
pub use elastic::{DurableState, ElasticState};
pub use storage::{Claim, SharedRecord, Storage};

use actix::Actor;
use actor::CoordinatorActor;
use allrail_actor::Clock;
use allrail_grpc::{Authenticator, MAX_REQUEST_BYTES};
use allrail_proto::coordinator_server::CoordinatorServer;
use allrail_proto::roster::Phase;
use allrail_types::{Error, Result, Timeout};
use fixed::Occupancy;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tonic::service::Routes;

/// A coordinator that runs for as long as its actix system.
#[derive(Clone, Debug)]
pub struct Coordinator {
    actor: actix::Addr<CoordinatorActor>,
    occupied: watch::Receiver<Occupancy>,
    broken: watch::Receiver<Option<Error>>,
}

impl Coordinator {
    /// Starts serving on `listener`, inside the current actix system.
    pub fn start(listener: TcpListener, options: Options) -> Result<Self> {
        let sessions = Arc::new(actor::Sessions::default());
        let (occupancy, occupied) = watch::channel(Occupancy::Vacant);
        let (fatal_error, broken) = watch::channel(None);
        let guard = Authenticator { access: options.access.clone(), incarnation: None };
        let addresses = outward_addresses(&listener);
        let actor =
            CoordinatorActor::new(options, addresses, sessions.clone(), occupancy, fatal_error)?;
        let actor = actor.start();
        let service = CoordinatorServer::new(service::Service::new(actor.clone(), sessions));
        let routes = Routes::new(service.max_decoding_message_size(MAX_REQUEST_BYTES));
        allrail_grpc::serve(listener, guard, routes)
            .map_err(|cause| Error::system("serve as coordinator", cause))?;
        Ok(Self { actor, occupied, broken })
    }

    /// Reports that the process of `rank` has ended, so that nobody waits for it to join.
    pub fn exited(&self, rank: u32) {
        self.actor.do_send(actor::Input::Exited(rank));
    }

    /// Whether an elastic job has members that have yet to leave, or processes that wait to join.
    pub async fn is_needed(&self) -> bool {
        let roster = self.actor.send(actor::Describe::Unchanged).await;
        roster.ok().and_then(|roster| roster.ok()).is_some_and(|roster| {
            matches!(roster.phase(), Phase::Running | Phase::Waiting)
                && roster.members.len() + roster.waiting.len() > 0
        })
    }

    /// Waits until the coordinator cannot continue, and returns the reason.
    pub async fn broken(&mut self) -> Error {
        let error =
            self.broken.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.unwrap_or_else(|| Error::system("go on as coordinator", "its actor has stopped"))
    }

    /// Waits until every member has left or is lost, for at most `limit`.
    ///
    /// Members can do without a coordinator only once they know who has left. So a default `limit`
    /// restarts while some member is not being heard, for up to `longest_silence` in all.
    pub async fn linger(&mut self, limit: Timeout, longest_silence: Duration) {
        let mut waited = Duration::ZERO;
        let mut extension = Duration::ZERO;
        while waited < limit.time {
            let vacant = self.occupied.wait_for(|&now| now == Occupancy::Vacant);
            if tokio::time::timeout(Clock::TICK, vacant).await.is_ok() {
                return;
            }
            waited += Clock::TICK;
            let is_unheard = *self.occupied.borrow() == Occupancy::OutOfTouch;
            if is_unheard && !limit.is_explicit && extension < longest_silence {
                extension += std::mem::take(&mut waited);
            }
        }
    }
}

/// The host's outward addresses with the listener's port, if the listener is bound to all of them.
fn outward_addresses(listener: &TcpListener) -> Vec<String> {
    let Some(address) = listener.local_addr().ok().filter(|address| address.ip().is_unspecified())
    else {
        return Vec::new();
    };
    let devices = allrail_devices::devices().unwrap_or_default();
    let all = devices.into_iter().flat_map(|device| device.addresses).map(|net| net.addr());
    let outward = all.filter(|&ip| !ip.is_loopback() && !allrail_devices::is_link_local(ip));
    outward.map(|ip| std::net::SocketAddr::new(ip, address.port()).to_string()).collect()
}
