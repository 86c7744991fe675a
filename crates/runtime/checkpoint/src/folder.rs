//! The folder of a job's checkpoints: their names, and which of them are kept.

use crate::file::{Checkpoint, Snapshot, storage_error};
use allrail_types::Result;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const PREFIX: &str = "step-";
const WHOLE: &str = "safetensors";
const DRAFT: &str = "draft";

/// The folder of one job's checkpoints. Several members may use it at once.
#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    /// Makes the folder if need be, and checks that it can be written.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(path)?;
            tempfile::tempfile_in(path)?;
            std::path::absolute(path).map(Self)
        };
        open().map_err(|cause| storage_error("keep checkpoints in", path, cause))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The step of the newest checkpoint, which may be damaged.
    pub fn newest_step(&self) -> Result<Option<u64>> {
        Ok(self.list(WHOLE)?.first().map(|&(step, _)| step))
    }

    /// The time since a checkpoint was last saved.
    pub fn age(&self) -> Option<Duration> {
        let files = self.list(WHOLE).ok()?;
        let times = files.iter().filter_map(|(_, path)| path.metadata().ok()?.modified().ok());
        times.max().map(|time| time.elapsed().unwrap_or_default())
    }

    /// Opens the newest whole checkpoint, and calls `warn` for each damaged one that it skips. It
    /// fails if none is whole, since starting over would hide the loss.
    pub fn open_newest(&self, mut warn: impl FnMut(String)) -> Result<Checkpoint> {
        for (_, path) in self.list(WHOLE)? {
            match Checkpoint::open(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    warn(format!("the checkpoint {} is damaged: {cause}", path.display()))
                }
                outcome => return outcome.map_err(|cause| storage_error("read", &path, cause)),
            }
        }
        let cause = io::Error::other("no checkpoint there is whole; remove them to start over");
        Err(storage_error("resume from", &self.0, cause))
    }

    /// Saves the state after `step` steps, so that it survives a loss of power. Then deletes all
    /// but one of the earlier checkpoints, and the drafts that killed members have left.
    pub fn save(&self, step: u64, snapshot: Snapshot) -> Result<()> {
        let stem = format!("{PREFIX}{step:012}.");
        let path = self.0.join(format!("{stem}{WHOLE}"));
        let save = || {
            let mut draft = tempfile::Builder::new()
                .prefix(&stem)
                .suffix(&format!(".{DRAFT}"))
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(&self.0)?;
            snapshot.write(step, draft.as_file_mut())?;
            draft.as_file().sync_data()?;
            draft.persist(&path)?;
            File::open(&self.0)?.sync_all()
        };
        let outcome = save().map_err(|cause| storage_error("write", &path, cause));
        let earlier = |kind| {
            self.list(kind).unwrap_or_default().into_iter().filter(|&(other, _)| other < step)
        };
        // Drafts go even after a failure, since they may be what has filled the disk.
        for (_, path) in earlier(WHOLE).skip(1).filter(|_| outcome.is_ok()).chain(earlier(DRAFT)) {
            // Another member may have deleted it.
            let _ = fs::remove_file(path);
        }
        outcome
    }

    /// The checkpoints or drafts with their steps, newest first.
    fn list(&self, extension: &str) -> Result<Vec<(u64, PathBuf)>> {
        let step_of = |path: &Path| {
            let name = path.file_name()?.to_str()?.strip_prefix(PREFIX)?;
            let (step, rest) = name.split_once('.')?;
            let is_listed = rest == extension || (extension == DRAFT && rest.ends_with(".draft"));
            step.parse::<u64>().ok().filter(|_| is_listed && path.is_file())
        };
        let list = || fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect();
        let paths: io::Result<Vec<_>> = list();
        let paths = paths.map_err(|cause| storage_error("list", &self.0, cause))?;
        let mut files =
            Vec::from_iter(paths.into_iter().filter_map(|path| Some((step_of(&path)?, path))));
        files.sort_by(|first, second| second.cmp(first));
        Ok(files)
    }
}
