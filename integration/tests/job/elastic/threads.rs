//! What a program sees of an elastic job.

use allrail::{Elastic, ErrorKind, Handover, Op, Result, Settings, Step};
use allrail_integration::{Job, RAILS};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

fn join(settings: Settings, name: usize, least: usize) -> Elastic {
    Elastic::join(settings.name(name.to_string()).min_size(least)).unwrap()
}

fn next(job: &mut Elastic) -> Step {
    job.next_step(|_| Ok(())).unwrap().unwrap()
}

/// Calls that are large enough to be caught on their way, in the group and in a sub-group.
fn work(step: &Step) -> Result<()> {
    let size = step.size();
    let mark = step.epoch() + step.number() as u32;
    let to = (step.rank() + 1) % size;
    let from = (step.rank() + size - 1) % size;
    let sending = step.queue().send(vec![mark; 700_000], to, 1)?;
    let mut values = vec![mark; 2_000_000];
    step.subgroup(&Vec::from_iter((0..size).rev()))?.all_reduce(&mut values, Op::Sum)?;
    assert!(values.iter().all(|&value| value == mark * size as u32));
    step.receive(&mut values[..700_000], from, 1)?;
    assert!(values[..700_000].iter().all(|&value| value == mark));
    sending.wait()?;
    step.agree("done").require_equal(mark.to_le_bytes())
}

#[test]
fn one_refusal_fails_the_others_calls_and_the_step_comes_again_with_none_of_its_traffic() {
    for rail in RAILS {
        Job::new(3).over(rail).each(|name, settings| {
            let mut job = join(settings, name, 3);
            job.stop_after(6);
            let mut committed = Vec::new();
            let mut old = None::<Step>;
            while let Some(step) = job.next_step(|_| Ok(())).unwrap() {
                if let Some(old) = old.take_if(|old| old.epoch() < step.epoch()) {
                    let late = [
                        old.barrier(),
                        old.named_barrier("x"),
                        old.send(&[1], 0, 1),
                        old.subgroup(&[old.rank()]).map(drop),
                    ];
                    assert!(late.iter().all(|outcome| {
                        outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Regrouped)
                    }));
                }
                let fails = u64::from(step.epoch()) == step.number() + 1;
                let approve = if fails && step.rank() == step.number() as usize % 3 {
                    drop(step.queue().send(vec![0u32; 700_000], (step.rank() + 1) % 3, 1).unwrap());
                    std::thread::sleep(Duration::from_millis(3 * step.number()));
                    false
                } else {
                    let error = work(&step)
                        .err()
                        .map(|error| (error.kind(), error.to_string().ends_with(" up")));
                    assert_eq!(error, fails.then_some((ErrorKind::Regrouped, true)));
                    // Even a member that overlooks its error cannot commit.
                    true
                };
                assert_eq!(job.commit(approve), Ok(!fails));
                committed.extend((!fails).then_some(step.number()));
                old = Some(step);
            }
            assert_eq!(committed, [0, 1, 2, 3, 4, 5]);
            job.close().unwrap();
        });
    }
}

#[test]
fn a_joiner_gets_the_state_at_a_boundary_and_no_step_fails_when_members_come_and_go() {
    let under_way = Barrier::new(2);
    let has_left = AtomicBool::new(false);
    let ends = Job::new(3).each(|name, settings| {
        if name == 2 {
            under_way.wait();
        }
        let mut job = join(settings, name, 2);
        let mut sum = [name as u64 + 100];
        let mut log = vec![name as u8; name];
        let mut sizes = Vec::new();
        loop {
            let share = |state: &Handover| {
                state.share("sum", &mut sum).and_then(|()| state.share_bytes("log", &mut log))
            };
            let Some(step) = job.next_step(share).unwrap() else { break };
            assert_eq!(step.names()[step.rank()], job.name());
            let mut count = [1];
            step.all_reduce(&mut count, Op::Sum).unwrap();
            if name == 0 && step.number() == 2 {
                under_way.wait();
            }
            if step.size() == 3 && step.rank() == 0 {
                job.retire();
            } else if has_left.load(SeqCst) {
                job.stop_after(0);
            }
            assert!(job.commit(true).unwrap());
            sum[0] += count[0];
            log.push(step.size() as u8);
            sizes.push(step.size());
        }
        sizes.dedup();
        (has_left.swap(true, SeqCst), sizes, sum, log)
    });
    let [leaver, mut stayers @ ..] =
        (if ends[0].0 { [1, 0, 2] } else { [0, 1, 2] }).map(|name| &ends[name]);
    stayers.sort_by_key(|end| end.1.len());
    assert_eq!([&leaver.1[..], &stayers[0].1, &stayers[1].1], [&[2, 3][..], &[3, 2], &[2, 3, 2]]);
    assert_eq!((stayers[0].2, &stayers[0].3), (stayers[1].2, &stayers[1].3));
}

