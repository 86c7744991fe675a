//! A keeper is a test rank that runs store commands from its standard input, and can be made to
//! crash or run out of disk space at any step.
//!
//! It overrides the C library's functions that change files, so the store needs no hooks for this.
#![allow(unsafe_code)]

use allrail::{Communicator, Result, Store};
use allrail_integration::{offer, pattern};
use libc::{c_char, c_int, c_long, c_void};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

/// How many more steps pass before the process kills itself. There is one step before each
/// intercepted call, and one after it.
static STEPS_LEFT: AtomicI64 = AtomicI64::new(-1);
static IS_FULL: AtomicBool = AtomicBool::new(false);

fn step() {
    if STEPS_LEFT.fetch_sub(1, SeqCst) == 0 {
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

macro_rules! intercept {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $number:ident($($passed:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            step();
            // SAFETY: the arguments are the caller's, and `errno` is this thread's.
            let result: c_long = unsafe {
                if libc::$number == libc::SYS_pwrite64 && IS_FULL.load(SeqCst) {
                    *libc::__errno_location() = libc::ENOSPC;
                    return -1;
                }
                libc::syscall(libc::$number, $($passed),*)
            };
            step();
            result as $result
        }
    )*};
}

intercept! {
    pwrite64(file: c_int, bytes: *const c_void, count: usize, at: i64) -> isize = SYS_pwrite64(file, bytes, count, at);
    ftruncate64(file: c_int, length: i64) -> c_int = SYS_ftruncate(file, length);
    fsync(file: c_int) -> c_int = SYS_fsync(file);
    fdatasync(file: c_int) -> c_int = SYS_fdatasync(file);
    unlink(path: *const c_char) -> c_int = SYS_unlinkat(libc::AT_FDCWD, path, 0);
    rename(old: *const c_char, new: *const c_char) -> c_int = SYS_renameat2(libc::AT_FDCWD, old, libc::AT_FDCWD, new, 0);
}

fn execute(world: &Communicator, store: &mut Option<Store>, words: &[&str]) -> Result<()> {
    let rank = world.rank();
    let number = |index: usize| words[index].parse::<u32>().unwrap();
    let key = |index: usize| Vec::from_iter(words[index].bytes().map(u32::from));
    match (words[0], store) {
        ("die-at", _) => STEPS_LEFT.store(number(1).into(), SeqCst),
        ("full", _) => IS_FULL.store(number(1) != 0, SeqCst),
        ("open", store) => {
            *store = Some(world.open_store(&offer(words[1].as_ref(), rank, number(2).into()))?)
        }
        ("put", Some(store)) => store.put(key(1), &pattern(number(2), rank, number(3) as usize))?,
        ("truncate", Some(store)) => {
            _ = store.truncate(key(1), key(2), u64::from(number(3)) + rank as u64)?
        }
        ("delete", Some(store)) => _ = store.delete(key(1))?,
        _ => panic!("it cannot {words:?}"),
    }
    Ok(())
}

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let mut store = None;
    for line in std::io::stdin().lines().map_while(|line| line.ok()) {
        match execute(&world, &mut store, &Vec::from_iter(line.split('\t'))) {
            Ok(()) => println!("ok"),
            Err(error) => println!("{error:?}"),
        }
    }
    Ok(())
}
