//! The engine as the rails' actors see it.

use crate::{CoreSupply, DataPlane, Ticket};
use allrail_engine::{Engine, LEAST_TASK_BYTES};
use allrail_rail::{Frame, Helpers, LinkId, Sink, Span, in_parallel};
use allrail_wire::Header;
use smallvec::SmallVec;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A report that refers to no memory, and so can wait.
enum Held {
    Sent,
    EmptyFrame,
}

/// A sink that locks the engine only to account for what a rail reports. System calls, long copies and
/// reductions then run in parallel.
///
/// It reports in batches where it can, since the engine's state follows its lock from cache to cache.
/// It is used only under its rail's lock, so nobody can fence a link or fail the engine meanwhile.
pub struct SharedEngine<'a> {
    plane: &'a DataPlane,
    /// Set once the engine may have something to dispatch.
    has_reported: &'a AtomicBool,
    held: SmallVec<[(Held, LinkId, Header); 16]>,
}

impl<'a> SharedEngine<'a> {
    /// Runs `work` with a sink for `plane`, and sets `has_reported` if that reports anything.
    pub fn run<T>(
        plane: &'a DataPlane,
        has_reported: &'a AtomicBool,
        work: impl FnOnce(&mut dyn Sink) -> T,
    ) -> T {
        let mut this = Self { plane, has_reported, held: SmallVec::new() };
        let outcome = work(&mut this);
        if !this.held.is_empty() {
            this.report(|_| {});
        }
        outcome
    }

    /// Makes the held reports, and then this one.
    fn report<T>(&mut self, report: impl FnOnce(&mut Engine<Ticket>) -> T) -> T {
        self.has_reported.store(true, Relaxed);
        self.plane.with_engine(|engine| {
            for (kind, link, header) in self.held.drain(..) {
                match kind {
                    Held::Sent => engine.sent(link, &header),
                    Held::EmptyFrame => engine.frame(link, &header, &[]),
                }
            }
            report(engine)
        })
    }

    /// Receives frames with the engine unlocked while their payloads are read.
    fn receive(&mut self, link: LinkId, frames: &[Frame<'_>], is_intact: &dyn Fn() -> bool) {
        let mut tasks: SmallVec<[_; 8]> = self.report(|engine| {
            let begin = |frame: &Frame<'_>| engine.begin_frame(link, &frame.0, frame.1);
            frames.iter().filter_map(begin).collect()
        });
        // SAFETY: each task runs once, and the payloads and the plane are borrowed throughout.
        in_parallel(self, &mut tasks, |task, _| unsafe { task.run() });
        let is_intact = is_intact();
        self.report(|engine| {
            tasks.into_iter().for_each(|task| engine.finish_task(task, is_intact));
            engine.advance();
        });
    }

    fn is_worth_unlocking(&self, payload: &[u8]) -> bool {
        payload.len() >= LEAST_TASK_BYTES && self.plane.core_supply() == CoreSupply::Spare
    }
}

impl Sink for SharedEngine<'_> {
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        if payload.is_empty() {
            self.held.push((Held::EmptyFrame, link, *header));
        } else if self.is_worth_unlocking(payload) {
            self.receive(link, &[(*header, payload)], &|| true);
        } else {
            self.report(|engine| engine.frame(link, header, payload));
        }
    }

    fn frames(&mut self, link: LinkId, frames: &[Frame<'_>]) {
        if frames.iter().any(|(_, payload)| self.is_worth_unlocking(payload)) {
            self.receive(link, frames, &|| true);
        } else {
            frames.iter().for_each(|(header, payload)| self.frame(link, header, payload));
        }
    }

    fn lent(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        is_intact: &dyn Fn() -> bool,
    ) {
        self.receive(link, &[(*header, payload)], is_intact);
    }

    fn place(&mut self, link: LinkId, header: &Header) -> Span {
        self.report(|engine| engine.place(link, header))
    }

    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span> {
        self.report(|engine| engine.claim(link, header))
    }

    fn heard(&mut self, link: LinkId) {
        self.plane.engine().heard(link);
    }

    fn landed(&mut self, link: LinkId, header: &Header) {
        self.report(|engine| engine.landed(link, header));
    }

    fn sent(&mut self, link: LinkId, header: &Header) {
        self.held.push((Held::Sent, link, *header));
    }

    fn down(&mut self, link: LinkId, cause: io::Error) {
        self.report(|engine| engine.down(link, cause));
    }

    fn helpers(&mut self) -> Option<&mut dyn Helpers> {
        (self.plane.workers.count() > 0).then_some(self)
    }
}

impl Helpers for SharedEngine<'_> {
    fn share(&mut self, others: usize, work: &(dyn Fn(&mut dyn Sink) + Sync)) {
        // A link's reports must not overtake those that are held here.
        if !self.held.is_empty() {
            self.report(|_| {});
        }
        let Self { plane, has_reported, .. } = *self;
        plane.workers.share(others, &|| Self::run(plane, has_reported, work));
    }
}
