//! Measures how a coordinator admits many members: `crowd ALLRAIL fixed|elastic MEMBERS`.
//!
//! Each simulated member is a real membership actor with its own gRPC connection. It behaves like a
//! rank until it is admitted, but has no rails and no gRPC server.

use actix::Actor;
use allrail_actor::{ActorThread, PanicGuard};
use allrail_grpc::{Access, Peers};
use allrail_integration::{Process, TEST_TIMEOUT, memory_kib};
use allrail_membership::{Enter, Join, Membership, MembershipConfig, Wiring};
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Application, Contact};
use allrail_types::Timeout;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

async fn admit(
    rank: u32,
    size: u32,
    elastic: bool,
    coordinator: SocketAddr,
) -> actix::Addr<Membership> {
    let application =
        Application { name: format!("worker-{rank}"), min_size: size, ..Application::default() };
    let address = format!("127.1.{}.{}:1", rank >> 8, rank & 255);
    let host = format!("host-{rank}");
    let mut setup = MembershipConfig {
        rank,
        world_size: size,
        contact: Contact { incarnation: u64::from(rank) + 1, address, host, others: Vec::new() },
        job_name: String::new(),
        coordinator: coordinator.to_string(),
        heartbeat_timeout: Timeout::by_default(Duration::from_secs(10)),
        application: elastic.then_some(application),
        startup_timeout: TEST_TIMEOUT,
        names: allrail_types::MemberNames::RANKS,
    };
    if elastic {
        let mut client = CoordinatorClient::new(allrail_grpc::connect(
            vec![coordinator],
            &Access::default(),
            None,
        ));
        setup.rank = loop {
            match client.reserve(setup.hello()).await {
                Ok(seat) => break seat.into_inner().number,
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        };
    }
    let wiring = Wiring {
        locate: Rc::new(move || (coordinator, None)),
        peers: Arc::new(Peers::new(
            Access::default(),
            Default::default(),
            tokio::runtime::Handle::current(),
        )),
        subscribers: Vec::new(),
        progress: Default::default(),
        warn: drop,
        pending_calls: Default::default(),
        panic_guard: PanicGuard::new("membership", Arc::new(drop)),
    };
    let member = Membership::new(setup, wiring).start();
    member.send(Join(TEST_TIMEOUT)).await.unwrap().unwrap();
    if elastic {
        assert_eq!(
            member.send(Enter(1, TEST_TIMEOUT)).await.unwrap().unwrap().1.seats.len(),
            size as usize
        );
    }
    member
}

fn main() {
    let [_, allrail, kind, size] = &Vec::from_iter(std::env::args())[..] else {
        panic!("three arguments")
    };
    let size = size.parse().unwrap();
    let elastic = kind == "elastic";
    let folder = tempfile::tempdir().unwrap();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut command = Command::new(allrail);
    command
        .args(["coordinator", "--quiet", "--listen", "127.0.0.1:0", "--state"])
        .arg(folder.path().join("state"));
    let coordinator =
        Process::start(command.env_remove("ALLRAIL_TOKEN").env("ALLRAIL_INSECURE", "1"));
    let address = coordinator.line().replace("listening on ", "").parse().unwrap();
    let thread = ActorThread::start("crowd", None).unwrap();
    let start = Instant::now();
    let crowd = async move || {
        let tasks =
            Vec::from_iter((0..size).map(|rank| actix::spawn(admit(rank, size, elastic, address))));
        let mut members = Vec::new();
        for task in tasks {
            members.push(task.await.unwrap());
        }
        Ok(members)
    };
    let _members = thread.run(crowd).unwrap();
    let seconds = start.elapsed().as_secs_f64();
    let kib = memory_kib(coordinator.id(), "VmHWM");
    // The kernel counts the bytes of each connection.
    let sockets = Command::new("ss")
        .args(["-Htin", "sport", "=", &address.port().to_string()])
        .output()
        .unwrap();
    let sockets = String::from_utf8_lossy(&sockets.stdout);
    let counts = sockets.split_whitespace().filter_map(|word| {
        word.strip_prefix("bytes_sent:").or(word.strip_prefix("bytes_received:"))
    });
    println!("{seconds} {kib} {}", counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>());
}
