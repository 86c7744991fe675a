//! Steps that members apply before the coordinator has recorded them.

use super::ElasticJob;
use allrail::unstable::commit_early;
use allrail::{Elastic, Op, Progress, Settings};
use allrail_integration::{Job, RAILS};
use rustix::process::Signal;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

#[test]
fn a_member_runs_one_step_ahead_of_a_stopped_coordinator_and_no_further() {
    let job = ElasticJob::new(1, 1);
    let settings = Settings::new().coordinator(&job.variables[0].1).token("test").max_size(1);
    let mut member = Elastic::join(settings.progress(Progress::Off)).unwrap();
    member.next_step(|_| Ok(())).unwrap();
    job.coordinator.signal(Signal::STOP);
    assert_eq!(commit_early(&mut member, true), Ok(true));
    assert_eq!(member.next_step(|_| Ok(())).unwrap().unwrap().number(), 1);
    let has_continued = AtomicBool::new(false);
    let coordinator = rustix::process::Pid::from_raw(job.coordinator.id() as i32).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            has_continued.store(true, SeqCst);
            rustix::process::kill_process(coordinator, Signal::CONT).unwrap();
        });
        assert_eq!(commit_early(&mut member, true), Ok(true));
        assert!(has_continued.load(SeqCst));
    });
}

/// A member that refuses a step ends the epoch while the others may still be committing the one
/// before, so some are ahead of the coordinator and some are in doubt.
#[test]
fn all_members_apply_the_same_steps_wherever_an_epoch_ends() {
    for rail in RAILS {
        let ends = Job::new(4).over(rail).each(|name, settings| {
            let mut job = Elastic::join(settings.min_size(4)).unwrap();
            job.stop_after(100);
            let mut applied = Vec::new();
            while let Some(step) = job.next_step(|_| Ok(())).unwrap() {
                assert_eq!(step.number(), applied.len() as u64);
                let is_due = u64::from(step.epoch()) * 2 == step.number();
                let refuses = is_due && step.epoch() as usize % 4 == name;
                let mut epochs = [step.epoch()];
                let approve = !refuses && step.all_reduce(&mut epochs, Op::Sum).is_ok();
                if commit_early(&mut job, approve).unwrap() {
                    applied.push(epochs[0]);
                }
            }
            applied
        });
        assert_eq!(ends[0].len(), 100);
        assert!(ends.iter().all(|applied| *applied == ends[0]));
    }
}

#[test]
fn no_step_fails_when_a_member_joins_and_every_member_sends_it_a_part_of_the_state() {
    let committed = AtomicU64::new(0);
    let states = Job::new(4).each(|name, settings| {
        while name == 3 && committed.load(SeqCst) < 10 {
            std::thread::yield_now();
        }
        let mut job = Elastic::join(settings.min_size(3)).unwrap();
        let mut state = vec![9u8; 3 << 20];
        while let Some(step) = job.next_step(|own| own.share("state", &mut state)).unwrap() {
            if step.size() == 4 {
                job.stop_after(0);
            } else {
                // Against the rules, so that the new member's state shows who has sent what.
                state.fill(step.rank() as u8);
            }
            assert_eq!(commit_early(&mut job, true), Ok(true));
            committed.fetch_add(1, SeqCst);
        }
        state
    });
    assert!(states[3] == [0, 1, 2].map(|rank| vec![rank; 1 << 20]).concat());
}
