//! Starts and supervises the ranks of one host.
//!
//! Each rank leads its own process group and has no controlling terminal. A signal from the
//! terminal therefore reaches each rank exactly once, forwarded by the launcher.

mod descendants;
mod job;
mod lines;
mod outcome;
mod output;
mod ranks;
mod recovery;
mod signals;
mod spawn;
mod supervisor;
mod sys;

pub use job::JobSpec;
pub use outcome::{LaunchError, Outcome};
pub use recovery::{JobState, Recovery, member_name};

/// Runs the job until its ranks, and every process that they started, have ended. Calls `on_exit`
/// with each rank that exits.
///
/// After the first failure the other ranks have 2 s to exit, and then get SIGTERM. Any process that
/// is still running 10 s after a terminating signal, or at a second Ctrl-C, is killed.
///
/// The calling process should exit soon afterwards. This function reaps all of its children, and
/// does not restore the default actions of the signals that it forwards.
pub fn run(job: &JobSpec, on_exit: impl Fn(u32) + 'static) -> Result<Outcome, LaunchError> {
    supervisor::run(job, Box::new(on_exit), None)
}

/// [`run`] for an elastic job, whose other ranks go on when one fails. Each rank also gets an
/// `ALLRAIL_NAME`.
pub fn run_elastic(job: &JobSpec, recovery: Recovery) -> Result<Outcome, LaunchError> {
    supervisor::run(job, Box::new(|_| {}), Some(recovery))
}
