//! The service that relays another member's gRPC connection.

use crate::connector::Connector;
use crate::tunnel::{OPEN_LIMIT, read_chunks, write_chunks};
use crate::{MAX_REQUEST_BYTES, Peers};
use allrail_proto::Passage;
use allrail_proto::tunnel_server::{self, TunnelServer};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use std::io;
use std::sync::Arc;
use tonic::{Request, Response, Status, Streaming};

pub struct Service(Arc<Connector>);

/// The service through which other members use this one as a relay.
pub fn tunnel_service(peers: &Peers) -> TunnelServer<Service> {
    TunnelServer::new(Service(peers.connector.clone())).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl tunnel_server::Tunnel for Service {
    type OpenStream = BoxStream<'static, Result<Passage, Status>>;

    async fn open(
        &self,
        request: Request<Streaming<Passage>>,
    ) -> Result<Response<Self::OpenStream>, Status> {
        let mut incoming = request.into_inner();
        let onward = async {
            let first = incoming.message().await.map_err(io::Error::other)?.unwrap_or_default();
            self.0.clone().tunnel(first.route, first.to_coordinator).await
        };
        let onward = self.0.round_trip.within(OPEN_LIMIT, onward).await;
        let onward = onward.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
        let (reader, writer) =
            tokio::io::split(onward.map_err(|cause| Status::unavailable(cause.to_string()))?);
        tokio::spawn(write_chunks(incoming, writer));
        Ok(Response::new(read_chunks(reader).map(Ok).boxed()))
    }
}
