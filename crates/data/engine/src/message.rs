//! Sends and receives.
//!
//! A message is an envelope, followed by an ordinary call of one step. If no receive matches the
//! envelope and the inbox has room, the engine runs a receive of its own, so that the sender can go on.

use crate::Engine;
use crate::call::{CallId, MessageState};
use crate::group::GroupIndex;
use crate::request::{Details, Message, Request};
use allrail_channels::{ChannelId, MAX_REQUESTS_TO_SEND, Source, cost};
use allrail_executor::{CallExtra, Memory};
use allrail_mailbox::{Address, Claimed, Envelope, Mailbox, MessageId};
use allrail_rail::Span;
use allrail_types::{Call, Error, ErrorKind, GroupId, Member, Operation, Result};
use allrail_wire::{Header, Kind};

/// The longest message that travels in one frame with its envelope.
///
/// A longer message has a frame of its own for its envelope, so that a rail can write the data straight
/// to its destination.
pub const SHORT_MESSAGE_BYTES: usize = 8 << 10;
/// In a receipt's `slot` field: the receiver is closing, and will never take the message.
const DECLINED: u16 = 1;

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
        let id = self.allocate_call(request, Some(ticket))?;
        self.calls[id as usize].timing.begin(self.now);
        self.calls[id as usize].message = Some(MessageState::new(message, None, false));
        match peer.filter(|_| request.call.operation == Operation::Send) {
            Some(peer) => self.post_send(id, peer, address, message),
            None => self.post_receive_for(id, address),
        }
        Ok(id)
    }

    fn post_send(&mut self, id: CallId, peer: Member, address: Address, message: Message) {
        if self.groups.leavers.contains_key(&peer) {
            return self.withdraw(id, self.names.left(peer, self.describe_message(id)));
        }
        let channel = self.channels.id(peer, message.rail);
        let Call { dtype, count, .. } = self.calls[id as usize].description;
        let envelope = Envelope {
            id: self.mailbox.next_id(channel),
            address,
            dtype,
            count,
            acknowledged: message.acknowledged,
        };
        let (header, payload) = envelope.frame();
        self.sending.insert(envelope.id, id);
        self.bind(id, &envelope, message.acknowledged);
        self.start(id);
        let memory = self.calls[id as usize].executor.memory;
        let data = memory.input.unwrap_or(memory.output);
        if self.is_short_message(data.len()) && self.channels.spend(channel, data.len()) {
            let step = self.ready.pop_back().expect("the call's one step is ready");
            self.send_piece(step, channel, Kind::ShortMessage, header, data);
        } else {
            let payload = self.channels.copy_payload(&payload);
            self.channels.send(channel, Kind::Envelope, header, payload);
        }
    }

    /// Whether a message of this length travels in one frame with its envelope.
    #[inline]
    pub(crate) fn is_short_message(&self, bytes: usize) -> bool {
        bytes <= SHORT_MESSAGE_BYTES.min(self.planner.message_piece_bytes)
    }

    fn post_receive_for(&mut self, id: CallId, address: Address) {
        self.receives += 1;
        self.calls[id as usize].sequence = 1 << 62 | self.receives;
        match self.mailbox.first_unclaimed(address, |channel| self.accepts_channel(id, channel)) {
            Some(envelope) => self.claim(id, &envelope),
            None => {
                self.mailbox.post(address, id);
                self.fail_if_peer_left(id);
            }
        }
    }

    /// Channels can overtake each other, so a receive matches only those that are pinned as it is.
    fn accepts_channel(&self, receive: CallId, channel: ChannelId) -> bool {
        let rail = self.calls[receive as usize].message.and_then(|state| state.options.rail);
        rail == self.channels.rail(channel) && self.accepts_sender(receive, channel)
    }

    /// If `receive` has no message, describes a waiting one that would match but for its pinning.
    pub(crate) fn pinning_hint(&self, receive: CallId) -> Option<String> {
        let call = &self.calls[receive as usize];
        let options = call.message.filter(|state| state.channel.is_none())?.options;
        let accepts = |channel| self.accepts_sender(receive, channel);
        let (channel, _) = self.mailbox.first_unclaimed((call.group, options.tag), accepts)?.id;
        let show = |rail: Option<usize>| {
            rail.map_or("not pinned".into(), |rail| format!("pinned to {}", self.rails[rail]))
        };
        Some(format!(
            "a message from {} with that tag is {}, but the receive is {}",
            self.names.one(self.channels.member(channel)),
            show(self.channels.rail(channel)),
            show(options.rail)
        ))
    }

    /// Fails a send or receive with `error`, adding the pinning hint if there is one.
    pub(crate) fn fail_message(&mut self, id: CallId, error: Error) {
        let ranks: Vec<_> = error.ranks().iter().map(|&rank| rank as Member).collect();
        let explained = self
            .pinning_hint(id)
            .map(|hint| Error::blaming(error.kind(), &ranks, format!("{error}; {hint}")));
        self.withdraw(id, explained.unwrap_or(error));
    }

    fn accepts_sender(&self, receive: CallId, channel: ChannelId) -> bool {
        let call = &self.calls[receive as usize];
        let sender = self.groups[call.index].rank_of(self.channels.member(channel));
        sender.is_some() && (call.description.root.is_none() || call.description.root == sender)
    }

    /// Makes call `id` the send or receive of the message in `envelope`.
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
        call.message = Some(MessageState {
            number,
            ..MessageState::new(message, Some(channel), awaits_receipt)
        });
    }

    /// Takes in the envelope of either kind of frame that has one, and returns the message's number.
    pub(crate) fn on_envelope(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: &[u8],
    ) -> Result<u64, &'static str> {
        // Each message's first piece takes credit or a request to send, which bounds how many can wait.
        let limit = self.config.limits.window_bytes / cost(0) + u64::from(MAX_REQUESTS_TO_SEND);
        let first = self.mailbox.read(channel, header, payload)?;
        let mut next = self.mailbox.accept(first, limit)?;
        while let Some(envelope) = next {
            self.match_or_keep(envelope);
            next = self.mailbox.next_in_order(channel);
        }
        Ok(first.id.1)
    }

    /// Gives a new message to the first receive that matches, or else keeps it as unmatched.
    fn match_or_keep(&mut self, envelope: Envelope) {
        while let Some(receive) = self
            .mailbox
            .first_posted(envelope.address, |id| self.accepts_channel(id, envelope.id.0))
        {
            self.mailbox.unpost(envelope.address, receive);
            if self.assign(receive, &envelope) {
                return self.start_receiving(receive, envelope.id);
            }
        }
        self.mailbox.keep(envelope);
        self.fill_inbox();
    }

    /// Gives `receive` a message. If their types or counts differ, fails the receive and returns false.
    fn assign(&mut self, receive: CallId, envelope: &Envelope) -> bool {
        if let Some(error) = self.message_mismatch(receive, envelope) {
            self.withdraw(receive, error);
            return false;
        }
        self.bind(receive, envelope, false);
        let call = &mut self.calls[receive as usize];
        call.age = None;
        call.description.root =
            self.groups[call.index].rank_of(self.channels.member(envelope.id.0));
        if let (CallExtra::Source(source), Some(rank)) =
            (call.executor.memory.extra, call.description.root)
        {
            // SAFETY: what the `CallExtra` points to is valid until the call has finished.
            unsafe { source.write(rank as usize) };
        }
        true
    }

    /// Starts `receive` on an unmatched message. The message stays if their types or counts differ.
    fn claim(&mut self, receive: CallId, envelope: &Envelope) {
        if self.assign(receive, envelope) {
            match self.mailbox.claim(envelope, receive) {
                Claimed::WithSender => self.start_receiving(receive, envelope.id),
                Claimed::Arriving => {}
                Claimed::Whole => self.release_from_inbox(envelope.id),
            }
        }
    }

    fn message_mismatch(&self, receive: CallId, envelope: &Envelope) -> Option<Error> {
        let call = &self.calls[receive as usize];
        let expected = (call.description.count, call.description.dtype);
        let sent = (envelope.count, envelope.dtype);
        (sent != expected).then(|| {
            let show = |(count, dtype)| format!("{count} {dtype} elements");
            let sender = self.channels.member(envelope.id.0);
            let (group, tag) = envelope.address;
            let text = format!(
                "tag {tag} of group {group}: {} sent {}, but {} expects {}",
                self.names.one(sender),
                show(sent),
                self.names.one(self.me),
                show(expected)
            );
            Error::blaming(ErrorKind::Mismatch, &[sender], text)
        })
    }

    fn start_receiving(&mut self, call: CallId, id: MessageId) {
        self.mailbox.begin_data(id.0);
        self.receiving.insert(id, call);
        self.start(call);
    }

    /// Starts to receive as many unmatched messages as the inbox has room for.
    fn fill_inbox(&mut self) {
        while !self.closing
            && let Some((envelope, room)) = self.mailbox.hold_next(self.config.limits.inbox_bytes)
        {
            let request = Request {
                group: GroupIndex::WORLD,
                call: Call::new(Operation::Receive, envelope.dtype, envelope.count),
                memory: Memory::new(None, Span::of_mut(room), CallExtra::None),
                details: Details::Message(Message::default()),
                timeout: None,
            };
            let call = self.allocate_call(&request, None).expect("a message forces no algorithm");
            self.bind(call, &envelope, false);
            self.start_receiving(call, envelope.id);
        }
    }

    /// For each message that waits for room in the inbox, tells its sender that no receive will come.
    pub(crate) fn decline_unmatched(&mut self) {
        for (channel, number) in self.mailbox.stop_matching() {
            let header = Header { digest: number, slot: DECLINED, ..Header::default() };
            self.channels.send(channel, Kind::Receipt, header, Source::None);
        }
    }

    /// Removes a whole message from the inbox. If a receive has claimed it, copies the data there.
    fn release_from_inbox(&mut self, id: MessageId) {
        if let Some((receive, data)) = self.mailbox.release(id) {
            let output = self.calls[receive as usize].executor.memory.output;
            // SAFETY: the output is the engine's until the call has finished.
            unsafe { output.bytes_mut() }.copy_from_slice(&data);
            self.finish_if_done(receive);
        }
        self.fill_inbox();
    }

    /// Forgets every message. No call may be receiving data.
    pub(crate) fn clear_mailbox(&mut self) {
        self.mailbox = Mailbox::default();
        self.sending.clear();
        self.receiving.clear();
    }

    pub(crate) fn finish_message(&mut self, id: CallId) {
        let call = &mut self.calls[id as usize];
        let Some(MessageState { options, channel, number, .. }) = call.message.take() else {
            return;
        };
        let Some(key) = channel.map(|channel| (channel, number)) else {
            self.mailbox.unpost((call.group, options.tag), id);
            return;
        };
        if call.description.operation == Operation::Send {
            self.sending.remove(&key);
            return;
        }
        let received_data = self.receiving.get(&key) == Some(&id);
        let failed = call.error.is_some();
        if call.ticket.is_none() {
            call.error = None;
        }
        if received_data {
            self.receiving.remove(&key);
        }
        if received_data && !failed && options.acknowledged {
            self.channels.send(
                key.0,
                Kind::Receipt,
                Header { digest: number, ..Header::default() },
                Source::None,
            );
        }
        if !received_data {
            self.mailbox.drop_claim(key);
        } else if !failed
            && self.mailbox.mark_whole(key, |group| self.groups.dropped(group).is_some())
        {
            self.release_from_inbox(key);
        }
    }

    pub(crate) fn on_receipt(&mut self, channel: ChannelId, header: &Header) {
        let Some(&id) = self.sending.get(&(channel, header.digest)) else { return };
        let call = &mut self.calls[id as usize];
        if call.error.is_some() {
            return;
        }
        if header.slot == DECLINED {
            self.withdraw(
                id,
                self.names.left(self.channels.member(channel), self.describe_message(id)),
            );
        } else if let Some(state) = call.message.as_mut().filter(|state| state.awaits_receipt) {
            state.awaits_receipt = false;
            self.finish_if_done(id);
        }
    }

    /// The sends and receives that have neither finished nor been withdrawn.
    pub(crate) fn open_messages(&self) -> Vec<CallId> {
        (0..)
            .zip(&self.calls)
            .filter(|(_, call)| call.message.is_some() && call.error.is_none())
            .map(|(id, _)| id)
            .collect()
    }

    pub(crate) fn describe_message(&self, id: CallId) -> String {
        let call = &self.calls[id as usize];
        format!(
            "a {} with tag {} in group {}",
            call.description.operation,
            call.message.map_or(0, |state| state.options.tag),
            call.group
        )
    }

    /// Fails a message that cannot finish because its other end has left.
    pub(crate) fn fail_if_peer_left(&mut self, id: CallId) {
        let call = &self.calls[id as usize];
        let Some(state) = call.message.filter(|_| !self.groups.leavers.is_empty()) else {
            return;
        };
        let members = &self.groups[call.index].members;
        let gone = |member: &Member| self.groups.leavers.contains_key(member);
        let mut others = members.iter().filter(|&&member| member != self.me);
        let leaver = match call.description.root {
            Some(rank) => Some(&members[rank as usize]).filter(|member| gone(member)),
            None => others.clone().all(gone).then(|| others.next()).flatten(),
        };
        // A leaver has sent all of its own messages, and has received every piece that was sent in
        // time.
        let stuck = state.channel.is_none()
            || (call.description.operation == Operation::Send
                && (state.awaits_receipt || call.executor.has_unsent_pieces()));
        if let (Some(&leaver), true) = (leaver, stuck) {
            self.fail_message(id, self.names.left(leaver, self.describe_message(id)));
        }
    }

    /// Frees the messages that are held for a group that is gone.
    pub(crate) fn discard_unmatched(&mut self, group: GroupId) {
        self.mailbox.whole_in(group).into_iter().for_each(|id| self.release_from_inbox(id));
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        CallExtra, Details, Engine, EngineConfig, GroupIndex, Limits, Memory, Message, Request,
    };
    use allrail_rail::Span;
    use allrail_schedule::Position;
    use allrail_types::{Call, DType, Operation};

    /// Sends `byte` to this rank itself, or receives into it, and advances the engine as far as it
    /// goes.
    fn post(engine: &mut Engine<()>, operation: Operation, tag: u64, byte: u8) -> Span {
        let output = Span::of_mut(vec![byte].leak());
        let request = Request {
            group: GroupIndex::WORLD,
            call: Call { root: Some(0), ..Call::new(operation, DType::U8, 1) },
            memory: Memory::new(None, output, CallExtra::None),
            details: Details::Message(Message { tag, ..Message::default() }),
            timeout: None,
        };
        // SAFETY: the memory is leaked, and nothing else uses it.
        unsafe { engine.submit(&request, ()) }.unwrap();
        while engine.advance() {}
        output
    }

    #[test]
    fn a_message_can_wait_for_its_receive_while_four_billion_others_pass() {
        for inbox_bytes in [0, 1 << 20] {
            let mut engine = Engine::new(0, 1, Vec::new(), Default::default);
            let config = EngineConfig {
                limits: Limits::new(1 << 20, inbox_bytes, 1),
                ..EngineConfig::default()
            };
            engine.configure(config, vec![Position { host: 0, place: 0 }]);
            post(&mut engine, Operation::Send, 1, 11);
            engine.mailbox.skip_to(0, 1 << 32);
            post(&mut engine, Operation::Send, 2, 22);
            let received = [2, 1].map(|tag| post(&mut engine, Operation::Receive, tag, 0));
            for _ in 0..4 {
                assert!(engine.next_finished().unwrap().error.is_none());
            }
            // SAFETY: the calls have finished.
            assert_eq!(received.map(|span| unsafe { span.bytes() }[0]), [22, 11]);
        }
    }
}
