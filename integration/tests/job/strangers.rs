//! Connections from outside a job cannot harm it.

use crate::puppets::{JobEnvironment, all_do, all_say, tell_all};
use allrail_grpc::Access;
use allrail_integration::TEST_TIMEOUT;
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Contribution, MemberMessage, member_message};
use allrail_wire::{Header, Token};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::Read;

/// Connects to a port in the form in which a puppet lists it.
fn connect(port: &str) -> Socket {
    let address = match port.strip_prefix('@') {
        Some(name) => SockAddr::unix(format!("\0{name}")).unwrap(),
        None => port.parse::<std::net::SocketAddr>().unwrap().into(),
    };
    let socket =
        Socket::new(Domain::from(i32::from(address.family())), Type::STREAM, None).unwrap();
    socket.connect(&address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

fn assert_dropped(mut socket: Socket) {
    if let Err(error) = socket.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "{error}");
    }
}

#[test]
fn junk_stalls_and_huge_frames_on_every_port_are_dropped() {
    let environment = JobEnvironment::new(3);
    let mut ranks = [
        environment.rank(0),
        environment.rank(1),
        environment.set("ALLRAIL_TRANSPORT", "tcp").rank(2),
    ];
    all_do(&mut ranks, "connect");
    let ports = ranks[0].ask("ports");
    assert_eq!(ports.split(' ').count(), 4, "the coordinator, gRPC and two rails: {ports}");
    tell_all(&mut ranks, "reduce 5000 2000");

    let huge_frame = Header { kind: 2, len: u32::MAX, ..Header::default() }.as_bytes().repeat(4);
    let huge_http2 =
        [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\xff\xff\xff\0\0\0\0\0\x01"[..], &[0; 200]].concat();
    let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(10_000).collect();
    let mut sockets = Vec::new();
    for port in ports.split(' ') {
        for bytes in [&huge_frame[..], &huge_http2, &noise, b"GET / HTTP/1.1\r\n\r\n", b"allrail\0"]
        {
            sockets.push(connect(port));
            sockets.last().unwrap().send(bytes).unwrap();
        }
        sockets.extend((0..140).map(|_| connect(port)));
    }
    all_say(&ranks, "ok");
    sockets.into_iter().for_each(assert_dropped);
    all_do(&mut ranks, "reduce 5000 2");
    all_do(&mut ranks, "close");
}

#[tokio::test]
async fn stalled_connections_and_a_huge_message_keep_no_rank_from_joining() {
    let (environment, _coordinator) = JobEnvironment::standalone(2);
    let address = environment.get("ALLRAIL_COORDINATOR");
    let mut client = CoordinatorClient::new(allrail_grpc::connect(
        vec![address.parse().unwrap()],
        &Access { token: Token::new("test"), tls: None },
        None,
    ));
    let huge = member_message::Body::Contribution(Contribution {
        epoch: 1,
        round: 1,
        value: vec![0; 8 << 20],
    });
    let refusal =
        client.join(tokio_stream::once(MemberMessage { body: Some(huge) })).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::OutOfRange, "{refusal}");
    let _stalled: Vec<_> = (0..200).map(|_| connect(address)).collect();
    all_do(&mut environment.connected(), "reduce 10 2");
}
