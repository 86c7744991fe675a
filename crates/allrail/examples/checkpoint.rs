//! Trains weights that are split over the ranks, and resumes from its last checkpoint if it has one.
//!
//! `allrail run -n 4 -- checkpoint FOLDER [STEPS]`

use allrail::{Communicator, Offer, Op};
use std::io::Read;
use std::path::PathBuf;

const WEIGHTS: usize = 1 << 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().ok_or("give a folder")?);
    let steps: u64 = arguments.next().map_or(Ok(100), |steps| steps.parse())?;
    let world = Communicator::from_env()?;
    let offer = Offer::new(folder.join(format!("rank-{}", world.rank())), 16 << 20);
    let mut store = world.open_store(&offer.model("example").format("step, then f32"))?;

    let mut step = [0; 8];
    let mut weights = vec![world.rank() as f32; WEIGHTS];
    store.get_with("latest", |mut shard| {
        shard.read_exact(&mut step)?;
        shard.read_exact(bytemuck::cast_slice_mut(&mut weights))
    })?;
    let first = u64::from_le_bytes(step);
    for step in first + 1..=steps {
        let mut mean = [weights[0]];
        world.all_reduce(&mut mean, Op::Mean)?;
        weights.iter_mut().for_each(|weight| *weight += 0.01 * (1.0 + mean[0] - *weight));
        if step % 10 == 0 {
            // The previous checkpoint stays until this one is complete on every rank.
            store.put_with("latest", 8 + size_of_val(&weights[..]) as u64, |out| {
                out.write_all(&step.to_le_bytes())?;
                out.write_all(bytemuck::cast_slice(&weights))
            })?;
        }
    }
    println!("from step {first} to {steps}: the weights are {}", weights[0]);
    store.close()?;
    Ok(world.close()?)
}
