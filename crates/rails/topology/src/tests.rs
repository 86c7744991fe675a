use crate::{Candidate, Kind, Scope, Shape, Survey, Topology};
use allrail_proto::{Cable, Offer, Placement, Reach};
use allrail_types::{Member, Result};
use std::collections::BTreeSet;
use std::sync::Arc;

/// A member of `host` whose rails are `shm`, or `DEVICE=ADDRESS/PREFIX` with further addresses after `+`.
fn placement(host: usize, rails: &str) -> Placement {
    let endpoint = |net: &str| {
        let net: ipnet::IpNet = net.parse().unwrap();
        format!("{}/{}", std::net::SocketAddr::new(net.addr(), 7), net.prefix_len())
    };
    let single = Offer { connections: 1, ..Offer::default() };
    let offer = |rail: &str| match rail.split_once('=') {
        Some((name, nets)) => Offer {
            name: if name.contains(':') { name.into() } else { format!("tcp:{name}") },
            endpoints: nets.split('+').map(endpoint).collect(),
            ..single.clone()
        },
        None => Offer { name: rail.into(), endpoints: vec![rail.into()], ..single.clone() },
    };
    Placement {
        host: host.to_string(),
        rails: rails.split_whitespace().map(offer).collect(),
        ..Placement::default()
    }
}

/// The topology of `me` if every candidate works, and nothing is routed.
fn topology(me: Member, all: &[Placement], declared: Option<Shape>) -> Result<Topology> {
    let survey = Arc::new(Survey::new(all.to_vec(), Default::default()));
    let reach = |member| {
        let proved: Vec<_> = survey
            .candidates(member, Scope::Later, |_| None)
            .iter()
            .map(|found| found.cable)
            .collect();
        Reach { cables: Survey::choose(&proved), ..Reach::default() }
    };
    let reach: Vec<_> = (0..all.len() as Member).map(reach).collect();
    Topology::new(me, survey, &reach, declared)
}

/// One host for each rank, and a subnet for each cable.
fn cabled(hosts: usize, cables: &[(usize, usize)], management: bool) -> Vec<Placement> {
    let rails = |host: usize| {
        let own = cables.iter().enumerate().filter(|(_, ends)| ends.0 == host || ends.1 == host);
        let rails = own.map(|(cable, _)| format!("c{cable}=10.0.{cable}.{}/24 ", host + 1));
        rails.chain(management.then(|| format!("m=10.9.0.{}/24", host + 1))).collect::<String>()
    };
    (0..hosts).map(|host| placement(host, &rails(host))).collect()
}

fn endpoints(topology: &Topology, peer: Member) -> Vec<(usize, String)> {
    topology.direct_paths(peer, 0).into_iter().map(|path| (path.rail, path.endpoint)).collect()
}

fn route(topology: &Topology, peer: Member, choice: u8) -> Option<Vec<Member>> {
    topology.paths(peer, Kind::Tcp as u8 + 1 + choice, 0).pop().map(|path| path.route)
}

#[test]
fn rails_pair_by_subnet_and_an_address_that_every_host_has_is_left_out() {
    let all = [
        placement(0, "shm docker0=172.17.0.1/16 a=10.0.0.1/24 b=fd00::1/64 lo=127.0.0.1/8"),
        placement(1, "shm x=fd00::2/64 docker0=172.17.0.1/16 y=10.0.0.2/24 lo=127.0.0.1/8"),
    ];
    let first = topology(0, &all, None).unwrap();
    let second = topology(1, &all, None).unwrap();
    assert_eq!(endpoints(&first, 1), [(2, "10.0.0.2:7/24".into()), (3, "[fd00::2]:7/64".into())]);
    assert_eq!(endpoints(&second, 0), [(3, "10.0.0.1:7/24".into()), (1, "[fd00::1]:7/64".into())]);
    assert_eq!(
        (first.peer_rail(1, 3), second.peer_rail(0, 1), first.peer_rail(1, 0)),
        (Some(1), Some(3), None)
    );
    assert!(first.widest == 2 && first.shape == Shape::Mesh);
}

