//! The paths from one member to the others.

use crate::fabric::Fabric;
use crate::graph::Graph;
use crate::offer::{Kind, is_loopback, subnets};
use crate::shape::{self, Shape};
use crate::survey::{Survey, VACANT};
use allrail_proto::{Cable, Offer, Reach};
use allrail_types::{Error, ErrorKind, Member, Result, mix};
use allrail_wire::MAX_RELAYS;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// The relayed tiers, which follow the kinds of rail: the shortest route, the shortest that shares
/// no cable with that, and any route, drawn anew for each attempt.
const SHORTEST_TIER: u8 = Kind::Tcp as u8 + 1;
const SECOND_TIER: u8 = SHORTEST_TIER + 1;
/// The worst tier of paths.
pub const LAST_TIER: u8 = SECOND_TIER + 1;
/// The most parallel links through relays, and on one cable.
const MAX_RELAYED_LANES: u32 = 4;
const MAX_CONNECTIONS: u32 = 16;
/// The shared memory that all links of one member may use, and what a link with full-size rings uses.
const SHARED_BYTES: u64 = 16 << 20;
const NEIGHBOUR_BYTES: u64 = 2200 << 10;

/// One path to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// The rail to dial from.
    pub rail: usize,
    /// What to dial: the peer's endpoint, or the first relay's.
    pub endpoint: String,
    /// This member, the relays and the peer. Empty if there are no relays.
    pub route: Vec<Member>,
}

/// The job's cabling, as one member sees it.
pub struct Topology {
    me: Member,
    survey: Arc<Survey>,
    /// On a fabric, this has only the cables of this member's site, of the relays and of odd sites.
    sites: Graph,
    is_fabric: bool,
    /// This member's cables, by the site that they lead to.
    cables: BTreeMap<u32, Vec<Cable>>,
    /// How the hosts are cabled, or were declared to be.
    pub shape: Shape,
    /// Every member, ordered so that neighbours have a direct link where possible.
    pub ring: Vec<Member>,
    /// The most links between two hosts.
    pub hops: u32,
    /// The most parallel links between any two members.
    pub widest: u32,
    /// The rate in Gbit/s of the slowest cable that is in use. Zero if that is unknown.
    pub gigabits: u32,
    /// Whether any two members are joined by RDMA, and by nothing better.
    pub has_rdma: bool,
    /// Whether each host reaches all others through the same devices, as it does behind a switch.
    pub switched: bool,
    /// The longest round trip that any member measured at start-up.
    pub round_trip: Duration,
}

