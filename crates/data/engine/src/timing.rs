//! Where a call's time went, and which rails it used.

use allrail_types::{Member, Rank};
use allrail_wire::Header;
use smallvec::SmallVec;

/// A shorter gap between a call's frames counts as work, and not as a wait.
const MIN_WAIT_NS: u64 = 200_000;

/// One call's use of one rail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The rail's number.
    pub rail: usize,
    /// The payload bytes that were sent and received.
    pub bytes: [u64; 2],
    /// When the first piece was sent or received.
    pub first: u64,
    /// When the last piece was sent or received.
    pub last: u64,
}

/// Where one call's time went. All times are in the nanoseconds of [`Engine::now`](crate::Engine::now).
#[derive(Debug, Default)]
pub struct Timing {
    /// When the call started to run, after those queued before it. Zero until then.
    pub began: u64,
    /// When the call last got a frame that it was waiting for.
    pub last_arrival: u64,
    /// The total time that the call has waited for frames.
    pub waited: u64,
    /// When the longest wait began, and how long it was.
    pub longest: (u64, u64),
    /// The member that caused the longest wait.
    pub late: Option<Member>,
    late_rank: Rank,
    /// The call's traffic on each rail, in the order of first use.
    pub traffic: SmallVec<[Traffic; 2]>,
}

impl Timing {
    #[inline]
    pub(crate) fn reset(&mut self) {
        self.began = 0;
        self.waited = 0;
        self.longest = (0, 0);
        self.late = None;
        self.traffic.clear();
    }

    /// Notes the start. Only the first counts, so a call's time includes its vote.
    #[inline]
    pub(crate) fn begin(&mut self, now: u64) {
        if self.began == 0 {
            self.began = now;
            self.last_arrival = now;
        }
    }

    /// Counts a piece on `rail`. `direction` is 0 if the piece was sent, and 1 if it was received.
    #[inline]
    pub(crate) fn count_traffic(&mut self, rail: usize, direction: usize, bytes: u32, now: u64) {
        let known = self.traffic.iter().position(|traffic| traffic.rail == rail);
        let index = known.unwrap_or_else(|| {
            self.traffic.push(Traffic { rail, first: now, ..Traffic::default() });
            self.traffic.len() - 1
        });
        let traffic = &mut self.traffic[index];
        traffic.bytes[direction] += u64::from(bytes);
        traffic.last = now;
    }

    /// Notes that an awaited frame has arrived. Returns whether it ends the longest wait so far.
    #[inline]
    pub(crate) fn end_wait(&mut self, now: u64) -> bool {
        let since = std::mem::replace(&mut self.last_arrival, now);
        let wait = now.saturating_sub(since);
        if wait < MIN_WAIT_NS {
            return false;
        }
        self.waited += wait;
        let longest = wait > self.longest.1;
        if longest {
            self.longest = (since, wait);
        }
        longest
    }

    /// Blames the longest wait on the frame's sender. If the sender itself waited about as long for a
    /// third rank, blames that rank instead.
    #[cold]
    pub(crate) fn blame(&mut self, header: &Header, [own, sender]: [Rank; 2], members: &[Member]) {
        let theirs = header.flags >> Header::WAIT_SHIFT;
        let inherited = theirs > 0
            && theirs + 1 >= bit_length(self.longest.1)
            && Rank::from(header.blame) != own;
        self.late_rank = if inherited { header.blame.into() } else { sender };
        self.late = members.get(self.late_rank as usize).copied();
    }

    /// The longest wait and the rank that caused it, as a header's `flags` and `blame` fields.
    #[inline]
    pub(crate) fn wait_report(&self) -> (u8, u16) {
        self.late.map_or((0, 0), |_| {
            (bit_length(self.longest.1) << Header::WAIT_SHIFT, self.late_rank as u16)
        })
    }
}

fn bit_length(nanoseconds: u64) -> u8 {
    (u64::BITS - (nanoseconds / 1000).leading_zeros()).min(31) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waited(milliseconds: u64, sender: Rank, (flags, blame): (u8, u16)) -> Timing {
        let mut timing = Timing::default();
        timing.begin(1);
        assert!(!timing.end_wait(1000) && timing.end_wait(1000 + milliseconds * 1_000_000));
        timing.blame(&Header { flags, blame, ..Header::default() }, [0, sender], &[10, 11, 12, 13]);
        timing
    }

    #[test]
    fn blame_passes_through_a_rank_that_waited_as_long_and_stops_at_one_that_was_late_itself() {
        let second = waited(500, 3, (0, 0));
        assert_eq!((second.late, second.waited), (Some(13), 500_000_000));
        assert_eq!(waited(510, 2, second.wait_report()).late, Some(13));
        assert_eq!(waited(5000, 2, second.wait_report()).late, Some(12));
        assert_eq!(
            waited(5, 2, waited(500, 0, (0, 0)).wait_report()).late,
            Some(12),
            "it blames itself"
        );
    }
}
