//! An Ethernet switch in user space, whose ports can be distant, slow, lossy or cut.
//!
//! It needs only TAP devices, so it works on kernels that have no netem.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How often an idle switch checks whether it has been dropped.
const IDLE_CHECK: Duration = Duration::from_millis(50);
const MAX_FRAME_BYTES: usize = 2048;

/// How one port treats packets. Each direction has its own rate limit and queue.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// The round trip between two idle ports that both have this value.
    pub round_trip: Duration,
    /// The rate, in Mbit/s.
    pub megabits: f64,
    /// A packet that would have to queue for longer is dropped.
    pub queue: Duration,
    /// The share of its host's packets that are lost at random.
    pub loss: f64,
    /// Whether all packets vanish, with no sign of that on the host.
    pub cut: bool,
}

impl Port {
    /// A lossless port whose queue holds one round trip, or 50 ms if that is more.
    pub fn new(megabits: f64, round_trip_ms: u64) -> Self {
        let round_trip = Duration::from_millis(round_trip_ms);
        let queue = round_trip.max(Duration::from_millis(50));
        Self { round_trip, megabits, queue, loss: 0.0, cut: false }
    }

    /// Queues a packet that arrives at `now`, and returns when it has passed the port, or `None` if
    /// it is dropped. `free_at` is the time until which this direction of the port is busy.
    fn pass(&self, free_at: &mut Instant, now: Instant, bytes: usize) -> Option<Instant> {
        let start = now.max(*free_at);
        if self.cut || start - now > self.queue {
            return None;
        }
        *free_at = start + Duration::from_secs_f64(bytes as f64 * 8e-6 / self.megabits);
        // A round trip passes a port four times.
        Some(*free_at + self.round_trip / 4)
    }
}

/// A running switch. It stops when it is dropped.
pub struct Switch {
    ports: Arc<Mutex<Vec<Port>>>,
}

impl Switch {
    /// Joins these non-blocking TAP devices, each by a port like `port`.
    pub(crate) fn start(taps: Vec<File>, port: Port) -> Self {
        let ports = Arc::new(Mutex::new(vec![port; taps.len()]));
        let fabric = Fabric {
            ports: Arc::downgrade(&ports),
            inbound_free_at: vec![Instant::now(); taps.len()],
            outbound_free_at: vec![Instant::now(); taps.len()],
            taps,
            addresses: HashMap::new(),
            packets: BTreeMap::new(),
            serial: 0,
            rng: fastrand::Rng::with_seed(1),
        };
        std::thread::spawn(move || fabric.run());
        Self { ports }
    }

    /// Changes the port of `host`.
    pub fn change(&self, host: usize, change: impl FnOnce(&mut Port)) {
        change(&mut self.ports.lock().unwrap()[host]);
    }

    /// Cuts the ports of `hosts` for `time`, and returns once they work again.
    pub fn cut_for(&self, hosts: &[usize], time: Duration) {
        hosts.iter().for_each(|&host| self.change(host, |port| port.cut = true));
        std::thread::sleep(time);
        hosts.iter().for_each(|&host| self.change(host, |port| port.cut = false));
    }
}

/// Where a packet gets to next.
enum Hop {
    /// The middle of the switch, from this port.
    Switch(usize),
    /// The host on this port.
    Host(usize),
}

struct Fabric {
    ports: Weak<Mutex<Vec<Port>>>,
    taps: Vec<File>,
    inbound_free_at: Vec<Instant>,
    outbound_free_at: Vec<Instant>,
    /// The port on which each Ethernet address was last seen.
    addresses: HashMap<Vec<u8>, usize>,
    /// The packets in transit, by the time at which they reach their next hop, and then by serial
    /// number.
    packets: BTreeMap<(Instant, u64), (Hop, Vec<u8>)>,
    serial: u64,
    rng: fastrand::Rng,
}

impl Fabric {
    fn run(mut self) {
        while let Some(ports) = self.ports.upgrade().map(|ports| ports.lock().unwrap().clone()) {
            (0..ports.len()).for_each(|from| self.receive_from(from, &ports[from]));
            while let Some(due) = self.packets.first_entry()
                && due.key().0 <= Instant::now()
            {
                match due.remove_entry() {
                    ((at, _), (Hop::Switch(from), packet)) => {
                        self.forward(from, packet, at, &ports)
                    }
                    // The write fails if the device is down, which drops the packet.
                    (_, (Hop::Host(to), packet)) => _ = (&self.taps[to]).write(&packet),
                }
            }
            let next = self.packets.first_key_value().map(|((at, _), _)| *at - Instant::now());
            let pause = Timespec::try_from(next.unwrap_or(IDLE_CHECK).min(IDLE_CHECK)).unwrap();
            let mut taps: Vec<_> =
                self.taps.iter().map(|tap| PollFd::new(tap, PollFlags::IN)).collect();
            let _ = poll(&mut taps, Some(&pause));
        }
    }

    fn receive_from(&mut self, from: usize, port: &Port) {
        let mut frame = [0; MAX_FRAME_BYTES];
        while let Ok(len) = (&self.taps[from]).read(&mut frame) {
            let passed = port.pass(&mut self.inbound_free_at[from], Instant::now(), len);
            if let Some(at) = passed.filter(|_| self.rng.f64() >= port.loss) {
                self.schedule(at, Hop::Switch(from), frame[..len].to_vec());
            }
        }
    }

    fn forward(&mut self, from: usize, packet: Vec<u8>, now: Instant, ports: &[Port]) {
        let destination = &packet[..6];
        let source = &packet[6..12];
        self.addresses.insert(source.to_vec(), from);
        let known = self.addresses.get(destination).copied();
        for to in (0..ports.len()).filter(|&to| to != from && known.is_none_or(|port| port == to)) {
            if let Some(at) = ports[to].pass(&mut self.outbound_free_at[to], now, packet.len()) {
                self.schedule(at, Hop::Host(to), packet.clone());
            }
        }
    }

    fn schedule(&mut self, at: Instant, hop: Hop, packet: Vec<u8>) {
        self.serial += 1;
        self.packets.insert((at, self.serial), (hop, packet));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_delays_and_spaces_packets_and_drops_those_that_its_queue_cannot_hold() {
        let port = Port::new(1.0, 40);
        let now = Instant::now();
        let mut free_at = now;
        let mut pass = || port.pass(&mut free_at, now, 2500).map(|at| (at - now).as_millis());
        assert_eq!([(); 4].map(|()| pass()), [Some(30), Some(50), Some(70), None]);
    }
}
