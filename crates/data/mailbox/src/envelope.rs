//! The frame that announces a message.

use allrail_channels::ChannelId;
use allrail_types::{DType, GroupId};
use allrail_wire::{Header, Kind, widen};

/// A message's channel and number. It is unique among those that a member sends, or those that it gets.
pub type MessageId = (ChannelId, u64);

/// A message's group and tag, which a receive must match as well as the sender.
pub type Address = (GroupId, u64);

/// Announces a message, ahead of its data.
#[derive(Clone, Copy)]
pub struct Envelope {
    /// The message's channel, and its number on that channel.
    pub id: MessageId,
    /// The message's group and tag.
    pub address: Address,
    /// The type of the message's elements.
    pub dtype: DType,
    /// The number of elements.
    pub count: u64,
    /// Whether the sender waits for a receipt.
    pub acknowledged: bool,
}

impl Envelope {
    /// Encodes the envelope as a frame. The payload is short enough to share a cache line with the
    /// header.
    #[inline]
    pub fn frame(&self) -> (Header, [u8; 8]) {
        let header = Header {
            group: self.address.0.0,
            sequence: self.id.1 as u32,
            digest: self.address.1,
            segment: self.dtype.code(),
            slot: self.acknowledged.into(),
            ..Header::default()
        };
        (header, self.count.to_le_bytes())
    }

    /// Decodes an envelope or a short message. That has only the low 32 bits of the number, so `expected` supplies the rest.
    #[inline]
    pub(crate) fn read(
        channel: ChannelId,
        expected: u64,
        header: &Header,
        payload: &[u8],
    ) -> Option<Self> {
        let dtype =
            DType::from_code(header.segment).filter(|dtype| (1..=4096).contains(&dtype.size()))?;
        let count = match header.kind() {
            Some(Kind::Envelope) => u64::from_le_bytes(payload.try_into().ok()?),
            _ => payload.len().is_multiple_of(dtype.size()).then(|| payload.len() / dtype.size())?
                as u64,
        };
        Some(Self {
            id: (channel, widen(header.sequence, expected)),
            address: (GroupId(header.group), header.digest),
            dtype,
            count,
            acknowledged: header.slot != 0,
        })
    }

    /// The length of the message's data.
    pub fn bytes(&self) -> usize {
        (self.count as usize).saturating_mul(self.dtype.size())
    }

    /// The room that the message takes in the inbox, bookkeeping included.
    pub(crate) fn cost(&self) -> usize {
        self.bytes().saturating_add(256)
    }
}
