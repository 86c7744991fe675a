//! Any file is refused, or is a profile that start-up can use and that reads back the same.
#![no_main]

use allrail_profile::ProfileFile;
use allrail_schedule::{Hosts, Networks, Position};
use allrail_types::{Algorithm, Call, DType, Op, Operation};
use std::sync::Arc;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(stored) = ProfileFile::read("p", bytes) else { return };
    let profile = stored.profile.clone();
    let again = ProfileFile::read("p", profile.to_string().as_bytes()).expect("it was written");
    assert_eq!((&again.profile, again.profile.digest()), (&profile, profile.digest()));

    let size = profile.ring.len();
    let rank = bytes.len() % profile.ring.len();
    stored.check_transport(profile.transport).unwrap();
    stored.check_size(size).unwrap();
    stored.check_size(size + 1).unwrap_err();
    _ = again.fit(rank, &["shm", "tcp:eth0", "tcp:lo"].map(String::from));
    let names: Vec<_> = profile.rails[rank].iter().rev().cloned().collect();
    stored.fit(rank, &names).unwrap();
    assert!(profile.preference(rank, &names).into_iter().eq((0..names.len()).rev()));

    // As start-up applies it, and as the first calls then use it.
    let labels = profile.labels();
    let mut positions = vec![None; size];
    for (place, &rank) in (0..).zip(&profile.ring) {
        positions[rank as usize] = Some(Position { host: labels[rank as usize], place });
    }
    let hosts = Arc::new(Hosts::positioned(positions.into_iter().map(Option::unwrap)));
    let mut networks = Networks::default();
    let models = [(&mut networks.within, profile.within), (&mut networks.across, profile.across)];
    for (network, speed) in models {
        let Some(speed) = speed else { continue };
        network.latency_ns = speed.latency_ns();
        network.transfer_ns_per_kib = speed.transfer_ns_per_kib();
    }
    for algorithm in [Algorithm::Auto, Algorithm::Ring, Algorithm::Hierarchical] {
        for count in [0, u64::MAX] {
            let call = Call::new(Operation::AllReduce, DType::U8, count);
            let call = Call { op: Some(Op::Sum), algorithm, ..call };
            networks.choose(&call, &hosts, false).unwrap().schedule(rank as u32, true);
        }
    }
});
