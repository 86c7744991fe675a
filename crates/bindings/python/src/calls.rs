//! Checks a call's buffers, and starts it.

use crate::arguments::{Unsigned, sizes};
use crate::buffer::{BadBuffer, Buffer};
use crate::error::{invalid, to_exception};
use crate::format::{Format, with_element};
use crate::pending::{Pending, Value, erase, release_ended_orphans};
use allrail::unstable::{Mode, RawCall, Span, start};
use allrail::{DType, Element, Failed, Group, Op, Result, Tensor};
use allrail_types::{Holds, Operation};
use pyo3::prelude::*;
use std::sync::Arc;
use std::time::Duration;

const ACKNOWLEDGED_SEND: &str = "send-acknowledged";
/// How long a blocking call runs before its thread takes the GIL again.
const FIRST_WAIT: Duration = Duration::from_millis(10);

/// What a started call borrows, apart from its buffers.
struct Extras {
    sends: Vec<usize>,
    receives: Option<Vec<usize>>,
    /// Set by a receive.
    sender: Option<usize>,
}

impl Extras {
    fn value(self) -> Value {
        self.sender.map_or(Value::Nothing, Value::Sender)
    }
}

/// A call's arguments from Python, apart from its buffers.
pub struct CallArguments<'a> {
    pub name: &'a str,
    op: Op,
    /// The root, or the other end of a message.
    peer: Option<usize>,
    pub counts: Option<Vec<usize>>,
    pub receives: Option<Vec<usize>>,
    tag: u64,
}

/// A buffer argument, which may be Python's `None`.
pub type Object<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A call whose buffers have been borrowed and checked.
pub struct CheckedCall<'a> {
    arguments: CallArguments<'a>,
    operation: Operation,
    format: Format,
    input: Option<Buffer>,
    output: Option<Buffer>,
    /// Only a call with no input has one.
    residual: Option<Buffer>,
}

impl CheckedCall<'_> {
    /// Borrows the [residual](RawCall::residual) of an all-reduce in place.
    pub fn set_residual(&mut self, py: Python<'_>, residual: &Bound<'_, PyAny>) -> PyResult<()> {
        let residual = Buffer::of(residual)
            .map_err(|refusal| refusal.raise(py, format_args!("all-reduce: the residual")))?;
        let is_apart = self.output.as_ref().is_some_and(|output| !output.overlaps(&residual));
        let is_usable = residual.writable && residual.format == Format::Number(DType::F32);
        if !(self.input.is_none() && is_apart && is_usable) {
            let reason = "a residual needs a call in place, and a float32 buffer of its own";
            return Err(self.arguments.refuse(reason));
        }
        self.residual = Some(residual);
        Ok(())
    }

    /// Queues the call.
    pub fn queue(mut self, py: Python<'_>, group: &Group) -> PyResult<Pending> {
        let started = self.starter(group, Mode::Queued)();
        self.handle(py, group, started)
    }

    /// Makes the call, and returns its result. A call that does not end at once is waited for through a
    /// handle, so that Ctrl-C can interrupt it.
    #[inline]
    pub fn run(mut self, py: Python<'_>, group: &Group) -> PyResult<Value> {
        let start = self.starter(group, Mode::Blocking);
        // Only a wait hands the call to the actors, so one must come before the wait for the GIL.
        let wait = |call: &allrail::Pending<_>| _ = call.is_done() || call.wait_timeout(FIRST_WAIT);
        match py.detach(|| start().inspect(wait)) {
            Ok(call) if call.is_done() => {
                release_ended_orphans(py);
                Ok(call.wait().map_err(|failed| to_exception(failed.error))?.value())
            }
            started => self.handle(py, group, started)?.value(py),
        }
    }

    /// The function that starts the call. It does not need the GIL.
    #[inline]
    fn starter<'g>(
        &mut self,
        group: &'g Group,
        mode: Mode,
    ) -> impl FnOnce() -> Result<allrail::Pending<Extras>, Failed<Extras>> + Send + use<'g> {
        let Self { operation, format, .. } = *self;
        let CallArguments { name, op, peer, tag, .. } = self.arguments;
        let acknowledged = name == ACKNOWLEDGED_SEND;
        // A missing input means "in place", so a rank that reads no input passes an empty one.
        let reads = operation.signature().input.is_used(peer == Some(group.rank()));
        let from = self.input.as_ref().map(Buffer::span).or((!reads).then_some(Span::EMPTY));
        let into = self.output.as_ref().map_or(Span::EMPTY, Buffer::span);
        let residual = self.residual.as_ref().map(Buffer::span);
        let extras = Extras {
            sends: self.arguments.counts.take().unwrap_or_default(),
            receives: self.arguments.receives.take(),
            sender: None,
        };
        move || {
            start(group, mode, extras, |Extras { sends, receives, sender }| {
                // SAFETY: `borrow` and `set_residual` checked the buffers. Their owners are kept
                // until the call has ended, by `run` or by the handle.
                let call = unsafe {
                    RawCall::from_spans(operation, format.dtype(), from, into).residual(residual)
                }
                .op(op)
                .root(peer)
                .counts_each_way(sends, receives.as_deref().unwrap_or(sends))
                .tag(tag)
                .acknowledged(acknowledged);
                match operation {
                    Operation::Receive => call.report_sender(sender.insert(0)),
                    _ => call,
                }
            })
        }
    }

    fn handle(
        self,
        py: Python<'_>,
        group: &Group,
        started: Result<allrail::Pending<Extras>, Failed<Extras>>,
    ) -> PyResult<Pending> {
        let call = erase(started, Extras::value).map_err(to_exception)?;
        let owners = [self.input.or(self.residual), self.output].map(|buffer| Some(buffer?.owner));
        Ok(Pending::new(py, group, call, owners))
    }
}

