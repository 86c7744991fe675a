//! A ring's atomics and sizes. `tests/ordering.rs` replaces them with loom's atomics and smaller sizes.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub const SLOTS: u64 = 256;
pub const DATA_BYTES: u64 = 1 << 20;
