//! How many long frames a link has in flight, and how they are grouped.
//!
//! A *run* is a series of long frames whose arrival is reported once, with the last write. A run needs
//! one grant, one acknowledgement and usually one memory window, however many frames it has.

use crate::connection::invalid;
use crate::pool::SLOT_BYTES;
use bytemuck::Pod;
use std::io;
use std::time::Duration;

/// The most frames in a run.
pub const MAX_RUN: usize = 8;
/// The most long frames that are announced and not yet written. One message can list them all.
pub const MAX_ANNOUNCED: usize = u64::BITS as usize;
/// What the two programs add to a slot's cycle, in which they read a run and notice completions.
const TURNAROUND: Duration = Duration::from_micros(200);

/// How many frames may have a destination at once, to fill a port of this rate. A destination is in use
/// for two round trips: the grant and the write take one, and the next announcement another.
pub fn frames_in_flight(gigabits: f32, round_trip: Duration) -> usize {
    let bytes = gigabits * 1e9 / 8.0 * (2 * round_trip + TURNAROUND).as_secs_f32();
    (bytes as usize).div_ceil(SLOT_BYTES).clamp(2 * MAX_RUN, MAX_ANNOUNCED)
}

/// The length of the runs of a link that has this many frames to write. The receiver can use no frame
/// before its run has ended, so a short call gets short runs.
pub fn run_length(frames: usize) -> usize {
    (frames / 3).clamp(1, MAX_RUN)
}

/// An announcement or a grant: an item for each frame, and a bit for each that ends its run.
pub struct FrameList<T> {
    items: Vec<T>,
    ends: u64,
}

impl<T: Pod> FrameList<T> {
    pub fn new() -> Self {
        Self { items: Vec::new(), ends: 0 }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn push(&mut self, item: T) {
        self.items.push(item);
    }

    /// Ends the run of the last frame, if there is one.
    pub fn end_run(&mut self) {
        self.ends |= self.len().checked_sub(1).map_or(0, |last| 1 << last);
    }

    /// The two parts of the message.
    pub fn parts(&self) -> [&[u8]; 2] {
        [bytemuck::bytes_of(&self.ends), bytemuck::cast_slice(&self.items)]
    }

    /// Reads a message. Returns each item, and whether it ends a run.
    pub fn read(message: &[u8]) -> io::Result<impl Iterator<Item = (T, bool)>> {
        let (ends, items) = message.split_first_chunk().ok_or_else(|| invalid("an empty list"))?;
        let ends = u64::from_ne_bytes(*ends);
        let count = items.len() / size_of::<T>();
        if count == 0 || ends.checked_shr(count as u32 - 1) != Some(1) {
            return Err(invalid("a list of frames that does not end with a run"));
        }
        let items = items.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
        Ok(items.zip((0..).map(move |index| ends >> index & 1 == 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faster_and_longer_links_have_more_in_flight() {
        let frames = |gigabits, us| frames_in_flight(gigabits, Duration::from_micros(us));
        assert_eq!([frames(0.0, 50), frames(100.0, 10), frames(400.0, 10)], [16, 16, 42]);
        assert_eq!([frames(100.0, 300), frames(800.0, 1000)], [39, 64]);
    }

    #[test]
    fn a_list_is_read_back_only_if_its_last_run_has_ended() {
        let read = |list: &FrameList<u32>| {
            FrameList::<u32>::read(&list.parts().concat()).map(Vec::from_iter).ok()
        };
        let mut list = FrameList::new();
        assert_eq!(read(&list), None);
        [7, 8].into_iter().for_each(|item| list.push(item));
        list.end_run();
        list.push(9);
        assert_eq!(read(&list), None);
        list.end_run();
        assert_eq!(read(&list).unwrap(), [(7, false), (8, true), (9, true)]);
        (0..70).for_each(|item| list.push(item));
        assert_eq!(read(&list), None);
    }
}
