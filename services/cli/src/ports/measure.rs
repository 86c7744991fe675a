//! Times messages and an all-reduce between two ranks, and checks every word that they carry.
//!
//! Rank 0 keeps the time, and tells rank 1 the size of each trial. A size of zero ends a series.

use allrail::{Communicator, Group, Op};
use std::time::{Duration, Instant};

/// The first trial is short, since a port may be as slow as 1 Mbit/s.
const FIRST_WORDS: usize = 1 << 10;
const MAX_WORDS: usize = 4 << 20;
/// Trials grow until one takes this long. Then that size is repeated.
const TRIAL_TIME: Duration = Duration::from_millis(100);
const TRIALS: usize = 5;
const PINGS: usize = 200;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Memory for the longest trial.
pub fn buffer(world: &Communicator, is_registered: bool) -> Outcome<Box<dyn AsMut<[u64]>>> {
    Ok(if is_registered {
        Box::new(world.allocate(MAX_WORDS)?)
    } else {
        Box::new(vec![0; MAX_WORDS])
    })
}

/// The word at `index` in this trial. It depends on both, so that a misplaced or stale piece shows.
fn word(trial: u64, index: usize) -> u64 {
    (trial << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn fill(words: &mut [u64], value: impl Fn(usize) -> u64) {
    words.iter_mut().enumerate().for_each(|(index, word)| *word = value(index));
}

fn count_wrong(words: &[u64], value: impl Fn(usize) -> u64) -> usize {
    words.iter().enumerate().filter(|&(index, &word)| word != value(index)).count()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

/// One rank's side of the trials with the other.
struct Trials<'a> {
    link: &'a Group,
    tag: u64,
    wrong_words: usize,
}

impl Trials<'_> {
    /// Sends `own` from rank 0 to rank 1, and back. Returns that number on both.
    fn echo(&self, own: usize) -> allrail::Result<usize> {
        let mut number = [own as u64];
        if self.link.rank() == 0 {
            self.link.send(&number, 1, self.tag)?;
            self.link.receive(&mut number, 1, self.tag)?;
        } else {
            self.link.receive(&mut number, 0, self.tag)?;
            self.link.send(&number, 0, self.tag)?;
        }
        Ok(number[0] as usize)
    }

    fn latency(&self) -> allrail::Result<Duration> {
        // The first echo also opens the link.
        self.echo(1)?;
        let began = Instant::now();
        let mut times = Vec::new();
        loop {
            let goes_on =
                times.len() < TRIALS || (times.len() < PINGS && began.elapsed() < TRIAL_TIME);
            let sent = Instant::now();
            if self.echo(goes_on.into())? == 0 {
                return Ok(median(times) / 2);
            }
            times.push(sent.elapsed());
        }
    }

    /// The Gbit/s of `transfer`. In each trial, a rank that `gives` starts with the trial's words, and
    /// each must end with them times `factor`.
    fn rate(
        &mut self,
        buffer: &mut [u64],
        (gives, factor): (bool, u64),
        transfer: impl Fn(&mut [u64]) -> allrail::Result<()>,
    ) -> Outcome<f64> {
        let latency = self.latency()?;
        let mut size = FIRST_WORDS;
        let mut times = Vec::new();
        for trial in 1.. {
            let announced = self.echo(if times.len() < TRIALS { size } else { 0 })?;
            let words =
                buffer.get_mut(..announced).ok_or("rank 0 has asked for too long a trial")?;
            if words.is_empty() {
                break;
            }
            fill(words, |index| if gives { word(trial, index) } else { 0 });
            self.echo(1)?;
            let began = Instant::now();
            transfer(words)?;
            // The answer shows that rank 1 has finished too.
            self.echo(1)?;
            let time = began.elapsed();
            self.wrong_words += count_wrong(words, |index| word(trial, index).wrapping_mul(factor));
            if time < TRIAL_TIME.max(20 * latency) && size < MAX_WORDS {
                size *= 4;
                times.clear();
            } else {
                times.push(time.saturating_sub(2 * latency).max(time / 2));
            }
        }
        Ok(64.0 * size as f64 / 1e9 / median(times).as_secs_f64())
    }

    fn verdict<T>(&self, figures: T) -> Outcome<T> {
        match self.wrong_words {
            0 => Ok(figures),
            count => Err(format!("{count} words of 8 bytes were wrong").into()),
        }
    }
}

/// Measures the port that `link` is pinned to. Returns its latency, and its rates from and to rank 0.
pub fn port(link: &Group, tag: u64, buffer: &mut [u64]) -> Outcome<String> {
    let mut trials = Trials { link, tag, wrong_words: 0 };
    let latency_us = trials.latency()?.as_secs_f64() * 1e6;
    let mut gigabits = [0.0; 2];
    for (sender, rate) in gigabits.iter_mut().enumerate() {
        let sends = link.rank() == sender;
        *rate = trials.rate(buffer, (sends, 1), |words| match sends {
            true => link.send(words, 1 - sender, tag),
            false => link.receive(words, sender, tag).map(drop),
        })?;
    }
    let [out, back] = gigabits;
    trials.verdict(format!("{latency_us:12.1} {out:14.3} {back:14.3}"))
}

/// Measures an all-reduce, and returns its rate.
pub fn all_reduce(world: &Group) -> Outcome<String> {
    let mut trials = Trials { link: world, tag: u64::MAX, wrong_words: 0 };
    let gigabits = trials
        .rate(&mut vec![0; MAX_WORDS], (true, 2), |words| world.all_reduce(words, Op::Sum))?;
    trials.verdict(format!("{gigabits:.3} Gbit/s each way"))
}
