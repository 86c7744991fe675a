//! A file lock that is released with its holder, even if the holder has children.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

/// Holds the lock until it is dropped.
#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// Locks the file at `path`, creating it if need be. If the file is already locked, the error
    /// has the message `taken`.
    pub fn take(path: &Path, taken: &str) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(path)?;
        crate::keep_from_children(&file);
        file.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => io::Error::other(taken),
            TryLockError::Error(cause) => cause,
        })?;
        Ok(Self(file))
    }
}

impl Drop for FileLock {
    // Closing is not enough: a child that another thread is spawning has the file until it execs.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

#[test]
fn it_ends_with_its_holder_though_the_file_is_still_open_elsewhere() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lock = FileLock::take(file.path(), "taken").unwrap();
    assert_eq!(FileLock::take(file.path(), "taken").unwrap_err().to_string(), "taken");
    let _inherited = lock.0.try_clone().unwrap();
    drop(lock);
    FileLock::take(file.path(), "taken").unwrap();
}
