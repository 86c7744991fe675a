//! The data plane's part of a rank's report: its unfinished calls, groups and rails.

use crate::record::record;
use crate::{DataPlane, Ticket};
use allrail_engine::{Engine, Unfinished};
use allrail_proto::{BlockedMessage, GroupReport, PendingCall, RailReport, RankReport};
use allrail_telemetry::{Part, Record, Recorder, nanoseconds};
use parking_lot::MutexGuard;
use std::time::Duration;

/// A call is recorded as stuck after this long, and again whenever its age has doubled.
const STUCK_NS: u64 = 1_000_000_000;
/// The most unfinished calls in a report, or recorded as stuck at once. Collectives come first.
const MAX_PENDING: usize = 64;
const MAX_GROUPS: usize = 4096;
/// How long to wait for the engine. A driver unlocks it every 100 µs, unless a custom reduction is
/// slow.
const LOCK_LIMIT: Duration = Duration::from_millis(5);

impl DataPlane {
    /// This member's flight recorder.
    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    fn try_lock_engine(&self) -> Option<MutexGuard<'_, Engine<Ticket>>> {
        self.engine.try_lock_for(LOCK_LIMIT)
    }

    /// Records the calls that are stuck. Returns the age of the oldest call whose stall has not been
    /// logged.
    pub fn mark_stuck(&self) -> Duration {
        let now = nanoseconds();
        let mut oldest = 0;
        let mut recorded = 0;
        let visit = |Unfinished { call, peers, tag, .. }: Unfinished<'_, Ticket>| {
            let mut record = record(&call, now);
            let ticket = call.ticket;
            let age = now.saturating_sub(record.began);
            if tag.is_some() && !is_awaited(ticket) {
                return;
            }
            oldest = oldest.max(if ticket.logged { 0 } else { age });
            if age >= ticket.stuck_after.max(STUCK_NS)
                && recorded < MAX_PENDING
                && self.recorder.is_exported()
            {
                ticket.stuck_after = 2 * age;
                recorded += 1;
                let since = call.timing.last_arrival.clamp(record.began, now);
                record.late = peers.first().copied();
                record.longest = (since, now - since);
                self.recorder.push(Record {
                    part: Part::Stuck,
                    waited: record.waited + now - since,
                    ..record
                });
            }
        };
        if let Some(mut engine) = self.try_lock_engine().filter(|engine| engine.is_busy()) {
            engine.unfinished(visit);
        }
        Duration::from_nanos(oldest)
    }

    /// Adds this member's groups, calls and rails to `report`. Returns false if the engine stays
    /// locked. With `logging`, the stalled calls count as logged from then on.
    pub fn fill_report(&self, report: &mut RankReport, logging: bool) -> bool {
        let Some(mut engine) = self.try_lock_engine() else { return false };
        let now = nanoseconds();
        engine.unfinished(|Unfinished { call, members, peers, tag }| {
            let age = now.saturating_sub(call.timing.began.max(call.ticket.started));
            if report.pending.len() < MAX_PENDING {
                report.pending.push(PendingCall {
                    group: call.group.to_string(),
                    sequence: call.sequence,
                    operation: call.call.operation.to_string(),
                    bytes: call.bytes as u64,
                    seconds: age as f64 / 1e9,
                    members: if tag.is_none() { members.into() } else { Vec::new() },
                    needs: peers,
                    tag,
                    barrier: None,
                    awaited: is_awaited(call.ticket),
                    logged: call.ticket.logged,
                });
            }
            call.ticket.logged |= logging && age >= STUCK_NS;
        });
        report.groups.extend(engine.progress().take(MAX_GROUPS).map(|progress| GroupReport {
            group: progress.group.to_string(),
            made: progress.made,
            finished: progress.finished,
        }));
        for ((rail, name), losses) in
            self.rail_names.iter().enumerate().zip(self.losses.lock().iter())
        {
            let [sent_bytes, received_bytes] = engine.totals(rail);
            let links = engine.links();
            report.rails.push(RailReport {
                name: name.clone(),
                links: links.filter(|link| link.1 == rail).count() as u32,
                lost: losses.peers.iter().copied().filter(|&peer| !engine.has_left(peer)).collect(),
                losses: losses.count,
                sent_bytes,
                received_bytes,
                ..RailReport::default()
            });
        }
        report.sending_to = engine.sending_to().collect();
        report.crowded_out.extend(engine.blocked_messages().take(MAX_PENDING).map(|message| {
            BlockedMessage {
                sender: message.sender,
                group: message.group.to_string(),
                tag: message.tag,
                bytes: message.bytes as u64,
            }
        }));
        engine.health().inspect(|error| report.set_failure(error));
        report.left = (0..report.world_size)
            .filter(|&member| engine.has_left(member) || engine.is_vacant(member))
            .collect();
        true
    }
}

fn is_awaited(ticket: &Ticket) -> bool {
    !ticket.queued || ticket.waiter.as_ref().is_some_and(|waiter| waiter.signal().is_awaited())
}
