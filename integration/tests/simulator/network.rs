//! Engines joined by links and relays that queue, delay, split and lose frames, and that break or fall
//! silent, as a seed decides.

use crate::connection::{Connection, End, Frame};
use crate::direct::{DirectLinks, Pauses};
use allrail_engine::{
    Engine, EngineConfig, Event, FenceReason, HandOver, Limits, LinkEvent, LinkInfo, LinkState,
    LinkTimeouts, Request, Task,
};
use allrail_rail::{LinkId, Sink, Transfer};
use allrail_schedule::{Network, Networks, Position};
use allrail_types::Timeout;
use allrail_wire::{Header, Kind};
use fastrand::Rng;
use std::cell::Cell;
use std::time::Duration;

const WATCH_TICK: Duration = Duration::from_millis(20);

thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });

/// The process that runs one engine.
#[derive(Default)]
pub struct Host {
    pub seat: u32,
    /// For each seat, the engine whose incarnation this process knows.
    pub peers: Vec<Option<usize>>,
    /// The process does nothing before this time.
    pub frozen_until: Duration,
    /// None of its links carries anything before this time.
    pub isolated_until: Duration,
    /// How long its packets spend in the queue that all its links share.
    delay: Duration,
    /// The tasks that its workers have taken. They run as late as a real worker might.
    tasks: Vec<Task>,
}

fn finish<T>(engine: &mut Engine<T>, mut task: Task) {
    // SAFETY: the task has not run, and its engine is borrowed.
    unsafe { task.run() };
    engine.finish_task(task, true);
}

pub struct Cluster<T> {
    pub engines: Vec<Engine<T>>,
    pub hosts: Vec<Host>,
    /// The engines whose processes run.
    living: Vec<usize>,
    /// The engines' events, except those that the cluster handles itself.
    pub events: Vec<(usize, Event)>,
    pub timeouts: LinkTimeouts,
    /// How many bytes a host sends in each tick, if limited, and its longest queueing delay.
    pub bandwidth: Option<u32>,
    pub queue: Duration,
    /// Whether a sender learns what its peer's kernel has acknowledged, as on TCP.
    pub has_tcp_info: bool,
    /// The longest that a process goes without a processor, which happens about once a second.
    pub starvation: Duration,
    /// The time that each step takes.
    pub step_time: Duration,
    /// The rules that all engines share.
    engine_config: EngineConfig,
    positions: Vec<Position>,
    connections: Vec<Connection>,
    /// How many links each pair is to have.
    paths: u16,
    relays: bool,
    generation: u64,
    watched_at: Duration,
    pub rng: Rng,
    /// One step in this many breaks or silences a link. Zero for never.
    pub reset_one_in: u32,
    pub resets: u32,
    pub deterministic: bool,
    /// Whether the links are lossless, as on shared memory.
    is_lossless: bool,
    /// How many calls were run directly: to their end, and in part.
    pub direct_calls: [u32; 2],
}

impl<T> Cluster<T> {
    /// A cluster with no engine yet. The seed picks its number of seats from `sizes`.
    pub fn new(seed: u64, sizes: std::ops::RangeInclusive<u32>) -> Self {
        NOW.set(Duration::ZERO);
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(sizes);
        let network = Network { piece_bytes: 64 << rng.u32(0..5), ..Networks::default().across };
        let limits = Limits {
            window_bytes: [0, 600, 3000, 1 << 20][rng.usize(..4)],
            pool_bytes: 1 << 12,
            ..Limits::default()
        };
        let strict = rng.u32(..4) == 0;
        let deterministic = rng.u32(..4) == 0;
        let networks = Networks { within: network, across: network, cores: None };
        Self {
            engines: Vec::new(),
            hosts: Vec::new(),
            living: Vec::new(),
            events: Vec::new(),
            timeouts: LinkTimeouts {
                silence: Timeout::by_default(Duration::from_millis(700)),
                no_path: Duration::MAX,
            },
            bandwidth: None,
            queue: Duration::ZERO,
            has_tcp_info: rng.bool(),
            starvation: Duration::ZERO,
            step_time: Duration::from_micros(100),
            engine_config: EngineConfig {
                epoch: 0,
                networks,
                limits,
                strict,
                deterministic,
                lanes: 1,
                speed: 1,
            },
            positions: (0..size)
                .map(|_| Position { host: rng.u32(..3), place: rng.u32(..) })
                .collect(),
            connections: Vec::new(),
            paths: rng.u16(1..=3),
            relays: rng.bool(),
            generation: 0,
            watched_at: Duration::ZERO,
            reset_one_in: [0, 30, 300][rng.usize(..3)],
            rng,
            resets: 0,
            deterministic,
            is_lossless: false,
            direct_calls: [0; 2],
        }
    }

