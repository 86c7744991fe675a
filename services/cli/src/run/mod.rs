//! `allrail run`: starts the ranks of a job on this host, with a new coordinator and token.

mod common;
mod elastic;

use crate::common::{CommandResult, world_size_parser};
use allrail_actor::ActorThread;
use allrail_coordinator::{Coordinator, Options};
use allrail_grpc::Access;
use allrail_launch::JobSpec;
use allrail_types::Error;
use allrail_wire::Token;
use common::{pass_coordinator, report, reserve_port};
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  allrail run -n 4 -- python train.py
  allrail run -n 4 --min-size 2 -- ./train    # goes on without a rank that fails")]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = world_size_parser())]
    ranks: u32,
    /// Do not prefix each line of output with "[rank]"
    #[arg(long)]
    no_prefix: bool,
    /// Run a PyTorch program that asks for Gloo on allrail, with torchrun's variables set
    #[arg(long, conflicts_with = "elastic")]
    replace_gloo: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    // Last, since its heading applies to all that follows.
    #[command(flatten)]
    elastic: elastic::Arguments,
}

/// `allrail` is the command line that starts the `allrail` command.
pub fn main(
    Arguments { ranks, elastic, no_prefix, replace_gloo, mut command }: Arguments,
    allrail: &[OsString],
) -> CommandResult {
    let job = JobSpec {
        ranks,
        program: command.remove(0),
        args: command,
        env: Vec::new(),
        prefix: !no_prefix,
    };
    if elastic.is_given() {
        elastic.launch(job, allrail)
    } else if replace_gloo {
        launch_in_place_of_gloo(job)
    } else {
        launch(job)
    }
}

/// Adds what a PyTorch program expects from torchrun, so that it runs unchanged.
fn launch_in_place_of_gloo(mut job: JobSpec) -> CommandResult {
    let (_port, store) =
        reserve_port().map_err(|cause| Error::system("listen on loopback", cause))?;
    let mut variables = vec![
        ("ALLRAIL_REPLACE_GLOO", "1".to_owned()),
        ("MASTER_ADDR", store.ip().to_string()),
        ("MASTER_PORT", store.port().to_string()),
    ];
    if job.ranks > 1 && std::env::var_os("OMP_NUM_THREADS").is_none() {
        // Each rank would otherwise start a thread for every core.
        variables.push(("OMP_NUM_THREADS", "1".to_owned()));
    }
    job.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    launch(job)
}

/// Runs a fixed job until it ends. The coordinator runs in this process and not in rank 0. Its port
/// is therefore bound before any rank starts, and no other job can take it.
pub fn launch(mut job: JobSpec) -> CommandResult {
    let token = Token::generate()?;
    let cannot_listen = |cause| Error::system("listen on loopback", cause);
    let listener =
        allrail_grpc::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?.to_string();
    pass_coordinator(&mut job, &address, &token);

    let thread = ActorThread::start("control", None)?;
    let (_, tls, _) = allrail_settings::secrets(&allrail_settings::environment())?;
    let options = Options {
        access: Access::new(token, tls.as_deref())?,
        world_size: None,
        embedded: None,
        state: None,
        log: |_| {},
    };
    let coordinator = thread.run(async move || Coordinator::start(listener, options))?;
    report(allrail_launch::run(&job, move |rank| coordinator.exited(rank))?)
}
