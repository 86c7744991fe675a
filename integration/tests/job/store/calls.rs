//! What a program sees of an open store.

use super::{expect, shards};
use allrail::ErrorKind::*;
use allrail::{Communicator, Error, Key, Shard, Shards, Store};
use allrail_integration::{Job, offer, pattern};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

/// Room for three shards of 100,000 bytes.
const BUDGET: u64 = 320_000;

fn with_store(body: impl Fn(&Communicator, Store, &Path) + Sync) {
    let root = tempfile::tempdir().unwrap();
    Job::new(3).run(|world| {
        let budget = BUDGET + 1_000_000 * (world.rank() as u64).abs_diff(1);
        let store = world.open_store(&offer(root.path(), world.rank(), budget)).unwrap();
        body(&world, store, root.path())
    });
}

#[test]
fn records_are_put_found_truncated_and_deleted_under_any_key() {
    with_store(|world, mut store, _| {
        let shard = |seed| pattern(seed, world.rank(), 1000);
        let long = Key::Tokens(vec![9; 1 << 20]);
        let keys = [
            "".into(),
            "../../x\0\n/".into(),
            [1, 2].into(),
            [1, 2, 3, 4].into(),
            [1, 5].into(),
            long,
        ];
        (0..).zip(&keys).for_each(|(seed, key)| store.put(key, &shard(seed)).unwrap());
        (0..).zip(&keys).for_each(|(seed, key)| assert_eq!(store.get(key), Ok(Some(shard(seed)))));
        assert!(store.list().unwrap() == keys);
        expect(store.put(vec![9; 1 + (1 << 20)], &[]), Limit, &[], "a key has at most");

        for (query, found) in
            [(&[1, 2, 3][..], Some(2)), (&[1, 2, 3, 4, 5], Some(4)), (&[1, 6], None), (&[], None)]
        {
            assert_eq!(store.longest_prefix(query), Ok(found));
        }
        expect(store.truncate([1, 5], [2], 0), Invalid, &[], "does not start with [2]");
        expect(store.truncate("", "", 1001), Storage, &[0], "it has 1000 bytes, not 1001");
        assert_eq!(store.truncate([1, 2, 3, 4], [1, 2], 10 * world.rank() as u64), Ok(true));
        assert_eq!(store.get([1, 2]).unwrap().unwrap(), shard(3)[..10 * world.rank()]);
        assert_eq!((store.get([1, 2, 3, 4]), store.truncate("no", "no", 0)), (Ok(None), Ok(false)));
        assert_eq!([store.delete([1, 2]), store.delete([1, 2])], [Ok(true), Ok(false)]);
        assert_eq!(store.longest_prefix(&[1, 2, 3, 4]), Ok(None));
    });
}

#[test]
fn the_least_recently_used_go_from_all_ranks_before_the_smallest_budget_is_exceeded() {
    with_store(|world, mut store, root| {
        let shard = pattern(0, world.rank(), 100_000);
        let put = |store: &mut Store, key: &str| {
            store.put_with(key, shard.len() as u64, |out| {
                assert!(shards(root, world.rank()).len() <= 3);
                out.write_all(&shard)
            })
        };
        assert_eq!(store.capacity(), BUDGET);
        ["a", "b", "c"].into_iter().for_each(|key| put(&mut store, key).unwrap());
        store.get("a").unwrap();
        store.close().unwrap();
        let mut store = world.open_store(&offer(root, world.rank(), BUDGET)).unwrap();
        for (key, left) in [("d", &["a", "c", "d"][..]), ("c", &["c", "d"])] {
            put(&mut store, key).unwrap();
            assert_eq!(store.list().unwrap(), Vec::from_iter(left.iter().map(|&key| key.into())));
        }
        expect(
            store.put("c", &vec![0; 100_000 * (1 + world.rank())]),
            Limit,
            &[],
            "the one that it replaces",
        );
        assert_eq!(store.list().unwrap().len(), 2);
    });
}

#[test]
fn the_newest_record_stays_until_the_next_is_whole() {
    with_store(|_, mut store, _| {
        store.put("step-1", &vec![1; 200_000]).unwrap();
        expect(store.put("step-2", &vec![2; 200_000]), Limit, &[], "of the newest record");
        store.put("step-2", &vec![2; 100_000]).unwrap();
        // This read makes the newest record the least recently used.
        store.get("step-1").unwrap();
        let unfinished =
            store.put_with("step-3", 100_000, |_| Err(std::io::Error::other("killed")));
        assert!(unfinished.is_err());
        assert_eq!(store.list().unwrap(), ["step-2".into()]);
    });
}

