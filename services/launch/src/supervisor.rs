//! A job's life, from its first rank's start to its last byte of output.

use crate::family::{Family, Target};
use crate::output::Output;
use crate::ranks::Ranks;
use crate::recovery::Response;
use crate::signals::Signals;
use crate::spawn::Spawner;
use crate::{JobSpec, LaunchError, Outcome, Recovery, sys};
use rustix::process::{Pid, Signal};
use std::collections::HashSet;
use std::io::{self, PipeWriter, Write};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// Failures this close count as one event: a dying rank's peers can be gone before it is.
const TOGETHER: Duration = Duration::from_millis(100);
/// After a failure or an interruption, the time to report and exit before we send SIGTERM.
const REPORT: Duration = Duration::from_secs(2);
/// After success, the time for what the ranks left behind, such as a `tee`, to end by itself.
const LINGER: Duration = Duration::from_millis(250);
/// From a terminating signal to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// From SIGKILL to giving up on a process that is stuck in the kernel, or not ours to kill.
const ABANDON: Duration = Duration::from_secs(10);
/// No signal announces an adopted orphan, so a job that is ending looks this often.
const TICK: Duration = Duration::from_millis(50);

pub(crate) fn run(
    job: &JobSpec,
    observer: Box<dyn Fn(u32)>,
    recovery: Option<Recovery>,
) -> Result<Outcome, LaunchError> {
    let mut supervisor = Supervisor::new(job, observer, recovery).map_err(LaunchError::System)?;
    let output = supervisor.start(job);
    if output.is_err() {
        supervisor.kill_at.advance_to(Duration::ZERO);
    }
    supervisor.outlive_processes();
    supervisor.flush(output?);
    Ok(supervisor.outcome)
}

/// A time on the supervisor's clock, which can only be brought forward.
#[derive(Default)]
struct Deadline(Option<Duration>);

impl Deadline {
    fn advance_to(&mut self, time: Duration) {
        self.0 = Some(self.0.map_or(time, |old| old.min(time)));
    }

    fn passed(&self, now: Duration) -> bool {
        self.0.is_some_and(|time| time <= now)
    }
}

struct Supervisor {
    observer: Box<dyn Fn(u32)>,
    spawner: Spawner,
    recovery: Option<Recovery>,
    /// An elastic job's, and by rank the pipes that each successor gets too.
    coordinator: Option<Pid>,
    pipes: Vec<[PipeWriter; 2]>,
    signals: Signals,
    family: Family,
    ranks: Ranks,
    outcome: Outcome,
    started: Instant,
    suspended: Duration,
    interrupted: bool,
    /// From here on, a failure is an effect of the outcome and not its cause.
    settled_at: Deadline,
    terminate_at: Deadline,
    kill_at: Deadline,
    abandon_at: Deadline,
    /// Whatever has had its SIGTERM.
    terminated: HashSet<Target>,
}

impl Supervisor {
    fn new(
        job: &JobSpec,
        observer: Box<dyn Fn(u32)>,
        recovery: Option<Recovery>,
    ) -> io::Result<Self> {
        Ok(Self {
            observer,
            spawner: Spawner::new(job, recovery.is_some()),
            recovery,
            coordinator: None,
            pipes: Vec::new(),
            signals: Signals::catch()?,
            family: Family::adopt_orphans()?,
            ranks: Ranks::new()?,
            outcome: Outcome::Success,
            started: Instant::now(),
            suspended: Duration::ZERO,
            interrupted: false,
            settled_at: Deadline::default(),
            terminate_at: Deadline::default(),
            kill_at: Deadline::default(),
            abandon_at: Deadline::default(),
            terminated: HashSet::new(),
        })
    }

    /// A clock that stands still between Ctrl-Z and `fg`, as the ranks do.
    fn now(&self) -> Duration {
        self.started.elapsed().saturating_sub(self.suspended)
    }

