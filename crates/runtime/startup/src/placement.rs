//! Where the ranks run, and how many cores each has.

use allrail_proto::{Offer, Placement};
use rustix::thread::CpuSet;

/// Where this process runs. If `/proc` does not say, all such processes look like one host. They
/// then try shared memory, and fall back on TCP where that fails.
pub fn own(rails: Vec<Offer>) -> Placement {
    let machine = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned();
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let byte = |index: usize| {
        (0..8).fold(0, |byte, bit| byte | u8::from(allowed.is_set(8 * index + bit)) << bit)
    };
    let mut processors: Vec<u8> = (0..CpuSet::MAX_CPU / 8).map(byte).collect();
    processors.truncate(processors.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
    let host = format!("{machine} {}", namespace.display());
    Placement { host, machine, processors, rails, ..Placement::default() }
}

/// How many processors these ranks have between them, if they are on one host. All ranks find the same.
pub fn shared_cores(ranks: &[&Placement]) -> Option<u32> {
    let bytes = ranks.iter().map(|rank| rank.processors.len()).max()?;
    let union = |at| ranks.iter().filter_map(|rank| rank.processors.get(at)).fold(0, |a, b| a | b);
    let is_one_host = ranks.iter().all(|rank| rank.host == ranks[0].host);
    is_one_host.then(|| (0..bytes).map(union).map(u8::count_ones).sum())
}

/// How many cores this rank has to itself. `cores` is how many its affinity and CPU quota allow.
pub fn own_cores(own: &Placement, all: &[Placement], cores: usize) -> usize {
    let processors: usize = own.processors.iter().map(|byte| byte.count_ones() as usize).sum();
    let overlaps = |other: &&Placement| {
        other.machine == own.machine
            && own.processors.iter().zip(&other.processors).any(|(a, b)| a & b != 0)
    };
    let neighbours = all.iter().filter(overlaps);
    // A quota belongs to one container, and so to the ranks of one host.
    (processors / neighbours.clone().count().max(1))
        .min(cores / neighbours.filter(|other| other.host == own.host).count().max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(processors: u8) -> Placement {
        Placement {
            processors: vec![processors],
            rails: vec![Offer::default()],
            ..Placement::default()
        }
    }

    #[test]
    fn only_the_ranks_of_one_host_share_cores() {
        let elsewhere = Placement { host: "other".into(), ..placement(1) };
        assert_eq!(shared_cores(&[&placement(0b011), &placement(0b110)]), Some(3));
        assert_eq!(shared_cores(&[&placement(1), &elsewhere]), None);
    }

    #[test]
    fn ranks_are_crowded_only_by_those_that_share_their_cores() {
        let cores_of = |masks: &[u8], cores| {
            let all: Vec<_> = masks.iter().map(|&mask| placement(mask)).collect();
            own_cores(&all[0], &all, cores)
        };
        assert_eq!(cores_of(&[0b11, 0b11], 2), 1);
        assert_eq!(cores_of(&[0b01, 0b10], 1), 1);
        assert_eq!(cores_of(&[0b11, 0b11, 0b11], 2), 0);
        assert_eq!(cores_of(&[0xff, 0xff], 8), 4);
        assert_eq!(cores_of(&[0xff, 0xff], 1), 0);
    }
}
