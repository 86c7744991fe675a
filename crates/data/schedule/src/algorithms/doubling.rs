//! Recursive doubling: the fewest steps, each with all the data.

use super::Subgroup;
use crate::Region;
use crate::builder::{Builder, Operand};

/// Partners exchange their partial results and reduce them, along the balanced tree. Members beyond
/// the largest power of two send their input to a partner first, and get the result from it.
pub fn all_reduce(builder: &mut Builder, group: Subgroup<'_>, input: Operand, output: Region) {
    let power = 1 << group.len().ilog2();
    if group.me >= power {
        builder.send(group.rank(group.me - power), input.region);
        return builder.receive(group.rank(group.me - power), output);
    }
    let mut total = input;
    for stride in group.strides().filter(|stride| group.me ^ stride < group.len()) {
        let partner = group.me ^ stride;
        let next = match stride {
            // A receive into the buffer being sent would wait for that send. On both sides, that deadlocks.
            1 if total.region == output => builder.scratch(output),
            1 => output,
            _ => builder.partial(output, None),
        };
        if partner < power {
            builder.send(group.rank(partner), total.region);
        }
        total = builder.combine(total, group.sibling(partner, stride), next);
    }
    builder.copy(total.region, output);
    if group.me + power < group.len() {
        builder.send(group.rank(group.me + power), output);
    }
}
