//! Members that are killed, frozen and told to leave.

use super::ElasticJob;
use allrail_integration::Process;
use rustix::process::Signal;
use std::collections::BTreeSet;
use std::time::Duration;

/// The inodes of its shared-memory links.
fn rings(member: &Process) -> BTreeSet<String> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", member.id())).unwrap();
    maps.lines()
        .filter(|line| line.contains("memfd:"))
        .map(|line| line.split_whitespace().nth(4).unwrap().into())
        .collect()
}

#[test]
fn survivors_keep_their_links_and_wait_below_the_minimum() {
    let mut elastic_job = ElasticJob::new(2, 3);
    let [mut a, b, mut c] = ["a", "b", "c"].map(|name| elastic_job.member(name));
    elastic_job.await_size([&a, &b, &c], 3);
    let shared = &rings(&b) & &rings(&c);
    a.signal(Signal::KILL);
    elastic_job.finish(&mut a);
    elastic_job.await_size([&b, &c], 2);
    assert!(!shared.is_empty() && rings(&b) == shared, "{shared:?} {:?}", rings(&b));
    let line = elastic_job.coordinator.logged("is lost");
    assert!(line.contains(": a is lost: ") && !line.contains("rank"), "{line}");

    c.signal(Signal::KILL);
    elastic_job.finish(&mut c);
    b.logged("b is waiting for more members: the job has 1 of at least 2");
    let a = elastic_job.member("a");
    elastic_job.await_size([&a, &b], 2);
}

#[test]
fn sigterm_and_a_new_target_cost_no_failed_step() {
    let mut elastic_job = ElasticJob::new(1, 4);
    let mut members = Vec::new();
    for name in ["a", "b", "c", "d"] {
        members.push(elastic_job.member(name));
        elastic_job.await_size(&members, members.len());
    }
    members[0].signal(Signal::TERM);
    assert!(elastic_job.finish(&mut members[0]).0);
    assert!(
        elastic_job.command(&["resize", "5"]).finish().2.contains("must be between 1 and 4, not 5")
    );
    assert_eq!(
        elastic_job.command(&["resize", "2"]).finish().1[1],
        "size 3, with a target of 2 between 1 and 4"
    );
    assert!(elastic_job.finish(&mut members[3]).0);
    elastic_job.await_size(&members[1..3], 2);

    let mut spare = elastic_job.member("e");
    spare.logged("e is waiting for a step boundary at which the job has room");
    assert_eq!(elastic_job.command(&["resize"]).finish().1[2..], ["members: b, c", "waiting: e"]);
    // The last that has the state hands it over before it goes.
    members[1..3].iter().for_each(|member| member.signal(Signal::TERM));
    elastic_job.await_size([&spare], 1);
    spare.signal(Signal::TERM);
    assert!(
        elastic_job.finish(&mut spare).0
            && members[1..3].iter_mut().all(|member| elastic_job.finish(member).0)
    );
    let log = elastic_job.coordinator.log();
    assert!(
        log.iter().filter(|line| line.contains("epoch")).all(|line| line.matches(':').count() == 1),
        "{log:#?}"
    );
}

#[test]
fn a_frozen_member_is_dropped_and_fenced_off_when_it_thaws() {
    for transport in ["shm", "tcp"] {
        let mut elastic_job = ElasticJob::new(2, 3);
        elastic_job.variables.extend([
            ("ALLRAIL_HEARTBEAT_TIMEOUT", "6s".into()),
            ("ALLRAIL_TRANSPORT", transport.into()),
        ]);
        let [mut a, b, c] = ["a", "b", "c"].map(|name| elastic_job.member(name));
        elastic_job.await_size([&a, &b, &c], 3);
        let job = elastic_job.command(&["resize"]).line()[4..20].to_owned();
        a.signal(Signal::STOP);
        elastic_job.await_size([&b, &c], 2);
        let status = elastic_job.command(&["status", "--job", &job]).finish().1;
        assert!(
            status[0].contains(": 2 members, epoch ") && status[1].contains("no call is stalled"),
            "{status:#?}"
        );
        // Its seat and its name go to another.
        let successor = elastic_job.member("a");
        elastic_job.await_size([&b, &c, &successor], 3);
        a.signal(Signal::CONT);
        let (succeeded, log) = elastic_job.finish(&mut a);
        assert!(!succeeded && log.contains("the job has gone on without it"), "{log}");
        elastic_job.await_size([&b, &c, &successor], 3);
    }
}

#[test]
fn the_job_fails_when_all_who_have_its_state_are_lost() {
    let mut elastic_job = ElasticJob::new(1, 2);
    let a = elastic_job.member("a");
    elastic_job.await_size([&a], 1);
    elastic_job.command(&["resize", "1"]).finish();
    let mut spare = elastic_job.member("b");
    spare.logged("waiting");
    a.signal(Signal::KILL);
    assert!(
        elastic_job.finish(&mut spare).1.contains("no member is left that has the state of step")
    );
    assert!(elastic_job.member("c").finish().2.contains("a new job needs another ALLRAIL_JOB"));
    elastic_job.variables.push(("ALLRAIL_JOB", "next".into()));
    assert!(elastic_job.member("d").line().starts_with("step 0 on 1 members"));
}

/// `SEED=n` picks other victims and moments.
#[test]
#[ignore = "takes a minute: run `just test-elastic`"]
fn a_hundred_kills_and_joins_lose_and_repeat_no_step() {
    let mut rng =
        fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()));
    let mut elastic_job = ElasticJob::new(2, 6);
    let transports = ["auto", "tcp"].map(|transport| ("ALLRAIL_TRANSPORT", transport.to_owned()));
    let mut members = Vec::new();
    let mut names = (0..).map(|number| format!("m{number}"));
    // They come in one by one, so the first in this list is rank 0.
    let mut kills = 0;
    let mut of_rank_0 = 0;
    while kills < 100 {
        while members.len() < 4 {
            elastic_job.variables.push(rng.choice(transports.clone()).unwrap());
            members.push(elastic_job.member(&names.next().unwrap()));
            if members.len() > 1 {
                elastic_job.await_size(&members, members.len());
            }
        }
        // Others die while this one takes its seat, connects or gets the state.
        let mut newcomer = elastic_job.member(&names.next().unwrap());
        for _ in 0..rng.usize(1..=2) {
            std::thread::sleep(Duration::from_micros(rng.u64(..80_000)));
            let place = rng.usize(..members.len());
            let mut victim = members.remove(place);
            victim.signal(Signal::KILL);
            assert!(!elastic_job.finish(&mut victim).1.contains("Error"));
            kills += 1;
            of_rank_0 += u32::from(place == 0);
            if rng.u32(..8) == 0 {
                elastic_job.kill_coordinator();
                elastic_job.coordinator = elastic_job.start_coordinator();
            }
        }
        if rng.u32(..4) == 0 {
            newcomer.signal(Signal::KILL);
            elastic_job.finish(&mut newcomer);
        } else {
            members.push(newcomer);
        }
        elastic_job.await_size(&members, members.len());
    }
    members.iter().for_each(|member| member.signal(Signal::TERM));
    assert!(members.iter_mut().all(|member| elastic_job.finish(member).0));
    let steps = &elastic_job.history.steps;
    println!("{kills} kills, {of_rank_0} of the oldest, and {} steps", steps.len());
    assert!(of_rank_0 >= 10 && steps.keys().copied().eq(0..steps.len() as u64));
}
