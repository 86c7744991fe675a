//! Shows start-up on standard error: a spinner on a terminal, and plain lines in a log.

use allrail_settings::{Config, Progress};
use allrail_types::count;
use indicatif::ProgressBar;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

/// How long a phase runs before a log says what it is waiting for. Such lines are also at least
/// this far apart.
const LOG_AFTER: Duration = Duration::from_secs(5);

pub struct Reporter {
    /// This process's name in messages, such as `rank 3`.
    who: String,
    /// Whether the job is elastic.
    is_elastic: bool,
    /// Whether this rank reports every phase.
    shows_phases: bool,
    /// Whether this rank reports long waits and warnings.
    shows_waits: bool,
    phase: &'static str,
    began: Instant,
    /// The time in all finished phases, which leaves out what the program did in between.
    total: Duration,
    spinner: Option<ProgressBar>,
    /// When a wait was last logged, and what it was for.
    logged: (Instant, String),
}

impl Reporter {
    pub fn new(config: &Config) -> Self {
        let now = Instant::now();
        Self {
            who: format!("rank {}", config.rank),
            is_elastic: false,
            shows_phases: shows_phases(config.progress, config.rank),
            shows_waits: config.progress != Progress::Off,
            phase: "",
            began: now,
            total: Duration::ZERO,
            spinner: None,
            logged: (now, String::new()),
        }
    }

    /// A reporter for a member of an elastic job. The phases repeat in every epoch, so they are
    /// shown only if the user asks.
    pub fn for_member(config: &Config) -> Self {
        Self {
            who: config.name.clone(),
            is_elastic: true,
            shows_phases: config.progress == Progress::On,
            ..Self::new(config)
        }
    }

    pub fn warn_of_unknown_variables(&self) {
        for name in allrail_settings::unknown_variables(&allrail_settings::environment()) {
            self.notice(&format!("{name} is not a setting, and is ignored"));
        }
    }

    /// Writes a line that applies to the whole job. In a fixed job, only ranks that report phases
    /// write it. An elastic job has no lasting rank 0, so every member does.
    pub fn notice(&self, line: &str) {
        if self.is_elastic { self.warn(line) } else { self.info(line) }
    }

    pub fn begin(&mut self, phase: &'static str) {
        self.phase = phase;
        self.began = Instant::now();
        self.logged = (self.began, String::new());
    }

    pub fn waiting(&mut self, what: &str) {
        if what.is_empty() || !self.shows_waits {
            return;
        }
        let line =
            format!("{}: {} is {what} ({}s)", self.phase, self.who, self.began.elapsed().as_secs());
        if std::io::stderr().is_terminal() {
            if self.shows_phases || self.began.elapsed() >= LOG_AFTER {
                let spinner = self.spinner.get_or_insert_with(ProgressBar::new_spinner);
                spinner.set_message(format!("allrail: {line}"));
                spinner.tick();
            }
        } else if self.logged.0.elapsed() >= LOG_AFTER && self.logged.1 != what {
            self.logged = (Instant::now(), what.to_owned());
            write(&line);
        }
    }

    pub fn clear(&mut self) {
        self.spinner.take().inspect(ProgressBar::finish_and_clear);
    }

    pub fn end(&mut self, result: &str) {
        self.clear();
        let took = self.began.elapsed();
        self.total += took;
        self.info(&format!("{}: {result} in {took:.1?}", self.phase));
    }

    pub fn ready(&self, ranks: usize, rails: &str) {
        self.info(&format!("{} ready in {:.1?}; rails: {rails}", count(ranks, "rank"), self.total));
    }

    /// Writes `line` on any rank, unless progress is off.
    pub fn warn(&self, line: &str) {
        if self.shows_waits {
            write(line);
        }
    }

    /// Writes `line` if this rank reports phases.
    pub fn info(&self, line: &str) {
        if self.shows_phases {
            write(line);
        }
    }
}

fn shows_phases(progress: Progress, rank: usize) -> bool {
    progress == Progress::On || (progress == Progress::Auto && rank == 0)
}

/// Reports a phase that comes after start-up, such as opening a store.
pub fn announce(progress: Progress, rank: usize, line: &str) {
    if shows_phases(progress, rank) {
        write(line);
    }
}

/// Uses a single write, so that ranks that share a log do not mix their lines. Errors are ignored.
fn write(line: &str) {
    let _ = std::io::stderr().write_all(format!("allrail: {line}\n").as_bytes());
}

/// Writes a line without ever waiting for standard error. The line is dropped if too many are
/// queued.
pub fn log_without_blocking(line: String) {
    static LINES: std::sync::OnceLock<std::sync::mpsc::SyncSender<String>> =
        std::sync::OnceLock::new();
    let start = || {
        let (sender, lines) = std::sync::mpsc::sync_channel::<String>(1024);
        let run = move || lines.iter().for_each(|line| write(&line));
        let _ = std::thread::Builder::new().name("allrail-log".into()).spawn(run);
        sender
    };
    let _ = LINES.get_or_init(start).try_send(line);
}
