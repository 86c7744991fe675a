//! Completes and checks the settings, for a rank, an elastic member or a process of several peers.

use crate::{Config, Environment, Settings, launcher, parse, parse_address};
use allrail_types::{Error, MAX_NAME_BYTES, MAX_WORLD_SIZE, Result, Timeout};
use std::collections::BTreeMap;
use std::time::Duration;

/// Dropping a member costs an elastic job one step, so it need not wait as long as a fixed job.
const ELASTIC_HEARTBEAT_TIMEOUT: Timeout = Timeout::by_default(Duration::from_secs(10));

/// No wait is longer, so that adding one to the present time cannot overflow.
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

impl Config {
    /// Completes `settings` from `environment`, and checks them.
    pub fn resolve(settings: Settings, environment: &Environment) -> Result<Self> {
        let mut settings = settings.read(environment)?;
        launcher::fill_in(&mut settings, environment)?;
        let mut config = settings.or_defaults();
        config.coordinator = parse_address(&config.coordinator)?;
        if config.coordinator.ends_with(":0") {
            return Err(Error::invalid(
                "ALLRAIL_COORDINATOR has port 0, at which no rank could find it",
            ));
        }
        let Self { rank, world_size, .. } = config;
        if !(1..=MAX_WORLD_SIZE as usize).contains(&world_size) {
            return Err(Error::invalid(format!(
                "the world size is {world_size}, but must be between 1 and {MAX_WORLD_SIZE}"
            )));
        }
        if rank >= world_size {
            return Err(Error::invalid(format!("a world of {world_size} has no rank {rank}")));
        }
        config.timeout =
            config.timeout.map(|timeout| check_timeout("ALLRAIL_TIMEOUT", timeout)).transpose()?;
        config.startup_timeout = check_timeout("ALLRAIL_STARTUP_TIMEOUT", config.startup_timeout)?;
        for (variable, Timeout { time, .. }, least) in [
            ("ALLRAIL_CLOSE_TIMEOUT", &mut config.close_timeout, Duration::ZERO),
            ("ALLRAIL_HEARTBEAT_TIMEOUT", &mut config.heartbeat_timeout, Duration::from_secs(1)),
            ("ALLRAIL_LINK_TIMEOUT", &mut config.link_timeout, Duration::from_millis(100)),
        ] {
            *time = check_timeout(variable, *time)?;
            if *time < least {
                return Err(Error::invalid(format!(
                    "{variable} is {time:?}, but must be at least {least:?}"
                )));
            }
        }
        for (variable, value, range) in [
            ("ALLRAIL_RDMA_TRAFFIC_CLASS", config.rdma_traffic_class, 0..=255),
            ("ALLRAIL_RDMA_SERVICE_LEVEL", config.rdma_service_level, 0..=15),
            ("ALLRAIL_RDMA_TIMEOUT_EXPONENT", config.rdma_timeout_exponent, 1..=31),
            ("ALLRAIL_RDMA_RETRIES", config.rdma_retries, 0..=7),
            ("ALLRAIL_WORKERS", config.workers.unwrap_or(0), 0..=64),
        ] {
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                return Err(Error::invalid(format!(
                    "{variable} is {value}, but must be from {least} to {most}"
                )));
            }
        }
        config.profile.take_if(|path| path.as_os_str().is_empty());
        if config.probe && config.profile.is_some() {
            return Err(Error::invalid(
                "ALLRAIL_PROFILE and ALLRAIL_PROBE are both set, but only one can tune the job",
            ));
        }
        config.stall_warning = config
            .stall_warning
            .map(|time| check_timeout("ALLRAIL_STALL_WARNING", time))
            .transpose()?;
        config.checkpoints.take_if(|path| path.as_os_str().is_empty());
        config.records.take_if(|path| path.as_os_str().is_empty());
        config.rail_settings()?;
        config.metrics_address()?;
        Ok(config)
    }

    /// [`resolve`](Self::resolve), for a process whose ranks have yet to be assigned.
    pub fn resolve_node(settings: Settings, environment: &Environment) -> Result<Self> {
        let mut settings = settings.rank(0).world_size(1).read(environment)?;
        settings.job.get_or_insert_with(|| launcher::job(environment));
        Self::resolve(settings, environment)
    }

    /// [`resolve`](Self::resolve) for an elastic member, with the maximum size as the world size.
    /// Also returns how many members the launcher has started, or else the maximum size.
    pub fn resolve_elastic(settings: Settings, environment: &Environment) -> Result<(Self, usize)> {
        let mut settings = settings.rank(0).standalone(true).read(environment)?;
        settings.heartbeat_timeout.get_or_insert(ELASTIC_HEARTBEAT_TIMEOUT);
        let started = settings
            .world_size
            .map_or_else(|| launcher::size(environment), |size| Ok(Some(size)))?;
        let most = settings.max_size.or(started).ok_or_else(|| {
            Error::invalid(
                "ALLRAIL_MAX_SIZE is not set: set it, or start the program with `allrail run --min-size`",
            )
        })?;
        if !(1..=MAX_WORLD_SIZE as usize).contains(&most) {
            return Err(Error::invalid(format!(
                "ALLRAIL_MAX_SIZE is {most}, but must be between 1 and {MAX_WORLD_SIZE}"
            )));
        }
        let mut config = Self::resolve(settings.world_size(most).max_size(most), environment)?;
        config.name = config.name.trim().into();
        config.checkpoint_interval = config.checkpoint_interval.min(LONGEST_TIMEOUT);
        let Self { min_size, name, .. } = &config;
        let problem = if !(1..=most).contains(min_size) {
            format!(
                "ALLRAIL_MIN_SIZE is {min_size}, but must be between 1 and the greatest size, {most}"
            )
        } else if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            format!("ALLRAIL_NAME must be one line of at most {MAX_NAME_BYTES} bytes")
        } else if config.checkpoint_interval.is_zero() {
            "ALLRAIL_CHECKPOINT_INTERVAL is zero: give the time between checkpoints".into()
        } else if config.probe || config.profile.is_some() {
            "an elastic job cannot use ALLRAIL_PROFILE or ALLRAIL_PROBE, which fit one size".into()
        } else {
            return Ok((config, started.unwrap_or(most).min(most)));
        };
        Err(Error::invalid(problem))
    }

    /// Whether the rank writes a job file and flight records.
    pub fn writes_files(&self) -> bool {
        let is_off = |word: &str| {
            word.eq_ignore_ascii_case("none") || parse::Parse::parse(word) == Ok(false)
        };
        !self.records.as_ref().and_then(|path| path.to_str()).is_some_and(is_off)
    }

    /// The settings that all ranks must share, as text by variable.
    pub fn terms(&self) -> BTreeMap<String, String> {
        [
            ("ALLRAIL_HEARTBEAT_TIMEOUT", format!("{:?}", self.heartbeat_timeout.time)),
            ("ALLRAIL_MEMORY", self.memory.0.to_string()),
            ("ALLRAIL_PROBE", u8::from(self.probe).to_string()),
            ("ALLRAIL_SHAPE", self.shape.to_string()),
            ("ALLRAIL_STRICT", u8::from(self.strict).to_string()),
            ("ALLRAIL_DETERMINISTIC", u8::from(self.deterministic).to_string()),
        ]
        .into_iter()
        // The path itself may differ between hosts.
        .chain(self.checkpoints.iter().map(|_| ("ALLRAIL_CHECKPOINTS", "a folder".into())))
        .map(|(variable, value)| (variable.to_owned(), value))
        .collect()
    }
}

/// Refuses zero, which some libraries read as "at once" and others as "never".
pub fn check_timeout(name: &str, timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        return Err(Error::invalid(format!(
            "{name} is zero, which is no timeout: give a length of time"
        )));
    }
    Ok(timeout.min(LONGEST_TIMEOUT))
}
