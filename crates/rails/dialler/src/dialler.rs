//! Opens single links: a member's own, and the next hop of those that it relays.

use allrail_engine::{ChannelId, LinkState};
use allrail_plane::DataPlane;
use allrail_rail::{DialError, Link};
use allrail_rail_actor::RailActors;
use allrail_topology::{Kind, Path, Topology};
use allrail_types::Member;
use allrail_wire::Label;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

/// The most dials at once from one rail to one site, and the most requests for a link to one site. The
/// limits are separate so that a dead rail or host holds up no other.
const DIALS_AT_ONCE: usize = 16;
const REQUESTS_AT_ONCE: usize = 4;
/// The time limit of an attempt through relays. The next attempt may take another route.
pub const RELAY_LIMIT: Duration = Duration::from_secs(10);
/// How long a relay tries one path to the next hop before it also tries the next path.
const RELAY_HEAD_START: Duration = Duration::from_millis(90);

/// A site, and the rail that dials it. The rail is `None` for requests for a link.
type SiteAndRail = (u32, Option<usize>);

/// Opens one member's links.
pub struct Dialler {
    pub(crate) me: Member,
    pub(crate) plane: Arc<DataPlane>,
    pub(crate) rail_actors: Rc<RailActors>,
    /// The paths to the peers. Each epoch of an elastic job has its own.
    topology: RefCell<Arc<Topology>>,
    /// Why each channel's latest attempt failed.
    pub(crate) problems: RefCell<HashMap<ChannelId, DialError>>,
    generations: Cell<u32>,
    permits: RefCell<HashMap<SiteAndRail, Rc<Semaphore>>>,
}

impl Dialler {
    /// The dialler of member `me`.
    pub fn new(
        me: Member,
        plane: Arc<DataPlane>,
        rail_actors: Rc<RailActors>,
        topology: Arc<Topology>,
    ) -> Self {
        Self {
            me,
            plane,
            rail_actors,
            topology: topology.into(),
            problems: Default::default(),
            generations: Default::default(),
            permits: Default::default(),
        }
    }

    /// Changes the paths, for a new epoch.
    pub fn set_topology(&self, topology: Arc<Topology>) {
        self.topology.replace(topology);
    }

    /// Forgets why a closed channel's attempts failed.
    pub fn forget(&self, channel: ChannelId) {
        self.problems.borrow_mut().remove(&channel);
    }

    /// The present paths.
    pub fn topology(&self) -> Arc<Topology> {
        self.topology.borrow().clone()
    }

    /// The semaphore that limits dials from `rail` to the site of `member`. With no rail, it limits
    /// requests.
    pub(crate) fn permits(&self, member: Member, rail: Option<usize>) -> Rc<Semaphore> {
        let count = if rail.is_some() { DIALS_AT_ONCE } else { REQUESTS_AT_ONCE };
        let mut all = self.permits.borrow_mut();
        let permits = all.entry((self.topology().site(member), rail));
        permits.or_insert_with(|| Rc::new(Semaphore::new(count))).clone()
    }

    /// Tries to give `channel` a link on `path`.
    pub(crate) async fn open(
        &self,
        channel: ChannelId,
        path: Path,
        mut label: Label,
        limit: Duration,
    ) -> Result<(), DialError> {
        let (peer, _) = self.plane.engine().peer_and_rail(channel);
        let next = path.route.get(1).copied().unwrap_or(peer);
        let permits = self.permits(next, Some(path.rail));
        let _permit = permits.acquire().await;
        self.generations.update(|count| count.saturating_add(1));
        label.generation =
            u64::from(self.plane.engine().epoch()) << 32 | u64::from(self.generations.get());
        label.set_route(&path.route);
        let link = self.dial(next, &path, label, limit).await?;
        // A link that was silent may have recovered meanwhile.
        let links = self.plane.links_of(channel).unwrap_or_default();
        if links.iter().any(|(info, state)| info.path == label.path && *state == LinkState::Working)
        {
            return Ok(());
        }
        Ok(self.plane.attach(path.rail, peer, link)?)
    }

    async fn dial(
        &self,
        next: Member,
        path: &Path,
        mut label: Label,
        limit: Duration,
    ) -> Result<Link, DialError> {
        let is_shared_memory = Kind::of(&self.plane.rail_names[path.rail]) == Kind::Shm;
        label.memory_bytes = if is_shared_memory { self.topology().memory_for(next) } else { 0 };
        self.rail_actors.dial(path.rail, next, &path.endpoint, label, limit).await
    }

    /// Dials the next hop of a relayed link, and splices the two. Drops the link if that fails.
    pub async fn relay_onward(&self, rail: usize, link: Link) {
        let label = link.label;
        let onward = label.route().windows(3).find(|step| step[..2] == [link.peer, self.me]);
        let Some(next) = onward
            .map(|step| step[2])
            .filter(|&next| (next as usize) < self.topology().members() && next != self.me)
        else {
            return;
        };
        let attempt = |(index, path): (u32, Path)| async move {
            if index > 0 {
                self.plane.round_trip.sleep(index * RELAY_HEAD_START).await;
            }
            let onward = self.dial(next, &path, label, RELAY_LIMIT).await;
            onward.ok().map(|onward| (path.rail, onward))
        };
        let hops = self.topology().direct_paths(next, label.lane.into());
        let mut attempts: FuturesUnordered<_> = (0..).zip(hops).map(attempt).collect();
        while let Some(outcome) = attempts.next().await {
            if let Some(onward) = outcome {
                return self.plane.splice([(rail, link), onward]);
            }
        }
    }
}
