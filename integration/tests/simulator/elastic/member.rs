//! One process: its state machines, wired together as its actors are.

use super::program::Program;
use super::{Arrival, HEARTBEAT_TIMEOUT, Simulation, TICK, ms};
use allrail_actor::{JobChange, Regroup, Report};
use allrail_barrier::BarrierState;
use allrail_engine::{Engine, Event, LinkEvent};
use allrail_membership::{Action, MembershipConfig, MembershipState};
use allrail_proto::{Application, Contact};
use allrail_types::{MemberNames, Timeout};
use std::collections::VecDeque;
use std::time::Duration;

pub const LONG_TIMEOUT: Duration = ms(3_600_000);

pub struct Member {
    pub engine: usize,
    pub membership: MembershipState,
    pub barrier: BarrierState<()>,
    /// The member's clock, which stands still while the process is frozen.
    pub clock: Duration,
    /// The member cannot reach the coordinator before this time.
    pub cut_off_until: Duration,
    /// The program does nothing before this time, though the actors run.
    pub busy_until: Duration,
    /// The epoch changes that the scheduler and the barrier actor have yet to handle.
    pub regroups: VecDeque<Regroup>,
    /// The epoch that the scheduler and the barrier actor are in.
    pub epoch: u32,
    /// The membership actor's answer, until the program takes it.
    pub answer: Option<Action>,
    pub program: Program,
}

impl Member {
    pub fn incarnation(&self) -> u64 {
        self.engine as u64 + 1
    }

    pub fn tick(&mut self) {
        self.clock += TICK;
        self.membership.tick(self.clock);
        self.barrier.tick(self.clock);
    }

    pub fn handle_event(&mut self, event: &Event) {
        let Event::Link(LinkEvent::NoPath(peer)) = *event else { panic!("{event:?}") };
        let error = MemberNames::RANKS.lost(peer, "there is no path");
        self.membership
            .handle_report(&Report { error, epoch: self.epoch, is_silence: true }, self.clock);
    }
}

impl std::fmt::Debug for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "engine {} in epoch {}: {:?}", self.engine, self.epoch, self.program.phase)
    }
}

impl Simulation {
    pub(super) fn start_member(&mut self) {
        let engine = self.cluster.engines.len();
        let world_size = self.cluster.size();
        let name = engine.to_string();
        let min_size = self.min_size;
        let mut setup = MembershipConfig {
            rank: 0,
            world_size,
            contact: Contact {
                incarnation: engine as u64 + 1,
                address: "127.0.0.1:1".into(),
                ..Contact::default()
            },
            job_name: String::new(),
            coordinator: "there".into(),
            names: MemberNames::RANKS,
            heartbeat_timeout: Timeout::explicit(HEARTBEAT_TIMEOUT),
            application: Some(Application {
                name,
                min_size,
                expected_size: min_size,
                ..Application::default()
            }),
            startup_timeout: LONG_TIMEOUT,
        };
        let Some(seat) = self.control.reserve(&setup.hello(), self.cluster.now()) else { return };
        setup.rank = seat;
        let clock = Default::default();
        let mut member = Member {
            engine: self.cluster.start(seat),
            membership: MembershipState::new(setup),
            barrier: BarrierState::new(seat, world_size),
            program: Program::new(self.cluster.rng.u32(..)),
            clock,
            cut_off_until: Default::default(),
            busy_until: Default::default(),
            regroups: Default::default(),
            epoch: Default::default(),
            answer: Default::default(),
        };
        member.membership.join(LONG_TIMEOUT, clock);
        self.members.push(member);
    }

    /// Carries out the actions of one member's membership state machine.
    pub(super) fn run_member_actions(&mut self, engine: usize) {
        let Some(position) = self.members.iter().position(|member| member.engine == engine) else {
            return;
        };
        let member = &mut self.members[position];
        while let Some(action) = member.membership.actions.pop_front() {
            match action {
                Action::Connect(hello) => {
                    self.control.connect(engine, hello, self.cluster.rng.bool())
                }
                Action::Disconnect => self.control.disconnect(engine),
                Action::Send(message) => self.control.send(engine, message),
                Action::JobChange(JobChange::Regrouped(regroup)) => {
                    member.regroups.push_back(regroup)
                }
                Action::JobChange(JobChange::Failed(error)) => {
                    assert!(
                        !(self.is_healthy && member.epoch > 0),
                        "a member that is alive and reachable is lost: {error}"
                    );
                    let expected_errors = [
                        "gone on without it",
                        "taken its seat",
                        "no member is left",
                        "job has finished",
                        "job has failed",
                    ];
                    assert!(
                        expected_errors.iter().any(|expected| error.to_string().contains(expected)),
                        "{error}"
                    );
                }
                Action::Departed => return self.end(position),
                Action::Progress(_) => {}
                Action::Admitted(_)
                | Action::RoundEnded(_)
                | Action::Entered(..)
                | Action::Decided(_) => {
                    assert_eq!(member.answer.replace(action), None);
                }
                other => panic!("{other:?}"),
            }
        }
    }

    /// Lets one of a member's threads do one thing.
    pub(super) fn serve(&mut self, position: usize) {
        let member = &mut self.members[position];
        let cluster = &mut self.cluster;
        let engine = member.engine;
        if !cluster.is_awake(engine) {
            return;
        }
        if let Some(Regroup { epoch, join_epochs, error }) =
            member.regroups.pop_front_if(|_| cluster.rng.bool())
        {
            let is_gone = |engine: &Engine<usize>, peer: Option<u32>| {
                peer.is_some_and(|peer| engine.is_replaced(peer, &join_epochs))
            };
            cluster.cut(engine, is_gone);
            cluster.events.retain(|event| event.0 != engine);
            // SAFETY: those links have just been fenced.
            unsafe { cluster.engines[engine].regroup(epoch, join_epochs, error.clone()) };
            member.barrier.regroup(epoch, error);
            member.epoch = epoch;
        }
        while let Some(action) = member.barrier.actions.pop_front() {
            match action {
                allrail_barrier::Action::Announce(round, seats) => {
                    let arrival = |to| Arrival { from: engine, to, round: round.clone() };
                    self.arrivals.extend(seats.into_iter().map(arrival));
                }
                allrail_barrier::Action::Finish((), outcome) => member.program.agreed(outcome),
                allrail_barrier::Action::Report(..) => unreachable!("its barriers have no timeout"),
            }
        }
        if self.advance(position) {
            self.run_member_actions(engine);
        } else {
            self.end(position);
        }
    }
}
