//! Writes a profile's text. A serializer would give no comments.

use crate::{Measurement, Profile, Speed, VERSION};
use std::fmt::{self, Display, Formatter};

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "# An allrail profile. Give every rank its path in ALLRAIL_PROFILE.")?;
        writeln!(f, "version = {VERSION}")?;
        writeln!(f, "\n# A job that differs in these, or in its rails, is refused.")?;
        writeln!(f, "transport = \"{}\"\nworld_size = {}", self.transport, self.ring.len())?;
        writeln!(f, "\n# The order in which ring algorithms pass data on. Each rank comes once.")?;
        writeln!(f, "ring = {:?}", self.ring)?;
        writeln!(f, "\n# What hierarchical algorithms treat as hosts. Each rank comes once.")?;
        writeln!(f, "groups = {:?}", self.groups)?;
        writeln!(f, "\n# All of each rank's rails, best first.\nrails = [")?;
        for (rank, names) in self.rails.iter().enumerate() {
            writeln!(f, "  {}, # rank {rank}", quoted(names))?;
        }
        writeln!(f, "]")?;
        for (key, speed) in [("within", self.within), ("across", self.across)] {
            if let Some(Speed { latency_us, bandwidth_mbit }) = speed {
                writeln!(f, "\n# The cost model {key} groups: microseconds one way, and Mbit/s.")?;
                writeln!(f, "[{key}]\nlatency_us = {latency_us}")?;
                writeln!(f, "bandwidth_mbit = {bandwidth_mbit}")?;
            }
        }
        writeln!(f, "\n# For information only. A pair without rails is relayed.")?;
        writeln!(f, "[measured]\npairs = [")?;
        for Measurement { ranks, rails, speed } in &self.measurements {
            let Speed { latency_us, bandwidth_mbit } = speed;
            write!(f, "  {{ ranks = {ranks:?}, ")?;
            if let Some(names) = rails {
                write!(f, "rails = {}, ", quoted(names))?;
            }
            writeln!(f, "latency_us = {latency_us}, bandwidth_mbit = {bandwidth_mbit} }},")?;
        }
        writeln!(f, "]")
    }
}

fn quoted(names: &[String]) -> toml::Value {
    names.to_vec().into()
}
