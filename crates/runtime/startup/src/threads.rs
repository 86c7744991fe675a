//! The threads that move a rank's data on spare cores, and where they run.

use allrail_actor::ActorThread;
use allrail_plane::{CoreSupply, DataPlane};
use allrail_settings::RailThreads;
use allrail_types::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tracing::Dispatch;

/// The most rails that count as needing a core. A host with many NICs may not have one for each.
const COUNTED_RAILS: usize = 3;
const MAX_DEFAULT_WORKERS: usize = 8;

/// Which threads a rank gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadPlan {
    pub has_rail_threads: bool,
    pub workers: usize,
}

impl ThreadPlan {
    /// The plan for a rank with this many `cores` and `rails`, and these settings.
    pub fn new(cores: usize, rails: usize, threads: RailThreads, workers: Option<usize>) -> Self {
        // One core is the program's.
        let free = cores.saturating_sub(rails.min(COUNTED_RAILS) + 1);
        let is_off = threads == RailThreads::Off;
        let by_default = if is_off { 0 } else { free.div_ceil(2).min(MAX_DEFAULT_WORKERS) };
        Self {
            has_rail_threads: threads == RailThreads::On || (free > 0 && !is_off),
            workers: workers.unwrap_or(by_default),
        }
    }
}

/// The threads of the rails' actors and of the workers.
#[derive(Default)]
pub struct DataThreads {
    /// By rail. Empty if the rails share the scheduler's thread.
    pub rails: Vec<ActorThread>,
    pub workers: Vec<ActorThread>,
}

impl DataThreads {
    /// Starts the threads. Each rail's is kept on its device's NUMA node, and the workers on those of
    /// all devices.
    pub fn start(plan: ThreadPlan, plane: &DataPlane, dispatch: Option<Dispatch>) -> Result<Self> {
        let near = |rail: usize| {
            plane.hardware[rail].numa_node.map_or(Vec::new(), allrail_devices::processors_of)
        };
        let start = |name: &str, near: Vec<usize>, least: usize| {
            let thread = ActorThread::start(name, dispatch.clone())?;
            thread.arbiter().spawn_fn(move || confine(&near, least));
            Ok(thread)
        };
        let rails = 0..plane.rail_names.len();
        let near_any = Vec::from_iter(rails.clone().flat_map(near));
        // A node with too few of this rank's cores would make its threads wait for each other.
        let least = plan.workers + 2;
        let rails = rails.filter(|_| plan.has_rail_threads);
        let rails = rails.map(|rail| start(&plane.rail_names[rail], near(rail), least));
        let workers = (0..plan.workers).map(|_| start("worker", near_any.clone(), least));
        Ok(Self { rails: rails.collect::<Result<_>>()?, workers: workers.collect::<Result<_>>()? })
    }

    /// How well a rank with these threads and this many `cores` is supplied.
    pub fn core_supply(&self, cores: usize) -> CoreSupply {
        match cores {
            _ if !(self.rails.is_empty() && self.workers.is_empty()) => CoreSupply::Spare,
            0 => CoreSupply::Crowded,
            _ => CoreSupply::Even,
        }
    }
}

/// Keeps the calling thread on the `wanted` processors, if it may use at least `least` of them.
fn confine(wanted: &[usize], least: usize) {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut both = CpuSet::new();
    let is_allowed =
        |&&processor: &&usize| processor < CpuSet::MAX_CPU && allowed.is_set(processor);
    wanted.iter().filter(is_allowed).for_each(|&processor| both.set(processor));
    if both.count() as usize >= least {
        // A thread that cannot move is only slower.
        let _ = sched_setaffinity(None, &both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use RailThreads::*;

    #[test]
    fn threads_take_only_spare_cores_unless_they_are_asked_for() {
        let plan = |cores, rails, threads, workers| {
            let plan = ThreadPlan::new(cores, rails, threads, workers);
            (plan.has_rail_threads, plan.workers)
        };
        assert_eq!(plan(3, 2, Auto, None), (false, 0));
        assert_eq!(plan(4, 2, Auto, None), (true, 1));
        assert_eq!(plan(12, 10, Auto, None), (true, 4));
        assert_eq!(plan(128, 2, Auto, None), (true, 8));
        assert_eq!(plan(128, 2, Off, None), (false, 0));
        assert_eq!(plan(128, 2, Auto, Some(0)), (true, 0));
        assert_eq!(plan(0, 2, On, Some(3)), (true, 3));
    }

    #[test]
    fn a_thread_is_confined_only_to_enough_of_its_own_processors() {
        let check = || {
            let before = sched_getaffinity(None).unwrap();
            let first = (0..CpuSet::MAX_CPU).find(|&processor| before.is_set(processor)).unwrap();
            confine(&[first, 5000], 2);
            assert_eq!(sched_getaffinity(None).unwrap(), before);
            confine(&[first, 5000], 1);
            let after = sched_getaffinity(None).unwrap();
            assert!(after.count() == 1 && after.is_set(first));
        };
        std::thread::spawn(check).join().unwrap();
    }
}