#[test]
fn every_rail_in_a_shared_subnet_gets_a_partner_and_ipv6_tells_twins_apart() {
    let all = [
        placement(0, "a=10.0.0.1/24+fe80::1/64 b=10.0.0.2/24+fe80::2/64"),
        placement(1, "a=10.0.0.3/24+fe80::3/64 b=10.0.0.4/24+fe80::4/64"),
        placement(2, "a=10.0.0.5/24"),
    ];
    let first = topology(0, &all, None).unwrap();
    assert_eq!(endpoints(&first, 1), [(0, "[fe80::3]:7/64".into()), (1, "[fe80::4]:7/64".into())]);
    assert_eq!(endpoints(&first, 2), [(0, "10.0.0.5:7/24".into()), (1, "10.0.0.5:7/24".into())]);
    assert_eq!((first.peer_rail(2, 0), first.peer_rail(2, 1)), (Some(0), None));
}

#[test]
fn a_rail_in_another_subnet_is_tried_by_its_route() {
    let survey = Survey::new(
        vec![placement(0, "a=10.1.0.1/32 b=10.2.0.1/32"), placement(1, "a=10.2.9.1/32")],
        Default::default(),
    );
    let found = survey.candidates(0, Scope::Later, |_| Some([10, 2, 0, 1].into()));
    assert_eq!((found.len(), found[0].cable.rail, found[0].peer), (1, 1, 1));
    assert!(
        survey.candidates(0, Scope::Later, |_| None).is_empty()
            && survey.candidates(1, Scope::Later, |_| Some([10, 2, 9, 1].into())).is_empty()
    );
}

#[test]
fn rdma_ports_pair_with_each_other_by_subnet_or_else_by_name_and_come_before_tcp() {
    let all = [
        placement(0, "a=10.0.0.1/24 rdma:x=10.0.0.1/24 rdma:y=10.1.0.1/31 rdma:z=10.2.0.1/24"),
        placement(1, "a=10.0.0.2/24 rdma:x=10.2.0.2/24 rdma:y=10.1.9.1/31 rdma:z=10.0.0.2/24"),
        placement(0, "rdma:y=10.1.0.1/31 rdma:w=10.2.0.3/24"),
    ];
    let first = topology(0, &all, None).unwrap();
    let ends = |peer| {
        Vec::from_iter(endpoints(&first, peer).iter().map(|(rail, to)| format!("{rail} {to}")))
    };
    assert_eq!(
        ends(1),
        ["1 10.0.0.2:7/24", "3 10.2.0.2:7/24", "2 10.1.9.1:7/31", "0 10.0.0.2:7/24"]
    );
    assert_eq!(ends(2), ["2 10.1.0.1:7/31", "3 10.2.0.3:7/24"]);
}

#[test]
fn ports_on_separate_fabrics_are_paired_in_order_and_only_the_rest_are_searched() {
    let host = |host: usize| {
        let port = |port| format!("rdma:p{port}=fe80::{}:{port}/64 ", host + 1);
        placement(host, &(0..8).map(port).collect::<String>())
    };
    let survey = Survey::new(vec![host(0), host(1)], Default::default());
    let all = survey.candidates(0, Scope::Later, |_| None);
    // The second host's port `i` is on the fabric of the first host's port `fabrics[i]`.
    let search = |fabrics: [u32; 8]| {
        let is_cable = |cable: &Cable| fabrics[cable.their_rail as usize] == cable.rail;
        let mut tried = Vec::new();
        loop {
            let works =
                |found: &Candidate| tried.contains(&found.cable).then(|| is_cable(&found.cable));
            match survey.next_to_try(0, &all, works) {
                next if next.is_empty() => break,
                next => tried.extend(next.iter().map(|found| found.cable)),
            }
        }
        (tried.iter().filter(|cable| is_cable(cable)).count(), tried.len())
    };
    assert_eq!(all.len(), 64);
    assert_eq!(search([0, 1, 2, 3, 4, 5, 6, 7]), (8, 8));
    assert_eq!(search([0, 1, 2, 3, 4, 5, 6, 99]), (7, 22));
    assert_eq!(search([7, 6, 5, 4, 3, 2, 1, 0]), (8, 64));
}

