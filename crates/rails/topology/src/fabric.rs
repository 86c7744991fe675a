//! Finds a switched network without trying every pair of hosts.
//!
//! In a large job, each site tries only the sites that are 1, 2, 4 and so on places after it. The hosts
//! are on a *fabric* if every site reaches all of those through the same ports, and always joins its
//! first port to their first, its second to their second, and so on. The other pairs are then taken to be
//! cabled likewise. If one is not, its traffic fails over as it would from a lost cable.
//!
//! A few sites may be *odd*, such as a host with a dead port. Those try every other site.

use crate::paths::reported;
use crate::survey::Survey;
use allrail_proto::{Attachment, Cable, Port, Reach};
use allrail_types::{Member, mix};
use std::collections::BTreeMap;

/// With up to this many hosts, trying every pair costs little more than a sample.
const MOST_HOSTS_WITHOUT_SAMPLE: usize = 32;
/// At most one site of a fabric in this many is odd.
const SITES_PER_ODD_ONE: usize = 8;
/// How many hosts of a fabric serve as relays.
const RELAYS: usize = 16;

/// Which sites a site tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A few, to find out whether the hosts are on a fabric.
    Sample,
    /// All that come after it. If every site does that, every pair is tried once.
    Later,
    /// All, as an odd site does.
    All,
}

impl Survey {
    /// Whether the job is large enough to try a [`Scope::Sample`] first.
    pub fn is_worth_sampling(&self) -> bool {
        self.hosts() > MOST_HOSTS_WITHOUT_SAMPLE
    }

    /// The sites on other hosts that `site` tries.
    pub(crate) fn sites_in(&self, scope: Scope, site: u32) -> Vec<u32> {
        let count = self.sites.len() as u32;
        let mut sites: Vec<_> = match scope {
            Scope::Sample => (0..count.next_power_of_two().ilog2())
                .map(|power| (site + (1 << power)) % count)
                .collect(),
            Scope::Later => (site + 1..count).collect(),
            Scope::All => (0..count).collect(),
        };
        sites.retain(|&other| self.sites[other as usize].host != self.sites[site as usize].host);
        sites
    }

    /// Sums up the `cables` that `me` has chosen to its sample. `None` if there are none.
    pub fn attachment(&self, me: Member, cables: &[Cable]) -> Option<Attachment> {
        let ends = |site: u32| {
            let mut cables = Vec::from_iter(cables.iter().filter(|cable| cable.their_site == site));
            cables.sort_by_key(|cable| (cable.rail, cable.their_rail));
            let ends = |&&Cable { rail, endpoint, their_rail, their_endpoint, .. }: &&Cable| {
                (Port { rail, endpoint }, Port { rail: their_rail, endpoint: their_endpoint })
            };
            let (near, far): (Vec<_>, Vec<_>) = cables.iter().map(ends).unzip();
            (site, near, far)
        };
        let sample = self.sites_in(Scope::Sample, self.site_of[me as usize]);
        let sample = Vec::from_iter(sample.into_iter().map(ends));
        let ports = sample.iter().map(|(_, near, _)| near).max_by_key(|near| near.len())?.clone();
        let (alike, others): (Vec<_>, Vec<_>) =
            sample.iter().partition(|(_, near, _)| *near == ports);
        let far_ports = alike.iter().fold(0, |seed, (.., far)| hash(seed, far));
        let exceptions = others.iter().map(|(site, ..)| *site).collect();
        (!ports.is_empty()).then_some(Attachment { ports, far_ports, exceptions })
    }

    /// The members that must try all sites, going by the samples in `reach`. `None` if they would be
    /// too many.
    pub fn odd_members(&self, reach: &[Reach]) -> Option<Vec<Member>> {
        let all = self.attachments(reach);
        let ports =
            |site: u32| all.get(site as usize).copied().flatten().map_or(&[][..], |own| &own.ports);
        let sites = 0..self.sites.len() as u32;
        let mut counts = Vec::from_iter(sites.clone().map(|site| ports(site).len()));
        counts.sort_unstable();
        let is_usual = |site: u32| ports(site).len() == counts[counts.len() / 2];
        let fits = |site: u32| {
            let Some(Attachment { far_ports, exceptions, .. }) = all[site as usize] else {
                return false;
            };
            let alike = self
                .sites_in(Scope::Sample, site)
                .into_iter()
                .filter(|other| !exceptions.contains(other));
            is_usual(site)
                && !exceptions.iter().any(|&other| is_usual(other))
                && *far_ports == alike.fold(0, |seed, other| hash(seed, ports(other)))
        };
        let odd = Vec::from_iter(sites.filter(|&site| !fits(site)).map(|site| self.leader(site)));
        (odd.len() * SITES_PER_ODD_ONE <= self.sites.len()).then_some(odd)
    }

