//! Finds the processes that the ranks leave behind.
//!
//! The launcher is a subreaper: a process that a rank started becomes the launcher's child when its
//! parent exits. A child's pid is not reused until the launcher reaps it. The launcher ends a job
//! one generation of children at a time, so it never signals an unrelated process.

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use std::collections::HashSet;
use std::fs;

/// A process or a process group of the job, to which a signal can be sent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Process(Pid),
    Group(Pid),
}

impl Target {
    /// Ignores errors: a target may have just exited, or the launcher may lack permission.
    pub fn send(self, signal: Signal) {
        let _ = match self {
            Self::Process(pid) => process::kill_process(pid, signal),
            Self::Group(pid) => process::kill_process_group(pid, signal),
        };
    }
}

pub(crate) struct Descendants {
    /// The process groups that are not part of the job: the launcher's own, and those of its
    /// descendants from before the job. An example is a `tee` that a shell started before it
    /// replaced itself with the launcher.
    foreign_groups: HashSet<i32>,
    rank_groups: HashSet<Pid>,
}

impl Descendants {
    /// Call this before the first rank starts.
    pub fn adopt_orphans() -> Self {
        // Emulators such as qemu-user refuse this. The job still runs, but orphans may outlive it.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let mut foreign_groups: HashSet<_> =
            ProcessInfo::read("self").iter().map(|launcher| launcher.group).collect();
        let mut rest = ProcessInfo::all();
        let mut parents = vec![process::getpid()];
        while let Some(parent) = parents.pop() {
            for child in rest.extract_if(.., |entry| entry.is_child_of(parent)) {
                foreign_groups.insert(child.group);
                parents.push(child.pid);
            }
        }
        Self { foreign_groups, rank_groups: HashSet::new() }
    }

    pub fn add_rank(&mut self, pid: Pid) {
        self.rank_groups.insert(pid);
    }

    /// The launcher's children that belong to the job. If the job created a child's process group,
    /// the target is that whole group.
    pub fn children(&self) -> HashSet<Target> {
        let launcher = process::getpid();
        let ours = |entry: &ProcessInfo| {
            entry.is_child_of(launcher) && !self.foreign_groups.contains(&entry.group)
        };
        let target = |entry: ProcessInfo| match Pid::from_raw(entry.group) {
            Some(id) if id == entry.pid || self.rank_groups.contains(&id) => Target::Group(id),
            _ => Target::Process(entry.pid),
        };
        ProcessInfo::all().into_iter().filter(ours).map(target).collect()
    }
}

/// A process as `/proc` describes it. An id from outside the launcher's pid namespace is zero.
struct ProcessInfo {
    pid: Pid,
    parent: i32,
    group: i32,
}

impl ProcessInfo {
    /// Lists every process. The list is empty if the launcher has no children.
    fn all() -> Vec<Self> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let has_children = process::waitid(WaitId::All, peek).is_ok();
        // If `/proc` belongs to another pid namespace, its pids mean other processes here.
        if !has_children || Self::read("self").is_none_or(|own| own.pid != process::getpid()) {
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
        let entry = ProcessInfo::parse(b"7 (a) S 1 2 \xff\n) R 5 6 0 0").unwrap();
        assert_eq!((entry.pid.as_raw_nonzero().get(), entry.parent, entry.group), (7, 5, 6));
    }
}
