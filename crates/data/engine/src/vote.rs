//! Agreement before any data moves.
//!
//! A call that votes first all-gathers its description, and then any details that the ranks must check
//! together. Every rank sees the same descriptions, so all go on or all fail with the same error. The
//! group's order is kept either way.

use crate::call::{CallId, Stage, Vote};
use crate::request::Details;
use crate::{Engine, Event};
use allrail_executor::{CallExtra, Memory};
use allrail_rail::Span;
use allrail_types::{
    Call, DType, Error, ErrorKind, GroupId, Member, MemberNames, Operation, Result,
};
use std::mem::replace;

/// The most dimensions of a tensor that is broadcast with its shape.
pub const MAX_DIMENSIONS: usize = 64;

/// Compares the members' descriptions of one call, each given as one phrase per field. Returns an error
/// for the first field that differs.
pub fn mismatch(
    names: &MemberNames,
    group: GroupId,
    sequence: u64,
    phrases: &[(Member, Vec<String>)],
) -> Option<Error> {
    (0..phrases.iter().map(|(_, fields)| fields.len()).max()?).find_map(|field| {
        let (odd, text) = names.differences(
            phrases
                .iter()
                .filter_map(|(member, fields)| Some((*member, fields.get(field)?.as_str()))),
        )?;
        Some(mismatch_of(group, sequence, &odd, text))
    })
}

fn mismatch_of(group: GroupId, sequence: u64, odd: &[Member], text: String) -> Error {
    Error::blaming(ErrorKind::Mismatch, odd, format!("call {sequence} of group {group}: {text}"))
}

/// The error for a pair of ranks that differ in how many elements pass between them.
pub fn count_mismatch(
    names: &MemberNames,
    group: GroupId,
    sequence: u64,
    (from, sent): (Member, u64),
    (to, expected): (Member, u64),
) -> Error {
    let text = format!(
        "{} sends {sent} elements to {}, which expects {expected}",
        names.one(from),
        names.one(to)
    );
    mismatch_of(group, sequence, &[from.min(to), from.max(to)], text)
}

impl<T> Engine<T> {
    /// Makes a call vote before it runs.
    #[cold]
    pub(crate) fn begin_vote(&mut self, id: CallId, details: Details<'_>) {
        let call = &mut self.calls[id as usize];
        let details = match details {
            Details::Counts(sends, receives)
                if call.description.operation == Operation::AllToAllUneven =>
            {
                sends.iter().chain(receives).map(|&count| count as u64).collect()
            }
            Details::Tensor(tensor) => {
                let head = tensor.iter().flat_map(|(dtype, shape)| {
                    [dtype.code() as usize, shape.len()].into_iter().chain(shape.iter().copied())
                });
                head.map(|word| word as u64)
                    .chain(std::iter::repeat(0))
                    .take(2 + MAX_DIMENSIONS)
                    .collect()
            }
            _ => Vec::new(),
        };
        call.vote = Some(Box::new(Vote { gathered: Vec::new(), details, main: None }));
        let description = call.description.encode();
        self.plan_all_gather(id, Stage::Descriptions, &description);
    }

    /// Sets the call's executor up for an all-gather, to which this rank contributes `own`.
    fn plan_all_gather(&mut self, id: CallId, stage: Stage, own: &[u64]) {
        let call = &mut self.calls[id as usize];
        let gather = Call::new(Operation::AllGather, DType::U64, own.len() as u64);
        let plan = self
            .planner
            .plan(&self.groups[call.index], &gather, Details::None, true)
            .expect("it forces no algorithm");
        let vote = call.vote.as_mut().expect("it votes");
        vote.gathered = own.repeat(call.executor.plan.ranks as usize);
        let memory = Memory::new(None, Span::of_mut(&mut vote.gathered), CallExtra::None);
        let before =
            (replace(&mut call.executor.plan, plan), replace(&mut call.executor.memory, memory));
        vote.main.get_or_insert(before);
        call.stage = stage;
    }

