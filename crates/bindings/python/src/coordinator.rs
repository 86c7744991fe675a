//! A standalone coordinator inside a Python process.

use crate::arguments::duration;
use crate::error::{invalid, to_exception};
use crate::interrupt::{self, Interruptible};
use crate::running::Running;
use allrail::{Error, Settings};
use allrail_actor::ActorThread;
use allrail_coordinator::Options;
use allrail_grpc::Access;
use allrail_settings::{Config, PartialAddress};
use allrail_wire::Token;
use pyo3::prelude::*;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

fn config() -> allrail::Result<Config> {
    Config::resolve_node(Settings::new(), &allrail_settings::environment())
}

/// The addresses for gRPC in `ALLRAIL_LISTEN` and in `ALLRAIL_ADVERTISE`.
fn control_addresses() -> allrail::Result<[PartialAddress; 2]> {
    let rail_settings = config()?.rail_settings()?;
    let given = |address: PartialAddress| PartialAddress {
        ip: address.ip.filter(|ip| !ip.is_unspecified()),
        ..address
    };
    Ok([rail_settings.listen.control(), rail_settings.advertise.control()].map(given))
}

/// The IP address for gRPC in `ALLRAIL_ADVERTISE`, or else in `ALLRAIL_LISTEN`, if either has one.
#[pyfunction]
pub fn control_address() -> PyResult<Option<String>> {
    let [listen, advertise] = control_addresses().map_err(to_exception)?;
    Ok(advertise.ip.or(listen.ip).map(|ip| ip.to_string()))
}

/// Whether `ALLRAIL_TORCH_STANDALONE` tells the PyTorch backend to use an existing coordinator.
#[pyfunction]
pub fn torch_standalone() -> PyResult<bool> {
    Ok(config().map_err(to_exception)?.torch_standalone)
}

/// Whether `ALLRAIL_REPLACE_GLOO` tells the PyTorch backend to take Gloo's place.
#[pyfunction]
pub fn replace_gloo() -> PyResult<bool> {
    Ok(config().map_err(to_exception)?.replace_gloo)
}

/// A standalone coordinator in this process, which other hosts reach at `ip`.
#[pyclass(frozen, module = "allrail._native")]
pub struct Coordinator {
    /// The address that other ranks connect to.
    #[pyo3(get)]
    address: String,
    /// The address that this process connects to. It may be unable to reach its own advertised one.
    #[pyo3(get)]
    local_address: String,
    inner: Running<(allrail_coordinator::Coordinator, ActorThread)>,
}

#[pymethods]
impl Coordinator {
    #[new]
    fn new(py: Python<'_>, ip: &str, token: &str) -> PyResult<Self> {
        let ip: IpAddr = ip.parse().map_err(|_| invalid(format!("{ip:?} is not an IP address")))?;
        let [listen, advertise] = control_addresses().map_err(to_exception)?;
        // Listen on all addresses, so that a rank can switch to another of them.
        let bound = listen.ip.unwrap_or(match ip {
            _ if ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        // An advertised port must be predictable, so it is the one after gRPC's and the rails'
        // ports.
        let after_rails =
            |address: PartialAddress| address.port.and_then(|port| port.checked_add(2));
        let is_published = advertise.ip.is_some() || advertise.port.is_some();
        let bound =
            SocketAddr::new(bound, after_rails(listen).filter(|_| is_published).unwrap_or(0));
        let token = Token::new(token);
        interrupt::run(py, Interruptible::Unknown, move || {
            let access = Access::new(token, config()?.tls.as_deref())?;
            let cannot_listen = |cause| Error::system(format_args!("listen on {bound}"), cause);
            let listener = allrail_grpc::listen(bound).map_err(cannot_listen)?;
            let port = listener.local_addr().map_err(cannot_listen)?.port();
            let local = listen.ip.map_or_else(|| allrail_devices::source_for(ip), Ok);
            let local = SocketAddr::new(local.map_err(cannot_listen)?, port);
            let options =
                Options { access, world_size: None, embedded: None, state: None, log: |_| {} };
            let thread = ActorThread::start("host", None)?;
            let start = async move || allrail_coordinator::Coordinator::start(listener, options);
            Ok((local, (thread.run(start)?, thread)))
        })
        .map(|(local, inner)| Self {
            address: SocketAddr::new(ip, after_rails(advertise).unwrap_or(local.port()))
                .to_string(),
            local_address: local.to_string(),
            inner: Running::new(inner),
        })
    }

    /// Stops the coordinator when its members have left, or after `linger_seconds`.
    fn close(&self, py: Python<'_>, linger_seconds: f64) -> PyResult<()> {
        let limit = duration(linger_seconds)?;
        let Some((mut coordinator, thread)) = self.inner.take()? else { return Ok(()) };
        let linger = async move || {
            coordinator.linger(allrail_types::Timeout::explicit(limit), limit).await;
            Ok(())
        };
        interrupt::run(py, Interruptible::Unknown, move || {
            thread.run_watched(linger, allrail_actor::interrupted)
        })
    }
}
