//! `allrail run` and `allrail bench`.

use crate::puppets::{PUPPET, allrail};
use allrail::{Communicator, Op};
use allrail_integration::{Job, Process};
use rustix::process::Signal;

fn finish(arguments: &[&str]) -> (Option<i32>, Vec<String>, String) {
    let (status, lines, log) = Process::start(&mut allrail(arguments)).finish();
    (status.code(), lines, log)
}

#[test]
fn run_makes_a_job_and_prefixes_its_output() {
    let script = format!("printf 'connect\\nreduce 100 2\\n' | '{PUPPET}' | tail -n 1");
    let (code, mut lines, log) = finish(&["run", "-n", "3", "--", "sh", "-c", &script]);
    lines.sort();
    assert_eq!(
        (code, lines),
        (Some(0), vec!["[0] ok".into(), "[1] ok".into(), "[2] ok".into()]),
        "{log}"
    );
    assert!(log.contains("[0] allrail: 3 ranks ready"), "{log}");
}

#[test]
fn run_returns_the_first_failure() {
    let (code, _, log) =
        finish(&["run", "-n", "3", "sh", "-c", "[ $ALLRAIL_RANK = 1 ] && exit 7; exec sleep 600"]);
    assert_eq!(code, Some(7));
    assert!(log.contains("rank 1"), "{log}");
    let (code, _, log) = finish(&["run", "-n", "2", "./no such program"]);
    assert!(code == Some(1) && log.contains("no such program"), "{log}");
}

#[test]
fn run_forwards_signals_and_leaves_no_orphans() {
    let script = "trap 'echo stopping; exit' TERM; sleep 600 & echo $!; wait";
    let mut run =
        Process::start(&mut allrail(&["run", "-n", "2", "--no-prefix", "sh", "-c", script]));
    let grandchildren = [run.line(), run.line()];
    run.signal(Signal::TERM);
    let (status, lines, _) = run.finish();
    assert_eq!((status.code(), lines), (Some(143), vec!["stopping".to_owned(); 2]));
    assert!(grandchildren.iter().all(|pid| !std::path::Path::new("/proc").join(pid).exists()));
}

