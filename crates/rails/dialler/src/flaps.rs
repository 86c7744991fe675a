//! Remembers the paths whose links keep breaking, such as one that drops only long packets.

use std::collections::HashMap;
use std::time::Duration;
use tokio::time::Instant;

/// A link that lasts this long resets its path's count of flaps.
pub const PROBATION: Duration = Duration::from_secs(5);
/// This many flaps in a row may be chance, and cause no pause.
const TOLERATED_FLAPS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// A path that has carried data does no harm, so its pause stops growing at 1.28 s.
const MAX_FLAPS_WITH_DATA: u32 = TOLERATED_FLAPS + 9;

/// By path: its flaps (short-lived links) in a row, and when it last got or lost a link.
#[derive(Default)]
pub struct Flaps(HashMap<u16, (u32, Instant)>);

impl Flaps {
    /// Notes that the path has a link. Returns whether it is still trusted.
    pub fn up(&mut self, path: u16, now: Instant) -> bool {
        let (count, changed) = self.0.entry(path).or_insert((0, now));
        *changed = now;
        *count <= TOLERATED_FLAPS
    }

    /// Notes that the path has lost its link.
    pub fn down(&mut self, path: u16, has_carried_data: bool, now: Instant) {
        if let Some((count, changed)) = self.0.get_mut(&path) {
            *count = if now - *changed < PROBATION { count.saturating_add(1) } else { 0 };
            *count = if has_carried_data { MAX_FLAPS_WITH_DATA.min(*count) } else { *count };
            *changed = now;
        }
    }

    /// When a path with no link may next be dialled, or `None` for no pause. The pause is at most
    /// `longest`.
    pub fn due(&self, path: u16, longest: Duration) -> Option<Instant> {
        let &(count, changed) = self.0.get(&path)?;
        let pause = FIRST_PAUSE * (1 << count.checked_sub(TOLERATED_FLAPS + 1)?.min(16));
        Some(changed + pause.min(longest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_until_a_link_lasts_but_little_if_links_carry_data() {
        let mut flaps = Flaps::default();
        let now = Instant::now();
        let mut flap = |has_carried_data| {
            let is_trusted = flaps.up(7, now);
            flaps.down(7, has_carried_data, now);
            (is_trusted, flaps.due(7, PROBATION).map(|due| (due - now).as_millis()))
        };
        let first = [(); 5].map(|()| flap(false));
        assert_eq!(first[2..], [(true, None), (true, Some(5)), (false, Some(10))]);
        assert_eq!([(); 20].map(|()| flap(false))[19], (false, Some(5000)));
        assert_eq!(flap(true), (false, Some(1280)));
        flaps.up(7, now);
        flaps.down(7, false, now + PROBATION);
        assert!(flaps.due(7, PROBATION).is_none() && flaps.up(7, now + PROBATION));
    }
}
