//! One rank's directory: its lock, its manifest and its shards' files.

use allrail_fork::FileLock;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

/// What a folder's shards were written for. A rank with another identity cannot use them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub model: String,
    pub format: String,
    pub rank: usize,
    pub world_size: usize,
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { model, format, rank, world_size } = self;
        write!(f, "rank {rank} of {world_size} with the model {model:?} and the format {format:?}")
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    store: u64,
    identity: Identity,
}

pub struct Directory {
    folder: PathBuf,
    identity: Identity,
    /// The id of the store that the directory belongs to, or zero.
    pub store: u64,
    _lock: FileLock,
}

impl Directory {
    /// Locks `root`, and reads the manifest in its folder `name`. It does not change that folder.
    pub fn open(root: &Path, name: &str, identity: Identity) -> io::Result<Self> {
        let root = std::path::absolute(root)?;
        create_folders(&root)?;
        let lock = FileLock::take(&root.join("allrail.lock"), "another rank or job has it open")?;
        let mut this = Self { folder: root.join(name), identity, store: 0, _lock: lock };
        if let Some(Manifest { store, identity, .. }) = this.manifest()? {
            if identity != this.identity {
                let message =
                    format!("it holds the shards of {identity}, not of {}", this.identity);
                return Err(io::Error::other(message));
            }
            this.store = store;
        }
        Ok(this)
    }

    fn manifest(&self) -> io::Result<Option<Manifest>> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let mut bytes = Vec::new();
        match File::open(self.folder.join("manifest.json")) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes)?,
        };
        let damaged = |cause| io::Error::other(format!("its manifest is damaged: {cause}"));
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Head { version: VERSION } => serde_json::from_slice(&bytes).map_err(damaged),
            Head { version } => Err(io::Error::other(format!(
                "it has version {version}, but this allrail reads version {VERSION}"
            ))),
        }
    }

    /// Records in the manifest that the directory belongs to `store`, and syncs that.
    pub fn assign_to(&mut self, store: u64) -> io::Result<()> {
        create_folders(&self.shards())?;
        if std::mem::replace(&mut self.store, store) == store {
            return Ok(());
        }
        let manifest = Manifest { version: VERSION, store, identity: self.identity.clone() };
        let draft = self.folder.join("manifest.draft");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&manifest)?)?;
        file.sync_data()?;
        self.publish(&draft, &self.folder.join("manifest.json"))
    }

    /// Renames a complete, synced `draft` to `path`, and syncs the folder.
    pub fn publish(&self, draft: &Path, path: &Path) -> io::Result<()> {
        fs::rename(draft, path)?;
        File::open(&self.folder)?.sync_all()
    }

    /// The rank whose shards the directory holds.
    pub fn rank(&self) -> u32 {
        self.identity.rank as u32
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn index(&self) -> PathBuf {
        self.folder.join("index.redb")
    }

    pub fn shards(&self) -> PathBuf {
        self.folder.join("shards")
    }

    pub fn shard(&self, id: u64) -> PathBuf {
        self.shards().join(name(id))
    }

    /// The ids of the shard files, in order. Files with other names do not belong to the store.
    pub fn ids(&self) -> io::Result<Vec<u64>> {
        let mut ids = Vec::new();
        let entries = match fs::read_dir(self.shards()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(ids),
            entries => entries?,
        };
        for entry in entries {
            let file = entry?.file_name().to_string_lossy().into_owned();
            ids.extend(u64::from_str_radix(&file, 16).ok().filter(|&id| name(id) == file));
        }
        ids.sort_unstable();
        Ok(ids)
    }
}

fn name(id: u64) -> String {
    format!("{id:016x}")
}

/// Like `create_dir_all`, but syncs each new folder's entry in its parent.
fn create_folders(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_folders(parent)?;
    fs::create_dir_all(path)?;
    File::open(parent)?.sync_all()
}
