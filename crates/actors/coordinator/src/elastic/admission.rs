//! Admission to an elastic job, and the messages for a member that reconnects.

use super::durable::{DurableState, End};
use super::{ElasticState, Occupant, ToMember};
use crate::action::{Action, Session};
use crate::admission::{Refusal, check_contact, check_hello, check_name, refuse};
use allrail_proto::{Application, Hello, Welcome};
use allrail_types::{Error, ErrorKind, MAX_NAME_BYTES, Member, mix};
use std::time::Duration;

/// How long a reserved seat is kept.
const RESERVATION: Duration = Duration::from_secs(10);

impl ElasticState {
    /// Reserves a seat for a process that is about to join with this hello.
    pub fn reserve(&mut self, hello: &Hello, now: Duration) -> Result<Member, Refusal> {
        self.now = now;
        let outcome = self.find_seat(hello);
        let name = hello.application.as_ref().map_or("", |application| &application.name);
        match outcome {
            Err(Refusal::NotYet(_)) => self.note_applicant(name),
            _ => _ = self.applicants.remove(name),
        }
        outcome
    }

    fn find_seat(&mut self, hello: &Hello) -> Result<Member, Refusal> {
        self.check_newcomer(hello)?;
        let is_free =
            |seat: &Member| !self.occupants.contains_key(seat) && !self.reserved.contains_key(seat);
        // Seats are mostly taken in order.
        let taken = (self.occupants.len() + self.reserved.len()) as Member;
        let Some(seat) =
            (0..taken.saturating_add(1).min(self.durable.max_size)).rev().find(is_free)
        else {
            refuse!(NotYet, "all {} seats of the job are taken", self.durable.max_size)
        };
        self.reserved.insert(seat, self.now + RESERVATION);
        Ok(seat)
    }

    /// Handles the hello of a new stream.
    pub fn hello(&mut self, session: Session, hello: &Hello, now: Duration) {
        self.now = now;
        if let Err(refusal) = self.admit(session, hello) {
            if let Refusal::Final(reason) = &refusal {
                let name = hello.application.as_ref().map_or("", |application| &application.name);
                self.log(format!("refused {name:?}: {reason}"));
            }
            self.refuse(session, refusal);
        }
    }

    fn admit(&mut self, session: Session, hello: &Hello) -> Result<(), Refusal> {
        check_hello(hello, None, None)?;
        check_contact(hello)?;
        let seat = hello.rank;
        let contact = hello.contact.clone().unwrap_or_default();
        let application = hello.application.clone().unwrap_or_default();
        self.check_term(session, application.term)?;
        if hello.job != 0 && hello.job != self.durable.job {
            refuse!(Final, "it does not know that job, so its state file is lost or is another's")
        }
        if self.is_disconnected(seat, &contact) {
            self.hear_member(seat, &application)?;
        }
        let Application { name, epoch, step, .. } = application;
        if hello.job != 0 && (epoch, step) > (self.durable.epoch, self.durable.step) {
            let reason = format!(
                "its state file is out of date: the member on seat {seat} knows of epoch {epoch} and step {step}"
            );
            let message = format!("the coordinator cannot go on, since {reason}");
            self.fail(&Error::new(ErrorKind::System, message));
            return Err(Refusal::Final(reason));
        }
        let dismissal = self.durable.dismissed.iter().find(|known| known.0 == contact.incarnation);
        if let Some(&(_, step)) = dismissal {
            let replies = [self.welcome(), self.dismissal(step, self.first_holder().is_none())];
            self.actions.extend(replies.map(|reply| Action::Send(session, reply)));
            return Ok(());
        }
        match self
            .occupants
            .get(&seat)
            .filter(|occupant| occupant.contact.incarnation == contact.incarnation)
        {
            Some(occupant) if occupant.session.is_some() && hello.stream <= occupant.stream => {
                refuse!(NotYet, "seat {seat} already has a later stream")
            }
            Some(_) => {}
            None if hello.job != 0 => refuse!(Final, "the job has gone on without it"),
            None => {
                self.check_newcomer(hello)?;
                if self.occupants.contains_key(&seat) {
                    return Err(Refusal::Displaced);
                }
                self.reserved.remove(&seat);
                self.lost.retain(|lost| *lost != name);
                self.occupants.insert(seat, Occupant { name, ..Occupant::default() });
                self.expected = application.expected_size;
            }
        }
        let occupant = self.occupants.entry(seat).or_default();
        occupant.contact = contact;
        occupant.stream = hello.stream;
        occupant.liveness.heard = self.now;
        occupant.has_explicit_timeout = application.has_explicit_timeout;
        occupant.startup_timeout = Some(Duration::from_millis(application.startup_timeout_ms));
        let is_member = occupant.since != 0;
        if let Some(old) = occupant.session.replace(session) {
            self.seats.remove(&old);
            self.refuse(old, Refusal::NotYet("a later stream has replaced this one".into()));
        }
        self.seats.insert(session, seat);
        self.send(seat, self.welcome());
        if is_member {
            self.send(seat, self.status());
            if let Some(outcome) = self.round.outcome.clone() {
                self.send(seat, ToMember::Outcome(outcome));
            }
            self.round.has_changed = true;
        }
        Ok(())
    }

