//! Where a schedule's blocks lie in memory.

use crate::{Region, Space};
use allrail_types::Compression;
use std::ops::Range;
use std::sync::Arc;

/// A tensor is cut at multiples of this many elements, so that blocks share no cache line.
const ALIGN_ELEMENTS: usize = 64;

// Nor do they share a chunk of compressed values.
const _: () = assert!(ALIGN_ELEMENTS.is_multiple_of(Compression::CHUNK));

/// How many elements a call has.
#[derive(Clone, Copy, Debug)]
pub enum Counts<'a> {
    /// The count of each rank's block, or the total if the operation has no block for each rank.
    Even(usize),
    /// The count of each block of the input, and of the output. The two differ only in an all-to-all.
    Uneven(&'a [usize], &'a [usize]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Partition {
    /// One tensor in consecutive segments, each of a fixed number of blocks.
    Split { total_bytes: usize, segment_bytes: usize },
    /// The caller's blocks, of this many bytes. A segment is a slice of each.
    Even(usize),
    /// The caller's uneven blocks. For the input and the output: the start of each block, and the
    /// end of the last.
    Uneven(Arc<[Vec<usize>; 2]>),
}

/// Maps a segment's blocks to bytes. There is at least one segment, so that ranks compare their
/// descriptions even for an empty call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    partition: Partition,
    block_bytes: usize,
    segments: usize,
    element_bytes: usize,
    /// The format of compressed blocks.
    pub compression: Compression,
}

impl Layout {
    /// Cuts `count` elements into segments of `blocks` blocks of at most `limit_bytes` each, as
    /// evenly as it can.
    pub(crate) fn split(
        count: usize,
        element_bytes: usize,
        blocks: u32,
        limit_bytes: usize,
    ) -> Self {
        let blocks = blocks as usize;
        let widest = (limit_bytes / element_bytes).max(1);
        let even = count.div_ceil(blocks * count.div_ceil(blocks * widest).max(1));
        let width = even.next_multiple_of(ALIGN_ELEMENTS).clamp(1, widest);
        Self {
            partition: Partition::Split {
                total_bytes: count * element_bytes,
                segment_bytes: blocks * width * element_bytes,
            },
            block_bytes: width * element_bytes,
            segments: count.div_ceil(blocks * width).max(1),
            element_bytes,
            compression: Compression::None,
        }
    }

    /// Slices the caller's blocks every `limit_bytes`. Where they are cut depends on no other
    /// block, since the ranks of an uneven all-to-all know only their own counts.
    pub(crate) fn blocks(counts: Counts<'_>, element_bytes: usize, limit_bytes: usize) -> Self {
        let starts = |counts: &[usize]| {
            let ends = counts.iter().scan(0, |end, count| {
                *end += count * element_bytes;
                Some(*end)
            });
            std::iter::once(0).chain(ends).collect()
        };
        let (partition, longest) = match counts {
            Counts::Even(count) => (Partition::Even(count * element_bytes), count),
            Counts::Uneven(input, output) => (
                Partition::Uneven(Arc::new([starts(input), starts(output)])),
                input.iter().chain(output).copied().max().unwrap_or(0),
            ),
        };
        let width = (limit_bytes / element_bytes).min(longest).max(1);
        Self {
            partition,
            block_bytes: width * element_bytes,
            segments: longest.div_ceil(width).max(1),
            element_bytes,
            compression: Compression::None,
        }
    }

    /// How many segments there are.
    #[inline]
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// The distance between blocks of scratch space.
    #[inline]
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// The length of a whole block between hosts.
    #[inline]
    pub fn compressed_block_bytes(&self) -> usize {
        self.compressed_bytes(self.block_bytes)
    }

    #[inline]
    fn compressed_bytes(&self, bytes: usize) -> usize {
        match self.compression {
            Compression::None => bytes,
            compression => compression.bytes(bytes / self.element_bytes, self.element_bytes),
        }
    }

    /// The bytes in the whole of `block`, over all segments, if the blocks are uneven.
    pub fn uneven_bytes(&self, space: Space, block: u32) -> Option<usize> {
        let Partition::Uneven(starts) = &self.partition else { return None };
        let starts = &starts[usize::from(space != Space::Input)];
        Some(starts[block as usize + 1] - starts[block as usize])
    }

    /// The bytes of its buffer that `region` stands for in `segment`.
    #[inline]
    pub fn locate(&self, region: Region, segment: u32) -> Range<usize> {
        let at = region.at as usize;
        let blocks = region.blocks as usize;
        let segment = segment as usize;
        let slice = |start: usize, whole: usize| {
            let done = (segment * self.block_bytes).min(whole);
            (start + done, blocks * self.block_bytes.min(whole - done))
        };
        let (start, len) = match &self.partition {
            &Partition::Split { total_bytes, segment_bytes } => {
                let start = (segment * segment_bytes + region.holds as usize * self.block_bytes)
                    .min(total_bytes);
                (start, (blocks * self.block_bytes).min(total_bytes - start))
            }
            &Partition::Even(whole) => slice(at * whole, whole),
            Partition::Uneven(starts) => {
                let start = starts[usize::from(region.space != Space::Input)].get(at);
                slice(
                    start.copied().unwrap_or(0),
                    self.uneven_bytes(region.space, region.holds).unwrap_or(0),
                )
            }
        };
        let private = at * self.block_bytes;
        match region.space {
            Space::Input | Space::Output => start..start + len,
            Space::Scratch => private..private + len,
            Space::Wide => 2 * private..2 * (private + len),
            Space::Compressed => {
                let start = at * self.compressed_block_bytes();
                start..start + self.compressed_bytes(len)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_tiles(layout: &Layout, blocks: u32, limit: usize, total: usize) {
        let block = |at| Region { space: Space::Output, at, blocks: 1, holds: at };
        let segment = |segment| (0..blocks).map(move |at| layout.locate(block(at), segment));
        let mut ranges: Vec<_> = (0..layout.segments() as u32)
            .flat_map(segment)
            .filter(|range| !range.is_empty())
            .collect();
        ranges.sort_by_key(|range| range.start);
        let follows = |end, range: &Range<usize>| {
            (range.start == end && range.len() <= limit && range.len().is_multiple_of(4))
                .then_some(range.end)
        };
        assert_eq!(ranges.iter().try_fold(0, follows), Some(total), "{layout:?}");
    }

    #[test]
    fn blocks_tile_the_buffer_within_the_limit() {
        for count in [0, 1, 5, 64, 1000, 4097, 100_003, (1 << 31) + 7] {
            let limit = if count > 1 << 20 { 1 << 20 } else { 1001 };
            for blocks in [1, 3, 8] {
                assert_tiles(&Layout::split(count, 4, blocks, limit), blocks, limit, 4 * count);
                assert_tiles(
                    &Layout::blocks(Counts::Even(count), 4, limit),
                    blocks,
                    limit,
                    4 * count * blocks as usize,
                );
            }
            let counts = [3, 0, count];
            assert_tiles(
                &Layout::blocks(Counts::Uneven(&[9; 3], &counts), 4, limit),
                3,
                limit,
                4 * (count + 3),
            );
        }
    }
}
