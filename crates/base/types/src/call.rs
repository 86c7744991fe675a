//! The description of a call, on which all of its ranks must agree.

use crate::{Algorithm, Compression, DType, Op, Operation, Rank, mix};
use std::fmt;

/// A fixed-size summary of a list of sizes: its first entries for messages, and a digest of the
/// whole list for comparing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extents {
    /// The list's length plus one, or zero if there is no list.
    len: u32,
    head: [u32; 5],
    digest: u64,
}

impl Extents {
    /// No list.
    pub const NONE: Self = Self { len: 0, head: [0; 5], digest: 0 };

    /// Whether there is a list.
    #[inline]
    pub fn is_some(&self) -> bool {
        self.len > 0
    }

    /// A summary of `sizes`.
    pub fn of(sizes: &[usize]) -> Self {
        let clamp = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        Self {
            len: clamp(sizes.len() + 1),
            head: std::array::from_fn(|index| sizes.get(index).map_or(0, |&size| clamp(size))),
            digest: sizes.iter().fold(0, |digest, &size| mix(digest, size as u64)),
        }
    }
}

impl fmt::Display for Extents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len.saturating_sub(1) as usize;
        let shown = &self.head[..len.min(self.head.len())];
        write!(f, "{shown:?}")?;
        if len > shown.len() || shown.contains(&u32::MAX) {
            write!(f, " (the start of {len}, with digest {:x})", self.digest)?;
        }
        Ok(())
    }
}

/// What a rank passed to a call, apart from the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What the call does.
    pub operation: Operation,
    /// The type of its elements.
    pub dtype: DType,
    /// The number of elements. If the call has a block for each rank, this counts one block, or all
    /// blocks if they are uneven. It is zero where ranks may have different counts.
    pub count: u64,
    /// The built-in reduction, if the call has one.
    pub op: Option<Op>,
    /// Whether the call has a custom reduction.
    pub custom: bool,
    /// The root of a collective, or the peer of a message.
    pub root: Option<Rank>,
    /// The algorithm that the caller asked for.
    pub algorithm: Algorithm,
    /// The algorithms within and across hosts, if `algorithm` is hierarchical.
    pub levels: [Algorithm; 2],
    /// The compression that the caller asked for, if the call takes one.
    pub compression: Compression,
    /// The counts of an uneven call. For any other call, the shape, if the caller gave one.
    pub extents: Extents,
}

impl Call {
    /// How many words [`encode`](Self::encode) gives.
    pub const WORDS: usize = 8;

    /// A call with only an operation, an element type and a count.
    #[inline]
    pub const fn new(operation: Operation, dtype: DType, count: u64) -> Self {
        let algorithm = Algorithm::Auto;
        let levels = [Algorithm::Auto; 2];
        Self {
            operation,
            dtype,
            count,
            op: None,
            custom: false,
            root: None,
            algorithm,
            levels,
            compression: Compression::None,
            extents: Extents::NONE,
        }
    }

