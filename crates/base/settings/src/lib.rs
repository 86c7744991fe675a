//! Every setting, its variable and its default, in one table.

mod config;
mod launcher;
mod parse;
mod rails;
#[cfg(test)]
mod tests;
mod values;

pub use config::{LONGEST_TIMEOUT, check_timeout};
pub use launcher::is_launched;
pub use parse::{Bytes, DEFAULT_PORT, Environment, parse_address, parse_size};
pub use rails::{CONTROL, PartialAddress, PerRail, RailSettings, Selector};
pub use values::{Progress, RailThreads, Shape, Transport};

use allrail_types::{Error, Result, Timeout};
use allrail_wire::Token;
use std::path::PathBuf;
use std::time::Duration;

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($argument:ty => $convert:expr): $type:ty, $variable:literal, $default:expr;)*) => {
        /// The options of a communicator. One that is not set here is read from its `ALLRAIL_*`
        /// variable, and otherwise has its default.
        #[derive(Clone, Debug, Default)]
        pub struct Settings {
            $($name: Option<$type>,)*
        }

        impl Settings {
            $(
                $(#[$doc])*
                #[doc = concat!("\n\nThe variable is `", $variable, "`.")]
                #[must_use]
                pub fn $name(mut self, value: $argument) -> Self {
                    self.$name = Some($convert(value));
                    self
                }
            )*

            fn read(mut self, environment: &Environment) -> Result<Self> {
                $(
                    if self.$name.is_none() {
                        self.$name = parse::variable(environment, $variable)?;
                    }
                )*
                Ok(self)
            }

            fn or_defaults(self) -> Config {
                Config { $($name: self.$name.unwrap_or_else(|| $default),)* }
            }
        }

        /// Every setting with its final value.
        #[derive(Clone, Debug)]
        pub struct Config {
            $($(#[$doc])* pub $name: $type,)*
        }

        /// The name of every variable.
        pub const VARIABLES: &[&str] = &[$($variable),*];
    };
}

fn same<T>(value: T) -> T {
    value
}

fn text(value: impl ToString) -> String {
    value.to_string()
}

fn path(value: impl Into<PathBuf>) -> Option<PathBuf> {
    Some(value.into())
}

settings! {
    /// This process's rank. Read from the variables of torchrun, an MPI or Slurm if unset.
    rank(usize => same): usize, "ALLRAIL_RANK", 0;
    /// The number of ranks. Read from the launcher's variables if unset.
    world_size(usize => same): usize, "ALLRAIL_WORLD_SIZE", 0;
    /// The fewest members with which an elastic job takes steps. One by default.
    min_size(usize => same): usize, "ALLRAIL_MIN_SIZE", 1;
    /// The most members of an elastic job. By default the world size.
    max_size(usize => same): usize, "ALLRAIL_MAX_SIZE", 0;
    /// What an elastic job calls this member. By default its host's name and a random suffix.
    name(impl Into<String> => Into::into): String, "ALLRAIL_NAME", String::new();
    /// The folder in which an elastic job saves checkpoints, and from which it resumes. None by
    /// default, or if the path is empty.
    checkpoints(impl Into<PathBuf> => path): Option<PathBuf>, "ALLRAIL_CHECKPOINTS", None;
    /// The time between an elastic job's checkpoints. 5 minutes by default.
    checkpoint_interval(Duration => same): Duration, "ALLRAIL_CHECKPOINT_INTERVAL", Duration::from_secs(300);
    /// The coordinator's `host:port`. By default torchrun's `MASTER_ADDR` with a port derived from
    /// `MASTER_PORT`, the first node of a Slurm step that has several, or else `127.0.0.1:29600`.
    coordinator(impl Into<String> => Into::into): String, "ALLRAIL_COORDINATOR", format!("127.0.0.1:{DEFAULT_PORT}");
    /// Whether the coordinator is a service of its own. By default rank 0 runs it.
    standalone(bool => same): bool, "ALLRAIL_STANDALONE", false;
    /// Whether the PyTorch backend uses the coordinator of these settings, and not one of its own.
    torch_standalone(bool => same): bool, "ALLRAIL_TORCH_STANDALONE", false;
    /// Whether the PyTorch backend takes the CPU tensors of the groups that ask for Gloo.
    replace_gloo(bool => same): bool, "ALLRAIL_REPLACE_GLOO", false;
    /// The secret that every process of the job must hold. By default one that only this user
    /// can read, on this host.
    token(&str => Token::new): Token, "ALLRAIL_TOKEN", Token::default();
    /// A name that keeps jobs apart if they meet at one coordinator. If the rank comes from Open
    /// MPI or Slurm, the default is their id for the job. If it comes from torchrun, it is
    /// `MASTER_PORT`.
    job(impl Into<String> => Into::into): String, "ALLRAIL_JOB", String::new();
    /// The kinds of rail that this rank offers. By default all.
    transport(Transport => same): Transport, "ALLRAIL_TRANSPORT", Transport::Auto;
    /// The devices, addresses or subnets to use, best first, such as `eth1,10.1.0.0/16,rdma:mlx5_*`.
    /// `^docker0` leaves one out. By default all that lead to a peer.
    rails(impl Into<String> => Into::into): String, "ALLRAIL_RAILS", String::new();
    /// How many connections a TCP rail has to each peer, such as `4` or `eth1=4,eth2=2`. One by default.
    /// `rdma=4` or `mlx5_0=4` gives RDMA rails that many queue pairs.
    connections(impl ToString => text): String, "ALLRAIL_CONNECTIONS", String::new();
    /// The address, `:port` or both to listen on, for all rails or such as
    /// `eth1=10.1.0.5:7001,control=:7000`. By default free ports of every rail.
    listen(impl ToString => text): String, "ALLRAIL_LISTEN", String::new();
    /// The address that peers are to dial, as behind a NAT. It has the same form as `listen`.
    advertise(impl ToString => text): String, "ALLRAIL_ADVERTISE", String::new();
    /// The index of the GID that RDMA uses, such as `3` or `mlx5_0=3,mlx5_1=5`. By default it is chosen
    /// by address and RoCE version.
    rdma_gid(impl ToString => text): String, "ALLRAIL_RDMA_GID", String::new();
    /// The InfiniBand partition, as a hexadecimal key such as `0x8001` or `mlx5_0=0x8001`. By default
    /// the first in which the port is a full member.
    rdma_partition_key(impl ToString => text): String, "ALLRAIL_RDMA_PARTITION_KEY", String::new();
    /// The traffic class of RDMA packets, up to 255. Zero by default.
    rdma_traffic_class(usize => same): usize, "ALLRAIL_RDMA_TRAFFIC_CLASS", 0;
    /// The service level of RDMA packets, up to 15. Zero by default.
    rdma_service_level(usize => same): usize, "ALLRAIL_RDMA_SERVICE_LEVEL", 0;
    /// An RDMA packet is sent again after 4.096 µs times two to this power, from 1 to 31. By default
    /// 20, which is 4.3 s.
    rdma_timeout_exponent(usize => same): usize, "ALLRAIL_RDMA_TIMEOUT_EXPONENT", 20;
    /// How often an RDMA packet is sent again before its link fails, up to 7. Seven by default.
    rdma_retries(usize => same): usize, "ALLRAIL_RDMA_RETRIES", 7;
    /// How the hosts are cabled. It is detected by default, and must be the same on all ranks.
    shape(Shape => same): Shape, "ALLRAIL_SHAPE", Shape::Auto;
    /// A file that `allrail tune` wrote, with the same meaning on all ranks. None by default, or if
    /// the path is empty.
    profile(impl Into<PathBuf> => path): Option<PathBuf>, "ALLRAIL_PROFILE", None;
    /// Whether start-up measures the links and tunes the job to them, in place of a profile. Off by
    /// default, and the same on all ranks.
    probe(bool => same): bool, "ALLRAIL_PROBE", false;
    /// How long a busy link may be silent before its traffic moves to another. By default 700 ms, and
    /// longer on a link that is distant or loses packets.
    link_timeout(Duration => Timeout::explicit): Timeout, "ALLRAIL_LINK_TIMEOUT", Timeout::by_default(Duration::from_millis(700));
    /// A folder with `ca.crt`, `tls.crt` and `tls.key`, for mutual TLS on gRPC and TCP. None by default.
    tls(impl Into<PathBuf> => path): Option<PathBuf>, "ALLRAIL_TLS", None;
    /// Whether to let anybody join, and to listen beyond loopback, if there is no token. Off by default.
    insecure(bool => same): bool, "ALLRAIL_INSECURE", false;
    /// How long a call waits for live peers: 10 minutes by default, and for ever with `None`.
    timeout(impl Into<Option<Duration>> => Into::into): Option<Duration>, "ALLRAIL_TIMEOUT", Some(Duration::from_secs(600));
    /// How long each phase of start-up waits for the other ranks. 10 minutes by default.
    startup_timeout(Duration => same): Duration, "ALLRAIL_STARTUP_TIMEOUT", Duration::from_secs(600);
    /// How long a rank may be silent before it counts as lost. By default 2 minutes, or 10 seconds in
    /// an elastic job. It is at least one second, and the same on all ranks.
    heartbeat_timeout(Duration => Timeout::explicit): Timeout, "ALLRAIL_HEARTBEAT_TIMEOUT", Timeout::by_default(Duration::from_secs(120));
    /// How long closing waits for queued calls, and then how long rank 0 waits for the other ranks.
    /// By default 10 seconds, not counting the time in which data is on its way.
    close_timeout(Duration => Timeout::explicit): Timeout, "ALLRAIL_CLOSE_TIMEOUT", Timeout::by_default(Duration::from_secs(10));
    /// The bytes for data that comes early and for replay copies. 32 MiB by default, and the same on
    /// all ranks.
    memory(usize => Bytes): Bytes, "ALLRAIL_MEMORY", Bytes(32 << 20);
    /// The bytes for messages that come before their receive. 16 MiB by default.
    inbox(usize => Bytes): Bytes, "ALLRAIL_INBOX", Bytes(16 << 20);
    /// Whether ranks compare every collective before any data moves, so that a mismatch leaves the
    /// buffers untouched and the group usable. Off by default, and the same on all ranks.
    strict(bool => same): bool, "ALLRAIL_STRICT", false;
    /// Whether reductions go in rank order, so that their bits depend on nothing but the inputs.
    /// Off by default, and the same on all ranks.
    deterministic(bool => same): bool, "ALLRAIL_DETERMINISTIC", false;
    /// Whether each rail's actor has a thread of its own. By default if there are spare cores.
    rail_threads(RailThreads => same): RailThreads, "ALLRAIL_RAIL_THREADS", RailThreads::Auto;
    /// How many threads share the copying and arithmetic of large calls, up to 64. By default, or with
    /// `None`, half of the cores that the rank and its rails leave free, and at most 8.
    workers(impl Into<Option<usize>> => Into::into): Option<usize>, "ALLRAIL_WORKERS", None;
    /// How long a call may wait before a verdict on it is logged: 20 seconds by default, and for ever
    /// with `None`.
    stall_warning(impl Into<Option<Duration>> => Into::into): Option<Duration>, "ALLRAIL_STALL_WARNING", Some(Duration::from_secs(20));
    /// The folder for flight records. By default `/tmp/allrail-UID/flights`. With `off`, the rank
    /// writes no record or job file, and in a fixed job leaves SIGTERM alone.
    records(impl Into<PathBuf> => path): Option<PathBuf>, "ALLRAIL_RECORDS", None;
    /// The `:port` or `address:port` on which a host's first rank serves Prometheus metrics. Its other
    /// ranks take the ports after that. None by default.
    metrics(impl ToString => text): String, "ALLRAIL_METRICS", String::new();
    /// Whether a call's span has a child for each rail that it used. Off by default.
    rail_spans(bool => same): bool, "ALLRAIL_RAIL_SPANS", false;
    /// Which ranks report start-up and lost rails on standard error. By default rank 0 reports
    /// start-up, and any rank a long wait or a lost rail.
    progress(Progress => same): Progress, "ALLRAIL_PROGRESS", Progress::Auto;
}

impl Settings {
    /// Settings that leave everything to the environment.
    pub fn new() -> Self {
        Self::default()
    }
}

/// The settings that these variables give, leaving the rest to the environment. An unknown variable
/// is an error.
pub fn from_variables(variables: &Environment) -> Result<Settings> {
    match variables.keys().find(|name| !VARIABLES.contains(&name.as_str())) {
        Some(name) => Err(Error::invalid(format!("{name} is not a setting"))),
        None => Settings::new().read(variables),
    }
}

/// The token, the TLS folder and the insecure flag, for a process that is not a rank.
pub fn secrets(environment: &Environment) -> Result<(Token, Option<PathBuf>, bool)> {
    Ok((
        parse::variable(environment, "ALLRAIL_TOKEN")?.unwrap_or_default(),
        parse::variable(environment, "ALLRAIL_TLS")?.flatten(),
        parse::variable(environment, "ALLRAIL_INSECURE")?.unwrap_or_default(),
    ))
}

/// Refuses to listen on `ip` if anyone beyond this host could then join.
pub fn check_exposure(ip: std::net::IpAddr, token: &Token, insecure: bool) -> Result<()> {
    if ip.is_loopback() || insecure || !token.reveal().is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "will not listen on {ip} without a token: set ALLRAIL_TOKEN to the same secret everywhere, or ALLRAIL_INSECURE=1 if all who can reach it may join"
    )))
}

/// This process's variables. Bytes that are not UTF-8 are replaced.
pub fn environment() -> Environment {
    std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}

/// The `ALLRAIL_*` variables that name no setting, and so are probably mistyped.
pub fn unknown_variables(environment: &Environment) -> impl Iterator<Item = &str> {
    // Kubernetes makes such variables for every Service whose name starts with "allrail".
    let injected = |name: &str| name.contains("_SERVICE_") || name.contains("_PORT");
    environment.keys().map(String::as_str).filter(move |name| {
        name.starts_with("ALLRAIL_") && !VARIABLES.contains(name) && !injected(name)
    })
}
