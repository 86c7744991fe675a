//! Starts and supervises the ranks of one host.
//!
//! Each rank leads a process group of its own and has no controlling terminal, so a terminal's
//! signals reach it once, through the launcher.

mod family;
mod lines;
mod outcome;
mod output;
mod ranks;
mod recovery;
mod signals;
mod spawn;
mod supervisor;
mod sys;

pub use outcome::{LaunchError, Outcome};
pub use recovery::{MemberState, Recovery, member_name};

use std::ffi::OsString;

/// A program to run as several ranks.
#[derive(Clone, Debug)]
pub struct JobSpec {
    /// How many processes to start.
    pub ranks: u32,
    /// A path, or a name to look up in `PATH`.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Added to our environment. Each rank also gets `ALLRAIL_RANK`, `ALLRAIL_WORLD_SIZE`,
    /// `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.
    pub env: Vec<(OsString, OsString)>,
    /// Whether each line of output starts with `[rank] `.
    pub prefix: bool,
}

/// Runs the job until its ranks, and every process that they started, have ended. It passes
/// each rank that ends to `on_exit`.
///
/// After the first failure the other ranks have 2 s to exit, and then get SIGTERM. Whatever still
/// lives 10 s after a terminating signal, or at a second Ctrl-C, is killed.
///
/// This takes over the process, which should exit soon afterwards: it reaps every child, and the
/// signals that it forwards do not get their default actions back.
pub fn run(job: &JobSpec, on_exit: impl Fn(u32) + 'static) -> Result<Outcome, LaunchError> {
    check(job)?;
    supervisor::run(job, Box::new(on_exit), None)
}

/// [`run`] for an elastic job, whose other ranks go on when one fails. Each rank also gets an
/// `ALLRAIL_NAME`.
pub fn run_elastic(job: &JobSpec, recovery: Recovery) -> Result<Outcome, LaunchError> {
    check(job)?;
    supervisor::run(job, Box::new(|_| {}), Some(recovery))
}

fn check(job: &JobSpec) -> Result<(), LaunchError> {
    if !(1..=allrail_types::MAX_WORLD_SIZE).contains(&job.ranks) {
        return Err(LaunchError::Ranks(job.ranks));
    }
    Ok(())
}
