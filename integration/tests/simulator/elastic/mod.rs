//! An elastic job: the real coordinator, membership, barrier and engine, with models of the program
//! and of the sockets.
//!
//! `SEEDS=n` runs n seeds, starting at `FIRST`. `DURATION=s` runs as many as fit in s seconds.

mod control;
mod member;
mod oracle;
mod program;

use crate::network::Cluster;
use crate::{SeedGuard, variable};
use allrail_barrier::RoundId;
use allrail_proto::roster::Phase;
use control::ControlPlane;
use member::Member;
use oracle::Oracle;
use std::time::{Duration, Instant};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const HEARTBEAT_TIMEOUT: Duration = ms(1500);
const TICK: Duration = ms(50);
/// Faults stop at `FAULTY`. The job may lose its state until `SETTLED`, and must end by `DEADLINE`.
const FAULTY: Duration = ms(5000);
const SETTLED: Duration = ms(20_000);
const DEADLINE: Duration = ms(120_000);
const CALM_STEPS: u64 = 3;

/// One member's message to another that it has reached a barrier.
struct Arrival {
    from: usize,
    to: u32,
    round: RoundId,
}

struct Simulation {
    cluster: Cluster<usize>,
    control: ControlPlane,
    /// The running members, in any order.
    members: Vec<Member>,
    arrivals: Vec<Arrival>,
    oracle: Oracle,
    /// The step whose commit is to be lost with its coordinator.
    doomed_step: Option<u64>,
    /// Whether no fault singles out a member, so that none may be lost.
    is_healthy: bool,
    min_size: u32,
    /// How many steps the job is to take.
    steps: u64,
    /// Every buffer that an engine has handed back, which nothing may touch again.
    returned: Vec<Vec<u32>>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut cluster = Cluster::new(seed, 2..=6);
        cluster.step_time = Duration::from_micros(400);
        cluster.reset_one_in *= 10;
        cluster.timeouts.no_path = HEARTBEAT_TIMEOUT + HEARTBEAT_TIMEOUT / 4;
        let is_healthy = seed % 4 == 3;
        if is_healthy {
            cluster.reset_one_in = 0;
            cluster.has_tcp_info = true;
            cluster.bandwidth = Some(cluster.rng.u32(2000..20_000));
            cluster.queue = HEARTBEAT_TIMEOUT / cluster.rng.u32(4..100);
            cluster.starvation = HEARTBEAT_TIMEOUT / 8;
        }
        if seed % 8 == 1 {
            cluster.use_shared_memory();
        }
        let has_shared_record = !seed.is_multiple_of(3);
        let min_size = cluster.rng.u32(1..=cluster.size().min(3));
        Self {
            control: ControlPlane::new(seed, has_shared_record),
            cluster,
            members: Default::default(),
            arrivals: Default::default(),
            oracle: Oracle::new(has_shared_record),
            doomed_step: None,
            is_healthy,
            min_size,
            steps: u64::MAX,
            returned: Default::default(),
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.cluster.rng.u32(..count) == 0
    }

    fn soon(&mut self) -> Duration {
        self.cluster.now() + ms(self.cluster.rng.u64(..2500))
    }

    /// Injects a fault that hits all members alike, or that passes at once.
    fn inject_harmless_fault(&mut self) {
        let Some(position) = self.cluster.rng.choice(0..self.members.len()) else { return };
        let until = self.soon() + HEARTBEAT_TIMEOUT;
        match self.cluster.rng.u32(..8) {
            // The coordinator is cut off, or else the whole switch is out.
            choice @ (0 | 1) => {
                self.control.cut_off_until = until.max(self.control.cut_off_until);
                for host in self.cluster.hosts.iter_mut().filter(|_| choice == 1) {
                    host.isolated_until = self.control.cut_off_until;
                }
            }
            2 => self.control.crashes_next = true,
            _ => self.control.reset(self.members[position].engine),
        }
    }

    fn inject_fault(&mut self) {
        if self.is_healthy || self.one_in(10) {
            return self.inject_harmless_fault();
        }
        let Some(position) = self.cluster.rng.choice(0..self.members.len()) else { return };
        let engine = self.members[position].engine;
        let until = self.soon();
        match self.cluster.rng.u32(..13) {
            0 | 1 => self.end(position),
            2 => self.cluster.hosts[engine].frozen_until = until,
            3 => self.cluster.hosts[engine].isolated_until = until,
            4 => self.members[position].cut_off_until = until,
            5 => {
                // A partition: some are cut off from the coordinator and from all others.
                for member in &mut self.members[position..] {
                    member.cut_off_until = until;
                    self.cluster.hosts[member.engine].isolated_until = until;
                }
            }
            6 => self.control.reset(engine),
            7 => self.members[position].membership.retire(),
            8 => self.control.resize(self.cluster.rng.u32(self.min_size..=self.cluster.size())),
            9 => self.control.crashes_next = true,
            10 => self.doomed_step = Some(self.oracle.steps()),
            _ => {
                // Some members go looking for the new coordinator, and the others stay.
                self.control.replace(self.cluster.now());
                self.members[position..]
                    .iter()
                    .for_each(|member| self.control.reset(member.engine));
            }
        }
    }

    /// Ends the process at this position in `members`.
    fn end(&mut self, position: usize) {
        let member = self.members.swap_remove(position);
        self.cluster.kill(member.engine);
        self.control.disconnect(member.engine);
    }

