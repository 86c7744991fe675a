//! The `OTEL_*` variables that configure the export.
//!
//! The SDK reads the headers and the compression itself. Its readers of the other variables do not
//! report a bad value, complete an endpoint or decode percent signs, so this module reads those.

use allrail_types::{Error, Result};
use http::Uri;
use percent_encoding::percent_decode_str;
use std::ffi::OsString;
use std::time::Duration;

const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
const TRACES_PATH: &str = "/v1/traces";
const GRPC_PORT: u16 = 4317;
const HTTP_PORT: u16 = 4318;
const DEFAULT_PERIOD: Duration = Duration::from_millis(100);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

#[derive(Debug)]
pub(crate) struct Config {
    pub protocol: Protocol,
    pub url: String,
    pub service: Option<String>,
    /// The fraction of traces to export.
    pub ratio: f64,
    /// How often the exporter looks for new records. Calls never wake it.
    pub period: Duration,
    /// The file of the certificate authority that signed the collector's certificate.
    pub authority: Option<String>,
    /// How long one export may take.
    pub timeout: Duration,
    /// The user's resource attributes.
    pub attributes: Vec<(String, String)>,
}

impl Config {
    /// Returns `None` if nothing is to be exported.
    ///
    /// Platforms set these variables for other programs too. So a bad value is replaced by the
    /// default, and its error is added to `ignored`. Only a bad endpoint or certificate path fails.
    pub fn read(lookup: Lookup, ignored: &mut Vec<Error>) -> Result<Option<Self>> {
        let endpoint = first_set(lookup, &[TRACES_ENDPOINT, "OTEL_EXPORTER_OTLP_ENDPOINT"]);
        if matches!(endpoint, Ok(None)) || or_default(disabled(lookup), ignored) {
            return Ok(None);
        }
        let Some(endpoint) = endpoint? else { return Ok(None) };
        let names = ["OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE"];
        let is_insecure = or_default(boolean(lookup, &names), ignored);
        let (protocol, url) =
            resolve_endpoint(&endpoint, or_default(protocol(lookup), ignored), is_insecure)?;
        let service = or_default(first_set(lookup, &["OTEL_SERVICE_NAME"]), ignored);
        let names = ["OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE", "OTEL_EXPORTER_OTLP_CERTIFICATE"];
        let authority = first_set(lookup, &names)?.map(|file| file.value);
        let mut time = |name, least| {
            let ms = or_default(number(lookup, name, least..=3_600_000.0), ignored);
            ms.filter(|&ms| ms > 0.0).map(|ms| Duration::from_secs_f64(ms / 1000.0))
        };
        let period = time("OTEL_BSP_SCHEDULE_DELAY", 1.0).unwrap_or(DEFAULT_PERIOD);
        let timeout = time("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", 0.0)
            .or_else(|| time("OTEL_EXPORTER_OTLP_TIMEOUT", 0.0))
            .unwrap_or(DEFAULT_TIMEOUT);
        Ok(Some(Self {
            protocol,
            url,
            service: service.map(|name| name.value),
            ratio: or_default(ratio(lookup).map(Some), ignored).unwrap_or(1.0),
            period,
            authority,
            timeout,
            attributes: or_default(attributes(lookup), ignored),
        }))
    }
}

fn or_default<T: Default>(value: Result<T>, ignored: &mut Vec<Error>) -> T {
    value.map_err(|problem| ignored.push(problem)).unwrap_or_default()
}

struct Variable {
    name: &'static str,
    value: String,
}

impl Variable {
    fn refuse(&self, reason: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}={:?}: {reason}", self.name, self.value))
    }
}

