//! The gRPC service that receives arrivals from peers.

use crate::actor::{Arrived, Barrier};
use crate::state::{News, RoundId};
use actix::Addr;
use allrail_grpc::MAX_REQUEST_BYTES;
use allrail_proto::barrier_server::{self, BarrierServer};
use allrail_proto::{Arrival, ArrivalAnswer};
use allrail_types::GroupId;
use tonic::{Request, Response, Status};

pub struct Service(Addr<Barrier>);

/// The gRPC service in front of `actor`.
pub fn service(actor: Addr<Barrier>) -> BarrierServer<Service> {
    BarrierServer::new(Service(actor)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl barrier_server::Barrier for Service {
    async fn arrive(&self, request: Request<Arrival>) -> Result<Response<ArrivalAnswer>, Status> {
        let Arrival { group, name, generation, values, is_direct, leaver } = request.into_inner();
        let id = RoundId { group: GroupId(group), name, generation };
        let values = values.into_iter().map(|(member, value)| (member, value.into())).collect();
        let answer = self.0.send(Arrived(id, News { values, is_direct, leaver })).await;
        let value = answer
            .map_err(|_| Status::unavailable("it is closing"))?
            .map_err(|error| Status::resource_exhausted(error.to_string()))?;
        Ok(Response::new(ArrivalAnswer { value: value.map(|value| value.to_vec()) }))
    }
}
