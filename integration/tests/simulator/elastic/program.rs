//! The loop of a member's program, and what the library does for it when an epoch forms.

use super::member::{LONG_TIMEOUT, Member};
use super::{FAULTY, Simulation};
use crate::network::Cluster;
use allrail_barrier::BarrierCall;
use allrail_engine::{CallExtra, Details, GroupIndex, Memory, Message, Request};
use allrail_membership::Action;
use allrail_proto::{Contribution, Epoch};
use allrail_rail::Span;
use allrail_reduce::Kernel;
use allrail_types::{Call, DType, Error, ErrorKind, GroupId, Op, Operation, mix};

/// Fills a buffer once its call has ended, so that a late read or write shows.
pub const POISON: u32 = 0xbad;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Joining,
    Entering,
    Discovering,
    OpeningEpoch,
    Reseated,
    Receiving,
    Computing,
    Voting,
}

/// An unfinished call's buffer, and the contents that it must have in the end.
struct CallBuffer {
    buffer: Vec<u32>,
    expected: Option<Vec<u32>>,
}

#[derive(Default)]
pub struct Program {
    pub phase: Phase,
    epoch: Epoch,
    group: Option<GroupIndex>,
    /// The rank that broadcasts the state in this epoch.
    state_source: u32,
    state: u32,
    has_state: bool,
    /// The result of the step's all-reduce, or of the state's broadcast.
    result: u32,
    call_buffers: Vec<Option<CallBuffer>>,
    /// The calls that never reached the engine, as indices of `call_buffers`.
    finished_directly: Vec<usize>,
    is_agreeing: bool,
    has_failed: bool,
}

fn value(epoch: &Epoch, seat: u32, index: usize) -> u32 {
    mix(mix(epoch.number.into(), epoch.step), mix(seat.into(), index as u64)) as u32
}

impl Program {
    pub fn new(state: u32) -> Self {
        Self { state, ..Self::default() }
    }

    fn fail(&mut self, error: &Error) {
        assert_eq!(error.kind(), ErrorKind::Regrouped, "{error}");
        self.has_failed = true;
    }

    pub fn agreed(&mut self, outcome: Result<Vec<Vec<u8>>, Error>) {
        self.is_agreeing = false;
        let expected =
            self.epoch.seats.iter().map(|&seat| value(&self.epoch, seat, 0).to_le_bytes());
        match outcome {
            Ok(values) => {
                assert!(values.iter().eq(expected.collect::<Vec<_>>().iter()), "a wrong agreement")
            }
            Err(error) => self.fail(&error),
        }
    }

    fn submit(
        &mut self,
        (cluster, member): (&mut Cluster<usize>, usize),
        call: Call,
        mut call_buffer: CallBuffer,
    ) {
        let span = Span::of_mut(&mut call_buffer.buffer);
        let sends = call.operation == Operation::Send;
        let extra = CallExtra::Kernel(Kernel::new(DType::U32, Op::Sum).unwrap());
        let (input, output) = if sends { (span, Span::EMPTY) } else { (Span::EMPTY, span) };
        let memory = Memory::new(call.operation.is_message().then_some(input), output, extra);
        let message = Message { tag: 7, rail: None, acknowledged: call.count.is_multiple_of(2) };
        let details =
            if call.operation.is_message() { Details::Message(message) } else { Details::None };
        let request = Request { group: self.group.unwrap(), call, memory, details, timeout: None };
        let ticket = self.call_buffers.len();
        // SAFETY: `self.call_buffers` keeps it untouched until the call ends or the engine dies.
        let submitted = unsafe { cluster.run_directly(member, &request) }.err().map(|rest| {
            // SAFETY: as above.
            unsafe { cluster.engines[member].take_over(&request, ticket, rest) }
        });
        match submitted {
            None => self.finished_directly.push(ticket),
            Some(Ok(_)) => {}
            Some(Err(error)) => return self.fail(&error),
        }
        self.call_buffers.push(Some(call_buffer));
    }

