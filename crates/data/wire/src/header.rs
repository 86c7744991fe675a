//! The frame header.

use bytemuck::{Pod, Zeroable};

/// The most bytes that follow one header.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Carries `ack` and `credit`. Its `sequence` is the number of frames of other kinds that have
    /// arrived on its link. It has no `number`, and may overtake other frames.
    Ack = 1,
    /// A piece that is sent at once, and paid for with credit.
    Eager = 2,
    /// Announces a piece that waits for [`Kind::ClearToSend`].
    RequestToSend = 3,
    /// Tells the sender that the receiver has a buffer for the announced piece.
    ClearToSend = 4,
    /// A piece that is sent after its [`Kind::ClearToSend`], and takes no credit.
    Rendezvous = 5,
    /// Announces a message between two ranks. `digest` holds its tag, `segment` its type, `slot`
    /// whether it wants a receipt, and the payload its count.
    Envelope = 6,
    /// The whole of the message numbered `sequence` has come.
    Receipt = 7,
    /// A payload that only measures its link's speed. It has no `number`.
    Filler = 8,
    /// A whole short message, paid for with credit. It has an envelope's header, and the data as its payload.
    ShortMessage = 9,
}

/// The 48 bytes in front of every payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// A [`Kind`].
    pub kind: u8,
    /// [`Header::ACK_NOW`], the stage, and the sender's longest wait.
    pub flags: u8,
    /// Which of a segment's messages between these two ranks this is.
    pub slot: u16,
    /// Payload bytes.
    pub len: u32,
    /// The frame's number on its channel, whichever link carries it. Wraps.
    pub number: u32,
    /// The sender has received every frame numbered below this. Wraps.
    pub ack: u32,
    /// All the credit, in bytes, that the sender has ever handed back. Wraps. Being a total, it
    /// needs no replay: any later frame makes up for a lost one.
    pub credit: u32,
    /// The sender's epoch. Frames of another epoch are acknowledged and dropped. Wraps.
    pub epoch: u16,
    /// The rank in the call's group that caused the sender's longest wait, if there was one.
    pub blame: u16,
    /// The call's group.
    pub group: u64,
    /// The call's position in its group. Wraps.
    pub sequence: u32,
    /// Which segment of the call the piece belongs to.
    pub segment: u32,
    /// The digest of the call's description, which the receiver compares with its own.
    pub digest: u64,
}

impl Header {
    /// The size on the wire.
    pub const BYTES: usize = 48;

    /// The sender is waiting for an answer on this frame's link.
    pub const ACK_NOW: u8 = 1;

    /// The position in `flags` of the stage's two bits: 0 for a call's data, 1 and 2 for its vote.
    pub const STAGE_SHIFT: u8 = 1;

    /// The position in `flags` of the five bits for the sender's longest wait in this call. They
    /// hold the bit length of that wait in microseconds.
    pub const WAIT_SHIFT: u8 = 3;

    /// The `group` of the pieces of messages. Their `sequence` is counted for each pair of members.
    pub const MESSAGES: u64 = u64::MAX;

    /// The frame's kind, unless it is unknown.
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Some(match self.kind {
            1 => Kind::Ack,
            2 => Kind::Eager,
            3 => Kind::RequestToSend,
            4 => Kind::ClearToSend,
            5 => Kind::Rendezvous,
            6 => Kind::Envelope,
            7 => Kind::Receipt,
            8 => Kind::Filler,
            9 => Kind::ShortMessage,
            _ => return None,
        })
    }

    /// The header as it is sent.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Reads the header at the start of `bytes`, if all of it is there.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        bytes.get(..Self::BYTES).map(bytemuck::pod_read_unaligned)
    }
}

const _: () = assert!(size_of::<Header>() == Header::BYTES);

/// Recovers a counter from its low 32 bits: the value closest to `near`, and not below zero.
#[inline]
pub fn widen(low: u32, near: u64) -> u64 {
    let ahead = low.wrapping_sub(near as u32) as i32;
    near.checked_add_signed(ahead.into()).unwrap_or(low.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_fixed() {
        let bytes: Vec<u8> = (0..48).collect();
        let header = Header::read(&bytes).unwrap();
        let expected = Header {
            kind: 0,
            flags: 1,
            slot: 0x0302,
            len: 0x0706_0504,
            number: 0x0b0a_0908,
            ack: 0x0f0e_0d0c,
            credit: 0x1312_1110,
            epoch: 0x1514,
            blame: 0x1716,
            group: 0x1f1e_1d1c_1b1a_1918,
            sequence: 0x2322_2120,
            segment: 0x2726_2524,
            digest: 0x2f2e_2d2c_2b2a_2928,
        };
        assert_eq!(header, expected);
        assert_eq!(header.as_bytes(), bytes);
        assert_eq!(Header::read(&bytes[..47]), None);
    }

    #[test]
    fn counters_survive_wrapping() {
        let wrap = 1 << 32;
        assert_eq!(widen(2, wrap - 3), wrap + 2);
        assert_eq!(widen(u32::MAX, wrap + 5), wrap - 1);
        assert_eq!(widen(u32::MAX, 0), wrap - 1);
    }
}
