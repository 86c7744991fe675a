//! A rail's table of links.

use crate::{LinkId, Sink};
use rustix::event::{Timespec, epoll};
use smallvec::SmallVec;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Links by id, with their descriptors in one epoll set.
///
/// The set is the rail's own. The rail's actor adds it to tokio's reactor only while it sleeps.
/// Otherwise every packet for a calling thread would also wake a second thread.
pub struct Links<L> {
    epoll: OwnedFd,
    /// Sorted by id.
    entries: Vec<(LinkId, L)>,
}

impl<L: AsFd> Links<L> {
    /// An empty table.
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, entries: Vec::new() })
    }

    /// Adds a link.
    pub fn insert(&mut self, id: LinkId, link: L) -> io::Result<()> {
        epoll::add(&self.epoll, &link, epoll::EventData::new_u64(id.0), epoll::EventFlags::IN)?;
        let index = self.entries.partition_point(|entry| entry.0 < id);
        self.entries.insert(index, (id, link));
        Ok(())
    }

    /// Closes a link, if it is there.
    pub fn remove(&mut self, id: LinkId) {
        if let Some(index) = self.index(id) {
            // A forked child may share the descriptor, so closing it would not remove it from the set.
            let _ = epoll::delete(&self.epoll, self.entries.remove(index).1);
        }
    }

    /// A link, if it is there.
    #[inline]
    pub fn get(&mut self, id: LinkId) -> Option<&mut L> {
        let index = self.index(id)?;
        Some(&mut self.entries[index].1)
    }

    /// How many links there are.
    #[inline]
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Every link.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (LinkId, &mut L)> {
        self.entries.iter_mut().map(|(id, link)| (*id, link))
    }

    /// Runs `work` on every link, and returns whether any made progress. A link whose work fails
    /// is closed and then passed to `down`.
    #[inline]
    pub fn each<C: ?Sized>(
        &mut self,
        context: &mut C,
        mut work: impl FnMut(&mut C, LinkId, &mut L) -> io::Result<bool>,
        down: impl Fn(&mut C, LinkId, io::Error),
    ) -> bool {
        let mut index = 0;
        let mut progress = false;
        while let Some(&mut (id, ref mut link)) = self.entries.get_mut(index) {
            match work(context, id, link) {
                Ok(moved) => {
                    index += 1;
                    progress |= moved;
                }
                Err(cause) => {
                    self.remove(id);
                    down(context, id, cause);
                    progress = true;
                }
            }
        }
        progress
    }

    /// Takes the outcome of some work on a link, and closes the link if that has failed. Returns whether
    /// anything happened.
    #[inline]
    pub fn settle(&mut self, id: LinkId, outcome: io::Result<bool>, sink: &mut dyn Sink) -> bool {
        outcome.unwrap_or_else(|cause| {
            self.remove(id);
            sink.down(id, cause);
            true
        })
    }

    /// Sets whether a link also counts as ready when it is writable.
    pub fn watch_writes(&self, id: LinkId, watch: bool) -> io::Result<()> {
        let Some(index) = self.index(id) else { return Ok(()) };
        let writes = if watch { epoll::EventFlags::OUT } else { epoll::EventFlags::empty() };
        let data = epoll::EventData::new_u64(id.0);
        Ok(epoll::modify(
            &self.epoll,
            &self.entries[index].1,
            data,
            epoll::EventFlags::IN | writes,
        )?)
    }

    /// Some of the links whose descriptors are ready now.
    pub fn ready(&self) -> SmallVec<[LinkId; 32]> {
        let mut events = [const { MaybeUninit::uninit() }; 32];
        match epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            Ok((events, _)) => events.iter().map(|event| LinkId({ event.data }.u64())).collect(),
            Err(_) => SmallVec::new(),
        }
    }

    /// Readable while any link is ready.
    pub fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    #[inline]
    fn index(&self, id: LinkId) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.0).ok()
    }
}
