//! Decides when a checkpoint is due, and writes it in the background.

use allrail_checkpoint::{Folder, Snapshot};
use allrail_types::{Error, Result};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Saves a job's checkpoints, one at a time.
pub(crate) struct Saver {
    pub folder: Folder,
    interval: Duration,
    /// When the next is due. `None` if another member saves.
    due_at: Option<Instant>,
    /// The step of the latest checkpoint that this member has begun to save.
    saved_step: Option<u64>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    pub fn new(folder: Folder, interval: Duration) -> Self {
        Self { folder, interval, due_at: None, saved_step: None, writer: None }
    }

    /// Sets whether this member is the one that saves. It then keeps to its predecessor's rhythm,
    /// so that members that live shorter than the interval still save.
    pub fn set_in_charge(&mut self, is_in_charge: bool) {
        let first = || {
            let wait = self.folder.age().map(|age| self.interval.saturating_sub(age));
            Instant::now() + wait.unwrap_or_default()
        };
        self.due_at = is_in_charge.then(|| self.due_at.unwrap_or_else(first));
    }

    pub fn is_due(&self, step: u64) -> bool {
        self.due_at.is_some_and(|at| Instant::now() >= at)
            && self.writer.is_none()
            && self.saved_step != Some(step)
    }

    /// Begins to write. An earlier checkpoint must have been waited for.
    pub fn start(&mut self, step: u64, snapshot: Snapshot) -> Result<()> {
        self.due_at = Some(Instant::now() + self.interval);
        self.saved_step = Some(step);
        let folder = self.folder.clone();
        let thread = std::thread::Builder::new().name("allrail-checkpoint".into());
        let writer = thread.spawn(move || folder.save(step, snapshot));
        self.writer = Some(writer.map_err(|cause| Error::system("start a thread", cause))?);
        Ok(())
    }

    /// The outcome of a write that has ended.
    pub fn poll(&mut self) -> Result<()> {
        if self.writer.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    /// Waits until no checkpoint is being written.
    pub fn wait(&mut self) -> Result<()> {
        let outcome = self.writer.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        self.writer.take().map(JoinHandle::join);
    }
}
