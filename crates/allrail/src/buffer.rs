//! Memory that devices can use without a copy.

use crate::{Failed, Group};
use allrail_plane::DataPlane;
use allrail_rail::{Pages, Span};
use allrail_types::{Element, Error, Result};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

/// A slice that large calls can send from without a copy. It comes from [`Group::allocate`] or
/// [`Group::register`].
///
/// The memory is registered with the communicator's RDMA rails until the buffer is dropped. A call
/// on a part of the buffer gains in the same way. The buffer owns the memory, so the memory cannot
/// be freed while it is registered.
pub struct Buffer<T, B = ()> {
    // Fields are dropped in order, so the registration ends before the memory is freed.
    registration: Registration,
    owner: Owner<B>,
    _pages: Option<Pages>,
    _values: PhantomData<[T]>,
}

struct Registration(Arc<DataPlane>, Span);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.deregister(self.1);
    }
}

/// A box that can move while a span points into it.
struct Owner<B>(NonNull<B>);

impl<B> Owner<B> {
    fn new(value: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    fn take(self) -> B {
        // SAFETY: the pointer came from a box, and `ManuallyDrop` prevents a second free.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Owner<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

// SAFETY: an `Owner` owns its value as a box does.
unsafe impl<B: Send> Send for Owner<B> {}
// SAFETY: a shared reference gives no way to its contents.
unsafe impl<B> Sync for Owner<B> {}
// SAFETY: the span is only an address, and `DataPlane` is `Sync`.
unsafe impl Sync for Registration {}

impl Group {
    /// Allocates a [`Buffer`] of `count` zeros, which the other ranks on this host can read
    /// directly.
    ///
    /// They do so in large calls that are not striped, if the buffer has over 32 MiB. For a smaller
    /// buffer a copy is faster. A forked child shares the buffer with its parent, instead of
    /// getting a copy.
    pub fn allocate<T: Element>(&self, count: usize) -> Result<Buffer<T>> {
        let bytes = count.saturating_mul(size_of::<T>());
        let pages = self
            .0
            .data_plane()
            .allocate(bytes)
            .map_err(|cause| Error::system(format_args!("allocate {count} elements"), cause))?;
        // SAFETY: the buffer keeps the pages for longer than the registration.
        let registration = unsafe { self.registration(pages.span().slice(0..bytes)) }?;
        Ok(Buffer {
            registration,
            owner: Owner::new(()),
            _pages: Some(pages),
            _values: PhantomData,
        })
    }

    /// Turns `values`, such as a `Vec`, into a [`Buffer`] without moving them.
    ///
    /// Registering locks the pages in memory, which takes far longer than a copy. So it pays only
    /// for a buffer that is used many times. If it fails, the error gives `values` back.
    pub fn register<T: Element, B: AsMut<[T]> + 'static>(
        &self,
        values: B,
    ) -> Result<Buffer<T, B>, Failed<B>> {
        let mut owner = Owner::new(values);
        // SAFETY: nothing else touches the owner until it is taken back, so the slice stays put.
        match unsafe { self.registration(Span::of_mut(owner.0.as_mut().as_mut())) } {
            Ok(registration) => {
                Ok(Buffer { registration, owner, _pages: None, _values: PhantomData })
            }
            Err(error) => Err(Failed { error, buffers: owner.take() }),
        }
    }

    /// # Safety
    /// `memory` must stay mapped and writable until the registration is dropped.
    unsafe fn registration(&self, memory: Span) -> Result<Registration> {
        let data_plane = self.0.data_plane();
        // SAFETY: the caller keeps the memory mapped and writable.
        unsafe { data_plane.register(memory) }.map_err(|cause| {
            let cause =
                allrail_startup::explain_registration(cause, memory.len(), &data_plane.rail_names);
            Error::system(format_args!("register {} bytes", memory.len()), cause)
        })?;
        Ok(Registration(data_plane.clone(), memory))
    }
}

impl<T, B> Buffer<T, B> {
    /// Ends the registration, and returns what was given to [`Group::register`].
    pub fn into_inner(self) -> B {
        drop(self.registration);
        self.owner.take()
    }

    fn values(&self) -> *mut [T] {
        let span = self.registration.1;
        std::ptr::slice_from_raw_parts_mut(span.start().cast(), span.len() / size_of::<T>())
    }
}

impl<T, B> Deref for Buffer<T, B> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the span is the owner's slice, or zeroed pages. Zeros are valid for any element.
        unsafe { &*self.values() }
    }
}

impl<T, B> DerefMut for Buffer<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` is the only way to the memory.
        unsafe { &mut *self.values() }
    }
}

impl<T, B> AsRef<[T]> for Buffer<T, B> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T, B> AsMut<[T]> for Buffer<T, B> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: std::fmt::Debug, B> std::fmt::Debug for Buffer<T, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self[..].fmt(f)
    }
}
