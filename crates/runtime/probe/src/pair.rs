//! Times one link. One rank sends commands and keeps the time, and the other echoes them.
//!
//! A command is `PING`, `STOP` or a number of bytes. After a number, that many bytes follow, and
//! the command is echoed again when they have arrived. Noise only adds time, so the best try
//! counts.

use allrail_group::{RawCall, RawGroup};
use allrail_types::{Element, Error, ErrorKind, Rank, Result};
use std::time::{Duration, Instant};

/// The longest transfer.
pub const MAX_BYTES: usize = 8 << 20;
/// The first transfer is short, since a rail may be as slow as 1 Mbit/s.
const FIRST_BYTES: usize = 2 << 10;
/// Transfers grow until one takes this long, and are then repeated for `STREAM_TIME`.
const TRANSFER_TIME: Duration = Duration::from_millis(20);
const STREAM_TIME: Duration = Duration::from_millis(80);
const PING_TIME: Duration = Duration::from_millis(20);
const MIN_PINGS: usize = 5;
const MAX_PINGS: usize = 200;

const PING: u64 = 0;
const STOP: u64 = u64::MAX;
const TAG: u64 = 0;

/// Echoes the commands of `peer`, until it sends `STOP`.
pub fn echo_commands(link: &RawGroup, peer: usize, buffer: &mut [u8]) -> Result<()> {
    let mut command = [PING];
    while command != [STOP] {
        link.call(RawCall::receive(&mut command, Some(peer), TAG))?;
        link.call(RawCall::send(&command, peer, TAG))?;
        if !matches!(command, [PING | STOP]) {
            let payload = buffer.get_mut(..command[0] as usize).ok_or_else(|| {
                let message = format!("rank {peer} broke the protocol: too long a probe");
                Error::blaming(ErrorKind::Protocol, &[peer as Rank], message)
            })?;
            link.call(RawCall::receive(payload, Some(peer), TAG))?;
            link.call(RawCall::send(&command, peer, TAG))?;
        }
    }
    Ok(())
}

/// Half of the shortest round trip.
pub fn latency_us(link: &RawGroup, peer: usize) -> Result<f64> {
    // The first ping also opens the link.
    let mut best = round_trip(link, peer, &[PING])?;
    let began = Instant::now();
    let mut pings = 0;
    while pings < MIN_PINGS || (pings < MAX_PINGS && began.elapsed() < PING_TIME) {
        best = best.min(round_trip(link, peer, &[PING])?);
        pings += 1;
    }
    round_trip(link, peer, &[STOP])?;
    Ok(best.as_secs_f64() * 1e6 / 2.0)
}

/// The best rate among transfers that take much longer than the latency. `buffer` must have
/// [`MAX_BYTES`].
pub fn bandwidth_mbit(link: &RawGroup, peer: usize, latency_us: f64, buffer: &[u8]) -> Result<f64> {
    let echo = Duration::from_secs_f64(2.0 * latency_us / 1e6);
    let mut bytes = FIRST_BYTES;
    let mut times = Vec::new();
    // The first transfer of each size does not count, since a traffic shaper may let part of it
    // through as a burst.
    while times.len() < 3 || times[1..].iter().sum::<Duration>() < STREAM_TIME {
        round_trip(link, peer, &[bytes as u64])?;
        let time = round_trip(link, peer, &buffer[..bytes])?;
        if time < TRANSFER_TIME.max(4 * echo) && bytes < MAX_BYTES {
            bytes *= 2;
            times.clear();
        } else {
            times.push(time);
        }
    }
    round_trip(link, peer, &[STOP])?;
    let best = times[1..].iter().copied().fold(Duration::MAX, Duration::min);
    Ok(bytes as f64 * 8.0 / 1e6 / best.saturating_sub(echo).max(best / 2).as_secs_f64())
}

fn round_trip<T: Element>(link: &RawGroup, peer: usize, values: &[T]) -> Result<Duration> {
    let began = Instant::now();
    link.call(RawCall::send(values, peer, TAG))?;
    link.call(RawCall::receive(&mut [PING], Some(peer), TAG))?;
    Ok(began.elapsed())
}
