//! The state machines on virtual time, with faults that a seed decides. `SEED=n` replays one run.
#![allow(unsafe_code)]

mod barriers;
mod connection;
mod direct;
mod elastic;
mod fixed;
mod large;
mod network;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// Names the seed if its run panics.
struct SeedGuard(u64);

impl Drop for SeedGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay it with SEED={}", self.0);
        }
    }
}
