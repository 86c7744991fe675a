//! What Python adds to traces and reports: the caller's span, and the threads' stacks.

use pyo3::intern;
use pyo3::prelude::*;
use std::sync::mpsc;
use std::time::Duration;

/// How long a thread that wants the stacks waits for the GIL.
const GIL_LIMIT: Duration = Duration::from_millis(800);

/// Runs `call` inside the span that is current in OpenTelemetry for Python, if the program uses that.
pub fn in_callers_span<R>(py: Python<'_>, group: &allrail::Group, call: impl FnOnce() -> R) -> R {
    let ids = || {
        let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
        let span = modules
            .get_item(intern!(py, "opentelemetry.trace"))?
            .call_method0(intern!(py, "get_current_span"))?;
        let ids = span.call_method0(intern!(py, "get_span_context"))?;
        PyResult::Ok((
            ids.getattr("trace_id")?.extract()?,
            ids.getattr("span_id")?.extract()?,
            ids.getattr("trace_flags")?.extract()?,
        ))
    };
    match allrail::unstable::is_traced(group).then(ids) {
        Some(Ok((trace, span, flags))) => {
            allrail_telemetry::context::inside(trace, span, flags, call)
        }
        _ => call(),
    }
}

/// The stacks of all Python threads.
pub fn stacks() -> String {
    let (sender, answer) = mpsc::channel();
    let dump = |py: Python<'_>| {
        py.import("allrail._stacks")?.call_method0("of_all_threads")?.extract::<String>()
    };
    let _ = std::thread::Builder::new().spawn(move || {
        sender.send(Python::try_attach(|py| dump(py).map_err(|error| error.to_string())))
    });
    match answer.recv_timeout(GIL_LIMIT) {
        Ok(Some(Ok(text) | Err(text))) => text,
        Ok(None) => "Python is shutting down".into(),
        Err(_) => {
            "a thread is in native code and does not release the GIL; py-spy can show it".into()
        }
    }
}
