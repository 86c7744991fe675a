//! Says who is at fault when a peer has been out of reach for too long.

use crate::dialler::Dialler;
use allrail_actor::is_outnumbered;
use allrail_engine::ChannelId;
use allrail_rail::DialError;
use allrail_types::{Error, Member};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::time::Duration;

/// How many other hosts a member probes before it concludes that it is cut off, and for how long.
const PROBED_HOSTS: usize = 4;
const PROBE_LIMIT: Duration = Duration::from_millis(1500);

impl Dialler {
    /// The error for having no file descriptor left for a link to `peer`.
    pub(crate) fn exhausted(&self, peer: Member, why: &str) -> Error {
        let doing = format!("open a link to {}", self.plane.names.one(peer));
        Error::system(doing, format_args!("{why}: raise `ulimit -n`"))
    }

    /// Why `channel` has no link that works.
    pub fn problem(&self, channel: ChannelId) -> String {
        match self.problems.borrow().get(&channel) {
            Some(problem) => problem.to_string(),
            None => "its links open but then carry nothing, as when MTUs differ".into(),
        }
    }

    /// The error for a channel that has had no working link for `time`, and whether the only evidence
    /// is silence. `None` if the channel has recovered meanwhile.
    pub async fn no_path(&self, channel: ChannelId, time: Duration) -> Option<(Error, bool)> {
        let names = &self.plane.names;
        let (peer, pinned) = self.plane.engine().peer_and_rail(channel);
        let [own_name, peer_name] = [self.me, peer].map(|member| names.one(member));
        let relays = self.topology().relays(peer, 0).into_iter().next().unwrap_or_default();
        let leaver = relays.into_iter().find(|&relay| self.plane.has_left(relay));
        if let Some(relay) = leaver.filter(|_| self.topology().direct_paths(peer, 0).is_empty()) {
            let needed_by = format_args!("the way from {own_name} to {peer_name}");
            return Some((names.left(relay, needed_by), false));
        }
        if let Some(DialError::Exhausted(why)) = self.problems.borrow().get(&channel) {
            return Some((self.exhausted(peer, why), false));
        }
        let is_cut_off =
            pinned.is_none() && !self.topology().is_local(peer) && self.is_cut_off().await;
        let why = format!("for {time:.1?} (ALLRAIL_HEARTBEAT_TIMEOUT): {}", self.problem(channel));
        let error = match is_cut_off {
            true => names.lost(
                self.me,
                format_args!("it has had no path to {peer_name} or to any other host {why}"),
            ),
            false => names.lost(peer, format_args!("{own_name} has had no path to it {why}")),
        };
        let engine = self.plane.engine();
        (engine.is_open(channel) && engine.is_stalled(channel)).then_some((error, true))
    }

    /// Whether no other host answers on any rail, and this host has a minority of the members.
    async fn is_cut_off(&self) -> bool {
        let topology = self.topology();
        let is_present = |member: &Member| !self.plane.has_left(*member);
        let members: Vec<_> = topology.ring.iter().copied().filter(is_present).collect();
        let local = members.iter().filter(|&&member| topology.is_local(member)).count();
        let targets =
            topology.neighbours().filter_map(|site| site.iter().copied().find(is_present));
        let paths = targets.take(PROBED_HOSTS).flat_map(|target| {
            topology.direct_paths(target, 0).into_iter().map(move |path| (target, path))
        });
        let probes = paths.map(async |(target, path)| {
            self.rail_actors.probe(path.rail, target, &path.endpoint, PROBE_LIMIT).await.is_ok()
        });
        is_outnumbered(local, members.len())
            && !FuturesUnordered::from_iter(probes).any(std::future::ready).await
    }
}
