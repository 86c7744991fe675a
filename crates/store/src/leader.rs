//! Rank 0's side of each call: the orders that it gives, and when it changes the index.

use crate::index::{self, Index, Record};
use crate::local::{LocalShards, Shards};
use crate::{Key, StoreGroup, storage};
use allrail_proto::store_call::Kind;
use allrail_proto::store_order::Body;
use allrail_proto::{
    StoreAudit, StoreCall, StoreKeys, StoreOrder, StoreOutcome, StoreReply, StoredShard,
};
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

/// The most records in one order, and roughly the most bytes of keys in one.
const MAX_RECORDS: usize = 4096;
const PAGE_BYTES: usize = 1 << 20;
/// A put leaves this much of rank 0's disk free, so that the index can always be changed.
const MIN_FREE_BYTES: u64 = 512 << 10;
/// How long rank 0 tries to tell the other ranks that the store has ended.
const END_LIMIT: Duration = Duration::from_secs(2);

pub struct Leader {
    index: Index,
    capacity: u64,
    /// The members that share the store, by rank. A local store has only one.
    members: Vec<Member>,
    names: MemberNames,
    channel: u64,
    orders: u64,
    serving: HashSet<Member>,
    /// The damaged records, which are kept but not served, with the reason.
    damaged: HashMap<u64, Error>,
    /// Set once the ranks may be out of step, or the index has failed. It ends the store.
    pub failure: Option<Error>,
}

/// What a call returns, apart from the bytes that go to the callbacks.
#[derive(Default)]
pub struct CallResult {
    pub found: Option<u64>,
    pub keys: Vec<Key>,
}

/// One call in progress.
pub struct LeaderCall<'a> {
    leader: &'a mut Leader,
    group: &'a dyn StoreGroup,
    local: &'a mut LocalShards,
    callbacks: &'a mut dyn Shards,
    /// Whether the call is a list or a lookup, which leaves out the ranks that only serve.
    is_query: bool,
    /// The shards to remove, and the record whose shards to confirm, when the call ends.
    remove: Vec<u64>,
    settle: Option<Record>,
}

impl Record {
    fn shard(&self, rank: usize) -> StoredShard {
        let length = self.lengths.get(rank).copied().unwrap_or_default();
        StoredShard { id: self.id, nonce: self.nonce, length }
    }
}

impl Leader {
    pub fn new(
        index: Index,
        capacity: u64,
        members: Vec<Member>,
        names: MemberNames,
        channel: u64,
    ) -> Self {
        Self {
            index,
            capacity,
            members,
            names,
            channel,
            orders: 0,
            serving: Default::default(),
            damaged: Default::default(),
            failure: None,
        }
    }

    pub fn begin_call<'a>(
        &'a mut self,
        group: &'a dyn StoreGroup,
        local: &'a mut LocalShards,
        callbacks: &'a mut dyn Shards,
    ) -> LeaderCall<'a> {
        LeaderCall {
            leader: self,
            group,
            local,
            callbacks,
            is_query: false,
            remove: Vec::new(),
            settle: None,
        }
    }

    pub fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    /// The number of served records, the number of damaged records, and the bytes that all take.
    pub fn counts(&mut self) -> Result<[u64; 3]> {
        let all = self.with_index(|index| index.count())?;
        let damaged = self.damaged.len() as u64;
        Ok([all - damaged, damaged, self.index.totals.cost])
    }

    /// Tells the others that the store has ended, for this reason.
    pub fn end(&mut self, group: &dyn StoreGroup, reason: &Error) -> Result<()> {
        let channel = self.channel;
        let body = Some(Body::End(reason.into()));
        let order = StoreOrder { channel, number: u64::MAX, body, remove: Vec::new() };
        let orders = self.members[1..].iter().map(|&member| (member, order.clone()));
        let limit = group.order_service().stretch(END_LIMIT);
        let _ = group
            .order_service()
            .dispatch(orders.collect())
            .collect(|member| group.check(member), Some(limit));
        self.with_index(Index::store_uses)
    }

    fn with_index<T>(&mut self, act: impl FnOnce(&mut Index) -> index::Result<T>) -> Result<T> {
        let outcome = act(&mut self.index);
        outcome.map_err(|cause| {
            self.fail(storage(
                &self.names,
                self.members[0],
                format_args!("the index has failed: {cause}"),
            ))
        })
    }

    fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    fn change(&mut self, removed: &[u64], added: Option<&Record>) -> Result<()> {
        self.with_index(|index| index.change(removed, added))?;
        removed.iter().for_each(|id| _ = self.damaged.remove(id));
        Ok(())
    }
}

