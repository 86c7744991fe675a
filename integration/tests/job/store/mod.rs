//! The shard store.

mod calls;
mod kills;
mod opening;

use allrail::{Error, ErrorKind};
use std::fmt::Debug;
use std::path::{Path, PathBuf};

/// The files of the shards of `rank`, oldest first.
fn shards(root: &Path, rank: usize) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(root.join(format!("{rank}/pool/shards"))).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn copy(from: &Path, to: &Path) {
    assert!(
        std::process::Command::new("cp").arg("-RT").args([from, to]).status().unwrap().success()
    );
}

/// Checks that `outcome` is an error of this kind, which names `ranks` and contains `words`.
#[track_caller]
fn expect<T: Debug>(outcome: Result<T, Error>, kind: ErrorKind, ranks: &[usize], words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        (error.kind(), error.ranks()) == (kind, ranks) && error.to_string().contains(words),
        "{error:?} {:?}",
        error.ranks()
    );
}
