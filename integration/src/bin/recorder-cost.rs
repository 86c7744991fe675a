//! Times the flight recorder's work for one call: reading the clock twice, and storing the record.

use allrail_telemetry::{Part, Record, Recorder, nanoseconds};
use allrail_types::{Algorithm, Call, DType, GroupId, Operation};
use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

const CALLS: u64 = 2_000_000;
const LIMIT_NS: f64 = 100.0;

fn main() -> ExitCode {
    let recorder = Recorder::new();
    let call = Call::new(Operation::AllReduce, DType::F32, 2);
    let mut rounds = [0.0; 9].map(|_: f64| {
        let start = Instant::now();
        for sequence in 0..CALLS {
            let started = nanoseconds();
            let caller = recorder.caller();
            black_box(&recorder).push(Record {
                call: black_box(call),
                epoch: 1,
                group: GroupId::WORLD,
                sequence,
                group_rank: 0,
                group_size: 2,
                algorithm: Algorithm::Ring,
                bytes: 8,
                queued: false,
                started,
                began: started,
                ended: nanoseconds(),
                waited: 0,
                longest: (0, 0),
                late: None,
                rails: 1,
                failure: None,
                caller,
                part: Part::Whole,
            });
        }
        start.elapsed().as_nanos() as f64 / CALLS as f64
    });
    rounds.sort_by(f64::total_cmp);
    println!("The recorder takes {:.0} ns a call; the limit is {LIMIT_NS}.", rounds[4]);
    u8::from(rounds[4] > LIMIT_NS).into()
}
