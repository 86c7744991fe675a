//! The ring and the arena, in real shared memory.

use crate::arena::{Arena, PeerArena};
use crate::memory::{Mapping, create};
use crate::ring::*;
use allrail_rail::{Pages, Registry, Span};
use allrail_wire::Header;

fn frame(number: u32) -> (Header, Vec<u8>) {
    let lengths = [0, 8, INLINE_BYTES, INLINE_BYTES + 1, 5000, MAX_FRAME_BYTES, 100_001];
    let len = lengths[number as usize % lengths.len()];
    (
        Header { len: len as u32, number, ..Header::default() },
        (0..len).map(|index| (index / 7) as u8 ^ number as u8).collect(),
    )
}

#[test]
fn frames_cross_whole_and_in_order_through_many_laps_of_any_capacity() {
    for (capacity, frames) in
        [(Capacity::default(), 2000), (Capacity::within(48 << 10), 200), (Capacity::within(0), 20)]
    {
        let file = create().unwrap();
        let ours = Mapping::new(&file).unwrap();
        let theirs = Mapping::new(&file).unwrap();
        let writer = std::thread::spawn(move || {
            let mut writer = Writer::new(capacity);
            for (header, payload) in (0..frames).map(frame) {
                while !writer.write(theirs.ring(0), &header, Payload::Copied(&payload)) {
                    std::thread::yield_now();
                }
            }
        });
        let mut reader = Reader::new(capacity);
        for (header, payload) in (0..frames).map(frame) {
            let mut came = None::<Vec<u8>>;
            while came.as_ref().is_none_or(|came| came.len() < payload.len()) {
                let take = |theirs: &Header, part: Payload<'_>| {
                    let Payload::Copied(part) = part else { panic!("it is zero-copy") };
                    assert_eq!(*theirs, header);
                    came.get_or_insert_default().extend(part);
                    Ok(())
                };
                if !reader.read(ours.ring(0), take).unwrap() {
                    std::thread::yield_now();
                }
                reader.report(ours.ring(0));
            }
            assert!(came == Some(payload));
        }
        writer.join().unwrap();
        let resident = rustix::fs::fstat(&file).unwrap().st_blocks * 512;
        assert!(capacity == Capacity::default() || resident <= 48 << 10, "{resident}");
    }
}

#[test]
fn an_oversized_length_is_an_error() {
    let mapping = Mapping::new(&create().unwrap()).unwrap();
    let ring = mapping.ring(0);
    let header = Header { len: u32::MAX, ..Header::default() };
    Writer::default().write(ring, &header, Payload::ZeroCopy(0));
    let error = Reader::default().read(ring, |_, _| unreachable!()).unwrap_err();
    assert!(error.to_string().contains("exceeds the limit"));
}

#[test]
fn a_peer_sees_each_buffer_as_the_arena_grows_and_a_reused_range_is_zeros() {
    let arena = std::sync::Arc::new(Arena::default());
    let allocate = |len, byte| {
        let mut pages = Pages::new(len).unwrap();
        arena.clone().adopt(&mut pages).unwrap();
        // SAFETY: nothing else uses them.
        let bytes = unsafe { pages.span().bytes_mut() };
        assert!(bytes.iter().all(|&byte| byte == 0));
        bytes.fill(byte);
        pages
    };
    let first = allocate(5000, 1);
    let mut peer_arena = PeerArena::new(arena.file.get().unwrap().try_clone().unwrap());
    assert_eq!(peer_arena.view(arena.locate(first.span()).unwrap().0, 2).unwrap(), [1, 1]);
    let second = allocate(5 << 20, 2);
    assert_eq!(
        peer_arena.view(arena.locate(second.span().slice(9..11)).unwrap().0, 2).unwrap(),
        [2, 2]
    );
    drop(first);
    assert_eq!(arena.locate(allocate(100, 3).span()).unwrap().0, 0);
    assert_eq!(arena.locate(Span::of(&[0; 8])), None);
    assert!(peer_arena.view(u64::MAX, 1).is_err());
}
