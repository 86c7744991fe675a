//! Keeps the machine busy.

use std::sync::Arc;

/// Threads that spin until this is dropped.
pub struct Load {
    _running: Arc<()>,
}

impl Load {
    /// Starts two threads for each core.
    pub fn start() -> Self {
        let running = Arc::new(());
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
            let running = Arc::downgrade(&running);
            std::thread::spawn(move || {
                while running.strong_count() > 0 {
                    std::hint::spin_loop();
                }
            });
        }
        Self { _running: running }
    }
}
