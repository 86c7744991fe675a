//! Sends and receives.
//!
//! A message is an envelope and then a call like any other, of one step. If no receive wants it yet
//! and the budget allows, the engine runs a receive of its own, so that the sender can go on.

use crate::Engine;
use crate::call::{CallId, Phase};
use crate::group::GroupIndex;
use crate::mailbox::{Address, Counters, Envelope, MessageId, UnmatchedMessage};
use crate::request::{Details, Helper, Memory, Message, Request};
use allrail_channels::{ChannelId, MAX_REQUESTS_TO_SEND, Source, cost};
use allrail_rail::Span;
use allrail_types::{Call, Error, ErrorKind, GroupId, Member, Operation, Result};
use allrail_wire::{Header, Kind};

/// In a receipt's slot: the receiver is closing, and will never take the message.
const DECLINED: u16 = 1;

/// The state of a send or a receive.
#[derive(Clone, Copy)]
pub struct MessageState {
    pub message: Message,
    /// Its channel, once a receive has a message.
    pub channel: Option<ChannelId>,
    /// The message's number on that channel. Its pieces and its receipt carry this as their digest.
    pub number: u64,
    /// Whether a send waits to hear that its peer holds the message.
    pub awaits_receipt: bool,
    /// How many of a receive's segments had started when it was last watched.
    pub watched_segments: usize,
    /// Whether a receive has warned of a message that is pinned differently.
    pub warned: bool,
}

impl MessageState {
    fn new(message: Message, channel: Option<ChannelId>, awaits_receipt: bool) -> Self {
        Self { message, channel, number: 0, awaits_receipt, watched_segments: 0, warned: false }
    }
}

impl<T> Engine<T> {
    pub(crate) fn submit_message(
        &mut self,
        request: &Request<'_>,
        message: Message,
        ticket: T,
    ) -> Result<CallId> {
        let group = &self.groups[request.group];
        let peer = request.call.root.map(|rank| group.members[rank as usize]);
        let address = (group.id, message.tag);
        let id = self.call_for(request, Some(ticket))?;
        self.calls[id as usize].timing.begin(self.now);
        self.calls[id as usize].transit = Some(MessageState::new(message, None, false));
        match peer.filter(|_| request.call.operation == Operation::Send) {
            Some(peer) => self.post_send(id, peer, address, message),
            None => self.post_receive_for(id, address),
        }
        Ok(id)
    }

    fn post_send(&mut self, id: CallId, peer: Member, address: Address, message: Message) {
        if self.groups.leavers.contains_key(&peer) {
            return self.withdraw(id, Error::left(peer, self.describe_message(id)));
        }
        let channel = self.channels.id(peer, message.rail);
        let counters = self.mailbox.counters.entry(channel).or_default();
        let number = counters.sent;
        counters.sent += 1;
        let Call { dtype, count, .. } = self.calls[id as usize].description;
        let envelope = Envelope {
            id: (channel, number),
            address,
            dtype,
            count,
            acknowledged: message.acknowledged,
        };
        let (header, payload) = envelope.frame();
        let payload = self.channels.keep(&payload);
        self.channels.send(channel, Kind::Envelope, header, payload);
        self.mailbox.sending.insert(envelope.id, id);
        self.bind(id, &envelope, message.acknowledged);
        self.start(id);
    }

    fn post_receive_for(&mut self, id: CallId, address: Address) {
        self.mailbox.receives += 1;
        self.calls[id as usize].sequence = 1 << 62 | self.mailbox.receives;
        match self.mailbox.unclaimed.first(address, |(channel, _)| self.listens_to(id, channel)) {
            Some(message) => self.claim(id, message),
            None => {
                self.mailbox.posted.push(address, id);
                self.end_if_deserted(id);
            }
        }
    }

    /// Channels overtake each other, so a receive hears only those that are pinned as it is.
    fn listens_to(&self, receive: CallId, channel: ChannelId) -> bool {
        let rail = self.calls[receive as usize].transit.and_then(|transit| transit.message.rail);
        rail == self.channels.rail(channel) && self.accepts_sender(receive, channel)
    }

