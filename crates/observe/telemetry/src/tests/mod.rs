//! Exports to collectors in this process.

mod collector;

use crate::config::Protocol::{self, Grpc, Http};
use crate::{Caller, Exporter, Part, Record, Recorder};
use allrail_types::{Algorithm, Call, DType, ErrorKind, GroupId, MemberNames, Op, Operation, Rank};
use collector::Collector;
use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags, TraceState};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value::Value};
use opentelemetry_proto::tonic::trace::v1::{Span, status::StatusCode};
use std::collections::HashSet;
use std::ffi::OsString;
use std::sync::Arc;

const CAPACITY: usize = crate::recorder::CAPACITIES[1];

pub const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
pub const PROTOCOL: &str = "OTEL_EXPORTER_OTLP_PROTOCOL";

pub fn lookup(variables: &[(&str, &str)]) -> impl Fn(&str) -> Option<OsString> {
    |name| variables.iter().find(|variable| variable.0 == name).map(|variable| variable.1.into())
}

pub fn record(sequence: u64) -> Record {
    let mut call = Call::new(Operation::AllReduce, DType::F32, 2);
    call.op = Some(Op::Sum);
    Record {
        call,
        group: GroupId::WORLD,
        epoch: 1,
        sequence,
        group_rank: 1,
        group_size: 4,
        algorithm: Algorithm::Ring,
        bytes: 8,
        queued: false,
        started: 1000,
        began: 1000,
        ended: 1300,
        waited: 0,
        longest: (0, 0),
        late: None,
        rails: 0b101,
        part: Part::Whole,
        failure: None,
        caller: Caller::default(),
    }
}

fn export(recorder: &Arc<Recorder>, protocol: Protocol, address: &str, rank: Rank) -> Exporter {
    start(&[(ENDPOINT, address), (PROTOCOL, &format!("{protocol:?}"))], rank, recorder)
}

fn start(variables: &[(&str, &str)], rank: Rank, recorder: &Arc<Recorder>) -> Exporter {
    let variables = [variables, &[("OTEL_EXPORTER_OTLP_INSECURE", "true")]].concat();
    let config = crate::config::Config::read(&lookup(&variables), &mut Vec::new());
    Exporter::start(config.unwrap().unwrap(), rank, "this rank", 4, recorder.clone()).unwrap()
}

fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    match attributes.iter().find(|pair| pair.key == key)?.value.clone()?.value? {
        Value::StringValue(text) => Some(text),
        Value::IntValue(number) => Some(number.to_string()),
        Value::BoolValue(flag) => Some(flag.to_string()),
        other => panic!("{other:?}"),
    }
}

fn sequence(span: &Span) -> u64 {
    attribute(&span.attributes, "allrail.sequence").unwrap().parse().unwrap()
}

#[test]
fn a_burst_arrives_whole_on_both_protocols() {
    for protocol in [Grpc, Http] {
        let (collector, address) = Collector::start(protocol);
        let recorder = Arc::default();
        let _exporter = export(&recorder, protocol, &address, 0);
        (0..10_000).for_each(|sequence| recorder.push(record(sequence)));
        let state = collector.when(|state| state.spans.len() >= 10_000);
        assert!(state.spans.iter().map(sequence).eq(0..10_000));
        let traces: HashSet<_> = state.spans.iter().map(|span| &span.trace_id).collect();
        assert_eq!(traces.len(), 10_000);
    }
}

#[tokio::test]
async fn dropping_inside_a_runtime_sends_the_record_with_its_fields() {
    for protocol in [Grpc, Http] {
        let (collector, address) = Collector::start(protocol);
        let recorder = Arc::default();
        let exporter = export(&recorder, protocol, &address, 3);
        let error = MemberNames::RANKS.lost(2, "its connection was reset");
        exporter.set_job(1, &["shm", "tcp:a", "tcp:b"].map(String::from));
        exporter.set_failure(&error);
        recorder.push(Record { failure: Some(ErrorKind::RankLost), ..record(7) });
        drop(exporter);

        let state = collector.now();
        let [span] = &state.spans[..] else { panic!("{:?}", state.spans) };
        assert_eq!(span.name, "allrail.all-reduce");
        assert_eq!(span.end_time_unix_nano - span.start_time_unix_nano, 300);
        let status = span.status.as_ref().unwrap();
        assert_eq!((status.code(), &status.message), (StatusCode::Error, &error.to_string()));
        for (attributes, key, value) in [
            (&span.attributes, "allrail.group", "world"),
            (&span.attributes, "allrail.sequence", "7"),
            (&span.attributes, "allrail.dtype", "f32"),
            (&span.attributes, "allrail.op", "sum"),
            (&span.attributes, "allrail.bytes", "8"),
            (&span.attributes, "allrail.algorithm", "ring"),
            (&span.attributes, "allrail.rails", "shm,tcp:b"),
            (&span.attributes, "allrail.error", "RankLost"),
            (&state.resource, "service.name", "allrail"),
            (&state.resource, "allrail.rank", "3"),
            (&state.resource, "allrail.world_size", "4"),
        ] {
            assert_eq!(attribute(attributes, key).as_deref(), Some(value), "{key}");
        }
    }
}