impl Topology {
    /// Takes every member's `reach`, or none if there is one host. On failure all members get the
    /// same error.
    pub fn new(
        me: Member,
        survey: Arc<Survey>,
        reach: &[Reach],
        declared: Option<Shape>,
    ) -> Result<Self> {
        let own = survey.site_of[me as usize];
        let count = survey.sites.len() as u32;
        let host = |site: u32| survey.sites[site as usize].host;
        let fabric = Fabric::new(&survey, reach);
        let is_fabric = fabric.is_some();
        let mut cables = BTreeMap::new();
        let mut edges = Vec::new();
        let mut widest = 1;
        let mut gigabits = None;
        let mut has_rdma = false;
        // By site, the sets of its rails that lead to some other host.
        let mut exits = vec![BTreeSet::<BTreeSet<u32>>::new(); count as usize];
        for site in 0..count {
            let mut found = match &fabric {
                Some(fabric) => fabric.cables(site, own),
                None => reported(&survey, site, reach)?,
            };
            let beside = survey.later_sites_of_host(site);
            found.extend(beside.map(|other| (other, survey.within_host(site, other))));
            for (other, mut joining) in found {
                let width = width(&survey, site, &joining);
                let is_used = other != site || survey.sites[site as usize].members.len() > 1;
                widest = widest.max(if is_used { width } else { 1 });
                for cable in best_cables(&survey, site, &joining).filter(|_| is_used) {
                    let kind = kind(&survey, site, cable);
                    has_rdma |= kind == Kind::Rdma;
                    let rates = offers(&survey, site, cable).map(|offer| offer.gigabits);
                    gigabits =
                        rates.into_iter().filter(|_| kind != Kind::Shm).chain(gigabits).min();
                }
                edges.push((site, other, width));
                if host(site) != host(other) {
                    exits[site as usize].insert(joining.iter().map(|cable| cable.rail).collect());
                    exits[other as usize]
                        .insert(joining.iter().map(|cable| cable.their_rail).collect());
                }
                if site == own {
                    cables.insert(other, joining);
                } else if other == own {
                    joining.iter_mut().for_each(|cable| *cable = reversed(cable, site));
                    cables.insert(site, joining);
                }
            }
        }
        check_connected(&survey, &Graph::new(count as usize, edges.iter().copied()))?;
        let hosts = |edges: &[(u32, u32, u32)]| {
            Graph::new(survey.hosts(), edges.iter().map(|&(a, b, width)| (host(a), host(b), width)))
        };
        let (shape, order) = match is_fabric {
            true => (Shape::Mesh, (0..survey.hosts() as u32).collect()),
            false => shape::resolve(&hosts(&edges), declared, &survey.hosts, &survey.names)?,
        };
        let mut places = vec![0u32; order.len()];
        (0..).zip(&order).for_each(|(place, &host)| places[host as usize] = place);
        let allowed =
            |a, b| match (declared, places[host(a) as usize].abs_diff(places[host(b) as usize])) {
                (Some(Shape::Ring), steps) => steps <= 1 || steps as usize == order.len() - 1,
                (Some(Shape::Chain), steps) => steps <= 1,
                _ => true,
            };
        edges.retain(|&(a, b, _)| allowed(a, b));
        cables.retain(|&site, _| allowed(own, site));
        let distances = hosts(&edges).search(order[0], None, 0, |_, _| true);
        let hops = distances.iter().flatten().map(|step| step.1).max().unwrap_or(0).max(1);
        if hops as usize > MAX_RELAYS + 1 {
            let message = format!(
                "the {shape} needs {} relays between two hosts, but the most is {MAX_RELAYS}",
                hops - 1
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let mut ring: Vec<Member> = (0..survey.site_of.len() as Member).collect();
        ring.retain(|&member| survey.site_of[member as usize] != VACANT);
        ring.sort_by_key(|&member| places[host(survey.site_of[member as usize]) as usize]);
        let sites = Graph::new(count as usize, edges.into_iter());
        let switched = hops == 1 && exits.iter().all(|sets| sets.len() == 1);
        let longest = reach.iter().map(|reach| reach.round_trip_us).max();
        let round_trip = Duration::from_micros(longest.unwrap_or(0));
        let gigabits = gigabits.unwrap_or(0);
        Ok(Self {
            me,
            survey,
            sites,
            is_fabric,
            cables,
            shape,
            ring,
            hops,
            widest,
            gigabits,
            has_rdma,
            switched,
            round_trip,
        })
    }

    /// How many seats there are.
    pub fn members(&self) -> usize {
        self.survey.site_of.len()
    }

    /// How many hosts there are.
    pub fn hosts(&self) -> usize {
        self.survey.hosts()
    }

    /// A number that members share if they are on one host and offer the same rails.
    pub fn site(&self, member: Member) -> u32 {
        self.survey.site_of[member as usize]
    }

    /// The first member of the same host that offers the same rails, and so has the same cables.
    pub fn leader(&self, member: Member) -> Member {
        self.survey.leader(self.site(member))
    }

    fn cables(&self, peer: Member) -> &[Cable] {
        self.cables.get(&self.site(peer)).map_or(&[], Vec::as_slice)
    }

    /// The cable that messages pinned to `rail` take. It is the first of its rail at both ends.
    fn pinned_cable(&self, peer: Member, rail: usize) -> Option<&Cable> {
        let first = self.cables(peer).iter().find(|cable| cable.rail as usize == rail)?;
        self.cables(peer)
            .iter()
            .find(|cable| cable.their_rail == first.their_rail)
            .filter(|&theirs| theirs == first)
    }

    /// The peer's rail at the other end of `rail`, if messages can be pinned to that.
    pub fn peer_rail(&self, peer: Member, rail: usize) -> Option<usize> {
        self.pinned_cable(peer, rail).map(|cable| cable.their_rail as usize)
    }

    /// The one path of messages that are pinned to `rail`.
    pub fn pinned(&self, peer: Member, rail: usize) -> Option<Path> {
        self.pinned_cable(peer, rail).map(|cable| self.direct(peer, cable))
    }

    fn direct(&self, peer: Member, cable: &Cable) -> Path {
        let offer = &self.survey.placements[peer as usize].rails[cable.their_rail as usize];
        let endpoint = offer.endpoints[cable.their_endpoint as usize].clone();
        Path { rail: cable.rail as usize, endpoint, route: Vec::new() }
    }

    /// The paths to `peer` that need no relay, best first, starting with number `lane` of the best.
    pub fn direct_paths(&self, peer: Member, lane: usize) -> Vec<Path> {
        let tier = |tier| {
            let mut paths = self.paths(peer, tier, 0);
            let turn = lane % paths.len().max(1);
            paths.rotate_left(turn);
            paths
        };
        (0..SHORTEST_TIER).flat_map(tier).collect()
    }

    /// The paths of one tier, which are used in parallel. A later `attempt` gets the same number of
    /// relayed paths, but in another order or by another route.
    pub fn paths(&self, peer: Member, tier: u8, attempt: u64) -> Vec<Path> {
        let own = self.site(self.me);
        if tier < SHORTEST_TIER {
            let of_tier = |cable: &&Cable| kind(&self.survey, own, cable) as u8 == tier;
            let paths = |cable| {
                std::iter::repeat_n(
                    self.direct(peer, cable),
                    connections(&self.survey, own, cable) as usize,
                )
            };
            return self.cables(peer).iter().filter(of_tier).flat_map(paths).collect();
        }
        let Some(sites) = self.relay_route(own, self.site(peer), tier, attempt) else {
            return Vec::new();
        };
        let salt = mix(mix(self.me.into(), peer.into()), attempt) as usize;
        let relay = |&site: &u32| {
            let members = &self.survey.sites[site as usize].members;
            members[salt % members.len()]
        };
        let relays = sites[1..sites.len() - 1].iter().map(relay);
        let route: Vec<_> = [self.me].into_iter().chain(relays).chain([peer]).collect();
        let widths = sites.windows(2).map(|step| self.sites.width(step[0], step[1]));
        let lanes = widths.fold(if tier == LAST_TIER { 1 } else { MAX_RELAYED_LANES }, u32::min);
        let first =
            |lane| self.direct_paths(route[1], lane as usize + attempt as usize).into_iter().next();
        (0..lanes).filter_map(first).map(|path| Path { route: route.clone(), ..path }).collect()
    }

    /// The relays of one path of each tier that has relays.
    pub fn relays(&self, peer: Member, attempt: u64) -> Vec<Vec<Member>> {
        let paths =
            (SHORTEST_TIER..=LAST_TIER).filter_map(|tier| self.paths(peer, tier, attempt).pop());
        let mut all: Vec<_> =
            paths.map(|path| path.route[1..path.route.len() - 1].to_vec()).collect();
        all.dedup();
        all
    }

    /// The members of each site on another host that one of this member's cables leads to.
    pub fn neighbours(&self) -> impl Iterator<Item = &[Member]> {
        let sites = self.cables.keys().map(|&site| &self.survey.sites[site as usize].members[..]);
        sites.filter(|members| !self.is_local(members[0]))
    }

    /// Whether `member` is on this member's host.
    pub fn is_local(&self, member: Member) -> bool {
        let host = |member| self.survey.sites.get(self.site(member) as usize).map(|site| site.host);
        host(member) == host(self.me)
    }

    /// The shared memory that a link to `peer` may use, so that all of a member's links together stay
    /// within 16 MiB. Neighbours in the ring carry the large all-reduces, so they get the most.
    pub fn memory_for(&self, peer: Member) -> u64 {
        let local = Vec::from_iter(self.ring.iter().copied().filter(|&other| self.is_local(other)));
        let place = |member| local.iter().position(|&other| other == member).unwrap_or(0);
        let count = local.len();
        let steps = place(self.me).abs_diff(place(peer));
        if steps == 1 || steps + 1 == count {
            NEIGHBOUR_BYTES
        } else {
            (SHARED_BYTES - 2 * NEIGHBOUR_BYTES) / count.saturating_sub(3).max(1) as u64
        }
    }

    /// Whether one of this member's cables leads to `ip`.
    pub fn leads_to(&self, ip: IpAddr) -> bool {
        let leads = |cable: &Cable| {
            let offer = &self.survey.offers(cable.their_site)[cable.their_rail as usize];
            subnets(offer).any(|(index, net)| (index, net.addr()) == (cable.their_endpoint, ip))
        };
        self.cables.values().flatten().any(leads)
    }

    /// The sites on a route that does not use the direct cable between its ends. Both ends find the
    /// same route.
    fn relay_route(&self, from: u32, to: u32, tier: u8, attempt: u64) -> Option<Vec<u32>> {
        let (low, high) =
            Some((from.min(to), from.max(to))).filter(|_| from != to && to != VACANT)?;
        let salt = mix(low.into(), high.into());
        let find = |salt, open: &dyn Fn(u32, u32) -> bool| {
            let sites = self
                .sites
                .shortest_path(low, high, salt, |a, b| (a, b) != (low, high) && open(a, b));
            sites.filter(|sites| sites.len() <= MAX_RELAYS + 2)
        };
        let shortest = find(salt, &|_, _| true)?;
        let mut sites = match tier {
            SHORTEST_TIER => shortest,
            SECOND_TIER => find(salt, &|a, b| {
                shortest.windows(2).all(|step| step != [a, b] && step != [b, a])
            })?,
            _ => {
                let salt = mix(salt, attempt);
                find(salt, &|a, b| !mix(mix(salt, a.into()), b.into()).is_multiple_of(4))
                    .unwrap_or(shortest)
            }
        };
        if from > to {
            sites.reverse();
        }
        Some(sites)
    }

    /// The members of each pair of sites that have no cable, and whose shortest route passes this
    /// member's site.
    pub fn dependents(&self) -> Vec<[Vec<Member>; 2]> {
        if self.is_fabric {
            return Vec::new();
        }
        let own = self.site(self.me);
        let passes = |&(a, b): &(u32, u32)| {
            a != own
                && b != own
                && self
                    .relay_route(a, b, SHORTEST_TIER, 0)
                    .is_some_and(|sites| sites.contains(&own))
        };
        let members = |site: u32| self.survey.sites[site as usize].members.clone();
        self.sites.non_edges().filter(passes).map(|(a, b)| [members(a), members(b)]).collect()
    }

    /// By member, a label that is the same for those that share memory.
    pub fn sharing(&self) -> Vec<u32> {
        let label = |(member, &site): (u32, &u32)| {
            let shares = site != VACANT
                && self.survey.offers(site).iter().any(|offer| Kind::of(&offer.name) == Kind::Shm);
            if shares {
                self.survey.sites[site as usize].host
            } else {
                self.survey.hosts() as u32 + member
            }
        };
        (0..).zip(&self.survey.site_of).map(label).collect()
    }
}

fn kind(survey: &Survey, site: u32, cable: &Cable) -> Kind {
    Kind::of(&survey.offers(site)[cable.rail as usize].name)
}

/// The rails at the two ends of a cable.
fn offers<'a>(survey: &'a Survey, site: u32, cable: &Cable) -> [&'a Offer; 2] {
    [(site, cable.rail), (cable.their_site, cable.their_rail)]
        .map(|(site, rail)| &survey.offers(site)[rail as usize])
}

fn connections(survey: &Survey, site: u32, cable: &Cable) -> u32 {
    let [own, theirs] = offers(survey, site, cable);
    own.connections.max(theirs.connections).clamp(1, MAX_CONNECTIONS)
}

/// The cables of the best kind, which carry the data for as long as they work.
fn best_cables<'a>(
    survey: &'a Survey,
    site: u32,
    cables: &'a [Cable],
) -> impl Iterator<Item = &'a Cable> {
    let best = cables.iter().map(|cable| kind(survey, site, cable)).min();
    cables.iter().filter(move |cable| Some(kind(survey, site, cable)) == best)
}