    /// Ends a stage of a vote. Returns true if the call has failed. Otherwise it has a new plan to run.
    #[cold]
    pub(crate) fn end_vote_stage(&mut self, id: CallId) -> bool {
        let call = &self.calls[id as usize];
        let mut outcome = match call.error {
            Some(ref error) => Err(error.clone()),
            None if call.stage == Stage::Descriptions => self.compare_descriptions(id),
            None => Ok(()),
        };
        let call = &mut self.calls[id as usize];
        let details = std::mem::take(&mut call.vote.as_mut().expect("it votes").details);
        if outcome.is_ok() && !details.is_empty() {
            self.plan_all_gather(id, Stage::Details, &details);
            return false;
        }
        let Vote { gathered, main, .. } = *call.vote.take().expect("it votes");
        (call.executor.plan, call.executor.memory) = main.expect("it has sent its description");
        if replace(&mut call.stage, Stage::Main) == Stage::Details && outcome.is_ok() {
            outcome = match call.description.operation {
                Operation::BroadcastTensor => self.find_tensor(id, &gathered),
                _ => self.compare_counts(id, &gathered),
            };
        }
        self.calls[id as usize].error = outcome.err();
        self.calls[id as usize].error.is_some()
    }

    fn compare_descriptions(&self, id: CallId) -> Result<()> {
        let call = &self.calls[id as usize];
        let (descriptions, _) = call.vote.as_ref().expect("it votes").gathered.as_chunks();
        if descriptions.iter().all(|description| *description == descriptions[0]) {
            return Ok(());
        }
        let phrases = |description| {
            Call::decode(description)
                .map_or_else(|| vec!["made an unknown call".into()], |call| call.phrases())
        };
        let mut all: Vec<_> = self.groups[call.index]
            .members
            .iter()
            .copied()
            .zip(descriptions.iter().map(phrases))
            .collect();
        all.sort_unstable();
        Err(mismatch(&self.names, call.group, call.sequence, &all).unwrap_or_else(|| {
            mismatch_of(call.group, call.sequence, &[], "the ranks differ".into())
        }))
    }

    fn compare_counts(&self, id: CallId, details: &[u64]) -> Result<()> {
        let call = &self.calls[id as usize];
        let members = &self.groups[call.index].members;
        let ranks = call.executor.plan.ranks as usize;
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let sent = details[2 * ranks * from + to];
            let expected = details[2 * ranks * to + ranks + from];
            if sent != expected {
                return Err(count_mismatch(
                    &self.names,
                    call.group,
                    call.sequence,
                    (members[from], sent),
                    (members[to], expected),
                ));
            }
        }
        Ok(())
    }

    /// Plans the broadcast from the one rank that has a tensor.
    fn find_tensor(&mut self, id: CallId, details: &[u64]) -> Result<()> {
        let call = &mut self.calls[id as usize];
        let group = &self.groups[call.index];
        let sources: Vec<_> = (0..)
            .zip(details.chunks(2 + MAX_DIMENSIONS))
            .filter(|(_, tensor)| tensor[0] != 0)
            .collect();
        let [(root, tensor)] = sources[..] else {
            let mut members: Vec<_> =
                sources.iter().map(|&(rank, _): &(u32, _)| group.members[rank as usize]).collect();
            members.sort_unstable();
            let text = format!(
                "{} passed a tensor to broadcast, but exactly one rank must",
                self.names.many(&members)
            );
            return Err(mismatch_of(call.group, call.sequence, &members, text));
        };
        let shape: Vec<_> =
            tensor[2..].iter().take(tensor[1] as usize).map(|&size| size as usize).collect();
        let dtype = DType::from_code(tensor[0] as u32)
            .filter(|dtype| dtype.size() > 0)
            .unwrap_or(DType::U8);
        if let (true, CallExtra::Allocator(mut allocator)) =
            (root != call.rank, call.executor.memory.extra)
        {
            // SAFETY: what the `CallExtra` points to is valid until the call has finished, and only this uses it.
            let room = unsafe { allocator.as_mut() }.allocate(dtype, &shape);
            // The other ranks have gone on with the broadcast, so a failure here must end the job.
            call.executor.memory.output =
                room.inspect_err(|error| self.events.push_back(Event::Fault(error.clone())))?;
        }
        let description = Call {
            dtype,
            count: (call.executor.memory.output.len() / dtype.size()) as u64,
            root: Some(root),
            ..call.description
        };
        call.executor.plan = self.planner.plan(group, &description, Details::None, true)?;
        Ok(())
    }
}
