//! Turns errors into the exceptions of `allrail._errors`.

use allrail::{Error, ErrorKind};
use pyo3::prelude::*;

/// The exception for `error`.
pub fn to_exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Invalid => "InvalidError",
        ErrorKind::Refused => "RefusedError",
        ErrorKind::Timeout => "TimeoutError",
        ErrorKind::RankLost => "RankLostError",
        ErrorKind::RankLeft => "RankLeftError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Regrouped => "RegroupedError",
        ErrorKind::Storage => "StorageError",
        _ => "Error",
    };
    Python::attach(|py| {
        let arguments = (error.to_string(), error.ranks());
        let exception =
            py.import("allrail._errors").and_then(|errors| errors.call_method1(class, arguments));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// An `InvalidError` with this message.
pub fn invalid(message: impl Into<String>) -> PyErr {
    to_exception(Error::invalid(message))
}
