//! Admission and start-up.

use crate::puppets::{JobEnvironment, all_do, all_say, ask_all, tell_all};
use allrail::{Communicator, ErrorKind};
use allrail_grpc::Access;
use allrail_integration::Job;
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Contact, Hello, MemberMessage, member_message};
use allrail_wire::Token;
use futures_util::{StreamExt, stream};
use rustix::process::Signal;

#[test]
fn ranks_may_start_before_the_coordinator_and_the_log_tells_the_story() {
    let environment = JobEnvironment::new(3);
    let mut ranks = vec![environment.rank(2), environment.rank(1)];
    tell_all(&mut ranks, "connect");
    ranks[0].logged("admit: rank 2 is waiting for the coordinator at");
    ranks.push(environment.rank(0));
    ranks[2].tell("connect");
    all_say(&ranks, "ok");
    for line in [
        "admit: 3 ranks in",
        "discover: 1 host in",
        "agree:",
        "connect: 3 links in",
        "rails: shm (3 links)",
    ] {
        ranks[2].logged(line);
    }
    all_do(&mut ranks, "reduce 1000 2");
}

#[test]
fn admission_and_connection_can_be_apart_for_longer_than_a_heartbeat_timeout() {
    let mut ranks = JobEnvironment::new(2).set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s").ranks();
    all_do(&mut ranks, "admit");
    ranks[0].tell("connect");
    ranks[0].logged("discover: rank 0 is waiting for rank 1");
    assert_eq!(ranks[1].ask("connect"), "ok");
    assert_eq!(ranks[0].line(), "ok");
}

#[test]
fn a_timeout_names_the_ranks_that_never_came() {
    let environment = JobEnvironment::new(5).set("ALLRAIL_STARTUP_TIMEOUT", "2s");
    let mut ranks = [environment.rank(0), environment.rank(1)];
    let error = "Timeout [2, 3, 4] start-up timed out after 2s: ranks 2-4 never came";
    ask_all(&mut ranks, "connect", error);
}

#[test]
fn a_missing_coordinator_is_named() {
    let environment = JobEnvironment::new(2).set("ALLRAIL_STARTUP_TIMEOUT", "300ms");
    let answer = environment.rank(1).ask("connect");
    assert!(
        answer.starts_with("Timeout")
            && answer.contains(environment.get("ALLRAIL_COORDINATOR"))
            && answer.contains("refused"),
        "{answer}"
    );
}

#[test]
fn a_refused_process_is_told_why_and_harms_nobody() {
    let environment = JobEnvironment::new(2);
    let mut first = environment.rank(0);
    first.tell("connect");
    let refusal = |environment: &JobEnvironment, rank, reason| {
        let answer = environment.rank(rank).ask("connect");
        assert!(answer.starts_with("Refused") && answer.contains(reason), "{answer}");
    };
    refusal(&environment.set("ALLRAIL_TOKEN", "other"), 1, "the token is wrong");
    refusal(
        &environment.set("ALLRAIL_WORLD_SIZE", 3),
        1,
        "it has world size 3, but this job has 2",
    );
    refusal(&environment.set("ALLRAIL_JOB", "other"), 1, r#"it belongs to job "other""#);
    first.logged("waiting for rank 1");
    refusal(&environment, 0, "rank 0 was given twice");
    let mut ranks = [first, environment.rank(1)];
    ranks[1].tell("connect");
    all_say(&ranks, "ok");
    refusal(&environment, 1, "the group is full");
    all_do(&mut ranks, "reduce 10 2");
}

#[tokio::test]
async fn what_only_another_client_could_send_is_refused_too() {
    let job = Job::new(3);
    let mut streams = Vec::new();
    let mut join = async |hello| {
        let mut client = CoordinatorClient::new(allrail_grpc::connect(
            vec![job.address],
            &Access { token: Token::new(Job::TOKEN), tls: None },
            None,
        ));
        let messages =
            stream::iter([MemberMessage { body: Some(member_message::Body::Hello(hello)) }])
                .chain(stream::pending());
        let mut replies = client.join(messages).await.unwrap().into_inner();
        let refusal = replies.message().await.err().map(|status| status.message().to_owned());
        streams.push(replies);
        refusal.unwrap_or_default()
    };
    let contact = |incarnation| {
        Some(Contact { incarnation, address: job.address.to_string(), ..Contact::default() })
    };
    let hello = Hello {
        protocol_version: allrail_wire::PROTOCOL_VERSION,
        world_size: 3,
        contact: contact(1),
        heartbeat_timeout_ms: 600_000,
        ..Hello::default()
    };
    assert!(
        join(Hello { protocol_version: 7, ..hello.clone() }).await.contains("protocol version 7")
    );
    assert!(join(Hello { world_size: 0, ..hello.clone() }).await.contains("a world of 0"));
    assert_eq!(join(hello.clone()).await, "");
    assert!(join(hello.clone()).await.contains("already has a stream"));
    assert!(
        join(Hello { rank: 1, contact: contact(2), ..hello })
            .await
            .contains("was given twice: rank 0 has it")
    );
}

#[test]
fn settings_that_must_match_are_compared() {
    let job =
        Job::new(3).with(|rank, settings| settings.memory(if rank == 1 { 1024 } else { 2048 }));
    for error in job.each(|_, settings| Communicator::connect(settings).unwrap_err()) {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[1][..]));
        assert_eq!(
            error.to_string(),
            "ALLRAIL_MEMORY must be the same on all ranks: rank 1 set 1024, ranks 0 and 2 set 2048"
        );
    }
}

#[test]
fn a_rank_that_goes_after_admission_is_named() {
    let errors = Job::new(2).each(|rank, settings| {
        let admitted = Communicator::admit(settings).unwrap();
        (rank == 0).then(|| admitted.connect().unwrap_err().to_string())
    });
    assert_eq!(errors[0].as_deref(), Some("rank 1 has left, but start-up needs it"));

    let mut ranks = JobEnvironment::new(3).ranks();
    all_do(&mut ranks, "admit");
    ranks.pop().unwrap().signal(Signal::KILL);
    ask_all(&mut ranks, "connect", "RankLost [2]");
}
