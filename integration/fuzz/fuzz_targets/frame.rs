//! No frame makes an engine panic, spin, hoard memory, or write where it must not.
//!
//! Random headers rarely name a running call, so real engines talk to each other, and the input is a
//! script that makes their calls, moves their frames, and forges others from those. An engine goes on
//! after a fault, as it does until the verdict comes.
#![no_main]

use allrail_engine::{
    Allocate, CallExtra, Details, Engine, EngineConfig, Event, GroupIndex, Limits, LinkEvent,
    LinkInfo, LinkTimeouts, Memory, Message, Request,
};
use allrail_rail::{LinkId, Sink, Span, Transfer};
use allrail_reduce::Kernel;
use allrail_schedule::{Network, Networks, Position};
use allrail_types::{Algorithm, Call, DType, Error, GroupId, Op, Operation, Timeout};
use allrail_wire::{Header, Kind, MAX_PAYLOAD_BYTES};
use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Far more than the longest script needs.
const HEAP_BYTES: usize = 128 << 20;
const MAX_STEPS: usize = 256;
/// More transfers or events than this in a row are an endless loop.
const MAX_BURST: usize = 10_000;
const GUARD_BYTES: usize = 64;
const UNTOUCHED: u8 = 0xa5;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);
static NOW_NS: AtomicU64 = AtomicU64::new(0);

/// libFuzzer limits allocations only under a sanitizer.
struct Capped;

#[global_allocator]
static HEAP: Capped = Capped;

// SAFETY: it is the system's allocator, but that it fails sooner.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if HELD_BYTES.fetch_add(layout.size(), Relaxed) + layout.size() > HEAP_BYTES {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// It reads as zeros past its end.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        *self.0.split_off_first().unwrap_or(&0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    fn change(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4).min(bytes.len()) {
            let byte = &mut bytes[self.below(bytes.len())];
            *byte = byte.wrapping_add(self.byte());
        }
    }
}

/// One call's memory: an input and an output, between guards.
struct Buffers {
    all: Vec<u8>,
    output: Span,
    finished: bool,
}

impl Buffers {
    fn is_intact(&self) -> bool {
        let start = self.output.start().addr() - self.all.as_ptr().addr();
        let end = start + if self.finished { 0 } else { self.output.len() };
        [&self.all[..start], &self.all[end..]].iter().all(|part| {
            part.chunks(GUARD_BYTES).all(|chunk| *chunk == [UNTOUCHED; GUARD_BYTES][..chunk.len()])
        })
    }
}

// SAFETY: the room is part of the output, which the call has to itself.
unsafe impl Allocate for Buffers {
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Span, Error> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let room = (bytes <= self.output.len()).then(|| self.output.slice(0..bytes));
        room.ok_or_else(|| Error::invalid("no room"))
    }
}

type Frame = (Header, Vec<u8>);

/// One end of a link. The other's index differs in the lowest bit.
#[derive(Default)]
struct End {
    member: usize,
    link: Option<LinkId>,
    posted: VecDeque<Transfer>,
    flying: VecDeque<Frame>,
    landing: VecDeque<(Frame, Span)>,
    last: Frame,
}

#[derive(Default)]
struct World {
    engines: Vec<Engine<usize>>,
    /// By member, its second group.
    groups: Vec<Option<GroupIndex>>,
    ends: Vec<End>,
    /// Boxed, since engines point at them.
    #[expect(clippy::vec_box)]
    buffers: Vec<Box<Buffers>>,
    forged: u32,
}

