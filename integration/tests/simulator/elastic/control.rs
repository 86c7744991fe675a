//! The coordinator, its storage, a rival that it has replaced, and the streams to both.

use super::{Simulation, ms};
use allrail_coordinator::{Action, DurableState, ElasticState, Refusal};
use allrail_membership::StreamEnd;
use allrail_proto::coordinator_message::Body as ToMember;
use allrail_proto::member_message::Body as FromMember;
use allrail_proto::{Contact, Hello, Roster};
use std::collections::VecDeque;
use std::time::Duration;

/// A member's stream to the coordinator. `None` in `up` or an error in `down` ends it.
struct Stream {
    session: u64,
    engine: usize,
    /// The term of the coordinator that it leads to.
    term: u32,
    /// Whether this is the member's current stream.
    is_current: bool,
    up: VecDeque<Option<FromMember>>,
    down: VecDeque<Result<ToMember, StreamEnd>>,
}

/// How long a coordinator goes on after it is replaced, unless it tries to save.
const RIVAL_LEASE: Duration = ms(4000);

#[derive(Default)]
pub struct ControlPlane {
    /// The running coordinator, with the time at which it started.
    coordinator: Option<(ElasticState, Duration)>,
    /// Zero with a state file.
    term: u32,
    /// The coordinator of the term before, if it still runs, and when it must stop.
    rival: Option<(ElasticState, Duration)>,
    rival_until: Duration,
    pub takeovers: u64,
    disk: DurableState,
    seed: u64,
    /// Whether the coordinator is to crash partway through its next actions.
    pub crashes_next: bool,
    /// The coordinator hears nobody before this time.
    pub cut_off_until: Duration,
    restart_at: Duration,
    pub restarts: u64,
    streams: Vec<Stream>,
    sessions: u64,
    probes: Vec<(u32, Contact)>,
}

impl ControlPlane {
    pub fn new(seed: u64, has_shared_record: bool) -> Self {
        let mut this = Self { seed, term: has_shared_record.into(), ..Self::default() };
        this.start(Duration::ZERO);
        this
    }

    fn start(&mut self, now: Duration) {
        let seed = self.seed + ((self.restarts + self.takeovers) << 32);
        let rival_lease = self.rival_until.saturating_sub(now);
        let state = match self.term {
            0 => ElasticState::new(self.disk.clone(), seed),
            term => ElasticState::take_over(self.disk.clone(), seed, term, rival_lease),
        };
        self.coordinator = Some((state, now));
        self.probes.clear();
    }

    /// Starts another coordinator while the present one runs and keeps its streams.
    pub fn replace(&mut self, now: Duration) {
        if self.term > 0 && self.rival.is_none() && self.coordinator.is_some() {
            self.rival = self.coordinator.take();
            self.rival_until = now + RIVAL_LEASE;
            self.term += 1;
            self.takeovers += 1;
            self.start(now);
        }
    }

    fn coordinator_of(&mut self, term: u32) -> Option<&mut (ElasticState, Duration)> {
        if term == self.term { self.coordinator.as_mut() } else { self.rival.as_mut() }
    }

    fn break_streams(&mut self, term: u32) {
        for stream in self.streams.iter_mut().filter(|stream| stream.term == term) {
            stream.up.clear();
            stream.down.push_back(Err(StreamEnd::Broken("reset".into())));
        }
    }

    fn stop_rival(&mut self) {
        if self.rival.take().is_some() {
            self.break_streams(self.term - 1);
        }
    }

    pub fn roster(&self) -> Option<Roster> {
        self.coordinator.as_ref()?.0.roster()
    }

    pub fn resize(&mut self, size: u32) {
        self.coordinator.iter_mut().for_each(|(state, _)| _ = state.resize(size));
    }

    pub fn reserve(&mut self, hello: &Hello, now: Duration) -> Option<u32> {
        let (state, since) = self.coordinator.as_mut().filter(|_| self.cut_off_until <= now)?;
        state.reserve(hello, now - *since).ok()
    }

    pub fn connect(&mut self, engine: usize, hello: Hello, prefers_rival: bool) {
        self.disconnect(engine);
        self.sessions += 1;
        let term = self.term - u32::from(prefers_rival && self.rival.is_some());
        let is_running = self.coordinator_of(term).is_some();
        let stream = self.streams.push_mut(Stream {
            session: self.sessions,
            engine,
            term,
            is_current: true,
            up: Default::default(),
            down: Default::default(),
        });
        match is_running {
            true => stream.up.push_back(Some(FromMember::Hello(hello))),
            false => stream.down.push_back(Err(StreamEnd::Absent("refused".into()))),
        }
    }

    fn current_streams(&mut self, engine: usize) -> impl Iterator<Item = &mut Stream> {
        self.streams.iter_mut().filter(move |stream| stream.engine == engine && stream.is_current)
    }

    pub fn send(&mut self, engine: usize, message: FromMember) {
        self.current_streams(engine).for_each(|stream| stream.up.push_back(Some(message.clone())));
    }

