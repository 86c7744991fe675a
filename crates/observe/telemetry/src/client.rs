//! The connection to the collector.

use crate::config::{Config, Protocol};
use allrail_types::{Error, Result};
use opentelemetry_otlp::{
    RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::trace::SpanExporter as _;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use std::time::Duration;

/// Makes a client that connects on first use. Call it inside tokio.
pub(crate) fn connect(config: &Config) -> Result<SpanExporter> {
    let refused =
        |cause: &dyn std::fmt::Display| Error::invalid(format!("OTEL_EXPORTER_OTLP_*: {cause}"));
    let roots = if config.url.starts_with("https") { Some(roots(config)?) } else { None };
    // The worker does the retries, because it knows when a closing job should stop waiting.
    let builder = SpanExporter::builder();
    let once = RetryPolicy::disabled();
    match config.protocol {
        Protocol::Grpc => {
            let mut builder = builder
                .with_tonic()
                .with_endpoint(&config.url)
                .with_timeout(config.timeout)
                .with_retry_policy(once);
            if let Some(roots) = roots {
                builder = builder.with_tls_config(
                    tonic::transport::ClientTlsConfig::new().trust_anchors(roots.roots),
                );
            }
            builder.build()
        }
        Protocol::Http => {
            let mut builder =
                builder.with_http().with_protocol(opentelemetry_otlp::Protocol::HttpBinary);
            if let Some(roots) = roots {
                let tls = rustls::ClientConfig::builder_with_provider(allrail_net::tls_provider())
                    .with_safe_default_protocol_versions()
                    .map_err(|cause| refused(&cause))?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                let connector = hyper_rustls::HttpsConnectorBuilder::new()
                    .with_tls_config(tls)
                    .https_only()
                    .enable_http1()
                    .build();
                builder = builder.with_http_client(opentelemetry_http::hyper::HyperClient::new(
                    connector,
                    config.timeout,
                    None,
                ));
            }
            builder
                .with_endpoint(&config.url)
                .with_timeout(config.timeout)
                .with_retry_policy(once)
                .build()
        }
    }
    .map_err(|cause| refused(&cause))
}

/// Whether OTLP forbids a retry after this error. The client reports the status code only as text.
pub(crate) fn is_rejection(cause: &str) -> bool {
    const RETRIED: [&str; 10] = [
        "429",
        "502",
        "503",
        "504",
        "Cancelled",
        "DeadlineExceeded",
        "Aborted",
        "OutOfRange",
        "Unavailable",
        "DataLoss",
    ];
    let code = cause.split_once("code: ").map(|(_, code)| code);
    // A broken connection has a code too, but its code is followed by a colon and a cause.
    code.is_some_and(|code| !code.contains(':') && !RETRIED.iter().any(|ok| code.starts_with(ok)))
}

/// The configured certificate authority, or else the system's authorities.
fn roots(config: &Config) -> Result<rustls::RootCertStore> {
    let certificates =
        match &config.authority {
            Some(file) => CertificateDer::pem_file_iter(file).and_then(Iterator::collect).map_err(
                |cause| Error::invalid(format!("OTEL_EXPORTER_OTLP_CERTIFICATE={file:?}: {cause}")),
            )?,
            None => rustls_native_certs::load_native_certs().certs,
        };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

/// Tests the configured collector by exporting an empty batch. Call it inside tokio.
///
/// Returns the collector's URL and the outcome, or `None` if no export is configured.
pub async fn ask_collector() -> Result<Option<(String, Result<(), String>)>> {
    let mut ignored = Vec::new();
    let config = Config::read(&|name| std::env::var_os(name), &mut ignored)?;
    ignored.pop().map_or(Ok(()), Err)?;
    let Some(config) = config else { return Ok(None) };
    let answer =
        tokio::time::timeout(Duration::from_secs(3), connect(&config)?.export(Vec::new())).await;
    let answer = answer
        .map_err(|_| "it does not answer".into())
        .and_then(|answer| answer.map_err(|cause| cause.to_string()));
    Ok(Some((config.url, answer)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_otlp_calls_retryable_is_sent_again() {
        for (cause, is_rejection) in [
            ("HTTP export failed with status code: 401", true),
            ("HTTP export failed with status code: 500", true),
            ("HTTP export failed with status code: 429", false),
            ("HTTP export failed: network error", false),
            ("export failed with gRPC code: Unauthenticated", true),
            ("export failed with gRPC code: Unavailable", false),
            ("export failed with gRPC code: Internal: connection reset", false),
        ] {
            assert_eq!(super::is_rejection(cause), is_rejection, "{cause}");
        }
    }
}
