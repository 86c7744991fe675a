//! Passes frames on between two members that have no link to each other.
//!
//! For each relayed link, a relay has two ordinary links, called legs. It reads no header and keeps nothing
//! for a replay. When one leg breaks the relay closes the other, and the two ends fail over.

use crate::ids::LinkIds;
use crate::limits::{RELAY_LIMIT_BYTES, cost};
use crate::pool::{Buffer, Pool};
use allrail_rail::{LinkId, Span, Transfer};
use allrail_wire::Header;
use slab::Slab;
use std::collections::VecDeque;

/// Set in the ids of legs.
const LEG: u64 = 1 << 63;

/// Whether a link is a relay's leg.
#[inline]
pub fn is_leg(id: LinkId) -> bool {
    id.0 & LEG != 0
}

struct Leg {
    id: LinkId,
    rail: usize,
    other: Option<LinkId>,
    incoming: Option<Buffer>,
    /// The payloads that wait to be sent on this leg.
    unsent: VecDeque<Buffer>,
    /// The cost in credit of all its unsent frames.
    held_bytes: u64,
}

/// The links that this member relays for others.
#[derive(Default)]
pub struct Relays {
    legs: Slab<Leg>,
    ids: LinkIds,
    outgoing: VecDeque<(usize, Transfer)>,
}

impl Relays {
    /// Adds two legs on these rails. Frames that arrive on either are sent on the other.
    pub fn splice(&mut self, rails: [usize; 2]) -> [LinkId; 2] {
        let ids = rails.map(|rail| {
            let id = LinkId(self.ids.next(self.legs.vacant_key()).0 | LEG);
            self.legs.insert(Leg {
                id,
                rail,
                other: None,
                incoming: None,
                unsent: VecDeque::new(),
                held_bytes: 0,
            });
            id
        });
        self.leg(ids[0]).other = Some(ids[1]);
        self.leg(ids[1]).other = Some(ids[0]);
        ids
    }

    fn leg(&mut self, id: LinkId) -> &mut Leg {
        &mut self.legs[LinkIds::key(id)]
    }

    /// Whether no link is relayed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    /// Whether a frame waits to be passed on.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The next frame to pass on, and its rail.
    #[inline]
    pub fn next_transfer(&mut self) -> Option<(usize, Transfer)> {
        self.outgoing.pop_front()
    }

    /// Every leg, and its rail.
    pub fn legs(&self) -> impl Iterator<Item = (LinkId, usize)> {
        self.legs.iter().map(|(_, leg)| (leg.id, leg.rail))
    }

    /// The rail of a leg, unless that leg is gone.
    pub fn rail_of(&self, id: LinkId) -> Option<usize> {
        self.legs.get(LinkIds::key(id)).filter(|leg| leg.id == id).map(|leg| leg.rail)
    }

    /// A buffer for a payload of `len` bytes that is arriving on a leg.
    pub fn place(&mut self, id: LinkId, len: usize, pool: &mut Pool) -> Span {
        self.leg(id).incoming.insert(pool.take(len)).span()
    }

    /// Takes the buffer from [`place`](Self::place), once the payload has fully arrived.
    pub fn landed(&mut self, id: LinkId) -> Option<Buffer> {
        self.leg(id).incoming.take()
    }

    /// Forwards a frame that came on leg `from`. Returns false if its sender has exceeded its window.
    pub fn forward(&mut self, from: LinkId, header: &Header, payload: Option<Buffer>) -> bool {
        let Some(link) = self.leg(from).other else { return true };
        let leg = self.leg(link);
        if leg.held_bytes > RELAY_LIMIT_BYTES {
            return false;
        }
        let rail = leg.rail;
        let memory = payload.as_ref().map_or(Span::EMPTY, Buffer::span);
        leg.held_bytes += cost(memory.len());
        leg.unsent.extend(payload.filter(|_| !memory.is_empty()));
        // A rail may drop an acknowledgement's payload, so the next rail must get the actual length.
        let header = Header { len: memory.len() as u32, ..*header };
        self.outgoing.push_back((rail, Transfer { link, header, memory }));
        true
    }

    /// Frees a frame that a leg has sent. Frames with a payload are sent in order.
    pub fn sent(&mut self, id: LinkId, header: &Header, pool: &mut Pool) {
        let leg = self.leg(id);
        leg.held_bytes -= cost(header.len as usize);
        if let Some(buffer) = leg.unsent.pop_front_if(|_| header.len > 0) {
            pool.give(buffer);
        }
    }

    /// Stops forwarding between a leg and its partner. Returns the partner, if it still exists.
    pub fn unsplice(&mut self, id: LinkId) -> Option<LinkId> {
        let other = self.leg(id).other.take()?;
        self.leg(other).other = None;
        Some(other)
    }

    /// Does the same as [`unsplice`](Self::unsplice), and removes the leg, which must be fenced.
    pub fn down(&mut self, id: LinkId) -> Option<LinkId> {
        let other = self.unsplice(id);
        self.legs.remove(LinkIds::key(id));
        other
    }

    /// Forgets every leg. All must be fenced.
    pub fn clear(&mut self) {
        self.legs.clear();
        self.outgoing.clear();
    }
}
