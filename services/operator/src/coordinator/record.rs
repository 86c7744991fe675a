//! The ConfigMap that an elastic job's coordinators share.
//!
//! Each write names the version that was read, so a coordinator that has been replaced can write
//! nothing. Each read that still shows its own term renews its lease.

use super::contents::Contents;
use crate::cluster::describe;
use crate::common::{Result, log};
use allrail_coordinator::{Claim, DurableState, SharedRecord};
use allrail_types::{Backoff, Error};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

/// How long commits go on without the API server. Kubernetes waits as long for a silent node.
const LEASE: Duration = Duration::from_secs(300);
/// A successor waits this much longer, for clocks that drift and messages that are under way.
const LEASE_MARGIN: Duration = Duration::from_secs(15);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Record {
    map: Map,
    term: u32,
    attempt: u32,
    lease_end: Mutex<Instant>,
    is_needless: AtomicBool,
}

impl Record {
    /// Takes the record over. An earlier coordinator is always taken to be running still, since
    /// even a pod that Kubernetes has forgotten may be.
    pub async fn claim(
        api: Api<ConfigMap>,
        name: String,
        (attempt, generation): (u32, u32),
    ) -> Result<(Arc<Self>, Claim)> {
        let map = Map { api, name };
        let take = |old: Contents| match old.generation > generation {
            true => Err("a later coordinator has taken over".into()),
            false => Ok(Some(Contents { generation, term: next_term(old.term), ..old })),
        };
        let start = Instant::now();
        let contents = map.update(take, || false).await?.unwrap_or_default();
        let record = Arc::new(Self {
            map,
            term: contents.term,
            attempt,
            lease_end: Mutex::new(start + LEASE),
            is_needless: AtomicBool::new(false),
        });
        // The state of an earlier attempt stays until the first save, so a restart sees it too.
        let state = contents.state.unwrap_or_default();
        let must_wait = state.allows_unsaved_commits();
        let claim = Claim {
            record: record.clone(),
            state: if contents.attempt == attempt { state } else { DurableState::default() },
            term: contents.term,
            rival_lease: if must_wait { LEASE + LEASE_MARGIN } else { Duration::ZERO },
        };
        Ok((record, claim))
    }

    /// Renews the lease until another coordinator takes over.
    pub async fn keep_renewing(&self, interval: Duration) -> Error {
        loop {
            sleep(interval).await;
            if let Err(error) = self.renew(None).await {
                return error;
            }
        }
    }

    /// Skips all saves from now on, since the job is deleted and will have no other coordinator.
    pub fn stop_saving(&self) {
        self.is_needless.store(true, Relaxed);
    }

    async fn renew(&self, state: Option<DurableState>) -> Result<(), Error> {
        let start = Instant::now();
        let change = |old: Contents| match old.term == self.term {
            true => Ok((state.clone()).map(|state| Contents {
                attempt: self.attempt,
                state: Some(state),
                ..old
            })),
            false => Err("another coordinator has taken over".into()),
        };
        let outcome = self.map.update(change, || self.is_needless.load(Relaxed)).await;
        outcome.map_err(|cause| Error::system("go on as coordinator", cause))?;
        let mut lease_end = self.lease_end.lock();
        *lease_end = (start + LEASE).max(*lease_end);
        Ok(())
    }
}

/// The first term is the time in seconds, so that terms increase even if the ConfigMap is deleted.
fn next_term(term: u32) -> u32 {
    if term == 0 { Timestamp::now().as_second() as u32 } else { term.saturating_add(1) }
}

impl SharedRecord for Record {
    fn save(self: Arc<Self>, state: DurableState) -> BoxFuture<'static, Result<(), Error>> {
        async move { self.renew(Some(state)).await }.boxed()
    }

    fn await_lease(self: Arc<Self>) -> BoxFuture<'static, Result<(), Error>> {
        async move {
            // A renewal counts from its start, so one that has waited long is not enough.
            while Instant::now() >= *self.lease_end.lock() {
                self.renew(None).await?;
            }
            Ok(())
        }
        .boxed()
    }
}

#[derive(Debug)]
struct Map {
    api: Api<ConfigMap>,
    name: String,
}

impl Map {
    /// Reads the contents, and writes and returns what `change` makes of them, if anything. It
    /// tries until the API server has answered, or until `gives_up`.
    async fn update(
        &self,
        change: impl Fn(Contents) -> Result<Option<Contents>>,
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<Contents>> {
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
        let mut reported = String::new();
        while !gives_up() {
            let problem = match timeout(REQUEST_TIMEOUT, self.update_once(&change)).await {
                Ok(Ok(written)) => return Ok(written),
                Ok(Err(cause)) => match cause.downcast::<kube::Error>() {
                    Ok(cause) => describe(&cause),
                    Err(cause) => {
                        return Err(format!("the ConfigMap {}: {cause}", self.name).into());
                    }
                },
                Err(_) => "the API server does not answer".into(),
            };
            if problem != reported {
                log(format_args!("waiting for the ConfigMap {}: {problem}", self.name));
                reported = problem;
            }
            sleep(backoff.pause()).await;
        }
        Ok(None)
    }

    async fn update_once(
        &self,
        change: &impl Fn(Contents) -> Result<Option<Contents>>,
    ) -> Result<Option<Contents>> {
        let old = self.api.get(&self.name).await?;
        let Some(contents) = change(Contents::read(&old)?)? else { return Ok(None) };
        let mut new = ConfigMap::default();
        new.metadata.resource_version = old.metadata.resource_version;
        contents.write(&mut new)?;
        self.api.patch(&self.name, &PatchParams::default(), &Patch::Merge(&new)).await?;
        Ok(Some(contents))
    }
}
