//! The probe: measures every pair of ranks on every rail, with ordinary messages.

mod pair;
mod rounds;

use allrail_group::{RawCall, RawGroup};
use allrail_profile::{ProbeResults, Profile, Sample, Speed, check_probed_ranks};
use allrail_settings::Transport;
use allrail_topology::Kind;
use allrail_types::{Element, Error, ErrorKind, Operation, Rank, Result};
use std::collections::HashMap;

/// A callback that is told what the probe is doing.
pub type Progress<'a> = Option<&'a mut dyn FnMut(&str)>;

/// What one pass over all pairs measures. The passes are separate, because bandwidth tests would
/// delay pings, and relayed tests would use the cables of direct ones.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Ping,
    Direct,
    Relayed,
}

/// Measures the `world`, and returns the same profile on all ranks.
///
/// `planned` names the rails that this rank tried to open. The profile lists those, because a later
/// job checks it before opening any rail.
pub fn run(
    world: &RawGroup,
    transport: Transport,
    planned: &[String],
    progress: Progress<'_>,
) -> Result<Profile> {
    check_probed_ranks(world.size())?;
    // A separate group keeps the probe from using the world's tags and call numbers.
    let mut group = world.subgroup(&Vec::from_iter(0..world.size()))?;
    group.options.timeout = world.options.timeout;
    let absent = planned.iter().filter(|name| !world.rails().contains(name));
    let mut names = vec![transport.to_string()];
    names.extend(world.rails().iter().chain(absent).cloned());
    let mut rails = Vec::new();
    for (rank, text) in (0..).zip(gather_uneven(&group, names.join("\0").as_bytes())?) {
        let text = String::from_utf8_lossy(&text);
        let (theirs, rest) = text.split_once('\0').unwrap_or((&text, ""));
        if theirs != names[0] {
            let message = format!(
                "a profile is for one transport, but rank {} has {transport} and rank {rank} {theirs}",
                world.rank()
            );
            return Err(Error::blaming(ErrorKind::Mismatch, &[rank], message));
        }
        rails.push(rest.split('\0').map(str::to_owned).collect());
    }
    let own = measure(&group, progress)?;
    let samples = gather(&group, &own)?;
    let hosts = world.topology().sharing();
    let ring = world.topology().ring.clone();
    Ok(ProbeResults { transport, rails, hosts, ring, samples }.derive())
}

/// Returns the samples of the pairs in which this rank is the lower. Where another pair measures
/// the bandwidth for a sample, it is left at zero.
fn measure(group: &RawGroup, mut progress: Progress<'_>) -> Result<Vec<Sample>> {
    let me = group.rank();
    let size = group.size();
    let topology = group.topology();
    let mut samples: Vec<_> = (0..size).map(|peer| unmeasured_samples(group, peer)).collect();
    let mut buffer = vec![1; pair::MAX_BYTES];
    let passes = [(Pass::Ping, "latency"), (Pass::Direct, "bandwidth"), (Pass::Relayed, "relays")];
    for (pass, subject) in passes {
        for round in 0..rounds::count(size) {
            if let Some(progress) = &mut progress {
                let rounds = rounds::count(size);
                progress(&format!("measuring {subject}, round {} of {rounds}", round + 1));
            }
            group.call(RawCall::barrier())?;
            let Some(peer) = rounds::partner(me, size, round) else { continue };
            // The ranks of one host share its cables, so only its leader measures their bandwidth.
            let ends = [me, peer].map(|rank| rank as Rank);
            let leaders = ends.map(|rank| topology.leader(rank));
            let streams = leaders == ends || leaders[0] == leaders[1];
            for Sample { rails, speed, .. } in &mut samples[peer] {
                let own_pass = if rails.is_some() { Pass::Direct } else { Pass::Relayed };
                if pass != Pass::Ping && !(streams && pass == own_pass) {
                    continue;
                }
                let mut link = group.clone();
                link.options.rail = rails.map(|rails| rails[usize::from(me > peer)]);
                if me > peer {
                    pair::echo_commands(&link, peer, &mut buffer)?;
                } else if pass == Pass::Ping {
                    speed.latency_us = pair::latency_us(&link, peer)?;
                } else {
                    speed.bandwidth_mbit =
                        pair::bandwidth_mbit(&link, peer, speed.latency_us, &buffer)?;
                }
            }
        }
    }
    Ok(samples[me + 1..].concat())
}

