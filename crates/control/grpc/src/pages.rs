//! Plain HTTP for metrics and probes, which need no token.

use hyper::header::CONTENT_TYPE;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;

/// The most connections at once, and how long each may take.
const MAX_CONNECTIONS: usize = 8;
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);
const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers each path with what `page` has for it, for as long as the current tokio runtime runs.
pub fn serve_pages(
    listener: TcpListener,
    page: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let page = Arc::new(page);
    let answer = hyper::service::service_fn(move |request: hyper::Request<_>| {
        let body = page(request.uri().path());
        let status = if body.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
        let response = Response::builder().status(status).header(CONTENT_TYPE, FORMAT);
        std::future::ready(response.body(body.unwrap_or_default()))
    });
    tokio::spawn(async move {
        let mut open = VecDeque::<JoinHandle<_>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            allrail_net::keep_from_children(&stream);
            open.retain(|task| !task.is_finished());
            // The oldest makes room, so that stalled ones lock nobody out.
            if open.len() == MAX_CONNECTIONS {
                open.pop_front().inspect(JoinHandle::abort);
            }
            let serve = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), answer.clone());
            open.push_back(tokio::spawn(tokio::time::timeout(CONNECTION_LIMIT, serve)));
        }
    });
    Ok(())
}
