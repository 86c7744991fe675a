//! Runs this test binary again as a launcher, with an `sh` script as its ranks.

use allrail_launch::JobSpec;
use rustix::process::{Pid, Signal};
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// Shell functions for the scripts. They write pids to files, so that tests can wait for the
/// processes and signal them.
const PRELUDE: &str = r#"
    note() { echo "$2" > "$1.tmp"; mv "$1.tmp" "$1"; }
    ready() { note "rank$RANK" $$; }
    await() { until [ -e "$1" ]; do sleep 0.01; done; }
"#;

/// The launcher's `main`. It does nothing unless another test starts it with `TEST_SCRIPT` set.
#[test]
fn launcher() {
    let Ok(script) = std::env::var("TEST_SCRIPT") else { return };
    let variable = |name| std::env::var(name).unwrap();
    // Redirect stdout only now, so that the file does not get the test framework's banner.
    let stdout = File::options().append(true).open(variable("TEST_STDOUT")).unwrap();
    rustix::stdio::dup2_stdout(stdout).unwrap();
    let job = JobSpec {
        ranks: variable("TEST_RANKS").parse().unwrap(),
        program: variable("TEST_PROGRAM").into(),
        args: vec!["-c".into(), format!("{PRELUDE}{script}").into()],
        env: vec![("EXTRA".into(), "a b".into()), ("RANK".into(), "overridden".into())],
        prefix: variable("TEST_PREFIX") == "true",
    };
    let (code, text) = match allrail_launch::run(&job, |_| {}) {
        Ok(outcome) => (outcome.exit_code(), outcome.to_string()),
        Err(error) => (127, error.to_string()),
    };
    fs::write("outcome", text).unwrap();
    std::process::exit(code.into());
}

pub struct Launcher {
    pub command: Command,
    pub dir: TempDir,
    child: Option<Child>,
}

impl Launcher {
    pub fn new(ranks: u32, script: &str) -> Self {
        let mut launcher = Self::through(&["env"], ranks, script);
        launcher.command.process_group(0);
        launcher
    }

    /// A launcher whose command line is appended to `wrapper`.
    pub fn through(wrapper: &[&str], ranks: u32, script: &str) -> Self {
        let dir = TempDir::new().unwrap();
        File::create(dir.path().join("stdout")).unwrap();
        let stderr = File::options().append(true).create(true).open(dir.path().join("stderr"));
        let mut command = Command::new(wrapper[0]);
        command
            .args(&wrapper[1..])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "harness::launcher"])
            .current_dir(&dir)
            .envs([("TEST_SCRIPT", script), ("TEST_RANKS", &ranks.to_string())])
            .envs([("TEST_PROGRAM", "sh"), ("TEST_PREFIX", "true"), ("TEST_STDOUT", "stdout")])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr.unwrap());
        Self { command, dir, child: None }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn start(mut self) -> Self {
        self.child = Some(self.command.spawn().unwrap());
        self
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Waits for the launcher's exit code and its description of the outcome.
    pub fn end(&mut self) -> (i32, String) {
        let child = self.child.as_mut().unwrap();
        until("the launcher exits", || child.try_wait().unwrap().is_some());
        (child.wait().unwrap().code().unwrap_or(-1), self.text("outcome"))
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.dir.path().join(name)).unwrap_or_default()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn sorted_lines(&self, name: &str) -> Vec<String> {
        let mut lines: Vec<_> = self.text(name).lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    pub fn touch(&self, name: &str) {
        File::create(self.dir.path().join(name)).unwrap();
    }

    /// Waits until a script has written a pid with `note`, and returns the pid.
    pub fn noted(&self, name: &str) -> Pid {
        until(name, || !self.bytes(name).is_empty());
        Pid::from_raw(self.text(name).trim().parse().unwrap()).unwrap()
    }

    pub fn ranks<const N: usize>(&self) -> [Pid; N] {
        std::array::from_fn(|rank| self.noted(&format!("rank{rank}")))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

pub fn is_dead(pid: Pid) -> bool {
    matches!(state(pid), None | Some('Z' | 'X'))
}

pub fn is_stopped(pid: Pid) -> bool {
    state(pid) == Some('T')
}
