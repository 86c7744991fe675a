//! Fits a linear model in a job whose members come and go, and prints each step that it applies.
//!
//! `allrail run -n 4 --min-size 2 -- elastic [STEPS]`

use allrail::{Elastic, Op, Settings};

const FEATURES: usize = 1024;
const BATCH: usize = 24;

/// The features of one sample, whose label is their sum.
fn sample(number: usize) -> impl Iterator<Item = f32> {
    (1..=FEATURES).map(move |feature| ((number * feature) as f32).sin())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut job = Elastic::join(Settings::new())?;
    job.stop_after(std::env::args().nth(1).map_or(Ok(1000), |steps| steps.parse())?);
    let mut weights = vec![0f32; FEATURES];
    let mut applied = [0u64];

    while let Some(step) = job.next_step(|state| {
        state.share("weights", &mut weights)?;
        state.share("applied", &mut applied)
    })? {
        // A step's batch does not depend on the number of members. Each takes a share of it.
        let first = step.number() as usize * BATCH;
        // One more element counts the samples.
        let mut gradient = vec![0f32; FEATURES + 1];
        for number in (first..first + BATCH).skip(step.rank()).step_by(step.size()) {
            let error: f32 =
                sample(number).zip(&weights).map(|(x, weight)| x * (weight - 1.0)).sum();
            gradient.iter_mut().zip(sample(number)).for_each(|(slope, x)| *slope += error * x);
            gradient[FEATURES] += 1.0;
        }
        let outcome = step.all_reduce(&mut gradient, Op::Sum);
        if job.commit(outcome.is_ok())? {
            assert_eq!(gradient[FEATURES], BATCH as f32, "every sample counts once");
            weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= 1e-4 * slope);
            applied[0] += 1;
            let digest = weights
                .iter()
                .fold(0u64, |sum, weight| sum.rotate_left(7) ^ u64::from(weight.to_bits()));
            println!(
                "step {} on {} members: {} applied, weights {digest:016x}",
                step.number(),
                step.size(),
                applied[0]
            );
        }
    }
    Ok(job.close()?)
}
