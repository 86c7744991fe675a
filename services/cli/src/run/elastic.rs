//! `allrail run --min-size`: an elastic job, whose coordinator is a process of its own.

use crate::Outcome;
use allrail_coordinator::Ledger;
use allrail_launch::{JobSpec, MemberState, Recovery, member_name};
use allrail_types::Error;
use allrail_wire::Token;
use socket2::{Domain, Socket, Type};
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};

const DEFAULT_RESTARTS: u32 = 10;

#[derive(clap::Args)]
#[group(id = "elastic")]
#[command(next_help_heading = "Elastic jobs")]
pub struct Arguments {
    /// The fewest members with which the job goes on [default: 1]
    #[arg(long, value_name = "N", value_parser = crate::world_size())]
    min_size: Option<u32>,
    /// The most members, which others than these ranks may bring it to [default: --ranks]
    #[arg(long, value_name = "N", value_parser = crate::world_size())]
    max_size: Option<u32>,
    /// How often in all a rank that fails is started again [default: 10]
    #[arg(long, value_name = "N")]
    restarts: Option<u32>,
}

impl Arguments {
    pub fn is_given(&self) -> bool {
        self.min_size.or(self.max_size).or(self.restarts).is_some()
    }

    pub fn launch(&self, mut job: JobSpec, allrail: &[OsString]) -> Outcome {
        let least = self.min_size.unwrap_or(1);
        let most = self.max_size.unwrap_or(job.ranks);
        if !(least..=most).contains(&job.ranks) {
            let message = format!(
                "--ranks is {}, but must be from --min-size {least} to --max-size {most}",
                job.ranks
            );
            return Err(Error::invalid(message).into());
        }
        // With a token of the user's, members that are started by hand can join.
        let (given, ..) = allrail_settings::secrets(&allrail_settings::environment())?;
        let is_open = !given.reveal().is_empty();
        let token = if is_open { given } else { Token::generate()? };
        let (_port, address) =
            reserve_port().map_err(|cause| Error::system("listen on loopback", cause))?;
        super::direct(&mut job, &address, &token);
        job.env.extend(
            [("ALLRAIL_MIN_SIZE", least), ("ALLRAIL_MAX_SIZE", most)]
                .map(|(name, size)| (name.into(), size.to_string().into())),
        );
        let folder = tempfile::Builder::new().prefix("allrail-run-").tempdir();
        let folder = folder
            .map_err(|cause| Error::system("make a folder for the coordinator's state", cause))?;
        let file = folder.path().join("state.json");
        let arguments =
            ["coordinator", "--quiet", "--listen", &address, "--state"].map(OsString::from);
        let coordinator = [allrail, &arguments, &[file.clone().into()]].concat();
        let member_state = move |rank| match std::fs::read(&file)
            .ok()
            .and_then(|bytes| Ledger::read(&bytes).ok())
        {
            Some(ledger) if ledger.has_finished_without(&member_name(rank)) => MemberState::Missed,
            Some(ledger) if ledger.is_over() => MemberState::Over,
            _ => MemberState::Running,
        };
        if is_open && most > job.ranks {
            crate::complain(format_args!(
                "more members can join with ALLRAIL_COORDINATOR={address} ALLRAIL_MIN_SIZE={least} ALLRAIL_MAX_SIZE={most}"
            ));
        }
        let restarts = self.restarts.unwrap_or(DEFAULT_RESTARTS);
        super::report(allrail_launch::run_elastic(
            &job,
            Recovery {
                restarts,
                min_ranks: least,
                coordinator,
                member_state: Box::new(member_state),
            },
        )?)
    }
}

/// A socket that is bound and does not listen keeps its port from being handed out, but not from
/// each coordinator in turn.
fn reserve_port() -> std::io::Result<(Socket, String)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.set_reuse_address(true)?;
    let address = socket.local_addr()?.as_socket().ok_or(std::io::ErrorKind::InvalidData)?;
    Ok((socket, address.to_string()))
}
