//! Ranks that are killed or run out of disk, and what is there afterwards.

use super::{copy, shards};
use crate::puppets::JobEnvironment;
use allrail::Key;
use allrail_integration::{Job, Process, offer, pattern};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

const RANKS: usize = 3;
/// Room for three shards of 300,000 bytes.
const BUDGET: u64 = 1_000_000;

/// The expected contents of a store: for each key, the seed and the length of its shards. A key's
/// letters are its tokens.
type Model = BTreeMap<&'static str, (u32, usize)>;

struct Keepers(Vec<Process>);

impl Keepers {
    fn start() -> Self {
        let environment = JobEnvironment::new(RANKS).set("ALLRAIL_RECORDS", "off");
        let start = |rank| environment.start(&mut Command::new(env!("CARGO_BIN_EXE_keeper")), rank);
        Self((0..RANKS).map(start).collect())
    }

    /// Each rank's answer, or `None` if it has died.
    fn all(&mut self, line: &str) -> Vec<Option<String>> {
        self.0.iter_mut().for_each(|rank| rank.tell(line));
        self.0.iter().map(Process::line_unless_ended).collect()
    }

    fn succeed(&mut self, line: &str) {
        assert_eq!(self.all(line), vec![Some("ok".into()); RANKS]);
    }
}

fn open(root: &Path) -> String {
    format!("open\t{}\t{BUDGET}", root.display())
}

/// Reopens the store, and returns the index of the model that it matches on all ranks. Panics if it
/// matches none.
fn compare(root: &Path, models: &[Model]) -> usize {
    let found = Job::new(RANKS).run(|world| {
        let rank = world.rank();
        let mut store = world.open_store(&offer(root, rank, BUDGET)).unwrap();
        let keys = store.list().unwrap().into_iter();
        let held: Vec<_> = keys.map(|key| (store.get(&key).unwrap().unwrap(), key)).collect();
        let files = shards(root, rank);
        assert_eq!(files.len(), held.len(), "there are leftovers");
        let long = files.iter().filter(|path| path.metadata().unwrap().len() > 300_000);
        assert_eq!(long.count(), held.iter().filter(|record| record.0.len() >= 300_000).count());
        models.iter().position(|model| {
            let key = |text: &str| Key::Tokens(text.bytes().map(u32::from).collect());
            model
                .iter()
                .map(|(text, &(seed, length))| (pattern(seed, rank, length), key(text)))
                .eq(held.iter().cloned())
        })
    });
    assert_eq!(found, [found[0]; RANKS]);
    found[0].expect("it is none of the models")
}

/// For each rank and each step of the command `line`, kills that rank at that step, and then the
/// other ranks. `models` are the states that the store passes through. With no `line`, the command
/// is the one that opens the store.
fn kill_at_every_step(line: Option<&str>, models: &[Model]) {
    let before = tempfile::tempdir().unwrap();
    let mut seen = BTreeSet::new();
    let mut kills = 0;
    if line.is_some() {
        let mut keepers = Keepers::start();
        keepers.succeed(&open(before.path()));
        // In the order of their seeds, so that the lowest is evicted first.
        let records = BTreeMap::from_iter(models[0].iter().map(|(key, record)| (record, key)));
        records.iter().for_each(|((seed, length), key)| {
            keepers.succeed(&format!("put\t{key}\t{seed}\t{length}"))
        });
    }
    for victim in 0..RANKS {
        for step in 0.. {
            let root = tempfile::tempdir().unwrap();
            let mut keepers = Keepers::start();
            copy(before.path(), root.path());
            line.inspect(|_| keepers.succeed(&open(root.path())));
            keepers.0[victim].ask(&format!("die-at\t{step}"));
            let answers = keepers.all(&line.map_or_else(|| open(root.path()), Into::into));
            drop(keepers);

            let state = compare(root.path(), models);
            for answer in answers.iter().flatten() {
                let is_named = answer.contains(&format!("rank {victim} is lost"))
                    && answer.contains("cannot ");
                assert!(
                    if answer == "ok" { state + 1 == models.len() } else { is_named },
                    "{victim} at {step}: {answer}"
                );
            }
            seen.insert(state);
            if answers[victim].is_some() {
                assert!(step > 0, "no call was intercepted");
                break;
            }
            kills += 1;
        }
    }
    assert_eq!(seen.len(), models.len());
    println!("{kills} kills in {line:?}");
}

const A: (&str, (u32, usize)) = ("aa", (1, 300_000));
const B: (&str, (u32, usize)) = ("a", (2, 300_000));
const C: (&str, (u32, usize)) = ("c", (3, 300_000));

#[test]
#[ignore = "run by `just test-store`"]
fn a_put_that_replaces_a_record() {
    kill_at_every_step(
        Some("put\ta\t4\t300000"),
        &[[A, B].into(), [A, ("a", (4, 300_000))].into()],
    );
}

#[test]
#[ignore = "run by `just test-store`"]
fn a_put_that_evicts_one() {
    let new = ("d", (4, 300_000));
    kill_at_every_step(
        Some("put\td\t4\t300000"),
        &[[A, B, C].into(), [B, C].into(), [B, C, new].into()],
    );
}

#[test]
#[ignore = "run by `just test-store`"]
fn a_truncate_and_a_delete() {
    kill_at_every_step(Some("truncate\taa\ta\t1000"), &[[A, B].into(), [("a", (1, 1000))].into()]);
    kill_at_every_step(Some("delete\taa"), &[[A, B].into(), [B].into()]);
}

#[test]
#[ignore = "run by `just test-store`"]
fn the_forming_of_a_pool() {
    kill_at_every_step(None, &[Model::new()]);
}

#[test]
fn a_full_disk_is_named_and_costs_only_that_put() {
    let root = tempfile::tempdir().unwrap();
    let mut keepers = Keepers::start();
    keepers.succeed(&open(root.path()));
    keepers.succeed("put\taa\t1\t300000");
    for rank in [0, 2] {
        keepers.0[rank].ask("full\t1");
        let words = format!(
            "Storage: cannot put [97, 97]: on rank {rank}, the shard cannot be written: No space"
        );
        for answer in keepers.all("put\taa\t2\t300000") {
            assert!(answer.as_ref().unwrap().starts_with(&words), "{answer:?}");
        }
        keepers.0[rank].ask("full\t0");
    }
    keepers.succeed("put\tc\t3\t300000");
    drop(keepers);
    compare(root.path(), &[[A, C].into()]);
}
