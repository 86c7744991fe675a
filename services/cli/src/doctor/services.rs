//! Checks that the coordinator and the OpenTelemetry collector can be reached.

use super::finding::Finding::{self, Fault, Pass, Warning};
use crate::common::printable;
use allrail_actor::ActorThread;
use allrail_grpc::{Access, describe, is_auth_failure, is_gone};
use allrail_proto::ReportRequest;
use allrail_proto::inspector_client::InspectorClient;
use allrail_settings::{Config, Environment};
use allrail_types::Result;
use std::net::ToSocketAddrs;
use std::time::Duration;
use tonic::Code;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

fn run<T: Send + 'static>(task: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    ActorThread::start("doctor", None)?.run(task)
}

pub fn coordinator(config: &Config, environment: &Environment) -> Finding {
    if environment.get("ALLRAIL_COORDINATOR").is_none_or(|address| address.trim().is_empty()) {
        return Pass("none is named; `allrail run` and PyTorch start their own".into());
    }
    let name = &config.coordinator;
    let addresses = name.to_socket_addrs().map(Vec::from_iter).unwrap_or_default();
    let Some(address) = addresses.iter().min().copied() else {
        return Fault(
            format!("{name} does not resolve"),
            "correct ALLRAIL_COORDINATOR, or this host's DNS".into(),
        );
    };
    if let Err(error) =
        allrail_settings::check_exposure(address.ip(), &config.token, config.insecure)
    {
        return Fault(error.to_string(), "set ALLRAIL_TOKEN".into());
    }
    let access = match Access::from_settings(&config.token, config.tls.as_deref(), config.insecure)
    {
        Ok(access) => access,
        Err(error) => {
            return Fault(error.to_string(), "mend the files, or unset ALLRAIL_TLS".into());
        }
    };
    // A coordinator does not serve `Inspector`. It answers `Unimplemented` only after it has
    // accepted the token.
    let ask = async move || {
        let mut client = InspectorClient::new(allrail_grpc::connect(addresses, &access, None));
        Ok(tokio::time::timeout(RESPONSE_TIMEOUT, client.report(ReportRequest::default()))
            .await
            .ok())
    };
    match run(ask).ok().flatten() {
        Some(Err(status)) if status.code() == Code::Unimplemented => {
            Pass(format!("{name} answers, and takes the token"))
        }
        Some(Err(status)) if is_auth_failure(&status) => Fault(
            format!("{name} refuses this host: {}", describe(&status)),
            "give it the same ALLRAIL_TOKEN and ALLRAIL_TLS".into(),
        ),
        Some(Err(status)) if is_gone(&status) && config.standalone => {
            Fault(format!("nothing listens at {name}"), "start `allrail coordinator` there".into())
        }
        Some(Err(status)) if is_gone(&status) => {
            Warning(format!("nothing listens at {name} yet"), "start rank 0 on that host".into())
        }
        Some(Err(status)) => Fault(
            format!("{name}: {}", describe(&status)),
            "check the address, routes and firewalls".into(),
        ),
        Some(Ok(_)) => {
            Fault(format!("{name} is a rank's own port"), "correct ALLRAIL_COORDINATOR".into())
        }
        None => Fault(
            format!("{name} does not answer"),
            "check firewalls, and that its process is not stopped".into(),
        ),
    }
}

pub fn collector() -> Finding {
    match run(allrail_telemetry::ask_collector) {
        Ok(None) => Pass("none is named; set OTEL_EXPORTER_OTLP_ENDPOINT to export spans".into()),
        Ok(Some((url, Ok(())))) => Pass(format!("{url} takes spans")),
        Ok(Some((url, Err(cause)))) => Fault(
            format!("{url}: {:.200}", printable(&cause)),
            "start the collector, or correct OTEL_EXPORTER_OTLP_ENDPOINT and _PROTOCOL".into(),
        ),
        Err(error) => Fault(error.to_string(), "correct or unset it".into()),
    }
}