    /// Queues the process in `seat` to become a member, since it has said that it is ready.
    pub(super) fn enqueue(&mut self, seat: Member) {
        let Some(occupant) = self.occupants.get_mut(&seat).filter(|occupant| occupant.since == 0)
        else {
            return;
        };
        if !std::mem::replace(&mut occupant.is_ready, true) {
            self.queue.push(seat);
            self.queued_at = self.now;
            self.round.has_changed = true;
            self.start_if_enough();
        }
        // Repeat this each time it asks, since its previous stream may have lost the message.
        if self.durable.end.is_some() {
            self.send(seat, self.status());
        }
    }

    fn welcome(&self) -> ToMember {
        ToMember::Welcome(Welcome {
            job: self.durable.job,
            embedded: false,
            others: self.addresses.clone(),
        })
    }

    /// Checks a newcomer against the job. It first starts a new job if there is none, or if the old
    /// one does not fit, has no seat taken or reserved, and has nothing to lose.
    fn check_newcomer(&mut self, hello: &Hello) -> Result<(), Refusal> {
        check_hello(hello, None, None)?;
        let Some(application) = &hello.application else { refuse!(Final, "it is not elastic") };
        let Application { name, min_size, terms, .. } = application;
        if !(1..=hello.world_size).contains(min_size) || !(1..=MAX_NAME_BYTES).contains(&name.len())
        {
            refuse!(Final, "its least size or its name is out of range")
        }
        let DurableState { job, step, end, .. } = self.durable;
        let is_over = if end.is_some() { hello.job_name != self.durable.name } else { step == 0 };
        let is_vacant = self.occupants.is_empty() && self.reserved.is_empty();
        if job == 0 || (is_over && is_vacant && self.check_terms(hello, application).is_err()) {
            self.seed = mix(self.seed, job);
            let durable = &mut self.durable;
            *durable = DurableState::new(self.seed | 1);
            durable.name = hello.job_name.clone();
            durable.terms = terms.clone();
            durable.min_size = *min_size;
            durable.max_size = hello.world_size;
            durable.target_size = hello.world_size;
            durable.heartbeat_timeout_ms = hello.heartbeat_timeout_ms;
        }
        self.check_terms(hello, application)?;
        if self.occupants.values().any(|occupant| occupant.name == *name) {
            refuse!(NotYet, "a member that may still be alive has the name {name:?}")
        }
        self.check_taken_over().inspect_err(|_| self.note_applicant(name))
    }

    fn check_terms(&self, hello: &Hello, application: &Application) -> Result<(), Refusal> {
        let DurableState { name, min_size, max_size, terms, fault, .. } = &self.durable;
        let again = "a new job needs another ALLRAIL_JOB, or a coordinator with a new state file";
        match (self.durable.end, fault) {
            (Some(_), _) if hello.job_name != *name => {
                refuse!(NotYet, "members of the job before have yet to leave")
            }
            (Some(End::Failed), Some((_, fault))) => {
                refuse!(Final, "the job has failed ({}); {again}", fault.message)
            }
            (Some(_), _) => refuse!(Final, "the job has finished; {again}"),
            (None, _) => check_name(&hello.job_name, name)?,
        }
        let least = application.min_size;
        let most = hello.world_size;
        if (least, most) != (*min_size, *max_size) {
            refuse!(
                Final,
                "it has {least} to {most} members, but this job has {min_size} to {max_size}"
            )
        }
        let own = &application.terms;
        if let Some(variable) =
            terms.keys().chain(own.keys()).find(|&key| terms.get(key) != own.get(key))
        {
            let [own, theirs] =
                [own, terms].map(|terms| terms.get(variable).map_or("nothing", String::as_str));
            refuse!(Final, "it sets {variable} to {own}, but this job has {theirs}")
        }
        Ok(())
    }
}
