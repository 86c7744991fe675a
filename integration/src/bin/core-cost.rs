//! Measures what an all-reduce costs one rank, with a peer and rails that cost nothing: its processor
//! time, the share of that under the engine's lock, and what a second thread gains.

use allrail::unstable::{Rail, admit, is_engine_locked};
use allrail::{Communicator, Op, RailThreads, Transport};
use allrail_integration::{Job, Mirror};
use rustix::time::{ClockId, clock_gettime};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const VALUES: usize = 64 << 20;
const CALLS: usize = 12;
const ROUNDS: usize = 9;
const GIB: f64 = (CALLS * 4 * VALUES) as f64 / (1u64 << 30) as f64;
const SAMPLE_PERIOD: Duration = Duration::from_micros(200);
const MOST_SERIAL: f64 = 0.05;
const LEAST_GAIN: f64 = 1.6;

struct SetUp {
    name: &'static str,
    rails: usize,
    workers: usize,
    /// In a job of dozens of ranks, a peer's credit is too little for long pieces. They then go by
    /// rendezvous, which takes two more frames.
    has_credit: bool,
}

/// A lone rail with no worker is driven by the caller.
const SET_UPS: [SetUp; 5] = [
    SetUp { name: "the calling thread", rails: 1, workers: 0, has_credit: true },
    SetUp { name: "a rail's thread and a worker", rails: 1, workers: 1, has_credit: true },
    SetUp { name: "the same, by rendezvous", rails: 1, workers: 1, has_credit: false },
    SetUp { name: "two rails' threads", rails: 2, workers: 0, has_credit: true },
    SetUp { name: "the same, by rendezvous", rails: 2, workers: 0, has_credit: false },
];

/// A job of two ranks, of which only the first will make calls.
fn connect(&SetUp { rails, workers, has_credit, .. }: &SetUp) -> (Job, Vec<Communicator>) {
    let job = Job::new(2).over(Transport::Tcp);
    let ranks = job.each(|_, settings| {
        let mirror =
            |rail| Box::new(Mirror::open(format!("mirror{rail}")).unwrap()) as Box<dyn Rail>;
        let settings = settings.rail_threads(RailThreads::On).workers(workers).records("off");
        let settings = if has_credit { settings } else { settings.memory(256 << 10) };
        admit(settings, (0..rails).map(mirror).collect()).unwrap().connect().unwrap()
    });
    (job, ranks)
}

fn processor_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap().as_secs_f64()
}

/// The seconds that `work` takes on the clock, and on processors.
fn time(work: impl FnOnce()) -> [f64; 2] {
    let began = Instant::now();
    let used = processor_seconds();
    work();
    [began.elapsed().as_secs_f64(), processor_seconds() - used]
}

fn all_reduce(world: &Communicator, values: &mut [f32]) -> [f64; 2] {
    values.fill(0.0);
    let times = time(|| (0..CALLS).for_each(|_| world.all_reduce(values, Op::Sum).unwrap()));
    // The mirror adds one to the half that this rank reduces, and sends ones for the other half.
    let count = |wanted| values.iter().filter(|&&value| value == wanted).count();
    assert_eq!([count(CALLS as f32), count(1.0)], [VALUES / 2; 2]);
    times
}

/// The share of the time in which the engine is locked, going by samples.
fn locked_share(world: &Communicator, values: &mut [f32]) -> f64 {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut counts = [0.0; 2];
            while !is_done.load(Relaxed) {
                std::thread::sleep(SAMPLE_PERIOD);
                counts[usize::from(is_engine_locked(world))] += 1.0;
            }
            counts[1] / (counts[0] + counts[1])
        });
        (0..2 * CALLS).for_each(|_| world.all_reduce(values, Op::Sum).unwrap());
        is_done.store(true, Relaxed);
        sampler.join().unwrap()
    })
}

/// The seconds that these threads take for a plain pass over the same memory, with no library.
fn plain_loop(values: &mut [f32], threads: usize) -> f64 {
    let pass = |part: &mut [f32]| {
        for _ in 0..CALLS {
            std::hint::black_box(&mut *part).iter_mut().for_each(|value| *value += 1.0);
        }
    };
    let parts = values.chunks_mut(VALUES / threads);
    time(|| std::thread::scope(|scope| parts.for_each(|part| _ = scope.spawn(|| pass(part)))))[0]
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    let jobs = SET_UPS.each_ref().map(connect);
    let mut values = vec![0f32; VALUES];
    let mut plain = Vec::new();
    let round = |_| {
        plain.push([1, 2].map(|threads| plain_loop(&mut values, threads)));
        jobs.each_ref().map(|(_, ranks)| {
            let [clock, processor] = all_reduce(&ranks[0], &mut values);
            [clock, processor, locked_share(&ranks[0], &mut values) * clock / processor]
        })
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let memory_gain = median(plain.iter().map(|[one, two]| one / two));
    println!("| threads | GiB/s | times one thread | processor ms per GiB | under the lock |");
    println!("|---|---:|---:|---:|---:|");
    let mut meets_aims = true;
    for (index, SetUp { name, .. }) in SET_UPS.into_iter().enumerate() {
        let [clock, processor, serial] =
            [0, 1, 2].map(|figure| median(rounds.iter().map(|round| round[index][figure])));
        let gain = median(rounds.iter().map(|round| round[0][0] / round[index][0]));
        let [rate, cost, percent] = [GIB / clock, 1e3 * processor / GIB, 100.0 * serial];
        println!("| {name} | {rate:.1} | {gain:.2} | {cost:.0} | {percent:.1}% |");
        // A second thread cannot gain more than the memory gives to a plain loop.
        meets_aims &= index == 0 || (serial < MOST_SERIAL && gain >= LEAST_GAIN.min(memory_gain));
    }
    let rate = GIB / median(plain.iter().map(|times| times[1]));
    println!("| a plain loop on two threads | {rate:.1} | {memory_gain:.2} | | |");
    // The idle ranks have made none of the calls, so the jobs cannot close in good order.
    std::mem::forget(jobs);
    ExitCode::from(u8::from(!meets_aims))
}
