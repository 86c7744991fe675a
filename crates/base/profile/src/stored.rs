//! A profile that has been read, and whether it suits a job.

use crate::{Profile, is_same_rail};
use allrail_settings::Transport;
use allrail_types::{Error, Result};
use std::fmt::Display;

/// A profile read from a file, with the line numbers to cite if it does not fit a job.
#[derive(Debug)]
pub struct ProfileFile {
    /// What the file says.
    pub profile: Profile,
    pub(crate) file: String,
    pub(crate) transport_line: usize,
    pub(crate) size_line: usize,
    /// By rank.
    pub(crate) rail_lines: Vec<usize>,
}

pub(crate) fn error_at(file: &str, line: usize, what: impl Display) -> Error {
    Error::invalid(format!("profile {file}, line {line}: {what}"))
}

impl ProfileFile {
    /// Refuses a job with another transport.
    pub fn check_transport(&self, transport: Transport) -> Result<()> {
        let made = self.profile.transport;
        if made == transport {
            return Ok(());
        }
        let what = format!("it is for the transport {made}, but this job's is {transport}");
        Err(error_at(&self.file, self.transport_line, what))
    }

    /// Refuses a job of another size.
    pub fn check_size(&self, size: usize) -> Result<()> {
        let made = self.profile.ring.len();
        if made == size {
            return Ok(());
        }
        let what = format!("it is for a world size of {made}, but this job's is {size}");
        Err(error_at(&self.file, self.size_line, what))
    }

    /// Returns the profile if it lists exactly the rails `names` for `rank`. Check the size first.
    pub fn fit(self, rank: usize, names: &[String]) -> Result<Profile> {
        let listed = &self.profile.rails[rank];
        let own = names.join(", ");
        let is_unknown = |typed: &&String| !names.iter().any(|name| is_same_rail(typed, name));
        let what = if listed.len() != names.len() {
            let made = listed.len();
            let now = names.len();
            format!("it is for a rail count of {made}, but rank {rank} has {now}: {own}")
        } else if let Some(typed) = listed.iter().find(is_unknown) {
            format!("rank {rank} has no rail {typed:?}: expected one of {own}")
        } else {
            return Ok(self.profile);
        };
        Err(error_at(&self.file, self.rail_lines[rank], what))
    }
}
