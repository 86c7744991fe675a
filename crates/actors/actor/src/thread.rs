//! Threads for actors.

use crate::Clock;
use actix::{Arbiter, ArbiterHandle, System};
use allrail_types::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use tracing::Dispatch;

thread_local!(static IS_ACTOR_THREAD: Cell<bool> = const { Cell::new(false) });

/// An actix system with its own thread, since callers may be inside another async runtime. Dropping
/// it drops its actors and joins the thread.
pub struct ActorThread {
    name: String,
    system: System,
    arbiter: ArbiterHandle,
    runtime: tokio::runtime::Handle,
    thread: Option<JoinHandle<()>>,
}

impl ActorThread {
    /// Starts the thread. Its spans go to `dispatch`, or else to the program's global subscriber.
    pub fn start(name: &str, dispatch: Option<Dispatch>) -> Result<Self> {
        let cannot = |cause: &dyn std::fmt::Display| {
            Error::system(format_args!("start the {name} thread"), cause)
        };
        let (ready, started) = mpsc::channel();
        let run = move || {
            IS_ACTOR_THREAD.set(true);
            let _spans = dispatch.as_ref().map(tracing::dispatcher::set_default);
            let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(cause) => return drop(ready.send(Err(cause))),
            };
            let handle = runtime.handle().clone();
            let runtime = Cell::new(Some(runtime));
            let runner = System::with_tokio_rt(|| runtime.take().expect("actix asks once"));
            let _ = ready.send(Ok((System::current(), Arbiter::current(), handle)));
            let _ = runner.run();
        };
        let thread = std::thread::Builder::new()
            .name(format!("allrail-{name}"))
            .spawn(run)
            .map_err(|e| cannot(&e))?;
        let (system, arbiter, runtime) =
            started.recv().map_err(|e| cannot(&e))?.map_err(|e| cannot(&e))?;
        Ok(Self { name: name.to_owned(), system, arbiter, runtime, thread: Some(thread) })
    }

    /// Runs `task` on the actor thread, and blocks until it ends.
    pub fn run<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_watched(task, || Ok(()))
    }

    /// Like [`run`](Self::run), but calls `meanwhile` on the calling thread every [`Clock::TICK`].
    /// If `meanwhile` fails, this returns its error and leaves the task running.
    pub fn run_watched<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce() -> Result<T> + Send + 'static,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        let outcome = Arc::new(Mutex::new(None));
        let slot = outcome.clone();
        let task = async move || {
            let result = task().await;
            *slot.lock() = Some(result);
        };
        self.run_boxed(Box::new(|| Box::pin(task())), &mut meanwhile)?;
        outcome.lock().take().expect("the task has ended")
    }

    /// Not generic, or else each caller would compile a channel and a tokio task of its own.
    fn run_boxed(
        &self,
        task: Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let (done, ended) = mpsc::channel();
        self.arbiter.spawn_fn(move || {
            actix::spawn(async move {
                task().await;
                done.send(())
            });
        });
        loop {
            match ended.recv_timeout(Clock::TICK) {
                Ok(()) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => meanwhile()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(stopped(format_args!("{} thread", self.name)));
                }
            }
        }
    }

    /// Whether the calling thread is an actor thread, which must never block on an actor.
    pub fn is_current() -> bool {
        IS_ACTOR_THREAD.get()
    }

    /// The handle with which other threads start actors on this one.
    pub fn arbiter(&self) -> &ArbiterHandle {
        &self.arbiter
    }

    /// The thread's tokio runtime.
    pub fn runtime(&self) -> &tokio::runtime::Handle {
        &self.runtime
    }
}

impl Drop for ActorThread {
    fn drop(&mut self) {
        self.system.stop();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn stopped(what: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::System, format!("allrail's {what} has stopped"))
}

/// A field of an actor that fails the communicator when the actor is dropped. actix silently drops
/// an actor that panics, so its callers would otherwise wait for ever.
pub struct PanicGuard {
    actor: &'static str,
    poison: Arc<dyn Fn(Error) + Send + Sync>,
}

impl PanicGuard {
    /// A guard for `actor`.
    pub fn new(actor: &'static str, poison: Arc<dyn Fn(Error) + Send + Sync>) -> Self {
        Self { actor, poison }
    }

    /// A guard for another actor of the same communicator.
    pub fn for_actor(&self, actor: &'static str) -> Self {
        Self::new(actor, self.poison.clone())
    }
}

impl Drop for PanicGuard {
    fn drop(&mut self) {
        (self.poison)(stopped(format_args!("{} actor", self.actor)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use actix::prelude::*;

    struct Fragile(#[expect(unused)] PanicGuard);

    impl Actor for Fragile {
        type Context = Context<Self>;

        fn started(&mut self, _: &mut Context<Self>) {
            panic!("on purpose");
        }
    }

    #[test]
    fn an_actor_that_panics_triggers_its_guard() {
        let (poisoned, errors) = mpsc::channel();
        let panic_guard =
            PanicGuard::new("test", Arc::new(move |error| poisoned.send(error).unwrap()));
        let thread = ActorThread::start("test", None).unwrap();
        let _address = thread.run(async || Ok(Fragile(panic_guard).start())).unwrap();
        assert_eq!(errors.recv().unwrap().to_string(), "allrail's test actor has stopped");
    }

    #[test]
    fn a_task_that_panics_is_an_error() {
        let thread = ActorThread::start("test", None).unwrap();
        let outcome = thread.run::<()>(async || panic!("on purpose"));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::System);
    }
}
