//! A copy of the `allrail` command. Cargo gives a test only the programs of its own package.

fn main() -> std::process::ExitCode {
    allrail_cli::main()
}
