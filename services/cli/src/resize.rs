//! `allrail resize`: shows an elastic job's members, and sets the size that it is to have.

use crate::common::{CommandResult, printable, world_size_parser};
use allrail_actor::ActorThread;
use allrail_grpc::{Access, MAX_RESPONSE_BYTES, describe};
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Empty, Roster, Target};
use allrail_settings::parse_address;
use allrail_status::JobFile;
use allrail_types::{Error, Result};
use std::io::Write;
use std::net::ToSocketAddrs;
use std::time::Duration;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    after_help = "If ALLRAIL_COORDINATOR is set and --job is not, this command asks that coordinator, using ALLRAIL_TOKEN and ALLRAIL_TLS. Otherwise it looks for your elastic job on this host."
)]
pub struct Arguments {
    /// The number of members from the next step on. The newest members leave first [default:
    /// unchanged]
    #[arg(value_parser = world_size_parser())]
    size: Option<u32>,
    /// Select the job on this host whose id starts with this text
    #[arg(long, value_name = "ID")]
    job: Option<String>,
}

pub fn main(Arguments { size, job }: Arguments) -> CommandResult {
    let (name, access) = locate(job)?;
    let cannot = |cause: &dyn std::fmt::Display| {
        Error::system(format_args!("ask the coordinator at {name}"), cause)
    };
    let addresses = name.to_socket_addrs().map_err(|cause| cannot(&cause))?.collect();
    let ask = async move || {
        let connection = allrail_grpc::connect(addresses, &access, None);
        let mut client =
            CoordinatorClient::new(connection).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let answer = async {
            match size {
                Some(size) => client.resize(Target { size }).await,
                None => client.describe(Empty {}).await,
            }
        };
        Ok(tokio::time::timeout(RESPONSE_TIMEOUT, answer).await)
    };
    let answer =
        ActorThread::start("resize", None)?.run(ask)?.map_err(|_| cannot(&"it does not answer"))?;
    let refusal = |status: tonic::Status| match status.code() {
        tonic::Code::OutOfRange => Error::invalid(status.message()),
        _ => cannot(&describe(&status)),
    };
    let roster = answer.map_err(refusal)?.into_inner();
    std::io::stdout().write_all(show(&roster).as_bytes())?;
    Ok(0)
}

/// Finds the address of the job's coordinator, and the credentials for it.
fn locate(job: Option<String>) -> Result<(String, Access)> {
    let environment = allrail_settings::environment();
    let named = environment.get("ALLRAIL_COORDINATOR").filter(|name| !name.trim().is_empty());
    if let Some(name) = named.filter(|_| job.is_none()) {
        let (token, tls, insecure) = allrail_settings::secrets(&environment)?;
        let address = parse_address(name)?;
        return Ok((address, Access::from_settings(&token, tls.as_deref(), insecure)?));
    }
    let start = job.unwrap_or_default().trim().to_lowercase();
    let mut files = JobFile::find().map_err(|cause| Error::system("look for jobs", cause))?;
    files.retain(|file| file.coordinator.is_some() && file.job.starts_with(&start));
    match &files[..] {
        [file] => Ok((file.coordinator.clone().unwrap_or_default(), file.access()?)),
        [] => Err(Error::invalid(
            "no such elastic job of this user has a member on this host: set ALLRAIL_COORDINATOR",
        )),
        _ => {
            let ids: Vec<_> = files.iter().map(|file| &file.job[..]).collect();
            Err(Error::invalid(format!("pick one of these jobs with --job: {}", ids.join(", "))))
        }
    }
}

fn show(roster: &Roster) -> String {
    let Roster {
        job, epoch, step, min_size, max_size, target_size, members, waiting, fault, ..
    } = roster;
    let phase = roster.phase().as_str_name().trim_start_matches("PHASE_").to_lowercase();
    let size = members.len();
    let mut lines = vec![
        format!("job {job:016x}: {phase}, epoch {epoch}, {step} steps committed"),
        format!("size {size}, with a target of {target_size} between {min_size} and {max_size}"),
    ];
    for (title, names) in [("members", members), ("waiting", waiting)] {
        lines.extend((!names.is_empty()).then(|| format!("{title}: {}", names.join(", "))));
    }
    lines.extend(fault.iter().map(|fault| format!("last fault: {}", fault.message)));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
