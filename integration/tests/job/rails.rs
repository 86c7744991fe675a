//! The conformance suite on every rail, and jobs on several rails that need no root.

use crate::own_rail::{self, RailControls};
use crate::puppets::{JobEnvironment, all_do};
use crate::security::Authority;
use allrail::{Group, Op, RailThreads, Transport};
use allrail_conformance::check;
use allrail_integration::Job;
use allrail_rail_shm::ShmRail;
use allrail_rail_tcp::{Port, TcpRail};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn every_rail_conforms() {
    check(|| Box::new(ShmRail::bind().unwrap()));
    check(|| own_rail::rail(&Arc::default()));
    let authority = Authority::new();
    for tls in [None, Some(allrail_net::Tls::load(&authority.sign()).unwrap())] {
        let addresses = vec!["127.0.0.1/8".parse().unwrap()];
        let port =
            Port { name: "lo".into(), device: None, addresses, number: 0, has_twin: false, tls };
        check(|| Box::new(TcpRail::bind(port.clone()).unwrap()));
    }
}

pub fn sum(world: &Group, count: u32) {
    let own = world.rank() as u32 + 1;
    let all = (1..=world.size() as u32).sum::<u32>();
    let mut values: Vec<_> = (0..count).map(|index| index * own).collect();
    world.all_reduce(&mut values, Op::Sum).unwrap();
    assert!(values.into_iter().eq((0..count).map(|index| index * all)));
}

#[test]
fn a_rail_of_the_users_own_is_preferred_to_tcp_which_takes_over_when_it_breaks() {
    let controls = Arc::<RailControls>::default();
    Job::new(3).over(Transport::Tcp).each(|_, settings| {
        let world = allrail::unstable::admit(settings, vec![own_rail::rail(&controls)])
            .unwrap()
            .connect()
            .unwrap();
        assert_eq!(world.rails(), ["own", "tcp:lo"]);
        let used = (0..100).any(|_| {
            sum(&world, 100_000);
            let mut used = [controls.bytes.load(Relaxed) > 1 << 20];
            world.all_reduce(&mut used, Op::And).unwrap();
            used[0]
        });
        assert!(used);
        controls.broken.store(true, Relaxed);
        sum(&world, 300_000);
    });
}

#[test]
fn a_link_gets_its_frames_in_order_though_the_driver_keeps_changing() {
    let controls = Arc::<RailControls>::default();
    Job::new(2).over(Transport::Tcp).each(|rank, settings| {
        let settings = settings.rail_threads(RailThreads::On);
        let admitted = allrail::unstable::admit(settings, vec![own_rail::rail(&controls)]);
        let world = admitted.unwrap().connect().unwrap();
        for round in 0..2000 {
            // The actors take the first send, and this thread the second, a moment later.
            let queued = world.queue().send(vec![round], 1 - rank, 0).unwrap();
            (0..round * 7 % 3000).for_each(|_| std::hint::spin_loop());
            world.send(&[round], 1 - rank, 0).unwrap();
            for _ in 0..2 {
                let mut got = [-1];
                world.receive(&mut got, 1 - rank, 0).unwrap();
                assert_eq!(got, [round]);
            }
            queued.wait().unwrap();
        }
    });
    assert!(controls.bytes.load(Relaxed) > 0);
    assert_eq!(controls.overtaken.load(Relaxed), 0);
}

#[test]
fn striped_rails_give_right_sums_with_and_without_threads_of_their_own() {
    for threads in [RailThreads::On, RailThreads::Off] {
        let job = Job::new(3).over(Transport::Tcp);
        job.with(move |_, settings| {
            settings.rails("127.0.0.2,127.0.0.3").connections("127.0.0.3=2").rail_threads(threads)
        })
        .run(|world| {
            assert_eq!(world.rails(), ["tcp:127.0.0.2", "tcp:127.0.0.3"]);
            [1, 2000, 100_001, 1_500_000].into_iter().for_each(|count| sum(&world, count));
        });
    }
}

#[test]
fn striped_rails_survive_resets() {
    let environment =
        JobEnvironment::new(3).set("ALLRAIL_TRANSPORT", "tcp").set("ALLRAIL_CONNECTIONS", 3);
    let mut ranks = environment.connected();
    ranks[0].logged("rails: tcp:lo (9 links)");
    all_do(&mut ranks, "reduce-and-reset 200000 20");
}

#[test]
fn ranks_with_no_rail_in_common_are_relayed_by_one_that_has_both() {
    let transports = [Transport::Shm, Transport::Auto, Transport::Tcp];
    Job::new(3).with(move |rank, settings| settings.transport(transports[rank])).run(|world| {
        sum(&world, 5);
        sum(&world, 1_000_000);
        let mut values = vec![world.rank() as u8; 9 << 20];
        match world.rank() {
            0 => world.send(&values, 2, 0).unwrap(),
            2 => assert!(world.receive(&mut values, 0, 0) == Ok(0) && !values.contains(&2)),
            _ => {}
        }
        world.close().unwrap();
    });
}

#[cfg(not(feature = "rdma"))]
#[test]
fn a_build_without_rdma_refuses_it_and_says_how_to_rebuild() {
    let settings = allrail::Settings::new().rank(1).world_size(2).coordinator("nowhere.invalid");
    for settings in [settings.clone().transport(Transport::Rdma), settings.rails("rdma:mlx5_0")] {
        let error = allrail::Communicator::connect(settings).err().unwrap().to_string();
        assert!(error.contains("build it with `--features rdma`"), "{error}");
    }
}

#[test]
fn registered_buffers_are_ordinary_ones_on_other_rails() {
    Job::new(2).run(|world| {
        let zeros = world.allocate::<f64>(1000).unwrap();
        let own = world.register(vec![1.5; 1000]).unwrap();
        assert_eq!(zeros[..], [0.0; 1000]);
        let (own, sum) =
            world.queue().all_reduce_into(own, zeros, Op::Sum).unwrap().wait().unwrap();
        assert!(
            world.allocate::<u8>(0).unwrap().is_empty()
                && world.allocate::<u64>(usize::MAX).is_err()
        );
        world.close().unwrap();
        assert_eq!((&sum[..], own.into_inner()), (&[3.0; 1000][..], vec![1.5; 1000]));
    });
}
