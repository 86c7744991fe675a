//! A puppet is a test rank that runs one command for each line of its standard input, and prints
//! one line in reply.
#![allow(unsafe_code)]

use allrail::{
    Admitted, Algorithm, Communicator, Compression, Elastic, Group, Op, Result, Settings,
};
use socket2::Socket;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

#[derive(Default)]
struct Puppet {
    admitted: Option<Admitted>,
    world: Option<Communicator>,
    member: Option<Elastic>,
}

impl Puppet {
    fn execute(&mut self, words: &[&str]) -> Result<String> {
        let number = |index: usize| words[index].parse::<usize>().unwrap();
        let world = || self.world.as_ref().expect("it is connected");
        match words[0] {
            "admit" => self.admitted = Some(Communicator::admit(Settings::new())?),
            "connect" => {
                self.world = Some(
                    self.admitted.take().map_or_else(Communicator::from_env, Admitted::connect)?,
                )
            }
            "close" => self.world.take().expect("it is connected").close()?,
            "health" => world().health()?,
            "barrier" => world().barrier()?,
            "named" => world().named_barrier(words[1])?,
            "barrier-in" => {
                let groups = [world().subgroup(&[0, 1])?, world().subgroup(&[1, 0])?];
                groups[number(1)].barrier()?
            }
            "reduce" => reduce(world(), number(1), number(2), |_| {})?,
            "reduce-by-ring" => {
                reduce(&world().with_algorithm(Algorithm::Ring), number(1), number(2), |_| {})?
            }
            "reduce-compressed" => reduce_compressed(world(), number(1), number(2))?,
            "reduce-and-reset" => {
                reduce(world(), number(1), number(2), |call| reset_soon(call as u64))?
            }
            "churn" => return churn(world(), words[1]),
            "everything" => everything(world(), number(1))?,
            "send" => world().send(&Vec::from_iter(0..number(1) as u32), number(2), 0)?,
            "receive" => {
                let mut values = vec![0u32; number(1)];
                world().receive(&mut values, number(2), 0)?;
                assert!(values.into_iter().eq(0..number(1) as u32), "the message is wrong");
            }
            "broadcast" => {
                let count = number(1) as u32;
                let root = number(2);
                let is_root = u32::from(world().rank() == root);
                let mut values = Vec::from_iter((0..count).map(|value| value * is_root));
                world().broadcast(&mut values, root)?;
                assert!(values.into_iter().eq(0..count), "the broadcast is wrong");
            }
            "all-to-all" => all_to_all(world(), number(1))?,
            "stream" => stream(world(), number(1), number(2), number(3))?,
            "soak" => return soak(world(), Duration::from_secs(number(1) as u64), number(2)),
            "pin" => pin(world(), words[1], number(2))?,
            "registered" => return registered(world(), number(1), words.get(2) == Some(&"fork")),
            "steps" => return steps(self.member.insert(Elastic::join(Settings::new())?)),
            "ports" => return Ok(ports()),
            other => panic!("no such command: {other}"),
        }
        Ok("ok".into())
    }
}

/// The inputs of [`reduce`] repeat after this many elements. It is prime, so that a misplaced piece
/// does not match. It is small enough for sums over 128 ranks to be exact.
const PERIOD: usize = 2027;

/// Makes checked all-reduces, alternately in and out of place.
fn reduce(world: &Group, count: usize, calls: usize, before: impl Fn(usize)) -> Result<()> {
    let mut input = vec![0f32; count];
    let mut output = vec![0f32; count];
    let ranks = world.size() as u32;
    let own = world.rank() as u32 + 1;
    for call in 0..calls {
        let period = |factor: u32| {
            Vec::from_iter(
                (0..count.min(PERIOD)).map(|at| ((at + call) % PERIOD) as f32 * factor as f32),
            )
        };
        let values = period(own);
        let sums = period(ranks * (ranks + 1) / 2);
        input.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&values[..chunk.len()]));
        before(call);
        if call % 2 == 0 {
            world.all_reduce_into(&input, &mut output, Op::Sum)?;
        } else {
            world.all_reduce(&mut input, Op::Sum)?;
            std::mem::swap(&mut input, &mut output);
        }
        assert!(output.chunks(PERIOD).all(|chunk| sums.starts_with(chunk)), "call {call} is wrong");
    }
    Ok(())
}

/// Makes checked all-reduces with compression. Each value is zero or as large as any other, so
/// nothing is rounded.
fn reduce_compressed(world: &Group, count: usize, calls: usize) -> Result<()> {
    let values = |magnitude: usize| {
        let sign = |at: u64| (allrail_types::mix(0, at) % 3) as f32 - 1.0;
        let period = Vec::from_iter((0..PERIOD as u64).map(|at| sign(at) * magnitude as f32));
        let mut values = period.repeat(count.div_ceil(PERIOD));
        values.truncate(count);
        values
    };
    let group = world.with_compression(Compression::Int8);
    let input = values(world.rank() + 1);
    let sums = values(world.size() * (world.size() + 1) / 2);
    for call in 0..calls {
        let mut output = input.clone();
        group.all_reduce(&mut output, Op::Sum)?;
        assert!(output == sums, "compressed call {call} is wrong");
    }
    Ok(())
}

