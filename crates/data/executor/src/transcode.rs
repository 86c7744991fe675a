//! The step that compresses and decompresses.

use crate::Segment;
use allrail_reduce::{Format, Source, Transcode};
use allrail_schedule::{Region, Space};
use allrail_types::{Compression, Op};
use smallvec::SmallVec;
use std::ptr::NonNull;

impl Segment<'_> {
    /// Adds `sources`, which hold this many `inputs`, into `into`. Returns how many bytes that would
    /// have read without compression.
    ///
    /// # Safety
    /// The schedule must allow the step to touch this memory now.
    pub(crate) unsafe fn transcode(
        &self,
        sources: &[Region],
        inputs: &[u32],
        into: Region,
    ) -> usize {
        let element_bytes = self.plan.dtype.size();
        let plain = Region { space: Space::Output, at: into.holds, ..into };
        let plain = self.plan.locate(plain, self.number);
        let count = plain.len() / element_bytes;
        let source = |(&region, &inputs)| Source {
            start: self.span(region).start(),
            format: self.format(region),
            inputs,
        };
        let sources: SmallVec<[_; 16]> = sources.iter().zip(inputs).map(source).collect();
        let residual = self.memory.residual.filter(|_| into.is_compressed()).and_then(|residual| {
            let [start, end] =
                [plain.start, plain.end].map(|at| Format::F32.bytes(at / element_bytes));
            NonNull::new(residual.slice(start..end).start().cast())
        });
        let transcode = Transcode {
            sources: &sources,
            into: self.span(into).start(),
            format: self.format(into),
            count,
            is_mean: self.plan.op == Some(Op::Mean),
            residual,
        };
        // SAFETY: the caller's promise. Regions are identical or disjoint. The checker proves that a
        // rank compresses each block only once, so no other step touches this part of the residual.
        unsafe { transcode.run() };
        plain.len() * sources.len()
    }

    fn format(&self, region: Region) -> Format {
        match region.space {
            Space::Wide => Format::F32,
            Space::Compressed => Format::new(self.plan.dtype, self.plan.layout.compression),
            _ => Format::new(self.plan.dtype, Compression::None),
        }
    }
}