    /// The description as it is sent in a vote.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let Extents { len, head, digest } = self.extents;
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let tags = self.operation as u32
            | self.op.map_or(0, |op| op as u32) << 8
            | u32::from(self.custom) << 16
            | (self.compression as u32) << 24;
        [
            pair(tags, self.dtype.code()),
            self.count,
            pair(self.root.unwrap_or(u32::MAX), self.algorithm.code()),
            pair(self.levels[0].code(), self.levels[1].code()),
            pair(len, head[0]),
            pair(head[1], head[2]),
            pair(head[3], head[4]),
            digest,
        ]
    }

    /// Reads what [`encode`](Self::encode) wrote.
    pub fn decode(words: &[u64; Self::WORDS]) -> Option<Self> {
        let half = |index: usize| (words[index / 2] >> (32 * (index % 2))) as u32;
        let [operation, op, custom, compression] = half(0).to_le_bytes();
        Some(Self {
            operation: *Operation::ALL.iter().find(|&&known| known as u8 == operation)?,
            dtype: DType::from_code(half(1))?,
            count: words[1],
            op: Op::ALL.iter().copied().find(|&known| known as u8 == op),
            custom: custom != 0,
            root: Some(half(4)).filter(|&root| root != u32::MAX),
            algorithm: Algorithm::from_code(half(5))?,
            levels: [Algorithm::from_code(half(6))?, Algorithm::from_code(half(7))?],
            compression: *Compression::ALL.iter().find(|&&known| known as u8 == compression)?,
            extents: Extents {
                len: half(8),
                head: std::array::from_fn(|index| half(9 + index)),
                digest: words[7],
            },
        })
    }

    /// The digest that every frame of the call carries.
    pub fn digest(&self) -> u64 {
        self.encode().into_iter().fold(0, mix)
    }

    /// Whether the call has a reduction.
    #[inline]
    pub fn reduces(&self) -> bool {
        self.op.is_some() || self.custom
    }

    /// The [`phrases`](Self::phrases) in one line, leaving out the arguments that the caller did
    /// not give.
    pub fn summary(&self) -> String {
        let bare = Self::new(self.operation, self.dtype, self.count).phrases();
        let phrases = self.phrases().into_iter().zip(bare).enumerate();
        // The operation, the type and the count come first, and every call has them.
        let given = phrases.filter(|(field, (own, bare))| *field < 3 || own != bare);
        given.map(|(_, (own, _))| own).collect::<Vec<_>>().join(", ")
    }

    /// One phrase for each field, such as "passed f32", to follow a rank's name. They are in the
    /// order in which differences are reported.
    pub fn phrases(&self) -> Vec<String> {
        let [within, across] = self.levels;
        let (counts, shape) = match self.extents {
            Extents::NONE => (None, None),
            extents if self.operation.is_uneven() => (Some(extents), None),
            extents => (None, Some(extents)),
        };
        let elements =
            || format!("passed {} element{}", self.count, if self.count == 1 { "" } else { "s" });
        let other = if self.custom { "a custom reduction" } else { "no reduction" };
        let reduction = self.op.map_or(other, Op::name);
        vec![
            format!("called {}", self.operation),
            format!("passed {}", self.dtype),
            counts.map_or_else(elements, |counts| format!("passed the counts {counts}")),
            shape.map_or("gave no shape".into(), |shape| format!("gave the shape {shape}")),
            match self.compression {
                Compression::None => format!("asked for {reduction}"),
                compression => format!("asked for {reduction} with {compression} compression"),
            },
            self.root.map_or("named no root".into(), |root| format!("named root {root}")),
            format!("chose the algorithm {}", self.algorithm),
            format!("chose {within} within hosts and {across} across"),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_shows_in_the_encoding_the_digest_and_the_phrases() {
        let base = Call::new(Operation::Reduce, DType::F32, 6);
        let long = |last| Call { extents: Extents::of(&[1, 1, 1, 1, 1, last]), ..base };
        let calls = [
            base,
            Call { operation: Operation::Gather, ..base },
            Call { dtype: DType::Opaque(4), ..base },
            Call { count: 1 << 40, ..base },
            Call { op: Some(Op::Xor), ..base },
            Call { custom: true, ..base },
            Call { root: Some(0), ..base },
            Call { algorithm: Algorithm::Tree(3), ..base },
            Call { levels: [Algorithm::Auto, Algorithm::Ring], ..base },
            Call { compression: Compression::Bf16, ..base },
            Call { compression: Compression::Int8, ..base },
            Call { extents: Extents::of(&[]), ..base },
            Call { extents: Extents::of(&[2, 3]), ..base },
            long(6),
            long(7),
        ];
        for (index, call) in calls.iter().enumerate() {
            assert_eq!(Call::decode(&call.encode()), Some(*call));
            assert!(
                calls[..index]
                    .iter()
                    .all(|other| other.digest() != call.digest()
                        && other.phrases() != call.phrases())
            );
        }
    }
}
