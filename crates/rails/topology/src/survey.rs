//! What all members offer, and the cables that may join them.

use crate::fabric::Scope;
use crate::offer::{Kind, is_link_local, is_loopback, subnets};
use allrail_proto::{Cable, Offer, Placement, Reach};
use allrail_types::{Member, MemberNames};
use ipnet::IpNet;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

/// Members of one host that offer the same rails and addresses, and so reach the same peers.
pub(crate) struct Site {
    pub host: u32,
    pub members: Vec<Member>,
}

/// The site of a seat that has no member.
pub(crate) const VACANT: u32 = u32::MAX;

/// Every member's placement, sorted into hosts and sites.
pub struct Survey {
    pub(crate) placements: Vec<Placement>,
    pub(crate) sites: Vec<Site>,
    /// Each member's site.
    pub(crate) site_of: Vec<u32>,
    /// Each host's first member.
    pub(crate) hosts: Vec<Member>,
    /// Each host's sites, in order.
    host_sites: Vec<Vec<u32>>,
    pub(crate) names: MemberNames,
}

/// A possible cable, which has yet to be tested with a handshake.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The cable. Its `rail` is the one to dial from.
    pub cable: Cable,
    /// The member that must answer.
    pub peer: Member,
    /// What to dial.
    pub endpoint: String,
}

impl Survey {
    /// Takes every member's placement in turn. One with no host stands for a vacant seat.
    pub fn new(placements: Vec<Placement>, names: MemberNames) -> Self {
        let mut sites = Vec::<Site>::new();
        let mut site_of = Vec::new();
        let mut hosts = Vec::new();
        let mut host_numbers = HashMap::new();
        let mut site_numbers = HashMap::new();
        for (member, placement) in (0..).zip(&placements) {
            if placement.host.is_empty() {
                site_of.push(VACANT);
                continue;
            }
            let host = *host_numbers.entry(&placement.host).or_insert_with(|| {
                hosts.push(member);
                hosts.len() as u32 - 1
            });
            let signature = |offer: &Offer| {
                (
                    offer.name.clone(),
                    offer.connections,
                    offer.endpoints.len(),
                    subnets(offer).collect::<Vec<_>>(),
                )
            };
            let rails: Vec<_> = placement.rails.iter().map(signature).collect();
            let site = *site_numbers.entry((host, rails)).or_insert_with(|| {
                sites.push(Site { host, members: Vec::new() });
                sites.len() - 1
            });
            sites[site].members.push(member);
            site_of.push(site as u32);
        }
        let mut host_sites = vec![Vec::new(); hosts.len()];
        (0..).zip(&sites).for_each(|(number, site)| host_sites[site.host as usize].push(number));
        Self { placements, sites, site_of, hosts, host_sites, names }
    }

    /// How many hosts there are.
    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    pub(crate) fn leader(&self, site: u32) -> Member {
        self.sites[site as usize].members[0]
    }

    pub(crate) fn offers(&self, site: u32) -> &[Offer] {
        &self.placements[self.leader(site) as usize].rails
    }

    /// `site` itself, and the sites of its host that come after it.
    pub(crate) fn later_sites_of_host(&self, site: u32) -> impl Iterator<Item = u32> {
        let all = &self.host_sites[self.sites[site as usize].host as usize];
        all.iter().copied().filter(move |&other| other >= site)
    }

    /// Whether there is such a site, and it offers such an endpoint.
    pub(crate) fn has_port(&self, site: u32, rail: u32, endpoint: u32) -> bool {
        let offer = || self.offers(site).get(rail as usize);
        (site as usize) < self.sites.len()
            && offer().is_some_and(|offer| (endpoint as usize) < offer.endpoints.len())
    }

    /// The cables that `me` should try, best first for each site. `routed` gives the source address
    /// that this host would use to reach an address.
    pub fn candidates(
        &self,
        me: Member,
        scope: Scope,
        routed: impl Fn(IpAddr) -> Option<IpAddr>,
    ) -> Vec<Candidate> {
        let own = self.site_of[me as usize];
        let candidate = |cable: Cable| Candidate {
            peer: self.leader(cable.their_site),
            endpoint: self.offers(cable.their_site)[cable.their_rail as usize].endpoints
                [cable.their_endpoint as usize]
                .clone(),
            cable,
        };
        let sites = self.sites_in(scope, own).into_iter().filter(|_| self.leader(own) == me);
        sites
            .flat_map(|site| guess_cables(self.offers(own), self.offers(site), site, &routed))
            .map(candidate)
            .collect()
    }

