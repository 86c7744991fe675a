//! Decides whether one link is silent. The channel's monitor decides what to do about that.

use allrail_rail::Health;
use allrail_types::Timeout;
use std::time::Duration;

/// The most that measurements can stretch a link's timeout to.
const LONGEST_LIMIT: Duration = Duration::from_secs(30);
/// A channel's only link is pinged less and less often, but at least this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Slack that is not renewed shrinks to about a third in this time.
const SLACK_MEMORY: Duration = Duration::from_secs(30);

/// What the watchdog needs to know of its link at one tick.
pub struct Observation {
    /// The time that all ticks have counted, and the time since the last tick.
    pub now: Duration,
    pub elapsed: Duration,
    pub timeout: Timeout,
    /// Whether there is any reason to expect an answer.
    pub is_watched: bool,
    /// Whether frames are in flight, and none has been delivered since the last tick.
    pub is_stuck: bool,
    /// Whether a ping is due, but has not been given to the rail yet.
    pub is_ping_unsent: bool,
    pub is_relayed: bool,
    /// Whether the link is its channel's only one.
    pub is_alone: bool,
}

#[derive(Default)]
pub struct Watchdog {
    /// Whether bytes have arrived since the last tick.
    pub heard: bool,
    /// How long the peer has not answered, and the value of that at which to ping next.
    unanswered: Duration,
    ping_at: Duration,
    /// While a ping is unanswered, how long there has been no sign of life.
    silence: Option<Duration>,
    /// If the peer has reported that it cannot get through, how long nothing has arrived since.
    doubt: Option<Duration>,
    /// The rail's report that later ones are compared with.
    health: Option<Health>,
    /// The rail's report since the last tick.
    fresh: Option<Health>,
    /// Whether `health` was taken during the present silence.
    is_recent: bool,
    /// What slow answers and false alarms have added to the timeout.
    slack: Duration,
    limit: Duration,
    /// When the link last showed that it works.
    pub alive_at: Duration,
    first_answer_at: Option<Duration>,
    /// Whether the last tick showed that data is getting through.
    pub is_flowing: bool,
    pub is_silent: bool,
    is_restarted: bool,
}

impl Watchdog {
    /// The watchdog for a link that replaces this one. The path works after all, so a silence may
    /// have been a false alarm, and the new link gets a longer timeout.
    pub fn successor(&self) -> Self {
        Self { slack: if self.is_silent { 2 * self.limit } else { self.slack }, ..Self::default() }
    }

    /// Whether the link's health should be fetched from the rail before the next tick.
    pub fn wants_health(&self) -> bool {
        self.health.is_some() && self.silence.is_some()
    }

    pub fn observe(&mut self, health: Health) {
        self.health.get_or_insert(health);
        self.fresh = Some(health);
    }

    /// The peer cannot get through, so the link counts as silent unless something comes soon.
    pub fn doubt(&mut self) {
        self.heard = false;
        self.doubt.get_or_insert_default();
    }

