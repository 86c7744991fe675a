//! Merges several byte streams into one, a line at a time.

use std::time::{Duration, Instant};

/// A longer line is passed on in parts, and other ranks' lines may come between them.
const LINE_LIMIT: usize = 1 << 20;
/// How long an unfinished line is held back if it goes to a terminal, or is a progress bar.
pub(crate) const SHORT_HOLD: Duration = Duration::from_millis(100);
/// How long an unfinished line is held back if it goes to a file or a pipe, where whole lines
/// matter more.
pub(crate) const LONG_HOLD: Duration = Duration::from_millis(500);
/// C's stdio writes to a pipe in blocks of this size, even if a block ends within a line.
const STDIO_BLOCK: usize = 4096;

struct Stream {
    prefix: String,
    unfinished: Vec<u8>,
    due: Option<Instant>,
}

pub(crate) struct Merger {
    streams: Vec<Stream>,
    hold: Duration,
    /// If the output ends within a line: the stream that wrote that line, and the last byte.
    open: Option<(usize, u8)>,
    /// Merged bytes, for the caller to take.
    pub ready: Vec<u8>,
}

impl Merger {
    pub fn new(prefixes: impl IntoIterator<Item = String>, hold: Duration) -> Self {
        let stream = |prefix| Stream { prefix, unfinished: Vec::new(), due: None };
        let streams = prefixes.into_iter().map(stream).collect();
        Self { streams, hold, open: None, ready: Vec::new() }
    }

    pub fn push(&mut self, index: usize, bytes: &[u8], now: Instant) {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let (lines, rest) = bytes.split_at(whole);
        if !lines.is_empty() {
            self.release(index);
            self.emit(index, lines);
        }
        let stream = &mut self.streams[index];
        stream.unfinished.extend_from_slice(rest);
        if stream.unfinished.len() > LINE_LIMIT {
            self.release(index);
        } else if bytes.len().is_multiple_of(STDIO_BLOCK) {
            // A full stdio block is not a prompt. The rest of the line is in the rank's buffer, so
            // wait for it with no deadline.
            stream.due = None;
        } else if !rest.is_empty() {
            let due = now + if rest.contains(&b'\r') { SHORT_HOLD } else { self.hold };
            stream.due = Some(stream.due.map_or(due, |old| old.min(due)));
        }
    }

    /// The time at which to release the stream's unfinished line, such as a prompt or a progress
    /// bar.
    pub fn due(&self, index: usize) -> Option<Instant> {
        self.streams[index].due
    }

    /// Passes on the stream's unfinished line.
    pub fn release(&mut self, index: usize) {
        self.streams[index].due = None;
        let unfinished = std::mem::take(&mut self.streams[index].unfinished);
        self.emit(index, &unfinished);
    }

    pub fn end_line(&mut self) {
        if self.open.take().is_some() {
            self.ready.push(b'\n');
        }
    }

    fn emit(&mut self, index: usize, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            if self.open.is_some_and(|(owner, _)| owner != index) {
                self.end_line();
            }
            // A progress bar overwrites its prefix, so each redraw needs another.
            let redraws = |(_, last)| last == b'\r' && !matches!(piece, b"\r" | b"\n");
            if self.open.is_none_or(redraws) {
                self.ready.extend_from_slice(self.streams[index].prefix.as_bytes());
            }
            self.ready.extend_from_slice(piece);
            self.open = piece.last().filter(|&&last| last != b'\n').map(|&last| (index, last));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merger() -> (Merger, Instant) {
        (Merger::new(["[0] ".into(), "[1] ".into()], LONG_HOLD), Instant::now())
    }

    #[test]
    fn lines_come_out_whole_and_unchanged() {
        let (mut merger, now) = merger();
        merger.push(0, b"a\xff", now);
        merger.push(1, b"b\r\n\nc", now);
        merger.push(0, b"d\n", now);
        assert_eq!(merger.ready, b"[1] b\r\n[1] \n[0] a\xffd\n");
        assert_eq!((merger.due(0), merger.due(1)), (None, Some(now + LONG_HOLD)));
    }

    #[test]
    fn a_released_line_goes_on_unless_another_came_between() {
        let (mut merger, now) = merger();
        for (index, bytes) in [(0, "a"), (0, "b"), (1, "c\n"), (0, "d\n")] {
            merger.push(index, bytes.as_bytes(), now);
            merger.release(index);
        }
        assert_eq!(merger.ready, b"[0] ab\n[1] c\n[0] d\n");
    }

    #[test]
    fn a_progress_bar_is_due_soon_and_keeps_its_prefix() {
        let (mut merger, now) = merger();
        merger.push(0, b"1%\r", now);
        merger.push(0, b"2%\r", now + SHORT_HOLD / 2);
        assert_eq!(merger.due(0), Some(now + SHORT_HOLD));
        merger.release(0);
        merger.push(0, b"\n", now);
        assert_eq!(merger.ready, b"[0] 1%\r[0] 2%\r\n");
    }

    #[test]
    fn a_line_cut_by_a_full_buffer_is_held_up_to_the_limit() {
        let (mut merger, now) = merger();
        merger.push(0, &vec![b'x'; LINE_LIMIT], now);
        assert!(merger.ready.is_empty() && merger.due(0).is_none());
        merger.push(0, b"x", now);
        assert_eq!(merger.ready.len(), "[0] ".len() + LINE_LIMIT + 1);
    }
}
