//! Flight records: each rank's last report, in a folder for each job.

use crate::JobSnapshot;
use crate::folder;
use allrail_proto::RankReport;
use allrail_types::{Error, MAX_WORLD_SIZE, Member, MemberNames, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

/// The format's version. Version 1 lacks `round_trip_seconds`, `sending_to` and `crowded_out`,
/// which then read as empty. Versions 1 and 2 lack `names`.
const VERSION: u32 = 3;
/// How many jobs' records the default folder keeps. A folder that the user names keeps all.
const KEPT_JOBS: usize = 32;

/// One rank's flight record.
#[derive(Serialize, Deserialize)]
pub struct FlightRecord {
    version: u32,
    /// Why the record was written: a failure, or SIGTERM.
    reason: String,
    /// Each rank's host.
    hosts: Vec<String>,
    /// The names of an elastic job's members, by seat.
    #[serde(default)]
    names: BTreeMap<Member, String>,
    report: RankReport,
}

/// The folder that was `chosen` for flight records, or else the default.
pub fn flight_records_folder(chosen: Option<&Path>) -> io::Result<PathBuf> {
    chosen.map_or_else(|| allrail_grpc::private_path("flights"), |chosen| Ok(chosen.into()))
}

impl FlightRecord {
    /// A record that is written for `reason`.
    pub fn new(reason: &str, hosts: Vec<String>, names: &MemberNames, report: RankReport) -> Self {
        Self { version: VERSION, reason: reason.into(), hosts, names: names.table(), report }
    }

    /// Writes the record under the `chosen` folder or the default one, and returns its job's
    /// folder.
    pub fn save(&self, chosen: Option<&Path>) -> io::Result<PathBuf> {
        let all = flight_records_folder(chosen)?;
        let own = all.join(&self.report.job);
        folder::save(&own.join(format!("rank-{}.json", self.report.rank)), self)?;
        if chosen.is_none() {
            folder::entries(&all)
                .iter()
                .rev()
                .skip(KEPT_JOBS)
                .for_each(|old| _ = std::fs::remove_dir_all(old));
        }
        Ok(own)
    }

    /// Reads the records in `paths`, and returns a snapshot of the latest job among them. A folder
    /// stands for the records in it. If it has none, it stands for those of its latest subfolder
    /// that has any.
    pub fn read(paths: &[PathBuf]) -> Result<Option<JobSnapshot>> {
        let mut records = Vec::new();
        for path in paths.iter().flat_map(|path| files(path)) {
            let cannot = |cause: &dyn std::fmt::Display| {
                Error::invalid(format!("cannot read the flight record {}: {cause}", path.display()))
            };
            let record: Self = folder::load(&path, VERSION).map_err(|cause| cannot(&cause))?;
            if record.hosts.len() > MAX_WORLD_SIZE as usize
                || record.report.rank as usize >= record.hosts.len()
            {
                return Err(cannot(&"its rank is not in its job"));
            }
            records.push(record);
        }
        records.sort_by(|a, b| a.report.time.total_cmp(&b.report.time));
        let Some(Self { hosts, names, report, .. }) = records.last() else { return Ok(None) };
        let mut snapshot = JobSnapshot {
            job: report.job.clone(),
            hosts: hosts.clone(),
            names: MemberNames::from_table(names.clone()),
            reports: vec![None; hosts.len()],
            recorded: None,
        };
        for Self { reason, report, .. } in
            records.into_iter().filter(|record| record.report.job == snapshot.job)
        {
            snapshot.recorded.get_or_insert(reason);
            if let Some(place) = snapshot.reports.get_mut(report.rank as usize) {
                *place = Some(report);
            }
        }
        Ok(Some(snapshot))
    }
}

fn files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.into()];
    }
    let is_record = |path: &PathBuf| {
        folder::is_json(path)
            && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"rank-"))
    };
    let records =
        |folder: &Path| Vec::from_iter(folder::entries(folder).into_iter().filter(is_record));
    let folders = [path.into()].into_iter().chain(folder::entries(path).into_iter().rev());
    folders.map(|folder| records(&folder)).find(|records| !records.is_empty()).unwrap_or_default()
}
