//! The gRPC service that answers pings and receives notices.

use crate::actor::{Membership, PeerNotice, Pinged};
use actix::Addr;
use allrail_grpc::MAX_REQUEST_BYTES;
use allrail_proto::membership_server::{self, MembershipServer};
use allrail_proto::{Empty, Notice, Pong};
use tonic::{Request, Response, Status};

pub struct Service(Addr<Membership>);

/// The gRPC service in front of `actor`.
pub fn service(actor: Addr<Membership>) -> MembershipServer<Service> {
    MembershipServer::new(Service(actor)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl membership_server::Membership for Service {
    async fn ping(&self, _: Request<Empty>) -> Result<Response<Pong>, Status> {
        let closed = Pong { left: true, ..Pong::default() };
        Ok(Response::new(self.0.send(Pinged).await.unwrap_or(closed)))
    }

    #[tracing::instrument(name = "allrail.membership.notify", skip_all)]
    async fn notify(&self, request: Request<Notice>) -> Result<Response<Empty>, Status> {
        let Notice { news, epoch } = request.into_inner();
        let news = news.ok_or_else(|| Status::invalid_argument("an empty notice"))?;
        self.0
            .send(PeerNotice(news, epoch))
            .await
            .map_err(|_| Status::unavailable("it is closing"))?;
        Ok(Response::new(Empty {}))
    }
}
