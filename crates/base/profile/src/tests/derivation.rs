use crate::{ProbeResults, Profile, ProfileFile, Sample, Speed, ring};
use allrail_settings::Transport;
use allrail_types::{Rank, mix};

fn speed(latency_us: f64, bandwidth_mbit: f64) -> Speed {
    Speed { latency_us, bandwidth_mbit }
}

/// `link` gives the speed of each rail of a pair. With none, the pair is relayed, and fast.
fn findings(hosts: &[u32], mut link: impl FnMut(Rank, Rank) -> Vec<Speed>) -> ProbeResults {
    let size = hosts.len() as Rank;
    let mut samples = Vec::new();
    for ranks in (0..size).flat_map(|a| (a + 1..size).map(move |b| [a, b])) {
        let speeds = link(ranks[0], ranks[1]);
        let sample = |rails, speed| Sample { ranks, rails, standby: false, speed };
        samples.extend(speeds.is_empty().then(|| sample(None, speed(500.0, 1e5))));
        samples.extend((0..).zip(speeds).map(|(rail, speed)| sample(Some([rail; 2]), speed)));
    }
    ProbeResults {
        transport: Transport::Auto,
        rails: vec![vec!["a".into(), "b".into(), "c".into()]; hosts.len()],
        hosts: hosts.to_vec(),
        ring: (0..size).collect(),
        samples,
    }
}

fn apart(size: u32) -> Vec<u32> {
    (0..size).collect()
}

fn count_edges(profile: &Profile, is: impl Fn(Rank, Rank) -> bool) -> usize {
    ring::edges(&profile.ring).filter(|&[a, b]| is(a.min(b), a.max(b))).count()
}

#[test]
fn noise_changes_no_order() {
    let noise =
        |a: Rank, b: Rank, salt| 1.0 + (mix(mix(salt, a.into()), b.into()) % 15) as f64 / 100.0;
    let link = |a, b| [1, 2].map(|salt| speed(20.0 * noise(a, b, 0), 900.0 * noise(a, b, salt)));
    let profile = findings(&apart(9), |a, b| link(a, b).into()).derive();
    assert_eq!(profile.ring, apart(9));
    assert_eq!((profile.groups.len(), profile.within), (9, None));
    assert!(profile.rails.iter().all(|rails| rails == &["a", "b", "c"]));
}

#[test]
fn the_ring_avoids_slow_pairs() {
    let slow = |a, b| [(0, 1), (2, 3), (0, 5)].contains(&(a, b));
    let link = |a, b| vec![speed(20.0, if slow(a, b) { 100.0 } else { 1000.0 })];
    let profile = findings(&apart(6), link).derive();
    assert_eq!(count_edges(&profile, slow), 0, "{:?}", profile.ring);
    assert_eq!(profile.across, Some(speed(20.0, 1000.0)));
}

#[test]
fn the_ring_follows_the_cables() {
    let place = [0u32, 3, 1, 5, 2, 6, 4];
    let steps = |a: Rank, b: Rank| place[a as usize].abs_diff(place[b as usize]);
    for (closed, relayed) in [(true, 0), (false, 1)] {
        let cabled = |a, b| steps(a, b) == 1 || (closed && steps(a, b) == 6);
        let link = |a, b| Vec::from_iter(cabled(a, b).then(|| speed(20.0, 200.0)));
        let profile = findings(&apart(7), link).derive();
        assert_eq!(count_edges(&profile, |a, b| !cabled(a, b)), relayed, "{:?}", profile.ring);
        assert_eq!((profile.groups.len(), profile.across), (7, Some(speed(20.0, 200.0))));
    }
}

#[test]
fn rails_go_by_bandwidth_and_add_up() {
    let mut found = findings(&apart(2), |_, _| vec![speed(30.0, 50.0), speed(40.0, 200.04)]);
    let profile = found.derive();
    assert_eq!(profile.rails[1], ["b", "a", "c"]);
    assert_eq!(profile.across, Some(speed(30.0, 250.0)));
    found.samples[0].standby = true;
    assert_eq!(found.derive().across, Some(speed(40.0, 200.0)));
}

#[test]
fn a_clear_gap_in_latency_makes_groups() {
    let racks = |far| {
        let link = |a, b| vec![if a % 2 == b % 2 { speed(10.0, 1e4) } else { speed(far, 1e3) }];
        findings(&apart(6), link).derive()
    };
    let profile = racks(300.0);
    assert_eq!(profile.groups, [[0, 2, 4], [1, 3, 5]]);
    assert_eq!((profile.within, profile.across), (Some(speed(10.0, 1e4)), Some(speed(300.0, 1e3))));
    assert_eq!(racks(30.0).groups.len(), 6);
    let one_far_pair = |a, b| vec![speed(if (a, b) == (1, 2) { 900.0 } else { 10.0 }, 1e3)];
    assert_eq!(findings(&apart(4), one_far_pair).derive().groups.len(), 4);
}

#[test]
fn ranks_that_share_memory_stay_together() {
    let link = |a, b| vec![if a % 2 == b % 2 { speed(900.0, 10.0) } else { speed(10.0, 1e3) }];
    assert_eq!(findings(&[7, 3, 7, 3], link).derive().groups, [[0, 2], [1, 3]]);
    let alone = findings(&[0; 3], |_, _| vec![speed(0.3, 5e4)]).derive();
    assert_eq!((alone.groups, alone.across), (vec![vec![0, 1, 2]], None));
}

#[test]
fn any_figures_give_a_profile_that_can_be_read() {
    for seed in 0..300 {
        let mut state = seed;
        let mut draw = |below: u64| {
            state = mix(state, 1);
            state % below
        };
        let hosts: Vec<_> = (0..=seed % 10).map(|_| draw(6) as u32).collect();
        let figures = [0.0, 0.5, 20.0, 900.0, 1e12];
        let link = |_, _| {
            let rails = 0..draw(3);
            rails.map(|_| speed(figures[draw(5) as usize], figures[draw(5) as usize])).collect()
        };
        let profile = findings(&hosts, link).derive();
        let text = profile.to_string();
        assert_eq!(ProfileFile::read("p", text.as_bytes()).unwrap().profile, profile);
        let labels = profile.labels();
        let together = |a: usize, b: usize| hosts[a] != hosts[b] || labels[a] == labels[b];
        assert!((0..hosts.len()).all(|a| (0..a).all(|b| together(a, b))), "{hosts:?} {text}");
    }
}
