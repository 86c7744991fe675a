//! Child processes that a test talks to line by line.

use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long a test waits for anything before it calls that a hang.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(90);

/// A loopback address that no other test uses, for a coordinator that binds it later.
pub fn own_address() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    format!("127.{}.{middle}.{low}:{}", high + 1, 20_000 + NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Reads a field of a process's `/proc/PID/status` that is in KiB, such as `VmHWM`.
pub fn memory_kib(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap().trim().trim_end_matches(" kB").parse().unwrap()
}

/// A child that is killed when dropped.
pub struct Process {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

impl Process {
    /// Starts `command` with all three streams piped.
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = lines(child.stdout.take().unwrap());
        let stderr = lines(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    /// Writes a line to its input.
    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// The next line of its output.
    #[track_caller]
    pub fn line(&self) -> String {
        self.stdout.recv_timeout(TEST_TIMEOUT).unwrap_or_else(|cause| {
            panic!("{cause}; it said {:?}", self.stderr.try_iter().collect::<Vec<_>>())
        })
    }

    /// Like [`Self::line`], but returns `None` if the output has ended.
    #[track_caller]
    pub fn line_unless_ended(&self) -> Option<String> {
        let line = self.stdout.recv_timeout(TEST_TIMEOUT);
        assert_ne!(line, Err(std::sync::mpsc::RecvTimeoutError::Timeout));
        line.ok()
    }

    /// Writes a line and reads one.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.line()
    }

    /// The next line on its standard error that contains `text`.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.stderr.recv_timeout(TEST_TIMEOUT).ok());
        lines.find(|line| line.contains(text)).unwrap_or_else(|| panic!("it never logged {text:?}"))
    }

    /// The lines on its standard error that have not been read yet.
    pub fn log(&self) -> Vec<String> {
        self.stderr.try_iter().collect()
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its input and waits for it to exit. Returns its status, and the unread stdout and
    /// stderr.
    #[track_caller]
    pub fn finish(&mut self) -> (ExitStatus, Vec<String>, String) {
        self.child.stdin.take();
        let deadline = Instant::now() + TEST_TIMEOUT;
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                let log = self.stderr.iter().map(|line| line + "\n").collect();
                return (status, self.stdout.iter().collect(), log);
            }
            assert!(Instant::now() < deadline, "it does not exit");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines(stream: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        BufReader::new(stream).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    receiver
}
