//! Tunes a job as it starts, from a stored profile or from the probe.

use super::connect::seats;
use crate::Startup;
use crate::progress::count;
use allrail_group::RawGroup;
use allrail_profile::{MAX_BYTES, Profile, Speed, Stored, check_probed_ranks};
use allrail_schedule::{Network, Networks, Position};
use allrail_settings::Config;
use allrail_topology::Topology;
use allrail_types::{Error, Result};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

/// The profile that the settings name, checked as far as that needs no world size.
pub(super) fn open(config: &Config) -> Result<Option<Stored>> {
    let Some(path) = &config.profile else { return Ok(None) };
    let file = path.display().to_string();
    let bytes = read(path)
        .map_err(|cause| Error::invalid(format!("cannot read the profile {file}: {cause}")))?;
    let stored = Stored::read(&file, &bytes)?;
    stored.check_transport(config.transport)?;
    Ok(Some(stored))
}

/// The same, checked in all but its rails. It also refuses a probe that is too large.
pub(super) fn check(config: &Config) -> Result<Option<Stored>> {
    if config.probe {
        check_probed_ranks(config.world_size)?;
    }
    let stored = open(config)?;
    stored.iter().try_for_each(|stored| stored.check_size(config.world_size))?;
    Ok(stored)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe could wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Startup {
    /// What all ranks must share. The profile's path need not be.
    pub(super) fn terms(&self) -> BTreeMap<String, String> {
        let mut terms = self.config.terms();
        if let Some(digest) = self.profile.as_ref().map(Profile::digest) {
            terms.insert("ALLRAIL_PROFILE".into(), format!("a profile with digest {digest:016x}"));
        }
        terms
    }

    /// Gives the engine its rules, as the profile has them if there is one.
    pub(super) fn configure(&self, topology: &Topology) -> Result<()> {
        let plane = &self.node.actors.plane;
        let mut rules = self.rules(topology);
        let mut seats = seats(topology);
        if let Some(profile) = &self.profile {
            apply(profile, &mut rules.networks, &mut seats);
            plane.prefer(&profile.preference(self.config.rank, plane.names()));
        }
        plane.configure(rules, seats)
    }

    /// Measures the links, and goes over to the profile that follows.
    pub(super) fn probe(&mut self, world: &RawGroup) -> Result<()> {
        self.begin("probe");
        let Config { transport, startup_timeout, .. } = self.config;
        let mut patient = world.clone();
        patient.options.timeout = Some(startup_timeout);
        let profile = allrail_probe::run(
            &patient,
            transport,
            &self.node.rails.planned,
            Some(&mut |waiting| self.reporter.waiting(waiting)),
        )?;
        let result = count(profile.measurements.len(), "measurement");
        self.profile = Some(profile);
        // The rules say how calls are cut into pieces, so no rank may hear from one that has others.
        self.exchange(&(), "finished probing")?;
        self.configure(world.topology())?;
        self.exchange(&(), "applied what the probe found")?;
        self.reporter.end(&result);
        Ok(())
    }
}

/// Changes the untuned `networks` and `seats` to the profile's.
fn apply(profile: &Profile, networks: &mut Networks, seats: &mut [Position]) {
    let labels = profile.labels();
    let leaves_host = |(seat, &first): (&Position, &u32)| seat.host != seats[first as usize].host;
    // Such a group has network links inside it.
    if seats.iter().zip(&labels).any(leaves_host) {
        networks.within = networks.across;
    }
    let set = |network: &mut Network, speed: Option<Speed>| {
        if let Some(speed) = speed {
            network.latency_ns = speed.latency_ns();
            network.transfer_ns_per_kib = speed.transfer_ns_per_kib();
        }
    };
    set(&mut networks.within, profile.within);
    set(&mut networks.across, profile.across);
    for (place, &rank) in (0..).zip(&profile.ring) {
        seats[rank as usize] = Position { host: labels[rank as usize], place };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For ranks 0 and 1 on one host and rank 2 on another, three links away.
    fn applied(groups: &str) -> (Networks, [(u32, u32); 3]) {
        let text = format!(
            "version = 1\ntransport = 'auto'\nworld_size = 3\nring = [2, 0, 1]\ngroups = {groups}
            rails = [['a'], ['a'], ['a']]\nwithin = {{ latency_us = 2, bandwidth_mbit = 8192 }}"
        );
        let profile = Stored::read("p", text.as_bytes()).unwrap().profile;
        let mut networks = Networks::default();
        networks.across.hops = 3;
        let mut seats = [5, 5, 6].map(|host| Position { host, place: 0 });
        apply(&profile, &mut networks, &mut seats);
        (networks, seats.map(|seat| (seat.host, seat.place)))
    }

    #[test]
    fn a_profile_sets_the_seats_and_the_model() {
        let (networks, seats) = applied("[[2], [1, 0]]");
        let usual = Networks::default();
        assert_eq!(seats, [(0, 1), (0, 2), (2, 0)]);
        let within = Network { latency_ns: 2000, transfer_ns_per_kib: 1000, ..usual.within };
        assert_eq!(
            networks,
            Networks { within, across: Network { hops: 3, ..usual.across }, cores: None }
        );
    }

    #[test]
    fn a_group_that_spans_hosts_has_the_pieces_and_hops_of_the_network() {
        let (Networks { within, across, .. }, _) = applied("[[0], [1, 2]]");
        assert_eq!(within, Network { latency_ns: 2000, transfer_ns_per_kib: 1000, ..across });
    }
}
