//! A reference to memory, without a lifetime.

use std::ops::Range;
use std::ptr::NonNull;

/// Bytes that somebody else owns. Whoever hands out a span says how long it stays valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only an address; every access to its bytes is unsafe and argued there.
unsafe impl Send for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// The bytes of `values`, for reading only.
    #[inline]
    pub fn of<T>(values: &[T]) -> Self {
        Self { start: values.as_ptr().cast_mut().cast(), len: size_of_val(values) }
    }

    /// The bytes of `values`.
    #[inline]
    pub fn of_mut<T>(values: &mut [T]) -> Self {
        Self { len: size_of_val(values), start: values.as_mut_ptr().cast() }
    }

    /// `len` bytes from `start`.
    #[inline]
    pub fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start: start.as_ptr(), len }
    }

    /// The first byte.
    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {self:?}");
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start }
    }

    /// # Safety
    /// The bytes must be readable, and not change, for `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The bytes must be writable, and used by nobody else, for `'a`.
    #[inline]
    pub unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
