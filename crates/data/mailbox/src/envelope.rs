//! The frame that announces a message.

use allrail_channels::ChannelId;
use allrail_types::{DType, GroupId};
use allrail_wire::{Header, widen};

/// Names a message among all that this member gets, or among all that it sends.
pub type MessageId = (ChannelId, u64);

/// What a receive must name, beside the sender.
pub type Address = (GroupId, u64);

/// Announces a message, ahead of its data.
#[derive(Clone, Copy)]
pub struct Envelope {
    /// Its channel, and its number on that channel.
    pub id: MessageId,
    /// Its group and tag.
    pub address: Address,
    /// The type of its elements.
    pub dtype: DType,
    /// How many elements it has.
    pub count: u64,
    /// Whether its sender waits for a receipt.
    pub acknowledged: bool,
}

impl Envelope {
    /// Its frame. The payload is short enough to share a cache line with the header.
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

    /// Its frame has only the low half of its number, which is near the `expected` one.
    #[inline]
    pub(crate) fn read(
        channel: ChannelId,
        expected: u64,
        header: &Header,
        payload: &[u8],
    ) -> Option<Self> {
        Some(Self {
            id: (channel, widen(header.sequence, expected)),
            address: (GroupId(header.group), header.digest),
            dtype: DType::from_code(header.segment)
                .filter(|dtype| (1..=4096).contains(&dtype.size()))?,
            count: u64::from_le_bytes(payload.try_into().ok()?),
            acknowledged: header.slot != 0,
        })
    }

    /// The length of its data.
    pub fn bytes(&self) -> usize {
        (self.count as usize).saturating_mul(self.dtype.size())
    }

    /// What holding it takes from the budget, bookkeeping included.
    pub(crate) fn cost(&self) -> usize {
        self.bytes().saturating_add(256)
    }
}
