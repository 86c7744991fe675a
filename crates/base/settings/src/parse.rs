//! Reads values as people type them.

use allrail_types::{Error, Result, Timeout};
use allrail_wire::Token;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The coordinator's port when nothing says otherwise.
pub const DEFAULT_PORT: u16 = 29600;

/// Variables by name.
pub type Environment = BTreeMap<String, String>;

/// A number of bytes, which may be typed with a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub usize);

pub trait Parse: Sized {
    /// Reads trimmed text, or says what was expected.
    fn parse(text: &str) -> Result<Self, String>;
}

/// The value of a variable. An empty one counts as unset.
pub fn variable<T: Parse>(environment: &Environment, name: &str) -> Result<Option<T>> {
    let text = environment.get(name).map(|text| text.trim()).filter(|text| !text.is_empty());
    text.map(|text| {
        T::parse(text).map_err(|reason| Error::invalid(format!("{name} is {text:?}: {reason}")))
    })
    .transpose()
}

impl Parse for usize {
    fn parse(text: &str) -> Result<Self, String> {
        let hexadecimal = || Self::from_str_radix(text.to_lowercase().strip_prefix("0x")?, 16).ok();
        text.parse().ok().or_else(hexadecimal).ok_or_else(|| "expected a whole number".into())
    }
}

impl Parse for Option<usize> {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(None),
            "off" | "none" => Ok(Some(0)),
            _ => usize::parse(text).map(Some).map_err(|expected| expected + ", or auto"),
        }
    }
}

impl Parse for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

impl Parse for Option<std::path::PathBuf> {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Some(text.into()))
    }
}

impl Parse for Token {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self::new(text))
    }
}

impl Parse for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err("expected 1 or 0, true or false, yes or no, on or off".into()),
        }
    }
}

impl Parse for Option<IpAddr> {
    fn parse(text: &str) -> Result<Self, String> {
        text.trim_matches(['[', ']']).parse().map(Some).map_err(|_| "expected an IP address".into())
    }
}

impl Parse for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let seconds = text.parse().ok().and_then(|seconds| Self::try_from_secs_f64(seconds).ok());
        // Lower case first, since to humantime "5M" is five months.
        let with_unit = || humantime::parse_duration(&text.to_lowercase()).ok();
        seconds
            .or_else(with_unit)
            .ok_or_else(|| "expected seconds, or a time such as 500ms, 30s or 10min".into())
    }
}

impl Parse for Timeout {
    fn parse(text: &str) -> Result<Self, String> {
        Duration::parse(text).map(Self::explicit)
    }
}

impl Parse for Option<Duration> {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "none" | "never" | "off" | "inf" | "infinite" | "unlimited" => Ok(None),
            _ => Duration::parse(text).map(Some).map_err(|expected| expected + ", or none"),
        }
    }
}

impl Parse for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        parse_size(text).map(Self)
    }
}

/// Reads a number of bytes such as `8`, `4K`, `1.5 MiB` or `2GB`. Every unit is a power of 1,024,
/// as in nccl-tests.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let power = match unit.trim_start() {
        "" | "b" => Some(0),
        unit => ["k", "m", "g", "t"]
            .iter()
            .position(|prefix| matches!(unit.strip_prefix(prefix), Some("" | "b" | "i" | "ib")))
            .map(|index| index + 1),
    };
    let bytes = power
        .zip(number.parse::<f64>().ok())
        .map(|(power, number)| number * (1u64 << (10 * power)) as f64);
    match bytes {
        Some(bytes) if bytes > (1u64 << 50) as f64 => Err("that is more than a petabyte".into()),
        Some(bytes) if bytes.fract() == 0.0 || power > Some(0) => Ok(bytes as usize),
        _ => Err("expected a size such as 8, 4K or 64MiB".into()),
    }
}

/// Reads a coordinator's address as `host:port`, where the port and a scheme are optional.
pub fn parse_address(text: &str) -> Result<String> {
    let lower = text.trim().to_lowercase();
    let bare = ["tcp://", "http://", "grpc://"]
        .iter()
        .find_map(|scheme| lower.strip_prefix(scheme))
        .unwrap_or(&lower);
    let bare = bare.trim_end_matches('/');
    if let Ok(address) = bare.parse::<SocketAddr>() {
        return Ok(address.to_string());
    }
    if let Ok(Some(ip)) = Option::<IpAddr>::parse(bare) {
        return Ok(SocketAddr::new(ip, DEFAULT_PORT).to_string());
    }
    let (host, port) = bare
        .split_once(':')
        .map_or((bare, Ok(DEFAULT_PORT)), |(host, port)| (host.trim(), port.trim().parse()));
    match port {
        Ok(port)
            if !host.is_empty()
                && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) =>
        {
            Ok(format!("{host}:{port}"))
        }
        _ => Err(Error::invalid(format!(
            "the coordinator's address is {text:?}: expected host:port, such as 10.0.0.1:{DEFAULT_PORT}"
        ))),
    }
}
