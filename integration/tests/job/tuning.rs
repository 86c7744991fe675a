//! The probe, `allrail tune` and profiles.

use crate::puppets::{ALLRAIL, allrail};
use allrail::{Algorithm, Communicator, ErrorKind, Group, Op, Settings, Transport};
use allrail_integration::{Job, Process, RAILS};
use std::path::PathBuf;

const TWO_RAILS: &str = "127.0.0.2,127.0.0.3";

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }
}

/// A profile of four ranks, with the ring on line 4 and the rails on line 6.
fn profile_text(transport: Transport, ring: &str, groups: &str) -> String {
    let rails = if transport == Transport::Shm { "['shm']," } else { "['lo']," }.repeat(4);
    format!(
        "version = 1\ntransport = '{transport}'\nworld_size = 4\nring = {ring}\ngroups = {groups}\nrails = [{rails}]\n"
    )
}

fn check_calls(world: &Group) {
    let me = world.rank();
    let size = world.size();
    let of = |rank: usize, count: usize| (0..count).map(move |index| (index * 7 + rank) as u64);
    for algorithm in [Algorithm::Auto, Algorithm::Ring, Algorithm::Hierarchical] {
        let group = world.with_algorithm(algorithm);
        for count in [3, 50_001] {
            let own = Vec::from_iter(of(me, count));
            let mut sums = own.clone();
            let mut copy = own.clone();
            let mut all = vec![0; count * size];
            group.all_reduce(&mut sums, Op::Sum).unwrap();
            let sum = |first| first * size as u64 + (0..size as u64).sum::<u64>();
            assert!(sums.into_iter().eq(of(0, count).map(sum)), "{algorithm}");
            group.broadcast(&mut copy, size - 1).unwrap();
            assert!(copy.into_iter().eq(of(size - 1, count)), "{algorithm}");
            group.all_gather(&own, &mut all).unwrap();
            assert!(all.into_iter().eq((0..size).flat_map(|rank| of(rank, count))), "{algorithm}");
        }
    }
}

#[test]
fn the_command_saves_a_profile_that_a_job_runs_with() {
    let folder = Folder::new();
    let path = folder.write("p.toml", "an old profile, which is not read");
    let mut command = allrail(&["tune", "-n", "3", "--transport", "tcp", "-o"]);
    command.arg(&path).env("ALLRAIL_RAILS", TWO_RAILS).env("ALLRAIL_PROFILE", &path);
    let (status, lines, log) = Process::start(&mut command).finish();
    assert!(status.success(), "{log}");
    assert!(lines[2].split_whitespace().take(2).eq(["tcp:127.0.0.3", "3"]), "{lines:?}");
    assert_eq!(std::fs::read_to_string(&path).unwrap().matches("{ ranks").count(), 6);
    assert_eq!(std::fs::read_dir(&folder.0).unwrap().count(), 1);
    Job::new(3)
        .over(Transport::Tcp)
        .with(move |_, settings| settings.rails(TWO_RAILS).profile(&path))
        .run(|world| check_calls(&world));
}

#[test]
fn the_command_refuses_before_it_measures() {
    let folder = Folder::new();
    let refusal = |arguments: &[&str]| {
        let (status, _, log) = Process::start(allrail(arguments).current_dir(&folder.0)).finish();
        assert_eq!(status.code(), Some(1), "{log}");
        log
    };
    assert!(refusal(&["tune", "-o", "no/p.toml"]).starts_with("allrail: cannot write no/p.toml"));
    assert!(refusal(&["tune", "-o", "."]).contains("not a regular file"));
    assert!(refusal(&["tune", "-n", "129", "-o", "p"]).contains("at most 128 ranks"));
    let log = refusal(&["run", "-n", "2", ALLRAIL, "tune", "-o", "no/p.toml"]);
    assert!(log.contains("[0] allrail: cannot write no/p.toml"), "{log}");
}