    /// Returns true if the job finished, and false if it lost its state.
    fn run(&mut self) -> bool {
        let mut ticked_at = Duration::ZERO;
        loop {
            self.cluster.step();
            let now = self.cluster.now();
            if now - ticked_at >= TICK {
                ticked_at = now;
                self.tick();
                match self.control.roster().map(|roster| (roster.phase(), roster)) {
                    Some((Phase::Finished, roster)) if self.members.is_empty() => {
                        assert_eq!(
                            roster.step,
                            self.oracle.steps(),
                            "the coordinator counts other steps"
                        );
                        return true;
                    }
                    Some((Phase::Failed, roster)) if self.members.is_empty() => {
                        let message = roster.fault.unwrap_or_default().message;
                        assert!(
                            message.starts_with("no member is left") && now < SETTLED,
                            "it failed: {message}"
                        );
                        return false;
                    }
                    roster => assert!(now < DEADLINE, "no progress: {roster:?} {:?}", self.members),
                }
            }
            self.deliver_control_message();
            self.deliver_arrival();
            for (engine, event) in std::mem::take(&mut self.cluster.events) {
                self.members
                    .iter_mut()
                    .filter(|member| member.engine == engine)
                    .for_each(|member| member.handle_event(&event));
            }
            if let Some(position) = self.cluster.rng.choice(0..self.members.len()) {
                let engine = self.members[position].engine;
                self.serve(position);
                if self.doomed_step.take_if(|step| self.oracle.is_committed(*step)).is_some() {
                    self.lose_commit(engine);
                }
            }
        }
    }

    /// Replaces the coordinator when one member alone has heard of a commit, and ends that member.
    fn lose_commit(&mut self, engine: usize) {
        if self.cluster.now() < FAULTY {
            self.control.replace(self.cluster.now());
            self.members.iter().for_each(|member| self.control.reset(member.engine));
            if let Some(position) = self.members.iter().position(|member| member.engine == engine) {
                self.end(position);
            }
        }
    }

    fn tick(&mut self) {
        let now = self.cluster.now();
        if now < FAULTY && self.one_in(10) {
            self.inject_fault();
        } else if now >= FAULTY && self.steps == u64::MAX {
            self.steps = self.oracle.steps() + CALM_STEPS;
            self.cluster.reset_one_in = 0;
        }
        if self.members.len() <= self.cluster.size() as usize && self.one_in(3) {
            self.start_member();
        }
        self.tick_control();
        let engines = self.members.iter().map(|member| member.engine);
        for engine in Vec::from_iter(engines.filter(|&engine| self.cluster.is_awake(engine))) {
            self.members.iter_mut().filter(|member| member.engine == engine).for_each(Member::tick);
            // Act at once, as the actor does. Otherwise an abandoned stream could still deliver.
            self.run_member_actions(engine);
        }
    }

    fn deliver_arrival(&mut self) {
        let Some(index) = self.cluster.rng.choice(0..self.arrivals.len()) else { return };
        let Arrival { from, to, round } = &self.arrivals[index];
        let position = |engine| self.members.iter().position(|member| member.engine == engine);
        let with_news =
            |sender: usize| Some((sender, self.members[sender].barrier.news_for(round, *to)?));
        let Some((sender, news)) = position(*from).and_then(with_news) else {
            return drop(self.arrivals.swap_remove(index));
        };
        let callee = self.cluster.hosts[*from].peers[*to as usize]
            .filter(|&callee| self.cluster.reaches(*from, callee));
        let Some(receiver) = callee.and_then(position) else { return };
        let Member { barrier, clock, .. } = &mut self.members[receiver];
        barrier.arrive(round, news.clone(), *clock).unwrap();
        // One answer in four is lost, so that the arrival is sent again.
        if self.cluster.rng.u32(..4) > 0 {
            let Member { barrier, clock, .. } = &mut self.members[sender];
            barrier.delivered(round, *to, (&news, None), *clock);
        }
    }
}

/// In this run, a direct link replaces a relayed one when the channel has been stalled for too long.
#[test]
fn a_member_is_not_lost_in_the_moment_in_which_its_link_is_replaced() {
    assert!(Simulation::new(70_743).run());
}

#[test]
fn epochs_commits_and_sums_are_right_whatever_fails() {
    let start = Instant::now();
    let seconds = variable("DURATION");
    let first = variable("SEED").or(variable("FIRST")).unwrap_or(0);
    let count = variable("SEED")
        .map(|_| 1)
        .or(variable("SEEDS"))
        .or(seconds.map(|_| u64::MAX / 2))
        .unwrap_or(100);
    let mut runs = 0;
    let mut finished = 0;
    let mut epochs = 0;
    let mut steps = 0;
    let mut restarts = 0;
    let mut takeovers = 0;
    let mut direct = 0;
    for seed in (first..first + count)
        .take_while(|_| seconds.is_none_or(|limit| start.elapsed().as_secs() < limit))
    {
        let _seed = SeedGuard(seed);
        let mut simulation = Simulation::new(seed);
        finished += u64::from(simulation.run());
        assert!(
            simulation.returned.iter().flatten().all(|&element| element == program::POISON),
            "a late write"
        );
        runs += 1;
        direct += simulation.cluster.direct_calls.iter().sum::<u32>();
        epochs += simulation.oracle.epochs();
        steps += simulation.oracle.steps();
        restarts += simulation.control.restarts;
        takeovers += simulation.control.takeovers;
    }
    println!(
        "{runs} seeds, of which {finished} kept their state: {epochs} epochs, {steps} steps, {restarts} restarts, {takeovers} takeovers, {direct} direct calls"
    );
    assert!(runs < 100 || 4 * takeovers > runs, "too few coordinators were replaced");
    assert!(runs < 100 || direct > 0, "no call was run directly");
    assert!(
        runs < 100 || (2 * finished > runs && epochs > 4 * runs && 2 * restarts > runs),
        "too few faults, or too many"
    );
}
