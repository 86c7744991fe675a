//! What all actors share: threads, a clock, messages, and the signal on which a caller waits.

mod clock;
mod interrupt;
mod messages;
mod signal;
mod silence;
mod thread;

pub use clock::Clock;
pub use interrupt::{interrupted, watch_interrupts};
pub use messages::{JobChange, PendingCalls, Regroup, Report};
pub use signal::{Signal, Waiter};
pub use silence::{SILENCE_WARNING, is_outnumbered, lost_to_silence, silence_limit};
pub use thread::{ActorThread, PanicGuard};
