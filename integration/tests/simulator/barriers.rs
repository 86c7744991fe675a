//! Named barriers and agreements in groups that relay arrivals, with messages in any order.

use crate::SeedGuard;
use allrail_barrier::{Action, BarrierCall, BarrierState, RoundId};
use allrail_types::{ErrorKind, GroupId, Result};
use fastrand::Rng;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(500);

struct Group {
    states: Vec<BarrierState<()>>,
    /// The members in the order of their ranks.
    members: Vec<u32>,
    /// The calls that are to be made: from whom, to whom and about what.
    calls: Vec<(u32, u32, RoundId)>,
    outcomes: Vec<Option<Result<Vec<Vec<u8>>>>>,
    /// The members that make and answer no call.
    is_frozen: Vec<bool>,
    /// Whether a member leaves the job as soon as its wait has ended.
    leaves_at_once: bool,
    value_bytes: usize,
    messages: usize,
    now: Duration,
    rng: Rng,
}

impl Group {
    fn new(seed: u64, size: u32, radix: Option<usize>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut members = Vec::from_iter(0..size);
        rng.shuffle(&mut members);
        let state = |member| {
            let mut state = BarrierState::new(member, size);
            state.radix = radix.unwrap_or(state.radix);
            state
        };
        Self {
            states: (0..size).map(state).collect(),
            members,
            calls: Vec::new(),
            outcomes: vec![None; size as usize],
            is_frozen: vec![false; size as usize],
            leaves_at_once: false,
            value_bytes: 2,
            messages: 0,
            now: Duration::ZERO,
            rng,
        }
    }

    fn small(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::new(seed, rng.u32(2..40), Some(rng.usize(2..6)))
    }

    fn value(&self, member: u32) -> Vec<u8> {
        member.to_le_bytes().into_iter().cycle().take(self.value_bytes).collect()
    }

    fn enter(&mut self, member: u32) {
        let call = BarrierCall {
            group: GroupId::WORLD,
            epoch: 1,
            members: self.members.clone(),
            name: "step".into(),
            value: self.value(member),
            timeout: Some(TIMEOUT),
        };
        self.outcomes[member as usize] = None;
        self.states[member as usize].wait(call, (), self.now);
        self.act(member);
    }

    /// Has these members arrive in a random order, and makes calls meanwhile.
    fn enter_all(&mut self, members: &[u32]) {
        let mut members = members.to_vec();
        self.rng.shuffle(&mut members);
        for member in members {
            self.enter(member);
            (0..self.rng.u32(..8)).for_each(|_| _ = self.call());
        }
    }

    fn act(&mut self, member: u32) {
        while let Some(action) = self.states[member as usize].actions.pop_front() {
            match action {
                Action::Announce(id, callees) => self
                    .calls
                    .extend(callees.into_iter().map(|callee| (member, callee, id.clone()))),
                Action::Finish((), outcome) => {
                    self.outcomes[member as usize] = Some(outcome);
                    if self.leaves_at_once {
                        self.leave(member);
                    }
                }
                Action::Report(..) => unreachable!("the job is not elastic"),
            }
        }
    }

    fn leave(&mut self, leaver: u32) {
        self.is_frozen[leaver as usize] = true;
        for member in 0..self.states.len() as u32 {
            self.states[member as usize].left(leaver, self.now);
            self.act(member);
        }
    }

    /// Makes a random call. Returns false if none is left.
    fn call(&mut self) -> bool {
        let Some(index) = self.rng.choice(0..self.calls.len()) else { return false };
        let (caller, callee, id) = self.calls.swap_remove(index);
        let news = self.states[caller as usize].news_for(&id, callee);
        let Some(news) =
            news.filter(|_| !self.is_frozen[callee as usize] && !self.is_frozen[caller as usize])
        else {
            return true;
        };
        assert!(news.values.iter().map(|(_, value)| value.len()).sum::<usize>() < 250 << 10);
        self.messages += 1;
        let answer = self.states[callee as usize].answer(&id, &news);
        self.states[callee as usize].arrive(&id, news.clone(), self.now).unwrap();
        self.act(callee);
        self.states[caller as usize].delivered(&id, callee, (&news, answer), self.now);
        self.act(caller);
        true
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while self.call() {}
            if self.now >= end {
                return;
            }
            self.now += TICK;
            for member in 0..self.states.len() as u32 {
                self.states[member as usize].tick(self.now);
                self.act(member);
            }
        }
    }

    fn assert_passed(&self, members: &[u32]) {
        let all = Some(Ok(Vec::from_iter(self.members.iter().map(|&member| self.value(member)))));
        members
            .iter()
            .for_each(|&member| assert!(self.outcomes[member as usize] == all, "member {member}"));
    }

    fn assert_failed(&self, members: &[u32], kind: ErrorKind, culprits: &[u32]) {
        let mut culprits = Vec::from_iter(culprits.iter().map(|&culprit| culprit as usize));
        culprits.sort_unstable();
        for &member in members {
            let error = self.outcomes[member as usize].clone().expect("it has ended").unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (kind, &culprits[..]), "{error}");
        }
    }

    /// Divides the members at random: a few, and the rest.
    fn few_and_rest(&mut self, most: usize) -> (Vec<u32>, Vec<u32>) {
        let mut few = self.members.clone();
        self.rng.shuffle(&mut few);
        let rest = few.split_off(self.rng.usize(1..=most.min(few.len() - 1)));
        (few, rest)
    }
}

