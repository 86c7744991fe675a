//! This host's network devices and routes.

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

/// A network device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's name, such as `eth0`.
    pub name: String,
    /// The device's addresses, each with its subnet's prefix length.
    pub addresses: Vec<IpNet>,
}

/// Every device that is up and has an address, sorted by name.
pub fn devices() -> io::Result<Vec<Device>> {
    list(true)
}

/// Every device that has an address, but is down or has no carrier. Bridges are left out, since one
/// with no member has no carrier either.
pub fn down_devices() -> io::Result<Vec<Device>> {
    let mut all = list(false)?;
    all.retain(|device| !folder(&device.name).join("bridge").exists());
    Ok(all)
}

fn list(is_up: bool) -> io::Result<Vec<Device>> {
    let mut all = BTreeMap::<String, Vec<IpNet>>::new();
    for entry in nix::ifaddrs::getifaddrs()? {
        // After a carrier appears, the kernel takes up to a second to set `IFF_RUNNING`.
        let up = entry.flags.intersects(InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_LOWER_UP);
        let ip = |address: SockaddrStorage| {
            let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
            v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        };
        if let (true, Some(ip), Some(mask)) =
            (up == is_up, entry.address.and_then(ip), entry.netmask.and_then(ip))
        {
            // An alias such as eth0:1 is an address of eth0.
            let name = entry.interface_name.split(':').next().unwrap_or_default().to_owned();
            all.entry(name).or_default().extend(IpNet::with_netmask(ip, mask));
        }
    }
    Ok(all.into_iter().map(|(name, addresses)| Device { name, addresses }).collect())
}

/// The rate of the network device `name` in Mbit/s, if its driver knows that.
pub fn megabits(name: &str) -> Option<u32> {
    std::fs::read_to_string(folder(name).join("speed")).ok()?.trim().parse().ok()
}

/// The NUMA node of the network device `name`.
pub fn numa_node(name: &str) -> Option<u32> {
    crate::numa::node_of(&folder(name))
}

fn folder(name: &str) -> PathBuf {
    Path::new("/sys/class/net").join(name)
}

/// Whether `ip` is in `fe80::/64`, and so means something only together with a device.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The address that this host would send to `target` from.
pub fn source_for(target: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a datagram socket sends nothing.
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect((target, 9))?;
    Ok(probe.local_addr()?.ip())
}

/// Those of another host's `addresses` that are in one of this host's subnets, and are not this
/// host's own. Any other address may be private to that host, and lead to an unrelated one from
/// here.
pub fn nearby(addresses: &[SocketAddr]) -> Vec<SocketAddr> {
    let devices = if addresses.is_empty() { Vec::new() } else { devices().unwrap_or_default() };
    let own = || devices.iter().flat_map(|device| &device.addresses);
    let near = |ip: IpAddr| {
        own().any(|net| net.contains(&ip))
            && own().all(|net| net.addr() != ip)
            && !is_link_local(ip)
            && !ip.is_loopback()
    };
    addresses.iter().copied().filter(|address| near(address.ip())).collect()
}
