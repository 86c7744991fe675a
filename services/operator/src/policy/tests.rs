//! Orders of events that a real cluster seldom produces.

use super::*;
use allrail_proto::Fault;
use allrail_proto::fault::Kind;
use allrail_proto::roster::Phase as RosterPhase;
use serde_json::{Value, json};

struct World {
    spec: Spec,
    pods: Vec<ObservedPod>,
    roster: Option<Roster>,
    status: Status,
    now: Timestamp,
}

impl World {
    /// A running job with three workers, named by their indices. The coordinator is the fourth pod.
    fn new(mut spec: Value) -> Self {
        spec["replicas"] = json!(3);
        spec["minReplicas"] = json!(2);
        spec["template"] = json!({});
        let pod = |index: Option<u32>| {
            let name = index.map_or("coordinator".into(), |index| index.to_string());
            ObservedPod { name, index, generation: 1, ..ObservedPod::default() }
        };
        let roster = Roster {
            phase: RosterPhase::Running.into(),
            members: ["0", "1", "2"].map(Into::into).into(),
            min_size: 2,
            job: 1,
            ..Roster::default()
        };
        let mut this = Self {
            spec: serde_json::from_value(spec).unwrap(),
            pods: [Some(0), Some(1), Some(2), None].map(pod).into(),
            roster: Some(roster),
            status: Status::default(),
            now: Timestamp::UNIX_EPOCH,
        };
        this.round();
        assert_eq!(this.round().status.phase, Phase::Running);
        this
    }

    fn round(&mut self) -> Decision {
        let spec = &self.spec;
        let pods = &self.pods;
        let roster = self.roster.as_ref();
        let decision =
            decide(&Facts { spec, pods, roster, held_back: None, now: self.now }, &self.status);
        self.status = decision.status.clone();
        decision
    }

    fn roster(&mut self) -> &mut Roster {
        self.roster.as_mut().unwrap()
    }

    fn exit(&mut self, index: usize, code: i32) {
        let failed = PodState::Failed(format!("exited with {code}"));
        self.pods[index].state = if code == 0 { PodState::Succeeded } else { failed };
        self.pods[index].has_stopped = true;
    }
}

#[test]
fn a_failure_is_paid_for_once_though_the_operator_stops_before_it_acts() {
    for (elastic, stale) in [(true, &["1"][..]), (false, &["0", "1", "2"])] {
        let mut world = World::new(json!({"elastic": elastic}));
        world.exit(1, 9);
        for _ in 0..3 {
            assert_eq!(world.round().delete, stale);
            assert_eq!(world.status.restarts, 1);
        }
    }
}

#[test]
fn a_pod_on_a_dead_node_holds_up_the_next_attempt_only_until_it_is_overdue() {
    let mut world = World::new(json!({}));
    world.pods[2].is_deleted = true;
    assert_eq!(world.round().status.last_failure.unwrap(), "pod 2 was deleted");
    world.pods.retain(|pod| pod.is_deleted);
    assert_eq!(world.round().create, []);
    world.pods[0].is_overdue = true;
    assert_eq!(world.round().create, [None, Some(0), Some(1), Some(2)]);
}

#[test]
fn with_no_budget_an_elastic_job_goes_on_until_it_has_too_few_pods() {
    let mut world = World::new(json!({"elastic": true, "restartBudget": 0}));
    world.exit(0, 1);
    let decision = world.round();
    assert_eq!(
        (decision.status.phase, decision.create.len(), decision.delete.len()),
        (Phase::Running, 0, 0)
    );
    world.exit(1, 1);
    assert_eq!(world.round().status.phase, Phase::Failed);
}

#[test]
fn a_pod_is_deleted_only_when_its_members_have_left() {
    let mut world = World::new(json!({"elastic": true}));
    world.spec.replicas = 2;
    world.roster().members.remove(0);
    assert!(world.round().retire.is_empty(), "too few would be left");
    world.roster().members.push("0".into());
    let Decision { drain, retire, delete, .. } = world.round();
    assert_eq!([drain, retire, delete], [vec!["2"], vec!["2"], vec![]]);

    // Scaling up again does not stop the drain, and the pod's replacement costs no restart.
    world.pods[2].draining_since = Some(Timestamp::UNIX_EPOCH);
    world.spec.replicas = 3;
    assert_eq!(world.round().retire, ["2"]);
    world.roster().members.retain(|name| name != "2");
    assert!(world.round().delete.is_empty(), "its program has yet to exit");
    world.exit(2, 0);
    assert_eq!((world.round().delete, world.status.restarts), (vec!["2".into()], 0));
}

#[test]
fn nothing_is_taken_away_while_the_coordinator_is_silent() {
    let mut world = World::new(json!({"elastic": true}));
    world.roster = None;
    world.spec.replicas = 2;
    world.exit(0, 1);
    assert!(world.round().delete.is_empty());
}

#[test]
fn only_those_that_took_the_last_step_decide_how_a_job_ends() {
    for (code, phase) in [(0, Phase::Succeeded), (1, Phase::Failed)] {
        let mut world = World::new(json!({"elastic": true}));
        world.roster().set_phase(RosterPhase::Finished);
        world.roster().members.pop();
        world.exit(2, 1);
        world.exit(1, 0);
        assert_eq!(world.round().status.phase, Phase::Running);
        world.exit(0, code);
        assert_eq!(world.round().delete, ["coordinator"]);
        assert_eq!((world.status.phase, world.status.restarts), (phase, 0));
    }
}

