//! Which offers and directories make a pool, and that no refusal harms what is stored.

use super::{copy, expect, shards};
use allrail::ErrorKind::*;
use allrail::{Communicator, Key, Offer, Store};
use allrail_integration::{Job, offer, pattern};
use std::fs;
use std::path::{Path, PathBuf};

const BUDGET: u64 = 1 << 20;

fn open(world: &Communicator, root: &Path) -> allrail::Result<Store> {
    world.open_store(&offer(root, world.rank(), BUDGET))
}

/// The folder of a two-rank store that holds the record "a".
fn filled() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    add(root.path(), "a");
    root
}

fn add(root: &Path, key: &str) {
    Job::new(2).run(|world| {
        let mut store = open(&world, root).unwrap();
        store.put(key, &pattern(1, world.rank(), 5000)).unwrap();
    });
}

fn check_whole(root: &Path) {
    Job::new(2).run(|world| {
        let mut store = open(&world, root).unwrap();
        assert_eq!(store.get("a"), Ok(Some(pattern(1, world.rank(), 5000))));
    });
}

#[test]
fn all_learn_who_declined_and_can_go_on_with_a_local_store() {
    let root = filled();
    let other = filled();
    let root = root.path();
    let other = other.path();
    let changes: [(&(dyn Fn(Offer) -> Offer + Sync), _); 7] = [
        (&|offer| offer.decline("no room"), "rank 1 declined: no room"),
        (&|offer| offer.model("new"), "not of rank 1 of 2 with the model \"new\""),
        (&|_| offer(&root.join("gone"), 1, BUDGET), "gone/1 lacks its part of the store"),
        (
            &|_| offer(&root.join("gone"), 1, BUDGET).format("f16"),
            "rank 1 offered the model \"test\" and the format \"f16\"",
        ),
        (&|_| offer(other, 1, BUDGET), "part of another store"),
        (&|_| offer(other, 0, BUDGET), "it holds the shards of rank 0 of 2"),
        (&|_| offer(root, 1, BUDGET).decline("\n".repeat(1 << 20)), "rank 1 declined"),
    ];
    Job::new(2).run(|world| {
        for (change, words) in changes {
            let own = offer(root, world.rank(), BUDGET);
            let own = if world.rank() == 1 { change(own) } else { own };
            let blamed = if words.contains("offered") { &[0, 1][..] } else { &[1] };
            expect(world.open_store(&own), Refused, blamed, words);
            let mut local = world.open_local_store(&own).unwrap();
            local.put("a", b"local").unwrap();
            assert_eq!(local.get("a").unwrap().unwrap(), b"local");
        }
    });
    Job::new(3).run(|world| {
        expect(open(&world, root), Refused, &[0, 1], "not of rank 0 of 3");
    });
    check_whole(root);
    check_whole(other);
}

#[test]
fn a_directory_is_open_in_one_job_at_a_time() {
    let root = filled();
    Job::new(2).run(|world| {
        let own = offer(root.path(), world.rank(), BUDGET);
        let _store = world.open_store(&own).unwrap();
        expect(world.open_store(&own), Refused, &[0, 1], "another rank or job has it open");
        expect(world.open_local_store(&own), Refused, &[world.rank()], "has it open");
    });
}

