//! Turns a host's devices and the settings into its TCP rails.

use allrail_devices::{Device, is_link_local};
use allrail_rail_tcp::Port;
use allrail_settings::{CONTROL, PartialAddress, PerRail, RailSettings, Selector};
use allrail_types::{Error, Result};
use ipnet::IpNet;
use std::net::{IpAddr, Ipv4Addr};

/// The most rails on network devices.
const MAX_DEVICES: usize = 16;
/// The most addresses of each IP version on which one rail listens.
const MAX_ADDRESSES: usize = 2;

/// The address and port that `settings` give to the rail `name`. A shared IP address applies only
/// with `shares_ip`. A shared port is for gRPC, so rails take the next one.
pub fn rail_address(
    settings: &PerRail<PartialAddress>,
    name: &str,
    shares_ip: bool,
) -> PartialAddress {
    let own = settings.of(name).unwrap_or_default();
    let shared = settings.shared.unwrap_or_default();
    PartialAddress {
        ip: own.ip.or(shared.ip.filter(|_| shares_ip)).filter(|ip| !ip.is_unspecified()),
        port: own.port.or(shared.port.map(|port| port % u16::MAX + 1)),
    }
}

/// Chooses the rails, in order of preference, with those on loopback last. `route_source` is this
/// host's address on the route to the coordinator. Unless the job `may_span_hosts`, a device is
/// used only if the settings name it.
pub fn choose(
    rail_settings: &RailSettings,
    devices: &[Device],
    route_source: IpAddr,
    may_span_hosts: bool,
) -> Result<Vec<Port>> {
    let loopback = |selector: &Selector| match selector {
        Selector::Subnet(net) if net.addr().is_loopback() => Some(net.addr()),
        _ => None,
    };
    let asks = rail_settings.include.iter().any(|selector| {
        let is_external = |device: &Device| {
            device
                .addresses
                .iter()
                .any(|net| !net.addr().is_loopback() && selector.matches(&device.name, net.addr()))
        };
        devices.iter().any(is_external)
            || (loopback(selector).is_none() && !selector.matches("lo", Ipv4Addr::LOCALHOST.into()))
    });
    let wanted = |_: &&Device| asks || (may_span_hosts && rail_settings.include.is_empty());
    let mut ranked: Vec<_> = devices
        .iter()
        .filter(wanted)
        .filter_map(|device| on_device(rail_settings, device, devices))
        .collect();
    if asks && ranked.is_empty() {
        return Err(Error::invalid(format!(
            "ALLRAIL_RAILS and ALLRAIL_LISTEN leave no device that is up: {}",
            list(devices)
        )));
    }
    // The device that leads to the coordinator is likeliest to be for management, so it goes last
    // among equals. It goes first while the list is truncated, so that it is kept.
    let leads = |port: &Port| port.addresses.iter().any(|net| net.addr() == route_source);
    ranked.sort_by_key(|(position, port)| (*position, !leads(port)));
    ranked.truncate(MAX_DEVICES);
    ranked.sort_by_key(|(position, port)| (*position, leads(port)));
    let mut ports: Vec<_> = ranked.into_iter().map(|(_, port)| port).collect();

    let local = |name: String, ip: IpAddr| Port {
        number: rail_address(&rail_settings.listen, &name, false).port.unwrap_or(0),
        name,
        device: None,
        addresses: vec![ip.into()],
        has_twin: false,
        tls: None,
    };
    let named = rail_settings.include.iter().filter_map(loopback).take(MAX_DEVICES / 2);
    ports.extend(named.map(|ip| local(ip.to_string(), ip)));
    if ports.last().is_none_or(|port| port.device.is_some()) {
        let given = rail_address(&rail_settings.listen, "lo", true).ip.filter(IpAddr::is_loopback);
        let usual =
            if route_source.is_loopback() { route_source } else { Ipv4Addr::LOCALHOST.into() };
        ports.push(local("lo".into(), given.unwrap_or(usual)));
    }
    check_names(rail_settings, &ports, devices).map(|()| ports)
}

/// The rail on `device`, if the settings allow one, with the position of the selector that names
/// it.
fn on_device(
    rail_settings: &RailSettings,
    device: &Device,
    all: &[Device],
) -> Option<(usize, Port)> {
    let position = |selectors: &[Selector], net: &IpNet| {
        selectors.iter().position(|selector| selector.matches(&device.name, net.addr()))
    };
    let fixed = rail_address(&rail_settings.listen, &device.name, true);
    let usable = |net: &&IpNet| {
        !net.addr().is_loopback()
            && position(&rail_settings.exclude, net).is_none()
            && (rail_settings.include.is_empty() || position(&rail_settings.include, net).is_some())
            && fixed.ip.is_none_or(|ip| ip == net.addr())
    };
    let (local, global): (Vec<IpNet>, Vec<_>) =
        device.addresses.iter().filter(usable).partition(|net| is_link_local(net.addr()));
    let family =
        |v4| global.iter().filter(move |net| net.addr().is_ipv4() == v4).take(MAX_ADDRESSES);
    let mut addresses: Vec<_> = family(true).chain(family(false)).copied().collect();
    let mut others =
        all.iter().filter(|other| other.name != device.name).flat_map(|other| &other.addresses);
    let has_twin = others.any(|other| addresses.iter().any(|own| own.trunc() == other.trunc()));
    // Every device has a link-local address, so one is used only where nothing else will do.
    if has_twin || (addresses.is_empty() && !rail_settings.include.is_empty()) {
        addresses.extend(local.first());
    }
    addresses.first()?;
    let position =
        addresses.iter().filter_map(|net| position(&rail_settings.include, net)).min().unwrap_or(0);
    let name = device.name.clone();
    let number = fixed.port.unwrap_or(0);
    let port = Port { device: Some(name.clone()), name, addresses, number, has_twin, tls: None };
    Some((position, port))
}

