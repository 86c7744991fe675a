//! Checks a call's arguments and describes it to the engine.

use crate::{RawCall, RawGroup};
use allrail_engine::{CallExtra, Details, Memory, Message, Request};
use allrail_rail::Span;
use allrail_reduce::Kernel;
use allrail_types::{
    Call, Compression, DType, Error, Extents, Holds, Operation, Rank, Result, Signature,
};

#[cold]
fn refusal(operation: Operation, reason: std::fmt::Arguments<'_>) -> Error {
    Error::invalid(format!("{operation}: {reason}"))
}

#[inline]
fn expect_len(operation: Operation, buffer: &str, len: usize, expected: usize) -> Result<()> {
    if len == expected {
        return Ok(());
    }
    Err(refusal(
        operation,
        format_args!("the {buffer} has {len} elements, but must have {expected}"),
    ))
}

impl RawGroup {
    /// Checks `call`, and turns it into a request for the engine, which borrows the same memory.
    // Inlined so that a typed call, whose operation is a constant, keeps only its own checks.
    #[inline(always)]
    pub fn prepare<'a>(&self, call: RawCall<'a>) -> Result<Request<'a>> {
        let operation = call.operation;
        let signature = operation.signature();
        let root = self.root_of(&call, signature)?;
        let at_root = root == Some(self.rank() as Rank);
        let count = self.count_of(&call, signature, at_root)?;

        let dtype = if operation == Operation::Barrier { DType::U8 } else { call.dtype };
        let mut description = Call { root, ..Call::new(operation, dtype, count as u64) };
        let mut memory = Memory::new(call.input, call.output, call.extra);
        match signature.output {
            _ if signature.input == Holds::Nothing => memory.input = None,
            Holds::OneBlockAtRoot if !at_root => {
                memory.input = call.input.or(Some(call.output));
                memory.output = Span::EMPTY;
            }
            _ => {}
        }
        if signature.reduces {
            description.custom = matches!(call.extra, CallExtra::Custom(_));
            if !description.custom {
                let missing = || refusal(operation, format_args!("it has no reduction"));
                let op = call.op.ok_or_else(missing)?;
                description.op = Some(op);
                memory.extra = CallExtra::Kernel(Kernel::new(dtype, op)?);
                if Compression::applies_to(operation, dtype, op) {
                    description.compression = self.options.compression;
                }
            }
        }
        if let (Operation::AllReduce, Some(residual)) = (operation, call.residual) {
            expect_len(operation, "residual", residual.len() / size_of::<f32>(), count)?;
            memory.residual = Some(residual);
        }
        let details = if operation.is_message() {
            Details::Message(self.message_of(&call)?)
        } else {
            description.algorithm = self.options.algorithm;
            description.levels = self.options.levels;
            description.extents = self.options.shape;
            details_of(&call, &mut description)?
        };
        let timeout = self.options.timeout;
        Ok(Request { group: self.index(), call: description, memory, details, timeout })
    }

    /// Checks and returns the root of a collective, or the peer of a message.
    #[inline(always)]
    fn root_of(&self, call: &RawCall<'_>, signature: Signature) -> Result<Option<Rank>> {
        let operation = call.operation;
        let role = match operation {
            Operation::Receive if call.root.is_none() => return Ok(None),
            Operation::Send | Operation::Receive => "peer",
            _ if signature.has_root => "root",
            _ => return Ok(None),
        };
        let size = self.size();
        match call.root {
            Some(rank) if rank < size => Ok(Some(rank as Rank)),
            Some(rank) => Err(refusal(
                operation,
                format_args!("the {role} is {rank}, but the group has {size} ranks"),
            )),
            None => Err(refusal(operation, format_args!("it has no {role}"))),
        }
    }

    /// Checks the buffers' lengths, and returns the count that goes into the call's description.
    #[inline(always)]
    fn count_of(&self, call: &RawCall<'_>, signature: Signature, at_root: bool) -> Result<usize> {
        use Holds::*;
        let operation = call.operation;
        let input = call.input.map(|span| span.len() / call.dtype.size());
        let output = call.output.len() / call.dtype.size();
        let counts = match call.details {
            _ if !operation.is_uneven() => None,
            Details::Counts(sends, receives) => Some([sends, receives]),
            _ => Some([&[][..]; 2]),
        };
        match (signature.input, signature.output, input) {
            (Nothing, Nothing, _) => Ok(0),
            (Nothing, _, _) | (OneBlock, OneBlock | OneBlockAtRoot, None) => Ok(output),
            (OneBlock, AllBlocks, None) if counts.is_none() => self.block_of(operation, output),
            (_, _, None) => Err(refusal(operation, format_args!("it cannot run in place"))),
            (OneBlock, Nothing | OneBlock | OneBlockAtRoot, Some(input)) => {
                if signature.output.is_used(at_root) {
                    expect_len(operation, "output", output, input)?;
                }
                Ok(input)
            }
            (OneBlock, _, Some(input)) => {
                let all = signature.output.is_used(at_root).then_some(("output", output));
                self.check_blocks(operation, ("input", input), all, counts.map(|both| both[0]))
            }
            (_, OneBlock, Some(input)) => {
                let all = signature.input.is_used(at_root).then_some(("input", input));
                self.check_blocks(operation, ("output", output), all, counts.map(|both| both[0]))
            }
            (_, _, Some(input)) => self.check_all_to_all(operation, input, output, counts),
        }
    }

    /// Checks the lengths of the buffer with this rank's own block, and of the buffer with `all`
    /// blocks if this rank uses one. Each is given as its name and length. Returns the call's
    /// count.
    fn check_blocks(
        &self,
        operation: Operation,
        (own_name, own_len): (&str, usize),
        all: Option<(&str, usize)>,
        counts: Option<&[usize]>,
    ) -> Result<usize> {
        let mut total = own_len.saturating_mul(self.size());
        if let Some(counts) = counts {
            total = self.total(operation, counts)?;
            expect_len(operation, own_name, own_len, counts[self.rank()])?;
        }
        if let Some((name, len)) = all {
            expect_len(operation, name, len, total)?;
        }
        Ok(if counts.is_some() { total } else { own_len })
    }

    fn check_all_to_all(
        &self,
        operation: Operation,
        input: usize,
        output: usize,
        counts: Option<[&[usize]; 2]>,
    ) -> Result<usize> {
        let Some([sends, receives]) = counts else {
            expect_len(operation, "output", output, input)?;
            return self.block_of(operation, input);
        };
        expect_len(operation, "input", input, self.total(operation, sends)?)?;
        expect_len(operation, "output", output, self.total(operation, receives)?)?;
        let me = self.rank();
        expect_len(operation, "block that this rank gets from itself", receives[me], sends[me])?;
        // Ranks may have different totals, so the description has no count.
        Ok(0)
    }

    fn block_of(&self, operation: Operation, len: usize) -> Result<usize> {
        let size = self.size();
        if len.is_multiple_of(size) {
            Ok(len / size)
        } else {
            Err(refusal(operation, format_args!("{len} elements do not divide among {size} ranks")))
        }
    }

    /// Checks that there is a count for each rank, and returns their sum.
    fn total(&self, operation: Operation, counts: &[usize]) -> Result<usize> {
        if counts.len() != self.size() {
            return Err(refusal(
                operation,
                format_args!("there are {} counts for {} ranks", counts.len(), self.size()),
            ));
        }
        counts
            .iter()
            .try_fold(0usize, |sum, &count| sum.checked_add(count))
            .filter(|&sum| sum < 1 << 48)
            .ok_or_else(|| refusal(operation, format_args!("the counts are too large")))
    }

    #[inline]
    fn message_of(&self, call: &RawCall<'_>) -> Result<Message> {
        let rail = self.options.rail;
        if let (Some(peer), Some(rail)) = (call.root, rail)
            && self.peer_rail(peer, rail).is_none()
        {
            let reason = format_args!("the rail that it is pinned to does not reach rank {peer}");
            return Err(refusal(call.operation, reason));
        }
        let acknowledged = call.acknowledged && call.operation == Operation::Send;
        Ok(Message { tag: call.tag, rail, acknowledged })
    }
}

/// The details of a collective. Counts that all ranks share go into its `description` too.
#[inline(always)]
fn details_of<'a>(call: &RawCall<'a>, description: &mut Call) -> Result<Details<'a>> {
    match (call.operation, call.details) {
        (Operation::BroadcastTensor, tensor @ Details::Tensor(_)) => Ok(tensor),
        (Operation::BroadcastTensor, _) => {
            Err(refusal(call.operation, format_args!("it has no tensor")))
        }
        (Operation::AllToAllUneven, counts) => {
            description.extents = Extents::NONE;
            Ok(counts)
        }
        (operation, Details::Counts(counts, _)) if operation.is_uneven() => {
            description.extents = Extents::of(counts);
            Ok(Details::Counts(counts, counts))
        }
        _ => Ok(Details::None),
    }
}
