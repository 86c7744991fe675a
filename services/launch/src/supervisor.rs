//! Supervises a job, from the start of its first rank to its last byte of output.

use crate::descendants::{Descendants, Target};
use crate::job::JobSpec;
use crate::outcome::{LaunchError, Outcome};
use crate::output::Output;
use crate::ranks::Ranks;
use crate::recovery::{Recovery, Response};
use crate::signals::Signals;
use crate::spawn::Spawner;
use crate::sys;
use rustix::process::{Pid, Signal};
use std::collections::HashSet;
use std::io::{self, PipeWriter, Write};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// Failures within this time count as one event, since the peers of a dying rank may exit before it
/// does.
const SIMULTANEOUS: Duration = Duration::from_millis(100);
/// After a failure or an interruption, how long processes have to report and exit before they get
/// SIGTERM.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// After success, how long leftover processes, such as a `tee`, have to exit by themselves.
const LEFTOVER_GRACE: Duration = Duration::from_millis(250);
/// The time from a terminating signal to SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(10);
/// How long to wait after SIGKILL. A process may be stuck in the kernel, or the launcher may lack
/// permission to kill it.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look for adopted orphans while a job is ending. No signal announces them.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn run(
    job: &JobSpec,
    observer: Box<dyn Fn(u32)>,
    recovery: Option<Recovery>,
) -> Result<Outcome, LaunchError> {
    if !(1..=allrail_types::MAX_WORLD_SIZE).contains(&job.ranks) {
        return Err(LaunchError::Ranks(job.ranks));
    }
    let mut supervisor = Supervisor::new(job, observer, recovery).map_err(LaunchError::System)?;
    let output = supervisor.start(job);
    if output.is_err() {
        supervisor.kill_at.no_later_than(Duration::ZERO);
    }
    supervisor.wait_for_processes();
    supervisor.flush(output?);
    Ok(supervisor.outcome)
}

/// A time on the supervisor's clock, which can only be brought forward.
#[derive(Default)]
struct Deadline(Option<Duration>);

