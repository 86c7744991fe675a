//! An OTLP collector on loopback.

use crate::config::Protocol;
use axum::body::Bytes;
use axum::http::StatusCode;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::{Condvar, Mutex, MutexGuard};
use prost::Message;
use std::sync::Arc;
use std::time::Duration;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status};

#[derive(Default)]
pub struct State {
    /// All spans but the rank labels.
    pub spans: Vec<Span>,
    pub labels: Vec<Span>,
    pub resource: Vec<KeyValue>,
    pub refusing: bool,
    /// Whether a refusal forbids a retry.
    pub rejecting: bool,
    pub refusals: usize,
}

#[derive(Clone, Default)]
pub struct Collector(Arc<(Mutex<State>, Condvar)>);

impl Collector {
    /// Returns the collector and its address. It serves until the process ends.
    pub fn start(protocol: Protocol) -> (Self, String) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let collector = Self::default();
        let serve = collector.clone().serve(protocol, listener);
        std::thread::spawn(|| {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(serve);
        });
        (collector, address)
    }

    pub fn when(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.0.0.lock();
        let limit = Duration::from_secs(60);
        assert!(!self.0.1.wait_while_for(&mut state, |state| !ready(state), limit).timed_out());
        state
    }

    pub fn now(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    async fn serve(self, protocol: Protocol, listener: std::net::TcpListener) {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        if protocol == Protocol::Grpc {
            let server = tonic::transport::Server::builder();
            let incoming = TcpListenerStream::new(listener);
            return server
                .serve_with_incoming(TraceServiceServer::new(self), incoming)
                .await
                .unwrap();
        }
        let handler = move |body: Bytes| async move {
            let taken = self.take(Message::decode(body).unwrap());
            match (taken, self.now().rejecting) {
                (true, _) => StatusCode::OK,
                (_, true) => StatusCode::BAD_REQUEST,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            }
        };
        let router = axum::Router::new().route("/v1/traces", axum::routing::post(handler));
        axum::serve(listener, router).await.unwrap();
    }

    fn take(&self, request: ExportTraceServiceRequest) -> bool {
        let mut state = self.now();
        self.0.1.notify_all();
        if state.refusing {
            state.refusals += 1;
            return false;
        }
        for batch in request.resource_spans {
            state.resource = batch.resource.unwrap().attributes;
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let is_label = span.name.starts_with("on rank");
                if is_label { &mut state.labels } else { &mut state.spans }.push(span);
            }
        }
        true
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let taken = self.take(request.into_inner());
        let refusal = if self.now().rejecting {
            Status::invalid_argument("")
        } else {
            Status::unavailable("")
        };
        taken.then(|| Response::new(Default::default())).ok_or(refusal)
    }
}
