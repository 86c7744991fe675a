//! What all subcommands share.

use std::io::Write;

/// A subcommand's exit status, or the error to print.
pub type CommandResult = Result<u8, Box<dyn std::error::Error>>;

/// Writes a line to standard error, and does not panic if that is closed.
pub fn log(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("allrail: {message}\n").as_bytes());
}

/// Replaces control characters, so that text from a peer or a file cannot control the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn world_size_parser() -> impl clap::builder::TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(allrail_types::MAX_WORLD_SIZE))
}
