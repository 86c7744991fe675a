//! Symbolic contents of a block.

use super::defect::Defect;
use allrail_types::{Rank, mix};
use smallvec::{SmallVec, smallvec};

/// Whose inputs a block holds, and how they were combined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    block: u32,
    /// One bit for each contributor.
    contributors: SmallVec<[u64; 1]>,
    /// A hash of the expression that computed it: equal expressions give equal bits.
    expression: u64,
    /// Whether it is held as `f32` in place of a 16-bit float.
    wide: bool,
    /// Whether it is held compressed.
    compressed: bool,
    /// The most times that any of its inputs has been compressed.
    compressions: u8,
}

impl Value {
    pub fn input(rank: Rank, block: u32) -> Self {
        let mut contributors = smallvec![0; rank as usize / 64];
        contributors.push(1 << (rank % 64));
        Self { contributors, ..Self::empty(block, mix(0, rank.into())) }
    }

    fn empty(block: u32, expression: u64) -> Self {
        let contributors = SmallVec::new();
        Self { block, contributors, expression, wide: false, compressed: false, compressions: 0 }
    }

    pub fn block(&self) -> u32 {
        self.block
    }

    pub fn is_wide(&self) -> bool {
        self.wide
    }

    pub fn is_compressed(&self) -> bool {
        self.compressed
    }

    pub fn compressions(&self) -> u8 {
        self.compressions
    }

    pub fn inputs(&self) -> u32 {
        self.contributors.iter().map(|word| word.count_ones()).sum()
    }

    /// One step of a reduction, from left to right. Whether it rounds is part of the expression.
    pub fn reduce<'a>(
        operands: impl IntoIterator<Item = &'a Self>,
        wide: bool,
    ) -> Result<Self, Defect> {
        let mut operands = operands.into_iter().peekable();
        let block = operands.peek().map_or(0, |first| first.block);
        let empty = Self { wide, ..Self::empty(block, 1 + u64::from(wide)) };
        operands.try_fold(empty, |total, operand| match operand.compressed {
            true => Err(Defect::Misuse(format!("block {block} is reduced while it is compressed"))),
            false => total.absorb(operand),
        })
    }

    /// Adds operands that may be compressed. The sum is `compressed`, or else of the call's type.
    pub fn transcode(operands: &[Self], compressed: bool) -> Result<Self, Defect> {
        let empty =
            Self { compressed, ..Self::empty(operands[0].block, 3 + u64::from(compressed)) };
        let mut sum = operands.iter().try_fold(empty, Self::absorb)?;
        sum.compressions += u8::from(compressed);
        Ok(sum)
    }

    /// Reduces along the balanced tree. `wide` applies to the result, and `widens` to the partial results.
    pub fn reduce_tree(operands: &[Self], wide: bool, widens: bool) -> Result<Self, Defect> {
        if let [only] = operands {
            return Ok(only.clone());
        }
        let half = |first: usize| {
            let half: Vec<_> = operands[first..].iter().step_by(2).cloned().collect();
            Self::reduce_tree(&half, widens, widens)
        };
        Self::reduce(&[half(0)?, half(1)?], wide)
    }

    /// Reduces regions from left to right. `inputs` is how many inputs the step expects in the
    /// first operand, and in each of the others.
    pub fn reduce_all(
        operands: &[Vec<Self>],
        inputs: [u32; 2],
        wide: bool,
    ) -> Result<Vec<Self>, Defect> {
        Self::by_block(operands, |at| inputs[at.min(1)], |values| Self::reduce(values, wide))
    }

    /// Reduces regions block by block. `inputs` gives how many inputs the step expects in each operand.
    pub fn by_block(
        operands: &[Vec<Self>],
        inputs: impl Fn(usize) -> u32,
        reduce: impl Fn(&[Self]) -> Result<Self, Defect>,
    ) -> Result<Vec<Self>, Defect> {
        let blocks = operands[0].len();
        if operands.iter().any(|operand| operand.len() != blocks) {
            return Err(Defect::Misuse("a reduction's operands differ in length".into()));
        }
        let block = |index: usize| {
            let values: Vec<_> = operands.iter().map(|operand| operand[index].clone()).collect();
            let total = reduce(&values)?;
            if values.iter().enumerate().any(|(at, value)| value.inputs() != inputs(at)) {
                let how = format!("a mean of block {} miscounts its inputs", total.block);
                return Err(Defect::WrongResult(how));
            }
            Ok(total)
        };
        (0..blocks).map(block).collect()
    }

    fn absorb(mut self, operand: &Self) -> Result<Self, Defect> {
        let block = self.block;
        if operand.block != block {
            return Err(Defect::Misuse(format!(
                "block {block} is reduced with block {}",
                operand.block
            )));
        }
        self.contributors.resize(self.contributors.len().max(operand.contributors.len()), 0);
        for (own, other) in self.contributors.iter_mut().zip(&operand.contributors) {
            if *own & other != 0 {
                return Err(Defect::WrongResult(format!(
                    "block {block} counts a contribution twice"
                )));
            }
            *own |= other;
        }
        self.compressions = self.compressions.max(operand.compressions);
        self.expression = mix(self.expression, operand.expression);
        Ok(self)
    }
}
