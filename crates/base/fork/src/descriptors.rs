//! Marks descriptors, and replaces the marked ones in a child.
#![allow(unsafe_code)]

use rustix::fs::{Mode, OFlags, RawDir};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;

const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;
/// A descriptor is marked by setting its signal for asynchronous I/O to this number. allrail never
/// uses asynchronous I/O. glibc reserves this signal, so no other code sets it.
const MARK: libc::c_int = 33;

/// Makes `socket`, and every duplicate of it, refer to `/dev/null` in a forked child.
pub fn keep_from_children(socket: &impl AsFd) {
    static HOOK: Once = Once::new();
    // SAFETY: the handler only makes system calls, which a forked child may.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_marked)) });
    // SAFETY: the descriptor is open, and this takes no pointer.
    unsafe { libc::fcntl(socket.as_fd().as_raw_fd(), F_SETSIG, MARK) };
}

/// Runs in a forked child, and replaces each marked descriptor with `/dev/null`.
extern "C" fn replace_marked() {
    let open = |path| rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let (Ok(null), Ok(all)) = (open(c"/dev/null"), open(c"/proc/self/fd")) else { return };
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&all, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok())
        else {
            continue;
        };
        // SAFETY: neither call takes a pointer. The descriptor's number stays in use, so its owner
        // may still close it.
        unsafe {
            if libc::fcntl(number, F_GETSIG) == MARK {
                libc::dup3(null.as_raw_fd(), number, libc::O_CLOEXEC);
            }
        }
    }
}
