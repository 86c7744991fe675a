//! Carries out rank 0's orders on a rank's own shards. Rank 0 does this too.

use crate::directory::Directory;
use crate::shard::{Layout, MAX_LENGTH, Writer, confirm, is_confirmed, owner};
use crate::{Key, Shard, storage};
use allrail_proto::store_call::Kind;
use allrail_proto::store_order::Body;
use allrail_proto::{StoreAudit, StoreCall, StoreOrder, StoreReply, StoredShard};
use allrail_types::{Error, Member, MemberNames};
use std::fs::{self, File};
use std::io::{self, Write};

/// The callbacks through which a rank [serves](crate::Store::serve) rank 0's calls. An error fails
/// that call on every rank, but leaves the store open.
pub trait Shards {
    /// How many bytes this rank has for a record that is being put.
    fn length(&mut self, key: &Key) -> io::Result<u64>;

    /// Writes exactly the number of bytes that [`length`](Self::length) returned.
    fn supply(&mut self, key: &Key, out: &mut dyn Write) -> io::Result<()>;

    /// Reads this rank's shard of a record for which rank 0 has called `get`.
    fn receive(&mut self, key: &Key, shard: Shard) -> io::Result<()>;

    /// How many of the shard's `length` bytes to keep when the record is truncated to `shorter`.
    fn truncated_length(&mut self, key: &Key, shorter: &Key, length: u64) -> io::Result<u64> {
        let _ = (key, shorter, length);
        Err(io::Error::other("it does not truncate"))
    }

    /// The call about `key` has failed on some rank, so discard whatever was received for it.
    fn failed(&mut self, key: &Key, error: &Error) {
        let _ = (key, error);
    }
}

pub struct LocalShards {
    pub directory: Directory,
    me: Member,
    names: MemberNames,
    /// The ids of the shards that were found at opening, and that the audit has not reached yet.
    unaudited: Vec<u64>,
    /// The key of the latest call, and the length of its shard if it is a put.
    key: Key,
    length: u64,
}

enum ShardError {
    Damage(String),
    Other(&'static str, io::Error),
}

/// Classifies a read error. A passing one, such as a lack of file descriptors, is not damage.
fn unreadable(cause: io::Error) -> ShardError {
    match cause.kind() {
        io::ErrorKind::NotFound => ShardError::Damage("its file is missing".into()),
        io::ErrorKind::InvalidData => ShardError::Damage(cause.to_string()),
        _ => ShardError::Other("read", cause),
    }
}

fn cannot(verb: &'static str) -> impl Fn(io::Error) -> ShardError {
    move |cause| ShardError::Other(verb, cause)
}

impl LocalShards {
    pub fn new(directory: Directory, me: Member, names: MemberNames, unaudited: Vec<u64>) -> Self {
        Self { directory, me, names, unaudited, key: Key::Name(String::new()), length: 0 }
    }

    pub fn perform(&mut self, order: &StoreOrder, callbacks: &mut dyn Shards) -> StoreReply {
        // A file that cannot be removed is a leftover, which the next opening removes.
        order.remove.iter().for_each(|&id| _ = fs::remove_file(self.directory.shard(id)));
        let mut reply = StoreReply::default();
        let outcome = match &order.body {
            Some(Body::Call(call)) => self.begin(call, callbacks, &mut reply),
            Some(Body::Write(shard)) => self.write(*shard, callbacks).map_err(cannot("written")),
            Some(Body::Audit(audit)) => {
                self.audit(audit, &mut reply.broken);
                Ok(())
            }
            Some(Body::Outcome(outcome)) => {
                outcome.settle.inspect(|shard| _ = self.trim_and_confirm(shard));
                outcome.fault.iter().for_each(|fault| callbacks.failed(&self.key, &fault.into()));
                Ok(())
            }
            Some(Body::Keys(_) | Body::End(_)) | None => Ok(()),
        };
        reply.damaged = matches!(outcome, Err(ShardError::Damage(_)));
        let text = outcome.err().map(|error| match error {
            ShardError::Damage(how) => format!("the shard is damaged: {how}"),
            ShardError::Other(verb, cause) => format!("the shard cannot be {verb}: {cause}"),
        });
        StoreReply {
            fault: text.map(|text| (&storage(&self.names, self.me, text)).into()),
            ..reply
        }
    }

