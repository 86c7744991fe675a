//! The engines of 1,024 ranks, on links that open when they are needed and never fail.

use allrail_engine::{
    CallExtra, Details, Engine, EngineConfig, Event, GroupIndex, Limits, LinkEvent, LinkInfo,
    Memory, Request,
};
use allrail_rail::{LinkId, Sink, Span};
use allrail_reduce::Kernel;
use allrail_schedule::Position;
use allrail_types::{Call, DType, Op, Operation};
use std::collections::HashMap;
use std::time::Duration;

const RANKS: u32 = 1024;

struct Job {
    engines: Vec<Engine<()>>,
    /// By rank and link, the other end.
    far_ends: HashMap<(usize, LinkId), (usize, LinkId)>,
    frames: usize,
}

impl Job {
    fn new(ranks_per_host: u32) -> Self {
        let positions = Vec::from_iter(
            (0..RANKS).map(|place| Position { host: place / ranks_per_host, place }),
        );
        let config =
            EngineConfig { limits: Limits::new(32 << 20, 0, RANKS), ..EngineConfig::default() };
        let engine = |rank| {
            let mut engine = Engine::new(rank, RANKS, vec!["wire".into()], || Duration::ZERO);
            engine.configure(config, positions.clone());
            engine
        };
        Self { engines: (0..RANKS).map(engine).collect(), far_ends: HashMap::new(), frames: 0 }
    }

    /// Lets one engine work, and delivers what it sends. Returns whether anything happened.
    fn serve(&mut self, rank: usize) -> bool {
        let mut progress = self.engines[rank].advance();
        while let Some(event) = self.engines[rank].next_event() {
            match event {
                Event::Link(LinkEvent::NeedLink(peer))
                    if self.engines[rank].links_of(peer).next().is_none() =>
                {
                    let near = (rank, self.engines[rank].link_up(peer, LinkInfo::default()));
                    let far = (
                        peer as usize,
                        self.engines[peer as usize].link_up(rank as u32, LinkInfo::default()),
                    );
                    self.far_ends.extend([(near, far), (far, near)]);
                }
                Event::Link(LinkEvent::NeedLink(_) | LinkEvent::LinkUp(..)) => {}
                other => panic!("rank {rank}: {other:?}"),
            }
        }
        while let Some((_, transfer)) = self.engines[rank].next_transfer() {
            let (peer, link) = self.far_ends[&(rank, transfer.link)];
            // SAFETY: the engine promises this memory until `sent`.
            self.engines[peer].frame(link, &transfer.header, unsafe { transfer.memory.bytes() });
            self.engines[rank].sent(transfer.link, &transfer.header);
            self.frames += 1;
            progress = true;
        }
        progress
    }

    /// Makes `call` on all ranks, and returns their outputs.
    fn run(&mut self, call: Call, input_len: usize, output_len: usize) -> Vec<Vec<u32>> {
        let inputs =
            Vec::from_iter((0..RANKS).map(|rank| Vec::from_iter((rank..).take(input_len))));
        let in_place = call.operation == Operation::Broadcast;
        let mut outputs =
            if in_place { inputs.clone() } else { vec![vec![0; output_len]; RANKS as usize] };
        for ((engine, input), output) in self.engines.iter_mut().zip(&inputs).zip(&mut outputs) {
            let extra = CallExtra::Kernel(Kernel::new(DType::U32, Op::Sum).unwrap());
            let memory =
                Memory::new((!in_place).then(|| Span::of(input)), Span::of_mut(output), extra);
            let request = Request {
                group: GroupIndex::WORLD,
                call,
                memory,
                details: Details::None,
                timeout: None,
            };
            // SAFETY: the vectors are left alone until the call has finished.
            unsafe { engine.submit(&request, ()) }.unwrap();
        }
        while (0..RANKS as usize).fold(false, |any, rank| self.serve(rank) | any) {}
        println!(
            "{} of {}: {} frames",
            call.operation,
            call.count,
            std::mem::take(&mut self.frames)
        );
        for engine in &mut self.engines {
            assert_eq!(engine.next_finished().expect("the call has finished").error, None);
        }
        outputs
    }
}

#[test]
#[ignore = "needs 2 GiB of memory: run `just test-crowds`"]
fn calls_on_1024_ranks_are_right_and_need_few_links() {
    let sum = |index: usize| RANKS * (RANKS - 1) / 2 + RANKS * index as u32;
    for ranks_per_host in [1, 8] {
        let mut job = Job::new(ranks_per_host);
        let call = |operation, count: usize, op, root| Call {
            op,
            root,
            ..Call::new(operation, DType::U32, count as u64)
        };
        for count in [2, 20_000] {
            let outputs =
                job.run(call(Operation::AllReduce, count, Some(Op::Sum), None), count, count);
            let expected = Vec::from_iter((0..count).map(sum));
            assert!(outputs.iter().all(|output| *output == expected));
        }
        let outputs =
            job.run(call(Operation::ReduceScatter, 4, Some(Op::Sum), None), 4 * RANKS as usize, 4);
        assert!(outputs.concat().into_iter().eq((0..4 * RANKS as usize).map(sum)));
        let outputs = job.run(call(Operation::AllGather, 1, None, None), 1, RANKS as usize);
        assert!(outputs.iter().all(|output| output.iter().copied().eq(0..RANKS)));
        let outputs = job.run(call(Operation::Broadcast, 100, None, Some(777)), 100, 100);
        assert!(outputs.iter().all(|output| output.iter().copied().eq(777..877)));
        let links = job.engines.iter().map(|engine| engine.links().count()).max().unwrap();
        assert!(links <= 16, "{links} links with {ranks_per_host} ranks on each host");
    }
}
