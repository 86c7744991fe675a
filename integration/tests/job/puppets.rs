//! Jobs of processes.

use allrail_integration::{Process, own_address};
use std::path::PathBuf;
use std::process::Command;

pub const PUPPET: &str = env!("CARGO_BIN_EXE_puppet");

pub fn allrail(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allrail-under-test"));
    command.args(arguments).env("ALLRAIL_TOKEN", "test");
    command
}

/// The environment that a job's processes share.
#[derive(Clone)]
pub struct Stage(Vec<(&'static str, String)>);

impl Stage {
    /// With the coordinator in rank 0. Heartbeats are too slow to explain anything unless a test says so.
    pub fn new(size: usize) -> Self {
        Self(Vec::new())
            .set("ALLRAIL_COORDINATOR", own_address())
            .set("ALLRAIL_WORLD_SIZE", size)
            .set("ALLRAIL_TOKEN", "test")
            .set("ALLRAIL_HEARTBEAT_TIMEOUT", "10min")
    }

    /// With `allrail coordinator`.
    pub fn standalone(size: usize) -> (Self, Process) {
        let coordinator = Process::start(&mut allrail(&["coordinator", "--listen", "127.0.0.1:0"]));
        let address = coordinator.line().replace("listening on ", "");
        (
            Self::new(size).set("ALLRAIL_COORDINATOR", address).set("ALLRAIL_STANDALONE", 1),
            coordinator,
        )
    }

    /// With nothing set that a user need not set.
    pub fn by_default(size: usize) -> Self {
        Self::new(size).set("ALLRAIL_HEARTBEAT_TIMEOUT", "")
    }

    pub fn set(&self, name: &'static str, value: impl ToString) -> Self {
        Self(
            self.0
                .iter()
                .filter(|pair| pair.0 != name)
                .cloned()
                .chain([(name, value.to_string())])
                .collect(),
        )
    }

    pub fn get(&self, name: &str) -> &str {
        &self.0.iter().find(|pair| pair.0 == name).unwrap().1
    }

    pub fn rank(&self, rank: usize) -> Process {
        self.start(&mut Command::new(PUPPET), rank)
    }

    pub fn start(&self, command: &mut Command, rank: usize) -> Process {
        Process::start(command.envs(self.0.clone()).env("ALLRAIL_RANK", rank.to_string()))
    }

    pub fn ranks(&self) -> Vec<Process> {
        (0..self.get("ALLRAIL_WORLD_SIZE").parse().unwrap()).map(|rank| self.rank(rank)).collect()
    }

    #[track_caller]
    pub fn connected(&self) -> Vec<Process> {
        let mut ranks = self.ranks();
        all_do(&mut ranks, "connect");
        ranks
    }
}

pub fn tell_all(ranks: &mut [Process], line: &str) {
    ranks.iter_mut().for_each(|rank| rank.tell(line));
}

#[track_caller]
pub fn all_do(ranks: &mut [Process], line: &str) {
    tell_all(ranks, line);
    all_say(ranks, "ok");
}

/// Returns the answers, each of which must start with `start`.
#[track_caller]
pub fn all_say(ranks: &[Process], start: &str) -> Vec<String> {
    let answers: Vec<_> = ranks.iter().map(Process::line).collect();
    assert!(
        answers.iter().all(|answer| answer.starts_with(start)),
        "expected {start:?}, got {answers:#?}"
    );
    answers
}

/// Closes all, and checks that none has said that it lost a rail.
#[track_caller]
pub fn close_with_no_loss(mut ranks: Vec<Process>) {
    all_do(&mut ranks, "close");
    let logs: String = ranks.iter_mut().map(|rank| rank.finish().2).collect();
    assert!(!logs.contains("lost rail"), "{logs}");
}

/// Checked traffic that goes on until it is stopped.
pub struct Churn(PathBuf);

impl Churn {
    pub fn start(test: &str, ranks: &mut [Process]) -> Self {
        let stop = std::env::temp_dir().join(format!("allrail-{}-{test}", std::process::id()));
        tell_all(ranks, &format!("churn {}", stop.display()));
        Self(stop)
    }

    /// Returns how many calls were made.
    #[track_caller]
    pub fn stop(self, ranks: &[Process]) -> u64 {
        std::fs::write(&self.0, "").unwrap();
        all_say(ranks, "ok ")[0][3..].parse().unwrap()
    }
}

impl Drop for Churn {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