    /// The silence after which the link counts as silent, as measurements have stretched it.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_silent || self.doubt.is_some()
    }

    /// Whether the watchdog is waiting for a sign of life.
    pub fn is_waiting(&self) -> bool {
        self.silence.is_some() || self.doubt.is_some()
    }

    /// Counts any silence from zero again, because this link was not its cause.
    pub fn restart(&mut self) {
        self.silence = self.silence.map(|_| Duration::ZERO);
        self.is_restarted = true;
    }

    /// Whether `other` has worked while this link has been silent.
    pub fn is_worse_than(&self, other: &Self, now: Duration) -> bool {
        self.is_overdue() && !other.is_in_doubt() && now - other.alive_at <= self.limit / 2
    }

    /// Lets time pass. Returns whether to ping the peer.
    pub fn tick(&mut self, observation: &Observation) -> bool {
        let Observation { now, elapsed, .. } = *observation;
        let heard = std::mem::take(&mut self.heard);
        let fresh = self.fresh.take();
        // Incoming bytes do not show that outgoing ones arrive, so prefer the rail's acknowledgements.
        let has_acknowledgements = self.health.is_some() && !observation.is_relayed;
        let is_answered = heard && !(has_acknowledgements && observation.is_stuck);
        self.slack =
            self.slack.saturating_sub(self.slack.mul_f32(elapsed.div_duration_f32(SLACK_MEMORY)));
        self.doubt = self.doubt.filter(|_| !heard).map(|doubt| doubt + elapsed);
        self.is_flowing = false;
        self.set_limit(observation.timeout);
        let mut pings = false;
        if is_answered {
            if let Some(silence) = self.silence.filter(|_| !has_acknowledgements) {
                let answer_time = silence.saturating_sub(self.limit / 4);
                self.slack = self.slack.max((3 * answer_time).min(2 * self.limit));
            }
            // A relayed link that is still heard after a whole timeout has passed more than a handshake.
            let first_answer_at = *self.first_answer_at.get_or_insert(now);
            self.is_flowing = observation.is_relayed && now - first_answer_at >= self.limit;
            self.alive_at = now;
            self.reset();
        } else if self.silence.is_some() {
            self.unanswered += elapsed;
            if !observation.is_ping_unsent {
                self.count_silence(observation, fresh, has_acknowledgements);
            }
        } else if observation.is_watched {
            self.unanswered += elapsed;
            pings = self.unanswered >= self.ping_at.max(self.limit / 4);
        } else {
            self.reset();
        }
        if pings {
            let is_first = self.ping_at.is_zero();
            self.silence = Some(if is_first { self.limit / 4 } else { Duration::ZERO });
            self.is_recent = false;
            let pause = if observation.is_alone {
                self.unanswered.min(LONGEST_PAUSE)
            } else {
                self.limit / 4
            };
            self.ping_at = self.unanswered + pause;
        }
        // Only a sign of life ends a silence, and not a limit that has grown.
        let has_lived =
            std::mem::take(&mut self.is_restarted) || self.alive_at == now || !self.is_waiting();
        self.is_silent = (self.is_silent && !has_lived) || self.is_overdue();
        pings
    }

    fn is_overdue(&self) -> bool {
        self.silence.is_some_and(|silence| silence >= self.limit)
            || self.doubt.is_some_and(|doubt| doubt >= self.limit / 4)
    }

    fn reset(&mut self) {
        self.unanswered = Duration::ZERO;
        self.ping_at = Duration::ZERO;
        self.silence = None;
    }

    fn count_silence(&mut self, observation: &Observation, fresh: Option<Health>, is_direct: bool) {
        self.silence = self.silence.map(|silence| silence + observation.elapsed);
        let Some((before, health)) = self.health.zip(fresh) else { return };
        let has_moved = health.acknowledged != before.acknowledged;
        let was_recent = std::mem::replace(&mut self.is_recent, true);
        // Retransmissions during a silence must not stretch the timeout, as those on a lossy link do.
        if has_moved || !was_recent {
            self.health = Some(health);
            self.set_limit(observation.timeout);
        }
        if is_direct && !health.is_waiting {
            // The peer's kernel has acknowledged everything, so it is the peer's program that is slow.
            self.silence = None;
            self.is_flowing = true;
        } else if has_moved && health.is_waiting {
            self.silence = self.silence.map(|silence| silence.min(health.since_acknowledgement));
            self.is_flowing = was_recent;
        }
        if self.is_flowing {
            self.alive_at = observation.now;
        }
    }

    fn set_limit(&mut self, timeout: Timeout) {
        let measured = self.health.map_or(Duration::ZERO, |health| health.recovery_time);
        self.limit = match timeout.is_explicit {
            true => timeout.time,
            false => (timeout.time.max(measured) + self.slack).min(LONGEST_LIMIT),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(20);
    const DEFAULT: Timeout = Timeout::by_default(Duration::from_millis(700));

    /// A channel's only link, whose frames are not being delivered.
    fn stuck(now: Duration, timeout: Timeout, is_relayed: bool) -> Observation {
        Observation {
            now,
            elapsed: TICK,
            timeout,
            is_watched: true,
            is_stuck: true,
            is_ping_unsent: false,
            is_relayed,
            is_alone: true,
        }
    }

    /// After how many milliseconds a link with a backlog is silent, if that is within a minute. Its peer's
    /// program never answers, and `health` is what its rail says at each time.
    fn silent_after(timeout: Timeout, health: impl Fn(Duration) -> Option<Health>) -> Option<u128> {
        let mut watchdog = Watchdog::default();
        let is_silent = |&now: &Duration| {
            health(now).into_iter().for_each(|health| watchdog.observe(health));
            watchdog.tick(&stuck(now, timeout, false));
            watchdog.is_silent
        };
        (1..3000).map(|ticks| TICK * ticks).find(is_silent).map(|time| time.as_millis())
    }

    #[test]
    fn a_dead_link_is_silent_after_the_timeout_or_its_own_recovery_time() {
        let dead = |recovery_ms| {
            move |now| {
                let recovery_time = Duration::from_millis(recovery_ms);
                let since_acknowledgement = now;
                Some(Health {
                    is_waiting: true,
                    recovery_time,
                    since_acknowledgement,
                    ..Health::default()
                })
            }
        };
        assert_eq!(silent_after(DEFAULT, |_| None), Some(720));
        assert_eq!(silent_after(DEFAULT, dead(600)), Some(720));
        assert_eq!(silent_after(DEFAULT, dead(5000)), Some(5020));
        assert_eq!(silent_after(Timeout::explicit(DEFAULT.time), dead(5000)), Some(720));
    }

    #[test]
    fn a_relayed_link_shows_progress_once_it_has_been_heard_for_a_whole_timeout() {
        let flowing_after = |is_relayed| {
            let mut watchdog = Watchdog::default();
            (0..100).map(|ticks| TICK * ticks).find(|&now| {
                watchdog.heard = true;
                watchdog.tick(&stuck(now, DEFAULT, is_relayed));
                watchdog.is_flowing
            })
        };
        assert_eq!([true, false].map(flowing_after), [Some(DEFAULT.time), None]);
    }

    #[test]
    fn a_link_is_never_silent_while_the_peers_kernel_acknowledges() {
        let trickling = |now: Duration| {
            let acknowledged = now.as_millis() / 500;
            let since = now.as_millis() % 500;
            Some(Health {
                acknowledged: acknowledged as u64,
                since_acknowledgement: Duration::from_millis(since as u64),
                is_waiting: true,
                ..Health::default()
            })
        };
        assert_eq!(silent_after(DEFAULT, trickling), None);
        // All has arrived at a process that is stopped.
        assert_eq!(silent_after(DEFAULT, |_| Some(Health::default())), None);
    }
}
