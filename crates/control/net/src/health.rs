//! What the kernel has measured of a TCP connection.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// Linux waits for at least the round trip plus this before it retransmits.
const MIN_RETRANSMISSION_MARGIN: Duration = Duration::from_millis(200);
/// The accepted probability that a working connection needs longer than its recovery time.
const FALSE_ALARM_PROBABILITY: f64 = 1e-5;

/// The state of a connection, as the kernels see it. The peer's kernel acknowledges data even while
/// the peer's program is busy or stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Changes whenever the other end acknowledges something new.
    pub acknowledged: u64,
    /// How long ago the last acknowledgement came.
    pub since_acknowledgement: Duration,
    /// Whether something that was sent has yet to be acknowledged.
    pub is_waiting: bool,
    /// The shortest round trip so far, which has no queueing in it.
    pub round_trip: Duration,
    /// How long a working connection may wait for an acknowledgement, given its queues and losses.
    pub recovery_time: Duration,
}

/// Reads `TCP_INFO`.
pub fn health(socket: &impl AsFd) -> io::Result<Health> {
    // SAFETY: the struct has only integers. An older kernel leaves the later ones zero.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    let buffer = (&raw mut info).cast();
    // SAFETY: the kernel writes at most `len` bytes to `buffer`.
    if unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut len) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    let micros = |count: u32| Duration::from_micros(count.into());
    // If the window has room but bytes stay unsent, the device is down.
    let is_blocked = info.tcpi_notsent_bytes > 0 && info.tcpi_snd_wnd >= info.tcpi_snd_mss;
    // Discount the first retransmissions. A new connection has sent too little for a loss rate, and
    // may be retransmitting into an outage that has just begun.
    let loss = f64::from(info.tcpi_total_retrans.saturating_sub(2))
        / (f64::from(info.tcpi_segs_out) + 50.0);
    Ok(Health {
        // `tcpi_delivered` also counts what is acknowledged out of order.
        acknowledged: info.tcpi_bytes_acked + u64::from(info.tcpi_delivered),
        since_acknowledgement: Duration::from_millis(info.tcpi_last_ack_recv.into()),
        is_waiting: info.tcpi_unacked > 0 || info.tcpi_probes > 0 || is_blocked,
        round_trip: micros(info.tcpi_min_rtt.min(info.tcpi_rtt)),
        recovery_time: recovery_time(micros(info.tcpi_rtt), micros(info.tcpi_rttvar), loss),
    })
}

/// The time for all the retransmissions that a packet may need at this `loss` rate. The timeout
/// doubles with each.
fn recovery_time(round_trip: Duration, variation: Duration, loss: f64) -> Duration {
    let timeout = round_trip + (4 * variation).max(MIN_RETRANSMISSION_MARGIN);
    // Either the packet or its acknowledgement may be lost.
    let retransmissions =
        FALSE_ALARM_PROBABILITY.log((2.0 * loss).clamp(1e-9, 0.5)).round().clamp(2.0, 6.0);
    timeout * ((1 << retransmissions as u32) - 1) + round_trip
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_and_loss_lengthen_the_recovery_time() {
        let time = |round_trip_ms, loss| {
            recovery_time(Duration::from_millis(round_trip_ms), Duration::ZERO, loss).as_millis()
        };
        assert_eq!([time(0, 0.0), time(0, 0.001), time(0, 0.05)], [600, 600, 6200]);
        assert_eq!([time(1000, 0.0), time(0, 1.0)], [4600, 12_600]);
    }
}
