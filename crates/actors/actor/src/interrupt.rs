//! Lets a language binding end start-up's waits, as Python must on Ctrl-C.

use allrail_types::Result;
use std::sync::OnceLock;

static CHECK: OnceLock<fn() -> Result<()>> = OnceLock::new();

/// Registers `check`, which threads call periodically as they wait. Its error ends the wait.
pub fn watch_interrupts(check: fn() -> Result<()>) {
    let _ = CHECK.set(check);
}

/// Runs the check given to [`watch_interrupts`], if there is one.
pub fn interrupted() -> Result<()> {
    CHECK.get().map_or(Ok(()), |check| check())
}
