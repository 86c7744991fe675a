//! What the launcher does about failures in an elastic job.

use std::ffi::OsString;

/// The name in an elastic job of the process that the launcher starts as number `rank`.
pub fn member_name(rank: u32) -> String {
    format!("worker-{rank}")
}

/// How an elastic job is kept going.
pub struct Recovery {
    /// How many restarts of failed ranks are left, for all ranks together.
    pub restarts: u32,
    /// With fewer ranks than this left, the job has failed.
    pub min_ranks: u32,
    /// The coordinator's command line. The coordinator outlives the ranks, and is restarted if it
    /// is killed.
    pub coordinator: Vec<OsString>,
    /// Returns the job's state, from the point of view of the given rank.
    pub job_state: Box<dyn Fn(u32) -> JobState>,
}

/// The state of an elastic job, from the point of view of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The job is still running.
    Running,
    /// The job has ended. If the rank fails now, it is not restarted, and its failure is reported.
    Ended,
    /// The job has finished without this rank. The coordinator refuses the rank if it joins now.
    FinishedWithoutRank,
}

/// What the launcher does when a rank fails.
pub(crate) enum Response {
    Restart,
    /// The job continues without the rank.
    Continue,
    /// The job has already finished, and the rank failed only because it came too late.
    Ignore,
    Fail,
}

impl Recovery {
    /// Whether the job has finished, and none of `ranks` took its last step.
    pub(crate) fn has_finished_without(&self, mut ranks: impl Iterator<Item = u32>) -> bool {
        ranks.all(|rank| (self.job_state)(rank) == JobState::FinishedWithoutRank)
    }

    /// Decides what to do about a failure of `rank`. `left` other ranks are still running.
    pub(crate) fn respond(&mut self, rank: u32, left: usize) -> Response {
        match (self.job_state)(rank) {
            JobState::FinishedWithoutRank => Response::Ignore,
            JobState::Ended => Response::Fail,
            JobState::Running if self.restarts > 0 => {
                self.restarts -= 1;
                Response::Restart
            }
            JobState::Running if left >= self.min_ranks as usize => Response::Continue,
            JobState::Running => Response::Fail,
        }
    }
}