    /// Which of the `candidates` of `me` to try next, given whether each `works`, or `None` if it is
    /// untried. Empty once no other would be chosen.
    ///
    /// InfiniBand's addresses do not show which fabric a port is on, so any two ports may be a cable,
    /// and each pair that is none takes a whole timeout. So RDMA ports are first paired in their order.
    /// Only a port that this leaves with no partner is tried with the others.
    pub fn next_to_try(
        &self,
        me: Member,
        candidates: &[Candidate],
        works: impl Fn(&Candidate) -> Option<bool>,
    ) -> Vec<Candidate> {
        let offers = self.offers(self.site_of[me as usize]);
        let is_rdma = |cable: &Cable| Kind::of(&offers[cable.rail as usize].name) == Kind::Rdma;
        let all = Vec::from_iter(candidates.iter().map(|found| found.cable));
        let likeliest: HashSet<_> = Self::choose(&all).into_iter().collect();
        let untried = |picks: &dyn Fn(&Cable) -> bool| -> Vec<_> {
            let picked = candidates.iter().filter(|found| picks(&found.cable));
            picked.filter(|found| works(found).is_none()).cloned().collect()
        };
        let first = untried(&|cable| !is_rdma(cable) || likeliest.contains(cable));
        if !first.is_empty() {
            return first;
        }
        let ends = |cable: &Cable| {
            [
                (cable.their_site, Some(cable.rail), None),
                (cable.their_site, None, Some(cable.their_rail)),
            ]
        };
        let working = candidates.iter().filter(|found| works(found) == Some(true));
        let paired: HashSet<_> = working.flat_map(|found| ends(&found.cable)).collect();
        untried(&|cable| ends(cable).iter().any(|end| !paired.contains(end)))
    }

    /// Chooses which of the working cables to use, in their order. It first takes cables that share
    /// no rail, and then one for each rail that is left over.
    pub fn choose(proved: &[Cable]) -> Vec<Cable> {
        let mut chosen = Vec::new();
        let mut own = BTreeSet::new();
        let mut theirs = BTreeSet::new();
        for least_new in [2, 1] {
            for &cable in proved {
                let a = (cable.their_site, cable.rail);
                let b = (cable.their_site, cable.their_rail);
                if usize::from(!own.contains(&a)) + usize::from(!theirs.contains(&b)) >= least_new {
                    own.insert(a);
                    theirs.insert(b);
                    chosen.push(cable);
                }
            }
        }
        chosen
    }

    /// Whether a cable that did not answer probably should have. That is so if both of its rails
    /// reach some site, but neither reaches the site at the cable's other end. Cables to link-local
    /// addresses do not count, since such an address does not show which network it is on.
    pub fn has_gap(&self, reach: &[Reach]) -> bool {
        let reports = || self.site_of.iter().copied().zip(reach);
        // By site and rail, the sites that it reaches.
        let mut reached = HashMap::<_, BTreeSet<_>>::new();
        for (site, reach) in reports() {
            for cable in &reach.cables {
                reached.entry((site, cable.rail)).or_default().insert(cable.their_site);
                reached.entry((cable.their_site, cable.their_rail)).or_default().insert(site);
            }
        }
        let misses = |end, other| reached.get(&end).is_some_and(|sites| !sites.contains(&other));
        let is_routable = |cable: &Cable| {
            let site = Some(cable.their_site).filter(|&site| (site as usize) < self.sites.len());
            let offer = site.and_then(|site| self.offers(site).get(cable.their_rail as usize));
            let mut nets = offer.into_iter().flat_map(subnets);
            nets.any(|(index, net)| index == cable.their_endpoint && !is_link_local(&net))
        };
        reports().any(|(site, reach)| {
            reach.silent.iter().any(|cable| {
                misses((site, cable.rail), cable.their_site)
                    && misses((cable.their_site, cable.their_rail), site)
                    && is_routable(cable)
            })
        })
    }

