//! The part of an elastic job's state that survives a coordinator's restart, and its file.

use allrail_fork::FileLock;
use allrail_proto::Fault;
use allrail_types::{Error, MAX_WORLD_SIZE, Member, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 32 << 20;

/// The durable state of an elastic job: what the coordinator has announced to the members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DurableState {
    version: u32,
    /// Zero if there is no job.
    pub(crate) job: u64,
    pub(crate) name: String,
    pub(crate) min_size: u32,
    pub(crate) max_size: u32,
    pub(crate) target_size: u32,
    pub(crate) heartbeat_timeout_ms: u64,
    pub(crate) terms: BTreeMap<String, String>,
    pub(crate) epoch: u32,
    pub(crate) step: u64,
    /// By rank, and so in the order in which they joined.
    pub(crate) members: Vec<DurableMember>,
    /// The latest dismissed incarnations, each with the step count then, in case they reconnect.
    pub(crate) dismissed: Vec<(u64, u64)>,
    /// The latest fault, and the epoch that it began.
    pub(crate) fault: Option<(u32, Fault)>,
    pub(crate) end: Option<End>,
    /// The names of the members that took the last step.
    pub(crate) finishers: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DurableMember {
    pub seat: Member,
    pub name: String,
    pub incarnation: u64,
    pub address: String,
    /// The epoch in which the member joined.
    pub since: u32,
    /// Whether the member has taken part in a committed step, and so has the job's state.
    pub holds_state: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum End {
    Finished,
    Failed,
}

impl DurableState {
    pub(crate) fn new(job: u64) -> Self {
        Self { version: VERSION, job, ..Self::default() }
    }

    /// Whether the members save checkpoints, so that the job outlives them all.
    pub(crate) fn has_checkpoints(&self) -> bool {
        self.terms.contains_key("ALLRAIL_CHECKPOINTS")
    }

    pub(crate) fn is_running(&self) -> bool {
        self.end.is_none() && self.members.len() >= self.min_size.max(1) as usize
    }

    /// Whether a commit can change only the number of steps, which a shared record may lag in.
    pub fn allows_unsaved_commits(&self) -> bool {
        self.is_running() && self.members.iter().all(|member| member.holds_state)
    }

    /// Whether the job has finished or failed.
    pub fn is_over(&self) -> bool {
        self.end.is_some()
    }

    /// Whether the job has finished, and no member of this name took its last step.
    pub fn has_finished_without(&self, name: &str) -> bool {
        self.end == Some(End::Finished) && !self.finishers.iter().any(|finisher| finisher == name)
    }

    /// Parses and checks the contents of a state file.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let Head { version } = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        if version != VERSION {
            return Err(format!(
                "it has version {version}, but this allrail reads version {VERSION}"
            ));
        }
        let this: Self = serde_json::from_slice(bytes).map_err(|cause| cause.to_string())?;
        let sizes = [1, this.min_size, this.target_size, this.max_size, MAX_WORLD_SIZE];
        let mut seats = std::collections::HashSet::new();
        let fits =
            |member: &DurableMember| member.seat < this.max_size && seats.insert(member.seat);
        if !sizes.is_sorted() || !this.members.iter().all(fits) {
            return Err("its sizes and seats do not fit each other".into());
        }
        Ok(this)
    }
}

/// The state file, locked so that no other coordinator can open it.
#[derive(Debug)]
pub struct StateFile {
    path: PathBuf,
    folder: File,
    _lock: FileLock,
}

impl StateFile {
    /// Locks and reads the file. A missing file means that there is no job.
    pub fn open(path: &Path) -> Result<(Self, DurableState)> {
        let open = || {
            let path = std::path::absolute(path)?;
            // Opening a pipe could wait for ever.
            if path.metadata().is_ok_and(|facts| !facts.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
            std::fs::create_dir_all(folder)?;
            let folder = File::open(folder)?;
            let lock = FileLock::take(
                &path.with_added_extension("lock"),
                "another coordinator is using it",
            )?;
            let mut bytes = Vec::new();
            let durable = match File::open(&path)
                .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => DurableState::default(),
                Err(cause) => return Err(cause),
                Ok(0) => return Err(io::Error::other("it is empty: delete it to start a new job")),
                Ok(_) => DurableState::read(&bytes).map_err(io::Error::other)?,
            };
            Ok((Self { path, folder, _lock: lock }, durable))
        };
        open().map_err(|cause| {
            Error::system(format_args!("keep the coordinator's state in {}", path.display()), cause)
        })
    }

    /// Replaces the file atomically, and returns once the contents would survive a loss of power.
    pub(crate) fn save(&self, durable: &DurableState) -> Result<()> {
        let save = || {
            let draft = self.path.with_added_extension("draft");
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(durable)?)?;
            file.sync_data()?;
            std::fs::rename(draft, &self.path)?;
            self.folder.sync_all()
        };
        save().map_err(|cause| Error::system(format_args!("write {}", self.path.display()), cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_is_no_job_and_an_empty_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        assert_eq!(StateFile::open(&path).unwrap().1, DurableState::default());
        File::create(&path).unwrap();
        assert!(StateFile::open(&path).unwrap_err().to_string().contains("it is empty"));
    }
}
