//! Finds a switched network without trying every pair of hosts.
//!
//! In a large job, each site tries only the sites that are 1, 2, 4 and so on places after it. The hosts
//! are on a *fabric* if every site reaches all of those through the same ports, and always joins its
//! first port to their first, its second to their second, and so on. The other pairs are then taken to be
//! cabled likewise. If one is not, its traffic fails over as it would from a lost cable.

use crate::survey::Survey;
use allrail_proto::{Attachment, Cable, Port, Reach};
use allrail_types::{Member, mix};
use std::collections::BTreeMap;

/// With up to this many hosts, trying every pair costs little more than a sample.
const MOST_HOSTS_WITHOUT_SAMPLE: usize = 32;
/// How many hosts of a fabric serve as relays.
const RELAYS: usize = 16;

/// Which sites a site tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A few, to find out whether the hosts are on a fabric.
    Sample,
    /// All that come after it.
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
            Scope::All => (site + 1..count).collect(),
        };
        sites.retain(|&other| self.sites[other as usize].host != self.sites[site as usize].host);
        sites
    }

    /// Sums up the `cables` that `me` has chosen to its sample, if they are alike for every site.
    pub fn attachment(&self, me: Member, cables: &[Cable]) -> Option<Attachment> {
        let mut own = None;
        let mut far_ports = 0;
        for site in self.sites_in(Scope::Sample, self.site_of[me as usize]) {
            let mut cables = Vec::from_iter(cables.iter().filter(|cable| cable.their_site == site));
            cables.sort_by_key(|cable| (cable.rail, cable.their_rail));
            let ends = |&&Cable { rail, endpoint, their_rail, their_endpoint, .. }: &&Cable| {
                (Port { rail, endpoint }, Port { rail: their_rail, endpoint: their_endpoint })
            };
            let (near, far): (Vec<_>, Vec<_>) = cables.iter().map(ends).unzip();
            if near.is_empty() || *own.get_or_insert_with(|| near.clone()) != near {
                return None;
            }
            far_ports = hash(far_ports, &far);
        }
        Some(Attachment { ports: own?, far_ports })
    }

    /// Whether most sites have found their samples alike, so that the rest may only have been unlucky.
    pub fn is_nearly_a_fabric(&self, reach: &[Reach]) -> bool {
        4 * reach.iter().filter(|reach| reach.attachment.is_some()).count() >= 3 * self.sites.len()
    }

    /// Whether the members' `reach` shows a fabric.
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
    ports: Vec<&'a [Port]>,
}

impl<'a> Fabric<'a> {
    /// The fabric, if the samples of all sites agree.
    pub fn new(survey: &'a Survey, reach: &'a [Reach]) -> Option<Self> {
        let sites = 0..survey.sites.len() as u32;
        let attachment = |site| reach.get(survey.leader(site) as usize)?.attachment.as_ref();
        let all: Vec<_> = sites.clone().map(attachment).collect::<Option<_>>()?;
        let fits = |site: u32| {
            let Attachment { ports, far_ports } = all[site as usize];
            let sample = survey.sites_in(Scope::Sample, site).into_iter();
            let mut beside = survey.later_sites_of_host(site).skip(1);
            *far_ports == sample.fold(0, |seed, other| hash(seed, &all[other as usize].ports))
                && ports.len() == all[0].ports.len()
                && ports.iter().all(|port| survey.has_port(site, port.rail, port.endpoint))
                && beside.all(|other| !survey.within_host(site, other).is_empty())
        };
        let ports = all.iter().map(|attachment| &attachment.ports[..]).collect();
        sites.into_iter().all(fits).then_some(Self { survey, ports })
    }

    /// The cables from `site` that the member on site `own` needs to know: all of its own, and any other
    /// site's to the relays.
    pub fn cables(&self, site: u32, own: u32) -> BTreeMap<u32, Vec<Cable>> {
        let Survey { sites, site_of, hosts, .. } = self.survey;
        let relays = hosts
            .iter()
            .step_by(hosts.len().div_ceil(RELAYS))
            .map(|&first| site_of[first as usize]);
        let mut others: Vec<_> =
            if site == own { (0..sites.len() as u32).collect() } else { relays.collect() };
        others.retain(|&other| sites[other as usize].host != sites[site as usize].host);
        let joining = |their_site: u32| {
            let cable = |(near, far): (&Port, &Port)| Cable {
                their_site,
                rail: near.rail,
                endpoint: near.endpoint,
                their_rail: far.rail,
                their_endpoint: far.endpoint,
            };
            (
                their_site,
                self.ports[site as usize]
                    .iter()
                    .zip(self.ports[their_site as usize])
                    .map(cable)
                    .collect(),
            )
        };
        others.into_iter().map(joining).collect()
    }
}
