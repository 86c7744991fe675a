//! `allrail completions`: prints the script with which a shell completes the command.

use crate::bench::choices;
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
    if shell == Shell::Fish {
        // clap's script for fish has no positional arguments.
        let operations = choices("subject").unwrap_or_default().join(" ");
        let condition = "__fish_allrail_using_subcommand bench";
        script.extend(format!("complete -c allrail -n '{condition}' -fa '{operations}'\n").bytes());
    }
    std::io::stdout()
        .write_all(&script)
        .map_err(|cause| Error::system("print the script", cause))?;
    Ok(0)
}

/// Tells clap the names that an argument takes. Its own parser is more lenient, and hides them.
fn offer_names(argument: Arg) -> Arg {
    match choices(argument.get_id().as_str()) {
        Some(names) => argument.value_parser(names),
        None => argument,
    }
}