    fn reply(&mut self, session: u64, message: Result<ToMember, StreamEnd>) {
        let stream = self.streams.iter_mut().find(|s| s.session == session && s.is_current);
        stream.into_iter().for_each(|stream| stream.down.push_back(message.clone()));
    }

    pub fn disconnect(&mut self, engine: usize) {
        for stream in self.current_streams(engine) {
            stream.is_current = false;
            stream.down.clear();
            stream.up.push_back(None);
        }
    }

    /// Breaks a member's stream, losing the messages in flight.
    pub fn reset(&mut self, engine: usize) {
        for stream in self.current_streams(engine) {
            stream.up = [None].into();
            stream.down = [Err(StreamEnd::Broken("reset".into()))].into();
        }
    }
}

fn end_for(refusal: Refusal) -> StreamEnd {
    match refusal {
        Refusal::Final(reason) => StreamEnd::Refused(reason),
        Refusal::NotYet(reason) => StreamEnd::Broken(reason),
        Refusal::Displaced => StreamEnd::Displaced,
    }
}

impl Simulation {
    pub(super) fn tick_control(&mut self) {
        let now = self.cluster.now();
        self.control.rival.iter_mut().for_each(|(state, since)| state.tick(now - *since));
        self.run_rival_actions();
        let control = &mut self.control;
        let Some((state, since)) = &mut control.coordinator else {
            if now >= control.restart_at {
                control.restarts += 1;
                control.start(now);
            }
            return;
        };
        state.tick(now - *since);
        control.probes.retain(|(seat, contact)| {
            if !self.members.iter().any(|member| member.incarnation() == contact.incarnation) {
                state.vanished(*seat, contact);
            }
            state.is_disconnected(*seat, contact)
        });
        self.run_coordinator_actions();
    }

    /// Delivers one message of a random stream, unless either end is cut off.
    pub(super) fn deliver_control_message(&mut self) {
        let now = self.cluster.now();
        let control = &mut self.control;
        control.streams.retain(|stream| stream.is_current || !stream.up.is_empty());
        let Some(stream) = self.cluster.rng.choice(&mut control.streams) else { return };
        let member = self.members.iter_mut().find(|member| member.engine == stream.engine);
        let is_cut_off = control.cut_off_until > now
            || member.as_ref().is_some_and(|member| member.cut_off_until > now);
        // The rival is on the far side of every cut.
        if is_cut_off && stream.term == control.term {
            return;
        }
        if let Some(message) = stream.up.pop_front() {
            let Stream { session, term, .. } = *stream;
            let is_known = term + 1 >= control.term;
            let Some((state, since)) = control.coordinator_of(term).filter(|_| is_known) else {
                return;
            };
            match message {
                Some(FromMember::Hello(hello)) => state.hello(session, &hello, now - *since),
                Some(message) => state.message(session, message, now - *since),
                None => state.disconnected(session),
            }
            self.run_rival_actions();
            self.run_coordinator_actions();
        } else if let Some(member) = member.filter(|member| self.cluster.is_awake(member.engine)) {
            match stream.down.pop_front() {
                Some(Ok(message)) => member.membership.message(message, member.clock),
                Some(Err(end)) => {
                    stream.is_current = false;
                    stream.down.clear();
                    stream.up.push_back(None);
                    member.membership.ended(end, member.clock);
                }
                None => {}
            }
            let engine = member.engine;
            self.run_member_actions(engine);
        }
    }

    /// The rival does all that it can without its record.
    fn run_rival_actions(&mut self) {
        let control = &mut self.control;
        if self.cluster.now() >= control.rival_until {
            control.stop_rival();
        }
        while let Some(action) =
            control.rival.as_mut().and_then(|rival| rival.0.actions.pop_front())
        {
            match action {
                Action::Send(session, message) => control.reply(session, Ok(message)),
                Action::Refuse(session, refusal) => control.reply(session, Err(end_for(refusal))),
                Action::Save(_) => control.stop_rival(),
                Action::AwaitLease | Action::Probe(..) | Action::Log(_) => {}
            }
        }
    }

    /// Carries out the coordinator's actions, or only the first few if it is to crash.
    fn run_coordinator_actions(&mut self) {
        let control = &mut self.control;
        let Some((state, _)) = &mut control.coordinator else { return };
        let mut actions = std::mem::take(&mut state.actions);
        let dies = control.crashes_next
            && actions.iter().any(|action| !matches!(action, Action::Send(_, ToMember::Echo(_))));
        if dies {
            actions.truncate(self.cluster.rng.usize(..=actions.len()));
        }
        for action in actions {
            match action {
                Action::Send(session, message) => control.reply(session, Ok(message)),
                Action::Refuse(session, refusal) => control.reply(session, Err(end_for(refusal))),
                Action::Probe(seat, contact) => control.probes.push((seat, contact)),
                Action::Save(durable) => control.disk = *durable,
                Action::AwaitLease | Action::Log(_) => {}
            }
        }
        if dies {
            control.coordinator = None;
            control.crashes_next = false;
            control.restart_at = self.cluster.now() + ms(self.cluster.rng.u64(..800));
            control.break_streams(control.term);
        }
    }
}
