//! The messages that the scheduler gets while the job runs.

use crate::Scheduler;
use crate::diagnose::describe;
use actix::prelude::*;
use allrail_actor::{JobChange, Regroup};
use allrail_engine::{Event, LinkEvent};
use allrail_plane::{DataPlane, PlaneEvent};
use allrail_proto::{Description, LinkRequest};
use allrail_rail_actor::Watch;
use allrail_types::{ErrorKind, GroupId, Member};
use std::time::Duration;

/// How long after a failure the links that are kept for shrinking may hold a call's memory.
const RELEASE_LIMIT: Duration = Duration::from_millis(500);

/// A peer asks what this member passed to one call of a group.
#[derive(Message)]
#[rtype(result = "Description")]
pub(crate) struct Describe(pub GroupId, pub u64);

/// A higher-numbered peer asks this member to dial it.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct LinkWanted(pub LinkRequest, pub tracing::Span);

/// Asks whether the channels to these members are still open, before a fixed job shrinks.
#[derive(Message)]
#[rtype(result = "bool")]
pub struct HasLinksTo(pub Vec<Member>);

impl Scheduler {
    fn enter_epoch(&mut self, regroup: Regroup, enter: fn(&DataPlane, Regroup)) {
        self.epoch = regroup.epoch;
        enter(&self.plane, regroup);
        self.forget_closed();
        // The ended calls' frames must still be sent, though their callers have stopped driving.
        self.plane.hand_to_actors();
    }

    fn on_event(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Link(LinkEvent::NeedLink(channel)) => self.keep_linked(channel, 0, context),
            Event::Link(LinkEvent::LinkUp(channel, info)) => self.on_up(channel, info, context),
            Event::Link(LinkEvent::LinkSilent(channel, info)) => {
                self.on_silent(channel, info, context)
            }
            Event::Link(LinkEvent::LinkDown { channel, info, in_use, has_carried_data, cause }) => {
                self.on_down(channel, info, in_use, has_carried_data, &cause, context)
            }
            Event::Link(LinkEvent::Fence(link, reason)) => self.on_fence(link, reason, context),
            Event::Link(LinkEvent::NoPath(channel)) => self.on_no_path(channel),
            Event::Disagreement { group, sequence, peer } => {
                let diagnosis = self.diagnosis(group, sequence);
                self.report_from(async move { Some(diagnosis.disagreed(peer).await) }, context);
            }
            Event::Warning(text) => (self.wiring.on_event)(text),
            Event::Fault(error) => self.report(error),
        }
    }
}

impl Handler<PlaneEvent> for Scheduler {
    type Result = ();

    fn handle(&mut self, event: PlaneEvent, context: &mut Context<Self>) {
        match event {
            PlaneEvent::Progressed => self.progress(context),
            PlaneEvent::Attached => {
                self.progress(context);
                self.rails().iter().for_each(|rail| rail.do_send(Watch));
            }
            PlaneEvent::Relay(rail, link) => self.on_relay(rail, link),
            PlaneEvent::DriverChanged => {
                self.idle_ticks = 0;
                if !self.plane.callers_drive() {
                    self.dispatch(context);
                }
                self.rails().iter().for_each(|rail| rail.do_send(Watch));
            }
            PlaneEvent::Engine(event) => self.on_event(event, context),
            PlaneEvent::Fault(error) => self.report(error),
        }
        self.watches_links = true;
        self.keep_ticking(context);
    }
}

impl Handler<LinkWanted> for Scheduler {
    type Result = ();

    fn handle(&mut self, LinkWanted(request, span): LinkWanted, context: &mut Context<Self>) {
        span.in_scope(|| self.on_request(&request, context));
        self.watches_links = true;
        self.keep_ticking(context);
    }
}

impl Handler<JobChange> for Scheduler {
    type Result = ();

    fn handle(&mut self, change: JobChange, context: &mut Context<Self>) {
        match change {
            JobChange::Failed(error) => {
                (self.wiring.on_failure)(&error);
                if error.kind() == ErrorKind::RankLost {
                    self.plane.read_arrived_data();
                }
                self.plane.fail(error.clone());
                // A link that is kept must not hold a call's memory for long, or the call hangs.
                let limit = self.plane.round_trip.stretch(RELEASE_LIMIT);
                self.release_timer = Some(context.run_later(limit, |this, _| {
                    if this.plane.engine().is_busy() {
                        this.plane.fail(error);
                    }
                }));
                self.plane.hand_to_actors();
                self.histories.values().for_each(|history| history.changed.notify_one());
            }
            JobChange::Left(member, completed) => {
                self.plane.on_member_left(member, completed);
                self.forget_closed();
            }
            JobChange::Regrouped(regroup) => self.enter_epoch(regroup, DataPlane::regroup),
            JobChange::Shrunk(regroup) => self.enter_epoch(regroup, DataPlane::shrink),
        }
        self.dispatch(context);
    }
}

impl Handler<HasLinksTo> for Scheduler {
    type Result = bool;

    fn handle(&mut self, HasLinksTo(peers): HasLinksTo, context: &mut Context<Self>) -> bool {
        // The answer must stay true until the job has shrunk.
        self.release_timer.take().map(|timer| context.cancel_future(timer));
        let engine = self.plane.engine();
        peers.into_iter().all(|peer| engine.is_open(engine.channel(peer, None)))
    }
}

impl Handler<Describe> for Scheduler {
    type Result = MessageResult<Describe>;

    fn handle(
        &mut self,
        Describe(group, sequence): Describe,
        _: &mut Context<Self>,
    ) -> Self::Result {
        MessageResult(describe(&self.plane, group, sequence))
    }
}