    fn attachments<'a>(&self, reach: &'a [Reach]) -> Vec<Option<&'a Attachment>> {
        let of = |site| reach.get(self.leader(site) as usize)?.attachment.as_ref();
        (0..self.sites.len() as u32).map(of).collect()
    }

    /// Whether the members' `reach` shows a fabric. An odd site has cables there, and no attachment.
    pub fn is_fabric(&self, reach: &[Reach]) -> bool {
        Fabric::new(self, reach).is_some()
    }
}

fn hash(seed: u64, ports: &[Port]) -> u64 {
    let words = ports.iter().flat_map(|port| [port.rail, port.endpoint]);
    words.fold(mix(seed, ports.len() as u64), |hash, word| mix(hash, word.into()))
}

/// Every site's ports on a fabric.
pub(crate) struct Fabric<'a> {
    survey: &'a Survey,
    reach: &'a [Reach],
    /// By site. `None` for an odd one.
    attachments: Vec<Option<&'a Attachment>>,
    relays: Vec<u32>,
}

impl<'a> Fabric<'a> {
    /// The fabric, if it joins every site to every other.
    pub fn new(survey: &'a Survey, reach: &'a [Reach]) -> Option<Self> {
        let attachments = survey.attachments(reach);
        let usual = attachments.iter().flatten().next()?.ports.len();
        let fits = |site: u32| {
            let is_attached = match attachments[site as usize] {
                Some(Attachment { ports, .. }) => {
                    let exists = |port: &Port| survey.has_port(site, port.rail, port.endpoint);
                    usual > 0 && ports.len() == usual && ports.iter().all(exists)
                }
                None => reported(survey, site, reach)
                    .is_ok_and(|found| found.into_keys().eq(survey.sites_in(Scope::All, site))),
            };
            let mut beside = survey.later_sites_of_host(site).skip(1);
            is_attached && beside.all(|other| !survey.within_host(site, other).is_empty())
        };
        if !(0..survey.sites.len() as u32).all(fits) {
            return None;
        }
        let firsts = survey.hosts.iter().map(|&first| survey.site_of[first as usize]);
        let usual = firsts.filter(|&site| attachments[site as usize].is_some());
        let relays = usual.step_by(survey.hosts().div_ceil(RELAYS)).collect();
        Some(Self { survey, reach, attachments, relays })
    }

    /// The cables from `site` that the member on site `own` needs to know: all of its own and of the odd
    /// sites, and any other site's to the relays.
    pub fn cables(&self, site: u32, own: u32) -> BTreeMap<u32, Vec<Cable>> {
        let Some(near) = self.attachments[site as usize] else {
            // Two odd sites have tried each other, and both ends must go by the same report.
            let mut found = reported(self.survey, site, self.reach).unwrap_or_default();
            found.retain(|&other, _| other > site || self.attachments[other as usize].is_some());
            return found;
        };
        let host = |site: u32| self.survey.sites[site as usize].host;
        let others =
            if site == own { self.survey.sites_in(Scope::All, site) } else { self.relays.clone() };
        let joining = |their_site: u32| {
            let far =
                self.attachments[their_site as usize].filter(|_| host(their_site) != host(site))?;
            let cable = |(near, far): (&Port, &Port)| Cable {
                their_site,
                rail: near.rail,
                endpoint: near.endpoint,
                their_rail: far.rail,
                their_endpoint: far.endpoint,
            };
            Some((their_site, near.ports.iter().zip(&far.ports).map(cable).collect()))
        };
        others.into_iter().filter_map(joining).collect()
    }
}