#[test]
fn bench_prints_a_table_or_json() {
    let (code, lines, log) = finish(&["bench", "--sizes", "8, 4k", "--iterations", "3"]);
    assert_eq!(code, Some(0), "{log}");
    assert!(
        lines[1]
            .split_whitespace()
            .eq("# size count type redop root time algbw busbw #wrong".split(' '))
    );
    assert!(lines[4].split_whitespace().take(5).eq(["4096", "1024", "f32", "sum", "-1"]));

    let flags = "bench all-reduce --ranks 4 --transport TCP --sizes 1M --iterations 2 --json --dtype bf16 --op mean --in-place --queued";
    let (code, lines, log) = finish(&flags.split(' ').collect::<Vec<_>>());
    assert!(code == Some(0) && log.contains("rails: tcp"), "{log}");
    let row: serde_json::Value = serde_json::from_str(&lines[0]).unwrap();
    let number = |key: &str| row[key].as_f64().unwrap();
    assert_eq!((number("bytes"), number("wrong")), (1_048_576.0, 0.0));
    assert!((number("algbw_gbps") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9);
    assert!((number("busbw_gbps") / number("algbw_gbps") - 1.5).abs() < 1e-9);
}

#[test]
fn bench_checks_every_operation_blocking_and_queued() {
    for operation in allrail_types::Operation::ALL {
        for mode in ["--algorithm=auto", "--queued"] {
            let flags = "-n 3 --root=1 --sizes=4,100K --iterations=1 --json";
            let line = format!("bench {operation} {flags} {mode}");
            let (code, lines, log) = finish(&Vec::from_iter(line.split(' ')));
            assert!(code == Some(0) && lines[0].contains(r#""wrong":0"#), "{operation}: {log}");
        }
    }
}

#[test]
fn bench_checks_compressed_calls_against_the_error_bound() {
    for flags in [
        "all-reduce --compression=bf16",
        "all-reduce --compression=INT8 --dtype=bf16 --op=mean --in-place",
        "reduce-scatter-uneven --compression=int8 --dtype=f64 --queued",
    ] {
        let line = format!("bench {flags} -n 3 --transport=tcp --sizes=200K --iterations=1 --json");
        let (code, lines, log) = finish(&Vec::from_iter(line.split(' ')));
        assert!(code == Some(0) && lines[0].contains(r#""wrong":0"#), "{flags}: {log}");
    }
}

#[test]
fn run_does_not_wait_for_a_rank_that_exits_without_joining() {
    let script = format!("[ $RANK = 1 ] || echo connect | '{PUPPET}'");
    assert_eq!(
        finish(&["run", "-n", "2", "sh", "-c", &script]).1,
        ["[0] RankLeft [1] rank 1 exited without joining"]
    );
}

#[test]
fn bench_refuses_what_it_cannot_measure() {
    for (flag, value, reason) in [
        ("--sizes", "7", "no whole number of f32"),
        ("--sizes", "4X", "expected a size"),
        ("--ranks", "0", "0 is not in"),
        ("--compression", "fp8", "expected one of none, bf16, int8"),
        ("--compression", "int8", "nothing is compressed within a host"),
        ("--compression=int8", "--op=max", "needs a sum or a mean of floats"),
        ("--compression=bf16", "--dtype=f16", "bf16 does not compress f16"),
    ] {
        let (code, _, log) = finish(&["bench", flag, value]);
        assert!(code != Some(0) && log.contains(reason), "{log}");
    }
}

#[test]
fn bench_joins_a_launchers_job_and_fails_on_a_wrong_element() {
    let job = Job::new(2);
    let mut command = allrail(&["bench", "--sizes", "8", "--iterations", "1", "--json"]);
    command.envs([
        ("OMPI_COMM_WORLD_RANK", "0"),
        ("OMPI_COMM_WORLD_SIZE", "2"),
        ("ALLRAIL_STANDALONE", "1"),
    ]);
    let mut bench = Process::start(command.env("ALLRAIL_COORDINATOR", job.address.to_string()));

    // This rank makes the same calls as the benchmark, but with inputs that the benchmark does not
    // expect.
    let world = Communicator::connect(job.settings(1)).unwrap();
    let call = || world.all_reduce(&mut [0.5f32; 2], Op::Sum).unwrap();
    (0..2).for_each(|_| call());
    for _ in 0..2 {
        world.barrier().unwrap();
        call();
        world.all_reduce(&mut [0f64], Op::Max).unwrap();
    }
    world.all_reduce(&mut [0u64; 2], Op::Sum).unwrap();
    (0..2).for_each(|_| call());
    [Op::Sum, Op::Max].into_iter().for_each(|op| world.all_reduce(&mut [0u64], op).unwrap());

    let (status, lines, log) = bench.finish();
    assert!(status.code() == Some(1) && log.contains("8 elements were wrong"), "{log}");
    assert!(lines[0].contains(r#""wrong":8"#));
}

#[test]
fn each_subcommand_has_help_and_bash_completes_its_options() {
    let (_, script, _) = finish(&["completions", "Bash"]);
    let (_, help, _) = finish(&["--help"]);
    let listed = help.iter().skip_while(|line| *line != "Commands:").skip(1);
    let names = Vec::from_iter(listed.map_while(|line| line.split_whitespace().next()));
    assert!(names.len() >= 10, "{help:?}");
    for name in names.into_iter().filter(|&name| name != "help") {
        let (code, help, _) = finish(&[name, "--help"]);
        assert!(
            code == Some(0) && help[2].starts_with(&format!("Usage: allrail {name}")),
            "{help:?}"
        );
    }
    let complete = r#"try() {
        COMP_WORDS=(allrail "$@"); COMP_CWORD=$#; _allrail allrail "${@: -1}" "${@: -2:1}"; echo $COMPREPLY
    }
    try run --min; try bench all-r; try bench --dtype bf; try tune --transport t"#;
    let script = format!("{}\n{complete}", script.join("\n"));
    let (_, words, log) =
        Process::start(std::process::Command::new("bash").args(["-c", &script])).finish();
    assert_eq!(words, ["--min-size", "all-reduce", "bf16", "tcp"], "{log}");
    let (_, fish, _) = finish(&["completions", "fish"]);
    let offers_operations =
        |line: &&String| line.contains("bench'") && line.contains("all-reduce ");
    assert_eq!(fish.iter().filter(offers_operations).count(), 1, "{fish:?}");
}

#[test]
fn the_help_of_run_lists_only_elastic_options_as_such() {
    let (_, help, _) = finish(&["run", "--help"]);
    let elastic = help.iter().skip_while(|line| !line.starts_with("Elastic jobs")).skip(1);
    let options = Vec::from_iter(elastic.map_while(|line| line.split_whitespace().next()));
    assert_eq!(options, ["--min-size", "--max-size", "--restarts"]);
}