impl World {
    fn new(script: &mut Script) -> Self {
        NOW_NS.store(0, Relaxed);
        let size = script.pick(&[2, 3]);
        let bits = script.byte();
        let network =
            Network { piece_bytes: script.pick(&[64, 512]), ..Networks::default().across };
        let limits = Limits {
            window_bytes: script.pick(&[1 << 16, 0, 1200]),
            replay_bytes: script.pick(&[1 << 16, 0]),
            inbox_bytes: script.pick(&[1 << 16, 0, 600]),
            pool_bytes: 1 << 12,
        };
        let engine_config = EngineConfig {
            epoch: 1,
            networks: Networks { within: network, across: network, cores: None },
            limits,
            strict: bits & 1 != 0,
            deterministic: bits & 2 != 0,
            lanes: 1 + usize::from(bits >> 6),
            speed: 1,
        };
        let mut this = Self::default();
        for me in 0..size {
            let clock = || Duration::from_nanos(NOW_NS.load(Relaxed));
            let engine = this.engines.push_mut(Engine::new(me, size, vec!["wire".into()], clock));
            let positions = (0..size).map(|place| Position { host: place / 2, place });
            engine.configure(engine_config, positions.collect());
            this.groups.push((me < 2).then(|| engine.add_group(GroupId(1), 1, 1 - me, vec![1, 0])));
        }
        for (a, b) in [(0, 1), (1, 2), (0, 2)].into_iter().filter(|pair| pair.1 < size as usize) {
            let relay = Some(1).filter(|_| b - a == 2 && bits & 4 != 0);
            this.connect(
                a,
                b,
                None,
                LinkInfo { relay, lossless: bits & 8 != 0, ..LinkInfo::default() },
            );
        }
        this.connect(0, 1, Some(0), LinkInfo::default());
        // A link carries frames once its far end has answered, perhaps through a relay.
        for _ in 0..4 {
            this.serve();
            for end in 0..this.ends.len() {
                this.transmit(end ^ 1);
                this.deliver(end, 0);
            }
        }
        this
    }

    fn connect(&mut self, a: usize, b: usize, pinned: Option<usize>, info: LinkInfo) {
        let [first, last] = [(a, b), (b, a)].map(|(member, peer)| {
            let engine = &mut self.engines[member];
            (member, engine.link_up(engine.channel(peer as u32, pinned), info))
        });
        let legs = info.relay.map(|relay| relay as usize).into_iter();
        let legs = legs.flat_map(|relay| self.engines[relay].splice([0, 0]).map(|id| (relay, id)));
        for (member, link) in [first].into_iter().chain(legs).chain([last]) {
            self.ends.push(End { member, link: Some(link), ..End::default() });
        }
    }

    /// Makes one call on some of the members.
    fn call(&mut self, script: &mut Script) {
        use Operation::*;
        let collective = [AllReduce, Broadcast, AllGather, AllToAllUneven, BroadcastTensor];
        let kind = script.below(8);
        let bits = script.byte();
        let count = script.pick(&[20, 0, 1, 100]);
        let algorithm = script.pick(Algorithm::ALL);
        for member in (0..self.engines.len()).filter(|member| bits >> member & 1 == 0) {
            let second = self.groups[member].filter(|_| bits & 8 != 0);
            let ranks = if second.is_some() { 2 } else { self.engines.len() };
            let sends = member == kind % 2;
            let operation = *collective.get(kind).unwrap_or(if sends { &Send } else { &Receive });
            let mut call = Call::new(operation, DType::U32, count as u64);
            let bytes = 4 * count * if matches!(kind, 2 | 3) { ranks } else { 1 };
            let mut all = vec![UNTOUCHED; 2 * bytes + 3 * GUARD_BYTES];
            let span = Span::of_mut(&mut all).slice(GUARD_BYTES..2 * (bytes + GUARD_BYTES));
            let input = span.slice(0..bytes);
            let output = span.slice(span.len() - bytes..span.len());
            let ticket = self.buffers.len();
            let own = self.buffers.push_mut(Box::new(Buffers { all, output, finished: false }));
            let mut memory = Memory::new(None, output, CallExtra::None);
            let counts = vec![count; ranks];
            let shape = [count];
            let mut details = Details::None;
            match operation {
                AllReduce => {
                    call.op = Some(Op::Sum);
                    call.algorithm = algorithm;
                    memory.input = Some(input).filter(|_| bits & 16 != 0);
                    memory.extra = CallExtra::Kernel(Kernel::new(DType::U32, Op::Sum).unwrap());
                }
                Broadcast => {
                    call.root = Some(1);
                    call.algorithm = algorithm;
                }
                AllGather => call.algorithm = algorithm,
                AllToAllUneven => {
                    memory.input = Some(input);
                    details = Details::Counts(&counts, &counts);
                }
                BroadcastTensor => {
                    details = Details::Tensor(sends.then_some((DType::U32, &shape[..])));
                    memory.extra = CallExtra::Allocator(NonNull::from(&mut **own));
                }
                _ => {
                    let rail = (bits & 16 != 0).then_some(0);
                    let acknowledged = bits & 32 != 0;
                    details = Details::Message(Message { tag: 0, rail, acknowledged });
                    if sends {
                        call.root = Some(u32::from((member == 0) == second.is_none()));
                        memory.input = Some(input);
                        memory.output = Span::EMPTY;
                    }
                }
            }
            let group = second.unwrap_or(GroupIndex::WORLD);
            let request = Request { group, call, memory, details, timeout: None };
            // SAFETY: the buffers outlive the engines, and are only read before the call finishes.
            own.finished = unsafe { self.engines[member].submit(&request, ticket) }.is_err();
        }
    }

