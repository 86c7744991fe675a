//! Makes one call of any operation, blocking or queued.

use super::arguments::{Arguments, Variant};
use super::storage::Storage;
use allrail::unstable::{self, Mode, RawCall};
use allrail::{Element, Group, Result, Tensor};
use allrail_types::Operation::*;
use std::mem::take;

/// One rank's group and buffers. An in-place call uses only `output`.
pub struct Caller<'a, T> {
    pub group: Group,
    pub arguments: &'a Arguments,
    pub input: Storage<T>,
    pub output: Storage<T>,
    pub counts: Vec<usize>,
    pub tensor: Option<Tensor>,
}

impl<T: Element> Caller<'_, T> {
    #[inline]
    pub fn call(&mut self) -> Result<()> {
        let Self { group, input, output, counts, tensor, arguments } = self;
        let Arguments { subject, root, queued, .. } = **arguments;
        let named = subject.variant == Variant::NamedBarrier;
        match subject.operation {
            BroadcastTensor => {
                tensor.take_if(|_| group.rank() != root);
                if queued {
                    *tensor = group.queue().broadcast_tensor(take(tensor))?.wait()?;
                } else {
                    group.broadcast_tensor(tensor)?;
                }
            }
            Send | Receive => self.send_and_receive()?,
            Barrier if named && queued => group.queue().named_barrier("bench")?.wait()?,
            Barrier if named => group.named_barrier("bench")?,
            Barrier if queued => group.queue().barrier()?.wait()?,
            Barrier => group.barrier()?,
            _ if queued => {
                let buffers = (take(input), take(output), take(counts));
                let pending =
                    unstable::start(group, Mode::Queued, buffers, |(input, output, counts)| {
                        describe(arguments, input, output, counts)
                    })?;
                (*input, *output, *counts) = pending.wait()?;
            }
            _ => unstable::call(group, describe(arguments, input, output, counts))?,
        }
        Ok(())
    }

    /// Every rank sends to the next and receives from the one before.
    fn send_and_receive(&mut self) -> Result<()> {
        let Self { group, input, output, .. } = self;
        let [next, previous] =
            [1, group.size() - 1].map(|step| (group.rank() + step) % group.size());
        if self.arguments.subject.variant == Variant::PingPong {
            let is_first = group.rank() == 0;
            if is_first {
                group.send(input, next, 0)?;
            }
            group.receive(output, previous, 0)?;
            if !is_first {
                group.send(input, next, 0)?;
            }
        } else if self.arguments.queued {
            let receive = group.queue().receive(take(output), previous, 0)?;
            let send = group.queue().send(take(input), next, 0)?;
            *input = send.wait()?;
            *output = receive.wait()?.0;
        } else {
            group.batch().receive(output, previous, 0).send(input, next, 0).run()?;
        }
        Ok(())
    }
}

#[inline]
fn describe<'a, T: Element>(
    arguments: &Arguments,
    input: &'a [T],
    output: &'a mut [T],
    counts: &'a [usize],
) -> RawCall<'a> {
    let Arguments { subject, op, root, in_place, .. } = arguments;
    RawCall::new(subject.operation, (!in_place).then_some(input), output)
        .op(*op)
        .root(*root)
        .counts(counts)
}
