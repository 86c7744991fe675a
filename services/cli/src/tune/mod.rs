//! `allrail tune`: runs the probe, and saves the profile.

mod output;
mod table;

use crate::common::CommandResult;
use crate::job::JobArguments;
use allrail::{Communicator, Error, Settings};
use allrail_profile::{ProfileFile, check_probed_ranks};
use output::Output;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: JobArguments,
    /// The file in which rank 0 saves the profile. Name it in ALLRAIL_PROFILE to use it
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn main(arguments: &Arguments, command_line: Vec<std::ffi::OsString>) -> CommandResult {
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        check_probed_ranks(arguments.job.ranks() as usize)?;
        Output::check(&arguments.output)?;
        return arguments.job.launch(command_line);
    }
    // Ignore ALLRAIL_PROFILE, which may name the profile that is to be replaced.
    let world = arguments.job.connect(Settings::new().profile("").probe(false))?;
    tune(&world, &arguments.output).inspect_err(|error| world.abort(&error.to_string()))?;
    world.close()?;
    Ok(0)
}

fn tune(world: &Communicator, path: &Path) -> allrail::Result<()> {
    let output = (world.rank() == 0).then(|| Output::check(path)).transpose()?;
    let text = world.tune()?;
    if let Some(output) = output {
        let file = path.display().to_string();
        let table = table::of(&ProfileFile::read(&file, text.as_bytes())?.profile);
        output.save(&text)?;
        writeln!(std::io::stdout(), "{table}saved {file}")
            .map_err(|cause| Error::system("write the results", cause))?;
    }
    // If saving fails on rank 0, this barrier makes the other ranks fail too.
    world.barrier()
}
