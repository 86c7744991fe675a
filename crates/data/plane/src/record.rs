//! Turns calls into records for the flight recorder.

use crate::{Mode, Ticket};
use allrail_engine::{DirectCall, Finished, Request};
use allrail_telemetry::{Caller, Part, Record, Recorder};
use allrail_types::Error;

/// The record of a call at the time `ended`.
#[inline]
pub fn record(finished: &Finished<'_, Ticket>, ended: u64) -> Record {
    let Finished { call, ticket, timing, .. } = finished;
    Record {
        call: **call,
        group: finished.group,
        epoch: finished.epoch,
        sequence: finished.sequence,
        group_rank: finished.rank,
        group_size: finished.ranks,
        algorithm: finished.algorithm,
        bytes: finished.bytes as u64,
        queued: ticket.queued,
        started: ticket.started,
        began: if timing.began == 0 { ended } else { timing.began.max(ticket.started) },
        ended,
        waited: timing.waited,
        longest: timing.longest,
        late: timing.late,
        rails: timing.traffic.iter().fold(0, |rails, traffic| rails | 1 << traffic.rail),
        failure: finished.error.as_ref().map(Error::kind),
        caller: ticket.caller,
        part: Part::Whole,
    }
}

/// The record of a call that was run directly, from `started` to `ended`.
#[inline]
pub fn direct_record(
    request: &Request<'_>,
    call: DirectCall,
    mode: Mode,
    [started, ended]: [u64; 2],
    caller: Caller,
) -> Record {
    Record {
        call: request.call,
        group: call.group,
        epoch: call.epoch,
        sequence: call.sequence,
        group_rank: call.rank,
        group_size: call.ranks,
        algorithm: call.algorithm,
        bytes: request.memory.bytes() as u64,
        queued: mode == Mode::Queued,
        started,
        began: started,
        ended,
        waited: 0,
        longest: (0, 0),
        late: None,
        rails: call.rails,
        failure: None,
        caller,
        part: Part::Whole,
    }
}

/// Records a finished call. Its traffic on each of the first `traced_rails` rails gets a record too.
#[inline]
pub fn record_finished(
    recorder: &Recorder,
    finished: &Finished<'_, Ticket>,
    ended: u64,
    traced_rails: usize,
) {
    let record = record(finished, ended);
    recorder.push(record);
    for traffic in finished.timing.traffic.iter().filter(|traffic| traffic.rail < traced_rails) {
        let [sent, received] = traffic.bytes;
        let started = traffic.first.max(record.began);
        recorder.push(Record {
            started,
            ended: traffic.last.max(started),
            rails: 1 << traffic.rail,
            bytes: sent + received,
            part: Part::Rail(sent),
            ..record
        });
    }
}
