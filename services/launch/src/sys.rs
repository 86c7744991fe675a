//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use libc::c_int;
use rustix::fs::OFlags;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{mem, ptr};

/// From `<asm-generic/fcntl.h>`; the libc crate lacks it.
const F_SETSIG: c_int = 10;

/// Makes the child detach from `terminal`, restore its limit on open files, and die when this
/// thread exits.
pub(crate) fn prepare_child(command: &mut Command, terminal: Option<RawFd>, files: Rlimit) {
    let launcher = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        // A terminal stops a background group that reads from it, but only if it is the group's
        // controlling terminal. `setsid` would also detach the rank, but can put it in a scheduler
        // group of its own. A rank that yields would then not give the core to the rank that it
        // waits for.
        if let Some(terminal) = terminal {
            // SAFETY: this request takes no argument and touches no memory.
            unsafe { libc::ioctl(terminal, libc::TIOCNOTTY) };
        }
        let _ = process::setrlimit(Resource::Nofile, files);
        Ok(())
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Makes the kernel kill a process group when this is dropped, or when the launcher dies.
///
/// Closing one end of a pipe sends an I/O signal to the owner of the other end. Here the signal is
/// SIGKILL. The group owns both ends, since either may close first. The kernel refers to the group
/// itself and not to its id, so a later group with the same id is safe.
pub(crate) struct GroupKillGuard {
    _ends: (PipeReader, PipeWriter),
}

impl GroupKillGuard {
    pub fn new(group: Pid) -> io::Result<Self> {
        let ends = io::pipe()?;
        for end in [ends.0.as_fd(), ends.1.as_fd()] {
            let owner = -group.as_raw_nonzero().get();
            for (request, value) in [(libc::F_SETOWN, owner), (F_SETSIG, libc::SIGKILL)] {
                // SAFETY: the descriptor is open, and both requests take an integer.
                if unsafe { libc::fcntl(end.as_raw_fd(), request, value) } == -1 {
                    return Err(io::Error::last_os_error());
                }
            }
            rustix::fs::fcntl_setfl(end, OFlags::ASYNC)?;
        }
        Ok(Self { _ends: ends })
    }
}

pub(crate) fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets this thread receive `signals`, whatever mask the process inherited.
pub(crate) fn unblock(signals: &[c_int]) {
    // SAFETY: the set is initialised before use and outlives the calls.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
}

/// Stops this process with SIGTSTP's default action, and returns once it is continued. Unlike
/// SIGSTOP, SIGTSTP does nothing if there is no shell to continue the process.
pub(crate) fn suspend() {
    // SAFETY: zeroes are the default action, and the handler is put back just as it was.
    unsafe {
        let (default, mut handler): (libc::sigaction, libc::sigaction) = mem::zeroed();
        if libc::sigaction(libc::SIGTSTP, &default, &mut handler) == 0 {
            libc::raise(libc::SIGTSTP);
            libc::sigaction(libc::SIGTSTP, &handler, ptr::null_mut());
        }
    }
}
