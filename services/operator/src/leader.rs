//! Leader election by a Lease.
//!
//! Each write is a compare-and-swap. Expiry is measured on the observer's own clock. A leader that
//! cannot renew stops before another may start. `kube-lease-manager` does none of these three.

use crate::cluster::describe;
use crate::common::{NAME, log};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, PostParams};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout, timeout_at};

const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEWAL_LIMIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct LeaderElection {
    leases: Api<Lease>,
    identity: String,
    /// The lease as it was last read, and when this process first saw that value.
    seen: (LeaseSpec, Instant),
    /// Whether the API server answered the last request.
    pub is_api_reachable: Arc<AtomicBool>,
}

impl LeaderElection {
    pub fn new(leases: Api<Lease>, identity: String) -> Self {
        let seen = (LeaseSpec::default(), Instant::now());
        Self { leases, identity, seen, is_api_reachable: Arc::default() }
    }

    /// Waits until this process holds the lease, and returns when the successful attempt began.
    pub async fn acquire(&mut self) -> Instant {
        loop {
            let start = Instant::now();
            let outcome = timeout(RENEWAL_LIMIT / 2, self.claim()).await;
            self.is_api_reachable.store(matches!(outcome, Ok(Ok(_))), Relaxed);
            match outcome {
                Ok(Ok(true)) => return start,
                Ok(Ok(false)) => {}
                Ok(Err(cause)) => log(format_args!("cannot get the lease: {}", describe(&cause))),
                Err(_) => log("the API server does not answer"),
            }
            sleep(RETRY).await;
        }
    }

    /// Renews the lease, and returns when that has failed for too long.
    pub async fn keep_renewing(&mut self, mut since: Instant) {
        loop {
            sleep(RETRY).await;
            match timeout_at(since + RENEWAL_LIMIT, self.acquire()).await {
                Ok(start) => since = start,
                Err(_) => return,
            }
        }
    }

    /// Gives the lease up, so that the next leader need not wait for it to expire.
    pub async fn release(&mut self) {
        let release = async {
            let mut lease = self.leases.get(NAME).await?;
            let holder = &mut lease.spec.get_or_insert_default().holder_identity;
            if holder.take_if(|holder| *holder == self.identity).is_some() {
                self.leases.replace(NAME, &PostParams::default(), &lease).await?;
            }
            kube::Result::<_>::Ok(())
        };
        let _ = timeout(RETRY, release).await;
    }

    /// Tries once to take or renew the lease, and returns whether that worked.
    async fn claim(&mut self) -> kube::Result<bool> {
        let mut lease = self.leases.get_opt(NAME).await?.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        if *spec != self.seen.0 {
            self.seen = (spec.clone(), Instant::now());
        }
        let now = Some(MicroTime(Timestamp::now()));
        match spec.holder_identity.replace(self.identity.clone()) {
            Some(holder) if holder == self.identity => {}
            Some(_) if self.seen.1.elapsed() < LEASE_DURATION => return Ok(false),
            _ => {
                spec.acquire_time = now.clone();
                spec.lease_transitions =
                    Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
            }
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        let written = match lease.metadata.name.replace(NAME.into()) {
            Some(_) => self.leases.replace(NAME, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            other => other.map(|_| true),
        }
    }
}
