//! The description of a job to launch.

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
    /// Added to the launcher's environment. Each rank also gets `ALLRAIL_RANK`, `ALLRAIL_WORLD_SIZE`,
    /// `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.
    pub env: Vec<(OsString, OsString)>,
    /// Whether each line of output starts with `[rank] `.
    pub prefix: bool,
}
