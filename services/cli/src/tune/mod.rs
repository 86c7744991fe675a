//! `allrail tune`: runs the probe, and saves the profile.

mod output;
mod table;

use crate::Outcome;
use allrail::{Communicator, Error, Settings, Transport};
use allrail_launch::JobSpec;
use allrail_profile::{Stored, check_probed_ranks};
use output::Output;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(
    after_help = "Under `allrail run`, torchrun, mpirun or srun, it joins that job and starts no ranks."
)]
pub struct Arguments {
    /// How many ranks to start [default: 2]
    #[arg(short = 'n', long, value_parser = crate::world_size())]
    ranks: Option<u32>,
    /// The rails to use: auto, shm, tcp, rdma, or network for those two [default: auto]
    #[arg(long)]
    transport: Option<Transport>,
    /// Where rank 0 saves the profile, for ALLRAIL_PROFILE
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn main(arguments: &Arguments, mut again: Vec<std::ffi::OsString>) -> Outcome {
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        let ranks = arguments.ranks.unwrap_or(2);
        check_probed_ranks(ranks as usize)?;
        Output::check(&arguments.output)?;
        let program = again.remove(0);
        return crate::run::launch(JobSpec {
            ranks,
            program,
            args: again,
            env: vec![],
            prefix: false,
        });
    }
    // The environment may name the very profile that is to be replaced.
    let settings = Settings::new().profile("").probe(false);
    let world =
        Communicator::connect(arguments.transport.into_iter().fold(settings, Settings::transport))?;
    if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks as usize != world.size()) {
        return Err(format!("--ranks is {ranks}, but the launcher started {}", world.size()).into());
    }
    tune(&world, &arguments.output).inspect_err(|error| world.abort(&error.to_string()))?;
    world.close()?;
    Ok(0)
}

fn tune(world: &Communicator, path: &Path) -> allrail::Result<()> {
    let output = (world.rank() == 0).then(|| Output::check(path)).transpose()?;
    let text = world.tune()?;
    if let Some(output) = output {
        let file = path.display().to_string();
        let table = table::of(&Stored::read(&file, text.as_bytes())?.profile);
        output.save(&text)?;
        writeln!(std::io::stdout(), "{table}saved {file}")
            .map_err(|cause| Error::system("write the results", cause))?;
    }
    // So that all fail if saving does.
    world.barrier()
}
