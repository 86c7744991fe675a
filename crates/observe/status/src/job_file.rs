//! How a job is found on any of its hosts.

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
pub struct Address {
    /// For people.
    pub host: String,
    /// The first is the one that it advertises.
    pub addresses: Vec<SocketAddr>,
    /// What tells it from a later process there.
    pub incarnation: u64,
}

/// All that it takes to ask a job's ranks. Each rank keeps one while it runs.
#[derive(Serialize, Deserialize)]
pub struct JobFile {
    version: u32,
    /// The job's run, in hexadecimal.
    pub job: String,
    token: String,
    tls: Option<PathBuf>,
    /// Its address, if the job is elastic.
    #[serde(default)]
    pub coordinator: Option<String>,
    /// An elastic job's members, by seat.
    #[serde(default)]
    pub names: BTreeMap<Member, String>,
    /// By rank.
    pub ranks: Vec<Address>,
}

/// Removes its file when it is dropped.
pub struct Posted(PathBuf);

impl Posted {
    /// Leaves the file where it is.
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl JobFile {
    /// The file of a job with this token and TLS folder.
    pub fn new(job: String, token: &Token, tls: Option<&Path>, ranks: Vec<Address>) -> Self {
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

    /// Saves it for `rank`, which is in this process.
    pub fn post(&self, rank: u32) -> io::Result<Posted> {
        let folder = allrail_grpc::private_path("jobs")?;
        living(&folder);
        let path = folder.join(format!("{}-{}-{rank}.json", std::process::id(), self.job));
        folder::save(&path, self).map(|()| Posted(path))
    }

    /// This user's jobs that have a rank on this host, oldest first.
    pub fn find() -> io::Result<Vec<Self>> {
        let mut jobs = Vec::<Self>::new();
        for path in living(&allrail_grpc::private_path("jobs")?) {
            match folder::load::<Self>(&path, VERSION) {
                // The newest has an elastic job's present members.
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

    /// What lets a caller in.
    pub fn access(&self) -> Result<Access> {
        Access::new(Token::new(&self.token), self.tls.as_deref())
    }

    /// Connections to its ranks, inside tokio.
    pub fn peers(&self) -> Result<Peers> {
        let peers =
            Peers::new(self.access()?, Default::default(), tokio::runtime::Handle::current());
        peers.introduce(
            self.ranks.iter().map(|rank| (rank.addresses.clone(), rank.incarnation)).collect(),
        );
        Ok(peers)
    }
}

/// The files whose processes still run. The others are removed.
fn living(folder: &Path) -> Vec<PathBuf> {
    let is_alive = |path: &Path| {
        let pid = path.file_name()?.to_str()?.split('-').next()?.parse().ok()?;
        rustix::process::test_kill_process(rustix::process::Pid::from_raw(pid)?).ok()?;
        // One that has ended takes signals until its parent has waited for it.
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        (!(status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"))).then_some(())
    };
    let mut all = folder::entries(folder);
    all.extract_if(.., |path| is_alive(path).is_none()).for_each(|path| drop(Posted(path)));
    all.retain(|path| folder::is_json(path));
    all
}
