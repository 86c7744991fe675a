//! A set of ranks, the options of a handle to it, and its sub-groups.

use allrail_group::{Agreement, Options, RawGroup};
use allrail_settings::check_timeout;
use allrail_types::{Algorithm, Compression, Error, Extents, Result};
use std::time::Duration;

/// Ranks that make calls together. A [`Communicator`](crate::Communicator) is the group of all.
///
/// Every rank must make a group's collectives in the same order. Any thread may call, and calls
/// count in the order in which they are made. Different groups progress independently.
///
/// A clone is another handle to the same group. Each `with_` method returns a handle whose calls
/// have other options.
#[derive(Clone)]
pub struct Group(pub(crate) RawGroup);

impl Group {
    /// This rank's position in the group.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// For each rank of the group, its rank in the world, or its seat in an elastic job.
    /// [`Error::ranks`] uses the same numbers.
    pub fn world_ranks(&self) -> Vec<usize> {
        self.0.members().iter().map(|&member| member as usize).collect()
    }

    /// Makes a group of the listed `ranks` of this group, in that order.
    ///
    /// Only the listed ranks call it, and they do not wait for each other. Each call gives a new
    /// group, even for the same list, so all of them must call it equally often.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        self.0.subgroup(ranks).map(Self)
    }

    /// Begins an [`Agreement`] called `name`. Like a named barrier, it is not ordered with the
    /// group's other calls.
    pub fn agree(&self, name: &str) -> Agreement {
        self.0.agree(name)
    }

    /// Splits the group, like `MPI_Comm_split`. Every rank must call it. Each gets the group of the
    /// ranks with its `color`, ordered by `key` and then by rank. A rank whose colour is `None`
    /// gets no group.
    pub fn split(&self, color: impl Into<Option<u64>>, key: i64) -> Result<Option<Self>> {
        let color = color.into();
        let own = [i64::from(color.is_some()), color.unwrap_or(0) as i64, key];
        let mut all = vec![[0; 3]; self.size()];
        self.with(Options { timeout: self.0.options.timeout, ..Options::default() })
            .all_gather(&own, all.as_flattened_mut())?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        color.map(|_| self.subgroup(&ranks)).transpose()
    }

    /// Ends the job. Every call on every rank, now or later, fails with `reason`.
    pub fn abort(&self, reason: &str) {
        self.0.abort(reason);
    }

    fn with(&self, options: Options) -> Self {
        let mut handle = self.clone();
        handle.0.options = options;
        handle
    }

    /// A handle whose collectives use `algorithm`. All ranks must choose the same for a call.
    #[must_use]
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        self.with(Options { algorithm, levels: [Algorithm::Auto; 2], ..self.0.options })
    }

    /// A handle whose collectives use one algorithm `within` each host and another `across` hosts.
    #[must_use]
    pub fn with_hierarchy(&self, within: Algorithm, across: Algorithm) -> Self {
        self.with(Options {
            algorithm: Algorithm::Hierarchical,
            levels: [within, across],
            ..self.0.options
        })
    }

    /// A handle that compresses what crosses between hosts in sums and means of real floats, in
    /// all-reduce and reduce-scatter. Its other calls are unchanged. All ranks must choose the same
    /// for a call, and all get the same bits. [`Compression`] states the error.
    ///
    /// A compressed call is refused in deterministic mode, or with a forced algorithm other than
    /// pairwise.
    #[must_use]
    pub fn with_compression(&self, compression: Compression) -> Self {
        self.with(Options { compression, ..self.0.options })
    }

    /// A handle whose collectives also check that all ranks give the same `shape`. Uneven
    /// collectives ignore it.
    #[must_use]
    pub fn with_shape(&self, shape: &[usize]) -> Self {
        self.with(Options { shape: Extents::of(shape), ..self.0.options })
    }

    /// A handle whose calls have this timeout instead of the communicator's.
    pub fn with_timeout(&self, timeout: Duration) -> Result<Self> {
        Ok(self.with(Options {
            timeout: Some(check_timeout("the timeout", timeout)?),
            ..self.0.options
        }))
    }

    /// This rank's rails, best first, such as `shm`, `tcp:eth0` and `tcp:lo`.
    pub fn rails(&self) -> &[String] {
        self.0.rails()
    }

    /// A handle whose sends and receives are pinned to one of this rank's [`rails`](Self::rails). A
    /// pinned message never moves to another rail.
    ///
    /// `name` may be shortened: `eth0` stands for `tcp:eth0`, and `tcp` for the first TCP rail. The
    /// peer must pin its side of the message to the rail at the other end of that cable.
    pub fn with_rail(&self, name: &str) -> Result<Self> {
        let rails = self.rails();
        let typed = name.trim();
        let whole = rails.iter().position(|rail| rail.eq_ignore_ascii_case(typed));
        let is_part = |(kind, device): (&str, &str)| {
            kind.eq_ignore_ascii_case(typed) || device.eq_ignore_ascii_case(typed)
        };
        let rail = whole
            .or_else(|| rails.iter().position(|rail| rail.split_once(':').is_some_and(is_part)));
        let missing = || {
            Error::invalid(format!(
                "this rank has no rail {name:?}: expected one of {}",
                rails.join(", ")
            ))
        };
        Ok(self.with(Options { rail: Some(rail.ok_or_else(missing)?), ..self.0.options }))
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
