//! The coordinator's restarts, and its file.

use super::Studio;
use crate::puppets::allrail;
use allrail_integration::Process;
use rustix::process::Signal;

#[test]
fn it_is_killed_again_and_again_and_finds_who_has_died_meanwhile() {
    let mut studio = Studio::new(2, 3);
    let [mut a, b, c] = ["a", "b", "c"].map(|name| studio.member(name));
    for _ in 0..5 {
        studio.await_size([&a, &b, &c], 3);
        studio.kill_coordinator();
        studio.coordinator = studio.start_coordinator();
    }
    studio.await_size([&a, &b, &c], 3);
    let file = studio.folder.path().join("state");
    let mut rival = studio.command(&[
        "coordinator",
        "--listen",
        "127.0.0.1:0",
        "--state",
        file.to_str().unwrap(),
    ]);
    assert!(rival.finish().2.contains("another coordinator is using it"));
    studio.kill_coordinator();
    a.signal(Signal::KILL);
    studio.finish(&mut a);
    studio.coordinator = studio.start_coordinator();
    studio.await_size([&b, &c], 2);
}

#[test]
fn one_whose_file_is_lost_or_old_refuses_the_members() {
    for (is_lost, reason) in
        [(true, "its state file is lost"), (false, "its state file is out of date")]
    {
        let mut studio = Studio::new(2, 2);
        let file = studio.folder.path().join("state");
        let mut members = ["a", "b"].map(|name| studio.member(name));
        studio.await_size(&members, 2);
        let old = std::fs::read(&file).unwrap();
        let step = |bytes: &[u8]| {
            serde_json::from_slice::<serde_json::Value>(bytes).unwrap()["step"].as_u64().unwrap()
        };
        while step(&std::fs::read(&file).unwrap()) < step(&old) + 2 {
            studio.await_size(&members, 2);
        }
        studio.kill_coordinator();
        if is_lost { std::fs::remove_file(&file) } else { std::fs::write(&file, old) }.unwrap();
        studio.coordinator = studio.start_coordinator();
        for member in &mut members {
            let (succeeded, log) = studio.finish(member);
            assert!(!succeeded && log.contains(reason), "{log}");
        }
    }
}

#[test]
fn it_stops_rather_than_announce_what_it_cannot_save() {
    let mut studio = Studio::new(1, 1);
    let member = studio.member("a");
    studio.await_size([&member], 1);
    let draft = studio.folder.path().join("state.draft");
    while std::fs::create_dir(&draft).is_err() {}
    let (status, _, log) = studio.coordinator.finish();
    assert!(!status.success() && log.contains("cannot write"), "{log}");
    std::fs::remove_dir(draft).unwrap();
    studio.coordinator = studio.start_coordinator();
    assert_eq!(studio.coordinator.line(), format!("listening on {}", studio.variables[0].1));
    studio.await_size([&member], 1);
}

#[test]
fn a_file_of_version_1_opens_and_any_other_is_refused_and_kept() {
    let mut studio = Studio::new(2, 4);
    studio.kill_coordinator();
    let file = studio.folder.path().join("state");
    for (contents, reason) in
        [("{\"version\": 2}", "it has version 2"), ("{\"version\": 1,", "line 1")]
    {
        std::fs::write(&file, contents).unwrap();
        assert!(studio.start_coordinator().finish().2.contains(reason));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), contents);
    }
    std::fs::write(
        &file,
        include_str!("../../../../crates/actors/coordinator/fixtures/state-1.json"),
    )
    .unwrap();
    studio.coordinator = studio.start_coordinator();
    studio.coordinator.line();
    let roster = studio.command(&["resize"]).finish().1;
    assert!(
        roster[0].ends_with("running, epoch 3, 120 steps committed")
            && roster[2] == "members: b, c",
        "{roster:?}"
    );
}

#[test]
fn one_with_no_file_refuses_an_elastic_job() {
    let mut studio = Studio::new(1, 1);
    let plain = Process::start(&mut allrail(&["coordinator", "--listen", "127.0.0.1:0"]));
    studio.variables[0].1 = plain.line().replace("listening on ", "");
    assert!(studio.member("a").finish().2.contains("needs `allrail coordinator --state FILE`"));
}
