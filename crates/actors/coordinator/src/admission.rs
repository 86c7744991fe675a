//! The checks on a hello that fixed and elastic jobs share.

use allrail_proto::Hello;
use allrail_types::MAX_WORLD_SIZE;
use allrail_wire::PROTOCOL_VERSION;
use std::net::SocketAddr;

/// Why a hello gets no seat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Trying again will not help.
    Final(String),
    /// A later try may succeed, for example once the previous job has gone.
    NotYet(String),
    /// The seat in an elastic job is taken, but the process may reserve another.
    Displaced,
}

impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Final(reason) => Self::failed_precondition(reason),
            Refusal::NotYet(reason) => Self::unavailable(reason),
            Refusal::Displaced => Self::aborted("its seat is taken"),
        }
    }
}

macro_rules! refuse {
    ($kind:ident, $($reason:tt)*) => { return Err(Refusal::$kind(format!($($reason)*))) };
}
pub(crate) use refuse;

/// Makes the checks that do not depend on the other members.
pub fn check_hello(
    hello: &Hello,
    expected_size: Option<u32>,
    expected_name: Option<&str>,
) -> Result<(), Refusal> {
    let Hello { protocol_version, rank, world_size, .. } = *hello;
    if protocol_version != PROTOCOL_VERSION {
        refuse!(
            Final,
            "it speaks protocol version {protocol_version}, and the coordinator {PROTOCOL_VERSION}"
        );
    }
    if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
        refuse!(Final, "a world of {world_size} ranks is not between 1 and {MAX_WORLD_SIZE}");
    }
    if rank >= world_size {
        refuse!(Final, "a world of {world_size} has no rank {rank}");
    }
    if hello.heartbeat_timeout_ms == 0 {
        refuse!(Final, "its heartbeat timeout is zero");
    }
    expected_name.map_or(Ok(()), |expected| check_name(&hello.job_name, expected))?;
    expected_size.map_or(Ok(()), |expected| check_size(hello, expected as usize))
}

pub fn check_contact(hello: &Hello) -> Result<(), Refusal> {
    if hello.contact.as_ref().is_none_or(|contact| contact.address.parse::<SocketAddr>().is_err()) {
        refuse!(Final, "it gave no IP address and port");
    }
    Ok(())
}

pub fn check_name(name: &str, expected: &str) -> Result<(), Refusal> {
    if name != expected {
        refuse!(
            Final,
            "it belongs to job {name:?}, but job {expected:?} is using this address: give each its own ALLRAIL_COORDINATOR"
        );
    }
    Ok(())
}

pub fn check_size(hello: &Hello, expected: usize) -> Result<(), Refusal> {
    if hello.world_size as usize != expected {
        refuse!(Final, "it has world size {}, but this job has {expected}", hello.world_size);
    }
    Ok(())
}