    /// Tells of a waiting message that a receive with none would take if it were pinned alike.
    pub(crate) fn pinned_otherwise(&self, receive: CallId) -> Option<String> {
        let call = &self.calls[receive as usize];
        let message = call.transit.filter(|transit| transit.channel.is_none())?.message;
        let (channel, _) =
            self.mailbox.unclaimed.first((call.group, message.tag), |(channel, _)| {
                self.accepts_sender(receive, channel)
            })?;
        let show = |rail: Option<usize>| {
            rail.map_or("not pinned".into(), |rail| format!("pinned to {}", self.rails[rail]))
        };
        Some(format!(
            "a message from rank {} with that tag is {}, but the receive is {}",
            self.channels.member(channel),
            show(self.channels.rail(channel)),
            show(message.rail)
        ))
    }

    /// Ends a message with `error`, and with any hint at why it got none.
    pub(crate) fn give_up(&mut self, id: CallId, error: Error) {
        let ranks: Vec<_> = error.ranks().iter().map(|&rank| rank as Member).collect();
        let explained = self
            .pinned_otherwise(id)
            .map(|hint| Error::blaming(error.kind(), &ranks, format!("{error}; {hint}")));
        self.withdraw(id, explained.unwrap_or(error));
    }

    fn accepts_sender(&self, receive: CallId, channel: ChannelId) -> bool {
        let call = &self.calls[receive as usize];
        let sender = self.groups[call.index].rank_of(self.channels.member(channel));
        sender.is_some() && (call.description.root.is_none() || call.description.root == sender)
    }

    /// Ties a call to a message.
    fn bind(&mut self, id: CallId, envelope: &Envelope, awaits_receipt: bool) {
        let call = &mut self.calls[id as usize];
        let (channel, number) = envelope.id;
        call.sequence = self.channels.rail(channel).map_or(0, |rail| rail as u64 + 1) << 32
            | u64::from(number as u32);
        let message = Message {
            tag: envelope.address.1,
            rail: self.channels.rail(channel),
            acknowledged: envelope.acknowledged,
        };
        call.transit = Some(MessageState {
            number,
            ..MessageState::new(message, Some(channel), awaits_receipt)
        });
    }

