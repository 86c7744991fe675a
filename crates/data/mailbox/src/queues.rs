//! A queue for each group and tag.

use crate::envelope::Address;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// A queue for each address. Only those that are not empty take memory.
pub struct Queues<V> {
    queues: FxHashMap<Address, VecDeque<V>>,
    /// An empty queue, kept so that the next new one needs no allocation.
    spare: VecDeque<V>,
}

impl<V> Default for Queues<V> {
    fn default() -> Self {
        Self { queues: FxHashMap::default(), spare: VecDeque::new() }
    }
}

impl<V: Copy> Queues<V> {
    pub fn push(&mut self, address: Address, value: V) {
        let spare = || std::mem::take(&mut self.spare);
        self.queues.entry(address).or_insert_with(spare).push_back(value);
    }

    pub fn first(&self, address: Address, wanted: impl Fn(V) -> bool) -> Option<V> {
        self.queues.get(&address)?.iter().copied().find(|&value| wanted(value))
    }

    /// Removes and returns the first value for which `wanted` is true.
    pub fn take(&mut self, address: Address, wanted: impl Fn(V) -> bool) -> Option<V> {
        let queue = self.queues.get_mut(&address)?;
        let value = queue.remove(queue.iter().position(|&value| wanted(value))?);
        if queue.is_empty() {
            self.spare = self.queues.remove(&address).unwrap_or_default();
        }
        value
    }
}