#[test]
fn a_program_that_leaves_its_loop_early_has_succeeded_unless_it_was_told_to() {
    for (kind, phase) in [(Kind::RankLeft, Phase::Succeeded), (Kind::RankLost, Phase::Restarting)] {
        let mut world = World::new(json!({"elastic": true}));
        world.roster().set_phase(RosterPhase::Failed);
        world.roster().fault = Some(Fault { kind: kind.into(), ..Fault::default() });
        for index in 0..3 {
            world.exit(index, 0);
            world.round();
        }
        assert_eq!(world.status.phase, phase);
    }
}

#[test]
fn a_pod_that_exits_with_0_while_the_job_goes_on_is_replaced() {
    let mut world = World::new(json!({"elastic": true}));
    world.roster().members.pop();
    world.exit(2, 0);
    assert_eq!((world.round().delete, world.status.restarts), (vec!["2".into()], 1));
}

#[test]
fn with_no_budget_a_pod_that_is_due_to_leave_stands_in_for_a_lost_one() {
    let mut world = World::new(json!({"elastic": true, "restartBudget": 0}));
    world.roster().members.remove(0);
    world.exit(0, 1);
    world.spec.replicas = 2;
    assert!(world.round().retire.is_empty());
    assert_eq!(world.status.phase, Phase::Running);
}

#[test]
fn only_members_count_towards_the_disruption_budget() {
    let mut world = World::new(json!({"elastic": true}));
    world.roster().members.pop();
    world.pods[0].is_marked_member = true;
    assert_eq!(world.round().mark_members, ["1"]);
}

#[test]
fn a_coordinator_on_a_lost_node_is_replaced_once() {
    let mut world = World::new(json!({"elastic": true}));
    world.pods[3].is_on_lost_node = true;
    world.roster = None;
    for _ in 0..2 {
        let Decision { create, delete, status, .. } = world.round();
        assert_eq!((create, delete), (vec![None], vec!["coordinator".into()]));
        assert_eq!((status.attempt.generation, status.restarts), (2, 0));
    }
}

#[test]
fn a_deleted_coordinator_gets_its_successor_while_it_still_serves() {
    let mut world = World::new(json!({"elastic": true}));
    world.pods[3].is_deleted = true;
    assert_eq!((world.round().create, world.status.attempt.generation), (vec![None], 2));
}

#[test]
fn pods_that_are_lost_together_use_one_restart() {
    let mut world = World::new(json!({"elastic": true, "restartBudget": 1}));
    (0..3).for_each(|index| world.exit(index, 9));
    assert_eq!(world.round().delete, ["0", "1", "2"]);
    assert_eq!((world.status.phase, world.status.restarts), (Phase::Running, 1));
}

#[test]
fn a_restart_covers_older_pods_until_the_job_is_whole_but_never_a_replacement() {
    let mut world = World::new(json!({"elastic": true}));
    let lose = |world: &mut World, index: usize, successor: &str| {
        world.now += SignedDuration::from_secs(1);
        world.exit(index, 9);
        world.roster().members.clear();
        assert_eq!(world.round().delete, [world.pods[index].name.clone()]);
        let (name, index, created) = (successor.into(), index as u32, world.now);
        world.pods[index as usize] =
            ObservedPod { name, index: Some(index), created, ..ObservedPod::default() };
        world.status.restarts
    };
    assert_eq!([lose(&mut world, 0, "a"), lose(&mut world, 1, "b")], [1, 1]);
    assert_eq!(lose(&mut world, 0, "c"), 2);
    world.roster().members = ["c", "b", "2"].map(Into::into).into();
    world.round();
    assert_eq!(lose(&mut world, 2, "d"), 3);
}

#[test]
fn a_fixed_job_on_a_lost_node_says_so_and_is_left_running() {
    let mut world = World::new(json!({}));
    world.pods[1].is_on_lost_node = true;
    assert_eq!(world.round().delete, [""; 0]);
    assert_eq!(world.status.message.unwrap(), "the node of pod 1 does not answer");
}

#[test]
fn the_next_attempt_waits_for_a_coordinator_only_until_it_is_overdue() {
    let mut world = World::new(json!({"elastic": true}));
    world.spec.suspend = true;
    world.round();
    world.spec.suspend = false;
    world.roster = None;
    world.pods.drain(..3);
    world.pods[0].is_deleted = true;
    assert_eq!(world.round().create, []);
    world.pods[0].is_overdue = true;
    assert_eq!(world.round().create, [None, Some(0), Some(1), Some(2)]);
}

#[test]
fn a_worker_on_a_lost_node_is_replaced_only_if_the_coordinator_does_not_hear_it() {
    let mut world = World::new(json!({"elastic": true}));
    world.pods[0].is_on_lost_node = true;
    world.pods[1].is_on_lost_node = true;
    world.roster().replaceable = vec!["1".into(), "2".into()];
    assert_eq!((world.round().delete, world.status.restarts), (vec!["1".into()], 0));
}

#[test]
fn a_pod_that_its_node_never_takes_up_is_placed_again_at_no_cost() {
    for (elastic, deleted) in [(true, &["1"][..]), (false, &["0", "1", "2"])] {
        let mut world = World::new(json!({"elastic": elastic}));
        world.pods[1].is_stranded = true;
        assert_eq!(world.round().delete, deleted);
        assert_eq!(world.status.restarts, 0);
    }
}
