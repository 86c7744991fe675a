//! The settings of an elastic job's member, which has no rank until it is given a seat.

use crate::{Config, Environment, Settings, launcher};
use allrail_types::{Error, MAX_NAME_BYTES, MAX_WORLD_SIZE, Result, Timeout};
use std::time::Duration;

/// Dropping a member costs an elastic job one step, so it need not wait as long as a fixed job.
const HEARTBEAT_TIMEOUT: Timeout = Timeout::by_default(Duration::from_secs(10));

impl Config {
    /// [`resolve`](Self::resolve) for an elastic member, with the maximum size as the world size.
    /// Also returns how many members the launcher has started, or else the maximum size.
    pub fn resolve_elastic(settings: Settings, environment: &Environment) -> Result<(Self, usize)> {
        let mut settings = settings.rank(0).standalone(true).read(environment)?;
        settings.heartbeat_timeout.get_or_insert(HEARTBEAT_TIMEOUT);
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
        let Self { min_size, name, .. } = &config;
        let problem = if !(1..=most).contains(min_size) {
            format!(
                "ALLRAIL_MIN_SIZE is {min_size}, but must be between 1 and the greatest size, {most}"
            )
        } else if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            format!("ALLRAIL_NAME must be one line of at most {MAX_NAME_BYTES} bytes")
        } else if config.probe || config.profile.is_some() {
            "an elastic job cannot use ALLRAIL_PROFILE or ALLRAIL_PROBE, which fit one size".into()
        } else {
            return Ok((config, started.unwrap_or(most).min(most)));
        };
        Err(Error::invalid(problem))
    }
}
