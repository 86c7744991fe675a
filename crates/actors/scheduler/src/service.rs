//! The gRPC service through which peers reach this member's scheduler.

use crate::Scheduler;
use crate::handlers::{Describe, LinkWanted};
use actix::Addr;
use allrail_grpc::MAX_REQUEST_BYTES;
use allrail_proto::scheduler_server::{self, SchedulerServer};
use allrail_proto::{CallId, Description, Empty, LinkRequest};
use allrail_types::GroupId;
use tonic::{Request, Response, Status};

pub struct Service(Addr<Scheduler>);

/// The gRPC service in front of `actor`.
pub fn service(actor: Addr<Scheduler>) -> SchedulerServer<Service> {
    SchedulerServer::new(Service(actor)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl scheduler_server::Scheduler for Service {
    async fn open_link(&self, request: Request<LinkRequest>) -> Result<Response<Empty>, Status> {
        self.0
            .send(LinkWanted(request.into_inner(), tracing::Span::current()))
            .await
            .map_err(|_| Status::unavailable("it is closing"))?;
        Ok(Response::new(Empty {}))
    }

    async fn describe(&self, request: Request<CallId>) -> Result<Response<Description>, Status> {
        let CallId { group, sequence } = request.into_inner();
        // Ask the actor, so that the thread that sends heartbeats never waits for the engine's lock.
        let answer = self.0.send(Describe(GroupId(group), sequence)).await;
        Ok(Response::new(answer.map_err(|_| Status::unavailable("it is closing"))?))
    }
}
