//! Elastic jobs. `just test-elastic` also runs the long ones.

mod checkpoints;
mod coordinator;
mod early_commits;
mod launcher;
mod processes;
mod threads;

use crate::puppets::allrail;
use allrail_integration::{Process, TEST_TIMEOUT, own_address};
use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;

pub const EXAMPLE: &str = env!("CARGO_BIN_EXE_elastic-example");

/// A coordinator with a state file, and what its members need.
pub struct ElasticJob {
    pub coordinator: Process,
    pub folder: tempfile::TempDir,
    pub variables: Vec<(&'static str, String)>,
    pub history: History,
}

impl ElasticJob {
    fn new(least: u32, most: u32) -> Self {
        Self::at(&own_address(), allrail(&[]), least, most)
    }

    /// `command` is `allrail`.
    pub fn at(address: &str, mut command: Command, least: u32, most: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        command
            .args(["coordinator", "--listen", address, "--state"])
            .arg(folder.path().join("state"));
        let variables = vec![
            ("ALLRAIL_COORDINATOR", address.into()),
            ("ALLRAIL_TOKEN", "test".into()),
            ("ALLRAIL_MIN_SIZE", least.to_string()),
            ("ALLRAIL_MAX_SIZE", most.to_string()),
            ("ALLRAIL_RECORDS", folder.path().display().to_string()),
        ];
        let coordinator = Process::start(command.envs(variables.clone()));
        coordinator.line();
        Self { coordinator, folder, variables, history: History::default() }
    }

    fn command(&self, arguments: &[&str]) -> Process {
        Process::start(allrail(arguments).envs(self.variables.clone()))
    }

    fn kill_coordinator(&mut self) {
        self.coordinator.signal(rustix::process::Signal::KILL);
        self.coordinator.finish();
    }

    fn start_coordinator(&self) -> Process {
        let file = self.folder.path().join("state");
        self.command(&[
            "coordinator",
            "--listen",
            &self.variables[0].1,
            "--state",
            file.to_str().unwrap(),
        ])
    }

    /// The example, for as many steps as it is given time for.
    fn member(&self, name: &str) -> Process {
        self.start(&mut Command::new(EXAMPLE), name)
    }

    pub fn start(&self, command: &mut Command, name: &str) -> Process {
        Process::start(
            command.arg("1000000000").envs(self.variables.clone()).env("ALLRAIL_NAME", name),
        )
    }

    /// Waits until each has applied a new step on `size` members.
    #[track_caller]
    pub fn await_size<'a>(&mut self, members: impl IntoIterator<Item = &'a Process>, size: usize) {
        let start = Instant::now();
        let first = self.history.steps.len() as u64;
        for member in members {
            loop {
                let (step, members) = self.history.note(member.id(), &member.line());
                if members == size && step >= first {
                    break;
                }
                assert!(
                    start.elapsed() < TEST_TIMEOUT,
                    "it stays at {members} members: {:?}",
                    self.coordinator.log()
                );
            }
        }
    }

    /// Takes its last lines, and returns whether it has succeeded, and its log.
    #[track_caller]
    pub fn finish(&mut self, member: &mut Process) -> (bool, String) {
        let (status, lines, log) = member.finish();
        lines.iter().for_each(|line| _ = self.history.note(member.id(), line));
        (status.success(), log)
    }
}

/// What the example's members have said that they applied.
#[derive(Default)]
pub struct History {
    /// The weights after each step.
    steps: BTreeMap<u64, String>,
    /// By process.
    latest: BTreeMap<u32, u64>,
}

impl History {
    /// Checks a line against all others, and returns its step and its number of members.
    #[track_caller]
    fn note(&mut self, process: u32, line: &str) -> (u64, usize) {
        let ["step", step, "on", size, "members:", applied, "applied,", "weights", weights] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        let step: u64 = step.parse().unwrap();
        assert_eq!(applied, (step + 1).to_string(), "a step was lost or applied twice");
        assert_eq!(
            self.steps.entry(step).or_insert(weights.into()),
            weights,
            "the weights differ after step {step}"
        );
        assert!(
            self.latest.insert(process, step).is_none_or(|before| before + 1 == step),
            "a gap before step {step}"
        );
        (step, size.parse().unwrap())
    }
}
