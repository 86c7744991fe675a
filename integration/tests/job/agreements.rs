//! Agreements, before and after ranks connect.

use allrail::{Communicator, ErrorKind};
use allrail_integration::Job;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

#[test]
fn admitted_ranks_exchange_compare_settle_and_vote_and_so_do_groups() {
    Job::new(3).each(|rank, settings| {
        let admitted = Communicator::admit(settings).unwrap();
        let records = admitted.agree("paths").exchange(vec![rank as u8; rank]).unwrap();
        assert_eq!(records, [&[][..], &[1], &[2, 2]]);
        admitted.agree("model").require_equal("large").unwrap();
        let own = [10 + rank as u64, 20 - rank as u64];
        assert_eq!(admitted.agree("room").minimum(&own).unwrap(), [10, 18]);
        assert!(admitted.agree("start").vote(None).unwrap().passed());

        let world = admitted.connect().unwrap();
        let vote = world
            .subgroup(&[2, 1, 0])
            .unwrap()
            .agree("start")
            .vote((rank == 0).then_some("no disk"));
        let vote = vote.unwrap();
        assert_eq!((vote.passed(), vote.objections()), (false, &[(2, "no disk".into())][..]));
        assert_eq!(world.agree("paths").exchange([7; 64 << 10]).unwrap().len(), 3);
    });
}

#[test]
fn every_rank_gets_the_same_error_which_names_the_odd_one_and_the_group_goes_on() {
    Job::new(3).run(|world| {
        let odd = world.rank() == 1;
        let long = [&[b'a'; 200][..], &[odd.into()]].concat();
        let capacities = [&[4, 4][..], &[4]][usize::from(odd)];
        for (outcome, kind, text) in [
            (
                world.agree("model").require_equal(if odd { "small" } else { "large" }),
                ErrorKind::Mismatch,
                r#"agreement "model" of group world: rank 1 gave "small", ranks 0 and 2 gave "large""#,
            ),
            (world.agree("long").require_equal(long), ErrorKind::Mismatch, "(201 bytes with hash "),
            (world.agree("room").minimum(&[5, u64::from(!odd)]).map(drop), ErrorKind::Invalid, "capacity 1 is zero on rank 1"),
            (world.agree("room").minimum(capacities).map(drop), ErrorKind::Mismatch, "rank 1 gave 1 capacities"),
            (
                if odd { world.agree("x").vote(None).map(drop) } else { world.agree("x").require_equal("") },
                ErrorKind::Mismatch,
                "rank 1 voted, ranks 0 and 2 required equality",
            ),
        ] {
            let error = outcome.unwrap_err();
            assert!((error.kind(), error.ranks()) == (kind, &[1]) && error.to_string().contains(text), "{error:?}");
        }
        assert_eq!(world.agree("big").exchange([0; 65_537]).unwrap_err().kind(), ErrorKind::Limit);
        assert_eq!(world.agree("now").with_timeout(Duration::ZERO).vote(None).unwrap_err().kind(), ErrorKind::Invalid);
        world.barrier().unwrap();
    });
}

#[test]
fn a_vote_returns_to_nobody_before_all_have_voted_and_a_deadline_names_the_missing() {
    let timed_out = Barrier::new(3);
    let has_voted = AtomicBool::new(false);
    Job::new(3).each(|rank, settings| {
        let admitted = Communicator::admit(settings).unwrap();
        let vote = |agreement: allrail::Agreement| agreement.vote((rank == 0).then_some("never"));
        if rank != 2 {
            let error =
                vote(admitted.agree("go").with_timeout(Duration::from_millis(300))).unwrap_err();
            assert!(error.kind() == ErrorKind::Timeout && error.ranks().contains(&2), "{error:?}");
        }
        timed_out.wait();
        has_voted.fetch_or(rank == 2, SeqCst);
        assert!(!vote(admitted.agree("go")).unwrap().passed() && has_voted.load(SeqCst));
        admitted.connect().unwrap();
    });
}
