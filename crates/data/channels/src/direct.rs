//! The accounts of frames that a calling thread sends and reads directly on a lossless link.
//!
//! Such frames bypass the log, but are numbered, acknowledged and paid for like any other. So the
//! peer cannot tell the difference.

use crate::{ChannelId, Channels, cost};
use allrail_rail::LinkId;
use allrail_wire::Header;

impl Channels {
    /// The link to `peer` and its rail, if that is lossless, the only one in use, and has no queue.
    #[inline(always)]
    pub fn direct_link(&self, peer: ChannelId) -> Option<(usize, LinkId)> {
        let channel = &self.channels[peer as usize];
        channel.direct_link.filter(|_| channel.log.is_empty())
    }

    /// Fills in the channel's fields of a frame that is to be sent directly. Returns false if there is
    /// too little credit for its `len`.
    #[inline(always)]
    pub fn stamp(&self, peer: ChannelId, header: &mut Header) -> bool {
        let channel = &self.channels[peer as usize];
        header.epoch = self.epoch;
        header.number = channel.log.end() as u32;
        (header.ack, header.credit) = channel.arrivals.ack_fields();
        channel.spent + cost(header.len as usize) - channel.refunded <= self.window
    }

    /// Counts the frame that was just [stamped](Self::stamp) as sent on `rail`.
    #[inline(always)]
    pub fn sent_directly(&mut self, peer: ChannelId, rail: usize, len: u32) {
        let channel = &mut self.channels[peer as usize];
        channel.log.skip();
        channel.spent += cost(len as usize);
        channel.arrivals.mark_reported();
        self.totals[rail][0] += u64::from(len);
    }

    /// Does all the accounting for an eager frame that the caller consumes at once. Returns false,
    /// and changes nothing, unless it is the channel's next frame and there is nothing unusual about it.
    #[inline(always)]
    pub fn take_directly(&mut self, peer: ChannelId, id: LinkId, header: &Header) -> bool {
        let channel = &mut self.channels[peer as usize];
        // A field that has gone backwards comes out far ahead, and so is unusual.
        let advance = |total: u64, low: u32| total + u64::from(low.wrapping_sub(total as u32));
        let acked = advance(channel.log.acked, header.ack);
        let refunded = advance(channel.refunded, header.credit);
        let is_usual = header.epoch == self.epoch
            && header.flags & Header::ACK_NOW == 0
            && channel.arrivals.is_next(header)
            && acked <= channel.log.end()
            && refunded <= channel.spent;
        if is_usual {
            channel.log.acked = acked;
            channel.refunded = refunded;
            channel.arrivals.pass(cost(header.len as usize));
            if channel.arrivals.needs_ack(self.window) {
                self.list(peer);
            }
            let link = self.link(id);
            link.watchdog.heard = true;
            link.seen = link.seen.wrapping_add(1);
            let rail = link.info.rail;
            self.totals[rail][1] += u64::from(header.len);
        }
        is_usual
    }
}
