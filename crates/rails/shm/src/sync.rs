//! What a ring is made of. The model check has its own, with loom's atomics and far less room.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub const SLOTS: u64 = 256;
pub const DATA_BYTES: u64 = 1 << 20;
