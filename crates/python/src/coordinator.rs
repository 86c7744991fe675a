//! A standalone coordinator inside a Python process.

use crate::arguments::duration;
use crate::error::{invalid, raised};
use crate::interrupt::{self, Job};
use crate::running::Running;
use allrail::{Error, Settings};
use allrail_control::{Access, ActorThread};
use allrail_coordinator::Options;
use allrail_settings::Config;
use allrail_wire::Token;
use pyo3::prelude::*;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

fn config() -> allrail::Result<Config> {
    Config::resolve_node(Settings::new(), &allrail_settings::environment())
}

/// The address that the environment fixes for gRPC, if it does.
#[pyfunction]
pub fn control_address() -> PyResult<Option<String>> {
    let listen = config().and_then(|config| config.cabling()).map_err(raised)?.listen;
    Ok(listen.control().ip.filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string()))
}

/// Whether the environment has a coordinator for the PyTorch backend.
#[pyfunction]
pub fn torch_standalone() -> PyResult<bool> {
    Ok(config().map_err(raised)?.torch_standalone)
}

/// A standalone coordinator in this process, on a free port of `ip`.
#[pyclass(frozen, module = "allrail._native")]
pub struct Coordinator {
    #[pyo3(get)]
    port: u16,
    inner: Running<(allrail_coordinator::Coordinator, ActorThread)>,
}

#[pymethods]
impl Coordinator {
    #[new]
    fn new(py: Python<'_>, ip: &str, token: &str) -> PyResult<Self> {
        let ip: IpAddr = ip.parse().map_err(|_| invalid(format!("{ip:?} is not an IP address")))?;
        // On all addresses, so that ranks can move to another.
        let ip = match ip {
            _ if ip.is_loopback() || control_address()?.is_some() => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let token = Token::new(token);
        interrupt::run(py, Job::Unknown, move || {
            let access = Access::new(token, config()?.tls.as_deref())?;
            let cannot_listen = |cause| Error::system(format_args!("listen on {ip}"), cause);
            let listener =
                allrail_control::listen(SocketAddr::new(ip, 0)).map_err(cannot_listen)?;
            let port = listener.local_addr().map_err(cannot_listen)?.port();
            let options =
                Options { access, world_size: None, embedded: None, state: None, log: |_| {} };
            let thread = ActorThread::start("host", None)?;
            let start = async move || allrail_coordinator::Coordinator::start(listener, options);
            Ok((port, (thread.run(start)?, thread)))
        })
        .map(|(port, inner)| Self { port, inner: Running::new(inner) })
    }

    /// Stops it, once its members have gone or this long has passed.
    fn close(&self, py: Python<'_>, linger_seconds: f64) -> PyResult<()> {
        let limit = duration(linger_seconds)?;
        let Some((mut coordinator, thread)) = self.inner.take()? else { return Ok(()) };
        let linger = async move || {
            coordinator.linger(allrail_types::Timeout::explicit(limit), limit).await;
            Ok(())
        };
        interrupt::run(py, Job::Unknown, move || {
            thread.run_watched(linger, allrail_control::interrupted)
        })
    }
}
