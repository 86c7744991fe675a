//! Built-in and custom reductions.

use allrail_engine::Reduce;
use allrail_group::RawCall;
use allrail_rail::Span;
use allrail_types::{DType, Element, Op};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// How elements of type `T` are combined: an [`Op`], which converts into this, or your own function.
pub struct Reduction<T>(Kind, PhantomData<fn(T)>);

#[derive(Clone)]
enum Kind {
    Builtin(Op),
    Custom(Arc<dyn Reduce + Send>),
}

impl<T: Element> Reduction<T> {
    /// A reduction that calls `combine(totals, next)` to fold `next` into `totals`, element by element.
    ///
    /// `combine` must be associative and commutative, unless the job is
    /// [deterministic](crate::Settings::deterministic) and so folds in rank order. It may run on
    /// any thread, and on pieces of any length. It must not call the communicator. If it panics,
    /// the job is aborted.
    pub fn custom(combine: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Self {
        Self(Kind::Custom(Arc::new(Custom(combine, PhantomData))), PhantomData)
    }

    /// Sets this as the reduction of `call`, which must reduce elements of type `T`.
    #[inline]
    pub(crate) fn attach<'a>(&'a self, call: RawCall<'a>) -> RawCall<'a> {
        assert!(call.dtype() == T::DTYPE);
        match &self.0 {
            &Kind::Builtin(op) => call.op(op),
            // SAFETY: the types are the same, and only reducing calls take a `Reduction`.
            Kind::Custom(custom) => unsafe { call.custom_op(&**custom) },
        }
    }

    /// What keeps a custom reduction alive while a queued call runs.
    pub(crate) fn owner(&self) -> Option<Arc<dyn Send + Sync>> {
        match &self.0 {
            Kind::Builtin(_) => None,
            Kind::Custom(custom) => Some(custom.clone()),
        }
    }
}

impl<T> From<Op> for Reduction<T> {
    #[inline]
    fn from(op: Op) -> Self {
        Self(Kind::Builtin(op), PhantomData)
    }
}

impl<T> From<&Self> for Reduction<T> {
    fn from(reduction: &Self) -> Self {
        reduction.clone()
    }
}

impl<T> Clone for Reduction<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> std::fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if let Kind::Builtin(op) = self.0 { op.name() } else { "custom" })
    }
}

struct Custom<T, F>(F, PhantomData<fn(T)>);

impl<T: Element, F: Fn(&mut [T], &[T]) + Sync> Reduce for Custom<T, F> {
    // A source may be unaligned, or be the destination itself. So the function gets copies.
    unsafe fn reduce(&self, into: Span, sources: &[*const u8]) -> bool {
        let count = into.len() / size_of::<T>();
        let load = |values: &mut Vec<T>, source: *const u8| {
            // SAFETY: the source holds `count` elements that some rank passed as `T`, and the vector
            // has room for them. Only `bool` has invalid bytes, which are mended first.
            unsafe {
                let bytes = values.as_mut_ptr().cast::<u8>();
                bytes.copy_from_nonoverlapping(source, into.len());
                if T::DTYPE == DType::Bool {
                    (0..count).for_each(|at| *bytes.add(at) = u8::from(*bytes.add(at) != 0));
                }
                values.set_len(count);
            }
        };
        let mut totals = Vec::with_capacity(count);
        let mut next = Vec::with_capacity(count);
        load(&mut totals, sources[0]);
        for &source in sources[1..].iter().filter(|_| count > 0) {
            load(&mut next, source);
            if catch_unwind(AssertUnwindSafe(|| self.0(&mut totals, &next))).is_err() {
                return false;
            }
        }
        // SAFETY: the caller promises that `into` is writable, and `totals` has the same length.
        unsafe { into.start().copy_from_nonoverlapping(totals.as_ptr().cast(), into.len()) };
        true
    }
}
