//! Reduce-scatter by recursive halving, and all-gather by recursive doubling, for any number of ranks.
//!
//! Halving follows the balanced tree, as if the subgroup were padded to a power of two. For a
//! missing member, its partner in the first round stands in.
//!
//! The all-gather splits the members in two, and each half again. At each split a member receives from the
//! member at the same index in the other half. If that half is shorter, the index wraps round.

use super::Subgroup;
use crate::Region;
use crate::builder::{Builder, Operand};
use std::ops::Range;

struct Split {
    own: Range<u32>,
    other: Range<u32>,
    /// The member of the other half that this member receives from.
    partner: u32,
    /// The members that receive from this one: none, one or two.
    receivers: Vec<u32>,
}

/// The splits from the whole subgroup down to this member alone.
fn splits(group: Subgroup<'_>) -> Vec<Split> {
    let mut range = 0..group.len();
    let mut splits = Vec::new();
    while range.len() > 1 {
        let middle = (range.start + range.end).div_ceil(2);
        let halves = [range.start..middle, middle..range.end];
        let [own, other] =
            if group.me < middle { halves } else { [halves[1].clone(), halves[0].clone()] };
        let place = group.me - own.start;
        let receivers = other.clone().skip(place as usize).step_by(own.len()).collect();
        range = own.clone();
        splits.push(Split {
            partner: other.start + place % other.len() as u32,
            own,
            other,
            receivers,
        });
    }
    splits
}

/// The first block and the length of each message for `blocks`: one for all, or one for each block.
fn messages(blocks: &Range<u32>, contiguous: bool) -> impl Iterator<Item = (u32, u32)> + use<> {
    let len = if contiguous { blocks.len().max(1) } else { 1 };
    blocks.clone().step_by(len).map(move |first| (first, len as u32))
}

/// Leaves the reduction of each member's block in `result`. `spare` is optional working space for
/// all blocks.
pub fn reduce_scatter(
    builder: &mut Builder,
    group: Subgroup<'_>,
    input: Operand,
    spare: Option<Region>,
    result: Region,
    contiguous: bool,
) {
    let size = group.len();
    let half = group.len().next_power_of_two() / 2;
    let stand_in = |part: u32| if part < size { part } else { part - half };
    let parts = [group.me, group.me + half].into_iter();
    let parts: Vec<_> =
        parts.filter(|&part| part < 2 * half && stand_in(part) == group.me).collect();
    let work = if size > 2 { builder.partial(input.region, spare) } else { result };
    let mut total = input;
    for stride in group.strides().filter(|&stride| stand_in(group.me ^ stride) != group.me) {
        let kept_by = |part: u32| {
            let first = part - part % stride;
            messages(&(first..size.min(first + stride)), contiguous)
        };
        for &part in &parts {
            for (first, len) in kept_by(part ^ stride) {
                builder.send(group.rank(stand_in(part ^ stride)), total.region.part(first, len));
            }
        }
        let sibling = |part: u32| group.sibling(stand_in(part ^ stride), stride);
        for &part in &parts {
            for (first, len) in kept_by(part) {
                let own = Operand { region: total.region.part(first, len), ..total };
                let into = if stride == 1 { result } else { work.part(first, len) };
                builder.combine(own, sibling(part), into);
            }
        }
        total = Operand { region: work, inputs: total.inputs + sibling(group.me).inputs };
    }
}

/// Fills all of `buffer`, in which each member starts with only its own block.
pub fn all_gather(builder: &mut Builder, group: Subgroup<'_>, buffer: Region, contiguous: bool) {
    for Split { own, other, partner, receivers } in splits(group).into_iter().rev() {
        for receiver in receivers {
            messages(&own, contiguous).for_each(|(first, len)| {
                builder.send(group.rank(receiver), buffer.part(first, len))
            });
        }
        messages(&other, contiguous)
            .for_each(|(first, len)| builder.receive(group.rank(partner), buffer.part(first, len)));
    }
}
