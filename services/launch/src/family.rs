//! Finding the processes that the ranks leave behind.
//!
//! The launcher is a subreaper: whatever a rank started becomes our child once its parent is gone.
//! A child's pid stays its own until we reap it, so ending a job one generation at a time cannot
//! hit a stranger.

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use std::collections::HashSet;
use std::{fs, io};

/// Something of the job's that can be signalled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Process(Pid),
    Group(Pid),
}

impl Target {
    /// A target that has just ended, or that we may not signal, is no reason to spare the others.
    pub fn send(self, signal: Signal) {
        let _ = match self {
            Self::Process(pid) => process::kill_process(pid, signal),
            Self::Group(pid) => process::kill_process_group(pid, signal),
        };
    }
}

pub(crate) struct Family {
    /// Our own group, and those of descendants from before the job, such as the `tee` of a shell
    /// that then replaced itself with the launcher.
    foreign_groups: HashSet<i32>,
    rank_groups: HashSet<Pid>,
}

impl Family {
    /// Call this before the first rank starts.
    pub fn adopt_orphans() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut foreign_groups: HashSet<_> =
            Entry::read("self").iter().map(|us| us.group).collect();
        let mut rest = Entry::all();
        let mut parents = vec![process::getpid()];
        while let Some(parent) = parents.pop() {
            for child in rest.extract_if(.., |entry| entry.is_child_of(parent)) {
                foreign_groups.insert(child.group);
                parents.push(child.pid);
            }
        }
        Ok(Self { foreign_groups, rank_groups: HashSet::new() })
    }

    pub fn add_rank(&mut self, pid: Pid) {
        self.rank_groups.insert(pid);
    }

    /// Our children that belong to the job, each with its group if the job made that group.
    pub fn children(&self) -> HashSet<Target> {
        let us = process::getpid();
        let ours =
            |entry: &Entry| entry.is_child_of(us) && !self.foreign_groups.contains(&entry.group);
        let target = |entry: Entry| match Pid::from_raw(entry.group) {
            Some(id) if id == entry.pid || self.rank_groups.contains(&id) => Target::Group(id),
            _ => Target::Process(entry.pid),
        };
        Entry::all().into_iter().filter(ours).map(target).collect()
    }
}

/// A process as `/proc` describes it. Ids outside our pid namespace are zero.
struct Entry {
    pid: Pid,
    parent: i32,
    group: i32,
}

impl Entry {
    /// Every process, or none if we have no children to look for.
    fn all() -> Vec<Self> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let has_children = process::waitid(WaitId::All, peek).is_ok();
        // The `/proc` of another pid namespace would name other processes by our numbers.
        if !has_children || Self::read("self").is_none_or(|us| us.pid != process::getpid()) {
            return Vec::new();
        }
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(|c: char| c.is_ascii_digit()))
            .filter_map(|name| Self::read(&name))
            .collect()
    }

    fn read(name: &str) -> Option<Self> {
        Self::parse(&fs::read(format!("/proc/{name}/stat")).ok()?)
    }

    /// Reads `pid (name) state parent group ...`, where the name may hold any bytes.
    fn parse(stat: &[u8]) -> Option<Self> {
        let stat = String::from_utf8_lossy(stat);
        let pid = Pid::from_raw(stat.split_once(' ')?.0.parse().ok()?)?;
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(1);
        // A process that is being reaped has the group -1.
        let mut id = || fields.next()?.parse().ok().filter(|&id: &i32| id >= 0);
        Some(Self { pid, parent: id()?, group: id()? })
    }

    fn is_child_of(&self, pid: Pid) -> bool {
        self.parent == pid.as_raw_nonzero().get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let entry = Entry::parse(b"7 (a) S 1 2 \xff\n) R 5 6 0 0").unwrap();
        assert_eq!((entry.pid.as_raw_nonzero().get(), entry.parent, entry.group), (7, 5, 6));
    }
}
