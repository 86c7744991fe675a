//! The program in the pod of an elastic job's coordinator.

use super::record::{REQUEST_TIMEOUT, Record};
use crate::common::{Result, log};
use crate::objects::{RECORD, name_in};
use crate::resource::CollectiveJob;
use allrail_coordinator::{Coordinator, Options, Storage};
use allrail_grpc::Access;
use kube::{Api, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

/// Shorter than the liveness probe waits, so that the pod's log gives the cause of a restart.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// How often a coordinator whose pod is deleted checks whether it is still needed.
const HANDOVER_INTERVAL: Duration = Duration::from_millis(250);
/// The time that the last members have to read their dismissal.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on
    #[arg(long)]
    listen: SocketAddr,
    /// The name of the CollectiveJob, in this pod's namespace
    #[arg(long)]
    job: String,
    /// The number of the job's attempt
    #[arg(long)]
    attempt: u32,
    /// Orders the pods of the job's coordinators
    #[arg(long)]
    generation: u32,
}

/// Serves until another coordinator takes over, or until the pod is deleted and the members have
/// left. It needs an actix system.
pub async fn serve(arguments: Arguments) -> Result<()> {
    let Arguments { listen, job, attempt, generation } = arguments;
    let mut terminate = signal(SignalKind::terminate())?;
    let (token, tls, insecure) = allrail_settings::secrets(&allrail_settings::environment())?;
    let access = Access::from_settings(&token, tls.as_deref(), insecure)?;
    // Each member needs a connection.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let client = Client::try_default().await?;
    let maps = Api::default_namespaced(client.clone());
    let claim = Record::claim(maps, name_in(&job, RECORD), (attempt, generation));
    let claim = timeout(CLAIM_TIMEOUT, claim).await;
    let (record, claim) = claim.map_err(|_| "cannot claim the job's ConfigMap: see above")??;
    log(format_args!("coordinating in term {}", claim.term));
    let options = Options {
        access,
        world_size: None,
        embedded: None,
        state: Some(Storage::Shared(claim.into())),
        log: |line| log(line.replace(char::is_control, " ")),
    };
    let mut coordinator = Coordinator::start(allrail_grpc::listen(listen)?, options)?;
    tokio::select! {
        error = coordinator.broken() => return Err(error.into()),
        error = record.keep_renewing(RENEWAL_INTERVAL) => return Err(error.into()),
        _ = terminate.recv() => {}
    }
    // The workers may have been told to stop too, and need a coordinator for their last checkpoint.
    let members_leave = async {
        while coordinator.is_needed().await {
            sleep(HANDOVER_INTERVAL).await;
        }
        sleep(FAREWELL).await;
    };
    let follow_job = async {
        while !is_deleted(client.clone(), &job).await {
            sleep(HANDOVER_INTERVAL).await;
        }
        record.stop_saving();
        std::future::pending().await
    };
    tokio::select! {
        () = members_leave => {}
        () = follow_job => {}
        reason = record.keep_renewing(HANDOVER_INTERVAL) => log(reason),
    }
    Ok(())
}

async fn is_deleted(client: Client, job: &str) -> bool {
    let jobs = Api::<CollectiveJob>::default_namespaced(client);
    match timeout(REQUEST_TIMEOUT, jobs.get_metadata(job)).await {
        Ok(Ok(job)) => job.metadata.deletion_timestamp.is_some(),
        // This pod's account and rights are deleted with the job.
        Ok(Err(kube::Error::Api(status))) => matches!(status.code, 401 | 403 | 404),
        _ => false,
    }
}