#[test]
fn a_newcomer_that_does_not_fit_is_turned_away_and_the_job_goes_on() {
    let under_way = Barrier::new(2);
    let is_done = AtomicBool::new(false);
    Job::new(2).with(|_, settings| settings.world_size(1).max_size(2)).each(|name, settings| {
        if name == 0 {
            let mut job = join(settings, name, 1);
            while let Some(step) =
                job.next_step(|state| state.share("weights", &mut [1f32; 4])).unwrap()
            {
                job.stop_after(if is_done.load(SeqCst) { 0 } else { u64::MAX });
                if job.commit(step.barrier().is_ok()).unwrap() && step.number() == 0 {
                    under_way.wait();
                }
            }
            return job.close().unwrap();
        }
        under_way.wait();
        for (settings, reason) in [
            (settings.clone().strict(true), "it sets ALLRAIL_STRICT to 1, but this job has 0"),
            (settings.clone().max_size(3), "it has 1 to 3 members, but this job has 1 to 2"),
            (settings.clone().min_size(3), "ALLRAIL_MIN_SIZE is 3"),
            (settings.clone().probe(true), "cannot use ALLRAIL_PROFILE or ALLRAIL_PROBE"),
            (
                settings.clone().name("0").startup_timeout(Duration::from_secs(2)),
                "has the name \"0\"",
            ),
        ] {
            let error = Elastic::join(settings).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
        type Share = fn(&Handover) -> Result<()>;
        let shares: [(Share, _); 3] = [
            (
                |state| state.share("weights", &mut [1f32; 5]),
                "where this member has \"weights\" of 5 f32",
            ),
            (|_| Ok(()), "has \"weights\" of 4 f32 elements where this member has no more buffers"),
            (
                |state| state.share("bias", &mut [1f32; 4]).or(Ok(())),
                "where this member has \"bias\"",
            ),
        ];
        for (share, reason) in shares {
            let error = join(settings.clone(), name, 1).next_step(share).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
        is_done.store(true, SeqCst);
    });
}

#[test]
fn a_member_that_never_calls_or_never_votes_is_dropped_at_the_timeout() {
    for (makes_the_call, is_named) in [(false, false), (false, true), (true, false)] {
        let dropped = Barrier::new(3);
        Job::new(3).with(|_, settings| settings.timeout(Duration::from_secs(3))).each(
            |name, settings| {
                let mut job = join(settings, name, 2);
                let mut step = next(&mut job);
                while step.size() < 3 {
                    job.commit(true).unwrap();
                    step = next(&mut job);
                }
                let call = || if is_named { step.named_barrier("x") } else { step.barrier() };
                let outcome = (name != 2 || makes_the_call).then(call);
                if name == 2 {
                    dropped.wait();
                    let error = job.commit(true).unwrap_err().to_string();
                    let reason = if makes_the_call { "never voted" } else { "did not " };
                    return assert!(
                        error.contains("gone on without it") && error.contains(reason),
                        "{error}"
                    );
                }
                assert_eq!(outcome.unwrap().is_ok(), makes_the_call);
                assert_eq!(job.commit(true), Ok(false));
                assert_eq!(next(&mut job).size(), 2);
                dropped.wait();
            },
        );
    }
}

#[test]
fn a_mismatch_or_an_abort_ends_the_whole_job_and_misuse_is_refused() {
    for kind in [ErrorKind::Mismatch, ErrorKind::Aborted] {
        Job::new(2).each(|name, settings| {
            let mut job = join(settings, name, 2);
            assert_eq!(job.commit(true).unwrap_err().kind(), ErrorKind::Invalid);
            let step = next(&mut job);
            assert_eq!(job.next_step(|_| Ok(())).unwrap_err().kind(), ErrorKind::Invalid);
            step.barrier().ok();
            if kind == ErrorKind::Aborted && name == 0 {
                step.abort("enough");
            }
            assert_eq!(step.all_reduce(&mut vec![1; 1 + name], Op::Sum).unwrap_err().kind(), kind);
            assert_eq!(job.commit(false).unwrap_err().kind(), kind);
            assert_eq!(job.close().unwrap_err().kind(), kind);
        });
    }
}

#[test]
fn too_few_members_time_out_with_their_number() {
    let settings = Job::new(3);
    let mut job = join(settings.settings(0).startup_timeout(Duration::from_secs(3)), 0, 2);
    let error = job.next_step(|_| Ok(())).unwrap_err();
    assert_eq!(
        error.to_string(),
        "timed out after 3s of waiting for more members: the job has 1 of at least 2 (ALLRAIL_STARTUP_TIMEOUT)"
    );
}

#[test]
fn one_that_has_a_seat_but_asks_for_no_step_holds_nobody_up_and_has_not_finished() {
    let seated = Barrier::new(2);
    let done = Barrier::new(2);
    Job::new(2).with(|_, settings| settings.world_size(1).max_size(2)).each(|name, settings| {
        let mut job = join(settings, name, 1);
        seated.wait();
        if name == 0 {
            job.stop_after(3);
            while let Some(step) = job.next_step(|_| Ok(())).unwrap() {
                assert_eq!((step.size(), job.commit(true)), (1, Ok(true)));
            }
        }
        done.wait();
        assert!(job.next_step(|_| Ok(())).unwrap().is_none());
        assert_eq!(job.has_finished(), name == 0);
    });
}