    /// Takes all that the engines have to give.
    fn serve(&mut self) {
        for member in 0..self.engines.len() {
            for turn in 0.. {
                assert!(turn < MAX_BURST, "an engine never runs out of work");
                let engine = &mut self.engines[member];
                let find = |link| {
                    self.ends.iter().position(|end| (end.member, end.link) == (member, Some(link)))
                };
                engine.advance();
                if let Some((_, transfer)) = engine.next_transfer() {
                    if let Some(end) = find(transfer.link) {
                        self.ends[end].posted.push_back(transfer);
                    }
                } else if let Some(event) = engine.next_event() {
                    if let Event::Link(LinkEvent::Fence(link, _)) = event
                        && let Some(end) = find(link)
                    {
                        self.fence(end, ErrorKind::ConnectionReset);
                    }
                } else if let Some(finished) = engine.next_finished() {
                    let buffers = &mut self.buffers[*finished.ticket];
                    assert!(!std::mem::replace(&mut buffers.finished, true), "it finished twice");
                    // SAFETY: the call has given it back.
                    unsafe { buffers.output.bytes_mut() }.fill(UNTOUCHED);
                } else {
                    break;
                }
            }
        }
    }

    fn fence(&mut self, end: usize, cause: ErrorKind) {
        let End { member, link, .. } = std::mem::take(&mut self.ends[end]);
        link.inspect(|&link| self.engines[member].down(link, cause.into()));
    }

    fn transmit(&mut self, end: usize) {
        while let Some(Transfer { link, header, memory }) = self.ends[end].posted.pop_front() {
            // SAFETY: the engine promises this memory until `sent`.
            let payload = unsafe { memory.slice(0..header.len as usize).bytes() }.to_vec();
            self.ends[end ^ 1].flying.push_back((header, payload));
            self.engines[self.ends[end].member].sent(link, &header);
        }
    }

    /// The next frame comes whole (0), is placed as on TCP (1), or is claimed ahead as on RDMA (2).
    fn deliver(&mut self, end: usize, how: usize) {
        let End { member, link: Some(link), flying, landing, last, .. } = &mut self.ends[end]
        else {
            return;
        };
        let engine = &mut self.engines[*member];
        let link = *link;
        if let Some(((header, payload), room)) = landing.pop_front_if(|_| how < 2) {
            // SAFETY: the engine promises this memory until `landed`.
            unsafe { room.bytes_mut() }.copy_from_slice(&payload);
            return engine.landed(link, &header);
        }
        let Some(frame) = flying.pop_front() else { return };
        last.clone_from(&frame);
        if frame.1.len() > MAX_PAYLOAD_BYTES {
            self.fence(end, ErrorKind::InvalidData);
        } else if how == 2 && frame.0.kind() == Some(Kind::Ack) {
            // RDMA lets it overtake, and hands over no payload whatever its length says.
            engine.frame(link, &frame.0, &[]);
        } else if how == 0 || (frame.1.is_empty() && landing.is_empty()) {
            engine.frame(link, &frame.0, &frame.1);
        } else if frame.1.is_empty() {
            flying.push_front(frame);
        } else if how == 1 {
            let room = engine.place(link, &frame.0);
            landing.push_back((frame, room));
        } else if let Some(room) = engine.claim(link, &frame.0) {
            landing.push_back((frame, room));
        } else {
            flying.push_front(frame);
        }
    }