#[test]
fn one_rank_s_mistake_fails_the_call_on_all_and_changes_nothing() {
    with_store(|world, mut store, root| {
        let rank = world.rank();
        store.put("a", b"old").unwrap();
        let words = "rank 2 wants to put \"b\", but rank 0 to put \"a\"";
        expect(store.put(if rank == 2 { "b" } else { "a" }, b"new"), Mismatch, &[2], words);
        let list = if rank == 1 { store.delete("a").map(drop) } else { store.list().map(drop) };
        expect(list, Mismatch, &[1], "wants to delete");
        let key = Key::Tokens(vec![0; if rank == 1 { 1 << 21 } else { 1 }]);
        assert!(store.put(key, b"").unwrap_err().to_string().contains("a key has at most"));
        for (length, words) in [(2, "more than the 2 bytes"), (4, "3 bytes of the 4")] {
            let careless = |out: &mut dyn Write| Ok(_ = out.write_all(b"new"));
            expect(
                store.put_with("a", if rank == 1 { length } else { 3 }, careless),
                Storage,
                &[1],
                words,
            );
        }
        assert_eq!(
            (store.get("a").unwrap().unwrap(), shards(root, rank).len()),
            (b"old".into(), 1)
        );
    });
}

#[test]
fn a_damaged_shard_is_named_and_its_record_is_no_longer_offered() {
    with_store(|world, mut store, root| {
        store.put([7], &[1; 1000]).unwrap();
        if world.rank() == 1 {
            let file = std::fs::File::options().write(true).open(&shards(root, 1)[0]);
            file.unwrap().write_all_at(&[0], 500).unwrap();
        }
        let mut room = [9; 1000];
        let outcome = store.get_with([7], |mut shard| Ok(shard.read_exact(&mut room).is_ok()));
        expect(outcome, Storage, &[1], "cannot get [7]: on rank 1, the shard is damaged");
        assert_eq!(room, [u8::from(world.rank() != 1); 1000]);
        expect(store.get([7]), Storage, &[1], "damaged");
        assert_eq!((store.longest_prefix(&[7, 8]), store.list()), (Ok(None), Ok(vec![])));
        store.put([7], b"again").unwrap();
        assert_eq!(store.longest_prefix(&[7, 8]), Ok(Some(1)));
    });
}

struct Callbacks(usize, Vec<String>);

impl Shards for Callbacks {
    fn length(&mut self, _: &Key) -> io::Result<u64> {
        Ok(2)
    }

    fn supply(&mut self, key: &Key, out: &mut dyn Write) -> io::Result<()> {
        if (self.0, key) == (2, &"bad".into()) {
            Err(io::Error::other("no such cache"))
        } else {
            write!(out, "{}!", self.0)
        }
    }

    fn receive(&mut self, key: &Key, shard: Shard) -> io::Result<()> {
        self.1.push(format!("{key} {}", io::read_to_string(shard)?));
        Ok(())
    }

    fn truncated_length(&mut self, _: &Key, _: &Key, length: u64) -> io::Result<u64> {
        Ok(length - 1)
    }

    fn failed(&mut self, key: &Key, error: &Error) {
        self.1.push(format!("{key} {:?}", error.ranks()));
    }
}

#[test]
fn ranks_serve_rank_0_through_callbacks_until_it_closes_the_store() {
    with_store(|world, mut store, _| {
        let rank = world.rank();
        if rank > 0 {
            let mut callbacks = Callbacks(rank, Vec::new());
            store.serve(&mut callbacks).unwrap();
            return assert_eq!(
                callbacks.1,
                [format!("[1, 2] {rank}!"), "\"bad\" [2]".into(), format!("[1] {rank}")]
            );
        }
        store.put([1, 2], b"own").unwrap();
        assert_eq!(store.get([1, 2]).unwrap().unwrap(), b"own");
        expect(store.put("bad", b""), Storage, &[2], "no such cache");
        store.truncate([1, 2], [1], 1).unwrap();
        assert_eq!(
            (store.list(), store.longest_prefix(&[1, 2])),
            (Ok(vec![[1].into()]), Ok(Some(1)))
        );
        assert_eq!(store.get([1]).unwrap().unwrap(), b"o");
    });
}

#[test]
fn a_rank_that_closes_panics_or_never_calls_ends_the_store_by_name() {
    for (odd, how) in [(0, Closed), (1, RankLeft), (0, Storage), (2, Timeout)] {
        let root = tempfile::tempdir().unwrap();
        Job::new(3).run(|world| {
            let mut store = world.open_store(&offer(root.path(), world.rank(), BUDGET)).unwrap();
            if world.rank() != odd {
                if (how, world.rank()) == (Timeout, 0) {
                    world.set_timeout(Duration::from_secs(1)).unwrap();
                }
                let ranks = Vec::from_iter((how != Closed).then_some(odd));
                expect(store.put("a", b""), how, &ranks, "cannot put \"a\"");
                expect(store.list(), how, &ranks, "");
                world.set_timeout(allrail_integration::TEST_TIMEOUT).unwrap();
            } else if how == Storage {
                let panics =
                    move || store.put_with("a", 0, |_| std::panic::resume_unwind(Box::new(())));
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).unwrap_err();
            } else if how != Timeout {
                store.close().unwrap();
            }
            world.barrier().unwrap();
        });
    }
}