fn for_seeds(check: impl Fn(Group)) {
    for seed in crate::variable("SEED").map_or(0..200, |seed| seed..seed + 1) {
        let _seed = SeedGuard(seed);
        check(Group::small(seed));
    }
}

#[test]
fn each_of_1024_ranks_sends_33_messages() {
    let mut group = Group::new(1, 1024, None);
    let all = group.members.clone();
    group.enter_all(&all);
    group.run_for(Duration::ZERO);
    group.assert_passed(&all);
    assert_eq!(group.messages, 33 * 1024);
}

#[test]
fn the_longest_values_are_relayed_in_several_messages() {
    let mut group = Group { value_bytes: 64 << 10, ..Group::new(1, 40, None) };
    let all = group.members.clone();
    group.enter_all(&all);
    group.run_for(Duration::ZERO);
    group.assert_passed(&all);
}

#[test]
fn all_pass_though_each_leaves_as_soon_as_it_has() {
    for_seeds(|mut group| {
        group.leaves_at_once = true;
        let all = group.members.clone();
        group.enter_all(&all);
        group.run_for(Duration::ZERO);
        group.assert_passed(&all);
    });
}

#[test]
fn a_timeout_names_exactly_the_late_members_and_can_be_repeated() {
    for_seeds(|mut group| {
        let (late, rest) = group.few_and_rest(3);
        let are_frozen = group.rng.bool();
        late.iter().for_each(|&member| group.is_frozen[member as usize] = are_frozen);
        // Some come so late that their own timeout is far off when the first one's ends.
        let (early, later) = rest.split_at(group.rng.usize(1..=rest.len()));
        group.enter_all(early);
        group.run_for(TIMEOUT * 9 / 10);
        group.enter_all(later);
        group.run_for(TIMEOUT);
        group.assert_failed(&rest, ErrorKind::Timeout, &late);
        group.is_frozen.fill(false);
        let all = group.members.clone();
        group.enter_all(&all);
        group.run_for(Duration::ZERO);
        group.assert_passed(&all);
    });
}

#[test]
fn a_relay_that_freezes_after_arriving_gets_no_other_member_blamed() {
    let failures = std::cell::Cell::new(0);
    for_seeds(|mut group| {
        let (frozen, rest) = group.few_and_rest(1);
        let (late, early) = rest.split_at(1);
        group.enter_all(&[early, &frozen].concat());
        group.run_for(Duration::ZERO);
        group.is_frozen[frozen[0] as usize] = true;
        group.enter_all(late);
        group.run_for(2 * TIMEOUT);
        let has_passed = |&member: &u32| matches!(group.outcomes[member as usize], Some(Ok(_)));
        let (passed, failed): (Vec<_>, Vec<_>) = rest.iter().copied().partition(has_passed);
        group.assert_passed(&passed);
        group.assert_failed(&failed, ErrorKind::Timeout, &frozen);
        failures.set(failures.get() + failed.len());
    });
    assert!(failures.get() > 0);
}

#[test]
fn the_arrival_of_a_member_that_has_given_up_stands_even_if_it_leaves() {
    for_seeds(|mut group| {
        let (impatient, rest) = group.few_and_rest(3);
        group.enter_all(&impatient);
        group.run_for(TIMEOUT);
        if group.rng.bool() {
            impatient.iter().for_each(|&member| group.leave(member));
        }
        group.enter_all(&rest);
        group.run_for(Duration::ZERO);
        group.assert_passed(&rest);
    });
}

#[test]
fn all_blame_a_member_that_leaves_without_arriving() {
    for_seeds(|mut group| {
        let (leaver, rest) = group.few_and_rest(1);
        group.leaves_at_once = group.rng.bool();
        group.enter_all(&rest);
        group.leave(leaver[0]);
        group.run_for(Duration::ZERO);
        group.assert_failed(&rest, ErrorKind::RankLeft, &leaver);
    });
}