impl Deadline {
    fn no_later_than(&mut self, time: Duration) {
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
    /// The coordinator of an elastic job.
    coordinator: Option<Pid>,
    /// In an elastic job, each rank's stdout and stderr. A restarted rank reuses them.
    pipes: Vec<[PipeWriter; 2]>,
    signals: Signals,
    descendants: Descendants,
    ranks: Ranks,
    outcome: Outcome,
    started: Instant,
    suspended: Duration,
    interrupted: bool,
    /// After this time, further failures do not change the outcome. They count as its effects.
    outcome_final_at: Deadline,
    terminate_at: Deadline,
    kill_at: Deadline,
    abandon_at: Deadline,
    /// The targets that have been sent SIGTERM.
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
            descendants: Descendants::adopt_orphans(),
            ranks: Ranks::new()?,
            outcome: Outcome::Success,
            started: Instant::now(),
            suspended: Duration::ZERO,
            interrupted: false,
            outcome_final_at: Deadline::default(),
            terminate_at: Deadline::default(),
            kill_at: Deadline::default(),
            abandon_at: Deadline::default(),
            terminated: HashSet::new(),
        })
    }

    /// The supervisor's clock. Like the ranks, it stops between Ctrl-Z and `fg`.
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
            let cannot_start = |cause| LaunchError::Start { program: job.program.clone(), cause };
            self.adopt(rank, self.spawner.spawn(rank, &pipes).map_err(cannot_start)?);
            readers.push([output, errors]);
            self.pipes.extend(self.recovery.is_some().then_some(pipes));
        }
        Output::start(readers, job.prefix).map_err(LaunchError::System)
    }

    fn adopt(&mut self, rank: u32, pid: Pid) {
        self.ranks.add(rank, pid);
        self.descendants.add_rank(pid);
    }

    fn start_coordinator(&mut self) -> io::Result<()> {
        let start = |recovery: &Recovery| self.spawner.spawn_coordinator(&recovery.coordinator);
        self.coordinator = self.recovery.as_ref().map(start).transpose()?;
        Ok(())
    }

    /// Restarts the coordinator if it has ended while ranks need it. If it exited with an error,
    /// the job fails, since a new coordinator would get the same error.
    fn watch_coordinator(&mut self) {
        let ended = self.ranks.others.iter().find(|(pid, _)| Some(*pid) == self.coordinator);
        let Some(&(_, status)) = ended else { return };
        self.coordinator = None;
        let is_needed = self.ranks.live().len() > 0 && self.outcome == Outcome::Success;
        let has_failed = status.code().is_some_and(|code| code != 0);
        if is_needed && (has_failed || self.start_coordinator().is_err()) {
            self.outcome = Outcome::CoordinatorFailed;
            self.outcome_final_at.no_later_than(self.now());
            self.kill_at.no_later_than(self.now());
        }
    }

    /// Handles a rank's failure in an elastic job. Returns false if the failure must end the job.
    fn recovers(&mut self, rank: u32, status: ExitStatus) -> bool {
        let Some(recovery) = self.recovery.as_mut().filter(|_| self.outcome == Outcome::Success)
        else {
            return false;
        };
        let response = recovery.respond(rank, self.ranks.live().len());
        let restarts = recovery.restarts;
        let consequence = match response {
            Response::Fail => return false,
            Response::Ignore => return true,
            Response::Continue => "no restart is left".into(),
            Response::Restart => match self.spawner.spawn(rank, &self.pipes[rank as usize]) {
                Ok(pid) => {
                    self.adopt(rank, pid);
                    let plural = if restarts == 1 { "" } else { "s" };
                    format!("it is started again, which leaves {restarts} restart{plural}")
                }
                Err(cause) => format!("it cannot be started again: {cause}"),
            },
        };
        // Write to the rank's own stderr, so that the line stays whole and in order.
        let failure = Outcome::Failed { rank, status, is_member: true };
        let line = format!("allrail: {failure}; {consequence}\n");
        let mut pipe = self.pipes[rank as usize][1].try_clone();
        let _ = std::thread::Builder::new()
            .spawn(move || pipe.as_mut().map(|pipe| pipe.write_all(line.as_bytes())).is_ok());
        true
    }

    /// Handles exits and signals until all of the job's processes have ended.
    fn wait_for_processes(&mut self) {
        loop {
            for (rank, status) in self.ranks.reap() {
                self.on_exit(rank, status);
            }
            self.watch_coordinator();
            let now = self.now();
            let ranks_gone = self.ranks.live().len() == 0;
            if ranks_gone {
                let time =
                    if self.outcome == Outcome::Success { LEFTOVER_GRACE } else { EXIT_GRACE };
                self.terminate_at.no_later_than(now + time);
            }
            if ranks_gone || self.terminate_at.passed(now) || self.kill_at.passed(now) {
                let mut targets = self.descendants.children();
                // Spare the coordinator while ranks run, since they need it to leave the job.
                let coordinator = self.coordinator.map(Target::Group);
                targets.retain(|&target| ranks_gone || Some(target) != coordinator);
                targets.extend(self.ranks.live().map(Target::Group));
                if targets.is_empty() || self.abandon_at.passed(now) {
                    return;
                }
                self.escalate(targets, now);
            }
            let ending = self.terminate_at.0.or(self.kill_at.0).is_some();
            for signal in self.signals.wait(None, ending.then_some(POLL_INTERVAL)) {
                self.on_signal(signal);
            }
        }
    }

    /// Sends SIGTERM or SIGKILL to `targets`, if its deadline has passed.
    fn escalate(&mut self, targets: HashSet<Target>, now: Duration) {
        if self.kill_at.passed(now) {
            self.abandon_at.no_later_than(now + KILL_TIMEOUT);
            // A rank may have left the group that it led.
            let ranks = self.ranks.live().map(Target::Process);
            targets.into_iter().chain(ranks).for_each(|target| target.send(Signal::KILL));
        } else if self.terminate_at.passed(now) {
            self.kill_at.no_later_than(now + KILL_GRACE);
            for target in targets.into_iter().filter(|&target| self.terminated.insert(target)) {
                target.send(Signal::TERM);
                target.send(Signal::CONT);
            }
        }
    }

    /// Waits until all output has been written. The wait has a limit only after an interruption.
    fn flush(&mut self, mut output: Output) {
        output.finish();
        let mut give_up_at = Deadline::default();
        while !output.is_done() && !give_up_at.passed(self.now()) {
            let timeout = self.interrupted.then_some(POLL_INTERVAL);
            for signal in self.signals.wait(Some(output.done()), timeout) {
                self.on_signal(signal);
            }
            if self.interrupted {
                give_up_at.no_later_than(self.now() + EXIT_GRACE);
            }
        }
    }

    fn on_exit(&mut self, rank: u32, status: ExitStatus) {
        (self.observer)(rank);
        let now = self.now();
        // A rank that was dropped for being frozen or hung would never end by itself.
        if self.recovery.as_ref().is_some_and(|job| job.has_finished_without(self.ranks.numbers()))
        {
            self.terminate_at.no_later_than(now + KILL_GRACE);
        }
        if status.success() || self.outcome_final_at.passed(now) || self.recovers(rank, status) {
            return;
        }
        if let Outcome::Failed { status: first, .. } = self.outcome
            && blame_priority(first) >= blame_priority(status)
        {
            return;
        }
        self.outcome = Outcome::Failed { rank, status, is_member: self.recovery.is_some() };
        self.outcome_final_at.no_later_than(now + SIMULTANEOUS);
        self.terminate_at.no_later_than(now + EXIT_GRACE);
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => {}
            // Send these only to the ranks. They would kill child processes that do not expect
            // them.
            Signal::USR1 | Signal::USR2 => {
                self.ranks.live().for_each(|pid| Target::Process(pid).send(signal));
            }
            Signal::TSTP => {
                let since = Instant::now();
                // Stop the coordinator too, or it would drop the ranks for missing heartbeats.
                let coordinator = self.coordinator.map(Target::Group);
                coordinator.inspect(|target| target.send(Signal::STOP));
                self.signal_groups(Signal::STOP);
                sys::suspend();
                self.signal_groups(Signal::CONT);
                coordinator.inspect(|target| target.send(Signal::CONT));
                self.suspended += since.elapsed();
            }
            Signal::INT if self.interrupted => self.kill_at.no_later_than(self.now()),
            _ => self.interrupt(signal),
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        if self.outcome == Outcome::Success {
            self.outcome = Outcome::Interrupted { signal: signal.as_raw() };
        }
        self.interrupted = true;
        self.outcome_final_at.no_later_than(self.now());
        self.kill_at.no_later_than(self.now() + KILL_GRACE);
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

/// How likely a failure is to be the cause of simultaneous failures. Exit code 1 ranks lowest,
/// since a rank that loses a peer exits with it.
fn blame_priority(status: ExitStatus) -> u8 {
    match status.code() {
        Some(1) => 0,
        Some(_) => 1,
        None => 2,
    }
}