    /// Puts a frame first on its way to `end`: a changed copy of a real one, or any bytes.
    fn forge(&mut self, end: usize, script: &mut Script) {
        let bits = script.byte();
        let source = script.below(self.ends.len());
        let source = &mut self.ends[if bits & 1 == 0 { end } else { source }];
        let next = source.flying.front().filter(|_| bits & 2 == 0);
        let (mut header, mut payload) = next.unwrap_or(&source.last).clone();
        if bits & 4 != 0 {
            source.flying.pop_front();
        } else if bits & 8 == 0 {
            // A number that no real frame has.
            self.forged += 1;
            header.number = 10_000 + self.forged;
        }
        let mut bytes = header.as_bytes().to_vec();
        match bits >> 5 {
            0 => script.change(&mut payload),
            1 => bytes[0] = script.below(10) as u8,
            2 => bytes.fill_with(|| script.byte()),
            _ => script.change(&mut bytes),
        }
        header = Header::read(&bytes).unwrap();
        // Long payloads are slow, and only the limit is special.
        if header.len > 4096 {
            header.len = [header.len % 4096, MAX_PAYLOAD_BYTES as u32 + header.len % 2]
                [usize::from(header.len >> 24 == 0x7f)];
        }
        let mut whole = vec![0; header.len as usize];
        whole.iter_mut().zip(payload).for_each(|(byte, real)| *byte = real);
        self.ends[end].flying.push_front((header, whole));
    }

    fn step(&mut self, script: &mut Script) {
        let byte = usize::from(script.byte());
        let end = byte / 16 % self.ends.len();
        let member = byte / 16 % self.engines.len();
        match byte % 16 {
            0 | 1 => self.call(script),
            2 => (0..self.ends.len()).for_each(|end| self.transmit(end)),
            3 => self.transmit(end),
            4 | 5 => {
                for end in 0..self.ends.len() {
                    self.transmit(end ^ 1);
                    (0..1 + byte / 64).for_each(|_| self.deliver(end, byte % 2));
                }
            }
            how @ 6..=8 => self.deliver(end, how - 6),
            9..=11 => {
                self.forge(end, script);
                self.deliver(end, byte % 16 - 9);
            }
            12 => self.fence(end, ErrorKind::ConnectionReset),
            13 if self.ends.len() < 16 => {
                let path = self.ends.len() as u16;
                let tier = member as u8;
                self.connect(0, 1, None, LinkInfo { path, tier, ..LinkInfo::default() });
            }
            14 => {
                let elapsed = Duration::from_micros(200 << (byte / 16));
                let now = NOW_NS.fetch_add(elapsed.as_nanos() as u64, Relaxed);
                let second = Duration::from_secs(1);
                for engine in &mut self.engines {
                    engine.now = now;
                    let silence = Timeout::by_default(second);
                    engine.watch_links(elapsed, LinkTimeouts { silence, no_path: second });
                    engine.watch(elapsed, second, Some(2 * second));
                    engine.acknowledge_all();
                }
            }
            _ if byte >= 0xd0 => _ = self.engines[member].drain(),
            _ => {
                let engine = &mut self.engines[member];
                let idle = self.groups[member].take_if(|_| !engine.is_busy());
                idle.inspect(|&group| engine.remove_group(group));
            }
        }
        self.serve();
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut script = Script(bytes);
    let mut world = World::new(&mut script);
    for _ in 0..MAX_STEPS {
        if !script.0.is_empty() {
            world.step(&mut script);
        }
    }
    world.ends.clear();
    // SAFETY: every link is fenced, since its ends are gone.
    world.engines.iter_mut().for_each(|engine| unsafe { engine.fail(Error::closed()) });
    assert!(world.buffers.iter().all(|buffers| buffers.is_intact()), "a stray write");
    world.serve();
    assert!(world.buffers.iter().all(|buffers| buffers.finished), "a call outlives the failure");
});
