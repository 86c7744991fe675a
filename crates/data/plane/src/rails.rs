//! The rails, each under its own lock so that their actors can work in parallel.

use allrail_engine::DirectRails;
use allrail_rail::{DirectLink, LinkId, Rail};
use parking_lot::Mutex;
use std::sync::atomic::{Ordering, fence};

/// A direct call uses a lossless rail under the engine's lock alone, unless it finds that rail locked.
/// So whoever locks such a rail must take the engine's lock, at least for a moment, before using it.
pub struct Rails(Vec<Mutex<Box<dyn Rail>>>);

/// Holds the locks of these rails. A small call would spend a tenth of its time building and moving a
/// list of guards.
pub struct AllRails<'a>(&'a [Mutex<Box<dyn Rail>>]);

impl Rails {
    pub fn new(rails: Vec<Box<dyn Rail>>) -> Self {
        Self(rails.into_iter().map(Mutex::new).collect())
    }

    pub fn one(&self, index: usize) -> &Mutex<Box<dyn Rail>> {
        &self.0[index]
    }

    /// Locks them all, in order.
    #[inline]
    pub fn lock(&self) -> AllRails<'_> {
        self.0.iter().for_each(|rail| std::mem::forget(rail.lock()));
        AllRails(&self.0)
    }

    /// The rails that nobody has locked.
    ///
    /// # Safety
    /// The caller must hold the engine's lock for as long as it uses the result, and may use only
    /// lossless rails.
    #[inline]
    pub unsafe fn under_engine_lock(&self) -> UnlockedRails<'_> {
        UnlockedRails(&self.0)
    }

    pub fn try_lock(&self) -> Option<AllRails<'_>> {
        let locked = self.0.iter().map_while(Mutex::try_lock).map(std::mem::forget).count();
        Some(AllRails(&self.0[..locked])).filter(|_| locked == self.0.len())
    }
}

impl AllRails<'_> {
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Rail> {
        // SAFETY: this holds each lock, and `&mut self` makes these the only references.
        self.0.iter().map(|rail| -> &mut dyn Rail { unsafe { &mut **rail.data_ptr() } })
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut dyn Rail {
        // SAFETY: as above.
        unsafe { &mut **self.0[index].data_ptr() }
    }

    /// Releases each lock to whoever has waited longest for it.
    pub fn unlock_fair(mut self) {
        // SAFETY: this holds each lock, and forgets them here, so `drop` releases none again.
        std::mem::take(&mut self.0)
            .iter()
            .rev()
            .for_each(|rail| unsafe { rail.force_unlock_fair() });
    }
}

impl Drop for AllRails<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this holds each lock.
        self.0.iter().rev().for_each(|rail| unsafe { rail.force_unlock() });
    }
}

/// The rails as a direct call sees them.
pub struct UnlockedRails<'a>(&'a [Mutex<Box<dyn Rail>>]);

impl DirectRails for UnlockedRails<'_> {
    #[inline]
    fn link(&mut self, rail: usize, link: LinkId) -> Option<&mut dyn DirectLink> {
        let rail = Some(&self.0[rail]).filter(|rail| !rail.is_locked())?;
        fence(Ordering::Acquire);
        // SAFETY: the rail's last user has unlocked it, and the fence orders this after that. Whoever
        // locks it next must first get the engine's lock, which this thread holds.
        unsafe { &mut **rail.data_ptr() }.direct(link)
    }
}
