//! Opens the chosen ports. Only a build with the `rdma` feature has this module.
#![allow(unsafe_code)]

use super::{ChosenPort, MAX_PORTS};
use allrail_rail::{Pages, Rail};
use allrail_rail_rdma::{Address, Exchange, Options, Quality, RdmaRail};
use allrail_rail_rdma::{LINK_BYTES, locked_now, rail_bytes};
use allrail_settings::Config;
use std::io;

/// The most links that one rail makes room for.
const MAX_LINKS: usize = 2048;

/// Opens each port, and adds it to `rails`. If that fails, adds the reason to `problems`.
pub fn open(
    config: &Config,
    choices: Vec<ChosenPort>,
    exchange: &Exchange,
    rails: &mut Vec<Box<dyn Rail>>,
    problems: &mut Vec<String>,
) {
    let quality = Quality {
        traffic_class: config.rdma_traffic_class as u8,
        service_level: config.rdma_service_level as u8,
        timeout: config.rdma_timeout_exponent as u8,
        retries: config.rdma_retries as u8,
    };
    let per_peer = choices.iter().map(|choice| choice.connections as usize).max().unwrap_or(1);
    let first_links = per_peer * (2 + 2 * config.world_size.ilog2() as usize);
    let links = MAX_LINKS.min(per_peer * 2 * config.world_size);
    let need = locked_now()
        + choices.len().min(MAX_PORTS) * (rail_bytes(links) + first_links * LINK_BYTES);
    // Each rail registers as much memory as its first links will need, until all rails are open. So
    // a low limit on locked memory shows now.
    let mut reserves = Vec::new();
    for ChosenPort { port, gids, partition, .. } in choices {
        if reserves.len() == MAX_PORTS {
            break;
        }
        let name = port.name();
        let addresses = gids.into_iter().map(|(gid, prefix)| Address { gid, prefix }).collect();
        let open = || {
            let reserve = Pages::private(first_links * LINK_BYTES)?;
            let rail = RdmaRail::open(
                Options { port, addresses, partition, quality, links, message_bytes: u32::MAX },
                exchange,
            )?;
            if let Some(registry) = rail.registry() {
                // SAFETY: the pages are deregistered below, before they are dropped.
                unsafe { registry.register(reserve.span()) }?;
            }
            io::Result::Ok((rail, reserve))
        };
        match open() {
            Ok((rail, reserve)) => {
                reserves.push((rails.len(), reserve));
                rails.push(Box::new(rail));
            }
            Err(cause) => {
                let cause = allrail_rail_rdma::explain(cause, need).to_string();
                if !problems.iter().any(|known| known.ends_with(&cause)) {
                    problems.push(format!("{name}: {cause}"));
                }
            }
        }
    }
    reserves.iter().for_each(|(rail, reserve)| {
        _ = rails[*rail].registry().map(|registry| registry.deregister(reserve.span()))
    });
}

/// Adds an explanation to `cause`, if the limit on locked memory is why `bytes` more cannot be
/// registered with `rails`.
pub fn explain(cause: io::Error, bytes: usize, rails: &[String]) -> io::Error {
    let times = rails.iter().filter(|name| name.starts_with("rdma:")).count();
    allrail_rail_rdma::explain(cause, locked_now() + times * bytes.next_multiple_of(4096))
}
