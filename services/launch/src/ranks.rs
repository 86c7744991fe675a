//! The ranks' processes, and the order in which they exit.

use crate::sys::Tether;
use rustix::event::{Timespec, epoll};
use rustix::process::{self, Pid, PidfdFlags, WaitOptions};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub(crate) struct Ranks {
    /// Ranks that have not been reaped, so that their pids cannot name anything else.
    live: HashMap<Pid, u32>,
    tethers: Vec<Tether>,
    /// `wait` lists children by age, but epoll lists their pidfds as they became ready.
    exits: OwnedFd,
    pidfds: Vec<OwnedFd>,
    /// Each rank's place in that list.
    places: HashMap<u64, usize>,
    /// The other children that were reaped last.
    pub others: Vec<(Pid, ExitStatus)>,
}

impl Ranks {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            live: HashMap::new(),
            tethers: Vec::new(),
            exits: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            pidfds: Vec::new(),
            places: HashMap::new(),
            others: Vec::new(),
        })
    }

    /// Some sandboxes have neither tethers nor pidfds, and a job runs well enough without them.
    pub fn add(&mut self, rank: u32, pid: Pid) {
        self.live.insert(pid, rank);
        self.tethers.extend(Tether::new(pid));
        if let Ok(pidfd) = process::pidfd_open(pid, PidfdFlags::empty()) {
            let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
            let _ = epoll::add(&self.exits, &pidfd, epoll::EventData::new_u64(rank.into()), once);
            self.pidfds.push(pidfd);
        }
    }

    /// Each pid is also the id of that rank's process group.
    pub fn live(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.live.keys().copied()
    }

    /// The ranks that have not been reaped.
    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.live.values().copied()
    }

    /// Reaps every child that has ended, and returns the ranks among them, earliest first.
    pub fn reap(&mut self) -> Vec<(u32, ExitStatus)> {
        let mut ended = Vec::new();
        self.others.clear();
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            match self.live.remove(&pid) {
                Some(rank) => ended.push((rank, status)),
                None => self.others.push((pid, status)),
            }
        }
        let mut events = Vec::with_capacity(self.pidfds.len().max(1));
        let buffer = rustix::buffer::spare_capacity(&mut events);
        let _ = epoll::wait(&self.exits, buffer, Some(&Timespec::default()));
        for event in events {
            self.places.insert(event.data.u64(), self.places.len());
        }
        ended.sort_by_key(|&(rank, _)| self.places.get(&rank.into()).map_or(usize::MAX, |&at| at));
        ended
    }
}
