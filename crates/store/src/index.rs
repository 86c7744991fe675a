//! Rank 0's index: the records by key, by id and by last use.

use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition};
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

const IDS: TableDefinition<&[u8], u64> = TableDefinition::new("ids");
/// The key, the nonce, the cost, and each rank's length.
type Row<'a> = (&'a [u8], u64, u64, Vec<u64>);
const RECORDS: TableDefinition<u64, Row> = TableDefinition::new("records");
/// `USES` maps a record's id to the time of its last use, `AGES` the reverse. Time is a counter.
const USES: TableDefinition<u64, u64> = TableDefinition::new("uses");
const AGES: TableDefinition<u64, u64> = TableDefinition::new("ages");
/// The store's id, the highest id that a record has had, the time, and the sum of the costs.
const TOTALS: TableDefinition<(), [u64; 4]> = TableDefinition::new("totals");

const CACHE_BYTES: usize = 32 << 20;
/// Uses are written to disk with the next change, or once there are this many.
const MAX_UNSTORED_USES: usize = 4096;

pub type Result<T> = std::result::Result<T, redb::Error>;

#[derive(Clone, Debug)]
pub struct Record {
    pub id: u64,
    pub key: Vec<u8>,
    pub nonce: u64,
    /// The most bytes that the record takes on any rank's disk.
    pub cost: u64,
    pub lengths: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub store: u64,
    pub highest: u64,
    time: u64,
    pub cost: u64,
}

pub struct Index {
    database: Database,
    pub totals: Totals,
    uses: HashMap<u64, u64>,
}

impl Index {
    /// Creates an empty index, replacing any file at `path`.
    pub fn create(path: &Path, store: u64) -> Result<()> {
        File::create(path)?;
        let database = Database::create(path)?;
        Self { database, totals: Totals { store, ..Totals::default() }, uses: HashMap::new() }
            .change(&[], None)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        // redb would take an empty file for a new database.
        if file.metadata()?.len() == 0 {
            return Err(redb::Error::Corrupted("it is empty".into()));
        }
        allrail_fork::keep_from_children(&file);
        // Only this check verifies the database's checksums.
        let database = (Database::builder().set_check_integrity_on_open(true))
            .set_cache_size(CACHE_BYTES)
            .create_with_backend(redb::backends::FileBackend::new(file))?;
        let totals = database.begin_read()?.open_table(TOTALS)?.get(())?.map(|row| row.value());
        let [store, highest, time, cost] = totals.unwrap_or_default();
        Ok(Self { database, totals: Totals { store, highest, time, cost }, uses: HashMap::new() })
    }

    pub fn count(&self) -> Result<u64> {
        Ok(self.database.begin_read()?.open_table(RECORDS)?.len()?)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Record>> {
        let ids = self.database.begin_read()?.open_table(IDS)?;
        let Some(id) = ids.get(key)? else { return Ok(None) };
        Ok(self.records(id.value(), 1)?.pop())
    }

    /// Up to `most` records, from the id `first` on. The list ends early once it fills a MiB.
    pub fn records(&self, first: u64, most: usize) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        let mut bytes = 0;
        for row in self.database.begin_read()?.open_table(RECORDS)?.range(first..)?.take(most) {
            let (id, row) = row?;
            let (key, nonce, cost, lengths) = row.value();
            records.push(Record { id: id.value(), key: key.into(), nonce, cost, lengths });
            bytes += key.len() + 8 * records[0].lengths.len();
            if bytes >= 1 << 20 {
                break;
            }
        }
        Ok(records)
    }

    /// The most recently put record among those that are `served`.
    pub fn newest(&self, served: impl Fn(u64) -> bool) -> Result<Option<Record>> {
        for row in self.database.begin_read()?.open_table(RECORDS)?.iter()?.rev() {
            let id = row?.0.value();
            if served(id) {
                return Ok(self.records(id, 1)?.pop());
            }
        }
        Ok(None)
    }

    /// The keys of the records that are `served`, in order.
    pub fn keys(&self, served: impl Fn(u64) -> bool) -> Result<Vec<Vec<u8>>> {
        let mut keys = Vec::new();
        for row in self.database.begin_read()?.open_table(IDS)?.iter()? {
            let (key, id) = row?;
            keys.extend(served(id.value()).then(|| key.value().to_vec()));
        }
        Ok(keys)
    }

