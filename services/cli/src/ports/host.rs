//! What one host says of itself in the report.

use allrail_settings::{Config, RailSettings, Selector, Settings};

/// A host's description is cut here, to fit an agreement.
const MAX_DESCRIPTION_BYTES: usize = 60 << 10;

/// This host, its devices and its settings, without the token.
pub fn describe() -> String {
    let system = rustix::system::uname();
    let [kernel, machine] = [system.release(), system.machine()].map(|text| text.to_string_lossy());
    let host = allrail_telemetry::place().0;
    let mut text =
        format!("{host}: allrail {}, Linux {kernel} on {machine}\n", env!("CARGO_PKG_VERSION"));
    for (name, value) in allrail_settings::environment() {
        // A variable that is no setting may be a misspelt token.
        if name != "ALLRAIL_TOKEN" && allrail_settings::VARIABLES.contains(&name.as_str()) {
            text += &format!("{:5} {:11} {name}={value}\n", "", "settings");
        }
    }
    text += &crate::doctor::describe_host();
    text.truncate(text.floor_char_boundary(MAX_DESCRIPTION_BYTES));
    text
}

/// The ports that would be rails if they were up.
pub fn down_ports() -> Vec<String> {
    let config = Config::resolve_node(Settings::new(), &allrail_settings::environment());
    let Ok(RailSettings { include, exclude, .. }) =
        config.and_then(|config| config.rail_settings())
    else {
        return Vec::new();
    };
    let is_wanted = |selects: &dyn Fn(&Selector) -> bool| {
        (include.is_empty() || include.iter().any(selects)) && !exclude.iter().any(selects)
    };
    let mut devices = allrail_devices::down_devices().unwrap_or_default();
    devices.retain(|device| {
        let mut ips = device.addresses.iter().map(|net| net.addr());
        ips.any(|ip| {
            !allrail_devices::is_link_local(ip)
                && is_wanted(&|selector| selector.matches(&device.name, ip))
        })
    });
    let mut ports = allrail_devices::rdma_ports();
    ports.retain(|port| {
        port.problem.is_some() && is_wanted(&|selector| selector.names(&port.device, port.number))
    });
    let rdma = ports.iter().map(|port| format!("rdma:{}", port.name()));
    rdma.chain(devices.iter().map(|device| format!("tcp:{}", device.name))).collect()
}