    /// A cluster in which every seat is taken, and all members know each other.
    pub fn fixed(seed: u64) -> Self {
        let mut this = Self::new(seed, 1..=6);
        for seat in 0..this.size() {
            let member = this.start(seat);
            this.hosts[member].peers = (0..this.size() as usize).map(Some).collect();
            this.configure(member, 1);
        }
        this
    }

    /// Puts all members on one host, with one link that never fails between each pair.
    pub fn use_shared_memory(&mut self) {
        self.is_lossless = true;
        self.paths = 1;
        self.relays = false;
        self.reset_one_in = 0;
        self.engine_config.strict = false;
        self.engine_config.networks.within.piece_bytes <<= self.rng.u32(..5);
        self.engine_config.networks.cores = self.rng.bool().then_some(2);
        self.positions.iter_mut().for_each(|position| position.host = 0);
        (0..self.engines.len()).for_each(|member| self.configure(member, 1));
    }

    /// Runs a call directly, as far as a random number of frames.
    ///
    /// # Safety
    /// As for [`Engine::run_directly`].
    pub unsafe fn run_directly(
        &mut self,
        member: usize,
        request: &Request<'_>,
    ) -> Result<(), HandOver> {
        if !self.is_lossless {
            return Err(HandOver::default());
        }
        let allowance = if self.rng.bool() { u32::MAX } else { self.rng.u32(..12) };
        let mut pauses = Pauses(self.rng.u32(..3));
        let mut links = DirectLinks {
            connections: &mut self.connections,
            member,
            rng: &mut self.rng,
            allowance,
            current: (0, 0),
        };
        // SAFETY: the caller's promise.
        let outcome =
            unsafe { self.engines[member].run_directly(request, &mut links, &mut pauses) };
        self.direct_calls[usize::from(outcome.is_err())] += u32::from(links.allowance < allowance);
        outcome.map(drop)
    }

    pub fn size(&self) -> u32 {
        self.positions.len() as u32
    }

    pub fn now(&self) -> Duration {
        NOW.get()
    }

    /// Adds an engine.
    pub fn start(&mut self, seat: u32) -> usize {
        let mut engine = Engine::new(seat, self.size(), vec!["wire".into()], || NOW.get());
        engine.task_bytes = self.rng.bool().then_some(64);
        self.engines.push(engine);
        self.hosts.push(Host { seat, peers: vec![None; self.positions.len()], ..Host::default() });
        *self.living.push_mut(self.engines.len() - 1)
    }

    pub fn configure(&mut self, member: usize, epoch: u32) {
        let mut engine_config =
            EngineConfig { epoch, lanes: self.rng.usize(1..=4), ..self.engine_config };
        engine_config.limits.replay_bytes = [0, 500, 1 << 20][self.rng.usize(..3)];
        engine_config.limits.inbox_bytes = [0, 2000, 1 << 20][self.rng.usize(..3)];
        self.engines[member].configure(engine_config, self.positions.clone());
    }

    /// Ends a member's process: its links close, and it never runs again.
    pub fn kill(&mut self, member: usize) {
        self.living.retain(|&other| other != member);
        self.cut(member, |_, _| true);
    }

    /// Waits for the running tasks of an engine. Then fences the links whose peer `leads_to` selects,
    /// without telling the engine.
    pub fn cut(&mut self, member: usize, leads_to: impl Fn(&Engine<T>, Option<u32>) -> bool) {
        for task in std::mem::take(&mut self.hosts[member].tasks) {
            finish(&mut self.engines[member], task);
        }
        let engine = &self.engines[member];
        for (link, ..) in engine.links().filter(|link| leads_to(engine, link.2)) {
            if let Some((connection, side)) = self.find(member, link) {
                self.connections[connection].ends[side].close();
            }
        }
    }

