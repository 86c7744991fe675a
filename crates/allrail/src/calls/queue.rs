//! Calls that return at once, with a handle.

use crate::pending::QueuedCall;
use crate::{Failed, Pending, Reduction, Tensor};
use allrail_group::{RawCall, RawGroup};
use allrail_plane::Mode;
use allrail_types::Operation;
use allrail_types::{Element, Result};
use std::sync::Arc;

/// Makes a [`Group`](crate::Group)'s calls without waiting for them. Each returns a [`Pending`]
/// handle, and runs in the background. Queued and blocking collectives run in the order in which
/// they were made.
///
/// A queued call owns its buffers, such as a `Vec` or a boxed slice. It gives them back when it
/// ends, whether it succeeded or not. So no buffer can be freed or reused early, even if the handle
/// is dropped. At most 8,192 calls of a communicator can be unfinished at once.
#[derive(Clone, Copy, Debug)]
pub struct Queue<'a>(&'a RawGroup);

impl crate::Group {
    /// The queued forms of the calls, which return at once with a handle.
    pub fn queue(&self) -> Queue<'_> {
        Queue(&self.0)
    }
}

type Queued<B> = Result<Pending<B>, Failed<B>>;

/// Defines the queued form of a call with one buffer, which it changes.
macro_rules! in_place {
    ($($name:ident($(with $op:ident)? $(at $root:ident)?) => $operation:ident;)*) => {$(
        #[doc = concat!("Queues [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        pub fn $name<T: Element, B>(self, values: B, $($op: impl Into<Reduction<T>>,)? $($root: usize)?) -> Queued<B>
        where
            B: AsMut<[T]> + Send + 'static,
        {
            $(let $op = &$op.into();)?
            self.submit(values, None$(.or($op.owner()))?, |values| {
                let call = RawCall::new(Operation::$operation, None, values.as_mut());
                $(let call = $op.attach(call);)?
                call$(.root($root))?
            })
        }
    )*};
}

/// Defines the queued form of a call with an input and an output.
macro_rules! out_of_place {
    ($($name:ident($(of $counts:ident)? $(with $op:ident)? $(at $root:ident)?) => $operation:ident;)*) => {$(
        #[doc = concat!("Queues [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        pub fn $name<T: Element, I, O>(self, input: I, output: O, $($counts: &[usize],)? $($op: impl Into<Reduction<T>>,)? $($root: usize)?) -> Queued<(I, O)>
        where
            I: AsRef<[T]> + Send + 'static,
            O: AsMut<[T]> + Send + 'static,
        {
            $(let $op = &$op.into();)?
            self.submit((input, output), None$(.or($op.owner()))?, |(input, output)| {
                let call = RawCall::new(Operation::$operation, Some(I::as_ref(input)), output.as_mut());
                $(let call = $op.attach(call);)?
                call$(.counts($counts))?$(.root($root))?
            })
        }
    )*};
}

impl Queue<'_> {
    in_place! {
        all_reduce(with op) => AllReduce;
        reduce(with op at root) => Reduce;
        broadcast(at root) => Broadcast;
        all_gather_in_place() => AllGather;
    }

    out_of_place! {
        all_reduce_into(with op) => AllReduce;
        reduce_into(with op at root) => Reduce;
        all_gather() => AllGather;
        all_gather_uneven(of counts) => AllGatherUneven;
        gather(at root) => Gather;
        gather_uneven(of counts at root) => GatherUneven;
        scatter(at root) => Scatter;
        scatter_uneven(of counts at root) => ScatterUneven;
        reduce_scatter(with op) => ReduceScatter;
        reduce_scatter_uneven(of counts with op) => ReduceScatterUneven;
        all_to_all() => AllToAll;
    }

    /// Queues [`Group::all_to_all_uneven`](crate::Group::all_to_all_uneven).
    pub fn all_to_all_uneven<T: Element, I, O>(
        self,
        input: I,
        sends: &[usize],
        output: O,
        receives: &[usize],
    ) -> Queued<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.submit((input, output), None, |(input, output)| {
            RawCall::new(Operation::AllToAllUneven, Some(I::as_ref(input)), output.as_mut())
                .counts_each_way(sends, receives)
        })
    }

    /// Queues [`Group::broadcast_tensor`](crate::Group::broadcast_tensor).
    pub fn broadcast_tensor(self, tensor: Option<Tensor>) -> Queued<Option<Tensor>> {
        self.submit(tensor, None, Tensor::broadcast)
    }

    /// Queues [`Group::barrier`](crate::Group::barrier).
    pub fn barrier(self) -> Queued<()> {
        self.submit((), None, |()| RawCall::barrier())
    }

    /// Starts [`Group::named_barrier`](crate::Group::named_barrier).
    pub fn named_barrier(self, name: &str) -> Queued<()> {
        let queued = QueuedCall::new((), None);
        self.0
            .enter_named_barrier(name, queued.running_in(self.0))
            .map_err(|error| Failed { error, buffers: () })?;
        Ok(Pending(queued))
    }

    /// Posts [`Group::send`](crate::Group::send). Posted sends and receives never wait for each other.
    pub fn send<T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        values: B,
        to: usize,
        tag: u64,
    ) -> Queued<B> {
        self.submit(values, None, |values| RawCall::send(B::as_ref(values), to, tag))
    }

    /// Posts [`Group::send_acknowledged`](crate::Group::send_acknowledged).
    pub fn send_acknowledged<T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        values: B,
        to: usize,
        tag: u64,
    ) -> Queued<B> {
        self.submit(values, None, |values| {
            RawCall::send(B::as_ref(values), to, tag).acknowledged(true)
        })
    }

    /// Posts [`Group::receive`](crate::Group::receive). The handle gives the buffer and the sender.
    pub fn receive<T: Element, B>(
        self,
        values: B,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Queued<(B, usize)>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit((values, 0), None, |(values, sender)| {
            RawCall::receive(values.as_mut(), from.into(), tag).report_sender(sender)
        })
    }

    #[inline(always)]
    fn submit<'a, B: Send + 'static>(
        self,
        buffers: B,
        keep_alive: Option<Arc<dyn Send + Sync>>,
        describe: impl FnOnce(&'a mut B) -> RawCall<'a>,
    ) -> Queued<B> {
        self.start(Mode::Queued, buffers, keep_alive, describe)
    }

    /// Starts the call that `describe` builds from `buffers`. `keep_alive` owns anything else that
    /// the call points to.
    #[inline(always)]
    pub(crate) fn start<'a, B: Send + 'static>(
        self,
        mode: Mode,
        buffers: B,
        keep_alive: Option<Arc<dyn Send + Sync>>,
        describe: impl FnOnce(&'a mut B) -> RawCall<'a>,
    ) -> Queued<B> {
        let queued = QueuedCall::new(buffers, keep_alive);
        // SAFETY: the buffers have a fixed address inside `queued`. Nothing else can reach them
        // until the call has ended or has been refused. `describe` keeps no reference.
        unsafe {
            let outcome = self.0.prepare(describe(&mut *queued.buffers())).and_then(|request| {
                self.0.data_plane().start(&request, mode, || queued.running_in(self.0))
            });
            match outcome {
                Ok(_) => Ok(Pending(queued)),
                Err(error) => Err(Failed { error, buffers: queued.take() }),
            }
        }
    }
}