impl<'a> CallArguments<'a> {
    /// The arguments of the operation called `name`, with the reduction called `op`.
    #[inline]
    pub fn new(
        name: &'a str,
        op: &str,
        peer: Option<Unsigned>,
        [counts, receives]: [Option<Vec<Unsigned>>; 2],
        Unsigned(tag): Unsigned,
    ) -> PyResult<Self> {
        // `parse_name` allocates, so it is kept for unusual spellings and mistakes.
        let exact = Op::ALL.iter().copied().find(|known| known.name() == op);
        let op = exact
            .map_or_else(|| allrail_types::parse_name(op, Op::ALL), Ok)
            .map_err(|expected| invalid(format!("{name}: the reduction is {op:?}: {expected}")))?;
        let peer = peer.map(Unsigned::size);
        Ok(Self { name, op, peer, counts: counts.map(sizes), receives: receives.map(sizes), tag })
    }

    /// Checks the call, and borrows its buffers with `buffer_of`. A buffer that this rank does not
    /// use is not checked.
    #[inline]
    pub fn check<'py>(
        mut self,
        py: Python<'py>,
        group: &Group,
        [input, output]: [Object<'_, 'py>; 2],
        buffer_of: impl Fn(&Bound<'py, PyAny>) -> Result<Buffer, BadBuffer>,
    ) -> PyResult<CheckedCall<'a>> {
        let operation = self.operation()?;
        let (input, output) = self.borrow(py, group, operation, [input, output], buffer_of)?;
        let format = input.as_ref().or(output.as_ref()).map(|buffer| buffer.format);
        let format = format.unwrap_or(Format::Number(DType::U8));
        if let Format::Plain(size) = format {
            if operation.signature().reduces {
                return Err(self.refuse(format_args!("{format} has no arithmetic")));
            }
            let counts = self.counts.iter_mut().chain(&mut self.receives).flatten();
            counts.for_each(|count| *count = count.saturating_mul(size));
        }
        Ok(CheckedCall { arguments: self, operation, format, input, output, residual: None })
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> PyErr {
        invalid(format!("{}: {reason}", self.name))
    }

    #[inline]
    fn operation(&self) -> PyResult<Operation> {
        let name = if self.name == ACKNOWLEDGED_SEND { Operation::Send.name() } else { self.name };
        let operation = Operation::ALL.iter().copied().find(|known| known.name() == name);
        let operation = operation.ok_or_else(|| self.refuse("there is no such operation"))?;
        if self.peer.is_none() && (operation.signature().has_root || operation == Operation::Send) {
            return Err(self.refuse("expected a rank, but got None"));
        }
        if operation == Operation::AllToAll && self.counts.is_some() != self.receives.is_some() {
            return Err(self.refuse("give both `sends` and `receives`, or neither"));
        }
        Ok(operation.uneven().filter(|_| self.counts.is_some()).unwrap_or(operation))
    }