    pub fn is_awake(&self, member: usize) -> bool {
        self.hosts[member].frozen_until <= NOW.get()
    }

    /// Whether a packet would get from `a` to `b`, and be answered.
    pub fn reaches(&self, a: usize, b: usize) -> bool {
        let is_there = |member| {
            self.living.contains(&member)
                && self.is_awake(member)
                && self.hosts[member].isolated_until <= NOW.get()
        };
        is_there(a) && is_there(b)
    }

    /// Whether a handshake between them would pass.
    fn can_link(&self, a: usize, b: usize) -> bool {
        let knows = |a: usize, b: usize| {
            let seat = self.hosts[b].seat;
            self.hosts[a].peers[seat as usize] == Some(b) && self.engines[a].is_open(seat)
        };
        a != b && knows(a, b) && knows(b, a)
    }

    /// Advances time by one step, and makes a little random progress.
    pub fn step(&mut self) {
        NOW.set(NOW.get() + self.step_time);
        if NOW.get() - self.watched_at >= WATCH_TICK {
            self.watched_at = NOW.get();
            if let Some(bytes) = self.bandwidth {
                (0..self.hosts.len()).for_each(|member| self.share(member, bytes));
            }
            for connection in 0..self.connections.len() {
                if !self.is_silent(connection) {
                    self.connections[connection]
                        .ends
                        .iter_mut()
                        .for_each(|end| end.acknowledge(NOW.get()));
                }
            }
            for member in self.living.clone() {
                if self.is_awake(member) {
                    self.watch(member);
                }
            }
        }
        if self.living.is_empty() {
            return;
        }
        let [member, peer, relay] =
            [(); 3].map(|()| self.living[self.rng.usize(..self.living.len())]);
        if self.is_awake(member) {
            self.serve(member);
        }
        if self.hosts[member].seat < self.hosts[peer].seat
            && self.rng.u32(..8) == 0
            && self.can_link(member, peer)
            && self.reaches(member, peer)
        {
            let relays = |&relay: &usize| {
                self.relays
                    && self.reaches(member, relay)
                    && self.can_link(member, relay)
                    && self.can_link(relay, peer)
            };
            self.connect(member, peer, Some(relay).filter(relays));
        }
        self.connections.retain(|connection| connection.ends.iter().any(|end| end.link.is_some()));
        for _ in 0..self.connections.len().min(3) {
            let connection = self.rng.usize(..self.connections.len());
            let side = self.rng.usize(..2);
            let ends = &self.connections[connection].ends;
            let silent = self.is_silent(connection);
            match self.rng.bool() {
                _ if !self.is_awake(ends[side].member) => {}
                heard if self.reset_one_in > 0 && self.rng.u32(..3 * self.reset_one_in) == 0 => {
                    self.resets += 1;
                    self.connections[connection].silent_until = NOW.get()
                        + Duration::from_micros(self.rng.u64(..1_200_000)) * u32::from(!heard);
                    if heard || self.rng.bool() {
                        self.fence(connection, side);
                    }
                }
                true => self.transmit(connection, side),
                false if silent => {}
                false => self.deliver(connection, side),
            }
        }
    }

    fn is_silent(&self, connection: usize) -> bool {
        let Connection { ends, silent_until } = &self.connections[connection];
        let isolated_until = ends.iter().map(|end| self.hosts[end.member].isolated_until);
        isolated_until.fold(*silent_until, Duration::max) > NOW.get()
    }

    /// Divides one tick's `bytes` among a host's links. Its queue grows for as long as they want more.
    fn share(&mut self, member: usize, bytes: u32) {
        let far_ends = self.connections.iter_mut().filter_map(|connection| {
            let side = connection
                .ends
                .iter()
                .position(|end| end.member == member && end.link.is_some())?;
            Some(&mut connection.ends[1 - side]).filter(|end| end.has_unsent())
        });
        let mut busy = Vec::from_iter(far_ends);
        let delay = &mut self.hosts[member].delay;
        let share = bytes.div_ceil(busy.len().max(1) as u32);
        busy.iter_mut().for_each(|end| end.send(share, NOW.get(), *delay));
        *delay = match busy.iter().any(|end| end.has_unsent()) {
            true => self.queue.min(*delay + 2 * WATCH_TICK),
            false => delay.saturating_sub(WATCH_TICK),
        };
    }