    fn start(&mut self, job: &JobSpec) -> Result<Output, LaunchError> {
        self.start_coordinator().map_err(LaunchError::System)?;
        let mut readers = Vec::new();
        for rank in 0..job.ranks {
            let pipe = || io::pipe().map_err(LaunchError::System);
            let (output, out) = pipe()?;
            let (errors, err) = pipe()?;
            let pipes = [out, err];
            let pid = self.spawner.spawn(rank, &pipes);
            self.adopt(
                rank,
                pid.map_err(|cause| LaunchError::Start { program: job.program.clone(), cause })?,
            );
            readers.push([output, errors]);
            self.pipes.extend(self.recovery.is_some().then_some(pipes));
        }
        Output::start(readers, job.prefix).map_err(LaunchError::System)
    }

    fn adopt(&mut self, rank: u32, pid: Pid) {
        self.ranks.add(rank, pid);
        self.family.add_rank(pid);
    }

    fn start_coordinator(&mut self) -> io::Result<()> {
        let start = |recovery: &Recovery| self.spawner.spawn_coordinator(&recovery.coordinator);
        self.coordinator = self.recovery.as_ref().map(start).transpose()?;
        Ok(())
    }

    /// It exits with an error only for what a successor would find too.
    fn watch_coordinator(&mut self) {
        let ended = self.ranks.others.iter().find(|(pid, _)| Some(*pid) == self.coordinator);
        let Some(&(_, status)) = ended else { return };
        self.coordinator = None;
        let is_needed = self.ranks.live().len() > 0 && self.outcome == Outcome::Success;
        if is_needed
            && (status.code().is_some_and(|code| code != 0) || self.start_coordinator().is_err())
        {
            self.outcome = Outcome::Uncoordinated;
            self.settled_at.advance_to(self.now());
            self.kill_at.advance_to(self.now());
        }
    }

    /// Whether an elastic job is none the worse for this failure.
    fn recovers(&mut self, rank: u32, status: ExitStatus) -> bool {
        let Some(recovery) = self.recovery.as_mut().filter(|_| self.outcome == Outcome::Success)
        else {
            return false;
        };
        let response = recovery.respond(rank, self.ranks.live().len());
        let restarts = recovery.restarts;
        let sequel = match response {
            Response::Fail => return false,
            Response::Ignore => return true,
            Response::Carry => "no restart is left".into(),
            Response::Restart => match self.spawner.spawn(rank, &self.pipes[rank as usize]) {
                Ok(pid) => {
                    self.adopt(rank, pid);
                    format!("it is started again, which leaves {restarts} restarts")
                }
                Err(cause) => format!("it cannot be started again: {cause}"),
            },
        };
        // Through the rank's own pipe, which keeps the line in its place and whole.
        let failure = Outcome::Failed { rank, status, is_member: true };
        let line = format!("allrail: {failure}; {sequel}\n");
        let mut pipe = self.pipes[rank as usize][1].try_clone();
        let _ = std::thread::Builder::new()
            .spawn(move || pipe.as_mut().map(|pipe| pipe.write_all(line.as_bytes())).is_ok());
        true
    }

    fn outlive_processes(&mut self) {
        loop {
            for (rank, status) in self.ranks.reap() {
                self.on_exit(rank, status);
            }
            self.watch_coordinator();
            let now = self.now();
            let ranks_gone = self.ranks.live().len() == 0;
            if ranks_gone {
                let time = if self.outcome == Outcome::Success { LINGER } else { REPORT };
                self.terminate_at.advance_to(now + time);
            }
            if ranks_gone || self.terminate_at.passed(now) || self.kill_at.passed(now) {
                let mut targets = self.family.children();
                // Ranks that are told to leave need it for that.
                targets.retain(|&target| {
                    ranks_gone || Some(target) != self.coordinator.map(Target::Group)
                });
                targets.extend(self.ranks.live().map(Target::Group));
                if targets.is_empty() || self.abandon_at.passed(now) {
                    return;
                }
                self.escalate(targets, now);
            }
            let ending = self.terminate_at.0.or(self.kill_at.0).is_some();
            for signal in self.signals.wait(None, ending.then_some(TICK)) {
                self.on_signal(signal);
            }
        }
    }