    /// Borrows the input and the output. An in-place call gets only an output. In any other call,
    /// an input that overlaps the output is copied.
    #[inline]
    fn borrow<'py>(
        &self,
        py: Python<'py>,
        group: &Group,
        operation: Operation,
        [input, output]: [Object<'_, 'py>; 2],
        buffer_of: impl Fn(&Bound<'py, PyAny>) -> Result<Buffer, BadBuffer>,
    ) -> PyResult<(Option<Buffer>, Option<Buffer>)> {
        let at_root = self.peer == Some(group.rank());
        let signature = operation.signature();
        let reads = signature.input.is_used(at_root);
        let writes = signature.output.is_used(at_root);
        let reduces_in_place = signature.reduces && signature.input == Holds::OneBlock;
        let same = input.zip(output).is_some_and(|(input, output)| input.is(output));
        let refuse = |role| {
            move |refusal: BadBuffer| refusal.raise(py, format_args!("{}: the {role}", self.name))
        };
        let get = |object: Object<'_, 'py>| buffer_of(object.ok_or("is None")?);
        let get_writable = || match get(output)? {
            buffer if buffer.writable => Ok(buffer),
            // An algorithm may write the root's own values back.
            buffer if operation == Operation::Broadcast && at_root => buffer.copied(),
            _ => Err("is read-only".into()),
        };

        if reduces_in_place && same && writes {
            return Ok((None, Some(get_writable().map_err(refuse("buffer"))?)));
        }
        let input = reads.then(|| get(input)).transpose().map_err(refuse("input"))?;
        let output = writes.then(get_writable).transpose().map_err(refuse("output"))?;
        let (Some(from), Some(into)) = (&input, &output) else { return Ok((input, output)) };
        if from.format != into.format {
            let from = from.format;
            let into = into.format;
            return Err(self.refuse(format_args!("the input holds {from}, but the output {into}")));
        }
        if !from.overlaps(into) {
            return Ok((input, output));
        }
        let is_block = |index: usize, blocks: usize| {
            from.len.checked_mul(blocks) == Some(into.len)
                && from.start == into.start.wrapping_add(index * from.len)
        };
        let gathers = operation == Operation::AllGather;
        if (reduces_in_place && is_block(0, 1)) || (gathers && is_block(group.rank(), group.size()))
        {
            return Ok((None, output));
        }
        Ok((input.map(Buffer::copied).transpose().map_err(refuse("input"))?, output))
    }
}

/// Queues the broadcast of a copy of `array`. The receiving ranks pass `None`.
pub fn broadcast_array(py: Python<'_>, group: &Group, array: Object<'_, '_>) -> PyResult<Pending> {
    let tensor = array.map(tensor_of).transpose();
    let tensor =
        tensor.map_err(|refusal| refusal.raise(py, format_args!("broadcast-array: the array")))?;
    let value = |tensor: Option<_>| tensor.map_or(Value::Nothing, |t| Value::Tensor(Arc::new(t)));
    let call = erase(group.queue().broadcast_tensor(tensor), value).map_err(to_exception)?;
    Ok(Pending::new(py, group, call, [None, None]))
}

fn tensor_of(array: &Bound<'_, PyAny>) -> Result<Tensor, BadBuffer> {
    fn copy<T: Element>(values: &[T], shape: &[usize]) -> Result<Tensor, BadBuffer> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(values.len()).map_err(|_| "is too large to copy")?;
        copy.extend_from_slice(values);
        Tensor::new(copy, shape).map_err(|error| BadBuffer::Because(format!("is refused: {error}")))
    }

    let buffer = Buffer::of(array)?;
    if let Format::Plain(_) = buffer.format {
        return Err("has a type that the other ranks cannot be told: view it as uint8".into());
    }
    // SAFETY: the view is only read, as its format, and before the buffer is dropped.
    let view = unsafe { buffer.view() };
    with_element!(buffer.format, T => copy::<T>(view.as_ref(), buffer.shape()))
}
