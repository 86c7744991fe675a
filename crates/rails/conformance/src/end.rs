//! A rail under test, and a record of all that it reports.

use allrail_rail::{LinkId, Rail, Sink, Span, Transfer};
use allrail_wire::{Header, Kind};
use std::collections::{BTreeMap, VecDeque};
use std::io;

const ARENA_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct RecordingSink {
    pub frames: Vec<(LinkId, Header, Vec<u8>)>,
    pub sent: Vec<(LinkId, Header)>,
    pub down: Vec<LinkId>,
    /// The destinations that each link has been given, oldest first.
    pub destinations: BTreeMap<LinkId, VecDeque<Span>>,
    /// Memory that is registered with the rail. No part is given out twice.
    pub arena: Vec<u8>,
    used: usize,
    others: Vec<Vec<u8>>,
}

impl RecordingSink {
    /// A destination for a payload. Two in three are in registered memory, while the arena lasts.
    fn destination(&mut self, link: LinkId, header: &Header) -> Span {
        let range = self.used..self.used + header.len as usize;
        let span = if !header.number.is_multiple_of(3) && range.end <= self.arena.len() {
            self.used = range.end;
            Span::of_mut(&mut self.arena[range])
        } else {
            Span::of_mut(self.others.push_mut(vec![0; range.len()]))
        };
        self.destinations.entry(link).or_default().push_back(span);
        span
    }

    /// The destinations that have not been reported full.
    pub fn open_destinations(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: this owns their memory, and no two overlap.
        self.destinations.values().flatten().map(|span| unsafe { span.bytes_mut() })
    }
}

impl Sink for RecordingSink {
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        assert!(!self.down.contains(&link), "a frame came on a link that was reported down");
        self.frames.push((link, *header, payload.to_vec()));
    }

    fn place(&mut self, link: LinkId, header: &Header) -> Span {
        assert!(
            self.destinations.get(&link).is_none_or(VecDeque::is_empty),
            "a link asked for two places at once"
        );
        self.destination(link, header)
    }

    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span> {
        (!header.number.is_multiple_of(5)).then(|| self.destination(link, header))
    }

    fn heard(&mut self, _: LinkId) {}

    fn landed(&mut self, link: LinkId, header: &Header) {
        let span = self.destinations.get_mut(&link).and_then(VecDeque::pop_front);
        // SAFETY: this owns the memory, and the rail has finished with it.
        self.frame(link, header, unsafe {
            span.expect("a frame landed that had no place").bytes()
        });
    }

    fn sent(&mut self, link: LinkId, header: &Header) {
        self.sent.push((link, *header));
    }

    fn down(&mut self, link: LinkId, _: io::Error) {
        self.down.push(link);
    }
}

/// The rail is dropped before the memory that it may refer to.
pub struct End {
    pub rail: Box<dyn Rail>,
    pub record: RecordingSink,
    /// What was posted, with its payload.
    pub posted: Vec<(LinkId, Header, Vec<u8>)>,
}

impl End {
    pub fn new(rail: Box<dyn Rail>) -> Self {
        let mut record = RecordingSink { arena: vec![0; ARENA_BYTES], ..RecordingSink::default() };
        // SAFETY: the rail is dropped first.
        unsafe { register(&*rail, Span::of_mut(&mut record.arena)) };
        Self { rail, record, posted: Vec::new() }
    }

    /// Posts a frame in which every field and byte differs from its neighbours'.
    pub fn post(&mut self, link: LinkId, len: usize) {
        let number = self.posted.len() as u32;
        let period: Vec<_> = (0..251).map(|index| index ^ number as u8).collect();
        let mut payload = period.repeat(len.div_ceil(251));
        payload.truncate(len);
        if number.is_multiple_of(4) && len > 0 {
            // SAFETY: the rail is dropped first.
            unsafe { register(&*self.rail, Span::of_mut(&mut payload)) };
        }
        let header = Header {
            kind: Kind::Eager as u8,
            flags: 1,
            slot: 2,
            len: len as u32,
            number,
            ack: number + 3,
            credit: number + 4,
            epoch: 5,
            blame: 9,
            group: u64::MAX - 6,
            sequence: number + 7,
            segment: number + 8,
            digest: u64::MAX - u64::from(number),
        };
        let transfer = Transfer { link, header, memory: Span::of(&payload) };
        self.posted.push((link, header, payload));
        // SAFETY: the payload is kept, unchanged, until its link is fenced or the rail is dropped.
        unsafe { allrail_rail::submit(&mut *self.rail, transfer, &mut self.record) };
    }

    pub fn progress(&mut self) -> bool {
        self.rail.flush(&mut self.record) | self.rail.receive(&mut self.record)
    }
}

/// # Safety
/// As for [`allrail_rail::Registry::register`].
unsafe fn register(rail: &dyn Rail, memory: Span) {
    if let Some(registry) = rail.registry() {
        // SAFETY: the caller's promise.
        unsafe { registry.register(memory) }.expect("it cannot register memory");
    }
}
