//! Runs one rank of two jobs. The second job exports its spans to the endpoint in the first
//! argument. The jobs take turns, and rank 0 prints the microseconds per 1 MiB all-reduce in each.
#![allow(unsafe_code)]

use allrail::{Communicator, Op, Result, Settings};
use std::time::Instant;

fn main() -> Result<()> {
    let [_, endpoint, second, rounds, calls] = &Vec::from_iter(std::env::args())[..] else {
        panic!("four arguments")
    };
    let [rounds, calls] = [rounds, calls].map(|number| number.parse::<u32>().unwrap());
    // SAFETY: allrail's threads do not read the environment, and there are no others.
    let set = |value: &str| unsafe { std::env::set_var("OTEL_EXPORTER_OTLP_ENDPOINT", value) };
    set("");
    let plain = Communicator::from_env()?;
    set(endpoint);
    let exported = Communicator::connect(Settings::new().coordinator(second).standalone(false))?;
    let input = vec![1f32; 1 << 18];
    let mut output = vec![0f32; 1 << 18];
    for _ in 0..rounds {
        for world in [&plain, &exported] {
            let start = Instant::now();
            (0..calls).try_for_each(|_| world.all_reduce_into(&input, &mut output, Op::Sum))?;
            if world.rank() == 0 {
                println!("{}", start.elapsed().as_secs_f64() * 1e6 / f64::from(calls));
            }
            // Let the export finish, so that its cost is not charged to the other job.
            std::thread::sleep(std::time::Duration::from_millis(110));
            world.barrier()?;
        }
    }
    Ok(())
}
