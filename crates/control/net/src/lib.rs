//! Sockets, as the control plane and the rails use them.

mod health;
mod polled;
mod tcp;
mod tls;

pub use health::{Health, health};
pub use polled::PolledStream;
pub use tcp::{Origin, dial, dial_first, keep_alive, listen, listen_on, tune_for_control};
pub use tls::{Stream, Tls, is_tls_refusal, tls_provider};
