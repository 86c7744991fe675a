//! What the launcher does about failures in an elastic job.

use std::ffi::OsString;

/// The name in an elastic job of the process that the launcher starts as number `rank`.
pub fn member_name(rank: u32) -> String {
    format!("worker-{rank}")
}

/// How an elastic job is kept going.
pub struct Recovery {
    /// How often in all a rank that fails is started again.
    pub restarts: u32,
    /// With fewer ranks than this left, the job has failed.
    pub min_ranks: u32,
    /// The command of its coordinator, which outlives the ranks and is started again if it is killed.
    pub coordinator: Vec<OsString>,
    /// Tells how the job stands for the rank with this number.
    pub member_state: Box<dyn Fn(u32) -> MemberState>,
}

/// How an elastic job stands for one of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberState {
    /// It goes on.
    Running,
    /// It has ended, and whatever the rank did since is its own.
    Over,
    /// It has finished without that rank, which is refused if it comes now.
    Missed,
}

/// What follows from one rank's failure.
pub(crate) enum Response {
    Restart,
    /// The job goes on without it.
    Carry,
    /// The job has finished already, and it only came too late.
    Ignore,
    Fail,
}

impl Recovery {
    /// Whether the job has finished without any of these ranks.
    pub(crate) fn has_missed(&self, mut ranks: impl Iterator<Item = u32>) -> bool {
        ranks.all(|rank| (self.member_state)(rank) == MemberState::Missed)
    }

    /// `left` ranks are still running.
    pub(crate) fn respond(&mut self, rank: u32, left: usize) -> Response {
        match (self.member_state)(rank) {
            MemberState::Missed => Response::Ignore,
            MemberState::Over => Response::Fail,
            MemberState::Running if self.restarts > 0 => {
                self.restarts -= 1;
                Response::Restart
            }
            MemberState::Running if left >= self.min_ranks as usize => Response::Carry,
            MemberState::Running => Response::Fail,
        }
    }
}
