//! Verbs objects that free themselves.
//!
//! The safe API of `ibverbs` links libibverbs when the program loads, and has no RDMA write, window
//! or completion channel. So these use its types, and call the library through [`library`].

mod device;
mod library;
mod memory;
mod queue;

pub use device::{AsyncEvent, Device};
pub use memory::{Region, Window};
pub use queue::{Quality, QueuePair, WorkBatch, WorkRequest};

use std::io;
use std::ptr::NonNull;

/// Checks the result of a verb that returns null and sets `errno` on failure.
fn non_null<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// Checks the result of a verb that returns an error number.
fn check(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
