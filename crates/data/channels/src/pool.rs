//! Reusable buffers.

use allrail_rail::Span;
use std::alloc::Layout;
use std::ptr::NonNull;

/// Aligned memory at a fixed address. It is no `Box`, since spans point into it while the owner moves.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the buffer owns its allocation.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Its bytes.
    #[inline]
    pub fn span(&self) -> Span {
        Span::from_raw(self.start, self.len)
    }

    fn layout(len: usize) -> Layout {
        Layout::from_size_align(capacity(len), 64).expect("buffers are a few pieces long")
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `Pool::take` allocated it with this layout, since `len` keeps its size class.
        unsafe { std::alloc::dealloc(self.start.as_ptr(), Self::layout(self.len)) };
    }
}

/// The bytes that a buffer of `len` takes.
#[inline]
pub fn capacity(len: usize) -> usize {
    len.max(64).next_power_of_two()
}

/// Free buffers by size class. The one freed last is taken first, as it is likeliest in cache.
#[derive(Default)]
pub struct Pool {
    classes: [Vec<Buffer>; 32],
    held_bytes: usize,
    pub(crate) limit_bytes: usize,
    /// The longest scratch buffer that a call has used. It is kept outside `limit_bytes`, where it
    /// would seldom fit, because mapping fresh pages takes longer than the call.
    scratch: Option<Buffer>,
}

impl Pool {
    /// A buffer of `len` bytes with any contents.
    #[inline]
    pub fn take(&mut self, len: usize) -> Buffer {
        if let Some(mut buffer) = self.classes[capacity(len).ilog2() as usize].pop() {
            self.held_bytes -= capacity(len);
            buffer.len = len;
            return buffer;
        }
        let layout = Buffer::layout(len);
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) });
        Buffer { start: start.unwrap_or_else(|| std::alloc::handle_alloc_error(layout)), len }
    }

    /// Scratch space of at least `len` bytes.
    #[inline]
    pub fn take_scratch(&mut self, len: usize) -> Buffer {
        self.scratch.take_if(|kept| kept.len >= len).unwrap_or_else(|| self.take(len))
    }

    /// Takes scratch space back.
    #[inline]
    pub fn give_scratch(&mut self, buffer: Buffer) {
        if self.scratch.as_ref().is_some_and(|kept| kept.len >= buffer.len) {
            self.give(buffer);
        } else {
            self.scratch = Some(buffer);
        }
    }

    /// A buffer that holds `bytes`.
    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Buffer {
        let buffer = self.take(bytes.len());
        // SAFETY: the buffer was just taken for this length, so nothing else refers to it.
        unsafe { allrail_copy::copy(buffer.span().start(), bytes) };
        buffer
    }

    /// Takes a buffer back, and keeps it if there is room.
    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        let bytes = capacity(buffer.len);
        if self.held_bytes + bytes <= self.limit_bytes {
            self.held_bytes += bytes;
            self.classes[bytes.ilog2() as usize].push(buffer);
        }
    }
}
