//! `allrail run --min-size`: launches an elastic job, with its coordinator in a separate process.

use super::common::{pass_coordinator, report, reserve_port};
use crate::common::{CommandResult, log, world_size_parser};
use allrail_coordinator::DurableState;
use allrail_launch::{JobSpec, JobState, Recovery, member_name};
use allrail_types::Error;
use allrail_wire::Token;
use std::ffi::OsString;

const DEFAULT_RESTARTS: u32 = 10;

#[derive(clap::Args)]
#[group(id = "elastic")]
#[command(next_help_heading = "Elastic jobs (any of these makes the job elastic)")]
pub struct Arguments {
    /// The fewest members with which the job continues [default: 1]
    #[arg(long, value_name = "N", value_parser = world_size_parser())]
    min_size: Option<u32>,
    /// The most members, including any that are started separately [default: --ranks]
    #[arg(long, value_name = "N", value_parser = world_size_parser())]
    max_size: Option<u32>,
    /// How many restarts of failed ranks are allowed in total [default: 10]
    #[arg(long, value_name = "N")]
    restarts: Option<u32>,
}

impl Arguments {
    pub fn is_given(&self) -> bool {
        self.min_size.or(self.max_size).or(self.restarts).is_some()
    }

    pub fn launch(&self, mut job: JobSpec, allrail: &[OsString]) -> CommandResult {
        let least = self.min_size.unwrap_or(1);
        let most = self.max_size.unwrap_or(job.ranks);
        if !(least..=most).contains(&job.ranks) {
            let message = format!(
                "--ranks is {}, but must be from --min-size {least} to --max-size {most}",
                job.ranks
            );
            return Err(Error::invalid(message).into());
        }
        // If the user has set a token, members that are started by hand can use it to join.
        let (given, ..) = allrail_settings::secrets(&allrail_settings::environment())?;
        let others_can_join = !given.reveal().is_empty();
        let token = if others_can_join { given } else { Token::generate()? };
        let (_port, address) =
            reserve_port().map_err(|cause| Error::system("listen on loopback", cause))?;
        let address = address.to_string();
        pass_coordinator(&mut job, &address, &token);
        let sizes = [("ALLRAIL_MIN_SIZE", least), ("ALLRAIL_MAX_SIZE", most)];
        job.env.extend(sizes.map(|(name, size)| (name.into(), size.to_string().into())));
        let folder = tempfile::Builder::new().prefix("allrail-run-").tempdir();
        let folder = folder
            .map_err(|cause| Error::system("make a folder for the coordinator's state", cause))?;
        let file = folder.path().join("state.json");
        let arguments =
            ["coordinator", "--quiet", "--listen", &address, "--state"].map(OsString::from);
        let coordinator = [allrail, &arguments, &[file.clone().into()]].concat();
        let read_ledger = move || DurableState::read(&std::fs::read(&file).ok()?).ok();
        let job_state = move |rank| match read_ledger() {
            Some(ledger) if ledger.has_finished_without(&member_name(rank)) => {
                JobState::FinishedWithoutRank
            }
            Some(ledger) if ledger.is_over() => JobState::Ended,
            _ => JobState::Running,
        };
        if others_can_join && most > job.ranks {
            log(format_args!(
                "more members can join with ALLRAIL_COORDINATOR={address} ALLRAIL_MIN_SIZE={least} ALLRAIL_MAX_SIZE={most}"
            ));
        }
        let recovery = Recovery {
            restarts: self.restarts.unwrap_or(DEFAULT_RESTARTS),
            min_ranks: least,
            coordinator,
            job_state: Box::new(job_state),
        };
        report(allrail_launch::run_elastic(&job, recovery)?)
    }
}
