//! Recursive doubling: the fewest steps, each with all the data.

use super::Team;
use crate::Region;
use crate::builder::{Builder, Operand};

/// Partners exchange their partial results and reduce them, along the balanced tree. Members beyond
/// the largest power of two send their input to a partner first, and get the result from it.
pub fn all_reduce(builder: &mut Builder, team: Team<'_>, input: Operand, output: Region) {
    let power = 1 << team.len().ilog2();
    if team.me >= power {
        builder.send(team.rank(team.me - power), input.region);
        return builder.receive(team.rank(team.me - power), output);
    }
    let mut total = input;
    for stride in team.strides().filter(|stride| team.me ^ stride < team.len()) {
        let partner = team.me ^ stride;
        let next = match stride {
            // A receive into the buffer being sent would wait for that send. On both sides, that deadlocks.
            1 if total.region == output => builder.scratch(output),
            1 => output,
            _ => builder.partial(output, None),
        };
        if partner < power {
            builder.send(team.rank(partner), total.region);
        }
        total = builder.combine(total, team.sibling(partner, stride), next);
    }
    builder.copy(total.region, output);
    if team.me + power < team.len() {
        builder.send(team.rank(team.me + power), output);
    }
}
