//! Which failure is reported, and that nothing outlives a job.

use crate::harness::{Launcher, is_dead, is_stopped, until};
use rustix::process::{Signal, kill_process};

#[test]
fn a_job_that_cannot_start_says_why() {
    let (_, text) = Launcher::new(2, "").with("TEST_PROGRAM", "./missing").start().end();
    assert!(text.starts_with("cannot start \"./missing\": No such file"), "{text}");
    assert_eq!(Launcher::new(0, "").start().end().1, "cannot start 0 ranks: a job has 1 to 16384");
}

#[test]
fn ranks_that_started_are_killed_if_a_later_one_cannot() {
    let wrapper = ["sh", "-c", "ulimit -n 40; exec \"$@\"", "sh"];
    let script = "echo $$ >> pids; exec sleep 100";
    let mut job = Launcher::through(&wrapper, 50, script).start();
    assert!(job.end().1.contains("Too many open files"));
    for pid in job.text("pids").lines() {
        assert!(is_dead(rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap()));
    }
}

#[test]
fn after_a_failure_the_others_are_terminated_and_then_killed() {
    let script = r#"case $RANK in
        0) trap 'echo terminated; exit 1' TERM; ready; kill -STOP $$; await never;;
        1) trap '' TERM; ready; await never;;
        2) ready; await fail; exit 3;;
    esac"#;
    let mut job = Launcher::new(3, script).start();
    let ranks = job.ranks::<3>();
    until("rank 0 stops", || is_stopped(ranks[0]));
    job.touch("fail");
    assert_eq!(job.end(), (3, "rank 2 exited with code 3".into()));
    assert_eq!(job.text("stdout"), "[0] terminated\n");
    assert!(ranks.into_iter().all(is_dead));
}

/// Makes the ranks exit in `order` while the launcher is stopped, so that it sees all exits at
/// once.
fn end_together(script: &str, order: [usize; 3]) -> (i32, String) {
    let mut job = Launcher::new(3, &format!("ready; echo up; await go$RANK; {script}")).start();
    let ranks = job.ranks::<3>();
    // Output is copied only once the launcher has finished starting the ranks.
    until("the launcher is supervising", || job.sorted_lines("stdout").len() == 3);
    job.signal(Signal::STOP);
    until("the launcher stops", || is_stopped(job.pid()));
    for rank in order {
        job.touch(&format!("go{rank}"));
        until("a rank ends", || is_dead(ranks[rank]));
    }
    job.signal(Signal::CONT);
    job.end()
}

#[test]
fn among_exits_seen_together_a_signal_wins_and_then_the_earliest() {
    let killed = end_together("[ $RANK = 1 ] && kill -KILL $$; exit 1", [0, 2, 1]);
    assert_eq!(killed, (137, "rank 1 was killed by SIGKILL".into()));
    assert_eq!(end_together("exit 1", [1, 2, 0]), (1, "rank 1 exited with code 1".into()));
}

#[test]
fn descendants_die_after_success_even_in_another_session() {
    let script = r#"
        sleep 100 & note plain $!
        setsid sh -c 'trap "" TERM; sleep 100 & echo $! > deep; wait' & note session $!
        until [ -s deep ]; do sleep 0.01; done
    "#;
    let mut job = Launcher::new(1, script).start();
    assert_eq!(job.end().0, 0);
    assert!(["plain", "session", "deep"].into_iter().all(|name| is_dead(job.noted(name))));
}

#[test]
fn a_child_from_before_the_job_is_left_alone() {
    let wrapper = ["sh", "-c", "sleep 100 & echo $! > earlier; exec \"$@\"", "sh"];
    let mut job = Launcher::through(&wrapper, 1, "sleep 100 & note later $!").start();
    assert_eq!(job.end().0, 0);
    assert!(is_dead(job.noted("later")) && !is_dead(job.noted("earlier")));
    kill_process(job.noted("earlier"), Signal::KILL).unwrap();
}

#[test]
fn ranks_and_their_groups_die_with_a_killed_launcher() {
    let script = "trap '' HUP TERM IO; sleep 100 & note child$RANK $!; ready; echo up; wait";
    let job = Launcher::new(2, script).start();
    until("the launcher is supervising", || job.sorted_lines("stdout").len() == 2);
    let pids = [job.ranks(), [job.noted("child0"), job.noted("child1")]].concat();
    job.signal(Signal::KILL);
    until("all are dead", || pids.iter().copied().all(is_dead));
}
