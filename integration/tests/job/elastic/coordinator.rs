//! The coordinator's restarts, and its file.

use super::ElasticJob;
use crate::puppets::allrail;
use allrail_integration::Process;
use rustix::process::Signal;

#[test]
fn it_is_killed_again_and_again_and_finds_who_has_died_meanwhile() {
    let mut elastic_job = ElasticJob::new(2, 3);
    let [mut a, b, c] = ["a", "b", "c"].map(|name| elastic_job.member(name));
    for _ in 0..5 {
        elastic_job.await_size([&a, &b, &c], 3);
        elastic_job.kill_coordinator();
        elastic_job.coordinator = elastic_job.start_coordinator();
    }
    elastic_job.await_size([&a, &b, &c], 3);
    let file = elastic_job.folder.path().join("state");
    let mut rival = elastic_job.command(&[
        "coordinator",
        "--listen",
        "127.0.0.1:0",
        "--state",
        file.to_str().unwrap(),
    ]);
    assert!(rival.finish().2.contains("another coordinator is using it"));
    elastic_job.kill_coordinator();
    a.signal(Signal::KILL);
    elastic_job.finish(&mut a);
    elastic_job.coordinator = elastic_job.start_coordinator();
    elastic_job.await_size([&b, &c], 2);
}

#[test]
fn one_whose_file_is_lost_or_old_refuses_the_members() {
    for (is_lost, reason) in
        [(true, "its state file is lost"), (false, "its state file is out of date")]
    {
        let mut elastic_job = ElasticJob::new(2, 2);
        let file = elastic_job.folder.path().join("state");
        let mut members = ["a", "b"].map(|name| elastic_job.member(name));
        elastic_job.await_size(&members, 2);
        let old = std::fs::read(&file).unwrap();
        let step = |bytes: &[u8]| {
            serde_json::from_slice::<serde_json::Value>(bytes).unwrap()["step"].as_u64().unwrap()
        };
        while step(&std::fs::read(&file).unwrap()) < step(&old) + 2 {
            elastic_job.await_size(&members, 2);
        }
        elastic_job.kill_coordinator();
        if is_lost { std::fs::remove_file(&file) } else { std::fs::write(&file, old) }.unwrap();
        elastic_job.coordinator = elastic_job.start_coordinator();
        for member in &mut members {
            let (succeeded, log) = elastic_job.finish(member);
            assert!(!succeeded && log.contains(reason), "{log}");
        }
    }
}

#[test]
fn it_stops_rather_than_announce_what_it_cannot_save() {
    let mut elastic_job = ElasticJob::new(1, 1);
    let member = elastic_job.member("a");
    elastic_job.await_size([&member], 1);
    let draft = elastic_job.folder.path().join("state.draft");
    while std::fs::create_dir(&draft).is_err() {}
    let (status, _, log) = elastic_job.coordinator.finish();
    assert!(!status.success() && log.contains("cannot write"), "{log}");
    std::fs::remove_dir(draft).unwrap();
    elastic_job.coordinator = elastic_job.start_coordinator();
    assert_eq!(
        elastic_job.coordinator.line(),
        format!("listening on {}", elastic_job.variables[0].1)
    );
    elastic_job.await_size([&member], 1);
}

#[test]
fn a_file_of_version_1_opens_and_any_other_is_refused_and_kept() {
    let mut elastic_job = ElasticJob::new(2, 4);
    elastic_job.kill_coordinator();
    let file = elastic_job.folder.path().join("state");
    for (contents, reason) in
        [("{\"version\": 2}", "it has version 2"), ("{\"version\": 1,", "line 1")]
    {
        std::fs::write(&file, contents).unwrap();
        assert!(elastic_job.start_coordinator().finish().2.contains(reason));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), contents);
    }
    std::fs::write(
        &file,
        include_str!("../../../../crates/actors/coordinator/fixtures/state-1.json"),
    )
    .unwrap();
    elastic_job.coordinator = elastic_job.start_coordinator();
    elastic_job.coordinator.line();
    let roster = elastic_job.command(&["resize"]).finish().1;
    assert!(
        roster[0].ends_with("running, epoch 3, 120 steps committed")
            && roster[2] == "members: b, c",
        "{roster:?}"
    );
}

#[test]
fn one_with_no_file_refuses_an_elastic_job() {
    let mut elastic_job = ElasticJob::new(1, 1);
    let plain = Process::start(&mut allrail(&["coordinator", "--listen", "127.0.0.1:0"]));
    elastic_job.variables[0].1 = plain.line().replace("listening on ", "");
    assert!(
        elastic_job.member("a").finish().2.contains("needs `allrail coordinator --state FILE`")
    );
}
