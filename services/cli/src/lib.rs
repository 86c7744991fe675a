//! The `allrail` command.

mod bench;
mod common;
mod completions;
mod coordinator;
mod doctor;
mod job;
mod ports;
mod resize;
mod run;
mod status;
mod tune;

use clap::{Parser, Subcommand};
use std::ffi::OsString;
use std::process::ExitCode;

/// Collective communication between processes and hosts.
#[derive(Parser)]
#[command(name = "allrail", version)]
#[command(
    after_help = "To try it, run `allrail bench`. For a command's options, run `allrail help COMMAND`."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as several ranks on this host
    Run(run::Arguments),
    /// Measure the speed of a collective, and check its results
    Bench(bench::Arguments),
    /// Show what the jobs on this host are doing, and which ranks they wait for
    Status(status::Arguments),
    /// Show an elastic job's members, or set its size
    Resize(resize::Arguments),
    /// Check this host and the settings, and suggest a remedy for each problem
    Doctor,
    /// Check and time every port between two hosts, and print a report
    CheckPorts(ports::Arguments),
    /// Measure the links between ranks, and save a profile
    Tune(tune::Arguments),
    /// Run the coordinator as a standalone service
    Coordinator(coordinator::Arguments),
    /// Print a script with which a shell completes this command's options
    Completions(completions::Arguments),
}

/// Runs the command on this process's arguments.
pub fn main() -> ExitCode {
    let program = std::env::current_exe().map_or_else(|_| "allrail".into(), OsString::from);
    execute(&[program], &std::env::args_os().skip(1).collect::<Vec<_>>()).into()
}

/// Runs the command on `arguments`, and returns its exit status.
///
/// `command` is the command line that starts `allrail`. It is used to start child processes.
pub fn execute(command: &[OsString], arguments: &[OsString]) -> u8 {
    let command_line = [command, arguments].concat();
    let outcome = match Arguments::parse_from([&["allrail".into()], arguments].concat()).command {
        Command::Run(arguments) => run::main(arguments, command),
        Command::Resize(arguments) => resize::main(arguments),
        Command::Bench(arguments) => bench::main(&arguments, command_line),
        Command::Status(arguments) => status::main(arguments),
        Command::Doctor => doctor::main(),
        Command::CheckPorts(arguments) => ports::main(&arguments, command_line),
        Command::Tune(arguments) => tune::main(&arguments, command_line),
        Command::Coordinator(arguments) => coordinator::main(&arguments),
        Command::Completions(arguments) => completions::main(arguments),
    };
    outcome.unwrap_or_else(|error| {
        common::log(error);
        1
    })
}
