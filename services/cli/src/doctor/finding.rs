//! The result of one check.

pub enum Finding {
    Pass(String),
    /// A problem that may affect a job, and its remedy.
    Warning(String, String),
    /// A problem that will affect a job, and its remedy.
    Fault(String, String),
}

impl Finding {
    /// The lines to print under this `topic`.
    pub fn lines(&self, topic: &str) -> String {
        let (mark, text, remedy) = match self {
            Self::Pass(text) => ("ok", text, None),
            Self::Warning(text, remedy) => ("warn", text, Some(remedy)),
            Self::Fault(text, remedy) => ("FAULT", text, Some(remedy)),
        };
        let remedy = remedy.map(|remedy| format!("{:17} remedy: {remedy}\n", ""));
        format!("{mark:5} {topic:11} {text}\n{}", remedy.unwrap_or_default())
    }
}
