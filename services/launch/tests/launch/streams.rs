//! The ranks' environment, input and output.

use crate::harness::{Launcher, until};
use rustix::fs::{CWD, Mode};
use rustix::process::Signal;
use std::fs::File;
use std::io::{Read, Write};

#[test]
fn ranks_get_their_variables_and_rank_zero_gets_stdin() {
    let script = r#"
        echo $ALLRAIL_RANK $RANK $LOCAL_RANK $ALLRAIL_WORLD_SIZE $WORLD_SIZE $LOCAL_WORLD_SIZE $EXTRA
        cat >&2
    "#;
    let (stdin, mut input) = std::io::pipe().unwrap();
    input.write_all(b"input").unwrap();
    drop(input);
    let mut job = Launcher::new(2, script);
    job.command.stdin(stdin);
    let mut job = job.start();
    assert_eq!(job.end(), (0, "every rank succeeded".into()));
    assert_eq!(job.sorted_lines("stdout"), ["[0] 0 0 0 2 2 2 a b", "[1] 1 1 1 2 2 2 a b"]);
    assert_eq!(job.text("stderr"), "[0] input\n");
}

#[test]
fn long_lines_stay_whole_when_both_streams_share_a_file() {
    let script = r#"
        line=$(head -c 100000 /dev/zero | tr '\0' $RANK)
        for i in 1 2 3 4 5 6 7 8 9 10; do echo $line; echo $line >&2; done
    "#;
    let mut job = Launcher::new(4, script).with("TEST_STDOUT", "stderr").start();
    assert_eq!(job.end().0, 0);
    let line = |rank: u32| format!("[{rank}] {}", rank.to_string().repeat(100_000));
    assert!(job.sorted_lines("stderr").into_iter().eq((0..80).map(|at| line(at / 20))));
}

#[test]
fn one_bare_rank_passes_any_bytes_unchanged() {
    let script = "{ head -c 300000 /dev/urandom; head -c 3000000 /dev/zero; } | tee copy";
    let mut job = Launcher::new(1, script).with("TEST_PREFIX", "false").start();
    assert_eq!(job.end().0, 0);
    assert!(job.bytes("stdout") == job.bytes("copy"));
}

#[test]
fn prompts_and_progress_bars_show_while_the_rank_runs() {
    let job = Launcher::new(1, r"printf 'name? '; printf '5%%\r' >&2; await never").start();
    until("both show", || job.text("stdout") == "[0] name? " && job.text("stderr") == "[0] 5%\r");
}

fn piped(script: &str) -> (Launcher, File) {
    let job = Launcher::new(2, script).with("TEST_STDOUT", "pipe");
    let path = job.dir.path().join("pipe");
    rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    (job.start(), File::open(path).unwrap())
}

#[test]
fn a_closed_stdout_ends_the_job_as_it_would_a_pipeline() {
    let (mut job, mut pipe) = piped("exec yes");
    pipe.read_exact(&mut [0; 10]).unwrap();
    drop(pipe);
    assert_eq!(job.end().0, 141);
}

#[test]
fn a_blocked_stdout_does_not_block_signals() {
    let (mut job, pipe) = piped("exec yes");
    until("the pipe fills", || rustix::io::ioctl_fionread(&pipe).unwrap() > 0);
    job.signal(Signal::TERM);
    assert_eq!(job.end().0, 143);
}

#[test]
fn a_full_disk_is_reported_once_and_the_job_goes_on() {
    let mut job = Launcher::new(2, "seq 100000").with("TEST_STDOUT", "/dev/full").start();
    assert_eq!(job.end().0, 0);
    let lines = job.sorted_lines("stderr");
    assert!(matches!(&lines[..], [line] if line.contains("No space left")), "{lines:?}");
}
