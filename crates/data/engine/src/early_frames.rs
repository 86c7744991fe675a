//! Frames that came before their receive was posted.

use crate::call::Stage;
use allrail_channels::{Buffer, ChannelId};
use allrail_wire::Header;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Identifies a piece. The order keeps each call's pieces together, and each group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PieceId {
    group: u64,
    sequence: u32,
    pub peer: ChannelId,
    segment: u32,
    slot: u16,
    stage: u8,
    /// A message's 64-bit number, since one may wait for its receive while 2³² others pass.
    message: u64,
}

impl PieceId {
    #[inline]
    pub fn new(peer: ChannelId, header: &Header) -> Self {
        Self {
            group: header.group,
            sequence: header.sequence,
            peer,
            segment: header.segment,
            slot: header.slot,
            stage: Stage::of(header) as u8,
            message: if header.group == Header::MESSAGES { header.digest } else { 0 },
        }
    }

    /// Every piece of these calls of `group`.
    pub fn of_calls(group: u64, sequences: RangeInclusive<u32>) -> RangeInclusive<Self> {
        let (first, last) = sequences.into_inner();
        Self { group, sequence: first, peer: 0, segment: 0, slot: 0, stage: 0, message: 0 }..=Self {
            group,
            sequence: last,
            peer: ChannelId::MAX,
            segment: u32::MAX,
            slot: u16::MAX,
            stage: u8::MAX,
            message: u64::MAX,
        }
    }
}

/// An eager frame with its payload, or a request to send.
pub struct EarlyFrame {
    pub header: Header,
    pub rail: usize,
    pub payload: Option<Buffer>,
}

/// The early frames. Credit and the quota of requests to send bound their number.
pub type EarlyFrames = BTreeMap<PieceId, EarlyFrame>;
