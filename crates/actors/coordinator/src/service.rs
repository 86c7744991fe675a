//! The gRPC service, which turns calls and streams into messages for the actor.

use crate::actor::{Contacts, CoordinatorActor, Describe, Input, Reserve, Sessions};
use crate::assign::RankAssigner;
use actix::Addr;
use allrail_proto::member_message::Body;
use allrail_proto::{
    Assignment, CoordinatorMessage, Empty, Hello, Leavers, MemberMessage, Roll, Roster, Seat,
    Target, View, coordinator_server,
};
use allrail_types::MAX_WORLD_SIZE;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

/// Room for every member's departure and more. A stream that falls further behind is dropped.
const MAX_UNSENT: usize = 2 * MAX_WORLD_SIZE as usize;

pub struct Service {
    actor: Addr<CoordinatorActor>,
    sessions: Arc<Sessions>,
    opened: AtomicU64,
    assigner: Mutex<RankAssigner>,
}

impl Service {
    pub fn new(actor: Addr<CoordinatorActor>, sessions: Arc<Sessions>) -> Self {
        Self { actor, sessions, opened: AtomicU64::new(0), assigner: Mutex::default() }
    }
}

#[tonic::async_trait]
impl coordinator_server::Coordinator for Service {
    type JoinStream = ReceiverStream<Result<CoordinatorMessage, Status>>;

    #[tracing::instrument(name = "allrail.coordinator.assign", skip_all)]
    async fn assign(&self, request: Request<Roll>) -> Result<Response<Assignment>, Status> {
        let request = request.into_inner();
        let nodes = request.nodes;
        let timeout = Duration::from_millis(request.timeout_ms);
        let mut answer = self.assigner.lock().add(request)?;
        match tokio::time::timeout(timeout, &mut answer).await {
            Ok(Ok(ids)) => Ok(Response::new(Assignment { ids })),
            _ => Err(Status::deadline_exceeded(format!(
                "of {nodes} nodes, {}",
                self.assigner.lock().describe_arrivals()
            ))),
        }
    }

    async fn contacts(&self, request: Request<View>) -> Result<Response<View>, Status> {
        let view = self.actor.send(Contacts(request.into_inner().job)).await.map_err(stopped)?;
        view.map(Response::new).ok_or_else(|| Status::not_found("it does not know that job"))
    }

    async fn reserve(&self, request: Request<Hello>) -> Result<Response<Seat>, Status> {
        let number = self.actor.send(Reserve(request.into_inner())).await.map_err(stopped)??;
        Ok(Response::new(Seat { number }))
    }

    async fn describe(&self, _: Request<Empty>) -> Result<Response<Roster>, Status> {
        self.actor.send(Describe::Unchanged).await.map_err(stopped)?.map(Response::new)
    }

    async fn resize(&self, request: Request<Target>) -> Result<Response<Roster>, Status> {
        let size = request.into_inner().size;
        self.actor.send(Describe::Resized(size)).await.map_err(stopped)?.map(Response::new)
    }

    async fn retire(&self, request: Request<Leavers>) -> Result<Response<Roster>, Status> {
        let names = request.into_inner().names;
        self.actor.send(Describe::Retired(names)).await.map_err(stopped)?.map(Response::new)
    }

    #[tracing::instrument(name = "allrail.coordinator.join", skip_all)]
    async fn join(
        &self,
        request: Request<Streaming<MemberMessage>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let mut messages = request.into_inner();
        let first = tokio::time::timeout(allrail_wire::PROOF_LIMIT, messages.message()).await;
        let first = first.map_err(|_| Status::deadline_exceeded("no hello came"))??;
        let Some(Body::Hello(hello)) = first.and_then(|message| message.body) else {
            return Err(Status::failed_precondition("a stream must start with a hello"));
        };
        let session = self.opened.fetch_add(1, Ordering::Relaxed);
        let (replies, outgoing) = mpsc::channel(MAX_UNSENT);
        self.sessions.insert(session, replies);
        let actor = self.actor.clone();
        tokio::spawn(async move {
            // Waiting for each message to be handled bounds the mailbox by the number of streams.
            let _ = actor.send(Input::Hello(session, hello)).await;
            while let Ok(Some(message)) = messages.message().await {
                if let Some(body) = message.body {
                    let _ = actor.send(Input::Message(session, body)).await;
                }
            }
            actor.do_send(Input::Disconnected(session));
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

fn stopped(_: actix::MailboxError) -> Status {
    Status::unavailable("the coordinator has stopped")
}
