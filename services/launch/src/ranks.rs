//! The ranks' processes, and the order in which they exit.

use crate::sys::GroupKillGuard;
use rustix::event::{Timespec, epoll};
use rustix::process::{self, Pid, PidfdFlags, WaitOptions};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub(crate) struct Ranks {
    /// The ranks that have not been reaped. Their pids cannot have been reused.
    live: HashMap<Pid, u32>,
    kill_guards: Vec<GroupKillGuard>,
    /// An epoll set of the pidfds. It lists ranks in the order in which they exited, whereas `wait`
    /// lists them in the order in which they started.
    exits: OwnedFd,
    pidfds: Vec<OwnedFd>,
    /// Each rank's position in the order of exits.
    exit_order: HashMap<u64, usize>,
    /// The children other than ranks that the last call of [`Self::reap`] reaped.
    pub others: Vec<(Pid, ExitStatus)>,
}

impl Ranks {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            live: HashMap::new(),
            kill_guards: Vec::new(),
            exits: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            pidfds: Vec::new(),
            exit_order: HashMap::new(),
            others: Vec::new(),
        })
    }

    /// Ignores a failure to make the guard or the pidfd. Some sandboxes support neither, and a job
    /// can run without them.
    pub fn add(&mut self, rank: u32, pid: Pid) {
        self.live.insert(pid, rank);
        self.kill_guards.extend(GroupKillGuard::new(pid));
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
            self.exit_order.insert(event.data.u64(), self.exit_order.len());
        }
        ended.sort_by_key(|&(rank, _)| *self.exit_order.get(&rank.into()).unwrap_or(&usize::MAX));
        ended
    }
}