#[test]
fn a_ring_is_found_in_any_order_and_is_crossed_the_shorter_way() {
    let all = cabled(5, &[(0, 2), (2, 4), (4, 1), (1, 3), (3, 0)], false);
    let first = topology(0, &all, None).unwrap();
    assert_eq!((first.shape, first.hops, &first.ring[..]), (Shape::Ring, 2, &[0, 2, 4, 1, 3][..]));
    assert_eq!(
        (route(&first, 4, 0), route(&first, 4, 1)),
        (Some(vec![0, 2, 4]), Some(vec![0, 3, 1, 4]))
    );
    assert_eq!(route(&first, 2, 0), Some(vec![0, 3, 1, 4, 2]));
    assert_eq!(first.dependents(), [[vec![2], vec![3]]]);
}

#[test]
fn a_mesh_is_switched_unless_each_peer_has_a_cable_of_its_own() {
    let is_switched = |all: &[Placement]| topology(0, all, None).unwrap().switched;
    assert!(is_switched(&cabled(3, &[], true)));
    assert!(!is_switched(&cabled(3, &[(0, 1), (1, 2), (2, 0)], false)));
}

#[test]
fn a_chain_has_one_way_and_is_no_ring_or_mesh() {
    let all = cabled(4, &[(2, 0), (0, 3), (3, 1)], false);
    let end = topology(1, &all, None).unwrap();
    assert_eq!((end.shape, end.hops, &end.ring[..]), (Shape::Chain, 3, &[1, 3, 0, 2][..]));
    assert_eq!(
        (route(&end, 2, 0), route(&end, 2, 1), route(&end, 3, 0)),
        (Some(vec![1, 3, 0, 2]), None, None)
    );
    let refusal = |shape| topology(0, &all, Some(shape)).err().unwrap().to_string();
    assert_eq!(
        refusal(Shape::Ring),
        "ALLRAIL_SHAPE is ring, but the hosts form a chain: no rail joins ranks 1 and 2"
    );
    assert!(refusal(Shape::Mesh).ends_with("no rail joins ranks 0 and 1"));
}

#[test]
fn a_declared_ring_follows_the_cables_and_not_the_management_network() {
    let all = cabled(4, &[(0, 2), (2, 1), (1, 3), (3, 0)], true);
    assert_eq!(topology(0, &all, None).unwrap().shape, Shape::Mesh);
    let ring = topology(0, &all, Some(Shape::Ring)).unwrap();
    assert_eq!((endpoints(&ring, 1).len(), &ring.ring[..]), (0, &[0, 2, 1, 3][..]));
}

#[test]
fn members_that_nothing_joins_are_named() {
    let refusal = |all: &[Placement]| topology(0, all, None).err().unwrap().to_string();
    let apart = refusal(&cabled(3, &[(0, 1)], false));
    assert!(
        apart.starts_with("ranks 0 and 2 are on different hosts")
            && apart.contains("tcp:c0 at 10.0.0.1"),
        "{apart}"
    );
    let unlike = refusal(&[placement(0, "shm"), placement(0, "lo=127.0.0.1/8")]);
    assert_eq!(unlike, "ranks 0 and 1 offer different rails: check ALLRAIL_TRANSPORT");
}

#[test]
fn a_silent_cable_is_a_gap_if_both_of_its_rails_reach_others_and_are_not_link_local() {
    let has_gap = |network: &str, is_silent: fn(Member, Member) -> bool| {
        let place = |host: usize| placement(host, &network.replace('#', &(host + 1).to_string()));
        let survey = Survey::new((0..3).map(place).collect(), Default::default());
        let reach = |me| {
            let mut reach = Reach::default();
            for found in survey.candidates(me, Scope::Later, |_| None) {
                let list =
                    if is_silent(me, found.peer) { &mut reach.silent } else { &mut reach.cables };
                list.push(found.cable);
            }
            reach
        };
        survey.has_gap(&[0, 1, 2].map(reach))
    };
    assert!(has_gap("a=10.0.0.#/24", |me, peer| (me, peer) == (0, 1)));
    assert!(!has_gap("a=10.0.0.#/24", |_, peer| peer == 2));
    assert!(!has_gap("a=fe80::#/64", |me, peer| (me, peer) == (0, 1)));
}

