//! The callers' memory that is registered with one device.

use crate::verbs::{Device, Region};
use allrail_rail::{Registry, Span};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

/// By start and length. Memory that was registered twice has two regions.
type Regions = BTreeMap<(usize, usize), Vec<Arc<Region>>>;

/// The registered buffers. The lock is never held across a verbs call.
pub struct Buffers(Arc<Device>, Mutex<Regions>);

impl Buffers {
    pub fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self(device.clone(), Mutex::default()))
    }

    pub fn is_empty(&self) -> bool {
        self.1.lock().is_empty()
    }

    /// The registered buffer that contains all of `span`.
    pub fn containing(&self, span: Span) -> Option<Arc<Region>> {
        let start = span.start().addr();
        let all = self.1.lock();
        let (&(first, len), regions) = all.range(..=(start, usize::MAX)).next_back()?;
        regions.first().filter(|_| start + span.len() <= first + len).cloned()
    }
}

impl Registry for Buffers {
    unsafe fn register(&self, memory: Span) -> io::Result<()> {
        // SAFETY: the caller's promise. After deregistration, the call that made a request keeps
        // its memory.
        let region = Arc::new(unsafe { Region::new(&self.0, memory, false) }?);
        self.1.lock().entry((memory.start().addr(), memory.len())).or_default().push(region);
        Ok(())
    }

    fn deregister(&self, memory: Span) {
        let key = (memory.start().addr(), memory.len());
        let mut all = self.1.lock();
        let region = all.get_mut(&key).and_then(Vec::pop);
        if all.get(&key).is_some_and(Vec::is_empty) {
            all.remove(&key);
        }
        drop((all, region));
    }
}
