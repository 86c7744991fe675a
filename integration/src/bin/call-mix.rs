//! Runs one rank that makes small all-reduces of 200 sizes and types through the public API. Rank 0
//! prints what cycling through them costs beside repeating each, and what queueing them costs.
//! Given a number, it only makes that many all-reduces of 8 bytes, for counting their instructions.

use allrail::{Communicator, Element, Group, Op, Result};
use std::time::Instant;

const SIZES: usize = 40;
const REPEATS: usize = 500;
const ROUNDS: usize = 21;

/// Makes one call, which is queued if the argument says so.
type Call<'a> = Box<dyn FnMut(bool) -> Result<()> + 'a>;

fn calls_of<T: Element + Default>(world: &Group) -> impl Iterator<Item = Call<'_>> {
    (1..=SIZES).map(move |count| -> Call<'_> {
        let mut values = vec![T::default(); count];
        Box::new(move |queued| match queued {
            true => {
                values = world.queue().all_reduce(std::mem::take(&mut values), Op::Sum)?.wait()?;
                Ok(())
            }
            false => world.all_reduce(&mut values, Op::Sum),
        })
    })
}

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    if let Some(calls) = std::env::args().nth(1) {
        let mut values = [0f32; 2];
        return (0..calls.parse().unwrap())
            .try_for_each(|_| world.all_reduce(&mut values, Op::Sum));
    }
    let mut calls: Vec<_> = (calls_of::<f32>(&world).chain(calls_of::<f64>(&world)))
        .chain(calls_of::<i32>(&world).chain(calls_of::<i64>(&world)).chain(calls_of::<u8>(&world)))
        .collect();
    let total = calls.len() * REPEATS;
    let mut microseconds = |cycles: usize, queued: bool| -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        for _ in 0..cycles {
            for call in &mut calls {
                (0..REPEATS / cycles).try_for_each(|_| call(queued))?;
            }
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / total as f64)
    };
    let mut columns = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        let repeated = microseconds(1, false)?;
        columns[0].push(repeated);
        columns[1].push(microseconds(REPEATS, false)? / repeated);
        columns[2].push(microseconds(1, true)? / repeated);
    }
    let [repeated, cycling, queued] =
        columns.map(|mut values| *values.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    if world.rank() == 0 {
        println!(
            "A repeated, blocking all-reduce of 1 to {SIZES} elements takes {repeated:.2} µs."
        );
        println!("Cycling takes {cycling:.2} times as long, and queueing {queued:.2} times.");
    }
    Ok(())
}
