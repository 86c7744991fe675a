//! `allrail completions`: prints the script with which a shell completes the command.

use crate::common::CommandResult;
use allrail_types::Error;
use clap::{Arg, CommandFactory};
use clap_complete::{Shell, generate};
use std::io::Write;

#[derive(clap::Args)]
#[command(after_help = "To load the script, add one of these lines to your shell's start-up file:
  source <(allrail completions bash)    # ~/.bashrc
  source <(allrail completions zsh)     # ~/.zshrc, after compinit
  allrail completions fish | source     # ~/.config/fish/config.fish")]
pub struct Arguments {
    /// The shell that is to read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn main(Arguments { shell }: Arguments) -> CommandResult {
    // `generate` panics if it cannot write.
    let mut script = Vec::new();
    let mut command = crate::Arguments::command().mut_subcommands(|own| own.mut_args(offer_names));
    generate(shell, &mut command, "allrail", &mut script);
    std::io::stdout()
        .write_all(&script)
        .map_err(|cause| Error::system("print the script", cause))?;
    Ok(0)
}

/// Tells clap the names that an argument takes. Its own parser is more lenient, and hides them.
fn offer_names(argument: Arg) -> Arg {
    let names = match argument.get_id().as_str() {
        "transport" => Some("auto, shm, tcp, rdma, network".into()),
        id => crate::bench::choices(id),
    };
    match names {
        Some(names) => argument.value_parser(Vec::from_iter(names.leak().split(", "))),
        None => argument,
    }
}
