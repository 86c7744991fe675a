//! Sends and receives that are posted together, on borrowed buffers.

use crate::Group;
use allrail_engine::{CallExtra, Request};
use allrail_group::RawCall;
use allrail_types::{Element, Error, ErrorKind, Operation, Result};
use std::time::{Duration, Instant};

/// The most messages in one batch.
const MAX_MESSAGES: usize = 4096;
/// How often a waiting batch checks for a mismatch. After finding one, it gives its other messages
/// this long again.
const MISMATCH_GRACE: Duration = Duration::from_secs(1);

/// Sends and receives that all run at once, so that their order cannot deadlock.
///
/// ```no_run
/// # let world = allrail::Communicator::from_env()?;
/// let next = (world.rank() + 1) % world.size();
/// let previous = (world.rank() + world.size() - 1) % world.size();
/// let outgoing = [1.0f32; 1000];
/// let mut incoming = [0.0f32; 1000];
/// world.batch().send(&outgoing, next, 0).receive(&mut incoming, previous, 0).run()?;
/// # Ok::<(), allrail::Error>(())
/// ```
#[must_use = "nothing is sent before `run`"]
pub struct Batch<'a> {
    group: &'a Group,
    /// The sends and receives, whose memory is borrowed for `'a`.
    messages: Vec<Request<'a>>,
    /// The error of the first message that had a wrong argument.
    first_error: Option<Error>,
}

impl Group {
    /// Starts an empty [`Batch`] of sends and receives.
    pub fn batch(&self) -> Batch<'_> {
        Batch { group: self, messages: Vec::new(), first_error: None }
    }
}

impl<'a> Batch<'a> {
    fn add(mut self, call: RawCall<'a>) -> Self {
        match self.group.0.prepare(call) {
            Ok(message) => self.messages.push(message),
            Err(error) => _ = self.first_error.get_or_insert(error),
        }
        self
    }

    /// Adds a [`Group::send`].
    pub fn send<T: Element>(self, values: &'a [T], to: usize, tag: u64) -> Self {
        self.add(RawCall::send(values, to, tag))
    }

    /// Adds a [`Group::receive`].
    pub fn receive<T: Element>(
        self,
        values: &'a mut [T],
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Self {
        self.add(RawCall::receive(values, from.into(), tag))
    }

    /// Posts all messages, and waits until all have ended. Returns the sender of each receive, in
    /// the order in which the receives were added, or else the first error.
    ///
    /// No message is posted if one has a wrong argument, or if there is no room for them all. A
    /// batch has at most 4,096 messages.
    ///
    /// If a receive's type or count differs from its message's, and the batch's other messages then
    /// stall, that mismatch ends the job.
    pub fn run(self) -> Result<Vec<usize>> {
        if self.messages.len() > MAX_MESSAGES {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("a batch has at most {MAX_MESSAGES} messages, not {}", self.messages.len()),
            ));
        }
        let data_plane = self.group.0.data_plane();
        let mut messages = self.messages;
        self.first_error.map_or(Ok(()), Err)?;
        let receives = |message: &Request<'_>| message.call.operation == Operation::Receive;
        let mut sources: Vec<_> = messages.iter().filter(|m| receives(m)).map(|_| 0).collect();
        for (message, source) in messages.iter_mut().filter(|m| receives(m)).zip(&mut sources) {
            message.memory.extra = CallExtra::Source(source.into());
        }
        // SAFETY: the batch borrows the memory, and waits for every signal below before it returns.
        let signals = unsafe { data_plane.post_all(&messages) }?;
        let errors = || signals.iter().filter_map(|signal| signal.get()?.err());
        let mismatch = || errors().find(|error| error.kind() == ErrorKind::Mismatch);
        let mut noticed = None;
        // A wait that returns while other messages are unfinished wakes the actors. So wait first
        // for the message that is likely to finish last.
        let newest_first = |operation| {
            let all = signals.iter().zip(&messages).rev();
            all.filter(move |(_, message)| message.call.operation == operation)
        };
        for (signal, _) in newest_first(Operation::Receive).chain(newest_first(Operation::Send)) {
            while data_plane.wait(signal, Some(Instant::now() + MISMATCH_GRACE)).is_none() {
                // The peers' batches may be stuck too, and a send cannot be cancelled.
                match noticed.take() {
                    Some(error) => data_plane.abort(error),
                    None => noticed = mismatch(),
                }
            }
        }
        errors().next().map_or(Ok(sources), |first| Err(mismatch().unwrap_or(first)))
    }
}

impl std::fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a batch of {} messages", self.messages.len())
    }
}
