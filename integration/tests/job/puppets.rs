//! Runs jobs of puppets: processes that each act as one rank, and take commands on standard input.

use allrail_integration::{Process, own_address};
use std::collections::BTreeMap;
use std::process::Command;
use tempfile::TempDir;

pub const PUPPET: &str = env!("CARGO_BIN_EXE_puppet");
pub const ALLRAIL: &str = env!("CARGO_BIN_EXE_allrail-under-test");
/// A puppet command that makes all-reduces until one fails.
pub const ENDLESS_REDUCE: &str = "reduce 20000 1000000000";

pub fn allrail(arguments: &[&str]) -> Command {
    let mut command = Command::new(ALLRAIL);
    command.args(arguments).env("ALLRAIL_TOKEN", "test");
    command
}

/// The environment variables that a job's processes share. It also starts those processes.
#[derive(Clone)]
pub struct JobEnvironment(BTreeMap<&'static str, String>);

impl JobEnvironment {
    /// A job with the coordinator in rank 0. The heartbeat timeout is 10 min, so that no test
    /// passes by that timeout unless it sets a shorter one.
    pub fn new(size: usize) -> Self {
        Self(BTreeMap::new())
            .set("ALLRAIL_COORDINATOR", own_address())
            .set("ALLRAIL_WORLD_SIZE", size)
            .set("ALLRAIL_TOKEN", "test")
            .set("ALLRAIL_HEARTBEAT_TIMEOUT", "10min")
    }

    /// A job with a standalone coordinator, which is started and returned too.
    pub fn standalone(size: usize) -> (Self, Process) {
        let coordinator = Process::start(&mut allrail(&["coordinator", "--listen", "127.0.0.1:0"]));
        let address = coordinator.line().replace("listening on ", "");
        let environment = Self::new(size).set("ALLRAIL_COORDINATOR", address);
        (environment.set("ALLRAIL_STANDALONE", 1), coordinator)
    }

    /// Like [`Self::new`], but with the default heartbeat timeout.
    pub fn by_default(size: usize) -> Self {
        Self::new(size).set("ALLRAIL_HEARTBEAT_TIMEOUT", "")
    }

    pub fn set(&self, name: &'static str, value: impl ToString) -> Self {
        let mut changed = self.clone();
        changed.0.insert(name, value.to_string());
        changed
    }

    pub fn get(&self, name: &str) -> &str {
        &self.0[name]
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

/// Sends `line` to all ranks, and checks that each succeeds.
#[track_caller]
pub fn all_do(ranks: &mut [Process], line: &str) {
    ask_all(ranks, line, "ok");
}

/// Sends `line` to all ranks and returns their answers, each of which must start with `start`.
#[track_caller]
pub fn ask_all(ranks: &mut [Process], line: &str, start: &str) -> Vec<String> {
    tell_all(ranks, line);
    all_say(ranks, start)
}

/// Returns the answers, each of which must start with `start`.
#[track_caller]
pub fn all_say(ranks: &[Process], start: &str) -> Vec<String> {
    let answers: Vec<_> = ranks.iter().map(Process::line).collect();
    let all_match = answers.iter().all(|answer| answer.starts_with(start));
    assert!(all_match, "expected {start:?}, got {answers:#?}");
    answers
}

/// Closes all ranks, and checks that none has logged the loss of a rail.
#[track_caller]
pub fn close_with_no_loss(mut ranks: Vec<Process>) {
    all_do(&mut ranks, "close");
    let logs: String = ranks.iter_mut().map(|rank| rank.finish().2).collect();
    assert!(!logs.contains("lost rail"), "{logs}");
}

/// Checked all-reduces that the ranks make until they are stopped.
pub struct Churn(TempDir);

impl Churn {
    pub fn start(ranks: &mut [Process]) -> Self {
        let folder = TempDir::new().unwrap();
        tell_all(ranks, &format!("churn {}", folder.path().join("stop").display()));
        Self(folder)
    }

    /// Returns how many calls were made.
    #[track_caller]
    pub fn stop(self, ranks: &[Process]) -> u64 {
        std::fs::write(self.0.path().join("stop"), "").unwrap();
        all_say(ranks, "ok ")[0][3..].parse().unwrap()
    }
}
