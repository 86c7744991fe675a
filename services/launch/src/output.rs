//! The threads that copy the ranks' output to the launcher's stdout and stderr.
//!
//! A slow reader blocks these threads and then the ranks, but never the supervisor.

use crate::lines::{LONG_HOLD, Merger, SHORT_HOLD};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};
use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

/// A pipe's usual capacity.
const READ_BYTES: usize = 64 << 10;

pub(crate) struct Output {
    /// Dropped to tell the threads that no more output will come.
    running: Option<PipeWriter>,
    /// Reaches end of file when all threads have exited.
    done: PipeReader,
}

impl Output {
    /// Starts the threads. `pipes` has each rank's stdout and stderr.
    pub fn start(pipes: Vec<[PipeReader; 2]>, prefix: bool) -> io::Result<Self> {
        let mut out = Vec::new();
        let mut err = Vec::new();
        for (rank, [output, errors]) in pipes.into_iter().enumerate() {
            let prefix = if prefix { format!("[{rank}] ") } else { String::new() };
            out.push((prefix.clone(), OwnedFd::from(output)));
            err.push((prefix, OwnedFd::from(errors)));
        }
        // Two threads that wrote to one file would mix their lines.
        let copiers = if same_file(stdout(), stderr()) {
            out.append(&mut err);
            vec![Copier::new(stdout(), out, true)]
        } else {
            vec![Copier::new(stdout(), out, prefix), Copier::new(stderr(), err, true)]
        };
        let (finished, running) = io::pipe()?;
        let (done, busy) = io::pipe()?;
        for copier in copiers {
            let finished = finished.try_clone()?;
            let busy = busy.try_clone()?;
            std::thread::Builder::new().name("allrail-output".into()).spawn(move || {
                // If the reader of the launcher's output has gone, this closes the ranks' pipes.
                // The ranks then get SIGPIPE, as they would in a shell pipeline.
                let _ = copier.run(&finished);
                drop(busy);
            })?;
        }
        Ok(Self { running: Some(running), done })
    }

    /// Tells the threads to copy what the pipes hold now, and then to exit.
    pub fn finish(&mut self) {
        self.running = None;
    }

    /// Becomes readable when the threads have ended.
    pub fn done(&self) -> BorrowedFd<'_> {
        self.done.as_fd()
    }

    pub fn is_done(&self) -> bool {
        poll(&mut [PollFd::new(&self.done, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

fn same_file(a: BorrowedFd, b: BorrowedFd) -> bool {
    let id = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    id(a) == id(b)
}

/// The reader of the launcher's output has closed its end.
struct Closed;

/// Copies lines from the ranks' pipes to one of the launcher's outputs.
struct Copier {
    sink: BorrowedFd<'static>,
    /// The pipes that are still open, each with its stream's index in the merger.
    pipes: Vec<(usize, OwnedFd)>,
    merger: Merger,
    /// Whether to add a newline to an unfinished last line. False for stdout without prefixes,
    /// which may be binary data.
    ends_last_line: bool,
    warned: bool,
}

impl Copier {
    fn new(sink: BorrowedFd<'static>, pipes: Vec<(String, OwnedFd)>, ends_last_line: bool) -> Self {
        let (prefixes, pipes): (Vec<_>, Vec<_>) = pipes.into_iter().unzip();
        let merger = Merger::new(prefixes, if sink.is_terminal() { SHORT_HOLD } else { LONG_HOLD });
        let pipes = pipes.into_iter().enumerate().collect();
        Self { sink, pipes, merger, ends_last_line, warned: false }
    }

    fn run(mut self, finished: &PipeReader) -> Result<(), Closed> {
        let mut buffer = vec![0; READ_BYTES];
        while let Some(readable) = self.wait(finished) {
            let polled = Instant::now();
            // Backwards, so that a removal moves no pipe that is still to be visited.
            for (at, readable) in readable.into_iter().enumerate().rev() {
                let index = self.pipes[at].0;
                if readable {
                    match rustix::io::read(&self.pipes[at].1, &mut buffer) {
                        Ok(count @ 1..) => {
                            self.merger.push(index, &buffer[..count], Instant::now())
                        }
                        Err(Errno::INTR) => {}
                        Ok(0) | Err(_) => {
                            self.merger.release(index);
                            self.pipes.remove(at);
                        }
                    }
                } else if self.merger.due(index).is_some_and(|due| due <= polled) {
                    self.merger.release(index);
                }
                self.write()?;
            }
        }
        // Read only what each pipe holds now. A process that the launcher cannot kill may keep the
        // pipe open.
        for (index, pipe) in std::mem::take(&mut self.pipes) {
            buffer.resize(rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize, 0);
            let count = rustix::io::read(&pipe, &mut buffer).unwrap_or(0);
            self.merger.push(index, &buffer[..count], Instant::now());
            self.merger.release(index);
            self.write()?;
        }
        if self.ends_last_line {
            self.merger.end_line();
        }
        self.write()
    }

    /// Waits for input, or until an unfinished line is due. Returns which pipes can be read, or
    /// `None` once `finished` is closed.
    fn wait(&self, finished: &PipeReader) -> Option<Vec<bool>> {
        let fds = self.pipes.iter().map(|(_, pipe)| pipe.as_fd()).chain([finished.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let due = self.pipes.iter().filter_map(|&(index, _)| self.merger.due(index)).min();
        let limit = due.map(|due| due.saturating_duration_since(Instant::now()));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref()));
        let mut readable: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        (readable.pop() == Some(false)).then_some(readable)
    }

    fn write(&mut self) -> Result<(), Closed> {
        let mut rest = &self.merger.ready[..];
        while !rest.is_empty() {
            match rustix::io::write(self.sink, rest) {
                Ok(count @ 1..) => rest = &rest[count..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    let _ = poll(&mut [PollFd::new(&self.sink, PollFlags::OUT)], None);
                }
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(Closed),
                // A full disk or a lost terminal should not end the job.
                failed => {
                    if !std::mem::replace(&mut self.warned, true) {
                        let cause = failed.err().unwrap_or(Errno::IO);
                        let line = format!("allrail: cannot write the ranks' output: {cause}\n");
                        let _ = rustix::io::write(stderr(), line.as_bytes());
                    }
                    break;
                }
            }
        }
        self.merger.ready.clear();
        Ok(())
    }
}