    pub(crate) fn envelope(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), &'static str> {
        let counters = self.mailbox.counters.entry(channel).or_default();
        let envelope = Envelope::read(channel, counters.expected, header, payload);
        let envelope = envelope.ok_or("a malformed envelope")?;
        // Each has a first piece, which takes credit or counts as a request to send.
        if counters.unheld
            > self.rules.limits.window_bytes / cost(0) + u64::from(MAX_REQUESTS_TO_SEND)
        {
            return Err("more messages than it has credit for");
        }
        let mut next = counters.accept(envelope);
        while let Some(envelope) = next {
            self.match_or_keep(envelope);
            next = self.mailbox.counters.get_mut(&channel).and_then(Counters::next);
        }
        Ok(())
    }

    /// Gives a new message to the first receive that it suits, or else keeps it as unmatched.
    fn match_or_keep(&mut self, envelope: Envelope) {
        while let Some(receive) =
            self.mailbox.posted.first(envelope.address, |id| self.listens_to(id, envelope.id.0))
        {
            self.mailbox.posted.take(envelope.address, |id| id == receive);
            if self.assign(receive, &envelope) {
                return self.take_in(receive, envelope.id);
            }
        }
        let arrival = self.mailbox.arrivals;
        self.mailbox.arrivals += 1;
        let message =
            UnmatchedMessage { envelope, arrival, held: None, whole: false, claimant: None };
        self.mailbox.unmatched.insert(envelope.id, message);
        self.mailbox.unclaimed.push(envelope.address, envelope.id);
        if !self.hold(envelope.id) {
            self.mailbox.crowded_out.insert((envelope.cost(), arrival), envelope.id);
        }
    }

    /// Gives `receive` a message. If they differ it fails instead, and this returns false.
    fn assign(&mut self, receive: CallId, envelope: &Envelope) -> bool {
        if let Some(error) = self.difference(receive, envelope) {
            self.withdraw(receive, error);
            return false;
        }
        self.bind(receive, envelope, false);
        let call = &mut self.calls[receive as usize];
        call.age = None;
        call.description.root =
            self.groups[call.index].rank_of(self.channels.member(envelope.id.0));
        if let (Helper::Source(source), Some(rank)) = (call.memory.helper, call.description.root) {
            // SAFETY: the helper is good until the call has finished.
            unsafe { source.write(rank as usize) };
        }
        true
    }

    /// Starts `receive` on an unmatched message, which stays if they differ.
    fn claim(&mut self, receive: CallId, id: MessageId) {
        let envelope = self.mailbox.unmatched[&id].envelope;
        if !self.assign(receive, &envelope) {
            return;
        }
        self.mailbox.unclaimed.take(envelope.address, |other| other == id);
        let message = self.mailbox.unmatched.get_mut(&id).expect("it was just read");
        message.claimant = Some(receive);
        if message.held.is_none() {
            self.mailbox.crowded_out.remove(&(envelope.cost(), message.arrival));
            self.mailbox.unmatched.remove(&id);
            self.take_in(receive, id);
        } else if message.whole {
            self.hand_over(id);
        }
    }

    fn difference(&self, receive: CallId, envelope: &Envelope) -> Option<Error> {
        let call = &self.calls[receive as usize];
        let expected = (call.description.count, call.description.dtype);
        let sent = (envelope.count, envelope.dtype);
        (sent != expected).then(|| {
            let show = |(count, dtype)| format!("{count} {dtype} elements");
            let sender = self.channels.member(envelope.id.0);
            let me = self.me;
            let (group, tag) = envelope.address;
            let text = format!(
                "tag {tag} of group {group}: rank {sender} sent {}, but rank {me} expects {}",
                show(sent),
                show(expected)
            );
            Error::blaming(ErrorKind::Mismatch, &[sender], text)
        })
    }

    fn take_in(&mut self, call: CallId, id: MessageId) {
        self.mailbox.counters.entry(id.0).or_default().unheld -= 1;
        self.mailbox.receiving.insert(id, call);
        self.start(call);
    }

    /// Starts to take in a message that no receive wants yet. Returns false if there is no room.
    fn hold(&mut self, id: MessageId) -> bool {
        let Some(message) =
            self.mailbox.unmatched.get_mut(&id).filter(|message| message.held.is_none())
        else {
            return true;
        };
        let envelope = message.envelope;
        if self.closing || envelope.cost() > self.rules.limits.hold_bytes - self.mailbox.held_bytes
        {
            return false;
        }
        self.mailbox.held_bytes += envelope.cost();
        let output = Span::of_mut(message.held.insert(vec![0; envelope.bytes()]));
        let request = Request {
            group: GroupIndex::WORLD,
            call: Call::new(Operation::Receive, envelope.dtype, envelope.count),
            memory: Memory { input: None, output, helper: Helper::None },
            details: Details::Message(Message::default()),
            timeout: None,
        };
        let call = self.call_for(&request, None).expect("a message forces no algorithm");
        self.bind(call, &envelope, false);
        self.take_in(call, id);
        true
    }

    fn make_room(&mut self) {
        // Taken out first, since holding a message may come back here.
        while let Some((place, id)) = self.mailbox.crowded_out.pop_first() {
            if !self.hold(id) {
                self.mailbox.crowded_out.insert(place, id);
                return;
            }
        }
    }

    /// Tells the senders of the unmatched messages that are not held that no receive will come.
    pub(crate) fn decline_unmatched(&mut self) {
        self.mailbox.unclaimed = Default::default();
        self.mailbox.crowded_out = Default::default();
        for ((channel, number), _) in
            self.mailbox.unmatched.extract_if(|_, message| message.held.is_none())
        {
            let header = Header { digest: number, slot: DECLINED, ..Header::default() };
            self.channels.send(channel, Kind::Receipt, header, Source::None);
        }
    }

    /// Drops an unmatched message that is whole, having copied it to its claimant if it has one.
    fn hand_over(&mut self, id: MessageId) {
        let Some(UnmatchedMessage { envelope, held: Some(data), claimant, .. }) =
            self.mailbox.unmatched.remove(&id)
        else {
            return;
        };
        self.mailbox.held_bytes -= envelope.cost();
        if let Some(receive) = claimant {
            // SAFETY: the output is the engine's until the call has finished.
            unsafe { self.calls[receive as usize].memory.output.bytes_mut() }
                .copy_from_slice(&data);
            self.settle(receive);
        }
        self.make_room();
    }

    pub(crate) fn finish_message(&mut self, id: CallId) {
        let call = &mut self.calls[id as usize];
        let Some(MessageState { message, channel, number, .. }) = call.transit.take() else {
            return;
        };
        let Some(key) = channel.map(|channel| (channel, number)) else {
            self.mailbox.posted.take((call.group, message.tag), |other| other == id);
            return;
        };
        if call.description.operation == Operation::Send {
            self.mailbox.sending.remove(&key);
            return;
        }
        let took_it_in = self.mailbox.receiving.get(&key) == Some(&id);
        let failed = call.error.is_some();
        if call.ticket.is_none() {
            call.error = None;
        }
        if took_it_in {
            self.mailbox.receiving.remove(&key);
        }
        if took_it_in && !failed && message.acknowledged {
            self.channels.send(
                key.0,
                Kind::Receipt,
                Header { digest: number, ..Header::default() },
                Source::None,
            );
        }
        match self.mailbox.unmatched.get_mut(&key) {
            Some(message) if !took_it_in => message.claimant = None,
            Some(message) if !failed => {
                message.whole = true;
                let address = message.envelope.address;
                let orphan = self.groups.dropped(address.0).is_some();
                if orphan {
                    self.mailbox.unclaimed.take(address, |other| other == key);
                }
                if message.claimant.is_some() || orphan {
                    self.hand_over(key);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn receipt(&mut self, channel: ChannelId, header: &Header) {
        let Some(&id) = self.mailbox.sending.get(&(channel, header.digest)) else { return };
        let call = &mut self.calls[id as usize];
        if call.error.is_some() {
            return;
        }
        if header.slot == DECLINED {
            self.withdraw(
                id,
                Error::left(self.channels.member(channel), self.describe_message(id)),
            );
        } else if let Some(transit) = call.transit.as_mut().filter(|transit| transit.awaits_receipt)
        {
            transit.awaits_receipt = false;
            self.settle(id);
        }
    }

    /// The sends and receives that have neither finished nor been withdrawn.
    pub(crate) fn open_messages(&self) -> Vec<CallId> {
        (0..)
            .zip(&self.calls)
            .filter(|(_, call)| call.transit.is_some() && call.error.is_none())
            .map(|(id, _)| id)
            .collect()
    }

    pub(crate) fn describe_message(&self, id: CallId) -> String {
        let call = &self.calls[id as usize];
        format!(
            "a {} with tag {} in group {}",
            call.description.operation,
            call.transit.map_or(0, |transit| transit.message.tag),
            call.group
        )
    }

    /// Fails a message that cannot finish because its other end has left.
    pub(crate) fn end_if_deserted(&mut self, id: CallId) {
        let call = &self.calls[id as usize];
        let Some(transit) = call.transit.filter(|_| !self.groups.leavers.is_empty()) else {
            return;
        };
        let members = &self.groups[call.index].members;
        let gone = |member: &Member| self.groups.leavers.contains_key(member);
        let mut others = members.iter().filter(|&&member| member != self.me);
        let leaver = match call.description.root {
            Some(rank) => Some(&members[rank as usize]).filter(|member| gone(member)),
            None => others.clone().all(gone).then(|| others.next()).flatten(),
        };
        // A leaver has sent the whole of each message, and has had each piece that was sent in time.
        let unsent = || {
            call.next_segment < call.plan.layout.segments()
                || call.steps.iter().any(|step| step.phase == Phase::AwaitingClearance)
        };
        let stuck = transit.channel.is_none()
            || (call.description.operation == Operation::Send
                && (transit.awaits_receipt || unsent()));
        if let (Some(&leaver), true) = (leaver, stuck) {
            self.give_up(id, Error::left(leaver, self.describe_message(id)));
        }
    }

    /// Frees the messages that are held for a group that is gone.
    pub(crate) fn discard_unmatched(&mut self, group: GroupId) {
        let of_group = self
            .mailbox
            .unmatched
            .values()
            .filter(|message| message.whole && message.envelope.address.0 == group);
        for Envelope { id, address, .. } in
            of_group.map(|message| message.envelope).collect::<Vec<_>>()
        {
            self.mailbox.unclaimed.take(address, |other| other == id);
            self.hand_over(id);
        }
    }
}
