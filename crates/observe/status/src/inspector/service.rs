//! The report over gRPC.

use super::Inspector;
use allrail_grpc::MAX_REQUEST_BYTES;
use allrail_proto::inspector_server::{self, InspectorServer};
use allrail_proto::{RankReport, ReportRequest};
use std::sync::{Arc, OnceLock};
use tonic::{Request, Response, Status};

/// How many of a rank's latest calls its report lists.
const REPORTED_CALLS: usize = 4;
const MAX_STACK_BYTES: usize = 64 << 10;

static STACKS: OnceLock<fn() -> String> = OnceLock::new();

/// Sets the function that gives the stack traces in the reports of this process's ranks. It must
/// return within a second.
pub fn provide_stacks(stacks: fn() -> String) {
    let _ = STACKS.set(stacks);
}

pub struct Service(Arc<Inspector>);

/// The gRPC service in front of `inspector`.
pub fn service(inspector: Arc<Inspector>) -> InspectorServer<Service> {
    InspectorServer::new(Service(inspector)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl inspector_server::Inspector for Service {
    async fn report(
        &self,
        request: Request<ReportRequest>,
    ) -> Result<Response<RankReport>, Status> {
        let ReportRequest { stack, logging } = request.into_inner();
        let mut report = self.0.report(REPORTED_CALLS, logging);
        if let Some(&stacks) = STACKS.get().filter(|_| stack) {
            report.stack = tokio::task::spawn_blocking(stacks).await.unwrap_or_default();
            report.stack.truncate(report.stack.floor_char_boundary(MAX_STACK_BYTES));
        }
        Ok(Response::new(report))
    }
}