/// Makes checked calls of many sizes until the file `stop` exists, and replies with their number.
fn churn(world: &Communicator, stop: &str) -> Result<String> {
    for round in 0.. {
        let count = [2, 70_000, 900, 300_001, 5000][round % 5];
        reduce(world, count, 2, |_| {})?;
        reduce_compressed(world, count, 1)?;
        let mut stopped = [std::fs::exists(stop).unwrap()];
        world.all_reduce(&mut stopped, Op::Or)?;
        if stopped[0] {
            return Ok(format!("ok {}", 3 * round + 3));
        }
    }
    unreachable!("the rounds are endless")
}

/// Makes calls of random kinds and sizes for `time`, with random delays, and replies with the
/// number of rounds.
fn soak(world: &Communicator, time: Duration, seed: usize) -> Result<String> {
    let start = Instant::now();
    let mut rounds = 0;
    let mut shared = fastrand::Rng::with_seed(seed as u64);
    let mut own = fastrand::Rng::new();
    loop {
        let count = 1 << shared.u32(..14);
        match shared.u32(..4) {
            0 => everything(world, count)?,
            1 => all_to_all(world, count)?,
            2 => reduce(world, 64 * count, 2, |_| {})?,
            _ => stream(world, count, 20, 0)?,
        }
        if own.usize(..4 * world.size()) == 0 {
            std::thread::sleep(Duration::from_millis(own.u64(..3000)));
        }
        rounds += 1;
        let mut is_over = [start.elapsed() >= time];
        world.all_reduce(&mut is_over, Op::Or)?;
        if is_over[0] {
            return Ok(format!("ok {rounds}"));
        }
    }
}

/// The `count` elements that rank `from` has for rank `to`.
fn block(from: usize, to: usize, count: usize) -> impl Iterator<Item = u32> {
    (0..count).map(move |index| ((from * 31 + to) * 1009 + index) as u32)
}

/// Makes one checked all-to-all, with blocks of `count` elements.
fn all_to_all(world: &Communicator, count: usize) -> Result<()> {
    let me = world.rank();
    let size = world.size();
    let input: Vec<_> = (0..size).flat_map(|to| block(me, to, count)).collect();
    let mut output = vec![0; input.len()];
    world.all_to_all(&input, &mut output)?;
    assert!((0..size).flat_map(|from| block(from, me, count)).eq(output), "all-to-all");
    Ok(())
}

/// Has rank 0 send checked messages of `count` elements to the last rank, pausing after each.
fn stream(world: &Communicator, count: usize, messages: usize, pause_ms: usize) -> Result<()> {
    let last = world.size() - 1;
    let mut received = vec![0; count];
    for message in 0..messages {
        if world.rank() == 0 {
            world.send(&Vec::from_iter(block(message, 0, count)), last, 0)?;
            std::thread::sleep(Duration::from_millis(pause_ms as u64));
        } else if world.rank() == last {
            world.receive(&mut received, 0, 0)?;
            assert!(block(message, 0, count).eq(received.iter().copied()), "message {message}");
        }
    }
    Ok(())
}