#[test]
fn all_ranks_get_the_same_profile_and_carry_on() {
    for size in [1, 3] {
        let texts = Job::new(size).run(|world| {
            let text = world.tune().unwrap();
            check_calls(&world);
            text
        });
        assert!(texts.iter().all(|text| *text == texts[0]));
        let pairs = size * (size - 1) / 2;
        assert_eq!(texts[0].matches("{ ranks").count(), pairs);
        assert_eq!(texts[0].matches(r#"rails = ["shm", "shm"]"#).count(), pairs);
        let folder = Folder::new();
        let path = folder.write("p.toml", &texts[0]);
        Job::new(size).with(move |_, own| own.profile(&path)).run(|world| check_calls(&world));
    }
}

#[test]
fn a_job_can_probe_as_it_starts() {
    for transport in RAILS {
        Job::new(4).over(transport).with(|_, settings| settings.probe(true)).run(|world| {
            check_calls(&world);
            check_calls(&world.subgroup(&[0, 1, 2, 3]).unwrap());
        });
    }
}

#[test]
fn an_edited_ring_and_groups_give_right_results() {
    let folder = Folder::new();
    for transport in RAILS {
        for groups in ["[[0, 2], [3, 1]]", "[[1, 2, 3], [0]]", "[[0, 1, 2, 3]]"] {
            let path = folder.write("p.toml", &profile_text(transport, "[2, 0, 3, 1]", groups));
            Job::new(4).over(transport).with(move |_, own| own.profile(&path)).run(|world| {
                check_calls(&world);
                check_calls(&world.split(u64::from(world.rank() > 0), 0).unwrap().unwrap());
            });
        }
    }
}

#[test]
fn the_ring_and_the_groups_decide_what_is_added_first() {
    let folder = Folder::new();
    // The ones are lost unless they are added after the large values have cancelled.
    let sums = |algorithm, ring, groups| {
        let path = folder.write("p.toml", &profile_text(Transport::Shm, ring, groups));
        let job = Job::new(4).over(Transport::Shm).with(move |_, own| own.profile(&path));
        job.run(|world| {
            // Enough for each rank of a ring to start a block.
            let mut values = vec![[1e30f32, 1.0, -1e30, 1.0][world.rank()]; 1 << 16];
            world.with_algorithm(algorithm).all_reduce(&mut values, Op::Sum).unwrap();
            values.into_iter().fold(0.0, f32::max)
        })[0]
    };
    assert_eq!(sums(Algorithm::Hierarchical, "[0, 1, 2, 3]", "[[0, 2], [1, 3]]"), 2.0);
    assert_eq!(sums(Algorithm::Hierarchical, "[0, 1, 2, 3]", "[[0, 1], [2, 3]]"), 0.0);
    assert_eq!(sums(Algorithm::Ring, "[0, 2, 1, 3]", "[[0, 1, 2, 3]]"), 2.0);
    assert_eq!(sums(Algorithm::Ring, "[0, 1, 2, 3]", "[[0, 1, 2, 3]]"), 1.0);
}

#[test]
fn a_profile_that_does_not_fit_is_refused_before_anything_listens() {
    let folder = Folder::new();
    let profile =
        |name, ring| folder.write(name, &profile_text(Transport::Tcp, ring, "[[0, 1, 2, 3]]"));
    let good = profile("good", "[0, 1, 2, 3]");
    let bad = profile("bad", "[0, 1, 1, 3]");
    // A rank that got as far as listening would fail on this port instead.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job::new(4).over(Transport::Tcp);
    let listen = format!("control={}", taken.local_addr().unwrap());
    let usual = || job.settings(1).listen(&listen).profile(&good);
    let refusal = |settings: Settings| Communicator::admit(settings).unwrap_err().to_string();
    for (settings, reason) in [
        (usual(), "cannot listen on"),
        (usual().transport(Transport::Auto), "good, line 2: it is for the transport tcp"),
        (usual().world_size(5), "good, line 3: it is for a world size of 4"),
        (usual().rails(TWO_RAILS), "good, line 6: it is for a rail count of 1, but rank 1 has 2"),
        (usual().rails("127.0.0.2"), "good, line 6: rank 1 has no rail \"lo\""),
        (usual().profile(&bad), "bad, line 4: the ring must be a permutation"),
        (usual().profile(folder.0.path().join("absent")), "cannot read the profile"),
        (usual().profile(folder.0.path()), "not a regular file"),
        (usual().probe(true), "ALLRAIL_PROFILE and ALLRAIL_PROBE are both set"),
        (usual().profile("").probe(true).world_size(129), "at most 128 ranks"),
    ] {
        let error = refusal(settings);
        assert!(error.contains(reason), "{reason}: {error}");
    }
}

#[test]
fn ranks_must_agree_on_the_meaning_of_their_tuning() {
    let folder = Folder::new();
    let text = |ring| profile_text(Transport::Shm, ring, "[[0, 1, 2, 3]]");
    let usual = folder.write("usual", &text("[0, 1, 2, 3]"));
    let retyped = folder.write("retyped", &text("[0,1,2,3] # by hand").replace("shm", "SHM"));
    let other = folder.write("other", &text("[0, 2, 1, 3]"));
    let connect = |odd: PathBuf| {
        Job::new(4).over(Transport::Shm).each(|rank, settings| {
            Communicator::connect(settings.profile(if rank == 2 { &odd } else { &usual })).err()
        })
    };
    assert_eq!(connect(retyped), [None, None, None, None]);
    for error in [other, PathBuf::new()].into_iter().flat_map(connect).map(Option::unwrap) {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
        assert!(error.to_string().contains("ALLRAIL_PROFILE must be the same"), "{error}");
    }
    for outcome in Job::new(2).each(|rank, own| Communicator::connect(own.probe(rank == 0))) {
        assert!(outcome.unwrap_err().to_string().contains("ALLRAIL_PROBE must be the same"));
    }
}
