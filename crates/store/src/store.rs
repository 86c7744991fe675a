//! The calls of an open store.

use crate::follower::{RankActivity, describe, follow};
use crate::leader::{CallResult, Leader};
use crate::local::{LocalShards, Shards};
use crate::{Key, Shard, StoreGroup, reworded};
use allrail_orders::OrderReceiver;
use allrail_proto::StoreCall;
use allrail_proto::store_call::Kind;
use allrail_types::{Error, ErrorKind, Result};
use std::io::{self, Read, Write};

/// A store of records, each of which has one shard on every rank's own disk.
///
/// Every rank makes each call, with the same key and its own bytes, or else [serves](Self::serve)
/// the calls of rank 0. One call runs at a time, and has the same outcome on all ranks.
///
/// A call that loses a rank or times out closes the store. That call has taken effect on all ranks
/// or on none. Dropping the store also closes it.
pub struct Store {
    /// `None` once the store has ended. The index closes before the directory is unlocked.
    role: Option<(Role, LocalShards)>,
    group: Box<dyn StoreGroup>,
    capacity: u64,
    /// Set during a call. It stays set if a callback panics.
    is_busy: bool,
    /// Why the store has ended.
    end: Error,
}

pub enum Role {
    Leader(Box<Leader>),
    Follower(OrderReceiver),
}

type Supply<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

/// The callbacks for one call that this rank makes itself.
#[derive(Default)]
struct OwnCall<'a> {
    length: u64,
    supply: Option<Supply<'a>>,
    receive: Option<Box<dyn FnOnce(Shard) -> io::Result<()> + 'a>>,
}

impl Shards for OwnCall<'_> {
    fn length(&mut self, _: &Key) -> io::Result<u64> {
        Ok(self.length)
    }

    fn supply(&mut self, _: &Key, out: &mut dyn Write) -> io::Result<()> {
        self.supply.take().ok_or(io::ErrorKind::Unsupported)?(out)
    }

    fn receive(&mut self, _: &Key, shard: Shard) -> io::Result<()> {
        self.receive.take().ok_or(io::ErrorKind::Unsupported)?(shard)
    }

    fn truncated_length(&mut self, _: &Key, _: &Key, _: u64) -> io::Result<u64> {
        Ok(self.length)
    }
}

impl Store {
    /// Audits the shards. On rank 0 it also returns the [counts](Leader::counts) of records.
    pub(crate) fn open(
        role: Role,
        local: LocalShards,
        group: Box<dyn StoreGroup>,
        capacity: u64,
    ) -> Result<(Self, Option<[u64; 3]>)> {
        let mut this =
            Self { role: Some((role, local)), group, capacity, is_busy: false, end: closed() };
        this.run(RankActivity::Opening, &mut OwnCall::default())?;
        let counts = match &mut this.role {
            Some((Role::Leader(leader), _)) => Some(leader.counts()?),
            _ => None,
        };
        Ok((this, counts))
    }

    pub(crate) fn report(&self, line: &str) {
        self.group.report(line);
    }

    /// The smallest budget that a rank has offered.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Stores a record, replacing any other with that key. It first evicts the least recently used
    /// records to make room. When it returns, the record is on every rank's disk.
    pub fn put(&mut self, key: impl Into<Key>, shard: &[u8]) -> Result<()> {
        self.put_with(key, shard.len() as u64, |out| out.write_all(shard))
    }

    /// [`put`](Self::put) with the `length` bytes that `supply` writes.
    pub fn put_with(
        &mut self,
        key: impl Into<Key>,
        length: u64,
        supply: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let part = OwnCall { length, supply: Some(Box::new(supply)), receive: None };
        self.call(Kind::Put, Some(key.into()), None, part).map(drop)
    }