    fn begin(
        &mut self,
        call: &StoreCall,
        callbacks: &mut dyn Shards,
        reply: &mut StoreReply,
    ) -> Result<(), ShardError> {
        self.key = Key::decode(&call.key);
        let rank = self.directory.rank();
        let open =
            |shard: StoredShard| File::open(self.directory.shard(shard.id)).map_err(unreadable);
        match (call.kind(), call.shard) {
            (Kind::Put, _) => {
                self.length =
                    callbacks.length(&self.key).map_err(cannot("supplied"))?.min(MAX_LENGTH);
                reply.length = self.length;
                reply.footprint = Layout(self.length).footprint(self.length);
            }
            (Kind::Get, Some(shard)) => {
                let shard = Shard::open(open(shard)?, shard, rank).map_err(unreadable)?;
                let failure = shard.failure.clone();
                let outcome = callbacks.receive(&self.key, shard).map_err(cannot("received"));
                failure.get().map_or(outcome, |how| Err(ShardError::Damage(how.clone())))?;
            }
            (Kind::Truncate, Some(shard)) => {
                let layout = Layout::of(&open(shard)?, &shard, rank).map_err(unreadable)?;
                let length = callbacks.truncated_length(
                    &self.key,
                    &Key::decode(&call.shorter),
                    shard.length,
                );
                let length = length.map_err(cannot("truncated"))?;
                if length > shard.length {
                    let cause =
                        io::Error::other(format!("it has {} bytes, not {length}", shard.length));
                    return Err(ShardError::Other("truncated", cause));
                }
                reply.length = length;
                reply.footprint = layout.footprint(length);
            }
            _ => {}
        }
        Ok(())
    }

    fn write(&self, shard: StoredShard, callbacks: &mut dyn Shards) -> io::Result<()> {
        let file = File::create(self.directory.shard(shard.id))?;
        let mut writer = Writer::new(file, StoredShard { length: self.length, ..shard });
        callbacks.supply(&self.key, &mut writer)?;
        writer.finish(self.directory.rank())?;
        File::open(self.directory.shards())?.sync_all()
    }

    /// Cuts a shard's file to the length in the index, and marks it as confirmed. If writing fails,
    /// the next opening tries again.
    fn trim_and_confirm(&self, shard: &StoredShard) -> io::Result<()> {
        let path = self.directory.shard(shard.id);
        let file = File::open(&path)?;
        let rank = self.directory.rank();
        let needed = Layout::of(&file, shard, rank)?.file_length(shard.length);
        if file.metadata()?.len() > needed || !is_confirmed(&file) || owner(&file).is_none() {
            let file = File::options().read(true).write(true).open(path);
            let _ = file.and_then(|file| file.set_len(needed).and_then(|()| confirm(&file, rank)));
        }
        Ok(())
    }

    fn audit(&mut self, audit: &StoreAudit, broken: &mut Vec<u64>) {
        broken.extend(
            audit
                .shards
                .iter()
                .filter(|shard| self.trim_and_confirm(shard).is_err())
                .map(|shard| shard.id),
        );
        let reached = self.unaudited.partition_point(|&id| id <= audit.last);
        let is_leftover =
            |id: &u64| audit.shards.binary_search_by_key(id, |shard| shard.id).is_err();
        let leftovers = self.unaudited.drain(..reached).filter(is_leftover);
        leftovers.for_each(|id| _ = fs::remove_file(self.directory.shard(id)));
    }
}
