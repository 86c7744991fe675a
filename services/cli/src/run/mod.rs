//! `allrail run`: the ranks of one host, with a coordinator and a token of their own.

mod elastic;

use crate::{Outcome, complain};
use allrail_actor::ActorThread;
use allrail_coordinator::{Coordinator, Options};
use allrail_grpc::Access;
use allrail_launch::JobSpec;
use allrail_types::Error;
use allrail_wire::Token;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = crate::world_size())]
    ranks: u32,
    #[command(flatten)]
    elastic: elastic::Arguments,
    /// Leave output lines without their "[rank]" prefix
    #[arg(long)]
    no_prefix: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// `allrail` is what starts this command once more.
pub fn main(
    Arguments { ranks, elastic, no_prefix, mut command }: Arguments,
    allrail: &[OsString],
) -> Outcome {
    let job = JobSpec {
        ranks,
        program: command.remove(0),
        args: command,
        env: Vec::new(),
        prefix: !no_prefix,
    };
    if elastic.is_given() { elastic.launch(job, allrail) } else { launch(job) }
}

/// Runs `job` to its end. The coordinator lives here rather than in rank 0, so its port is taken
/// before any rank starts, and cannot be lost to another job.
pub fn launch(mut job: JobSpec) -> Outcome {
    let token = Token::generate()?;
    let cannot_listen = |cause| Error::system("listen on loopback", cause);
    let listener =
        allrail_grpc::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?.to_string();
    direct(&mut job, &address, &token);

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

/// Tells the ranks of their coordinator.
fn direct(job: &mut JobSpec, address: &str, token: &Token) {
    let variables = [
        ("ALLRAIL_COORDINATOR", address),
        ("ALLRAIL_STANDALONE", "1"),
        ("ALLRAIL_TOKEN", token.reveal()),
    ];
    job.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        // Python holds back whole blocks of output when it writes to a pipe.
        job.env.push(("PYTHONUNBUFFERED".into(), "1".into()));
    }
}

fn report(outcome: allrail_launch::Outcome) -> Outcome {
    if outcome.exit_code() != 0 {
        complain(outcome);
    }
    Ok(outcome.exit_code())
}
