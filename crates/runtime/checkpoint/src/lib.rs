//! Saves an elastic job's state as safetensors files, and finds the newest whole one.
//!
//! A [`Snapshot`] is a copy of the state in memory. A [`Folder`] writes it, and later opens it as a
//! [`Checkpoint`].

mod file;
mod folder;
#[cfg(test)]
mod tests;

pub use file::{Checkpoint, Snapshot};
pub use folder::Folder;