impl LeaderCall<'_> {
    /// Has every rank check its shards against the index, and remove its leftovers.
    pub fn open(mut self) -> Result<CallResult> {
        let outcome = self.audit();
        self.finish(outcome.map(|()| CallResult::default()))
    }

    pub fn call(mut self, call: &StoreCall) -> Result<CallResult> {
        self.is_query = matches!(call.kind(), Kind::List | Kind::Lookup);
        let outcome = self.carry_out(call);
        self.finish(outcome)
    }

    fn carry_out(&mut self, call: &StoreCall) -> Result<CallResult> {
        let record = if self.is_query {
            None
        } else {
            self.leader.with_index(|index| index.get(&call.key))?
        };
        let kind = call.kind();
        let id = record.as_ref().map(|record| record.id);
        let is_read = matches!(kind, Kind::Get | Kind::Truncate);
        let damage = id.and_then(|id| self.leader.damaged.get(&id)).filter(|_| is_read).cloned();
        let read = record.as_ref().filter(|_| is_read && damage.is_none());
        let replies = self.round(&[], |rank| {
            let shard = read.map(|record| record.shard(rank));
            Some(Body::Call(StoreCall { shard, ..call.clone() }))
        })?;
        let found =
            replies.iter().filter(|reply| reply.damaged).find_map(|reply| reply.fault.as_ref());
        self.leader.damaged.extend(id.zip(found.map(Error::from)));
        first_fault(&replies)?;
        damage.map_or(Ok(()), Err)?;

        let lengths = replies.iter().map(|reply| reply.length).collect();
        let cost = replies.iter().map(|reply| reply.footprint).max().unwrap_or_default();
        match (kind, record) {
            (Kind::List, _) => return self.list(),
            (Kind::Lookup, _) => return self.look_up(&call.key),
            (Kind::Put, old) => {
                let id = self.leader.index.totals.highest + 1;
                let nonce = u64::from_le_bytes(allrail_wire::random()?);
                self.put(Record { id, key: call.key.clone(), nonce, cost, lengths }, old)?
            }
            (Kind::Get, Some(record)) => self.leader.with_index(|index| index.touch(record.id))?,
            (Kind::Truncate, Some(record)) => {
                self.truncate(Record { key: call.shorter.clone(), cost, lengths, ..record })?
            }
            (Kind::Delete, Some(record)) => {
                self.remove_from_index(&[record.id])?;
                self.remove = vec![record.id];
            }
            _ => {}
        }
        Ok(CallResult { found: id.map(|_| 0), keys: Vec::new() })
    }

    /// Evicts records to make room, and writes the new one. The key's `old` record and the newest
    /// record stay until the new one is complete, so a failed put never loses the latest
    /// checkpoint.
    fn put(&mut self, record: Record, old: Option<Record>) -> Result<()> {
        let newest = self.leader.index.newest(|id| !self.leader.damaged.contains_key(&id));
        let newest = self.leader.with_index(|_| newest)?;
        let newest = newest.filter(|newest| old.as_ref().is_none_or(|old| old.id != newest.id));
        let kept = [(&old, "the one that it replaces"), (&newest, "the newest record")];
        let kept =
            Vec::from_iter(kept.iter().filter_map(|(kept, name)| Some((kept.as_ref()?, name))));
        let capacity = self.leader.capacity;
        let cost = record.cost;
        if cost.saturating_add(kept.iter().map(|(kept, _)| kept.cost).sum()) > capacity {
            let parts = kept.iter().map(|(kept, name)| format!(" the {} of {name}", kept.cost));
            let parts = Vec::from_iter(parts).join(" and");
            let beside = if kept.is_empty() { "" } else { " beside" };
            let message =
                format!("it takes {cost} bytes{beside}{parts}, but the capacity is {capacity}");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let spared = Vec::from_iter(kept.iter().map(|(kept, _)| kept.id));
        let old = old.map(|old| old.id);
        while let Some(needed @ 1..) = self.leader.index.totals.cost.checked_sub(capacity - cost) {
            let evicted =
                self.leader.with_index(|index| index.oldest(needed, MAX_RECORDS, &spared))?;
            self.remove_from_index(&evicted)?;
            self.round(&evicted, |_| None)?;
        }
        self.remove = vec![record.id];
        first_fault(&self.round(&[], |rank| Some(Body::Write(record.shard(rank))))?)?;
        if self.is_disk_nearly_full(record.key.len()) {
            return Err(storage(
                &self.leader.names,
                self.leader.members[0],
                "too little space is left for the index",
            ));
        }
        self.leader.change(old.as_slice(), Some(&record))?;
        self.remove = Vec::from_iter(old);
        self.settle = Some(record);
        Ok(())
    }

    /// Whether rank 0's disk may be too full for the index to take a key of this length.
    fn is_disk_nearly_full(&self, key_bytes: usize) -> bool {
        self.local
            .directory
            .free_bytes()
            .is_ok_and(|free| free < MIN_FREE_BYTES + 4 * key_bytes as u64)
    }

    /// Removes records from the index. On a full disk, rank 0 deletes their files first to make
    /// room for the change. A kill may then leave those records damaged instead of gone.
    fn remove_from_index(&mut self, ids: &[u64]) -> Result<()> {
        if self.is_disk_nearly_full(0) {
            self.local.perform(
                &StoreOrder { remove: ids.into(), ..StoreOrder::default() },
                self.callbacks,
            );
        }
        self.leader.change(ids, None)
    }

    /// Stores the truncated `record`, replacing any other record that has its new key.
    fn truncate(&mut self, record: Record) -> Result<()> {
        let replaced = self.leader.with_index(|index| index.get(&record.key))?;
        let replaced = replaced.map(|replaced| replaced.id).filter(|&id| id != record.id);
        self.leader.change(&[&[record.id], replaced.as_slice()].concat(), Some(&record))?;
        self.remove = Vec::from_iter(replaced);
        self.settle = Some(record);
        Ok(())
    }

    fn list(&mut self) -> Result<CallResult> {
        let keys = self.leader.index.keys(|id| !self.leader.damaged.contains_key(&id));
        let keys = self.leader.with_index(|_| keys)?;
        let mut bytes = 0;
        for page in keys.split_inclusive(|key| {
            bytes = if bytes >= PAGE_BYTES { 0 } else { bytes } + key.len() + 4;
            bytes >= PAGE_BYTES
        }) {
            self.round(&[], |_| Some(Body::Keys(StoreKeys { keys: page.to_vec() })))?;
        }
        Ok(CallResult {
            found: None,
            keys: keys.into_iter().map(|key| Key::decode(&key)).collect(),
        })
    }

    fn look_up(&mut self, query: &[u8]) -> Result<CallResult> {
        let found =
            self.leader.index.longest_prefix(query, |id| !self.leader.damaged.contains_key(&id));
        let found = self.leader.with_index(|_| found)?;
        Ok(CallResult { found: found.map(|(bytes, _)| bytes as u64 / 4), keys: Vec::new() })
    }

    fn audit(&mut self) -> Result<()> {
        let mut first = Some(0);
        while let Some(from) = first {
            let records = self.leader.with_index(|index| index.records(from, MAX_RECORDS))?;
            let last = records.last().map_or(u64::MAX, |record| record.id);
            let shards = |rank| records.iter().map(|record| record.shard(rank)).collect();
            let replies = self
                .round(&[], |rank| Some(Body::Audit(StoreAudit { last, shards: shards(rank) })))?;
            first_fault(&replies)?;
            for (reply, &member) in replies.iter().zip(&self.leader.members) {
                let error = storage(&self.leader.names, member, "the shard is missing or damaged");
                let known = reply
                    .broken
                    .iter()
                    .filter(|id| records.binary_search_by_key(*id, |record| record.id).is_ok());
                self.leader.damaged.extend(known.map(|&id| (id, error.clone())));
            }
            first = last.checked_add(1);
        }
        Ok(())
    }

    /// Sends the call's outcome to the ranks. The outcome stands even if some rank does not get it.
    fn finish(mut self, outcome: Result<CallResult>) -> Result<CallResult> {
        if self.leader.failure.is_none() {
            let remove = std::mem::take(&mut self.remove);
            let settle = self.settle.take();
            let fault = outcome.as_ref().err().map(Into::into);
            let found = outcome.as_ref().ok().and_then(|answer| answer.found);
            let _ = self.round(&remove, |rank| {
                let settle = settle.as_ref().map(|record| record.shard(rank));
                Some(Body::Outcome(StoreOutcome { fault: Option::clone(&fault), found, settle }))
            });
            // A rank may leave as soon as it has the outcome. That fails only a later call.
            self.leader.failure.take_if(|error| error.kind() == ErrorKind::RankLeft);
        }
        outcome
    }

    /// Sends each rank an order, carries out rank 0's meanwhile, and returns the replies by rank.
    fn round(
        &mut self,
        remove: &[u64],
        body: impl Fn(usize) -> Option<Body>,
    ) -> Result<Vec<StoreReply>> {
        let leader = &mut *self.leader;
        leader.orders += 1;
        let channel = leader.channel;
        let number = leader.orders;
        let order =
            |rank| StoreOrder { channel, number, remove: remove.to_vec(), body: body(rank) };
        let others = leader.members.iter().enumerate().skip(1);
        let others =
            others.filter(|(_, member)| !self.is_query || !leader.serving.contains(member));
        let orders = others.map(|(rank, &member)| (member, order(rank))).collect();
        let dispatch = self.group.order_service().dispatch(orders);
        let own = self.local.perform(&order(0), self.callbacks);
        let mut replies = dispatch
            .collect(|member| self.group.check(member), self.group.timeout())
            .map_err(|error| leader.fail(error))?;
        leader
            .serving
            .extend(replies.iter().filter(|(_, reply)| reply.serving).map(|(&member, _)| member));
        replies.insert(leader.members[0], own);
        Ok(leader.members.iter().map(|member| replies.remove(member).unwrap_or_default()).collect())
    }
}

fn first_fault(replies: &[StoreReply]) -> Result<()> {
    replies.iter().find_map(|reply| reply.fault.as_ref()).map_or(Ok(()), |fault| Err(fault.into()))
}
