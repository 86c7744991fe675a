//! Reads and writes versioned JSON files that only their owner can read.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 32 << 20;

/// Writes the whole file or none of it.
pub fn save(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let draft = path.with_extension("draft");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let outcome =
        file.write_all(&serde_json::to_vec(value)?).and_then(|()| fs::rename(&draft, path));
    outcome.inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Reads a file of any version up to `latest`.
pub fn load<T: DeserializeOwned>(path: &Path, latest: u32) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    match serde_json::from_slice(&bytes)? {
        Head { version } if (1..=latest).contains(&version) => Ok(serde_json::from_slice(&bytes)?),
        Head { version } => Err(io::Error::other(format!(
            "it has version {version}, but this allrail reads up to version {latest}"
        ))),
    }
}

/// What `folder` holds, oldest first.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut all: Vec<_> = all
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    all.sort();
    all.into_iter().map(|(_, path)| path).collect()
}

pub fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json") && path.is_file()
}
