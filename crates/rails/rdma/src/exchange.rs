//! Exchanges the parameters (records) of new queue pairs between members, over gRPC.

use allrail_grpc::{MAX_REQUEST_BYTES, Peers, describe, is_gone};
use allrail_proto::rdma_client::RdmaClient;
use allrail_proto::rdma_server::{Rdma, RdmaServer};
use allrail_proto::{QueuePairRecord, QueuePairRequest};
use allrail_rail::DialError;
use dashmap::DashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status};

/// The most requests that wait for one rail.
const MAX_WAITING: usize = 1024;

/// A peer's request for a queue pair, and where the answer goes.
pub type PairRequest = (QueuePairRequest, oneshot::Sender<io::Result<QueuePairRecord>>);

/// What all RDMA rails of one member share.
#[derive(Clone, Default)]
pub struct Exchange {
    peers: Arc<OnceLock<Arc<Peers>>>,
    /// Each rail's queue of requests, by endpoint.
    rails: Arc<DashMap<String, mpsc::Sender<PairRequest>>>,
}

impl Exchange {
    /// The service for the member's gRPC server. Its rails will call the others through `peers`.
    pub fn service(&self, peers: Arc<Peers>) -> RdmaServer<Self> {
        let _ = self.peers.set(peers);
        RdmaServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES)
    }

    /// The requests for any of `endpoints`.
    pub(crate) fn requests(&self, endpoints: Vec<String>) -> mpsc::Receiver<PairRequest> {
        let (sender, requests) = mpsc::channel(MAX_WAITING);
        endpoints.into_iter().for_each(|endpoint| _ = self.rails.insert(endpoint, sender.clone()));
        requests
    }

    pub(crate) async fn ask(
        &self,
        member: u32,
        request: QueuePairRequest,
    ) -> Result<QueuePairRecord, DialError> {
        let call = async {
            let peers = self.peers.get().ok_or_else(|| Status::unavailable("it is starting"))?;
            RdmaClient::new(peers.connection(member)?).pair(request).await
        };
        call.await.map(Response::into_inner).map_err(|status| match is_gone(&status) {
            true => DialError::Refused("it refuses connections".into()),
            false => DialError::Failed(describe(&status)),
        })
    }
}

#[tonic::async_trait]
impl Rdma for Exchange {
    async fn pair(
        &self,
        request: Request<QueuePairRequest>,
    ) -> Result<Response<QueuePairRecord>, Status> {
        let request = request.into_inner();
        let (sender, answer) = oneshot::channel();
        let rail = self.rails.get(&request.endpoint).map(|rail| rail.clone());
        let rail = rail.ok_or_else(|| Status::invalid_argument("it has no such RDMA port"))?;
        rail.try_send((request, sender))
            .map_err(|_| Status::unavailable("it is busy or closing"))?;
        let record = answer.await.map_err(|_| Status::unavailable("it has given up"))?;
        Ok(Response::new(
            record.map_err(|cause| Status::unavailable(format!("at its end, {cause}")))?,
        ))
    }
}
