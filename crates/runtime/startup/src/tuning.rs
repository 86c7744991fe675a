//! Tunes a job as it starts, from a stored profile or from the probe.

use crate::Startup;
use allrail_group::RawGroup;
use allrail_profile::{Profile, Speed};
use allrail_schedule::{Network, Networks, Position};
use allrail_settings::Config;
use allrail_topology::Topology;
use allrail_types::{Result, count};
use std::collections::BTreeMap;

impl Startup {
    /// The settings that all ranks must share. Profiles are compared by digest, so their paths may
    /// differ.
    pub(super) fn terms(&self) -> BTreeMap<String, String> {
        let mut terms = self.config.terms();
        if let Some(digest) = self.profile.as_ref().map(Profile::digest) {
            terms.insert("ALLRAIL_PROFILE".into(), format!("a profile with digest {digest:016x}"));
        }
        terms
    }

    /// Gives the engine its rules, adjusted by the profile if there is one.
    pub(super) fn configure(&self, topology: &Topology) -> Result<()> {
        let data_plane = &self.node.actors.data_plane;
        let mut engine_config = self.engine_config(topology);
        let mut positions = untuned_positions(topology);
        if let Some(profile) = &self.profile {
            apply_profile(profile, &mut engine_config.networks, &mut positions);
            data_plane.prefer(&profile.preference(self.config.rank, &data_plane.rail_names));
        }
        data_plane.configure(engine_config, positions)
    }

    /// The probe phase: measures the links, and switches to the resulting profile.
    pub(super) fn probe(&mut self, world: &RawGroup) -> Result<()> {
        self.begin("probe");
        let Config { transport, startup_timeout, .. } = self.config;
        let mut group = world.clone();
        group.options.timeout = Some(startup_timeout);
        let profile = allrail_probe::run(
            &group,
            transport,
            &self.node.rails.planned,
            Some(&mut |waiting| self.reporter.waiting(waiting)),
        )?;
        let result = count(profile.measurements.len(), "measurement");
        self.profile = Some(profile);
        // The rules say how calls are cut into pieces, so ranks with different rules must not
        // exchange frames.
        self.exchange(&(), "finished probing")?;
        self.configure(world.topology())?;
        self.exchange(&(), "applied what the probe found")?;
        self.reporter.end(&result);
        Ok(())
    }
}

/// Each member's host, and its place in the ring.
fn untuned_positions(topology: &Topology) -> Vec<Position> {
    let mut positions: Vec<_> =
        topology.sharing().into_iter().map(|host| Position { host, place: 0 }).collect();
    (0..).zip(&topology.ring).for_each(|(place, &member)| positions[member as usize].place = place);
    positions
}

/// Changes the untuned `networks` and `positions` to the profile's.
fn apply_profile(profile: &Profile, networks: &mut Networks, positions: &mut [Position]) {
    let labels = profile.labels();
    let leaves_host =
        |(position, &first): (&Position, &u32)| position.host != positions[first as usize].host;
    // A profile's group that spans hosts has network links inside it.
    if positions.iter().zip(&labels).any(leaves_host) {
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
        positions[rank as usize] = Position { host: labels[rank as usize], place };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_profile::ProfileFile;

    /// For ranks 0 and 1 on one host and rank 2 on another, three links away.
    fn applied(groups: &str) -> (Networks, [(u32, u32); 3]) {
        let text = format!(
            "version = 1\ntransport = 'auto'\nworld_size = 3\nring = [2, 0, 1]\ngroups = {groups}
            rails = [['a'], ['a'], ['a']]\nwithin = {{ latency_us = 2, bandwidth_mbit = 8192 }}"
        );
        let profile = ProfileFile::read("p", text.as_bytes()).unwrap().profile;
        let mut networks = Networks::default();
        networks.across.hops = 3;
        let mut positions = [5, 5, 6].map(|host| Position { host, place: 0 });
        apply_profile(&profile, &mut networks, &mut positions);
        (networks, positions.map(|position| (position.host, position.place)))
    }

    #[test]
    fn a_profile_sets_the_positions_and_the_model() {
        let (networks, positions) = applied("[[2], [1, 0]]");
        let usual = Networks::default();
        assert_eq!(positions, [(0, 1), (0, 2), (2, 0)]);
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
