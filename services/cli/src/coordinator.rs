//! `allrail coordinator`: the coordinator as a service, which serves one job after another.

use crate::common::{CommandResult, log, printable, world_size_parser};
use allrail_actor::ActorThread;
use allrail_coordinator::{Coordinator, Options, Storage};
use allrail_grpc::Access;
use allrail_settings::parse_address;
use allrail_types::Error;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(
    after_help = "The coordinator reads ALLRAIL_TOKEN, ALLRAIL_TLS and ALLRAIL_INSECURE. Its ranks need ALLRAIL_STANDALONE=1."
)]
pub struct Arguments {
    /// The address to listen on. Port 0 picks a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:29600")]
    listen: String,
    /// Admit only jobs with this many ranks [default: the size that a job's first rank gives]
    #[arg(short = 'n', long = "ranks", value_name = "RANKS", value_parser = world_size_parser())]
    world_size: Option<u32>,
    /// Serve elastic jobs too, and keep their state in this file
    #[arg(long, value_name = "FILE")]
    state: Option<std::path::PathBuf>,
    /// Log only fatal errors
    #[arg(long)]
    quiet: bool,
}

pub fn main(arguments: &Arguments) -> CommandResult {
    let cannot_listen =
        |cause| Error::system(format_args!("listen on {}", arguments.listen), cause);
    let address = parse_address(&arguments.listen)?.to_socket_addrs().map_err(cannot_listen)?.min();
    let address = address.ok_or_else(|| cannot_listen(std::io::ErrorKind::NotFound.into()))?;
    let (token, tls, insecure) = allrail_settings::secrets(&allrail_settings::environment())?;
    allrail_settings::check_exposure(address.ip(), &token, insecure)?;
    // Each member needs a connection, so raise the limit on open files.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let access = Access::from_settings(&token, tls.as_deref(), insecure)?;
    let listener = allrail_grpc::listen(address).map_err(cannot_listen)?;
    let address =
        SocketAddr::new(address.ip(), listener.local_addr().map_err(cannot_listen)?.port());
    let options = Options {
        access,
        world_size: arguments.world_size,
        embedded: None,
        state: arguments.state.clone().map(Storage::File),
        log: if arguments.quiet { |_| {} } else { |line| log(printable(line)) },
    };
    ActorThread::start("control", None)?.run(async move || {
        let watch = |kind| signal(kind).map_err(|cause| Error::system("watch for signals", cause));
        let mut interrupt = watch(SignalKind::interrupt())?;
        let mut terminate = watch(SignalKind::terminate())?;
        let mut coordinator = Coordinator::start(listener, options)?;
        let _ = writeln!(std::io::stdout(), "listening on {address}");
        tokio::select! {
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
            error = coordinator.broken() => Err(error),
        }
    })?;
    Ok(0)
}
