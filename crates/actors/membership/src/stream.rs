//! One stream to the coordinator.

use crate::state::StreamEnd;
use allrail_grpc::{MAX_RESPONSE_BYTES, Peers, describe, is_auth_failure, is_gone};
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{MemberMessage, coordinator_message};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

/// Runs before each attempt to reach the coordinator. Returns its address, and a remark for the
/// error in case the attempt fails.
pub type Locate = Rc<dyn Fn() -> (SocketAddr, Option<String>)>;

/// Sends `outgoing`, and passes each reply to `deliver` until the stream ends. `others` are the
/// coordinator's fallback addresses.
pub async fn run(
    locate: Locate,
    peers: Arc<Peers>,
    others: Vec<String>,
    outgoing: mpsc::Receiver<MemberMessage>,
    deliver: impl Fn(coordinator_message::Body),
) -> StreamEnd {
    let (address, remark) = locate();
    let connection = peers.coordinator(allrail_grpc::addresses(address, &others));
    let mut client =
        CoordinatorClient::new(connection).max_decoding_message_size(MAX_RESPONSE_BYTES);
    let stream = async {
        let mut replies = client.join(ReceiverStream::new(outgoing)).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            reply.body.into_iter().for_each(&deliver);
        }
        Ok(())
    };
    let status = stream.await.err().unwrap_or_else(|| Status::unavailable("it closed the stream"));
    let problem =
        describe(&status) + &remark.map(|remark| format!(" ({remark})")).unwrap_or_default();
    match status.code() {
        Code::Unauthenticated | Code::FailedPrecondition => {
            StreamEnd::Refused(status.message().to_owned())
        }
        Code::Aborted => StreamEnd::Displaced,
        _ if is_auth_failure(&status) => {
            StreamEnd::Refused(format!("TLS failed, so check ALLRAIL_TLS on both: {problem}"))
        }
        _ if is_gone(&status) => StreamEnd::Absent(problem),
        _ => StreamEnd::Broken(problem),
    }
}
