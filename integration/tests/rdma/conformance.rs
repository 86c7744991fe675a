//! Runs the rails' conformance suite on the RDMA rail.

use allrail_actor::ActorThread;
use allrail_grpc::{Access, Authenticator, Peers};
use allrail_rail::Rail;
use allrail_rail_rdma::{Address, Exchange, Options, Quality, RdmaRail};
use std::sync::Arc;
use tonic::service::Routes;

/// Rails on the two ends of one cable, each with the gRPC server that a member has.
fn pair(thread: &ActorThread, message_bytes: u32) -> Vec<Box<dyn Rail>> {
    let listeners = [0, 1].map(|_| allrail_grpc::listen(([127, 0, 0, 1], 0).into()).unwrap());
    let contacts =
        Vec::from_iter(listeners.iter().map(|own| vec![own.local_addr().unwrap()]).zip(100..));
    let open = |(listener, port): (_, allrail_devices::RdmaPort)| -> Box<dyn Rail> {
        let exchange = Exchange::default();
        let peers = Peers::new(Access::default(), Default::default(), thread.runtime().clone());
        peers.set_contacts(contacts.clone());
        let routes = Routes::new(exchange.service(Arc::new(peers)));
        let guard = Authenticator { access: Access::default(), incarnation: None };
        thread
            .run(async move || Ok(allrail_grpc::serve(listener, guard, routes)))
            .unwrap()
            .unwrap();
        let addresses = vec![Address { gid: port.best_gids(|_| true).remove(0), prefix: 30 }];
        let quality = Quality { traffic_class: 0, service_level: 0, timeout: 17, retries: 6 };
        Box::new(
            RdmaRail::open(
                Options { port, addresses, partition: None, quality, links: 4, message_bytes },
                &exchange,
            )
            .unwrap(),
        )
    };
    listeners.into_iter().zip(allrail_devices::rdma_ports()).map(open).rev().collect()
}

#[test]
fn the_rail_conforms_even_if_a_frame_takes_several_writes() {
    crate::guest::require();
    let thread = ActorThread::start("test", None).unwrap();
    let mut rails = Vec::new();
    allrail_conformance::check(|| {
        if rails.is_empty() {
            rails = pair(&thread, 100_000);
        }
        rails.pop().unwrap()
    });
}
