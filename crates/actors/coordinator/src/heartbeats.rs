//! What the coordinator learns from heartbeats, and how it answers them.

use allrail_actor::SILENCE_WARNING;
use allrail_grpc::RoundTrip;
use allrail_proto::coordinator_message::Body;
use allrail_proto::{Echo, Heartbeat};
use allrail_types::Member;
use std::time::Duration;

/// The most silent members that an answer names.
const MAX_SILENT: usize = 256;

/// What heartbeats have shown about one member.
#[derive(Clone, Copy, Debug, Default)]
pub struct Liveness {
    /// When the member's latest message came.
    pub heard: Duration,
    /// The round trip to the coordinator, as the member has measured it.
    pub round_trip: Duration,
}

/// What every answer to a heartbeat says: the longest round trip, and the silent members.
#[derive(Default)]
pub struct Summary {
    round_trip: Duration,
    pub silent: Vec<Member>,
    /// Whether `silent` lists the members on the coordinator's host, which hears no other host.
    is_cut_off: bool,
}

impl Summary {
    pub fn of(members: impl Iterator<Item = (Member, Liveness)>, now: Duration) -> Self {
        let mut this = Self::default();
        for (member, Liveness { heard, round_trip }) in members {
            this.round_trip = this.round_trip.max(round_trip);
            if now - heard >= SILENCE_WARNING && this.silent.len() < MAX_SILENT {
                this.silent.push(member);
            }
        }
        this
    }

    /// Lists the `local` members as silent instead, since their host is the one that is cut off.
    pub fn cut_off(&mut self, local: impl IntoIterator<Item = Member>) {
        self.silent = local.into_iter().take(MAX_SILENT).collect();
        self.is_cut_off = true;
    }

    /// Records a heartbeat of `member`, and returns the answer.
    pub fn answer(
        &mut self,
        member: Member,
        liveness: &mut Liveness,
        heartbeat: Heartbeat,
    ) -> Body {
        liveness.round_trip =
            Duration::from_micros(heartbeat.round_trip_us).min(RoundTrip::LONGEST);
        self.round_trip = self.round_trip.max(liveness.round_trip);
        self.silent.retain(|&other| self.is_cut_off || other != member);
        Body::Echo(Echo {
            sent_us: heartbeat.sent_us,
            round_trip_us: self.round_trip.as_micros() as u64,
            silent: self.silent.clone(),
        })
    }
}