#[test]
fn a_collective_is_one_trace_across_the_ranks_of_one_job() {
    let (collector, address) = Collector::start(Grpc);
    for (job, rank) in [((1, 0), 0), ((1, 0), 1), ((2, 0), 0), ((1, 1), 0)] {
        let recorder = Arc::default();
        let exporter = export(&recorder, Grpc, &address, rank);
        exporter.set_job(job.0, &[]);
        recorder.push(Record { epoch: job.1, ..record(0) });
    }
    let spans = &collector.now().spans;
    assert_eq!(spans[0].trace_id, spans[1].trace_id);
    assert_ne!(spans[0].span_id, spans[1].span_id);
    assert!(spans[2..].iter().all(|span| span.trace_id != spans[0].trace_id));
}

#[test]
fn root_spans_are_labelled_with_their_rank_but_in_a_flood_only_slow_calls_are() {
    for (quick_calls, labelled) in [(1, 3), (200, 2)] {
        let (collector, address) = Collector::start(Grpc);
        let recorder = Arc::new(Recorder::new());
        recorder.push(Record { ended: 1 << 30, ..record(0) });
        (1..=quick_calls).for_each(|sequence| recorder.push(record(sequence)));
        let exporter = export(&recorder, Grpc, &address, 2);
        tracing::dispatcher::with_default(&exporter.dispatch(), || {
            tracing::info_span!("start-up").in_scope(|| drop(tracing::info_span!("phase")));
        });
        drop(exporter);

        let state = collector.now();
        assert_eq!(state.labels.len(), labelled);
        assert_eq!(state.labels[0].parent_span_id, state.spans[0].span_id);
        for label in &state.labels {
            let root =
                state.spans.iter().find(|span| span.span_id == label.parent_span_id).unwrap();
            assert_eq!((&label.name[..], &label.trace_id), ("on rank 2", &root.trace_id));
            assert!(root.parent_span_id.is_empty());
            let times = [label.start_time_unix_nano, label.end_time_unix_nano];
            assert_eq!(times, [root.start_time_unix_nano; 2]);
        }
    }
}

#[test]
fn a_span_links_to_its_caller_and_only_our_targets_are_exported() {
    let (collector, address) = Collector::start(Grpc);
    let recorder = Arc::new(Recorder::new());
    let ids = SpanContext::new(5.into(), 6.into(), TraceFlags::SAMPLED, true, TraceState::NONE);
    let _outer = opentelemetry::Context::new().with_remote_span_context(ids).attach();
    assert!(recorder.caller().span_context().is_none());

    let exporter = export(&recorder, Grpc, &address, 0);
    recorder.push(Record { caller: recorder.caller(), ..record(0) });
    let step = || tracing::info_span!("step");
    drop(step());
    tracing::dispatcher::with_default(&exporter.dispatch(), || {
        drop(tracing::info_span!(target: "h2", "foreign"));
        step().in_scope(|| recorder.push(Record { caller: recorder.caller(), ..record(1) }));
    });
    drop(exporter);

    let state = collector.now();
    let (steps, calls): (Vec<_>, Vec<_>) = state.spans.iter().partition(|span| span.name == "step");
    assert_eq!((steps.len(), calls.len()), (1, 2));
    assert_eq!(calls[0].links[0].span_id, 6u64.to_be_bytes());
    assert_eq!(calls[1].links[0].span_id, steps[0].span_id);
}

#[test]
fn after_an_outage_slow_and_failed_calls_come_first_and_what_was_lost_is_counted() {
    for protocol in [Grpc, Http] {
        let (collector, address) = Collector::start(protocol);
        let recorder = Arc::default();
        collector.now().refusing = true;
        let _exporter = export(&recorder, protocol, &address, 0);
        let count = CAPACITY as u64 + 100;
        recorder.push(Record { ended: 1 << 30, ..record(1) });
        recorder.push(Record { failure: Some(ErrorKind::Timeout), ..record(2) });
        (0..count).for_each(|sequence| recorder.push(record(sequence)));
        // The first refusal may be of a request that was made before the last push.
        let before = collector.now().refusals;
        collector.when(|state| state.refusals > before).refusing = false;

        let state = collector.when(|state| state.spans.len() >= CAPACITY + 2);
        assert!(state.spans.iter().map(sequence).eq([1, 2].into_iter().chain(100..count)));
        assert_eq!(recorder.lost_spans(), 100);
        let lost = |span: &Span| attribute(&span.attributes, "allrail.lost_spans");
        assert_eq!(state.spans.iter().filter_map(lost).collect::<Vec<_>>(), ["100"]);
    }
}