/// The samples to take with `peer`, with no speeds yet. Both ends list the same, in the same order.
fn unmeasured_samples(group: &RawGroup, peer: usize) -> Vec<Sample> {
    let me = group.rank();
    let kind = |rail: usize| Kind::of(&group.rails()[rail]);
    let cable = |rail| Some((rail, group.peer_rail(peer, rail)?));
    let cables: Vec<_> = (0..group.rails().len()).filter_map(cable).collect();
    let best = cables.iter().map(|&(rail, _)| kind(rail)).min();
    let blank = |rails, standby| Sample {
        ranks: [me.min(peer) as Rank, me.max(peer) as Rank],
        rails,
        standby,
        speed: Speed { latency_us: 0.0, bandwidth_mbit: 0.0 },
    };
    let mut all: Vec<_> = cables
        .into_iter()
        .filter(|&(rail, _)| best != Some(Kind::Shm) || kind(rail) < Kind::Rdma)
        .map(|(own, theirs)| {
            let rails = if me < peer { [own, theirs] } else { [theirs, own] };
            blank(Some(rails), Some(kind(own)) != best)
        })
        .collect();
    all.sort_by_key(|sample| sample.rails);
    all.extend(best.is_none().then(|| blank(None, false)));
    all
}

/// Gathers all ranks' samples. Fills in each missing bandwidth from the pair that measured the same
/// cable.
fn gather(group: &RawGroup, own: &[Sample]) -> Result<Vec<Sample>> {
    let pack = |&Sample { ranks: [a, b], rails, standby, speed }: &Sample| {
        let [x, y] = rails.map_or([-1.0; 2], |rails| rails.map(|rail| rail as f64));
        [a.into(), b.into(), x, y, standby.into(), speed.latency_us, speed.bandwidth_mbit]
    };
    let unpack = |&[a, b, x, y, standby, latency_us, bandwidth_mbit]: &[f64; 7]| Sample {
        ranks: [a as Rank, b as Rank],
        rails: (x >= 0.0).then_some([x as usize, y as usize]),
        standby: standby != 0.0,
        speed: Speed { latency_us, bandwidth_mbit },
    };
    let all = gather_uneven(group, &Vec::from_iter(own.iter().flat_map(pack)))?.concat();
    let mut samples: Vec<_> = all.as_chunks().0.iter().map(unpack).collect();
    let cable = |sample: &Sample| {
        let end = |end: usize| {
            (group.topology().leader(sample.ranks[end]), sample.rails.map(|rails| rails[end]))
        };
        (end(0).min(end(1)), end(0).max(end(1)))
    };
    let streamed = samples.iter().filter(|sample| sample.speed.bandwidth_mbit > 0.0);
    let known: HashMap<_, _> =
        streamed.map(|sample| (cable(sample), sample.speed.bandwidth_mbit)).collect();
    for sample in samples.iter_mut().filter(|sample| sample.speed.bandwidth_mbit == 0.0) {
        sample.speed.bandwidth_mbit = known.get(&cable(sample)).copied().unwrap_or(0.0);
    }
    Ok(samples)
}

/// Gathers every rank's values. The ranks may have different numbers of them.
fn gather_uneven<T: Element + Default>(group: &RawGroup, own: &[T]) -> Result<Vec<Vec<T>>> {
    let mut counts = vec![0; group.size()];
    group.call(RawCall::new(Operation::AllGather, Some(&[own.len() as u32]), &mut counts))?;
    let counts: Vec<_> = counts.into_iter().map(|count| count as usize).collect();
    let mut all = vec![T::default(); counts.iter().sum()];
    group.call(RawCall::new(Operation::AllGatherUneven, Some(own), &mut all).counts(&counts))?;
    let mut all = all.into_iter();
    Ok(counts.into_iter().map(|count| all.by_ref().take(count).collect()).collect())
}
