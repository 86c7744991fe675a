//! The seats and progress of the fixed job that a coordinator is serving.

use crate::action::Session;
use crate::admission::{Refusal, check_name, check_size, refuse};
use crate::heartbeats::{Liveness, Summary};
use allrail_actor::is_outnumbered;
use allrail_proto::notice::News;
use allrail_proto::roster::Phase;
use allrail_proto::{Contact, Hello, Notice, Outcome, Roster, View, Waiting};
use allrail_types::Rank;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Up to this size, a stream's view lists all members, and each arrival hears who is missing.
const SMALL_JOB: usize = 256;

pub enum SeatState {
    Empty,
    Taken(Occupant),
    /// Its member has left or is lost.
    Vacated,
}

pub struct Occupant {
    /// `None` while the member's stream is broken.
    pub session: Option<Session>,
    /// The number that the member gave to its latest stream.
    pub stream: u64,
    pub liveness: Liveness,
    pub timeout: Duration,
    /// The member's IP address. `None` if loopback or unspecified, as on the coordinator's host.
    pub host: Option<IpAddr>,
    /// The member's part of the current round.
    pub value: Option<Vec<u8>>,
}

impl Occupant {
    pub fn new(session: Session, hello: &Hello, now: Duration) -> Self {
        let address = hello.contact.as_ref().and_then(|contact| contact.address.parse().ok());
        let host = address.map(|address: SocketAddr| address.ip());
        Self {
            session: Some(session),
            stream: hello.stream,
            liveness: Liveness { heard: now, ..Liveness::default() },
            timeout: Duration::from_millis(hello.heartbeat_timeout_ms),
            host: host.filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
            value: None,
        }
    }
}

#[derive(Default)]
pub struct FixedJob {
    pub id: u64,
    pub name: String,
    pub seats: Vec<SeatState>,
    pub contacts: Vec<Contact>,
    /// The round in progress. Admission is round 0.
    pub round: u32,
    /// How many members the round still waits for.
    pub outstanding: usize,
    /// Whether `outstanding` has changed since `told_at`, when members were told who is missing.
    pub changed: bool,
    pub told_at: Duration,
    pub last_outcome: Option<Outcome>,
    /// Every notice so far, to repeat to a member that reconnects.
    pub notices: Vec<Notice>,
    pub failed: bool,
    pub summary: Summary,
    /// How long no other host has been heard. Set only while the coordinator suspects its network.
    pub remote_silence: Option<Duration>,
    /// When the coordinator last suspected its network. Earlier silence counts against no member.
    pub isolated_at: Duration,
}

impl FixedJob {
    pub fn new(id: u64, name: String, size: usize) -> Self {
        Self {
            id,
            name,
            seats: (0..size).map(|_| SeatState::Empty).collect(),
            contacts: vec![Contact::default(); size],
            outstanding: size,
            ..Self::default()
        }
    }

    pub fn occupant(&mut self, rank: Rank) -> Option<&mut Occupant> {
        match self.seats.get_mut(rank as usize)? {
            SeatState::Taken(occupant) => Some(occupant),
            _ => None,
        }
    }

    pub fn occupants(&self) -> impl Iterator<Item = (Rank, &Occupant)> {
        (0..).zip(&self.seats).filter_map(|(rank, seat)| match seat {
            SeatState::Taken(occupant) => Some((rank, occupant)),
            _ => None,
        })
    }

    /// The ranks on the coordinator's own host, which has these `addresses`. An `embedded`
    /// coordinator shares its host with rank 0.
    pub fn local_ranks(
        &self,
        embedded: bool,
        addresses: &[String],
        now: Duration,
    ) -> BTreeSet<Rank> {
        let own = addresses.iter().filter_map(|address| address.parse().ok());
        let mut hosts = Vec::from_iter(own.map(|address: SocketAddr| Some(address.ip())));
        let rank_0 = self.occupants().next().filter(|&(rank, _)| embedded && rank == 0);
        hosts.extend(rank_0.map(|(_, occupant)| occupant.host));
        hosts.push(None);
        let local = || self.occupants().filter(|(_, occupant)| hosts.contains(&occupant.host));
        // A standalone coordinator that does not hear even these ranks counts none as local.
        let is_heard = |occupant: &Occupant| now - occupant.liveness.heard < occupant.timeout / 2;
        let counts = embedded || local().any(|(_, occupant)| is_heard(occupant));
        local().map(|(rank, _)| rank).filter(|_| counts).collect()
    }

