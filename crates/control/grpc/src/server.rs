//! A gRPC server that refuses calls without the job's token, and soon closes their connections.

use crate::acceptor::{Acceptor, Unproven};
use crate::{Access, INCARNATION_KEY};
use allrail_net::Stream;
use allrail_telemetry::context;
use allrail_wire::{PROOF_LIMIT, max_unproven};
use futures_util::StreamExt;
use std::io;
use std::net::TcpListener;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::codegen::http;
use tonic::service::{Interceptor, InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tonic::{Request, Status};
use tonic_health::server::HealthReporter;
use tonic_reflection::server::Builder;
use tracing::Span;

const MAX_CALLS_PER_CONNECTION: u32 = 256;
/// The longest request that needs no token.
const PUBLIC_BYTES: usize = 1024;

/// Checks each incoming call's TLS, token and incarnation.
#[derive(Clone)]
pub struct Authenticator {
    /// The job's secret and certificates.
    pub access: Access,
    /// On a member's server, that member's incarnation. Calls meant for another are refused.
    pub incarnation: Option<u64>,
}

impl Interceptor for Authenticator {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let metadata = |key| request.metadata().get(key).map_or(&[][..], |value| value.as_bytes());
        // Health checks and reflection need no token. Their connections stay unproven, and so are
        // soon closed.
        if request.extensions().get::<Public>().is_some() {
            return Ok(request);
        }
        let connection = request.extensions().get::<(Arc<Unproven>, bool)>();
        if self.access.tls.is_some() && !connection.is_some_and(|&(_, secure)| secure) {
            return Err(Status::unauthenticated(
                "the job uses TLS: ALLRAIL_TLS must be set everywhere",
            ));
        }
        if !self.access.token.accepts(metadata("authorization")) {
            return Err(Status::unauthenticated(
                "the token is wrong: ALLRAIL_TOKEN must be the same everywhere, or else all must be one user's and share /tmp",
            ));
        }
        if self.incarnation.is_some_and(|own| {
            ![&[], own.to_string().as_bytes()].contains(&metadata(INCARNATION_KEY))
        }) {
            return Err(Status::not_found("another process has taken its address"));
        }
        if let Some((unproven, _)) = connection {
            unproven.mark_proven();
        }
        Ok(request)
    }
}

/// Marks a call to the health or reflection service.
#[derive(Clone)]
struct Public;

fn mark_public<B>(mut request: http::Request<B>) -> http::Request<B> {
    if request.uri().path().starts_with("/grpc.") {
        request.extensions_mut().insert(Public);
    }
    request
}

/// A call gets a span only if its caller has one.
fn trace(request: &http::Request<()>) -> Span {
    let parent =
        request.headers().get(context::TRACEPARENT).and_then(|parent| parent.to_str().ok());
    let known =
        request.uri().path().strip_prefix("/allrail.v1.").filter(|method| method.len() < 32);
    parent.zip(known).map_or_else(Span::none, |(parent, method)| {
        context::with_remote_parent(
            tracing::info_span!("allrail.grpc", otel.kind = "server", rpc.method = method),
            parent,
        )
    })
}

/// Serves `routes`, health checks and reflection for as long as the current actix system runs. The
/// server reports itself healthy until the returned reporter says otherwise.
pub fn serve(
    listener: TcpListener,
    guard: Authenticator,
    routes: Routes,
) -> io::Result<HealthReporter> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let schema = || {
        let files = [allrail_proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET];
        files.into_iter().fold(Builder::configure(), Builder::register_encoded_file_descriptor_set)
    };
    let routes = routes
        .add_service(health.max_decoding_message_size(PUBLIC_BYTES))
        .add_service(
            schema().build_v1().map_err(io::Error::other)?.max_decoding_message_size(PUBLIC_BYTES),
        )
        .add_service(
            schema()
                .build_v1alpha()
                .map_err(io::Error::other)?
                .max_decoding_message_size(PUBLIC_BYTES),
        );
    let incoming = Acceptor::new(listener, max_unproven(), PROOF_LIMIT)?.incoming();
    let tls = guard.access.tls.clone();
    let secure = move |(stream, unproven)| {
        let tls = tls.clone();
        async move {
            Stream::accept_either(stream, tls.as_ref())
                .await
                .map(|stream| AcceptedStream { stream, unproven })
        }
    };
    // The acceptor limits how many handshakes run at once, and how long each takes.
    let incoming = incoming
        .map(secure)
        .buffer_unordered(usize::MAX)
        .filter(|stream| std::future::ready(stream.is_ok()));
    let mut server = Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .trace_fn(trace)
        .layer(tower::util::MapRequestLayer::new(mark_public))
        .layer(InterceptorLayer::new(guard));
    actix::spawn(server.add_routes(routes).serve_with_incoming(incoming));
    Ok(reporter)
}

/// An accepted connection, with the handle through which the acceptor can close it.
pub(crate) struct AcceptedStream {
    pub stream: Stream,
    pub unproven: Arc<Unproven>,
}

impl Connected for AcceptedStream {
    /// The acceptor's handle, and whether the connection uses TLS.
    type ConnectInfo = (Arc<Unproven>, bool);

    fn connect_info(&self) -> Self::ConnectInfo {
        (self.unproven.clone(), matches!(self.stream, Stream::Secure(_)))
    }
}

impl AsyncRead for AcceptedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for AcceptedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
