//! Checks of this host's devices, resource limits and CPUs.

use super::finding::Finding::{self, Fault, Pass, Warning};
use allrail::{Communicator, Progress, Settings, Transport};
use rustix::process::{Resource, getrlimit};

/// Enough for an all-to-all of some hundreds of ranks.
const ENOUGH_DESCRIPTORS: u64 = 1024;
const ENOUGH_LOCKED_BYTES: u64 = 64 << 20;

fn read(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn network() -> Vec<Finding> {
    let mut devices = allrail_devices::devices().unwrap_or_default();
    let mut findings = Vec::new();
    let count = devices.len();
    devices.retain(|device| device.addresses.iter().all(|net| !net.addr().is_loopback()));
    if devices.len() == count {
        findings.push(Fault("loopback is down".into(), "run `ip link set lo up`".into()));
    }
    if devices.is_empty() {
        findings.push(Warning(
            "no network device is up, so jobs stay on this host".into(),
            "bring one up and give it an address".into(),
        ));
    }
    for device in devices {
        let mut facts: Vec<_> = device.addresses.iter().map(ToString::to_string).collect();
        facts.extend(
            read(&format!("/sys/class/net/{}/mtu", device.name)).map(|mtu| format!("MTU {mtu}")),
        );
        facts.extend(allrail_devices::megabits(&device.name).map(|rate| format!("{rate} Mbit/s")));
        facts.extend(
            allrail_devices::numa_node(&device.name).map(|node| format!("NUMA node {node}")),
        );
        let text = format!("{}: {}", device.name, facts.join(", "));
        if device.addresses.iter().all(|net| allrail_devices::is_link_local(net.addr())) {
            let remedy = "give it an address, or name it in ALLRAIL_RAILS";
            findings.push(Warning(text + ", which is only link-local", remedy.into()));
        } else {
            findings.push(Pass(text));
        }
    }
    findings
}

pub fn rdma() -> Vec<Finding> {
    let ports = allrail_devices::rdma_ports();
    let mut findings = Vec::new();
    for port in &ports {
        let layer = if port.ethernet { "RoCE" } else { "InfiniBand" };
        let chosen = port.best_gids(|_| true);
        findings.push(match &port.problem {
            Some(problem) => {
                let remedy = if port.ethernet {
                    "check its cable, and its network device's address"
                } else {
                    "check its cable and the subnet manager"
                };
                Warning(format!("{} {problem}", port.name()), remedy.into())
            }
            None => {
                let field = |name| read(&format!("/sys/class/infiniband/{}/{name}", port.device));
                let mut facts = vec![layer.into(), format!("{} Gbit/s", port.gbit)];
                facts.extend(port.numa_node().map(|node| format!("NUMA node {node}")));
                facts.extend(field("hca_type"));
                facts.extend(
                    field("fw_ver")
                        .filter(|text| !text.is_empty())
                        .map(|version| format!("firmware {version}")),
                );
                Pass(format!("{}: {}", port.name(), facts.join(", ")))
            }
        });
        findings.extend(port.gids.iter().map(|gid| {
            let version = if gid.v2 { ", v2" } else { ", v1" };
            let version = if port.ethernet { version } else { "" };
            let netdev = gid.netdev.as_ref().map(|name| format!(", on {name}")).unwrap_or_default();
            let mark = if chosen.contains(gid) { " (the default)" } else { "" };
            Pass(format!("  GID {}: {}{version}{netdev}{mark}", gid.index, gid.ip))
        }));
    }
    let asked =
        std::env::var("ALLRAIL_TRANSPORT").is_ok_and(|name| name.parse() == Ok(Transport::Rdma));
    if !asked && ports.iter().all(|port| port.problem.is_some()) {
        findings.push(Pass("no port to use, so hosts are joined by TCP".into()));
        return findings;
    }
    let Ok(free) = std::net::TcpListener::bind("127.0.0.1:0").and_then(|probe| probe.local_addr())
    else {
        return findings;
    };
    // A job of one rank opens the same RDMA resources as a larger job.
    let alone = Settings::new()
        .rank(0)
        .world_size(1)
        .coordinator(free.to_string())
        .standalone(false)
        .profile("")
        .listen("")
        .advertise("")
        .metrics("")
        .records("off")
        .startup_timeout(std::time::Duration::from_secs(20))
        .progress(Progress::Off);
    findings.push(match Communicator::connect(alone.transport(Transport::Rdma)) {
        Ok(_) => Pass("the ports can be opened".into()),
        Err(error) => {
            let finding = if asked { Fault } else { Warning };
            finding(error.to_string(), "see to that, or set ALLRAIL_RAILS=^rdma to use TCP".into())
        }
    });
    findings
}

pub fn limits() -> Vec<Finding> {
    let check =
        |resource, enough, what: &str, unit: u64, remedy: &str| match getrlimit(resource).current {
            None => Pass(format!("{what}: unlimited")),
            Some(limit) if limit >= enough => Pass(format!("{what}: {}", limit / unit)),
            Some(limit) => Warning(format!("{what}: only {}", limit / unit), remedy.into()),
        };
    let locked = if allrail_devices::rdma_ports().is_empty() { 0 } else { ENOUGH_LOCKED_BYTES };
    let files = match allrail_status::flight_records_folder(None) {
        Ok(folder) => Pass(format!("flight records go to {} by default", folder.display())),
        Err(cause) => Warning(
            format!("`allrail status` cannot find jobs: {cause}"),
            "make /tmp writable".into(),
        ),
    };
    vec![
        check(Resource::Nofile, ENOUGH_DESCRIPTORS, "open files", 1, "raise `ulimit -n`"),
        check(
            Resource::Memlock,
            locked,
            "locked memory, KiB",
            1024,
            "raise `ulimit -l`, or give the process the capability IPC_LOCK",
        ),
        files,
    ]
}

pub fn cpu() -> Vec<Finding> {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    // The standard library reads the quota of either version of cgroups.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let kernels = allrail_reduce::instruction_set();
    vec![match usable < allowed {
        true => Warning(
            format!(
                "a quota leaves {usable} of {allowed} cores, and a rank that is throttled holds up all others"
            ),
            "raise the CPU limit, or run no more ranks and threads than that".into(),
        ),
        false => Pass(format!(
            "{allowed} core{}, no tighter quota; {kernels} kernels",
            if allowed == 1 { "" } else { "s" }
        )),
    }]
}
