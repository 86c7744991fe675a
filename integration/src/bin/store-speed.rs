//! Compares the speed of a two-rank store with plain files in the given folder. Also measures the
//! store's lookup time and memory.

use allrail::{Communicator, Store};
use allrail_integration::{Job, memory_kib, offer};
use rustix::fs::{Advice, fadvise};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

const LARGE: usize = 512 << 20;
const ROUNDS: usize = 9;
const RECORDS: u32 = 100_000;

fn quantile(times: &mut [f64], fraction: f64) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() as f64 * fraction) as usize]
}

fn print_on_rank_0(world: &Communicator, line: String) {
    if world.rank() == 0 {
        println!("{line}");
    }
}

fn memory(world: &Communicator, store: &mut Store) {
    print_on_rank_0(
        world,
        "| shard, streamed in and out | peak memory of both ranks, MiB |\n|---|---:|".into(),
    );
    for mib in [16, 2048] {
        let supply =
            |out: &mut dyn Write| io::copy(&mut io::repeat(7).take(mib << 20), out).map(drop);
        store.put_with("stream", mib << 20, supply).unwrap();
        let read = store.get_with("stream", |mut shard| io::copy(&mut shard, &mut io::sink()));
        assert_eq!((read, store.delete("stream")), (Ok(Some(mib << 20)), Ok(true)));
        let peak_mib = memory_kib(std::process::id(), "VmHWM") as f64 / 1024.0;
        print_on_rank_0(world, format!("| {mib} MiB | {peak_mib:.1} |"));
    }
}

fn compare_with_files(world: &Communicator, store: &mut Store, own: &Path) {
    let bytes = allrail_integration::pattern(1, 0, LARGE);
    let mut room = vec![1; LARGE];
    let plain = own.join("plain");
    let mut times = <[[Vec<f64>; 2]; 3]>::default();
    let mut time = |row: usize, column: usize, work: &mut dyn FnMut()| {
        world.barrier().unwrap();
        let start = Instant::now();
        work();
        world.barrier().unwrap();
        times[row][column].push(start.elapsed().as_secs_f64());
    };
    for round in 0..ROUNDS {
        for column in [round % 2, 1 - round % 2] {
            time(0, column, &mut || match column {
                0 => store.put("large", &bytes).unwrap(),
                _ => File::create(&plain)
                    .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()))
                    .unwrap(),
            });
            let shard =
                fs::read_dir(own.join("pool/shards")).unwrap().map(|entry| entry.unwrap().path());
            let path = shard.chain([plain.clone()]).next().unwrap();
            for row in [1, 2] {
                room.fill(0);
                time(row, column, &mut || match column {
                    0 => store
                        .get_with("large", |mut shard| shard.read_exact(&mut room))
                        .unwrap()
                        .unwrap(),
                    _ => File::open(&plain).unwrap().read_exact(&mut room).unwrap(),
                });
                assert!(room == bytes);
                fadvise(File::open(&path).unwrap(), 0, None, Advice::DontNeed).unwrap();
            }
            assert!(if column == 0 {
                store.delete("large").unwrap()
            } else {
                fs::remove_file(&plain).is_ok()
            });
        }
    }
    print_on_rank_0(world, "\n| 512 MiB a rank | store, MB/s | plain file, MB/s | store ÷ plain |\n|---|---:|---:|---:|".into());
    for (name, times) in ["put", "get, from the page cache", "get, from the disk"].iter().zip(times)
    {
        let [own, plain] = times.map(|mut times| LARGE as f64 / 1e6 / quantile(&mut times, 0.5));
        print_on_rank_0(
            world,
            format!("| {name} | {own:.0} | {plain:.0} | {:.0}% |", 100.0 * own / plain),
        );
    }
}

/// The key of a record. Each record is one turn of a ten-turn conversation, which begins with one
/// of a hundred prompts.
fn tokens(record: u32) -> Vec<u32> {
    let conversation = record / 10;
    let turns = record % 10 + 1;
    let text = |seed: u32, count| {
        (0..count).map(move |at| allrail_types::mix(seed.into(), at) as u32 % 100_000)
    };
    text(conversation % 100, 256).chain(text(100 + conversation, 64 * u64::from(turns))).collect()
}

fn lookups(world: &Communicator, store: &mut Store) {
    (0..RECORDS).for_each(|record| store.put(tokens(record), &[]).unwrap());
    let look_up = |round: u32| {
        let mut query = tokens(round * 7919 % RECORDS);
        let stored = query.len();
        query.extend([round; 100]);
        world.barrier().unwrap();
        let start = Instant::now();
        assert_eq!(store.longest_prefix(&query), Ok(Some(stored)));
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut times: Vec<_> = (0..10_000).map(look_up).collect();
    let [median, tail] = [0.5, 0.99].map(|fraction| quantile(&mut times, fraction));
    print_on_rank_0(
        world,
        format!(
            "\nA lookup among {RECORDS} records takes {median:.0} µs, and {tail:.0} µs at the 99th percentile."
        ),
    );
}

fn main() {
    let disk = tempfile::tempdir_in(std::env::args().nth(1).expect("give a folder")).unwrap();
    // Measure lookups in memory: on some disks, the syncs to fill the store would take most of an
    // hour.
    let fast = tempfile::tempdir_in("/dev/shm").unwrap();
    Job::new(2).run(|world| {
        let open = |root: &Path| world.open_store(&offer(root, world.rank(), 1 << 40)).unwrap();
        let mut store = open(disk.path());
        memory(&world, &mut store);
        compare_with_files(&world, &mut store, &disk.path().join(world.rank().to_string()));
        lookups(&world, &mut open(fast.path()));
    });
}