/// What the members report if the cables that `works` picks answer, and how many probes that takes.
/// `None` if it shows no fabric.
fn sample(
    survey: &Survey,
    size: Member,
    works: impl Fn(Member, &Candidate) -> bool,
) -> Option<(Vec<Reach>, usize)> {
    let mut probes = 0;
    let mut cables = |member, scope| {
        let candidates = survey.candidates(member, scope, |_| None);
        probes += candidates.len();
        let proved = candidates.iter().filter(|found| works(member, found));
        Survey::choose(&Vec::from_iter(proved.map(|found| found.cable)))
    };
    let reach = |member| Reach {
        attachment: survey.attachment(member, &cables(member, Scope::Sample)),
        ..Reach::default()
    };
    let mut reach = Vec::from_iter((0..size).map(reach));
    for member in survey.odd_members(&reach)? {
        reach[member as usize] = Reach { cables: cables(member, Scope::All), ..Reach::default() };
    }
    survey.is_fabric(&reach).then_some((reach, probes))
}

/// Hosts on two networks. Every third also has a device that leads nowhere, which shifts its rails.
fn on_two_networks(hosts: usize) -> Vec<Placement> {
    let rails = |host: usize| {
        let end = format!("{}.{}/16", host / 250, host % 250 + 1);
        let extra = if host.is_multiple_of(3) { "docker0=172.17.0.1/16" } else { "" };
        format!("shm {extra} rdma:a=10.1.{end} rdma:b=10.2.{end} m=10.9.{end}")
    };
    (0..hosts).map(|host| placement(host, &rails(host))).collect()
}

#[test]
fn a_fabric_of_1024_hosts_is_found_with_ten_probes_for_each_port() {
    let survey = Arc::new(Survey::new(on_two_networks(1024), Default::default()));
    let (reach, probes) = sample(&survey, 1024, |_, _| true).unwrap();
    assert_eq!(probes, 1024 * 3 * 10);
    let [low, high] = [5, 999].map(|me| Topology::new(me, survey.clone(), &reach, None).unwrap());
    let expected = |end, first| {
        Vec::from_iter((first..).zip([1, 2, 9].map(|net| format!("10.{net}.{end}:7/16"))))
    };
    assert_eq!(endpoints(&low, 999), expected("3.250", 1));
    assert_eq!(endpoints(&high, 5), expected("0.6", 2));
    assert_eq!((low.shape, low.hops, low.widest, low.switched), (Shape::Mesh, 1, 2, true));
    assert!(low.ring == high.ring && low.dependents().is_empty());
    let [first, second] = [0, 1].map(|choice| route(&low, 999, choice).unwrap());
    assert!(first.len() == 3 && second.len() == 3 && first != second);
}

#[test]
fn a_sample_gives_the_same_cables_as_trying_every_pair_though_some_hosts_lack_a_port() {
    let mut all = on_two_networks(40);
    [0, 7, 8].into_iter().for_each(|host| all[host].rails.retain(|rail| rail.name != "rdma:b"));
    let survey = Arc::new(Survey::new(all.clone(), Default::default()));
    let (reach, probes) = sample(&survey, 40, |_, _| true).unwrap();
    assert!(probes <= 40 * 3 * 6 + 3 * 2 * 39);
    for me in [0, 7, 8, 17, 39] {
        let sampled = Topology::new(me, survey.clone(), &reach, None).unwrap();
        let tried = topology(me, &all, None).unwrap();
        let sorted = |topology, peer| BTreeSet::from_iter(endpoints(topology, peer));
        assert!((0..40).all(|peer| sorted(&sampled, peer) == sorted(&tried, peer)));
        assert_eq!((sampled.hops, sampled.widest), (1, 2));
    }
}

#[test]
fn a_split_network_a_host_that_some_cannot_reach_or_a_wrong_report_is_no_fabric() {
    let survey = Survey::new(on_two_networks(40), Default::default());
    let is_split = |me, found: &Candidate| {
        found.endpoint.starts_with("10.9.") || (me < 20) == (found.peer < 20)
    };
    assert!(sample(&survey, 40, is_split).is_none());
    assert!(
        sample(&survey, 40, |me, found| (me.min(found.peer), me.max(found.peer)) != (7, 8))
            .is_none()
    );
    let (mut forged, _) = sample(&survey, 40, |_, _| true).unwrap();
    forged[3].attachment.as_mut().unwrap().ports[0].rail = 99;
    assert!(!survey.is_fabric(&forged));
}
