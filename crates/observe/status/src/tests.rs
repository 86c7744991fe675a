use crate::{FlightRecord, JobSnapshot};
use allrail_proto::{BlockedMessage, Delay, GroupReport, PendingCall, RailReport, RankReport};

/// Four ranks, two on each host, that have finished 412 calls.
fn job() -> JobSnapshot {
    let groups = vec![GroupReport { group: "world".into(), made: 412, finished: 412 }];
    let report = |rank| {
        Some(RankReport { rank, ready: true, groups: groups.clone(), ..RankReport::default() })
    };
    let hosts = ["host-a", "host-a", "host-b", "host-b"].map(String::from).into();
    JobSnapshot { hosts, reports: (0..4).map(report).collect(), ..JobSnapshot::default() }
}

impl JobSnapshot {
    fn rank(&mut self, rank: usize) -> &mut RankReport {
        self.reports[rank].as_mut().unwrap()
    }

    fn wait(&mut self, rank: usize, group: &str, members: &[u32]) -> &mut PendingCall {
        let report = self.rank(rank);
        if group != "world" {
            report.groups.push(GroupReport { group: group.into(), made: 0, finished: 0 });
        }
        let own = report.groups.last_mut().unwrap();
        own.made += 1;
        let group = group.into();
        let operation = "all-reduce".into();
        let members = members.into();
        let call = PendingCall {
            group,
            operation,
            members,
            sequence: own.finished,
            seconds: 41.2,
            awaited: true,
            ..PendingCall::default()
        };
        report.pending.push_mut(call)
    }

    fn says(&self) -> (String, Vec<u32>) {
        (self.verdict().lines.join(". "), self.verdict().culprits)
    }
}

#[test]
fn a_late_rank_is_named_and_so_is_one_that_does_not_answer() {
    let mut job = job();
    assert_eq!(job.says(), ("no call is stalled".into(), vec![]));
    (0..3).for_each(|rank| _ = job.wait(rank, "world", &[0, 1, 2, 3]));
    let late =
        "ranks 0-2 have waited 41 s in call 412 (all-reduce); rank 3 on host-b last finished 411";
    assert_eq!(job.says(), (late.into(), vec![3]));
    job.wait(3, "world", &[0, 1, 2, 3]);
    job.rank(3).rails.push(RailReport {
        name: "tcp:a".into(),
        lost: vec![0, 1],
        ..RailReport::default()
    });
    assert!(
        job.says().0.ends_with(
            "so it waits for data. rank 3 on host-b has lost rail tcp:a to ranks 0 and 1"
        )
    );
    job.reports[0] = None;
    assert!(job.says().0.contains("; rank 0 on host-a does not answer") && job.says().1 == [0]);
}

#[test]
fn waits_are_followed_across_groups_to_their_end_or_round_a_cycle() {
    let mut job = job();
    job.wait(0, "a", &[0, 1]);
    job.wait(1, "b", &[1, 2]);
    assert!(
        job.says().0.contains("rank 1 on host-a went into call 0 of group b (all-reduce) instead")
    );
    assert_eq!(job.says().1, [2]);
    let receive = PendingCall {
        group: "world".into(),
        operation: "receive".into(),
        tag: Some(7),
        needs: vec![1],
        seconds: 5.0,
        ..PendingCall::default()
    };
    job.rank(2).pending.push(receive);
    assert_eq!(job.says().1, [2], "a receive that nobody waits for blocks nothing");
    job.rank(2).pending[0].awaited = true;
    let cycle = "ranks 1 and 2 wait for each other: rank 1 waits in call 0 of group b (all-reduce) for rank 2, \
        and rank 2 waits in a receive from rank 1 with tag 7 for rank 1";
    assert_eq!((&*job.verdict().lines[0], job.says().1), (cycle, vec![1, 2]));
}

