//! Checks that a job's use of memory, descriptors and threads does not grow. These tests measure
//! the whole process, so they are a separate test program.
#![allow(unsafe_code)]

use allrail::Op;
use allrail_integration::{Job, RAILS};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_call_that_does_not_have_to_wait_allocates_nothing() {
    let _alone = ONE_AT_A_TIME.lock();
    for transport in RAILS {
        let fewest = Job::new(2).over(transport).run(|world| {
            let call = |_| {
                let before = ALLOCATIONS.get();
                world.all_reduce(&mut [1.0f32; 2], Op::Sum).unwrap();
                ALLOCATIONS.get() - before
            };
            // A call that waits long does allocate. Which calls wait depends on the OS scheduler.
            (0..5000).map(call).min()
        });
        assert!(fewest.contains(&Some(0)), "{fewest:?}");
    }
}

#[test]
fn a_thousand_groups_leave_descriptors_threads_and_memory_flat() {
    let _alone = ONE_AT_A_TIME.lock();
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let quiet = std::sync::Barrier::new(3);
    Job::new(3).run(|world| {
        let after = |groups: usize| {
            for number in 0..groups {
                let group = if number % 2 == 0 {
                    world.subgroup(&[2, 0, 1]).unwrap()
                } else {
                    world.split(0, 0).unwrap().unwrap()
                };
                group.all_reduce(&mut [1u8; 100], Op::Sum).unwrap();
                group
                    .batch()
                    .send(&[0u8], (group.rank() + 1) % 3, 0)
                    .receive(&mut [0u8], None, 0)
                    .run()
                    .unwrap();
                if number % 10 == 0 {
                    group.named_barrier("step").unwrap();
                }
            }
            quiet.wait();
            let held = (world.rank() == 0).then(|| {
                (entries("/proc/self/fd"), entries("/proc/self/task"), LIVE_BYTES.load(Relaxed))
            });
            quiet.wait();
            held
        };
        if let (Some(before), Some(later)) = (after(300), after(1000)) {
            assert!(
                later.0 <= before.0 && later.1 <= before.1 && later.2 < before.2 + (200 << 10),
                "{before:?} grew to {later:?}"
            );
        }
    });
}

#[test]
fn a_flood_does_not_grow_a_slow_receiver() {
    let _alone = ONE_AT_A_TIME.lock();
    for (transport, count, messages) in [(RAILS[0], 1, 40_000), (RAILS[1], 100_000, 1000)] {
        let sent = AtomicUsize::new(0);
        Job::new(2)
            .over(transport)
            .with(|_, settings| settings.memory(2 << 20).inbox(1 << 20))
            .run(|world| {
                let mut buffer = vec![0u32; count];
                world.barrier().unwrap();
                let before = LIVE_BYTES.load(Relaxed);
                for number in 0..messages {
                    if world.rank() == 0 {
                        buffer[count - 1] = number;
                        world.send(&buffer, 1, 0).unwrap();
                        sent.fetch_add(1, Relaxed);
                        continue;
                    }
                    // Before its first receive, the receiver waits until the sender is blocked.
                    let mut seen = usize::MAX;
                    while number == 0 && std::mem::replace(&mut seen, sent.load(Relaxed)) != seen {
                        std::thread::sleep(Duration::from_millis(200));
                    }
                    assert!(LIVE_BYTES.load(Relaxed) < before + (6 << 20));
                    world.receive(&mut buffer, 0, 0).unwrap();
                    assert_eq!(buffer[count - 1], number);
                }
            });
    }
}