/// How many parallel links these cables give.
fn width(survey: &Survey, site: u32, cables: &[Cable]) -> u32 {
    best_cables(survey, site, cables).map(|cable| connections(survey, site, cable)).sum()
}

fn reversed(cable: &Cable, their_site: u32) -> Cable {
    let &Cable { rail, endpoint, their_rail, their_endpoint, .. } = cable;
    Cable {
        their_site,
        rail: their_rail,
        endpoint: their_endpoint,
        their_rail: rail,
        their_endpoint: endpoint,
    }
}

/// The working cables that the first member of `site` has reported, by the site that they lead to.
pub(crate) fn reported(
    survey: &Survey,
    site: u32,
    reach: &[Reach],
) -> Result<BTreeMap<u32, Vec<Cable>>> {
    let leader = survey.leader(site);
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for cable in reach.get(leader as usize).iter().flat_map(|reach| &reach.cables) {
        if !survey.has_port(site, cable.rail, cable.endpoint)
            || !survey.has_port(cable.their_site, cable.their_rail, cable.their_endpoint)
        {
            return Err(survey.names.violation(leader, "a cable between rails that do not exist"));
        }
        found.entry(cable.their_site).or_default().push(*cable);
    }
    Ok(found)
}

fn check_connected(survey: &Survey, sites: &Graph) -> Result<()> {
    let Some(apart) = sites.search(0, None, 0, |_, _| true).iter().position(Option::is_none) else {
        return Ok(());
    };
    let rails = |site| {
        let outward = survey
            .offers(site)
            .iter()
            .filter(|offer| Kind::of(&offer.name) != Kind::Shm && !is_loopback(offer));
        let rails: Vec<_> = outward
            .map(|offer| format!("{} at {}", offer.name, offer.endpoints.join(" and ")))
            .collect();
        if rails.is_empty() { "no network rail".into() } else { rails.join(", ") }
    };
    let first = survey.leader(0);
    let other = survey.leader(apart as u32);
    let both = survey.names.many(&[first, other]);
    let message = if survey.sites[apart].host == survey.sites[0].host {
        format!("{both} offer different rails: check ALLRAIL_TRANSPORT")
    } else {
        format!(
            "{both} are on different hosts, and no rail or relay joins them: {} offers {}, and {} {}; check firewalls, ALLRAIL_RAILS and ALLRAIL_TRANSPORT",
            survey.names.one(first),
            rails(0),
            survey.names.one(other),
            rails(apart as u32)
        )
    };
    Err(Error::blaming(ErrorKind::Mismatch, &[first, other], message))
}
