//! Every collective reaches an OTLP collector as a span.

use crate::puppets::{JobEnvironment, all_do, all_say, tell_all};
use allrail_integration::TEST_TIMEOUT;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use tonic::{Request, Response, Status};

struct Collector(Sender<Span>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request
            .into_inner()
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        scopes.flat_map(|scope| scope.spans).for_each(|span| self.0.send(span).unwrap());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
async fn each_collective_is_one_trace_with_a_span_from_every_rank() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let environment = JobEnvironment::new(3)
        .set("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        .set("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    let (sender, spans) = channel();
    let server =
        tonic::transport::Server::builder().add_service(TraceServiceServer::new(Collector(sender)));
    tokio::spawn(
        server.serve_with_incoming(tokio_stream::wrappers::TcpListenerStream::new(listener)),
    );
    let job = move || {
        let mut ranks =
            environment.set("ALLRAIL_RAIL_SPANS", 1).set("ALLRAIL_TRANSPORT", "tcp").connected();
        all_do(&mut ranks, "reduce 100 20");
        all_do(&mut ranks, "named loaded");
        tell_all(&mut ranks[..2], "barrier");
        let mut seen = Vec::<Span>::new();
        while seen.last().is_none_or(|span| span.name != "allrail.barrier (stuck)") {
            seen.push(spans.recv_timeout(TEST_TIMEOUT).unwrap());
        }
        ranks[2].tell("barrier");
        all_say(&ranks, "ok");
        all_do(&mut ranks, "reduce-and-reset 2 5");
        all_do(&mut ranks, "close");
        seen.into_iter().chain(spans.try_iter()).collect::<Vec<_>>()
    };
    let spans = tokio::task::spawn_blocking(job).await.unwrap();

    let mut traces = BTreeMap::<&str, BTreeMap<_, usize>>::new();
    let mut parents = Vec::new();
    for span in &spans {
        assert!(
            0 < span.start_time_unix_nano && span.start_time_unix_nano <= span.end_time_unix_nano
        );
        *traces.entry(&span.name).or_default().entry(&span.trace_id).or_default() += 1;
        let parent = spans.iter().find(|other| {
            (&other.trace_id, &other.span_id) == (&span.trace_id, &span.parent_span_id)
        });
        assert_eq!(
            parent.is_none(),
            span.parent_span_id.is_empty(),
            "{} lacks its parent",
            span.name
        );
        parents.extend(parent.map(|parent| (&parent.name[..], &span.name[..])));
    }
    assert!(traces["allrail.all-reduce"].values().eq(&[3; 25]));
    for name in
        ["allrail.barrier", "allrail.named-barrier", "allrail.startup", "allrail.startup.connect"]
    {
        assert!(traces[name].values().eq(&[3]), "{name}");
    }
    assert!(traces["allrail.barrier (stuck)"].keys().eq(traces["allrail.barrier"].keys()));
    for pair in [
        ("allrail.all-reduce", "rail tcp:lo"),
        ("allrail.barrier", "on rank 0"),
        ("allrail.startup", "on rank 2"),
        ("allrail.barrier", "waiting for rank 2"),
        ("allrail.named-barrier", "allrail.grpc"),
        ("allrail.startup.connect", "allrail.link.open"),
        ("allrail.failover", "allrail.link.open"),
    ] {
        assert!(parents.contains(&pair), "{pair:?}");
    }
}

#[test]
fn nothing_about_telemetry_stops_a_job() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let environment =
        JobEnvironment::new(1).set("OTEL_EXPORTER_OTLP_ENDPOINT", format!("https://{address}"));
    for (name, value, warning) in [
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s", "rank 0 ignores OTEL_EXPORTER_OTLP_TIMEOUT"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "unix:///run/otel", "rank 0 exports no spans"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such/file", "rank 0 exports no spans"),
        ("ALLRAIL_METRICS", &address, "rank 0 goes on without metrics"),
    ] {
        let mut rank = environment.set(name, value).connected().remove(0);
        rank.logged(warning);
        assert_eq!(rank.ask("reduce 10 1"), "ok");
    }
}