/// A blank variable counts as unset.
fn first_set(lookup: Lookup, names: &[&'static str]) -> Result<Option<Variable>> {
    for &name in names {
        let Ok(value) = lookup(name).unwrap_or_default().into_string() else {
            return Err(Error::invalid(format!("{name} is not valid UTF-8")));
        };
        if !value.trim().is_empty() {
            return Ok(Some(Variable { name, value: value.trim().to_owned() }));
        }
    }
    Ok(None)
}

fn number(
    lookup: Lookup,
    name: &'static str,
    range: std::ops::RangeInclusive<f64>,
) -> Result<Option<f64>> {
    let read = |variable: Variable| {
        let number = variable.value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            variable.refuse(format_args!(
                "expected a number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    };
    first_set(lookup, &[name])?.map(read).transpose()
}

/// The pairs in `OTEL_RESOURCE_ATTRIBUTES`, percent-decoded.
fn attributes(lookup: Lookup) -> Result<Vec<(String, String)>> {
    let list = first_set(lookup, &["OTEL_RESOURCE_ATTRIBUTES"])?.map(|list| list.value);
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pairs =
        list.iter().flat_map(|list| list.split(',')).filter_map(|pair| pair.split_once('='));
    Ok(pairs.map(|(key, value)| (decode(key), decode(value))).collect())
}

/// The sampling ratio. A call's span has no parent, so each `parentbased_` sampler acts like its
/// plain form.
fn ratio(lookup: Lookup) -> Result<f64> {
    let Some(variable) = first_set(lookup, &["OTEL_TRACES_SAMPLER"])? else { return Ok(1.0) };
    match variable
        .value
        .to_lowercase()
        .replace([' ', '-', '_'], "")
        .trim_start_matches("parentbased")
    {
        // Remote samplers are ignored, because all ranks must keep the same traces.
        "alwayson" | "jaegerremote" | "xray" => Ok(1.0),
        "alwaysoff" => Ok(0.0),
        "traceidratio" => Ok(number(lookup, "OTEL_TRACES_SAMPLER_ARG", 0.0..=1.0)?.unwrap_or(1.0)),
        _ => Err(variable.refuse("expected always_on, always_off or traceidratio")),
    }
}

fn disabled(lookup: Lookup) -> Result<bool> {
    let exporters = first_set(lookup, &["OTEL_TRACES_EXPORTER"])?;
    if exporters.is_some_and(|all| !all.value.to_lowercase().contains("otlp")) {
        return Ok(true);
    }
    boolean(lookup, &["OTEL_SDK_DISABLED"])
}

fn boolean(lookup: Lookup, names: &[&'static str]) -> Result<bool> {
    let Some(variable) = first_set(lookup, names)? else { return Ok(false) };
    match variable.value.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err(variable.refuse("expected true or false")),
    }
}

fn protocol(lookup: Lookup) -> Result<Option<Protocol>> {
    let names = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"];
    let Some(variable) = first_set(lookup, &names)? else { return Ok(None) };
    match variable.value.to_lowercase().replace([' ', '/', '-', '_'], "").as_str() {
        "grpc" => Ok(Some(Protocol::Grpc)),
        // A collector that accepts JSON accepts protobuf at the same address.
        "http" | "httpproto" | "httpprotobuf" | "httpjson" => Ok(Some(Protocol::Http)),
        _ => Err(variable.refuse("expected grpc or http/protobuf")),
    }
}

/// Completes the endpoint to the URL that requests go to. An endpoint with neither `http` nor
/// `https` gets TLS unless `is_insecure`, because the headers may hold a key.
fn resolve_endpoint(
    endpoint: &Variable,
    protocol: Option<Protocol>,
    is_insecure: bool,
) -> Result<(Protocol, String)> {
    if endpoint.value.contains('@') {
        // The value is not repeated, since it may hold a password.
        let reason = "credentials belong in OTEL_EXPORTER_OTLP_HEADERS, not in the URL";
        return Err(Error::invalid(format!("{}: {reason}", endpoint.name)));
    }
    let (scheme, rest) = endpoint.value.split_once("://").unwrap_or(("", &endpoint.value));
    let (secure, protocol) = match scheme.to_lowercase().as_str() {
        "" => (!is_insecure, protocol),
        "http" => (false, protocol),
        "grpc" => (!is_insecure, protocol.or(Some(Protocol::Grpc))),
        "https" => (true, protocol),
        _ => return Err(endpoint.refuse("expected http://host:port")),
    };
    let Ok(uri) = format!("http://{rest}").parse::<Uri>() else {
        return Err(endpoint.refuse("not a URL; expected http://host:port"));
    };
    let Some(host) = uri.host().filter(|host| !host.is_empty()) else {
        return Err(endpoint.refuse("the host is missing"));
    };
    let port = uri.port_u16().filter(|&port| port != 0);
    if port.is_none() && uri.authority().is_some_and(|authority| authority.as_str() != host) {
        return Err(endpoint.refuse("the port must be a number from 1 to 65535"));
    }

    let base = uri.path().trim_end_matches('/');
    let is_grpc_port = port == Some(GRPC_PORT) && base.is_empty();
    let protocol = protocol.unwrap_or(if is_grpc_port { Protocol::Grpc } else { Protocol::Http });
    let port = port.unwrap_or(match protocol {
        _ if scheme.eq_ignore_ascii_case("https") => 443,
        _ if scheme.eq_ignore_ascii_case("http") => 80,
        Protocol::Grpc => GRPC_PORT,
        Protocol::Http => HTTP_PORT,
    });
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let path = match protocol {
        Protocol::Grpc => String::new(),
        Protocol::Http if endpoint.name == TRACES_ENDPOINT => {
            format!("{}{query}", uri.path())
        }
        Protocol::Http => format!("{}{TRACES_PATH}{query}", base.trim_end_matches(TRACES_PATH)),
    };
    Ok((
        protocol,
        format!("http{}://{}:{port}{path}", if secure { "s" } else { "" }, host.to_lowercase()),
    ))
}

#[cfg(test)]
mod tests {
    use super::Protocol::{Grpc, Http};
    use super::*;
    use crate::tests::{ENDPOINT, PROTOCOL, lookup};
    use allrail_types::ErrorKind;
    use std::os::unix::ffi::OsStringExt;

    fn read(variables: &[(&str, &str)]) -> Result<Option<Config>> {
        Config::read(&lookup(variables), &mut Vec::new())
    }

    #[test]
    fn export_is_off_without_an_endpoint_or_when_disabled() {
        assert!(read(&[(PROTOCOL, "nonsense")]).unwrap().is_none());
        assert!(read(&[(ENDPOINT, "a"), ("OTEL_TRACES_EXPORTER", "None")]).unwrap().is_none());
        assert!(read(&[(ENDPOINT, " ")]).unwrap().is_none());
        assert!(
            read(&[(ENDPOINT, "https://a"), ("OTEL_SDK_DISABLED", " TRUE")]).unwrap().is_none()
        );
        assert!(read(&[(ENDPOINT, "a:1"), ("OTEL_SDK_DISABLED", "False")]).unwrap().is_some());
    }

    #[test]
    fn endpoints_are_read_as_typed() {
        for (name, value, protocol, expected) in [
            (ENDPOINT, " HTTP://Otel:4317/\n", "", (Grpc, "http://otel:4317")),
            (ENDPOINT, "otel:4318", "", (Http, "https://otel:4318/v1/traces")),
            (ENDPOINT, "otel:4318", " gRPC ", (Grpc, "https://otel:4318")),
            (ENDPOINT, "HTTPS://otel", "", (Http, "https://otel:443/v1/traces")),
            (ENDPOINT, "grpc://otel", "", (Grpc, "https://otel:4317")),
            (ENDPOINT, "otel", "HTTP/Protobuf", (Http, "https://otel:4318/v1/traces")),
            (ENDPOINT, "http://otel/base/", "http", (Http, "http://otel:80/base/v1/traces")),
            (ENDPOINT, "http://[::1]:9/v1/traces", "", (Http, "http://[::1]:9/v1/traces")),
            (TRACES_ENDPOINT, "http://otel:4318/in?a=b", "", (Http, "http://otel:4318/in?a=b")),
            (TRACES_ENDPOINT, "http://otel:4318", "", (Http, "http://otel:4318/")),
        ] {
            let variables = [(name, value), (PROTOCOL, protocol), (ENDPOINT, "overridden:1")];
            let config = read(&variables).unwrap().unwrap();
            assert_eq!((config.protocol, config.url.as_str()), expected);
        }
    }

    #[test]
    fn variables_that_are_meant_for_the_program_too_are_understood() {
        let config = read(&[
            (ENDPOINT, "otel"),
            (PROTOCOL, "http/json"),
            ("OTEL_TRACES_SAMPLER", "parentbased_jaeger_remote"),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "250"),
            ("OTEL_RESOURCE_ATTRIBUTES", "team = a%2Cb%20c, junk"),
        ]);
        let Config { protocol, ratio, timeout, attributes, .. } = config.unwrap().unwrap();
        assert_eq!((protocol, ratio, timeout), (Http, 1.0, Duration::from_millis(250)));
        assert_eq!(attributes, [("team".into(), "a,b c".into())]);
    }

    #[test]
    fn the_insecure_switch_holds_only_for_an_endpoint_with_no_scheme() {
        let url = |endpoint| {
            let variables = [(ENDPOINT, endpoint), ("OTEL_EXPORTER_OTLP_INSECURE", "True")];
            read(&variables).unwrap().unwrap().url
        };
        assert_eq!(["a:4317", "https://a:4317"].map(url), ["http://a:4317", "https://a:4317"]);
    }

    #[test]
    fn a_bad_value_is_named_and_has_its_default() {
        let endpoint = (ENDPOINT, "otel:4317");
        let usual = format!("{:?}", read(&[endpoint]));
        for (name, value) in [
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
            ("OTEL_EXPORTER_OTLP_INSECURE", "perhaps"),
            ("OTEL_TRACES_SAMPLER", "some"),
            ("OTEL_BSP_SCHEDULE_DELAY", "soon"),
            ("OTEL_SDK_DISABLED", "maybe"),
            (PROTOCOL, "thrift"),
        ] {
            let mut ignored = Vec::new();
            let config = Config::read(&lookup(&[(name, value), endpoint]), &mut ignored);
            assert_eq!(format!("{config:?}"), usual);
            assert!(ignored.len() == 1 && ignored[0].to_string().starts_with(name), "{ignored:?}");
        }
    }

    #[test]
    fn a_bad_endpoint_is_refused_by_name() {
        for (name, value, reason) in [
            (ENDPOINT, "unix:///run/otel", "expected http://"),
            (ENDPOINT, "otel:99999", "port"),
            (ENDPOINT, "otel:0", "port"),
            (ENDPOINT, ":4317", "host"),
            (ENDPOINT, "http://", "not a URL"),
            (TRACES_ENDPOINT, "two words", "not a URL"),
            (TRACES_ENDPOINT, "http://me:secret@otel", "credentials"),
        ] {
            let error = read(&[(name, value), (ENDPOINT, "otel:4317")]).unwrap_err();
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(text.starts_with(name) && text.contains(reason), "{text}");
            assert!(!text.contains("secret"));
        }
        let bytes = |name: &str| (name == ENDPOINT).then(|| OsString::from_vec(vec![0xff]));
        assert!(Config::read(&bytes, &mut Vec::new()).unwrap_err().to_string().contains("UTF-8"));
    }
}
