//! The signals that the launcher receives.

use crate::sys;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub(crate) struct Signals(SignalDelivery<UnixStream, SignalOnly>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let mut caught = vec![SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];
        // Under nohup, the job must outlive the terminal.
        if !sys::is_ignored(SIGHUP) {
            caught.push(SIGHUP);
        }
        let (read, write) = UnixStream::pair()?;
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, &caught)?;
        sys::unblock(&caught);
        Ok(Self(delivery))
    }

    /// Sleeps until a signal comes, `other` can be read or the time is up. It may return early.
    pub fn wait(&mut self, other: Option<BorrowedFd>, limit: Option<Duration>) -> Vec<Signal> {
        let mut fds = vec![PollFd::new(self.0.get_read(), PollFlags::IN)];
        fds.extend(other.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = rustix::event::poll(&mut fds, limit.as_ref());
        self.0.pending().filter_map(Signal::from_named_raw).collect()
    }
}
