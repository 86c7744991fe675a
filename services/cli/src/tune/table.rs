//! Summarizes a profile, with one line for each rail.

use allrail_profile::{Profile, Speed};
use std::collections::BTreeMap;

pub fn of(profile: &Profile) -> String {
    let mut rails = BTreeMap::<_, Vec<_>>::new();
    for measurement in &profile.measurements {
        let name = measurement.rails.as_ref().map_or("relayed", |rails| &rails[0]);
        rails.entry(name).or_default().push(measurement.speed);
    }
    let mut text =
        format!("{:<20} {:>6} {:>18} {:>18}\n", "rail", "pairs", "latency (us)", "Mbit/s");
    for (name, speeds) in rails {
        let latency = range(&speeds, |speed| speed.latency_us);
        let bandwidth = range(&speeds, |speed| speed.bandwidth_mbit);
        text += &format!("{name:<20} {:>6} {latency:>18} {bandwidth:>18}\n", speeds.len());
    }
    text + &format!("ring: {:?}\ngroups: {:?}\n", profile.ring, profile.groups)
}

fn range(speeds: &[Speed], figure: fn(&Speed) -> f64) -> String {
    let least = speeds.iter().map(figure).fold(f64::INFINITY, f64::min);
    let most = speeds.iter().map(figure).fold(least, f64::max);
    if least == most { least.to_string() } else { format!("{least} to {most}") }
}
