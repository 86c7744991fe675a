//! Starts one rank, or the coordinator.

use crate::job::JobSpec;
use crate::recovery::member_name;
use crate::sys;
use rustix::process::{self, Pid, Resource, Rlimit};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

const RANK_VARIABLES: [&str; 3] = ["ALLRAIL_RANK", "RANK", "LOCAL_RANK"];
const SIZE_VARIABLES: [&str; 3] = ["ALLRAIL_WORLD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"];

pub(crate) struct Spawner {
    job: JobSpec,
    is_elastic: bool,
    terminal: Option<File>,
    /// The launcher's original limit on open files, which the ranks get.
    files: Rlimit,
}

impl Spawner {
    pub fn new(job: &JobSpec, is_elastic: bool) -> Self {
        // The launcher needs five descriptors for each rank, and the usual soft limit is 1,024.
        let files = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let terminal = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty");
        Self { job: job.clone(), is_elastic, terminal: terminal.ok(), files }
    }

    /// Starts a rank, with `pipes` as its stdout and stderr.
    pub fn spawn(&self, rank: u32, pipes: &[PipeWriter; 2]) -> io::Result<Pid> {
        let job = &self.job;
        let reads = rank == 0 && !in_background();
        let mut command = Command::new(&job.program);
        command
            .args(&job.args)
            .envs(job.env.iter().cloned())
            .envs(RANK_VARIABLES.map(|name| (name, rank.to_string())))
            .envs(SIZE_VARIABLES.map(|name| (name, job.ranks.to_string())))
            .envs(self.is_elastic.then(|| ("ALLRAIL_NAME", member_name(rank))))
            .stdin(if reads { Stdio::inherit() } else { Stdio::null() })
            .stdout(pipes[0].try_clone()?)
            .stderr(pipes[1].try_clone()?);
        self.start(command, self.files)
    }

    pub fn spawn_coordinator(&self, words: &[OsString]) -> io::Result<Pid> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).envs(self.job.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        self.start(command, process::getrlimit(Resource::Nofile))
    }

    fn start(&self, mut command: Command, files: Rlimit) -> io::Result<Pid> {
        let terminal = self.terminal.as_ref().map(File::as_raw_fd);
        sys::prepare_child(command.process_group(0), terminal, files);
        // The supervisor reaps every child.
        command.spawn().map(|child| Pid::from_child(&child))
    }
}

/// Whether stdin is a terminal, and the launcher is not in its foreground process group.
fn in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != process::getpgrp())
}
