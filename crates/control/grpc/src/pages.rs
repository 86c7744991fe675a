//! Plain HTTP for metrics and health checks, which need no token.

use crate::acceptor::Acceptor;
use crate::server::AcceptedStream;
use allrail_net::Stream;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::http::{StatusCode, Uri};
use futures_util::StreamExt;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use tonic::transport::Server;

/// The most connections at once.
const MAX_CONNECTIONS: usize = 8;
/// How long a connection may stay open.
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);
const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers each request with `page(path)`, or with 404 for `None`. Runs for as long as the current
/// tokio runtime does.
pub fn serve_pages(
    listener: TcpListener,
    page: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
) -> io::Result<()> {
    serve_shared(listener, Arc::new(page))
}

type Page = dyn Fn(&str) -> Option<String> + Send + Sync;

/// Not generic, or else each caller would compile an HTTP server of its own.
fn serve_shared(listener: TcpListener, page: Arc<Page>) -> io::Result<()> {
    let router = axum::Router::new().fallback(async move |uri: Uri| {
        (
            [(CONTENT_TYPE, FORMAT), (CONNECTION, "close")],
            page(uri.path()).ok_or(StatusCode::NOT_FOUND),
        )
    });
    // `axum::serve` would set no limits. These connections stay unproven, so the acceptor's limits
    // always apply to them.
    let incoming = Acceptor::new(listener, MAX_CONNECTIONS, CONNECTION_LIMIT)?.incoming();
    let incoming = incoming.map(|(stream, unproven)| {
        io::Result::Ok(AcceptedStream { stream: Stream::Plain(stream), unproven })
    });
    let mut server = Server::builder().accept_http1(true).max_concurrent_streams(1);
    tokio::spawn(server.add_routes(router.into()).serve_with_incoming(incoming));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    #[tokio::test]
    async fn pages_are_served_though_idle_clients_hold_every_connection() {
        let listener = crate::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        serve_pages(listener, |path| (path == "/metrics").then(|| "up 1".into())).unwrap();
        let mut idle = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        let get = async |path| {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
            let mut answer = String::new();
            stream.read_to_string(&mut answer).await.unwrap();
            answer
        };
        let page = get("/metrics").await;
        assert!(page.starts_with("HTTP/1.1 200") && page.ends_with("up 1"), "{page}");
        assert!(page.contains(FORMAT), "{page}");
        assert!(get("/other").await.starts_with("HTTP/1.1 404"));
        assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0, "the oldest has made room");
    }
}
