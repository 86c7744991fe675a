//! Sends and reads single frames on direct links.

use allrail_channels::{ChannelId, Channels};
use allrail_rail::{DirectLink, LinkId, Offered, Peeked};
use allrail_wire::{Header, Kind};

/// The rails, as a [`Runner`] uses them.
pub trait DirectRails {
    /// A link of `rail`, if it can be used directly.
    fn link(&mut self, rail: usize, link: LinkId) -> Option<&mut dyn DirectLink>;
}

/// Decides how a [`Runner`] waits, and for how long.
pub trait Patience {
    /// Pauses before a link is tried again. Returns false if the engine should take over instead.
    fn pause(&mut self) -> bool;
}

/// Sends and reads the frames of one call. Each method returns false if the engine must do that
/// instead, and has then sent or read nothing but acknowledgements.
pub struct Runner<'a, R, P> {
    /// The channels, which keep the accounts.
    pub channels: &'a mut Channels,
    /// The rails.
    pub rails: &'a mut R,
    /// How to wait.
    pub patience: &'a mut P,
    /// A bit for each rail that has been used.
    pub used_rails: u64,
}

impl<R: DirectRails, P: Patience> Runner<'_, R, P> {
    /// Sends an eager frame to `peer`, waiting for room if need be.
    #[inline(always)]
    pub fn send(&mut self, peer: ChannelId, mut header: Header, payload: &[u8]) -> bool {
        let Some((rail, id)) = self.channels.direct_link(peer) else { return false };
        let Some(link) = self.rails.link(rail, id) else { return false };
        header.len = payload.len() as u32;
        loop {
            let has_credit = self.channels.stamp(peer, &mut header);
            match if has_credit { link.offer(&header, payload) } else { Offered::Full } {
                Offered::Sent => break,
                Offered::Refused => return false,
                Offered::Full => {}
            }
            // A rank that only sends gets its credit back in acknowledgements. Any other frame may
            // come from a peer that waits for room itself, so the engine must take that in.
            let may_go_on = match link.peek() {
                Peeked::Nothing => has_credit && self.patience.pause(),
                Peeked::Frame(header, _) => {
                    take_ack(self.channels, id, header) && {
                        link.pop();
                        true
                    }
                }
                Peeked::Other => false,
            };
            if !may_go_on {
                return false;
            }
        }
        self.channels.sent_directly(peer, rail, header.len);
        self.used_rails |= 1 << rail;
        link.wake_peer();
        true
    }

    /// Waits for the next frame from `peer`, and gives its payload to `take` if it is the `expected` one.
    #[inline(always)]
    pub fn receive(
        &mut self,
        peer: ChannelId,
        expected: &Header,
        take: impl FnOnce(&[u8]),
    ) -> bool {
        let Some((rail, id)) = self.channels.direct_link(peer) else { return false };
        let Some(link) = self.rails.link(rail, id) else { return false };
        loop {
            match link.peek() {
                Peeked::Nothing if self.patience.pause() => {}
                Peeked::Frame(header, payload) if is_same(header, expected) => {
                    if !self.channels.take_directly(peer, id, header) {
                        return false;
                    }
                    take(payload);
                    link.pop();
                    self.used_rails |= 1 << rail;
                    return true;
                }
                Peeked::Frame(header, _) if take_ack(self.channels, id, header) => link.pop(),
                _ => return false,
            }
        }
    }
}

/// Compares all but the channel's fields, and the sender's report of its waits.
#[inline]
fn is_same(header: &Header, expected: &Header) -> bool {
    const STAGE: u8 = 3 << Header::STAGE_SHIFT;
    // The first word has the kind, the flags, the slot and the length.
    const COMPARED: u64 = !((!STAGE as u64) << 8);
    let [own, theirs] = [expected, header].map(bytemuck::cast_ref::<Header, [u64; 6]>);
    (own[0] ^ theirs[0]) & COMPARED == 0
        && own[3] == theirs[3]
        && own[4] == theirs[4]
        && own[5] == theirs[5]
}

/// Acts on a frame that is a plain acknowledgement, and returns whether it was one. The engine reads
/// a malformed one again, and reports it.
#[cold]
fn take_ack(channels: &mut Channels, link: LinkId, header: &Header) -> bool {
    header.kind == Kind::Ack as u8 && header.flags & Header::ACK_NOW == 0 && {
        let (peer, _) = channels.on_frame(link, header);
        channels.admit(peer, header).is_ok()
    }
}
