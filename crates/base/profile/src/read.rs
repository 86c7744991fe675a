//! Reads a profile's text, and finds the line of any mistake.

use crate::stored::error_at;
use crate::{BANDWIDTH_MBIT, LATENCY_US, MAX_BYTES, VERSION};
use crate::{Measurement, Profile, ProfileFile, Speed, is_same_rail};
use allrail_types::{Error, MAX_WORLD_SIZE, Rank, Ranks, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::ops::RangeInclusive;
use toml::Spanned;

/// More rails than any rank can have. It bounds the search for a name given twice.
const MAX_RAILS: usize = 64;

type List<T> = Spanned<Vec<Spanned<T>>>;

/// Read first, since a newer version may have keys that this version would refuse.
#[derive(Deserialize)]
struct Head {
    version: Spanned<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: i64,
    transport: Spanned<String>,
    world_size: Spanned<i64>,
    ring: List<i64>,
    groups: List<Vec<Spanned<i64>>>,
    rails: List<Vec<Spanned<String>>>,
    within: Option<Model>,
    across: Option<Model>,
    #[serde(default)]
    measured: Measured,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with latency_us and bandwidth_mbit")]
struct Model {
    latency_us: Spanned<f64>,
    bandwidth_mbit: Spanned<f64>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with pairs")]
struct Measured {
    pairs: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with ranks, rails and their speed")]
struct Pair {
    ranks: [Spanned<i64>; 2],
    rails: Option<[String; 2]>,
    latency_us: Spanned<f64>,
    bandwidth_mbit: Spanned<f64>,
}

impl ProfileFile {
    /// Reads the contents of `file`, which is only named in errors.
    pub fn read(file: &str, bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            let most = MAX_BYTES >> 20;
            return Err(Error::invalid(format!("profile {file}: it is longer than {most} MiB")));
        }
        let breaks = (0..bytes.len()).filter(|&offset| bytes[offset] == b'\n').collect();
        let source = Source { file, breaks };
        let text = str::from_utf8(bytes).map_err(|cause| {
            error_at(file, source.line(cause.valid_up_to()), "this is not UTF-8: save it as that")
        })?;
        let Head { version } = source.parse(text)?;
        match *version.get_ref() {
            VERSION => source.check(&source.parse(text)?),
            other => Err(source.at(
                &version,
                format!("it has version {other}, but this allrail reads version {VERSION}"),
            )),
        }
    }
}

struct Source<'a> {
    file: &'a str,
    /// The offset of each line's end.
    breaks: Vec<usize>,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        self.breaks.partition_point(|&end| end < offset) + 1
    }

    fn at<T>(&self, value: &Spanned<T>, what: impl Display) -> Error {
        error_at(self.file, self.line(value.span().start), what)
    }

    fn parse<T: DeserializeOwned>(&self, text: &str) -> Result<T> {
        toml::from_str(text).map_err(|cause| {
            let line = self.line(cause.span().map_or(0, |span| span.start));
            let what = cause.message().trim().replace("expected i64", "expected a whole number");
            error_at(self.file, line, what.replace("expected f64", "expected a number"))
        })
    }

    fn check(&self, document: &Document) -> Result<ProfileFile> {
        let Document { transport, world_size, ring, groups, rails, .. } = document;
        let size = match *world_size.get_ref() {
            size if (1..=MAX_WORLD_SIZE.into()).contains(&size) => size as usize,
            size => {
                let what = format!("world_size is {size}, but must be from 1 to {MAX_WORLD_SIZE}");
                return Err(self.at(world_size, what));
            }
        };
        let kind = transport.get_ref().parse().map_err(|reason| {
            self.at(transport, format!("transport is {:?}: {reason}", transport.get_ref()))
        })?;
        let lists = groups.get_ref().iter();
        if let Some(empty) = lists.clone().find(|group| group.get_ref().is_empty()) {
            return Err(self.at(empty, "a group is empty"));
        }
        let rule = "the ring must be a permutation of the ranks";
        let order = self.each_once(ring, [ring].into_iter(), size, rule)?.concat();
        let model = |model: &Model| self.speed(&model.latency_us, &model.bandwidth_mbit);
        let pairs = document.measured.pairs.iter();
        let profile = Profile {
            transport: kind,
            ring: order,
            groups: self.each_once(groups, lists, size, "each rank must be in one group")?,
            rails: self.rails(rails, size)?,
            within: document.within.as_ref().map(model).transpose()?,
            across: document.across.as_ref().map(model).transpose()?,
            measurements: pairs.map(|pair| self.measurement(pair, size)).collect::<Result<_>>()?,
        };
        Ok(ProfileFile {
            profile,
            file: self.file.to_owned(),
            transport_line: self.line(transport.span().start),
            size_line: self.line(world_size.span().start),
            rail_lines: rails.get_ref().iter().map(|list| self.line(list.span().start)).collect(),
        })
    }

    /// The ranks of `lists`, which together must have every rank once.
    fn each_once<'a, T>(
        &self,
        whole: &Spanned<T>,
        lists: impl Iterator<Item = &'a List<i64>>,
        size: usize,
        rule: &str,
    ) -> Result<Vec<Vec<Rank>>> {
        let mut seen = vec![false; size];
        let mut take = |typed: &Spanned<i64>| {
            let rank = self.rank(typed, size, rule)?;
            if std::mem::replace(&mut seen[rank as usize], true) {
                return Err(self.at(typed, format!("{rule}, but rank {rank} comes twice")));
            }
            Ok(rank)
        };
        let ranks = lists.map(|list| list.get_ref().iter().map(&mut take).collect());
        let ranks = ranks.collect::<Result<_>>()?;
        let missing: Vec<_> = (0..size as Rank).filter(|&rank| !seen[rank as usize]).collect();
        if !missing.is_empty() {
            return Err(self.at(whole, format!("{rule}, but this leaves out {}", Ranks(&missing))));
        }
        Ok(ranks)
    }

    fn rank(&self, typed: &Spanned<i64>, size: usize, rule: &str) -> Result<Rank> {
        match *typed.get_ref() {
            rank if (0..size as i64).contains(&rank) => Ok(rank as Rank),
            rank => {
                Err(self.at(typed, format!("{rule}, but a world of {size} has no rank {rank}")))
            }
        }
    }

    fn rails(&self, all: &List<Vec<Spanned<String>>>, size: usize) -> Result<Vec<Vec<String>>> {
        let count = all.get_ref().len();
        if count != size {
            let what = format!("rails needs a list for each of {size} ranks, but has {count}");
            return Err(self.at(all, what));
        }
        let of_rank = |(rank, list): (usize, &List<String>)| {
            let names = list.get_ref();
            if !(1..=MAX_RAILS).contains(&names.len()) {
                return Err(self.at(list, format!("rank {rank} needs from 1 to {MAX_RAILS} rails")));
            }
            for (place, name) in names.iter().enumerate() {
                let typed = name.get_ref();
                if names[..place].iter().any(|earlier| is_same_rail(typed, earlier.get_ref())) {
                    return Err(self.at(name, format!("rank {rank} has the rail {typed:?} twice")));
                }
            }
            Ok(names.iter().map(|name| name.get_ref().clone()).collect())
        };
        all.get_ref().iter().enumerate().map(of_rank).collect()
    }

    fn measurement(&self, pair: &Pair, size: usize) -> Result<Measurement> {
        let rank = |end: usize| self.rank(&pair.ranks[end], size, "a pair must be two ranks");
        Ok(Measurement {
            ranks: [rank(0)?, rank(1)?],
            rails: pair.rails.clone(),
            speed: self.speed(&pair.latency_us, &pair.bandwidth_mbit)?,
        })
    }

    fn speed(&self, latency: &Spanned<f64>, bandwidth: &Spanned<f64>) -> Result<Speed> {
        let figure = |key, typed: &Spanned<f64>, range: RangeInclusive<f64>| {
            let value = *typed.get_ref();
            let least = range.start();
            let most = range.end();
            if range.contains(&value) {
                return Ok(value);
            }
            Err(self.at(typed, format!("{key} is {value:?}, but must be from {least} to {most}")))
        };
        Ok(Speed {
            latency_us: figure("latency_us", latency, LATENCY_US)?,
            bandwidth_mbit: figure("bandwidth_mbit", bandwidth, BANDWIDTH_MBIT)?,
        })
    }
}