/// Takes elastic steps of one all-reduce each. After each epoch's first all-reduce, it prints the
/// job's size and the time.
fn steps(job: &mut Elastic) -> Result<String> {
    let mut shown = 0;
    while let Some(step) = job.next_step(|_| Ok(()))? {
        let mut ones = [1u32; 1024];
        let approve = step.all_reduce(&mut ones, Op::Sum).is_ok();
        assert!(!approve || ones == [step.size() as u32; 1024], "step {} is wrong", step.number());
        if approve && std::mem::replace(&mut shown, step.epoch()) != step.epoch() {
            println!("{} {}", step.size(), std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        }
        job.commit(approve)?;
    }
    Ok("ok".into())
}

/// Makes one checked call of each operation, with blocks of `count` elements.
fn everything(world: &Communicator, count: usize) -> Result<()> {
    let me = world.rank();
    let size = world.size();
    let block = |from, to| block(from, to, count);
    let sum = |to| {
        (0..size).fold(vec![0u32; count], |sum, from| {
            sum.into_iter().zip(block(from, to)).map(|(a, b)| a + b).collect()
        })
    };
    let (own, all): (Vec<_>, Vec<_>) =
        (block(me, 0).collect(), (0..size).flat_map(|to| block(me, to)).collect());
    let column = |to| (0..size).flat_map(|from| block(from, to)).collect::<Vec<_>>();
    let mut one = vec![0; count];
    let mut many = vec![0; count * size];
    let root = size - 1;
    reduce(world, count, 2, |_| {})?;
    reduce_compressed(world, count, 1)?;
    all_to_all(world, count)?;
    world.all_gather(&own, &mut many)?;
    assert!(many == column(0), "all-gather");
    world.reduce_scatter(&all, &mut one, Op::Sum)?;
    assert!(one == sum(me), "reduce-scatter");
    world.scatter(&all, &mut one, root)?;
    assert!(block(root, me).eq(one.iter().copied()), "scatter");
    many.fill(0);
    world.gather(&own, &mut many, root)?;
    world.reduce_into(&own, &mut one, Op::Sum, root)?;
    assert!(me != root || (many == column(0) && one == sum(0)), "gather or reduce");
    world.broadcast(&mut one, root)?;
    assert!(one == sum(0), "broadcast");
    let to = (me + 2) % size;
    let from = (me + 2 * size - 2) % size;
    world.batch().send(&own, to, 1).receive(&mut one, from, 1).run()?;
    assert!(block(from, 0).eq(one), "a message");
    world.barrier()?;
    world.named_barrier("everything")
}

/// Makes checked all-gathers between registered buffers, and replies with the number of bytes that
/// the rails copied. With `fork`, each call is preceded by forking a child, which shares the
/// buffers' pages until standard input closes.
fn registered(world: &Communicator, count: usize, fork: bool) -> Result<String> {
    let mut own = world.allocate(count)?;
    let mut all = world.register(vec![0; count * world.size()])?;
    let before = allrail::unstable::usage(world).copied_bytes;
    for call in 0..4 {
        let block = |rank: usize| (0..count).map(move |index| (index * 7 + rank * 3 + call) as u32);
        // SAFETY: the child only makes system calls.
        unsafe {
            if fork && libc::fork() == 0 {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
                libc::_exit(0);
            }
        }
        own.iter_mut().zip(block(world.rank())).for_each(|(element, value)| *element = value);
        all.fill(0);
        world.barrier()?;
        if call % 2 == 0 {
            world.all_gather(&own, &mut all)?;
        } else {
            (own, all) = world.queue().all_gather(own, all)?.wait()?;
        }
        assert!(all.iter().copied().eq((0..world.size()).flat_map(block)), "call {call} is wrong");
    }
    assert_eq!(all.into_inner().len(), count * world.size());
    Ok(format!("ok {}", allrail::unstable::usage(world).copied_bytes - before))
}

/// Has ranks 0 and 1 swap `count` elements on `rail`.
fn pin(world: &Communicator, rail: &str, count: usize) -> Result<()> {
    let peer = 1 - world.rank();
    let mut theirs = vec![0; count];
    world
        .with_rail(rail)?
        .batch()
        .send(&vec![peer as u32; count], peer, 0)
        .receive(&mut theirs, peer, 0)
        .run()?;
    assert!(theirs == vec![world.rank() as u32; count], "the message is wrong");
    Ok(())
}

/// Copies of this process's sockets.
fn sockets() -> impl Iterator<Item = Socket> {
    let numbers: Vec<i32> = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    numbers.into_iter().filter_map(|number| {
        // SAFETY: it is only duplicated. If it has been closed since, that fails or copies another.
        unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok().map(Socket::from)
    })
}

/// Shuts down this process's TCP connections, after a delay of up to 2 ms that depends on `call`.
fn reset_soon(call: u64) {
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_micros(call * 397 % 2000));
        // An export that is cut off may arrive twice, so the collector's connection is spared.
        let collector = std::env::var("OTEL_EXPORTER_OTLP_ENDPOINT").unwrap_or_default();
        let connected = sockets().filter(|socket| {
            let peer = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
            peer.is_some_and(|peer| !collector.ends_with(&peer.to_string()))
        });
        connected.for_each(|socket| drop(socket.shutdown(std::net::Shutdown::Both)));
    });
}

/// Lists the addresses that this process listens on: `ip:port`, or `@name` for an abstract Unix
/// socket.
fn ports() -> String {
    let name = |socket: Socket| {
        let address = socket.local_addr().ok()?;
        let abstract_name = address
            .as_abstract_namespace()
            .map(|name| format!("@{}", String::from_utf8_lossy(name)));
        address.as_socket().map(|address| address.to_string()).or(abstract_name)
    };
    sockets()
        .filter(|socket| socket.is_listener().unwrap_or(false))
        .filter_map(name)
        .collect::<Vec<_>>()
        .join(" ")
}

fn main() {
    let mut puppet = Puppet::default();
    for line in std::io::stdin().lines().map_while(std::io::Result::ok) {
        match puppet.execute(&line.split_whitespace().collect::<Vec<_>>()) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("{:?} {:?} {error}", error.kind(), error.ranks()),
        }
    }
}
