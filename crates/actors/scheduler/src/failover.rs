//! What the scheduler does when links come and go.

use crate::Scheduler;
use actix::prelude::*;
use allrail_actor::{Report, SILENCE_WARNING};
use allrail_dialler::PROBATION;
use allrail_engine::{ChannelId, FenceReason, LinkInfo, LinkState};
use allrail_plane::PlaneEvent;
use allrail_proto::LinkRequest;
use allrail_rail::{Link, LinkId};
use allrail_types::Member;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;
use tracing::{Instrument, Span};

impl Scheduler {
    /// Starts or wakes the dialling task of `channel`. `lost` is the generation of a lost link, or
    /// zero.
    pub(crate) fn keep_linked(
        &mut self,
        channel: ChannelId,
        lost: u64,
        context: &mut Context<Self>,
    ) {
        let Some(dialler) = self.dialler.clone() else { return };
        let history = self.histories.entry(channel).or_default();
        history.lost.update(|before| before.max(lost));
        if Rc::strong_count(history) > 1 {
            return history.changed.notify_one();
        }
        // A task of its own: a future of the actor would be polled whenever any of its others is.
        let own = history.clone();
        let address = context.address();
        let keep_linked = async move {
            if let Err(error) = dialler.keep_linked(channel, &own).await {
                address.do_send(PlaneEvent::Fault(error));
            }
        };
        history.task.set(Some(actix::spawn(keep_linked.in_current_span()).abort_handle()));
    }

    /// Stops dialling the members that have gone. In an elastic job others may take their seats.
    pub(crate) fn forget_closed(&mut self) {
        let engine = self.plane.engine();
        for (channel, history) in self.histories.extract_if(|&channel, _| !engine.is_open(channel))
        {
            history.task.take().into_iter().for_each(|task| task.abort());
            self.dialler.iter().for_each(|dialler| dialler.forget(channel));
        }
        for losses in self.plane.losses.lock().iter_mut() {
            losses.peers.retain(|&peer| engine.is_open(engine.channel(peer, None)));
        }
    }

    /// Handles a request to dial, from a higher-numbered peer that has no working link to this member.
    pub(crate) fn on_request(&mut self, request: &LinkRequest, context: &mut Context<Self>) {
        let Some(dialler) = &self.dialler else { return };
        let pinned = request.rail.map(|rail| rail as usize);
        if !(self.wiring.me + 1..dialler.topology().members() as Member).contains(&request.member)
            || pinned.is_some_and(|rail| rail >= self.plane.rail_names.len())
        {
            return;
        }
        let mut engine = self.plane.engine();
        let channel = engine.channel(request.member, pinned);
        engine.doubt_links(channel, request.lost_generation);
        drop(engine);
        self.progress(context);
        self.keep_linked(channel, request.lost_generation, context);
    }

    pub(crate) fn on_fence(
        &mut self,
        link: LinkId,
        reason: FenceReason,
        context: &mut Context<Self>,
    ) {
        let cause = match reason {
            FenceReason::Silent => "it has fallen silent",
            FenceReason::Left => "the peer has left it",
            FenceReason::Replaced => "a newer one has replaced it",
            FenceReason::Needless => "it is not needed",
        };
        self.plane.close_link(link, cause);
        self.progress(context);
    }

    pub(crate) fn on_down(
        &mut self,
        channel: ChannelId,
        info: LinkInfo,
        in_use: bool,
        has_carried_data: bool,
        cause: &str,
        context: &mut Context<Self>,
    ) {
        let me = self.wiring.me;
        let (peer, _) = self.plane.engine().peer_and_rail(channel);
        // The event may have waited while its channel was reset for a new epoch.
        let is_current = self.plane.engine().is_current_link(peer, info.generation);
        let links =
            self.plane.links_of(channel).filter(|_| is_current && self.plane.can_move_frames());
        let Some(links) = links else { return };
        if info.lossless && in_use {
            // A lossless link keeps nothing for a replay. It was in use, so this is no abandoned dial.
            return self.report(self.plane.names.seen_lost(peer, cause, me));
        }
        tracing::debug!(peer, ?info, cause, "link down");
        let mut span = Span::none();
        let is_replaced = |(other, _): &(LinkInfo, _)| {
            other.path == info.path && other.generation > info.generation
        };
        if !links.iter().any(is_replaced) {
            let flaps = &self.histories.entry(channel).or_default().flaps;
            flaps.borrow_mut().down(info.path, has_carried_data, Instant::now());
            span = if in_use {
                self.announce_rail_lost(channel, info, cause, true, context)
            } else {
                span
            };
        }
        span.in_scope(|| self.keep_linked(channel, info.generation, context));
    }

    /// Handles a silent link. It stays open unless another works, so its rail is announced as lost only
    /// if the silence lasts.
    pub(crate) fn on_silent(
        &mut self,
        channel: ChannelId,
        info: LinkInfo,
        context: &mut Context<Self>,
    ) {
        tracing::debug!(channel, ?info, "link silent");
        self.keep_linked(channel, info.generation, context);
        let delay = match self.timeouts.is_some_and(|timeouts| timeouts.link.is_explicit) {
            true => Duration::ZERO,
            false => self.plane.round_trip.stretch(SILENCE_WARNING),
        };
        let check = context.run_later(delay, move |this, context| {
            this.silence_timers.remove(&(channel, info.path));
            let links = this.plane.links_of(channel).unwrap_or_default();
            if links.contains(&(info, LinkState::Silent)) {
                this.announce_rail_lost(channel, info, "it has fallen silent", false, context);
            }
        });
        let earlier = self.silence_timers.insert((channel, info.path), check);
        earlier.into_iter().for_each(|check| _ = context.cancel_future(check));
    }

    /// Handles a link that has begun to work, or works again.
    pub(crate) fn on_up(
        &mut self,
        channel: ChannelId,
        info: LinkInfo,
        context: &mut Context<Self>,
    ) {
        tracing::debug!(channel, ?info, "link up");
        let history = self.histories.entry(channel).or_default();
        history.changed.notify_one();
        if history.flaps.borrow_mut().up(info.path, Instant::now()) {
            return self.announce_rail_back(channel, info, context);
        }
        context.run_later(PROBATION, move |this, context| {
            let links = this.plane.links_of(channel).unwrap_or_default();
            if links.contains(&(info, LinkState::Working)) {
                this.announce_rail_back(channel, info, context);
            }
        });
    }

    pub(crate) fn on_no_path(&mut self, channel: ChannelId) {
        let (Some(dialler), Some(timeouts)) = (self.dialler.clone(), self.link_timeouts()) else {
            return;
        };
        let membership = self.wiring.membership.clone();
        let epoch = self.epoch;
        actix::spawn(async move {
            if let Some((error, is_silence)) = dialler.no_path(channel, timeouts.no_path).await {
                membership.do_send(Report { error, epoch, is_silence });
            }
        });
    }

    /// Handles an accepted link that this member must relay onward.
    pub(crate) fn on_relay(&mut self, rail: usize, link: Link) {
        if let Some(dialler) = self.dialler.clone() {
            actix::spawn(async move { dialler.relay_onward(rail, link).await });
        }
    }
}
