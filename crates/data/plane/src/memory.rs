//! Registers callers' memory with all rails.

use crate::plane::DataPlane;
use allrail_rail::{Span, Usage};
use std::io;

impl DataPlane {
    /// Registers `memory` with every rail, or with none.
    ///
    /// # Safety
    /// It must stay mapped and writable until [`deregister`](Self::deregister).
    pub unsafe fn register(&self, memory: Span) -> io::Result<()> {
        for (index, registry) in self.registries.iter().enumerate().filter(|_| !memory.is_empty()) {
            // SAFETY: the caller's promise.
            let outcome = unsafe { registry.register(memory) };
            outcome.inspect_err(|_| {
                self.registries[..index].iter().for_each(|done| done.deregister(memory))
            })?;
        }
        Ok(())
    }

    /// Allocates zeroed pages. The peers on this host can read them, if there is a shared-memory rail.
    pub fn allocate(&self, bytes: usize) -> io::Result<allrail_rail::Pages> {
        let mut pages = allrail_rail::Pages::new(bytes)?;
        self.registries.iter().try_for_each(|registry| registry.clone().adopt(&mut pages))?;
        Ok(pages)
    }

    /// Undoes one [`register`](Self::register).
    pub fn deregister(&self, memory: Span) {
        self.registries.iter().for_each(|registry| registry.deregister(memory));
    }

    /// The total usage of all rails so far.
    pub fn usage(&self) -> Usage {
        (0..self.rail_names.len()).map(|rail| self.with_rail(rail, |rail, _| rail.usage())).fold(
            Usage::default(),
            |sum, own| Usage {
                work_requests: sum.work_requests + own.work_requests,
                copied_bytes: sum.copied_bytes + own.copied_bytes,
            },
        )
    }
}