    /// This rank's shard of a record, if there is one. A damaged record is an error.
    pub fn get(&mut self, key: impl Into<Key>) -> Result<Option<Vec<u8>>> {
        self.get_with(key, |mut shard| {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(shard.length() as usize)?;
            shard.read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    /// [`get`](Self::get), with `receive` reading the shard. After an error, discard what it has read.
    pub fn get_with<T>(
        &mut self,
        key: impl Into<Key>,
        receive: impl FnOnce(Shard) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let mut value = None;
        let receive = Box::new(|shard| receive(shard).map(|own| value = Some(own)));
        let part = OwnCall { receive: Some(receive), ..OwnCall::default() };
        self.call(Kind::Get, Some(key.into()), None, part)?;
        Ok(value)
    }

    /// Keeps the first `length` bytes of this rank's shard, and gives the record the key `shorter`.
    /// `shorter` must be `key` or a prefix of its tokens. Any record that has that key is replaced.
    /// Returns whether there was a record to truncate.
    pub fn truncate(
        &mut self,
        key: impl Into<Key>,
        shorter: impl Into<Key>,
        length: u64,
    ) -> Result<bool> {
        let key = key.into();
        let shorter = shorter.into();
        if key != shorter
            && !matches!((&key, &shorter), (Key::Tokens(all), Key::Tokens(some)) if all.starts_with(some))
        {
            let message = format!("cannot truncate {key}: it does not start with {shorter}");
            return Err(self.refuse(Error::invalid(message)));
        }
        let part = OwnCall { length, ..OwnCall::default() };
        Ok(self.call(Kind::Truncate, Some(key), Some(shorter), part)?.found.is_some())
    }

    /// Removes a record, and returns whether there was one.
    pub fn delete(&mut self, key: impl Into<Key>) -> Result<bool> {
        Ok(self.call(Kind::Delete, Some(key.into()), None, OwnCall::default())?.found.is_some())
    }

    /// Every key in order, names first.
    pub fn list(&mut self) -> Result<Vec<Key>> {
        Ok(self.call(Kind::List, None, None, OwnCall::default())?.keys)
    }

    /// The greatest `n` for which `tokens[..n]` is the key of a record.
    pub fn longest_prefix(&mut self, tokens: &[u32]) -> Result<Option<usize>> {
        let answer = self.call(Kind::Lookup, Some(tokens.into()), None, OwnCall::default())?;
        Ok(answer.found.map(|count| tokens.len().min(count as usize)))
    }

    /// Takes part in rank 0's calls through `shards`, until rank 0 closes the store. Any rank but 0
    /// can call this.
    pub fn serve(mut self, shards: &mut impl Shards) -> Result<()> {
        if matches!(self.role, Some((Role::Leader(_), _))) {
            return Err(Error::invalid("rank 0 makes the calls, and cannot serve them"));
        }
        loop {
            match self.run(RankActivity::Serving, shards) {
                Err(error) if error == closed() => return Ok(()),
                Err(error) if self.role.is_none() => return Err(error),
                _ => {}
            }
        }
    }

    /// Unlocks the directory. It waits for no other rank. The other ranks' further calls fail.
    pub fn close(mut self) -> Result<()> {
        self.leave()
    }

    /// Stands in for a call that this rank cannot make, so that the other ranks' call fails instead
    /// of matching this rank's next one.
    #[doc(hidden)]
    pub fn refuse(&mut self, error: Error) -> Error {
        let mut reason = error.to_string();
        reason.truncate(reason.floor_char_boundary(1024));
        let _ = self.call(Kind::Unspecified, Some(reason.into()), None, OwnCall::default());
        error
    }

    fn leave(&mut self) -> Result<()> {
        if self.is_busy {
            self.end = crate::storage(
                &self.group.order_service().names,
                self.group.members()[self.group.rank()],
                "a callback has panicked",
            );
        }
        match self.role.take() {
            Some((Role::Leader(ref mut leader), _)) => leader.end(&*self.group, &self.end),
            _ => Ok(()),
        }
    }

    fn call(
        &mut self,
        kind: Kind,
        key: Option<Key>,
        shorter: Option<Key>,
        mut part: OwnCall,
    ) -> Result<CallResult> {
        let encode = |key: Option<Key>| key.as_ref().map_or(Ok(Vec::new()), Key::encode);
        let call = StoreCall {
            kind: kind.into(),
            key: encode(key).map_err(|error| self.refuse(error))?,
            shorter: encode(shorter)?,
            shard: None,
        };
        let outcome = self.run(RankActivity::Calling(&call), &mut part);
        outcome.map_err(|error| reworded(&error, format!("cannot {}: {error}", describe(&call))))
    }

    fn run(&mut self, activity: RankActivity, callbacks: &mut dyn Shards) -> Result<CallResult> {
        if self.is_busy {
            self.leave()?;
        }
        let Self { role, group, is_busy, end, .. } = self;
        let (role, local) = role.as_mut().ok_or_else(|| end.clone())?;
        let is_alone = matches!(role, Role::Leader(leader) if leader.is_alone());
        *is_busy = true;
        let health = if is_alone { Ok(()) } else { group.check(group.members()[group.rank()]) };
        let (outcome, end) = match (health, role) {
            (Err(error), _) => (Err(error.clone()), Some(error)),
            (_, Role::Leader(leader)) => {
                let leader_call = leader.begin_call(&**group, local, callbacks);
                let outcome = if let RankActivity::Calling(call) = activity {
                    leader_call.call(call)
                } else {
                    leader_call.open()
                };
                (outcome, leader.failure.clone())
            }
            (_, Role::Follower(receiver)) => {
                match follow(&**group, local, receiver, activity, callbacks) {
                    Ok(outcome) => (outcome, None),
                    Err(error) => (Err(error.clone()), Some(error)),
                }
            }
        };
        *is_busy = false;
        if let Some(error) = end {
            self.end = error;
            let _ = self.leave();
        }
        outcome
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.leave();
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.role {
            Some((_, local)) => write!(f, "a store in {}", local.directory.shards().display()),
            None => write!(f, "a store that has ended: {}", self.end),
        }
    }
}
