//! The job in which `bench` and `tune` run. They start its ranks, unless a launcher has done so.

use crate::common::{CommandResult, world_size_parser};
use allrail::{Communicator, Settings, Transport};
use allrail_launch::JobSpec;
use std::error::Error;
use std::ffi::OsString;

#[derive(clap::Args)]
#[command(
    after_help = "Under `allrail run`, torchrun, mpirun or srun, this command joins that job and starts no ranks."
)]
pub struct JobArguments {
    /// How many ranks to start [default: 2]
    #[arg(short = 'n', long, value_parser = world_size_parser())]
    ranks: Option<u32>,
    /// The rails to use: auto, shm, tcp, rdma, or network (tcp and rdma) [default: auto]
    #[arg(long)]
    transport: Option<Transport>,
}

impl JobArguments {
    /// The usual two ranks, or all of a launcher's.
    pub fn over(transport: Option<Transport>) -> Self {
        Self { ranks: None, transport }
    }

    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(2)
    }

    /// Runs `command_line` once for each rank.
    pub fn launch(&self, mut command_line: Vec<OsString>) -> CommandResult {
        crate::run::launch(JobSpec {
            ranks: self.ranks(),
            program: command_line.remove(0),
            args: command_line,
            env: Vec::new(),
            prefix: false,
        })
    }

    /// Joins the job that a launcher has started.
    pub fn connect(&self, settings: Settings) -> Result<Communicator, Box<dyn Error>> {
        let settings = self.transport.into_iter().fold(settings, Settings::transport);
        let world = Communicator::connect(settings)?;
        let size = world.size();
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks as usize != size) {
            return Err(format!("--ranks is {ranks}, but the launcher started {size}").into());
        }
        Ok(world)
    }
}
