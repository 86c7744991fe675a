//! Carries a gRPC connection through other members, for one that has lost its own way.
//!
//! Each step is a connection of its own, with the job's token and TLS.

use crate::client::{Io, connect_by, describe};
use crate::peers::Directory;
use crate::{MAX_REQUEST_BYTES, Peers};
use allrail_proto::Passage;
use allrail_proto::tunnel_client::TunnelClient;
use allrail_proto::tunnel_server::{self, TunnelServer};
use allrail_types::Member;
use allrail_wire::MAX_RELAYS;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::{Request, Response, Status, Streaming};

const CHUNK_BYTES: usize = 16 << 10;
pub(crate) const OPEN_LIMIT: Duration = Duration::from_secs(5);

/// A stream to the last of `route`, or through all of it to the coordinator.
pub(crate) async fn open(
    directory: Arc<Directory>,
    route: Vec<Member>,
    to_coordinator: bool,
) -> io::Result<Box<dyn Io>> {
    let goal = route.last().copied().filter(|_| !to_coordinator);
    let (next, rest) = match route[..] {
        [] if to_coordinator => return directory.direct(goal, goal).await,
        [_] if !to_coordinator => return directory.direct(goal, goal).await,
        [next, ref rest @ ..] if rest.len() <= MAX_RELAYS => (next, rest.to_vec()),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    let access = directory.access.clone();
    let incarnation = directory.contact(next)?.1;
    let mut client = TunnelClient::new(connect_by(
        move || directory.clone().direct(Some(next), goal),
        &access,
        Some(incarnation),
    ));
    let (near, far) = tokio::io::duplex(CHUNK_BYTES);
    let (reader, writer) = tokio::io::split(far);
    let first = Passage { route: rest, to_coordinator, bytes: Vec::new() };
    let answer = client.open(stream::iter([first]).chain(chunks(reader)).boxed()).boxed().await;
    // What a step says of the next must not be taken for the goal's own refusal.
    let incoming = answer.map_err(|status| io::Error::other(describe(&status)))?.into_inner();
    tokio::spawn(pour(incoming, writer).map(|()| drop(client)));
    Ok(Box::new(near))
}

fn chunks(reader: impl AsyncRead + Unpin) -> impl Stream<Item = Passage> {
    stream::unfold(reader, |mut reader| async {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        reader.read_buf(&mut bytes).await.ok().filter(|&count| count > 0)?;
        Some((Passage { bytes, ..Passage::default() }, reader))
    })
}

async fn pour(mut incoming: Streaming<Passage>, mut writer: impl AsyncWrite + Unpin) {
    while let Ok(Some(Passage { bytes, .. })) = incoming.message().await
        && writer.write_all(&bytes).await.is_ok()
        && writer.flush().await.is_ok()
    {}
    let _ = writer.shutdown().await;
}

pub struct Service(Arc<Directory>);

/// The service through which other members reach what this one can.
pub fn tunnel_service(peers: &Peers) -> TunnelServer<Service> {
    TunnelServer::new(Service(peers.directory.clone())).max_decoding_message_size(MAX_REQUEST_BYTES)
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
            open(self.0.clone(), first.route, first.to_coordinator).await
        };
        let onward = self.0.round_trip.within(OPEN_LIMIT, onward).await;
        let onward = onward.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
        let (reader, writer) =
            tokio::io::split(onward.map_err(|cause| Status::unavailable(cause.to_string()))?);
        tokio::spawn(pour(incoming, writer));
        Ok(Response::new(chunks(reader).map(Ok).boxed()))
    }
}
