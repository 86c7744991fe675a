//! The result of one check.

pub enum Finding {
    Pass(String),
    /// A problem that may affect a job, and its remedy.
    Warning(String, String),
    /// A problem that will affect a job, and its remedy.
    Fault(String, String),
}
