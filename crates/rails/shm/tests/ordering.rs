//! Checks the ring's own source with loom, under C11's memory model.
#![allow(unsafe_code)]

#[allow(dead_code, reason = "the model has one capacity")]
#[path = "../src/ring.rs"]
mod ring;

mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub const SLOTS: u64 = 2;
    pub const DATA_BYTES: u64 = 1024;
}

/// loom tracks only its own cells. So each 128 bytes of a ring have a cell that is accessed with them.
mod copy {
    use loom::cell::UnsafeCell;
    use std::cell::RefCell;
    use std::ops::Range;

    // All of loom's threads run on the one that calls it.
    thread_local!(static SHADOW: RefCell<(usize, Vec<UnsafeCell<()>>)> = RefCell::default());

    pub fn watch<T>(memory: &T) {
        let cells = (0..size_of::<T>() / 128).map(|_| UnsafeCell::new(()));
        SHADOW.set((std::ptr::from_ref(memory).addr(), cells.collect()));
    }

    pub fn touch(bytes: Range<*const u8>, writes: bool) {
        SHADOW.with_borrow(|(start, cells)| {
            for cell in
                &cells[(bytes.start.addr() - start) / 128..(bytes.end.addr() - start).div_ceil(128)]
            {
                if writes { cell.with_mut(drop) } else { cell.with(drop) }
            }
        });
    }

    #[derive(Default)]
    pub struct Copier;

    impl Copier {
        pub unsafe fn copy(&mut self, to: *mut u8, from: &[u8]) {
            touch(to..to.wrapping_add(from.len()), true);
            // SAFETY: the ring's promise.
            unsafe { to.copy_from(from.as_ptr(), from.len()) };
        }
    }
}

use allrail_wire::Header;
use loom::sync::atomic::AtomicU32;
use loom::thread::{spawn, yield_now};
use ring::{Payload, Reader, Ring, Writer};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

fn ring() -> (Rc<Ring>, Rc<Ring>) {
    let ring = Rc::<Ring>::from(Ring::boxed());
    copy::watch(&*ring);
    (ring.clone(), ring)
}

fn header(len: usize) -> Header {
    Header { len: len as u32, ..Header::default() }
}

#[test]
fn no_slot_or_payload_is_touched_by_both_ends_at_once() {
    for lengths in [&[8, 8, 8][..], &[256; 5]] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let (ours, theirs) = ring();
            let writing = spawn(move || {
                let mut writer = Writer::default();
                for (number, &len) in (0..).zip(lengths) {
                    while !writer.write(&theirs, &header(len), Payload::Copied(&vec![number; len]))
                    {
                        yield_now();
                    }
                }
            });
            let mut reader = Reader::default();
            for (number, &len) in (0..).zip(lengths) {
                let line = reader.slot_ahead(&ours, 0).addr();
                let check = |_: &Header, payload: Payload<'_>| {
                    let Payload::Copied(bytes) = payload else { panic!("it is zero-copy") };
                    copy::touch(bytes.as_ptr_range(), false);
                    assert!(len > 8 || bytes.as_ptr_range().end.addr() == line + 64);
                    assert_eq!(bytes, vec![number; len]);
                    Ok(())
                };
                while !reader.read(&ours, check).unwrap() {
                    yield_now();
                }
                reader.report(&ours);
            }
            writing.join().unwrap();
        });
    }
}

#[test]
fn a_reader_that_sleeps_sees_the_frame_or_is_woken() {
    loom::model(|| {
        let (ours, theirs) = ring();
        let writing = spawn(move || {
            Writer::default().write(&theirs, &header(0), Payload::Copied(&[]));
            theirs.take_wakeup_request()
        });
        ours.request_wakeup();
        let has_seen = Reader::default().read(&ours, |_, _| Ok(())).unwrap();
        assert!(writing.join().unwrap() || has_seen);
    });
}

#[test]
fn a_zero_copy_payload_is_read_as_it_was_sent_or_is_known_not_to_be() {
    loom::model(|| {
        let (ours, theirs) = ring();
        let buffer = Rc::new(AtomicU32::new(0));
        let zero_copy = buffer.clone();
        let writing = spawn(move || {
            let mut writer = Writer::default();
            buffer.store(1, Relaxed);
            assert!(writer.write(&theirs, &header(4), Payload::ZeroCopy(0)));
            if writer.count() > writer.finished(&theirs) {
                theirs.revoke();
            }
            buffer.store(2, Relaxed);
        });
        let mut reader = Reader::default();
        let check = |_: &Header, _: Payload<'_>| {
            assert!(zero_copy.load(Relaxed) == 1 || !ours.is_intact());
            Ok(())
        };
        reader.read(&ours, check).unwrap();
        reader.report(&ours);
        writing.join().unwrap();
    });
}
