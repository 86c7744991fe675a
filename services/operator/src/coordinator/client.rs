//! A client for a job's coordinator.

use crate::cluster::Cluster;
use crate::common::Result;
use crate::objects::COORDINATOR_PORT;
use allrail_grpc::{Access, Connection, MAX_RESPONSE_BYTES, describe};
use allrail_net::Tls;
use allrail_proto::coordinator_client::CoordinatorClient;
use allrail_proto::{Empty, Leavers, Roster};
use allrail_wire::Token;
use k8s_openapi::api::core::v1::Secret;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tonic::{Code, Response, Status};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
/// The most names in one request. The rest are sent in the next reconciliation.
const MAX_LEAVERS: usize = 2048;

pub struct Coordinator(CoordinatorClient<Connection>);

impl Coordinator {
    pub async fn at(ip: IpAddr, cluster: &Cluster) -> Result<Self> {
        let mut access = Access { token: Token::new(&cluster.token().await?), tls: None };
        if let Some(name) = &cluster.job.spec.tls_secret {
            let secret = cluster.get::<Secret>(name).await?;
            let files = secret.and_then(|secret| secret.data).unwrap_or_default();
            let open = |file: &str| Ok(files.get(file).ok_or(io::ErrorKind::NotFound)?.0.clone());
            access.tls =
                Some(Tls::read(open).map_err(|cause| format!("in the Secret {name}: {cause}"))?);
        }
        let address = SocketAddr::new(ip, COORDINATOR_PORT);
        let client = CoordinatorClient::new(allrail_grpc::connect(vec![address], &access, None));
        Ok(Self(client.max_decoding_message_size(MAX_RESPONSE_BYTES)))
    }

    /// Returns the roster, which is empty until a rank has joined.
    pub async fn describe(&mut self) -> Result<Roster> {
        answer(self.0.describe(Empty {})).await
    }

    pub async fn retire(&mut self, mut names: Vec<String>) -> Result<Roster> {
        names.truncate(MAX_LEAVERS);
        answer(self.0.retire(Leavers { names })).await
    }
}

async fn answer(call: impl Future<Output = Result<Response<Roster>, Status>>) -> Result<Roster> {
    match tokio::time::timeout(RESPONSE_TIMEOUT, call).await {
        Ok(Ok(roster)) => Ok(roster.into_inner()),
        Ok(Err(status)) if status.code() == Code::NotFound => Ok(Roster::default()),
        Ok(Err(status)) => Err(format!("cannot ask the coordinator: {}", describe(&status)).into()),
        Err(_) => Err("the coordinator does not answer".into()),
    }
}