#[test]
fn an_index_or_a_manifest_that_cannot_be_trusted_is_refused_and_no_shard_is_removed() {
    let root = filled();
    let root = root.path();
    let index = "0/pool/index.redb";
    let read = |name| fs::read(root.join(name)).unwrap();
    add(root, "b");
    let old = read(index);
    let other = filled();
    add(root, "c");
    (0..4).for_each(|_| add(other.path(), "a"));
    let mut flipped = read(index);
    flipped[4096..].iter_mut().step_by(7).for_each(|byte| *byte ^= 1);
    for (name, bytes, words) in [
        (index, None, "is missing"),
        (index, Some(old), "older than the shards"),
        (index, fs::read(other.path().join(index)).ok(), "another store's"),
        (index, Some(Vec::new()), "it is empty"),
        (index, Some(flipped), "the index cannot be opened"),
        ("0/pool/manifest.json", Some(b"{".into()), "its manifest is damaged"),
        ("0/pool/manifest.json", Some(br#"{"version": 2}"#.into()), "it has version 2"),
    ] {
        let path = root.join(name);
        let good = read(name);
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        Job::new(2).run(|world| expect(open(&world, root), Refused, &[0], words));
        assert_eq!([shards(root, 0).len(), shards(root, 1).len()], [3, 3]);
        fs::write(path, good).unwrap();
    }
    check_whole(root);
}

#[test]
fn a_record_is_served_only_while_every_rank_has_all_of_its_own_shard() {
    let root = filled();
    let root = root.path();
    let path = &shards(root, 1)[0];
    add(root, "b");
    let good = fs::read(path).unwrap();
    for bytes in [None, Some(good[..5000].into()), Some(fs::read(&shards(root, 1)[1]).unwrap())] {
        bytes
            .map_or_else(|| fs::remove_file(path), |bytes: Vec<u8>| fs::write(path, bytes))
            .unwrap();
        Job::new(2).run(|world| {
            let mut store = open(&world, root).unwrap();
            assert_eq!(store.list().unwrap(), ["b".into()]);
            expect(store.get("a"), Storage, &[1], "cannot get \"a\": on rank 1");
        });
    }
    fs::write(path, good).unwrap();
    check_whole(root);
}

#[test]
fn no_rank_is_given_the_shards_of_another() {
    let root = filled();
    let root = root.path();
    add(root, "b");
    let swap = |[one, other]: [PathBuf; 2]| {
        for (from, to) in
            [(&one, &root.join("aside")), (&other, &one), (&root.join("aside"), &other)]
        {
            fs::rename(from, to).unwrap();
        }
    };
    let folders = || [0, 1].map(|rank| root.join(format!("{rank}/pool/shards")));
    swap(folders());
    Job::new(2).run(|world| {
        let outcome = open(&world, root);
        expect(outcome, Refused, &[0, 1], "pool/shards is that of rank 1");
    });
    swap(folders());
    swap([0, 1].map(|rank| shards(root, rank).remove(1)));
    Job::new(2).run(|world| {
        let mut store = open(&world, root).unwrap();
        expect(store.get("b"), Storage, &[1], "damaged");
    });
    check_whole(root);
}

#[test]
fn a_store_of_format_1_opens_whole_and_is_then_bound_to_its_ranks() {
    let root = open_sample("store-1");
    fs::copy(&shards(root.path(), 0)[0], &shards(root.path(), 1)[0]).unwrap();
    Job::new(2).run(|world| {
        let mut store = open(&world, root.path()).unwrap();
        assert_eq!(store.list().unwrap().len(), 3, "one of four is another rank's");
    });
}

#[test]
fn a_store_of_format_2_opens_whole() {
    open_sample("store-2");
}

/// Checks a copy of that sample, adds a record to it, and returns it.
fn open_sample(name: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name), root.path());
    Job::new(2).run(|world| {
        let rank = world.rank();
        let own = offer(root.path(), world.rank(), BUDGET);
        let mut store = world.open_store(&own).unwrap();
        let records: [(Key, _); 3] =
            [("größe".into(), 0), ([1, 2].into(), 10), ([1, 2, 3].into(), 300_000)];
        assert_eq!(store.list().unwrap(), records.clone().map(|record| record.0));
        for (seed, (key, length)) in (1..).zip(records) {
            assert_eq!(store.get(key), Ok(Some(pattern(seed, rank, length))));
        }
        store.put("new", b"").unwrap();
        store.close().unwrap();
        assert_eq!(
            world.open_local_store(&own).unwrap().get("own"),
            Ok(Some(pattern(4, rank, 10)))
        );
    });
    root
}