    fn watch(&mut self, member: usize) {
        self.serve(member);
        for (_, link) in self.engines[member].links_to_check() {
            self.observe(member, link);
        }
        self.engines[member].watch_links(WATCH_TICK, self.timeouts);
        self.serve(member);
        if !self.starvation.is_zero() && self.rng.u32(..50) == 0 {
            self.hosts[member].frozen_until = NOW.get() + self.starvation.mul_f32(self.rng.f32());
        }
    }

    fn observe(&mut self, member: usize, link: LinkId) {
        if let Some((connection, side)) = self.find(member, link).filter(|_| self.has_tcp_info) {
            self.engines[member]
                .observe(link, self.connections[connection].health(side, NOW.get()));
        }
    }

    /// Asserts that a link is closed for its silence only if another to the same peer works.
    fn check_fence(&self, member: usize, link: LinkId) {
        let engine = &self.engines[member];
        if let Some((.., Some(peer))) = engine.links().find(|other| other.0 == link) {
            let works = |(other, _, state)| other != link && state == LinkState::Working;
            assert!(engine.links_of(peer).any(works), "a last path is closed for its silence");
        }
    }

    fn find(&self, member: usize, link: LinkId) -> Option<(usize, usize)> {
        Connection::find(&self.connections, member, link)
    }

    fn serve(&mut self, member: usize) {
        let tasks = &mut self.hosts[member].tasks;
        for task in tasks.extract_if(.., |_| self.rng.bool()) {
            finish(&mut self.engines[member], task);
        }
        tasks.extend(std::iter::from_fn(|| self.engines[member].take_task()).take(3));
        self.engines[member].advance();
        while let Some((_, transfer)) = self.engines[member].next_transfer() {
            if let Some((connection, side)) = self.find(member, transfer.link) {
                self.connections[connection].ends[side].posted.push_back(transfer);
            }
        }
        while let Some(event) = self.engines[member].next_event() {
            match event {
                Event::Link(LinkEvent::Fence(link, reason)) => {
                    if reason == FenceReason::Silent {
                        self.check_fence(member, link);
                    }
                    if let Some((connection, side)) = self.find(member, link) {
                        self.fence(connection, side);
                    }
                }
                Event::Link(LinkEvent::NeedLink(_))
                | Event::Link(LinkEvent::LinkUp(..))
                | Event::Link(LinkEvent::LinkSilent(..))
                | Event::Link(LinkEvent::LinkDown { .. }) => {}
                other => self.events.push((member, other)),
            }
        }
    }

    fn fence(&mut self, connection: usize, side: usize) {
        let end = &mut self.connections[connection].ends[side];
        if let Some(link) = end.close() {
            self.engines[end.member].down(link, std::io::ErrorKind::ConnectionReset.into());
        }
    }

