//! `allrail status`, the verdict in the log, and flight records.

use crate::puppets::{JobEnvironment, all_do, all_say, allrail, tell_all};
use allrail_integration::{Process, TEST_TIMEOUT};
use rustix::process::Signal;
use serde_json::Value;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Instant;

/// Returns the id of the job of `rank`, and the path of its job file. Other tests run jobs at the
/// same time, so each test must select its own.
fn job_of(rank: &Process) -> (String, PathBuf) {
    let folder =
        PathBuf::from(format!("/tmp/allrail-{}/jobs", rustix::process::geteuid().as_raw()));
    let mut names =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let name = names.find(|name| name.starts_with(&format!("{}-", rank.id()))).unwrap();
    (name.split('-').nth(1).unwrap().into(), folder.join(name))
}

#[track_caller]
fn status(arguments: &[&str]) -> String {
    let (status, lines, log) =
        Process::start(allrail(&["status"]).args(arguments).env_remove("ALLRAIL_TOKEN")).finish();
    assert!(status.success(), "{log}");
    lines.join("\n")
}

/// Runs `allrail status` until the verdict contains `text`.
#[track_caller]
fn verdict(job: &str, text: &str) -> Value {
    let start = Instant::now();
    loop {
        let answer: Value = serde_json::from_str(&status(&["--json", "--job", job])).unwrap();
        if answer["verdict"].to_string().contains(text) {
            return answer;
        }
        assert!(start.elapsed() < TEST_TIMEOUT, "{answer}");
    }
}

#[test]
fn a_send_that_waits_for_a_full_inbox_names_the_setting() {
    let mut ranks = JobEnvironment::new(2).set("ALLRAIL_INBOX", "1M").connected();
    ranks[0].tell("send 5000000 1");
    verdict(&job_of(&ranks[0]).0, "has not asked for (ALLRAIL_INBOX)");
    assert_eq!([ranks[1].ask("receive 5000000 0"), ranks[0].line()], ["ok"; 2]);
}

#[test]
fn a_late_rank_is_named_by_status_and_once_in_the_log() {
    let mut ranks = JobEnvironment::new(4).set("ALLRAIL_STALL_WARNING", "1s").connected();
    let (job, file) = job_of(&ranks[1]);
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    all_do(&mut ranks, "reduce 1000 412");
    verdict(&job, "no call is stalled");
    tell_all(&mut ranks[..3], "reduce 1000 1");
    let answer = verdict(&job, "ranks 0-2 have waited");
    assert!(answer["verdict"][0].as_str().unwrap().ends_with(" last finished 411"), "{answer}");
    assert_eq!(
        (&answer["culprits"], &answer["ranks"][3]["pid"]),
        (&vec![3].into(), &ranks[3].id().into())
    );
    let table = status(&["--job", &job[..12]]);
    for part in ["4 ranks, epoch", "all-reduce 411,", "call 412 (all-reduce) for ", "shm", "MB/s"] {
        assert!(table.contains(part), "{table}");
    }
    let mut log = Vec::new();
    // Wait until even the last rank would have had its turn to log.
    while verdict(&job, "")["ranks"][0]["pending"][0]["seconds"].as_f64() < Some(4.0)
        || log.is_empty()
    {
        log.extend(ranks.iter().flat_map(Process::log).filter(|line| line.contains("waited")));
    }
    ranks[3].tell("reduce 1000 1");
    all_say(&ranks, "ok");
    verdict(&job, "of their time waiting for rank 3");
    let mut watch = Process::start(&mut allrail(&["status", "--watch", "--json", "--job", &job]));
    assert!([watch.line(), watch.line()].iter().all(|line| line.contains(&job)));
    all_do(&mut ranks, "close");
    assert!(watch.finish().0.success() && !file.exists());
    log.extend(ranks.iter().flat_map(Process::log).filter(|line| line.contains("waited")));
    assert!(log.len() == 1 && log[0].ends_with("last finished 411"), "{log:?}");
}

#[test]
fn it_answers_when_rank_0_and_its_coordinator_are_frozen() {
    let mut ranks = JobEnvironment::new(3).connected();
    let job = job_of(&ranks[0]).0;
    ranks[0].signal(Signal::STOP);
    tell_all(&mut ranks[1..], "named loaded");
    let answer = verdict(&job, "ranks 1 and 2 have waited");
    let line = answer["verdict"][0].as_str().unwrap();
    assert!(
        line.contains("in barrier \"loaded\"; rank 0 on ") && line.ends_with("does not answer"),
        "{line}"
    );
}

#[test]
fn ranks_that_wait_for_each_other_are_recognised_and_so_are_their_records_after_sigterm() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().join("records");
    let mut ranks = JobEnvironment::new(2).set("ALLRAIL_RECORDS", folder.display()).connected();
    (0..2).for_each(|rank| ranks[rank].tell(&format!("barrier-in {rank}")));
    let cycle = "ranks 0 and 1 wait for each other: rank 0 waits in call 0 of group ";
    verdict(&job_of(&ranks[0]).0, cycle);
    // The second rank writes its record either on the signal or on losing the first rank.
    ranks.iter().for_each(|rank| rank.signal(Signal::TERM));
    assert_eq!(ranks[0].finish().0.signal(), Some(Signal::TERM.as_raw()));
    ranks[1].finish();
    let text = status(&[folder.to_str().unwrap()]);
    assert!(text.contains("flight records written at SIGTERM") && text.contains(cycle), "{text}");
}

#[test]
fn a_flight_record_has_every_short_call_newest_first() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().join("records");
    let mut ranks = JobEnvironment::new(2).set("ALLRAIL_RECORDS", folder.display()).connected();
    let job = job_of(&ranks[0]).0;
    all_do(&mut ranks, "reduce 2 5000");
    ranks[0].signal(Signal::TERM);
    ranks[0].finish();
    let text = std::fs::read(folder.join(job).join("rank-0.json")).unwrap();
    let record: Value = serde_json::from_slice(&text).unwrap();
    let finished = record["report"]["finished"].as_array().unwrap();
    let sequences = Vec::from_iter(finished.iter().map(|call| call["sequence"].as_u64().unwrap()));
    assert!(!sequences.is_empty());
    assert_eq!(sequences, Vec::from_iter((0..5000).rev().take(sequences.len())));
}

#[test]
fn a_job_that_has_failed_is_explained_from_its_records_with_no_path() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().join("records");
    let mut ranks = JobEnvironment::new(3).set("ALLRAIL_RECORDS", folder.display()).connected();
    let job = job_of(&ranks[0]).0;
    tell_all(&mut ranks[..2], "barrier");
    verdict(&job, "ranks 0 and 1 have waited");
    ranks[2].signal(Signal::KILL);
    all_say(&ranks[..2], "RankLost [2]");
    drop(ranks);
    let status = |arguments: &[&str]| {
        Process::start(allrail(arguments).env("ALLRAIL_RECORDS", &folder)).finish()
    };
    let text = status(&["status", "--job", &job]).1.join("\n");
    assert!(
        text.contains("the job has failed: rank 2 is lost") && text.contains("left no record"),
        "{text}"
    );

    let record = folder.join(&job).join("rank-0.json");
    for (contents, reason) in
        [("{\"version\": 99}", "it has version 99"), ("{\"version\": 1, ", "line 1 column")]
    {
        std::fs::write(&record, contents).unwrap();
        let error = status(&["status", record.to_str().unwrap()]).2;
        assert!(error.contains("rank-0.json") && error.contains(reason), "{error}");
    }
    assert!(status(&["status", "--job", "none"]).2.contains("no such job"));
}
