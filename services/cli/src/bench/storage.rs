//! The memory that a benchmark's calls use.

use super::values::Value;
use allrail::{Buffer, Error, Group, Result};
use std::ops::{Deref, DerefMut};

/// Where buffers come from.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Buffers {
    /// Ordinary vectors
    Heap,
    /// Ordinary vectors that are registered for RDMA
    Registered,
    /// Buffers from allrail's allocator. Above 32 MiB, ranks on the same host read them without a copy
    Shared,
}

pub enum Storage<T> {
    Heap(Vec<T>),
    Registered(Buffer<T, Vec<T>>),
    Shared(Buffer<T>),
}

impl<T: Value> Storage<T> {
    /// Allocates `count` elements, all set to [`Value::POISON`].
    pub fn new(group: &Group, kind: Buffers, count: usize) -> Result<Self> {
        if let Buffers::Shared = kind {
            let mut values = group.allocate(count)?;
            values.fill(T::POISON);
            return Ok(Self::Shared(values));
        }
        let mut values = Vec::new();
        values
            .try_reserve_exact(count)
            .map_err(|cause| Error::system(format_args!("allocate {count} elements"), cause))?;
        values.resize(count, T::POISON);
        Ok(match kind {
            Buffers::Registered => Self::Registered(group.register(values)?),
            _ => Self::Heap(values),
        })
    }
}

impl<T> Default for Storage<T> {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl<T> Deref for Storage<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(values) => values,
            Self::Registered(values) => values,
            Self::Shared(values) => values,
        }
    }
}

impl<T> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(values) => values,
            Self::Registered(values) => values,
            Self::Shared(values) => values,
        }
    }
}

impl<T> AsRef<[T]> for Storage<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for Storage<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}