    /// The length and id of the longest `served` key that `query` starts with.
    ///
    /// The last key that sorts at or before the query is either the answer, or shows how much of
    /// the query to drop. No longer prefix can be stored, since it would sort between the two.
    pub fn longest_prefix(
        &self,
        mut query: &[u8],
        served: impl Fn(u64) -> bool,
    ) -> Result<Option<(usize, u64)>> {
        let ids = self.database.begin_read()?.open_table(IDS)?;
        while let Some((key, id)) = ids.range(..=query)?.next_back().transpose()? {
            let key = key.value();
            let id = id.value();
            let shared = key.iter().zip(query).take_while(|(a, b)| a == b).count();
            query = match shared {
                0 => break,
                _ if shared < key.len() => &query[..shared],
                _ if served(id) => return Ok(Some((shared, id))),
                _ => &query[..shared - 1],
            };
        }
        Ok(None)
    }

    /// Notes that a record has been used.
    pub fn touch(&mut self, id: u64) -> Result<()> {
        self.totals.time += 1;
        self.uses.insert(id, self.totals.time);
        if self.uses.len() < MAX_UNSTORED_USES { Ok(()) } else { self.store_uses() }
    }

    pub fn store_uses(&mut self) -> Result<()> {
        if self.uses.is_empty() { Ok(()) } else { self.change(&[], None) }
    }

    /// The least recently used records except `spared`, until they cost `needed` or number `most`.
    pub fn oldest(&mut self, needed: u64, most: usize, spared: &[u64]) -> Result<Vec<u64>> {
        self.store_uses()?;
        let reading = self.database.begin_read()?;
        let mut ids = Vec::new();
        let mut freed = 0;
        let records = reading.open_table(RECORDS)?;
        for row in reading.open_table(AGES)?.iter()? {
            let id = row?.1.value();
            if freed >= needed || ids.len() == most {
                break;
            }
            if !spared.contains(&id) {
                freed += records.get(id)?.map_or(0, |row| row.value().2);
                ids.push(id);
            }
        }
        Ok(ids)
    }

    /// Removes these records and then adds one, in a single durable transaction.
    pub fn change(&mut self, removed: &[u64], added: Option<&Record>) -> Result<()> {
        let mut writing = self.database.begin_write()?;
        let mut totals = self.totals;
        // Otherwise damage to the last commit would pass for a commit that was never finished.
        writing.set_two_phase_commit(true);
        {
            let mut ids = writing.open_table(IDS)?;
            let mut records = writing.open_table(RECORDS)?;
            let mut uses = writing.open_table(USES)?;
            let mut ages = writing.open_table(AGES)?;
            let mut times: Vec<_> = self.uses.iter().map(|(&id, &time)| (id, Some(time))).collect();
            for &id in removed {
                if let Some(row) = records.remove(id)? {
                    let (key, _, cost, _) = row.value();
                    ids.remove(key)?;
                    totals.cost -= cost;
                }
                times.push((id, None));
            }
            if let Some(Record { id, key, nonce, cost, lengths }) = added {
                ids.insert(&key[..], id)?;
                records.insert(id, (&key[..], *nonce, *cost, lengths.clone()))?;
                totals.highest = totals.highest.max(*id);
                totals.time += 1;
                totals.cost += cost;
                times.push((*id, Some(totals.time)));
            }
            for (id, time) in times {
                if let Some(before) = uses.remove(id)? {
                    ages.remove(before.value())?;
                }
                if let Some(time) = time {
                    uses.insert(id, time)?;
                    ages.insert(time, id)?;
                }
            }
            writing
                .open_table(TOTALS)?
                .insert((), [totals.store, totals.highest, totals.time, totals.cost])?;
        }
        writing.commit()?;
        self.totals = totals;
        self.uses.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    fn tokens() -> impl Strategy<Value = Vec<u32>> {
        vec(prop::sample::select(&[0, 1, 256, u32::MAX][..]), 0..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]

        #[test]
        fn the_longest_prefix_is_the_one_that_a_scan_finds(
            stored in btree_set(tokens(), 0..24),
            queries in vec(tokens(), 64),
        ) {
            let path = tempfile::NamedTempFile::new()?.into_temp_path();
            Index::create(&path, 1)?;
            let mut index = Index::open(&path)?;
            let served = |id| id % 3 != 0;
            for (id, key) in (0..).zip(stored.iter().map(Key::from).chain(["\u{1}".into()])) {
                index.change(&[], Some(&Record { id, key: key.encode()?, nonce: 0, cost: 0, lengths: vec![] }))?;
            }
            for query in queries {
                let fits = (0..).zip(&stored).filter(|&(id, key)| served(id) && query.starts_with(key));
                let longest = fits.map(|(id, key)| (1 + 4 * key.len(), id)).max();
                prop_assert_eq!(index.longest_prefix(&Key::from(query).encode()?, served)?, longest);
            }
        }
    }
}
