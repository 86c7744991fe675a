//! Looks into a job from outside its calls: finds it, asks its ranks or reads their flight records,
//! and says who is holding it up. The [`inspector`] is the part inside each rank that answers.

mod flight;
mod folder;
mod gather;
pub mod inspector;
mod job_file;
#[cfg(test)]
mod tests;
mod verdict;

pub use flight::{Flight, flights_folder};
pub use gather::gather;
pub use job_file::{Address, JobFile, Posted};
pub use verdict::{STALLED_SECONDS, Verdict, title};

use allrail_proto::RankReport;

/// What is known of a job at one moment.
#[derive(Clone, Debug, Default)]
pub struct JobSnapshot {
    /// The job's run, in hexadecimal.
    pub job: String,
    /// By rank.
    pub hosts: Vec<String>,
    /// What the verdict calls the ranks.
    pub names: allrail_types::MemberNames,
    /// By rank. `None` for one that did not answer, or left no record.
    pub reports: Vec<Option<RankReport>>,
    /// Why the records were written, if it comes from flight records.
    pub recorded: Option<String>,
}
