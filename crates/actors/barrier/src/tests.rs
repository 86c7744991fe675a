use crate::state::{Action, BarrierCall, BarrierState, News, RoundId};
use allrail_types::GroupId;
use std::time::Duration;

const NOW: Duration = Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);

fn round(generation: u64) -> RoundId {
    RoundId { group: GroupId::WORLD, name: "save".into(), generation }
}

fn barrier_call(value: Vec<u8>) -> BarrierCall {
    let members = vec![2, 0, 1];
    let name = "save".into();
    BarrierCall { group: GroupId::WORLD, epoch: 1, members, name, value, timeout: Some(SECOND) }
}

fn arrival(member: u32, value: &[u8]) -> News {
    News { values: vec![(member, value.into())], ..News::default() }
}

fn deliver(state: &mut BarrierState<()>, generation: u64, member: u32) {
    if let Some(news) = state.news_for(&round(generation), member) {
        state.delivered(&round(generation), member, (&news, None), NOW);
    }
}

/// Member 0 waits with members 1 and 2, who both hear of it.
fn wait(state: &mut BarrierState<()>, generation: u64) {
    state.wait(barrier_call(Vec::new()), (), NOW);
    (1..3).for_each(|member| deliver(state, generation, member));
}

fn outcome(state: &mut BarrierState<()>) -> Option<Result<(), String>> {
    state.actions.drain(..).find_map(|action| match action {
        Action::Finish((), outcome) => Some(outcome.map(drop).map_err(|error| error.to_string())),
        Action::Announce(..) | Action::Report(..) => None,
    })
}

#[test]
fn repeats_and_strangers_do_not_count() {
    let mut state = BarrierState::new(0, 4);
    wait(&mut state, 0);
    for member in [1, 1, 3, 99] {
        state.arrive(&round(0), arrival(member, &[]), NOW).unwrap();
    }
    assert_eq!(outcome(&mut state), None);
    state.arrive(&round(0), arrival(2, &[]), NOW).unwrap();
    assert_eq!(outcome(&mut state), Some(Ok(())));
}

#[test]
fn early_arrivals_are_kept_past_ones_ignored_and_rounds_freed() {
    let mut state = BarrierState::new(0, 3);
    wait(&mut state, 0);
    for (generation, member) in [(0, 1), (1, 1), (7, 1), (0, 2), (0, 2)] {
        state.arrive(&round(generation), arrival(member, &[]), NOW).unwrap();
    }
    assert_eq!(outcome(&mut state), Some(Ok(())));
    wait(&mut state, 1);
    assert_eq!(outcome(&mut state), None);
    state.arrive(&round(1), arrival(2, &[]), NOW).unwrap();
    assert_eq!(outcome(&mut state), Some(Ok(())));
    assert!(state.rounds.is_empty());
}

#[test]
fn a_timeout_names_the_missing_and_the_wait_can_be_repeated() {
    let mut state = BarrierState::new(0, 3);
    state.arrive(&round(0), arrival(1, &[]), NOW).unwrap();
    wait(&mut state, 0);
    state.tick(SECOND);
    let expected = r#"barrier "save" of group world timed out after 1s: rank 2 did not arrive"#;
    assert_eq!(outcome(&mut state), Some(Err(expected.into())));
    state.arrive(&round(0), arrival(2, &[]), NOW).unwrap();
    wait(&mut state, 0);
    assert_eq!(outcome(&mut state), Some(Ok(())));
}

#[test]
fn arrivals_for_a_dropped_group_are_not_kept() {
    let mut state = BarrierState::<()>::new(0, 3);
    state.arrive(&round(0), arrival(1, &[]), NOW).unwrap();
    state.forget(GroupId::WORLD);
    state.arrive(&round(0), arrival(2, &[]), NOW).unwrap();
    assert!(state.rounds.is_empty());
}

#[test]
fn only_a_leaver_that_is_missing_fails_the_wait() {
    let mut state = BarrierState::new(0, 3);
    wait(&mut state, 0);
    state.arrive(&round(0), arrival(1, &[]), NOW).unwrap();
    state.left(1, NOW);
    assert_eq!(outcome(&mut state), None);
    state.left(2, NOW);
    assert!(outcome(&mut state).unwrap().unwrap_err().starts_with("rank 2 has left"));
}

#[test]
fn values_come_back_by_rank_and_each_members_first_stands() {
    let mut state = BarrierState::new(0, 3);
    state.wait(barrier_call(vec![0]), (), NOW);
    state.tick(SECOND);
    state.actions.clear();
    state.wait(barrier_call(vec![9]), (), NOW);
    assert!(outcome(&mut state).unwrap().unwrap_err().contains("with another value"));
    state.wait(barrier_call(vec![0]), (), NOW);
    for (member, value) in [(1, 1), (1, 9), (2, 2)] {
        deliver(&mut state, 0, member);
        state.arrive(&round(0), arrival(member, &[value]), NOW).unwrap();
    }
    assert_eq!(
        state.actions.pop_back(),
        Some(Action::Finish((), Ok(vec![vec![2], vec![0], vec![1]])))
    );
}
