//! Looks into a job from outside its calls: finds it, asks its ranks or reads their flight records,
//! and says who is holding it up. The [`inspector`] is the part inside each rank that answers.

mod flight_record;
mod folder;
mod gather;
pub mod inspector;
mod job_file;
#[cfg(test)]
mod tests;
mod verdict;

pub use flight_record::{FlightRecord, flight_records_folder};
pub use gather::gather;
pub use job_file::{JobFile, PublishedFile, RankAddress};
pub use verdict::{STALLED_SECONDS, Verdict, call_title};

use allrail_proto::RankReport;

/// What is known of a job at one moment.
#[derive(Clone, Debug, Default)]
pub struct JobSnapshot {
    /// The id of this run of the job, in hexadecimal.
    pub job: String,
    /// Each rank's host.
    pub hosts: Vec<String>,
    /// What the verdict calls the ranks.
    pub names: allrail_types::MemberNames,
    /// Each rank's report. `None` if the rank did not answer, or left no flight record.
    pub reports: Vec<Option<RankReport>>,
    /// Why the flight records were written, if the snapshot comes from those.
    pub recorded: Option<String>,
}
