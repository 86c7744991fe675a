//! How a job ends.

use crate::recovery::member_name;
use allrail_types::MAX_WORLD_SIZE;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fmt, io};

/// How a job that started has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every rank exited with code 0.
    Success,
    /// A rank failed.
    Failed {
        /// The first to fail.
        rank: u32,
        /// How it ended.
        status: ExitStatus,
        /// Whether the process is a member of an elastic job. Its rank in that job may then differ
        /// from `rank`.
        is_member: bool,
    },
    /// An elastic job's coordinator has exited with an error, which it has printed, or could not be
    /// restarted.
    CoordinatorFailed,
    /// The launcher was told to stop before any rank had failed.
    Interrupted {
        /// The first terminating signal that it got.
        signal: i32,
    },
}

impl Outcome {
    /// The code that a shell would report: the rank's own, or 128 plus the signal.
    pub fn exit_code(&self) -> u8 {
        let code = match *self {
            Self::Success => Some(0),
            Self::CoordinatorFailed => None,
            Self::Failed { status, .. } => status.code().or(status.signal().map(|n| n + 128)),
            Self::Interrupted { signal } => signal.checked_add(128),
        };
        code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Success => f.write_str("every rank succeeded"),
            Self::CoordinatorFailed => f.write_str("the coordinator has failed"),
            Self::Interrupted { signal } => write!(f, "interrupted by {}", name(signal)),
            Self::Failed { rank, status, is_member } => {
                let who = if is_member { member_name(rank) } else { format!("rank {rank}") };
                let core = if status.core_dumped() { " (core dumped)" } else { "" };
                match status.signal() {
                    Some(signal) => write!(f, "{who} was killed by {}{core}", name(signal)),
                    None => write!(f, "{who} exited with code {}", self.exit_code()),
                }
            }
        }
    }
}

fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Why a job could not run. None of its processes is still running.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// The number of ranks is out of range.
    #[error("cannot start {0} ranks: a job has 1 to {MAX_WORLD_SIZE}")]
    Ranks(u32),
    /// A rank did not start.
    #[error("cannot start {program:?}: {cause}")]
    Start {
        /// The job's program.
        program: OsString,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A system call that the launcher needs has failed.
    #[error("cannot supervise the ranks: {0}")]
    System(io::Error),
}
