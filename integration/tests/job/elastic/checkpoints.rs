//! Jobs that outlive all of their members.

use allrail::{Elastic, ErrorKind, Handover, Op, Result, Settings};
use allrail_integration::Job;
use std::path::Path;
use std::time::Duration;

/// A state that shows how many steps it has taken.
#[derive(Debug, PartialEq)]
struct State {
    weights: Vec<f32>,
    log: Vec<u8>,
}

impl State {
    fn after(steps: u8) -> Self {
        Self { weights: vec![steps.into(); 100_000], log: (0..steps).collect() }
    }

    fn share(&mut self, state: &Handover) -> Result<()> {
        state.share("weights", &mut self.weights)?;
        state.share_bytes("log", &mut self.log)
    }
}

enum End {
    Retire(u64),
    Close(u64),
    Finish,
}

/// Takes up to ten steps. Returns the first step's number, and the state if the job has finished.
fn member(settings: Settings, end: &End) -> Result<(Option<u64>, Option<State>)> {
    let mut job = Elastic::join(settings)?;
    job.stop_after(10);
    let mut state = State::after(0);
    let mut first = None;
    while let Some(step) = job.next_step(|handover| state.share(handover))? {
        first.get_or_insert(step.number());
        assert_eq!(state, State::after(step.number() as u8));
        match *end {
            End::Close(number) if step.number() == number => {
                // A member that had yet to get this step would wait for a new partner.
                let _ = step.barrier();
                break;
            }
            End::Retire(number) if step.number() == number => job.retire(),
            _ => {}
        }
        let mut slope = [1.0];
        if job.commit(step.all_reduce(&mut slope, Op::Mean).is_ok())? {
            state.weights.iter_mut().for_each(|weight| *weight += slope[0]);
            state.log.push(step.number() as u8);
        }
    }
    Ok((first, job.has_finished().then_some(state)))
}

fn job(size: usize, folder: &Path) -> Job {
    let folder = folder.to_owned();
    Job::new(size).with(move |_, settings| settings.min_size(size).checkpoints(&folder))
}

#[test]
fn a_job_whose_members_retire_resumes_at_that_step_at_another_size_and_finishes_only_once() {
    let folder = tempfile::tempdir().unwrap();
    let run = |size, end: End| job(size, folder.path()).each(|_, own| member(own, &end).unwrap());
    assert_eq!(run(3, End::Retire(3))[0], (Some(0), None));
    assert_eq!(run(2, End::Finish), [(); 2].map(|()| (Some(4), Some(State::after(10)))));
    assert_eq!(run(1, End::Finish), [(None, Some(State::after(10)))]);
}

#[test]
fn the_same_coordinator_goes_back_to_a_checkpoint_when_it_loses_every_member() {
    let folder = tempfile::tempdir().unwrap();
    let job = job(2, folder.path());
    let run = |end: End| job.each(|_, settings| member(settings, &end).unwrap().0);
    assert_eq!(run(End::Retire(3)), [Some(0); 2]);
    assert_eq!(run(End::Close(8)), [Some(4); 2]);
    assert_eq!(run(End::Finish), [Some(4); 2]);
}

#[test]
fn a_folder_that_cannot_be_written_any_more_ends_no_job_until_its_last_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let job = job(1, &path);
    let settings = job.settings(0).checkpoint_interval(Duration::from_nanos(1));
    let mut member = Elastic::join(settings).unwrap();
    member.stop_after(50);
    for number in 0..50 {
        assert_eq!(member.next_step(|_| Ok(())).unwrap().unwrap().number(), number);
        if number == 0 {
            std::fs::rename(&path, folder.path().join("moved")).unwrap();
        }
        assert_eq!(member.commit(true), Ok(true));
    }
    let error = member.next_step(|_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("step-000000000050.safetensors: No such file"), "{error}");
}

#[test]
fn another_programs_checkpoint_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    member(job(1, folder.path()).settings(0), &End::Retire(0)).unwrap();
    let job = job(1, folder.path());
    let mut other = Elastic::join(job.settings(0)).unwrap();
    let error = other.next_step(|state| state.share("weights", &mut [0f32])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert!(
        error.to_string().ends_with("100000 F32 elements where this member has 1 F32 elements")
    );
    drop(other);
    assert_eq!(member(job.settings(0), &End::Finish).unwrap().0, Some(1));
}
