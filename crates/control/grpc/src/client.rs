//! gRPC clients.

use crate::{Access, INCARNATION_KEY, RoundTrip};
use allrail_net::{Stream, Tls};
use allrail_telemetry::context;
use futures_util::TryFutureExt;
use hyper_util::rt::TokioIo;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

/// How long connecting may take. Callers that cannot wait this long have their own timeouts.
const CONNECT_LIMIT: Duration = Duration::from_secs(60);
/// The kernel drops a connection whose host is silent for this long, or longer if the host is
/// distant. Nothing is lost by that, since calls are retried.
const MIN_SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// The most addresses that are tried for one host.
const MAX_ADDRESSES: usize = 64;

/// A gRPC connection whose calls carry the job's credentials.
pub type Connection = InterceptedService<Channel, AddCredentials>;

/// Adds the token, the trace context and the callee's incarnation to each call.
#[derive(Clone)]
pub struct AddCredentials {
    bearer: AsciiMetadataValue,
    incarnation: Option<u64>,
}

impl Interceptor for AddCredentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.bearer.clone());
        if let Some(Ok(parent)) = context::traceparent().map(|parent| parent.parse()) {
            request.metadata_mut().insert(context::TRACEPARENT, parent);
        }
        if let Some(incarnation) = self.incarnation {
            request.metadata_mut().insert(INCARNATION_KEY, incarnation.into());
        }
        Ok(request)
    }
}

/// Returns a connection that opens on first use, and again whenever it breaks. Must be called
/// inside tokio.
///
/// It goes to the first of `addresses`, or to another if the first does not answer. With an
/// `incarnation`, only that process will answer, and the other addresses are tried only if they are
/// [nearby](allrail_devices::nearby).
pub fn connect(
    addresses: Vec<SocketAddr>,
    access: &Access,
    incarnation: Option<u64>,
) -> Connection {
    let tls = access.tls.clone();
    let open = move || {
        let addresses = addresses.clone();
        let tls = tls.clone();
        async move {
            let is_verified = |_| incarnation.is_none();
            let stream = dial(&addresses, tls.as_ref(), &RoundTrip::default(), is_verified).await?;
            Ok(Box::new(stream) as Box<dyn Io>)
        }
    };
    connect_with(open, access, incarnation)
}

/// Any stream of bytes.
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Connects to the first of `addresses`, or else to another that is nearby or `is_verified`.
pub(crate) async fn dial(
    addresses: &[SocketAddr],
    tls: Option<&Tls>,
    round_trip: &RoundTrip,
    is_verified: impl Fn(IpAddr) -> bool,
) -> io::Result<Stream> {
    let (&first, others) = addresses.split_first().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let near = allrail_devices::nearby(others);
    let others =
        others.iter().copied().filter(|other| near.contains(other) || is_verified(other.ip()));
    let stream = allrail_net::dial_first(first, others.collect()).await?;
    let recovery_time = allrail_net::health(&stream)?.recovery_time;
    allrail_net::tune_for_control(
        &stream,
        round_trip.stretch(MIN_SILENCE_LIMIT).max(3 * recovery_time),
    )?;
    Stream::connect(stream, tls).await
}

/// A connection that calls `open` whenever it needs a stream.
pub(crate) fn connect_with<F>(
    open: impl Fn() -> F + Send + 'static,
    access: &Access,
    incarnation: Option<u64>,
) -> Connection
where
    F: Future<Output = io::Result<Box<dyn Io>>> + Send + 'static,
{
    let dial = tower::service_fn(move |_| open().map_ok(TokioIo::new));
    let mut bearer: AsciiMetadataValue = access.token.bearer().parse().expect("a bearer is ASCII");
    bearer.set_sensitive(true);
    let endpoint = Endpoint::from_static("http://allrail").connect_timeout(CONNECT_LIMIT);
    InterceptedService::new(
        endpoint.connect_with_connector_lazy(dial),
        AddCredentials { bearer, incarnation },
    )
}

/// Lists `first`, and then those of `others` that parse as addresses.
pub fn addresses(first: SocketAddr, others: &[String]) -> Vec<SocketAddr> {
    let others = others.iter().take(MAX_ADDRESSES).filter_map(|other| other.parse().ok());
    [first].into_iter().chain(others.filter(|&other| other != first)).collect()
}

/// Whether a call failed because of its token or its TLS, so that retrying is useless.
pub fn is_auth_failure(status: &Status) -> bool {
    // If a TLS alert comes after the handshake, the HTTP/2 layer keeps only its text.
    let alert = describe(status).starts_with("received fatal alert");
    let refused = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref().is_some_and(allrail_net::is_tls_refusal)
    };
    status.code() == Code::Unauthenticated || alert || causes(status).any(refused)
}

/// Whether a failed call shows that the process it was meant for no longer exists.
pub fn is_gone(status: &Status) -> bool {
    let refused = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::ConnectionRefused;
    matches!(status.code(), Code::NotFound | Code::Unauthenticated)
        || causes(status).any(|cause| cause.downcast_ref().is_some_and(refused))
}

/// The root cause of a failed call, in words.
pub fn describe(status: &Status) -> String {
    causes(status).last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(std::error::Error::source(status), |cause| cause.source())
}
