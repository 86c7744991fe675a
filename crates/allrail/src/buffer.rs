//! Memory that devices can use without a copy.

use crate::{Failed, Group};
use allrail_plane::DataPlane;
use allrail_rail::{Pages, Span};
use allrail_types::{Element, Error, Result};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

/// A slice that is registered with the communicator's RDMA rails, for as long as this lives.
///
/// Large calls on it, or on a part of it, send from it with no copy into the rails' own memory. It
/// owns the memory, so no registration can outlast that.
pub struct Buffer<T, B = ()> {
    // Dropped in this order.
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
        // SAFETY: it was a box, and is not freed a second time.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Owner<B> {
    fn drop(&mut self) {
        // SAFETY: it was a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

// SAFETY: it is a box.
unsafe impl<B: Send> Send for Owner<B> {}
// SAFETY: a shared reference gives no way to its contents.
unsafe impl<B> Sync for Owner<B> {}
// SAFETY: the span is only an address, and the plane is `Sync`.
unsafe impl Sync for Registration {}

impl Group {
    /// A [`Buffer`] of `count` zeros, which the ranks on this host can also read where it lies. They
    /// do in large calls that are not striped, if it has over 32 MiB, below which a copy is faster.
    /// A forked child shares it too, and gets no copy.
    pub fn allocate<T: Element>(&self, count: usize) -> Result<Buffer<T>> {
        let bytes = count.saturating_mul(size_of::<T>());
        let pages = self
            .0
            .plane()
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

    /// Makes a [`Buffer`] of `values`, such as a `Vec`, where they lie. This locks their pages,
    /// which takes far longer than a copy, so it pays for buffers that are used many times.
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
        let plane = self.0.plane();
        // SAFETY: the caller's promise.
        unsafe { plane.register(memory) }.map_err(|cause| {
            let cause =
                allrail_startup::explain_registration(cause, memory.len(), &plane.rail_names);
            Error::system(format_args!("register {} bytes", memory.len()), cause)
        })?;
        Ok(Registration(plane.clone(), memory))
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
        // SAFETY: the span is the owner's slice, or whole pages of zeros, which any element may be.
        unsafe { &*self.values() }
    }
}

impl<T, B> DerefMut for Buffer<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and only this leads to it.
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