    /// Checks the finished calls, and returns whether all calls have ended.
    fn collect(
        &mut self,
        engine: &mut allrail_engine::Engine<usize>,
        returned: &mut Vec<Vec<u32>>,
    ) -> bool {
        let mut next = || engine.next_finished().map(|finished| (*finished.ticket, finished.error));
        while let Some((ticket, error)) =
            self.finished_directly.pop().map(|ticket| (ticket, None)).or_else(&mut next)
        {
            let CallBuffer { mut buffer, expected } = self.call_buffers[ticket].take().unwrap();
            match error {
                Some(error) => self.fail(&error),
                None => assert!(
                    expected.is_none_or(|expected| expected == buffer),
                    "call {ticket} of the step is wrong"
                ),
            }
            self.result = if ticket == 0 { buffer[0] } else { self.result };
            buffer.fill(POISON);
            returned.push(buffer);
        }
        self.call_buffers.iter().all(Option::is_none) && !self.is_agreeing
    }
}

impl Member {
    fn enter(&mut self, least: u32) {
        self.program.phase = Phase::Entering;
        self.membership.await_epoch(least, LONG_TIMEOUT, self.clock);
    }

    fn contribute(&mut self, round: u32, phase: Phase) {
        let value =
            [(self.engine as u32).to_le_bytes(), [self.program.has_state.into(); 4]].concat();
        self.program.phase = phase;
        let part = Contribution { round, value, epoch: self.program.epoch.number };
        self.membership.contribute(part, "", LONG_TIMEOUT, self.clock);
    }

    /// Starts a step: an all-reduce, and in some steps a message round the ring and an agreement.
    fn compute(&mut self, cluster: &mut Cluster<usize>) {
        let program = &mut self.program;
        let seat = cluster.hosts[self.engine].seat;
        program.phase = Phase::Computing;
        program.call_buffers = Vec::new();
        program.has_failed = false;
        let epoch = program.epoch.clone();
        let choice = value(&program.epoch, u32::MAX, 0) as usize;
        let count = 1 + choice % [3, 100, 400][choice % 3];
        let size = epoch.seats.len();
        let of = |seat| Vec::from_iter((0..count).map(|index| value(&epoch, seat, index)));
        let sum = |index| {
            epoch.seats.iter().fold(0u32, |sum, &seat| sum.wrapping_add(value(&epoch, seat, index)))
        };
        let call = |operation, op, root| Call {
            op,
            root,
            ..Call::new(operation, DType::U32, count as u64)
        };
        let call_buffer =
            CallBuffer { buffer: of(seat), expected: Some((0..count).map(sum).collect()) };
        program.submit(
            (cluster, self.engine),
            call(Operation::AllReduce, Some(Op::Sum), None),
            call_buffer,
        );
        if choice >> 8 & 1 == 0 {
            let rank = epoch.seats.iter().position(|&other| other == seat).unwrap();
            let to = (rank + 1) % size;
            let from = (rank + size - 1) % size;
            let call_buffer = CallBuffer { buffer: of(seat), expected: None };
            program.submit(
                (cluster, self.engine),
                call(Operation::Send, None, Some(to as u32)),
                call_buffer,
            );
            let call_buffer =
                CallBuffer { buffer: vec![0; count], expected: Some(of(epoch.seats[from])) };
            program.submit(
                (cluster, self.engine),
                call(Operation::Receive, None, None),
                call_buffer,
            );
        }
        if choice >> 9 & 3 == 0 {
            let group = GroupId::of_epoch(epoch.number);
            let value = value(&epoch, seat, 0).to_le_bytes().into();
            let barrier_call = BarrierCall {
                group,
                epoch: epoch.number,
                members: epoch.seats,
                name: "a".into(),
                value,
                timeout: None,
            };
            program.is_agreeing = true;
            self.barrier.wait(barrier_call, (), self.clock);
        }
    }
}