    /// The most recently heard rank that is not `local`. `None` if the job has failed, or if the
    /// local ranks are at least half of it, since remote silence then does not point to this host.
    pub fn last_remote(&self, local: &BTreeSet<Rank>) -> Option<&Occupant> {
        let remote = self.occupants().filter(|(rank, _)| !local.contains(rank));
        let latest = remote.map(|(_, occupant)| occupant).max_by_key(|o| o.liveness.heard);
        latest.filter(|_| !self.failed && is_outnumbered(local.len(), self.occupants().count()))
    }

    /// The view as a stream carries it.
    pub fn view(&self) -> View {
        let members = if self.is_small() { self.contacts.clone() } else { Vec::new() };
        View { job: self.id, epoch: 1, members }
    }

    pub fn roster(&self) -> Roster {
        let hosts = self.occupants().map(|(rank, _)| self.contacts[rank as usize].host.clone());
        let members: Vec<_> = hosts.collect();
        let size = self.seats.len() as u32;
        let fault = self.notices.iter().find_map(|notice| match &notice.news {
            Some(News::Fault(fault)) => Some(fault.clone()),
            _ => None,
        });
        let phase = match () {
            _ if self.failed => Phase::Failed,
            _ if self.round == 0 => Phase::Waiting,
            _ if members.is_empty() => Phase::Finished,
            _ => Phase::Running,
        };
        Roster {
            phase: phase.into(),
            job: self.id,
            job_name: self.name.clone(),
            epoch: self.round.min(1),
            min_size: size,
            max_size: size,
            target_size: size,
            members,
            fault,
            ..Roster::default()
        }
    }

    pub fn is_small(&self) -> bool {
        self.seats.len() <= SMALL_JOB
    }

    pub fn waiting(&self) -> Waiting {
        let done = |seat: &SeatState| matches!(seat, SeatState::Taken(occupant) if self.round == 0 || occupant.value.is_some());
        let missing =
            (0..).zip(&self.seats).filter(|(_, seat)| !done(seat)).map(|(rank, _)| rank).collect();
        Waiting { round: self.round, missing, present: 0 }
    }
}

/// Checks a hello that passed `check_hello` against the job's current members.
pub fn check_seat(hello: &Hello, job: &FixedJob) -> Result<(), Refusal> {
    let rank = hello.rank as usize;
    let contact = hello.contact.clone().unwrap_or_default();
    let returning =
        job.contacts.get(rank).is_some_and(|known| known.incarnation == contact.incarnation);
    match job.seats.get(rank) {
        // A member may reconnect before the coordinator sees its old stream break.
        Some(SeatState::Taken(occupant))
            if returning && occupant.session.is_some() && hello.stream <= occupant.stream =>
        {
            refuse!(Final, "rank {rank} already has a stream to the coordinator")
        }
        Some(SeatState::Taken(_)) if returning => return Ok(()),
        _ if hello.job != 0 => {
            refuse!(Final, "the coordinator no longer has rank {rank} of that job")
        }
        Some(SeatState::Taken(occupant)) if occupant.session.is_none() => {
            refuse!(NotYet, "the last rank {rank} may still be alive")
        }
        Some(SeatState::Vacated) => refuse!(NotYet, "ranks of the job before have yet to leave"),
        _ if job.failed => refuse!(NotYet, "ranks of a failed job have yet to leave"),
        _ => {}
    }
    check_name(&hello.job_name, &job.name)?;
    if job.round > 0 {
        refuse!(Final, "the group is full: all of its {} ranks have joined", job.seats.len());
    }
    check_size(hello, job.seats.len())?;
    if let SeatState::Taken(_) = job.seats[rank] {
        refuse!(Final, "rank {rank} was given twice: {} has it", job.contacts[rank].address);
    }
    if let Some(other) = job.contacts.iter().position(|known| known.address == contact.address) {
        refuse!(Final, "the address {} was given twice: rank {other} has it", contact.address);
    }
    Ok(())
}
