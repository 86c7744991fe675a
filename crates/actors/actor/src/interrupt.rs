//! Lets a language binding end start-up's waits, as Python must on Ctrl-C.

use allrail_types::Result;
use std::sync::OnceLock;

static CHECK: OnceLock<fn() -> Result<()>> = OnceLock::new();

/// Has `check` called now and then by every thread that waits in start-up. An error ends the wait.
pub fn watch_interrupts(check: fn() -> Result<()>) {
    let _ = CHECK.set(check);
}

/// Runs that check, if there is one.
pub fn interrupted() -> Result<()> {
    CHECK.get().map_or(Ok(()), |check| check())
}
