//! Checks a call's buffers, and queues it.

use crate::buffer::{BadBuffer, Buffer};
use crate::error::{invalid, to_exception};
use crate::format::{Format, with_element};
use crate::pending::{Pending, Value, erase};
use allrail::unstable::{RawCall, Span, queue};
use allrail::{DType, Element, Group, Op, Result, Tensor};
use allrail_types::{Holds, Operation};
use pyo3::prelude::*;
use std::sync::Arc;

const ACKNOWLEDGED_SEND: &str = "send-acknowledged";

/// What a queued call borrows, apart from its buffers.
struct Extras {
    sends: Vec<usize>,
    receives: Option<Vec<usize>>,
    sender: usize,
}

/// A call's arguments from Python, apart from its buffers.
pub struct CallArguments<'a> {
    pub name: &'a str,
    pub op: Op,
    /// The root, or the other end of a message.
    pub peer: Option<usize>,
    pub counts: Option<Vec<usize>>,
    pub receives: Option<Vec<usize>>,
    pub tag: u64,
}

/// A buffer argument, which may be Python's `None`.
type Object<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

impl CallArguments<'_> {
    /// Queues the call. A buffer that this rank does not use is not checked.
    pub fn start(
        mut self,
        py: Python<'_>,
        group: &Group,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
    ) -> PyResult<Pending> {
        let operation = self.operation()?;
        let signature = operation.signature();
        let (input, output) = self.borrow(py, group, operation, input, output)?;
        let format = input.as_ref().or(output.as_ref()).map(|buffer| buffer.format);
        let format = format.unwrap_or(Format::Number(DType::U8));
        if let Format::Plain(size) = format {
            if signature.reduces {
                return Err(self.refuse(format_args!("{format} has no arithmetic")));
            }
            let counts = self.counts.iter_mut().chain(&mut self.receives).flatten();
            counts.for_each(|count| *count = count.saturating_mul(size));
        }
        // A missing input means "in place", so a rank that reads no input passes an empty one.
        let reads = signature.input.is_used(self.peer == Some(group.rank()));
        let from = input.as_ref().map(Buffer::span).or((!reads).then_some(Span::EMPTY));
        let into = output.as_ref().map_or(Span::EMPTY, Buffer::span);
        let sends = self.counts.unwrap_or_default();
        let extras = Extras { sends, receives: self.receives, sender: 0 };
        let queued = queue(group, extras, |Extras { sends, receives, sender }| {
            // SAFETY: `borrow` checked the buffers, and the handle keeps their owners until the
            // call has ended.
            unsafe { RawCall::from_spans(operation, format.dtype(), from, into) }
                .op(self.op)
                .root(self.peer)
                .counts_each_way(sends, receives.as_deref().unwrap_or(sends))
                .tag(self.tag)
                .acknowledged(self.name == ACKNOWLEDGED_SEND)
                .report_sender(sender)
        });
        let call = match operation {
            Operation::Receive => erase(queued, |extras| Value::Sender(extras.sender)),
            _ => erase(queued, |_| Value::Nothing),
        };
        let owners = [input, output].map(|buffer| Some(buffer?.owner));
        Ok(Pending::new(py, group, call.map_err(to_exception)?, owners))
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> PyErr {
        invalid(format!("{}: {reason}", self.name))
    }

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
    fn borrow(
        &self,
        py: Python<'_>,
        group: &Group,
        operation: Operation,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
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
        let get = |object: Object<'_, '_>| Buffer::of(object.ok_or("is None")?);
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
    with_element!(buffer.format, T => copy::<T>(view.as_ref(), &buffer.shape))
}
