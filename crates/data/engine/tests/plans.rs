//! How calls are planned, and when the plan of a finished call is reused.
#![allow(unsafe_code)]

mod common;

use allrail_engine::{Engine, EngineConfig, Limits, LinkInfo};
use allrail_rail::{Health, Sink};
use allrail_schedule::Position;
use allrail_types::{Algorithm, Call, DType, Operation};
use allrail_wire::{Header, Kind};
use common::submit;
use std::iter::from_fn;
use std::time::Duration;

/// How many pieces a broadcast of 1,024 bytes is cut into under new rules.
fn pieces(engine: &mut Engine<()>, piece_bytes: usize) -> usize {
    let mut config = EngineConfig { limits: Limits::new(1 << 20, 0, 2), ..EngineConfig::default() };
    config.networks.within.piece_bytes = piece_bytes;
    engine.configure(config, vec![Position { host: 0, place: 0 }, Position { host: 0, place: 1 }]);
    let call = Call { root: Some(0), ..Call::new(Operation::Broadcast, DType::U8, 1024) };
    submit(engine, call);
    let mut pieces = 0;
    while engine.advance() {
        while let Some((_, transfer)) = engine.next_transfer() {
            pieces += usize::from(transfer.header.kind() == Some(Kind::Eager));
            engine.sent(transfer.link, &transfer.header);
        }
    }
    assert!(engine.next_finished().unwrap().error.is_none());
    pieces
}

#[test]
fn a_plan_does_not_outlive_its_rules() {
    let mut engine = Engine::new(0, 2, vec!["wire".into()], Duration::default);
    let link = engine.link_up(1, LinkInfo { lossless: true, ..LinkInfo::default() });
    engine.frame(link, &Header { kind: Kind::Ack as u8, ..Header::default() }, &[]);
    assert_eq!([pieces(&mut engine, 512), pieces(&mut engine, 128)], [2, 8]);
}

#[test]
fn a_distant_pairwise_all_reduce_keeps_credit_for_its_results() {
    let mut engine = Engine::new(0, 3, vec!["wire".into()], Duration::default);
    let config = EngineConfig { limits: Limits::new(32 << 20, 0, 3), ..EngineConfig::default() };
    let window = config.limits.window_bytes;
    let lanes = config.lanes;
    let piece = config.networks.across.piece_bytes;
    engine.configure(config, (0..3).map(|host| Position { host, place: host }).collect());
    for peer in [1, 2] {
        let link = engine.link_up(peer, LinkInfo::default());
        engine
            .observe(link, Health { round_trip: Duration::from_millis(300), ..Health::default() });
        engine.frame(link, &Header { kind: Kind::Ack as u8, ..Header::default() }, &[]);
    }
    let call = Call {
        algorithm: Algorithm::Pairwise,
        ..Call::new(Operation::AllReduce, DType::U8, 48 << 20)
    };
    submit(&mut engine, call);
    while engine.advance() {}
    let sent: u64 = from_fn(|| engine.next_transfer())
        .map(|(_, transfer)| u64::from(transfer.header.len))
        .sum();
    let inputs_to_each = sent / 2;
    assert!(inputs_to_each > (lanes * piece) as u64, "more is under way than on a LAN");
    assert!(inputs_to_each <= window / 3, "{inputs_to_each} bytes of a credit of {window}");
}