#[test]
fn a_slow_rank_is_named_only_if_it_stands_out() {
    let mut job = job();
    for rank in 0..3 {
        job.rank(rank).delays = vec![Delay { rank: 3, seconds: 4.0 }];
        job.rank(rank).window_seconds = 10.0;
    }
    assert!(job.says().0.ends_with("40% of their time waiting for rank 3 on host-b"));
    job.rank(3).delays = vec![Delay { rank: 0, seconds: 9.0 }];
    job.rank(3).window_seconds = 10.0;
    assert!(job.says().1.is_empty());
    for (rank, delays) in [(0, vec![2, 3]), (1, vec![2, 3]), (2, vec![]), (3, vec![])] {
        job.rank(rank).delays =
            delays.into_iter().map(|rank| Delay { rank, seconds: 3.0 }).collect();
    }
    assert!(job.says().0.ends_with("60% of their time waiting for ranks 2 and 3 on host-b"));
}

#[test]
fn a_silent_rank_is_named_though_no_stalled_call_misses_it() {
    let mut job = job();
    job.wait(0, "world", &[]).barrier = Some("save".into());
    job.reports[2] = None;
    let text = "rank 0 has waited 41 s in barrier \"save\". rank 2 on host-b does not answer";
    assert_eq!(job.says(), (text.into(), vec![2]));
    job.rank(0).failure = "rank 1 aborted".into();
    job.rank(0).blamed = vec![1];
    assert_eq!(job.says().1, [1, 2]);
}

#[test]
fn records_of_version_1_open() {
    let snapshot = FlightRecord::read(&[concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures").into()])
        .unwrap()
        .unwrap();
    assert_eq!(snapshot.recorded.as_deref(), Some("SIGTERM"));
    assert!(
        snapshot.says().0.ends_with("in call 2 (barrier); rank 1 on host-b last finished 1"),
        "{:?}",
        snapshot.says()
    );
    assert_eq!(snapshot.reports[1].as_ref().unwrap().finished[0].operation, "all-reduce");
}

#[test]
fn a_message_that_is_slow_is_no_deadlock_and_a_full_inbox_is_named() {
    let message = |operation: &str, peer, tag| PendingCall {
        group: "world".into(),
        operation: operation.into(),
        tag: Some(tag),
        needs: vec![peer],
        seconds: 30.0,
        awaited: true,
        ..PendingCall::default()
    };
    let mut job = job();
    job.rank(0).pending = vec![message("send", 2, 7)];
    job.rank(2).pending = vec![message("receive", 0, 7)];
    let (text, culprits) = job.says();
    assert!(text.ends_with("still on its way") && culprits.is_empty(), "{text}");

    job.rank(2).pending = vec![message("receive", 0, 8)];
    assert!(job.says().0.starts_with("ranks 0 and 2 wait for each other"));
    assert!(!job.says().0.contains("ALLRAIL_INBOX"));
    job.rank(2).crowded_out =
        vec![BlockedMessage { sender: 0, group: "world".into(), tag: 7, bytes: 1 << 30 }];
    assert!(job.says().0.contains("has not asked for (ALLRAIL_INBOX)"));

    // Rank 0's send has returned, and it waits for the reply.
    job.rank(0).pending = vec![message("receive", 2, 9)];
    job.rank(0).sending_to = vec![2];
    assert!(!job.says().0.contains("each other"));
}

#[test]
fn records_of_version_2_open() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/version-2");
    let text = FlightRecord::read(&[folder.into()]).unwrap().unwrap().says().0;
    assert!(
        text.contains("in a send to rank 1 with tag 0") && text.contains("ALLRAIL_INBOX"),
        "{text}"
    );
}

#[test]
fn records_of_version_3_open_with_the_names_of_elastic_members() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/version-3");
    let text = FlightRecord::read(&[folder.into()]).unwrap().unwrap().says().0;
    assert!(text.starts_with("worker-0 has waited"), "{text}");
    assert!(text.ends_with("worker-1 on host-a left no record"), "{text}");
}
