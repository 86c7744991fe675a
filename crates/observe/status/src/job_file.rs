//! The job file, through which `allrail status` finds a job on any of its hosts.

use crate::folder;
use allrail_grpc::{Access, Peers};
use allrail_types::{Member, Result};
use allrail_wire::Token;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;

/// Where one rank serves gRPC.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankAddress {
    /// The host's name, for display.
    pub host: String,
    /// The rank's gRPC addresses. The first is the one that it advertises.
    pub addresses: Vec<SocketAddr>,
    /// The rank's incarnation, which tells it from a later process at the same address.
    pub incarnation: u64,
}

/// Everything needed to ask a job's ranks for reports. Each rank keeps such a file while it runs.
#[derive(Serialize, Deserialize)]
pub struct JobFile {
    version: u32,
    /// The id of this run of the job, in hexadecimal.
    pub job: String,
    token: String,
    tls: Option<PathBuf>,
    /// The coordinator's address, if the job is elastic.
    #[serde(default)]
    pub coordinator: Option<String>,
    /// The names of an elastic job's members, by seat.
    #[serde(default)]
    pub names: BTreeMap<Member, String>,
    /// Where each rank serves gRPC.
    pub ranks: Vec<RankAddress>,
}

/// A guard that removes a published job file when it is dropped.
pub struct PublishedFile(PathBuf);

impl PublishedFile {
    /// Leaves the file where it is.
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for PublishedFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl JobFile {
    /// The file of a job with this token and TLS folder.
    pub fn new(job: String, token: &Token, tls: Option<&Path>, ranks: Vec<RankAddress>) -> Self {
        let tls = tls.and_then(|tls| std::path::absolute(tls).ok());
        Self {
            version: VERSION,
            job,
            token: token.reveal().into(),
            tls,
            coordinator: None,
            names: BTreeMap::new(),
            ranks,
        }
    }

    /// Writes the file for `rank`, which is in this process.
    pub fn publish(&self, rank: u32) -> io::Result<PublishedFile> {
        let folder = allrail_grpc::private_path("jobs")?;
        prune_dead(&folder);
        let path = folder.join(format!("{}-{}-{rank}.json", std::process::id(), self.job));
        folder::save(&path, self).map(|()| PublishedFile(path))
    }

    /// This user's jobs that have a rank on this host, oldest first.
    pub fn find() -> io::Result<Vec<Self>> {
        let mut jobs = Vec::<Self>::new();
        for path in prune_dead(&allrail_grpc::private_path("jobs")?) {
            match folder::load::<Self>(&path, VERSION) {
                // Of an elastic job's files, the newest has the current members.
                Ok(file) => match jobs.iter_mut().find(|known| known.job == file.job) {
                    Some(known) => *known = file,
                    None => jobs.push(file),
                },
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(io::Error::other(format!("{}: {cause}", path.display())));
                }
                _ => {}
            }
        }
        Ok(jobs)
    }

    /// The token and certificates with which to call the job's ranks.
    pub fn access(&self) -> Result<Access> {
        Access::new(Token::new(&self.token), self.tls.as_deref())
    }

    /// Connections to the job's ranks. Must be called inside tokio.
    pub fn peers(&self) -> Result<Peers> {
        let peers =
            Peers::new(self.access()?, Default::default(), tokio::runtime::Handle::current());
        peers.set_contacts(
            self.ranks.iter().map(|rank| (rank.addresses.clone(), rank.incarnation)).collect(),
        );
        Ok(peers)
    }
}

/// Removes the job files whose processes have ended, and returns the rest.
fn prune_dead(folder: &Path) -> Vec<PathBuf> {
    let is_alive = |path: &Path| {
        let pid = path.file_name()?.to_str()?.split('-').next()?.parse().ok()?;
        rustix::process::test_kill_process(rustix::process::Pid::from_raw(pid)?).ok()?;
        // A zombie process still accepts signals.
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        (!(status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"))).then_some(())
    };
    let mut all = folder::entries(folder);
    all.extract_if(.., |path| is_alive(path).is_none()).for_each(|path| drop(PublishedFile(path)));
    all.retain(|path| folder::is_json(path));
    all
}
