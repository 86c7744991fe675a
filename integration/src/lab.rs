//! A lab is a set of simulated hosts and networks, made of network namespaces. It needs root,
//! iproute2 and nftables.
#![allow(unsafe_code)]

use crate::{Port, Switch};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

/// Splits `line` at spaces, runs it as a command, and returns its output.
fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().expect("it is installed");
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Makes a TAP device in this thread's namespace. It lasts as long as the file.
fn tap(name: &str) -> File {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let file = options.open("/dev/net/tun").expect("the kernel has TAP devices");
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    // SAFETY: TUNSETIFF takes an `ifreq`, which outlives the call.
    let outcome = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) };
    assert_eq!(outcome, 0, "{}", std::io::Error::last_os_error());
    file
}

/// What can happen to one host's cable.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The device goes down, which also removes its routes.
    Down,
    /// The device loses its carrier.
    Unplugged,
    /// All packets are dropped, with no sign of that on the host.
    Silenced,
    /// Every TCP packet that comes in is answered with a reset.
    Reset,
}

/// Simulated hosts: a network namespace for each, and one more that holds a bridge for each
/// network. Dropping the lab deletes them.
pub struct Lab {
    name: String,
    hosts: usize,
}

impl Lab {
    /// Hosts that have only loopback.
    pub fn new(test: &str, hosts: usize) -> Self {
        let lab = Self { name: format!("allrail-{}-{test}", std::process::id()), hosts };
        for host in 0..=hosts {
            run(&format!("ip netns add {}-{host}", lab.name));
            lab.on(host, "ip link set lo up");
            lab.on(host, "nft add table inet lab");
            for setting in ["keep_addr_on_down", "accept_dad"] {
                let value = u8::from(setting != "accept_dad");
                let script = format!("echo {value} > /proc/sys/net/ipv6/conf/default/{setting}");
                assert!(lab.command(host, "sh").args(["-c", &script]).status().unwrap().success());
            }
        }
        lab
    }

    /// Hosts that are all joined by the [`network`](Self::network) `a`.
    pub fn joined(test: &str, hosts: usize, address: &str) -> Self {
        let lab = Self::new(test, hosts);
        lab.network("a", 0..hosts, address);
        lab
    }

    /// Runs a command on `host`, and returns its output.
    pub fn on(&self, host: usize, line: &str) -> String {
        run(&format!("ip netns exec {}-{host} {line}", self.name))
    }

    /// A command that runs `program` on `host`.
    pub fn command(&self, host: usize, program: &str) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("{}-{host}", self.name), program]);
        command
    }

    /// Runs `work` in the network of `host`. The sockets that it makes stay there.
    pub fn inside<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{}-{host}", self.name)).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Joins all hosts through a [`Switch`], by a device called `name`. `address` is as for a
    /// [`network`](Self::network).
    pub fn switch(&self, name: &str, address: &str, port: Port) -> Switch {
        let plug = |host| {
            let tap = self.inside(host, || tap(name));
            // The switch does the queueing, so the device must not drop a burst before it is read.
            self.on(host, &format!("ip link set dev {name} txqueuelen 20000"));
            self.bring_up(host, name, address);
            tap
        };
        Switch::start((0..self.hosts).map(plug).collect(), port)
    }

    /// Joins `hosts` by a device called `name`. In `address`, `#` stands for the host's number plus one.
    pub fn network(&self, name: &str, hosts: impl IntoIterator<Item = usize>, address: &str) {
        self.on(self.hosts, &format!("ip link add {name}-net up type bridge"));
        hosts.into_iter().for_each(|host| self.plug(host, name, name, address));
    }

    /// Gives `host` a device in a network that exists.
    pub fn plug(&self, host: usize, device: &str, network: &str, address: &str) {
        let switch = self.hosts;
        let lab = &self.name;
        self.on(switch, &format!("ip link add {device}-{host} up master {network}-net type veth peer name {device} netns {lab}-{host}"));
        self.bring_up(host, device, address);
    }

    fn bring_up(&self, host: usize, device: &str, address: &str) {
        let address = address.replace('#', &(host + 1).to_string());
        self.on(host, &format!("ip address add {address} dev {device}"));
        self.on(host, &format!("ip link set dev {device} up"));
        // The kernel may take a second to report a carrier. A TAP device's state stays unknown.
        let state = || self.on(host, &format!("cat /sys/class/net/{device}/operstate"));
        while !["up", "unknown"].contains(&state().trim()) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    /// Blocks incoming TCP connections on `device` of every host, except those to `ports`.
    pub fn allow_only_ports(&self, device: &str, ports: &str) {
        for host in 0..self.hosts {
            self.on(host, "nft add chain inet lab wall { type filter hook input priority 0 ; }");
            self.on(host, &format!("nft add rule inet lab wall iifname {device} tcp flags syn / syn,ack tcp dport != {{ {ports} }} drop"));
        }
    }

    /// Starts or ends a fault of `device` on `host`.
    pub fn set(&self, host: usize, device: &str, fault: Fault, broken: bool) {
        let switch = self.hosts;
        let state = if broken { "down" } else { "up" };
        match fault {
            Fault::Down => self.on(host, &format!("ip link set dev {device} {state}")),
            Fault::Unplugged => {
                self.on(switch, &format!("ip link set dev {device}-{host} {state}"))
            }
            Fault::Silenced if broken => {
                self.on(switch, &format!("ip link set dev {device}-{host} nomaster"))
            }
            Fault::Silenced => {
                self.on(switch, &format!("ip link set dev {device}-{host} master {device}-net"))
            }
            Fault::Reset if broken => {
                self.on(host, &format!("nft add chain inet lab reset-{device} {{ type filter hook input priority 0 ; }}"));
                self.on(host, &format!("nft add rule inet lab reset-{device} iifname {device} meta l4proto tcp reject with tcp reset"))
            }
            Fault::Reset => self.on(host, &format!("nft delete chain inet lab reset-{device}")),
        };
    }

    /// How many bytes have left `host` by `device`.
    pub fn sent(&self, host: usize, device: &str) -> u64 {
        let count = self.on(host, &format!("cat /sys/class/net/{device}/statistics/tx_bytes"));
        count.trim().parse().unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for host in 0..=self.hosts {
            let _ = Command::new("ip")
                .args(["netns", "delete", &format!("{}-{host}", self.name)])
                .status();
        }
    }
}