    /// Opens a link that `a` lacks, or beside a silent one. Uses `relay` only if `a` has no other.
    fn connect(&mut self, a: usize, b: usize, relay: Option<usize>) {
        let [seat_a, seat_b] = [a, b].map(|member| self.hosts[member].seat);
        let paths = |engine: &Engine<T>, seat| {
            let links = engine.links_of(seat).filter(|link| link.2 != LinkState::Silent);
            Vec::from_iter(links.map(|link| link.1.path))
        };
        if paths(&self.engines[b], seat_a).is_empty() && self.rng.u32(..20) == 0 {
            self.engines[a].doubt_links(seat_b, u64::MAX);
        }
        let taken = paths(&self.engines[a], seat_b);
        let relay = relay.filter(|_| taken.is_empty());
        let path = if relay.is_some() { self.paths } else { self.rng.u16(..self.paths) };
        // Relayed links last a while before a direct one ends them.
        if taken.contains(&path) || (taken.contains(&self.paths) && self.rng.u32(..50) > 0) {
            return;
        }
        self.generation += 1;
        let info = LinkInfo {
            path,
            tier: relay.is_some().into(),
            generation: self.generation,
            lossless: self.is_lossless,
            relay: relay.map(|relay| self.hosts[relay].seat),
            ..LinkInfo::default()
        };
        let mut ends = vec![(a, self.engines[a].link_up(seat_b, info))];
        ends.extend(
            relay
                .into_iter()
                .flat_map(|relay| self.engines[relay].splice([0, 0]).map(|leg| (relay, leg))),
        );
        ends.push((b, self.engines[b].link_up(seat_a, info)));
        let claims = self.rng.bool();
        let end = |(member, link)| End::new(member, link, claims);
        self.connections.extend(ends.chunks(2).map(|pair| Connection {
            ends: [end(pair[0]), end(pair[1])],
            silent_until: Duration::ZERO,
        }));
        [ends[0], ends[ends.len() - 1]]
            .into_iter()
            .for_each(|(member, link)| self.observe(member, link));
    }

    fn transmit(&mut self, connection: usize, side: usize) {
        let end = &mut self.connections[connection].ends[side];
        let Some(Transfer { link, header, memory }) = end.posted.pop_front() else {
            return;
        };
        let member = end.member;
        let other = &mut self.connections[connection].ends[1 - side];
        // SAFETY: the engine promises this memory until `sent`.
        let payload = unsafe { memory.slice(0..header.len as usize).bytes() }.to_vec();
        let unsent = size_of::<Header>() as u32 + header.len;
        let frame = Frame {
            header,
            payload,
            room: None,
            unsent,
            due: Duration::MAX,
            is_acknowledged: false,
        };
        let overtakes = header.kind() == Some(Kind::Ack) && self.rng.bool();
        other.in_flight.insert(
            if overtakes && self.bandwidth.is_none() { 0 } else { other.in_flight.len() },
            frame,
        );
        if self.bandwidth.is_none() {
            other.send(unsent, NOW.get(), Duration::ZERO);
        }
        self.engines[member].sent(link, &header);
    }

    fn deliver(&mut self, connection: usize, side: usize) {
        let closed = self.connections[connection].ends[1 - side].link.is_none();
        let end = &mut self.connections[connection].ends[side];
        let (Some(link), engine) = (end.link, &mut self.engines[end.member]) else { return };
        end.acknowledge(NOW.get());
        if let Some((header, payload, room)) = end.landing.take() {
            // SAFETY: the engine promises this memory until `landed`.
            unsafe { room.bytes_mut() }.copy_from_slice(&payload);
            engine.landed(link, &header);
        } else if end.claims && !end.in_flight.is_empty() && self.rng.bool() {
            let first = end
                .in_flight
                .iter()
                .rposition(|frame| frame.room.is_some())
                .map_or(0, |last| last + 1);
            let has_come = |frame: &&mut Frame| frame.header.len > 0 && frame.is_acknowledged;
            for Frame { header, room, .. } in end.in_flight.range_mut(first..).filter(has_come) {
                *room = engine.claim(link, header);
                // SAFETY: as above.
                room.inspect(|room| unsafe { room.bytes_mut() }.fill(0xee));
            }
        } else if let Some(Frame { header, payload, room: claimed, .. }) =
            end.in_flight.pop_front_if(|frame| frame.is_acknowledged)
        {
            if let Some(room) = claimed {
                return end.landing = Some((header, payload, room));
            }
            if !payload.is_empty() && self.rng.u32(..4) == 0 {
                return engine.lent(link, &header, &payload, &|| true);
            }
            if payload.is_empty() || end.claims || self.rng.bool() {
                return engine.frame(link, &header, &payload);
            }
            let room = engine.place(link, &header);
            // SAFETY: as above. A piece that never lands leaves rubbish behind.
            unsafe { room.bytes_mut() }.fill(0xee);
            end.landing = Some((header, payload, room));
        } else if closed && end.in_flight.iter().all(|frame| frame.unsent > 0) {
            self.fence(connection, side);
        }
    }
}
