//! The flight recorder and its export as OpenTelemetry spans.
//!
//! Building a span costs several times as much as a small collective. So a call only pushes a
//! [`Record`] into the [`Recorder`], and the [`Exporter`]'s thread makes the span later.

mod client;
mod config;
pub mod context;
mod exporter;
mod record;
mod recorder;
mod span;
#[cfg(test)]
mod tests;
mod time;
mod totals;
mod worker;

pub use client::ask_collector;
pub use exporter::Exporter;
pub use record::{Caller, Part, Record};
pub use recorder::Recorder;
pub use span::Clock;
pub use time::{coarse_nanoseconds, nanoseconds};
pub use totals::{BOUNDS, Totals};

/// The name of this host and, on Kubernetes, of the pod. In a pod, the host is `NODE_NAME` if that
/// is set.
pub fn place() -> (String, Option<String>) {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let pod =
        variable("KUBERNETES_SERVICE_HOST").map(|_| variable("POD_NAME").unwrap_or(own.clone()));
    (pod.as_ref().and(variable("NODE_NAME")).unwrap_or(own), pod)
}