impl Simulation {
    /// Takes one member's program a little further. Returns false if the program ends.
    pub(super) fn advance(&mut self, position: usize) -> bool {
        let refuses = self.cluster.now() < FAULTY && self.one_in(100);
        let is_slow = self.cluster.now() < FAULTY && self.one_in(50);
        let member = &mut self.members[position];
        let cluster = &mut self.cluster;
        // A program may be slow to make a step's calls, and its epoch may end meanwhile.
        if cluster.now() < member.busy_until {
            return true;
        } else if is_slow && matches!(member.answer, Some(Action::Entered(..))) {
            member.busy_until = cluster.now() + super::ms(cluster.rng.u64(..600));
            return true;
        }
        let id = member.engine;
        let seat = cluster.hosts[member.engine].seat;
        let number = member.program.epoch.number;
        let is_idle = member.program.collect(&mut cluster.engines[id], &mut self.returned);
        let program = &mut member.program;
        // The scheduler learns the new incarnations from a message that queues behind the regroups.
        if matches!(program.phase, Phase::Discovering) && !member.regroups.is_empty() {
            return true;
        }
        match (program.phase, member.answer.take()) {
            (Phase::Joining, Some(Action::Admitted(_))) => member.enter(0),
            (Phase::Entering, Some(Action::Entered(_, epoch))) if epoch.dismissed => return false,
            (Phase::Entering, Some(Action::Entered(_, epoch))) => {
                self.oracle.entered(&epoch);
                program.epoch = epoch;
                if program.epoch.number == number {
                    self.oracle.began(program.epoch.step, program.state);
                    member.compute(cluster);
                } else {
                    program.group.take().inspect(|&group| cluster.engines[id].remove_group(group));
                    member.contribute(1, Phase::Discovering);
                }
            }
            (Phase::Discovering | Phase::Reseated, Some(Action::RoundEnded(Err(_)))) => {
                member.enter(number + 1)
            }
            (Phase::Discovering, Some(Action::RoundEnded(Ok(values)))) => {
                cluster.hosts[id].peers.fill(None);
                for (&seat, value) in program.epoch.seats.iter().zip(&values) {
                    cluster.hosts[id].peers[seat as usize] =
                        Some(u32::from_le_bytes(value[..4].try_into().unwrap()) as usize);
                }
                program.state_source =
                    values.iter().position(|value| value[4] == 1).unwrap_or(0) as u32;
                program.phase = Phase::OpeningEpoch;
            }
            (Phase::OpeningEpoch, None) if member.epoch > number => member.enter(number + 1),
            (Phase::OpeningEpoch, None)
                if member.epoch == number && cluster.engines[id].open_epoch() =>
            {
                cluster.configure(id, number);
                member.contribute(2, Phase::Reseated);
            }
            (Phase::Reseated, Some(Action::RoundEnded(Ok(_)))) => {
                let engine = &mut cluster.engines[id];
                let seats = program.epoch.seats.clone();
                let rank = seats.iter().position(|&other| other == seat).unwrap() as u32;
                program.group =
                    Some(engine.add_group(GroupId::of_epoch(number), number, rank, seats));
                program.phase = Phase::Receiving;
                program.call_buffers = Vec::new();
                program.has_failed = false;
                program.has_state |= rank == program.state_source;
                let call = Call {
                    root: Some(program.state_source),
                    ..Call::new(Operation::Broadcast, DType::U32, 1)
                };
                program.submit(
                    (cluster, id),
                    call,
                    CallBuffer { buffer: vec![program.state], expected: None },
                );
            }
            (Phase::Receiving, None) if is_idle && program.has_failed => member.enter(number + 1),
            (Phase::Receiving, None) if is_idle => {
                program.state = program.result;
                program.has_state = true;
                member.enter(number);
            }
            (Phase::Computing, None) if is_idle => {
                let approve = !program.has_failed && !refuses;
                let step = program.epoch.step;
                if approve {
                    self.oracle.approved(number, step, seat);
                }
                program.phase = Phase::Voting;
                let last = step + 1 >= self.steps;
                let vote =
                    allrail_proto::Vote { epoch: number, step, approve, last, is_early: false };
                member.membership.vote(vote, LONG_TIMEOUT, member.clock);
            }
            (Phase::Voting, Some(Action::Decided(committed))) => {
                if committed {
                    program.state = mix(program.state.into(), program.result.into()) as u32;
                }
                self.oracle.decided(number, program.epoch.step, seat, committed, program.state);
                member.enter(number);
            }
            (phase, answer) => assert_eq!(answer, None, "in {phase:?}"),
        }
        true
    }
}