    /// The cables between two sites of one host, which need no test.
    pub(crate) fn within_host(&self, own: u32, their_site: u32) -> Vec<Cable> {
        let rails =
            |site| (0..).zip(self.offers(site)).filter(|(_, offer)| !offer.endpoints.is_empty());
        let loopbacks = |site| rails(site).filter(|(_, offer)| is_loopback(offer));
        let same_names =
            rails(own).filter(|(_, offer)| Kind::of(&offer.name) != Kind::Tcp).filter_map(|own| {
                Some((own, rails(their_site).find(|(_, offer)| offer.name == own.1.name)?))
            });
        let cable = |((rail, _), (their_rail, _))| Cable {
            their_site,
            rail,
            their_rail,
            ..Cable::default()
        };
        let mut cables: Vec<_> =
            same_names.chain(loopbacks(own).zip(loopbacks(their_site))).map(cable).collect();
        // Ranks that each have an RDMA port of their own reach each other through the network.
        let mut others =
            guess_cables(self.offers(own), self.offers(their_site), their_site, |_| None);
        others.retain(|other| {
            Kind::of(&self.offers(own)[other.rail as usize].name) == Kind::Rdma
                && cables
                    .iter()
                    .all(|cable| cable.rail != other.rail && cable.their_rail != other.their_rail)
        });
        cables.extend(Self::choose(&others));
        cables
    }
}

/// The cables that may join two sites. Rails in one subnet come first. Only rails that have no such
/// partner are tried through routers.
fn guess_cables(
    own: &[Offer],
    theirs: &[Offer],
    their_site: u32,
    routed: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Cable> {
    let outward = |offers| {
        (0..)
            .zip(offers)
            .filter(|(_, offer): &(u32, &Offer)| !is_loopback(offer) && !offer.endpoints.is_empty())
    };
    // Whether this site has the peer's address too, as with docker0's, which is the same on every host.
    // Published addresses do not count: containers on one machine share one, on different ports.
    let is_own = |net: &IpNet| {
        let unpublished = own.iter().filter(|offer| offer.private_address.is_empty());
        unpublished.flat_map(subnets).any(|(_, own)| own.addr() == net.addr())
    };
    let alike = |a: &Offer, b: &Offer| Kind::of(&a.name) == Kind::of(&b.name);
    let mut cables = Vec::new();
    for ((rail, a), (their_rail, b)) in outward(own)
        .flat_map(|a| outward(theirs).map(move |b| (a, b)))
        .filter(|(a, b)| alike(a.1, b.1))
    {
        let cable = Cable { their_site, rail, their_rail, ..Cable::default() };
        cables.extend((Kind::of(&a.name) == Kind::Custom && a.name == b.name).then_some(cable));
        let mut near: Vec<_> = subnets(a)
            .flat_map(|a| subnets(b).map(move |b| (a, b)))
            .filter(|((_, a), (_, b))| a.contains(&b.addr()) && b.contains(&a.addr()) && !is_own(b))
            .collect();
        // All link-local addresses are in one subnet, so by themselves they pair two rails only
        // if one of the rails has no other address.
        let bare = |offer| subnets(offer).all(|(_, net)| is_link_local(&net));
        if bare(a) || bare(b) || near.iter().any(|((_, net), _)| !is_link_local(net)) {
            // With two devices in one IPv4 subnet, either may answer ARP for the other. IPv6 is exact.
            near.sort_by_key(|((_, net), _)| !is_link_local(net));
            cables.extend(near.into_iter().map(|((endpoint, _), (their_endpoint, _))| Cable {
                endpoint,
                their_endpoint,
                ..cable
            }));
        }
    }
    cables.sort_by_key(|cable| cable.rail.abs_diff(cable.their_rail));
    let near = cables.clone();
    for (their_rail, b) in
        outward(theirs).filter(|(rail, _)| near.iter().all(|cable| cable.their_rail != *rail))
    {
        for (their_endpoint, net) in
            subnets(b).filter(|(_, net)| !is_link_local(net) && !is_own(net))
        {
            let free = || {
                let unpaired = |rail| near.iter().all(|cable| cable.rail != rail);
                outward(own).filter(move |&(rail, a)| alike(a, b) && unpaired(rail))
            };
            // Routed RDMA fabrics join ports of the same name, by rules that an unbound socket does
            // not show.
            let same_name =
                free().find(|(_, a)| Kind::of(&a.name) == Kind::Rdma && a.name == b.name);
            let source = routed(net.addr());
            let is_source = |(_, a): &(u32, &Offer)| {
                let addresses = subnets(a).map(|(_, own)| own.addr());
                addresses.chain(a.private_address.parse()).any(|own| Some(own) == source)
            };
            let Some((rail, a)) = same_name.or_else(|| free().find(is_source)) else { continue };
            let same_family = |(_, own): &(u32, IpNet)| {
                own.addr().is_ipv4() == net.addr().is_ipv4() && !is_link_local(own)
            };
            let endpoint = subnets(a).find(same_family).map_or(0, |(endpoint, _)| endpoint);
            cables.push(Cable { their_site, rail, endpoint, their_rail, their_endpoint });
        }
    }
    cables
}