/// Refuses a setting for a rail that does not exist. That is a mistake, and would otherwise be
/// ignored silently.
fn check_names(rail_settings: &RailSettings, ports: &[Port], devices: &[Device]) -> Result<()> {
    fn names<T>(values: &PerRail<T>) -> impl Iterator<Item = (&str, &str)> {
        values.named.iter().map(|(name, _)| (values.variable, name.as_str()))
    }
    let settings = names(&rail_settings.listen)
        .chain(names(&rail_settings.advertise))
        .filter(|(_, name)| *name != CONTROL);
    let is_rail = |name: &str| ports.iter().any(|port| port.name.eq_ignore_ascii_case(name));
    match settings.chain(names(&rail_settings.connections)).find(|(_, name)| !is_rail(name)) {
        Some((variable, name)) => Err(Error::invalid(format!(
            "{variable} names {name:?}, which is no rail of this rank, or lacks that address: {}",
            list(devices)
        ))),
        None => Ok(()),
    }
}

fn list(devices: &[Device]) -> String {
    let show = |device: &Device| {
        let addresses: Vec<_> = device.addresses.iter().map(IpNet::to_string).collect();
        format!("{} ({})", device.name, addresses.join(", "))
    };
    format!("this host has {}", devices.iter().map(show).collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_settings::{Config, Settings};

    /// Each rail as `name address… port`.
    fn chosen(settings: Settings, may_span_hosts: bool) -> Result<Vec<String>> {
        let device = |(name, addresses): (&str, &str)| Device {
            name: name.into(),
            addresses: addresses.split(' ').map(|net| net.parse().unwrap()).collect(),
        };
        let devices = [
            ("bare", "fe80::9/64"),
            ("eth0", "10.0.0.5/24 fe80::1/64"),
            ("ib0", "10.1.0.5/24 fe80::2/64"),
            ("ib1", "10.1.0.6/24 fe80::3/64"),
            ("lo", "127.0.0.1/8"),
        ];
        let rail_settings = Config::resolve(settings.rank(0).world_size(1), &Default::default())?
            .rail_settings()?;
        let ports =
            choose(&rail_settings, &devices.map(device), [10, 0, 0, 5].into(), may_span_hosts)?;
        let show = |port: Port| {
            let addresses: String =
                port.addresses.iter().map(|net| format!(" {}", net.addr())).collect();
            format!("{}{addresses} {}", port.name, port.number)
        };
        Ok(ports.into_iter().map(show).collect())
    }

    fn names(rails: &str) -> String {
        let all = chosen(Settings::new().rails(rails), true).unwrap();
        all.iter().filter_map(|rail| rail.split(' ').next()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn all_devices_are_used_unless_the_job_is_local() {
        assert_eq!(
            chosen(Settings::new(), true).unwrap(),
            [
                "ib0 10.1.0.5 fe80::2 0",
                "ib1 10.1.0.6 fe80::3 0",
                "eth0 10.0.0.5 0",
                "lo 127.0.0.1 0"
            ]
        );
        assert_eq!(chosen(Settings::new(), false).unwrap(), ["lo 127.0.0.1 0"]);
    }

    #[test]
    fn rails_are_included_excluded_and_ordered_as_people_type_them() {
        assert_eq!(names(" ETH0 , tcp:ib1,\r\n"), "eth0 ib1 lo");
        assert_eq!(names("ib*, -ib0; bare"), "ib1 bare lo");
        assert_eq!(names("^ib0,eth0"), "ib1 lo");
        assert_eq!(names("10.1.0.6,10.0.0.0/8"), "ib1 ib0 eth0 lo");
        assert_eq!(names("127.0.0.2,127.0.0.3"), "127.0.0.2 127.0.0.3");
        assert_eq!(names("*,-ib*"), "bare eth0 lo");
        assert_eq!(names("0.0.0.0/0"), "ib0 ib1 eth0 lo");
        assert_eq!(names("lo"), "lo");
    }

    #[test]
    fn addresses_and_ports_can_be_fixed_for_all_or_for_each() {
        let listen = |text: &str| chosen(Settings::new().listen(text), true).unwrap();
        assert_eq!(listen("10.0.0.5:7000"), ["eth0 10.0.0.5 7001", "lo 127.0.0.1 7001"]);
        assert_eq!(
            listen("10.0.0.5, IB1 = 10.1.0.6:9, control=:8"),
            ["ib1 10.1.0.6 9", "eth0 10.0.0.5 0", "lo 127.0.0.1 0"]
        );
    }

    #[test]
    fn mistakes_are_refused_with_the_reason() {
        for (settings, reason) in [
            (Settings::new().rails("eth9"), "leave no device that is up: this host has bare"),
            (Settings::new().rails("eth0 ib0"), "with commas between"),
            (Settings::new().rails("10.0.0.0/40"), "an address or a subnet"),
            (Settings::new().connections("eth9=2"), "names \"eth9\", which is no rail"),
            (Settings::new().connections(0), "from 1 to 16"),
            (Settings::new().listen("ib0=10.9.9.9"), "or lacks that address"),
            (Settings::new().listen("10.0.0.5,10.1.0.5"), "a second value"),
            (Settings::new().advertise("head"), "expected an IP address"),
        ] {
            let error = chosen(settings, true).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
