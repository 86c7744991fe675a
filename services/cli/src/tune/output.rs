//! Saves a file atomically, so that a reader finds either the old contents or the new.

use allrail::{Error, Result};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub struct Output {
    path: PathBuf,
    /// A temporary file in the same folder, since a rename works only within one file system.
    draft: PathBuf,
}

impl Output {
    /// Checks that `path` can be saved, and leaves no file behind.
    pub fn check(path: &Path) -> Result<Self> {
        // A rename would replace a symbolic link and not its target. It would also replace a
        // device.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if path.exists() && !path.is_file() {
            return Err(failure(path, io::Error::other("it is not a regular file")));
        }
        let mut draft = real.clone().into_os_string();
        draft.push(format!(".{}.tmp", std::process::id()));
        File::create_new(&draft)
            .and_then(|_| fs::remove_file(&draft))
            .map_err(|cause| failure(path, cause))?;
        Ok(Self { path: real, draft: draft.into() })
    }

    pub fn save(&self, text: &str) -> Result<()> {
        let write = || {
            let mut file = File::create_new(&self.draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&self.draft, &self.path)
        };
        write().map_err(|cause| {
            let _ = fs::remove_file(&self.draft);
            failure(&self.path, cause)
        })
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    Error::system(format_args!("write {}", path.display()), cause)
}