    fn escalate(&mut self, targets: HashSet<Target>, now: Duration) {
        if self.kill_at.passed(now) {
            self.abandon_at.advance_to(now + ABANDON);
            // A rank may have left the group that it led.
            let ranks = self.ranks.live().map(Target::Process);
            targets.into_iter().chain(ranks).for_each(|target| target.send(Signal::KILL));
        } else if self.terminate_at.passed(now) {
            self.kill_at.advance_to(now + GRACE);
            for target in targets.into_iter().filter(|&target| self.terminated.insert(target)) {
                target.send(Signal::TERM);
                target.send(Signal::CONT);
            }
        }
    }

    /// Waits for our output's reader for as long as it takes, unless we were told to stop.
    fn flush(&mut self, mut output: Output) {
        output.finish();
        let mut give_up_at = Deadline::default();
        while !output.is_done() && !give_up_at.passed(self.now()) {
            for signal in self.signals.wait(Some(output.done()), self.interrupted.then_some(TICK)) {
                self.on_signal(signal);
            }
            if self.interrupted {
                give_up_at.advance_to(self.now() + REPORT);
            }
        }
    }

    fn on_exit(&mut self, rank: u32, status: ExitStatus) {
        (self.observer)(rank);
        let now = self.now();
        // A rank that was dropped for being frozen or hung would never end by itself.
        if self.recovery.as_ref().is_some_and(|job| job.has_missed(self.ranks.numbers())) {
            self.terminate_at.advance_to(now + GRACE);
        }
        if status.success() || self.settled_at.passed(now) || self.recovers(rank, status) {
            return;
        }
        if let Outcome::Failed { status: first, .. } = self.outcome
            && suspicion(first) >= suspicion(status)
        {
            return;
        }
        self.outcome = Outcome::Failed { rank, status, is_member: self.recovery.is_some() };
        self.settled_at.advance_to(now + TOGETHER);
        self.terminate_at.advance_to(now + REPORT);
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => {}
            // These would kill a rank's helpers, which do not expect them.
            Signal::USR1 | Signal::USR2 => {
                self.ranks.live().for_each(|pid| Target::Process(pid).send(signal));
            }
            Signal::TSTP => {
                let since = Instant::now();
                // A coordinator that ran on would drop the ranks for their silence.
                let coordinator = self.coordinator.map(Target::Group);
                coordinator.inspect(|target| target.send(Signal::STOP));
                self.signal_groups(Signal::STOP);
                sys::suspend();
                self.signal_groups(Signal::CONT);
                coordinator.inspect(|target| target.send(Signal::CONT));
                self.suspended += since.elapsed();
            }
            Signal::INT if self.interrupted => self.kill_at.advance_to(self.now()),
            _ => self.interrupt(signal),
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        if self.outcome == Outcome::Success {
            self.outcome = Outcome::Interrupted { signal: signal.as_raw() };
        }
        self.interrupted = true;
        self.settled_at.advance_to(self.now());
        self.kill_at.advance_to(self.now() + GRACE);
        self.signal_groups(signal);
        // A stopped rank acts on a signal only once it is continued.
        self.signal_groups(Signal::CONT);
        if signal == Signal::TERM {
            self.terminated.extend(self.ranks.live().map(Target::Group));
        }
    }

    fn signal_groups(&self, signal: Signal) {
        self.ranks.live().for_each(|pid| Target::Group(pid).send(signal));
    }
}

/// How likely a failure is to have caused those around it. A rank that loses a peer exits with 1.
fn suspicion(status: ExitStatus) -> u8 {
    match status.code() {
        Some(1) => 0,
        Some(_) => 1,
        None => 2,
    }
}