#[test]
fn a_rejected_batch_is_counted_and_not_sent_again() {
    for protocol in [Grpc, Http] {
        let (collector, address) = Collector::start(protocol);
        let recorder = Arc::default();
        collector.now().refusing = true;
        collector.now().rejecting = true;
        let _exporter = export(&recorder, protocol, &address, 0);
        recorder.push(record(0));
        collector.when(|state| state.refusals > 0).refusing = false;
        recorder.push(record(1));
        assert_eq!(sequence(&collector.when(|state| !state.spans.is_empty()).spans[0]), 1);
        assert_eq!(recorder.lost_spans(), 2, "the call's span and its label");
    }
}

#[test]
fn a_dead_or_silent_collector_does_not_hold_up_the_job() {
    for (protocol, silent) in [(Grpc, false), (Http, false), (Grpc, true), (Http, true)] {
        // Bound but not listening, the port refuses connections and no other test can take it.
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        if silent {
            rustix::net::listen(&socket, 8).unwrap();
        }
        let recorder = Arc::default();
        let exporter = export(&recorder, protocol, &socket.local_addr().unwrap().to_string(), 0);
        (0..50_000).for_each(|sequence| recorder.push(record(sequence)));
        drop(exporter);
        assert_eq!(Arc::strong_count(&recorder), 1, "the thread has not ended");
    }
}

#[test]
fn all_ranks_sample_alike_and_keep_failures() {
    let sampled = [0, 1].map(|rank| {
        let (collector, address) = Collector::start(Grpc);
        let recorder = Arc::<Recorder>::default();
        let variables = [
            (ENDPOINT, &*address),
            (PROTOCOL, "grpc"),
            ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
            ("OTEL_TRACES_SAMPLER_ARG", "0.1"),
        ];
        let exporter = start(&variables, rank, &recorder);
        (0..20).for_each(|sequence| {
            recorder.push(Record { failure: Some(ErrorKind::Timeout), ..record(sequence) })
        });
        (20..2020).for_each(|sequence| recorder.push(record(sequence)));
        drop(exporter);
        // Failures have a ring of their own, so a batch may have later calls before the last of them.
        let mut sequences = Vec::from_iter(collector.now().spans.iter().map(sequence));
        sequences.sort_unstable();
        sequences
    });
    assert_eq!(sampled[0], sampled[1]);
    assert!(sampled[0][19] == 19 && (170..270).contains(&sampled[0].len()), "{:?}", sampled[0]);
}

#[tokio::test(flavor = "current_thread")]
async fn https_works_on_both_protocols_with_the_given_authority() {
    let signed = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let file = std::env::temp_dir().join(format!("allrail-collector-{}.crt", std::process::id()));
    std::fs::write(&file, signed.cert.pem()).unwrap();
    let key = signed.signing_key.serialize_der().try_into().unwrap();
    let mut tls = rustls::ServerConfig::builder_with_provider(allrail_net::tls_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![signed.cert.der().clone()], key)
        .unwrap();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    for protocol in [Grpc, Http] {
        let (collector, plain) = Collector::start(protocol);
        let recorder = Arc::<Recorder>::default();
        let front = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("https://localhost:{}", front.local_addr().unwrap().port());
        let variables = [
            (ENDPOINT, &*address),
            (PROTOCOL, &format!("{protocol:?}")),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", file.to_str().unwrap()),
        ];
        let _exporter = start(&variables, 0, &recorder);
        recorder.push(record(7));
        let mut secure = acceptor.accept(front.accept().await.unwrap().0).await.unwrap();
        let mut behind = tokio::net::TcpStream::connect(plain).await.unwrap();
        let first = tokio::task::spawn_blocking(move || {
            sequence(&collector.when(|state| !state.spans.is_empty()).spans[0])
        });
        tokio::select! {
            first = first => assert_eq!(first.unwrap(), 7),
            end = tokio::io::copy_bidirectional(&mut secure, &mut behind) => panic!("{end:?}"),
        }
    }
    std::fs::remove_file(file).unwrap();
}
