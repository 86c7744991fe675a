//! What fixed and elastic launches share.

use crate::common::{CommandResult, log};
use allrail_launch::JobSpec;
use allrail_wire::Token;
use socket2::{Domain, Socket, Type};
use std::net::{Ipv4Addr, SocketAddr};

/// Adds the coordinator's address and the token to the ranks' environment.
pub fn pass_coordinator(job: &mut JobSpec, address: &str, token: &Token) {
    let variables = [
        ("ALLRAIL_COORDINATOR", address),
        ("ALLRAIL_STANDALONE", "1"),
        ("ALLRAIL_TOKEN", token.reveal()),
    ];
    job.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        // Python buffers its output in blocks when it writes to a pipe.
        job.env.push(("PYTHONUNBUFFERED".into(), "1".into()));
    }
}

/// Prints the cause if the job has failed, and returns its exit status.
pub fn report(outcome: allrail_launch::Outcome) -> CommandResult {
    if outcome.exit_code() != 0 {
        log(outcome);
    }
    Ok(outcome.exit_code())
}

/// Reserves a port with a socket that is bound but does not listen. The kernel then assigns the
/// port to no other program, but a child can bind it, also again after a restart.
pub fn reserve_port() -> std::io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.set_reuse_address(true)?;
    let address = socket.local_addr()?.as_socket().ok_or(std::io::ErrorKind::InvalidData)?;
    Ok((socket, address))
}
