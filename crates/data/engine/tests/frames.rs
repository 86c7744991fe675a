//! Frames that no correct peer sends.
#![allow(unsafe_code)]

mod common;

use allrail_engine::{Engine, EngineConfig, Event, Limits, LinkInfo};
use allrail_rail::{LinkId, Sink};
use allrail_schedule::Position;
use allrail_types::{Call, DType, ErrorKind, GroupId, Operation};
use allrail_wire::{Header, Kind};
use common::submit;
use std::iter::from_fn;
use std::time::Duration;

fn engine() -> Engine<()> {
    let mut engine = Engine::new(0, 2, vec!["wire".into()], Duration::default);
    let config = EngineConfig { limits: Limits::new(1 << 20, 0, 2), ..EngineConfig::default() };
    engine.configure(config, vec![Position { host: 0, place: 0 }, Position { host: 1, place: 1 }]);
    engine
}

/// The header of the only piece of `call`, whose elements have one byte.
fn piece_of(call: Call) -> Header {
    let kind = Kind::Eager as u8;
    let len = call.count as u32;
    Header { kind, len, group: GroupId::WORLD.0, digest: call.digest(), ..Header::default() }
}

/// An engine with two links to the root of a broadcast, and the piece that it waits for.
fn waiting() -> (Engine<()>, [LinkId; 2], Header) {
    let mut engine = engine();
    let links = [0, 1].map(|path| engine.link_up(1, LinkInfo { path, ..LinkInfo::default() }));
    let answer = Header { kind: Kind::Ack as u8, ..Header::default() };
    links.iter().for_each(|&link| engine.frame(link, &answer, &[]));
    let call = Call { root: Some(1), ..Call::new(Operation::Broadcast, DType::U8, 8) };
    submit(&mut engine, call);
    engine.advance();
    (engine, links, piece_of(call))
}

fn is_violated(engine: &mut Engine<()>) -> bool {
    from_fn(|| engine.next_event())
        .any(|event| matches!(event, Event::Fault(error) if error.kind() == ErrorKind::Protocol))
}

#[test]
fn a_piece_that_is_being_written_is_not_taken_again_under_another_number() {
    let (mut engine, [first, second], piece) = waiting();
    let duplicate = Header { number: 1, ..piece };
    assert!(engine.claim(first, &piece).is_some());
    assert!(engine.claim(second, &duplicate).is_none());
    engine.frame(second, &duplicate, &[0; 8]);
    engine.landed(first, &piece);
    assert!(is_violated(&mut engine));
}

#[test]
fn a_piece_whose_link_broke_while_it_was_being_written_is_taken_from_another() {
    let (mut engine, [first, second], piece) = waiting();
    assert!(engine.claim(first, &piece).is_some());
    engine.frame(second, &piece, &[0; 8]);
    engine.down(first, std::io::ErrorKind::ConnectionReset.into());
    engine.advance();
    assert!(!is_violated(&mut engine));
    assert!(engine.next_finished().unwrap().error.is_none());
}

#[test]
fn a_piece_is_cleared_once_however_many_requests_to_send_come() {
    let (mut engine, [link, _], piece) = waiting();
    for number in 0..100 {
        engine.frame(
            link,
            &Header { kind: Kind::RequestToSend as u8, len: 0, number, ..piece },
            &[],
        );
    }
    let sent = from_fn(|| engine.next_transfer());
    assert_eq!(sent.filter(|(_, sent)| sent.header.kind() == Some(Kind::ClearToSend)).count(), 1);
    assert!(is_violated(&mut engine));
}

#[test]
fn a_relay_announces_no_payload_that_it_does_not_have() {
    let mut engine = engine();
    let [from, to] = engine.splice([0, 0]);
    engine.frame(from, &Header { kind: Kind::Ack as u8, len: 1024, ..Header::default() }, &[]);
    let (_, transfer) = engine.next_transfer().unwrap();
    assert_eq!(transfer.header.len as usize, transfer.memory.len());
    engine.sent(to, &transfer.header);
}

#[test]
fn a_piece_that_its_sender_has_taken_back_finishes_no_call() {
    for is_intact in [true, false] {
        let (mut engine, [link, _], piece) = waiting();
        engine.lent(link, &piece, &[0; 8], &|| is_intact);
        assert_eq!(
            (engine.next_finished().is_some(), is_violated(&mut engine)),
            (is_intact, !is_intact)
        );
    }
}

#[test]
fn any_byte_from_a_peer_becomes_a_valid_bool() {
    let mut engine = engine();
    let link = engine.link_up(1, LinkInfo::default());
    let call = Call { root: Some(1), ..Call::new(Operation::Broadcast, DType::Bool, 4) };
    let output = submit(&mut engine, call);
    engine.advance();
    let piece = piece_of(call);
    assert!(engine.claim(link, &piece).is_none());
    engine.frame(link, &piece, &[0, 1, 2, 255]);
    assert!(engine.next_finished().unwrap().error.is_none());
    // SAFETY: the call has finished.
    assert_eq!(unsafe { output.bytes() }, [0, 1, 1, 1]);
}
