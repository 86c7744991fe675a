//! `allrail status`: queries the ranks of the jobs on this host, or reads flight records.

mod table;

use crate::common::CommandResult;
use allrail_actor::ActorThread;
use allrail_grpc::Peers;
use allrail_proto::{RankReport, ReportRequest};
use allrail_status::{FlightRecord, JobFile, JobSnapshot, flight_records_folder, gather};
use allrail_types::{Error, MemberNames, Result};
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

/// Transfer rates are computed from two reports that are this far apart.
const RATE_TIME: Duration = Duration::from_millis(500);
const WATCH_PAUSE: Duration = Duration::from_millis(1500);
/// The most stacks that are shown unless ranks are named.
const MAX_STACKS: usize = 4;

#[derive(clap::Args)]
#[command(
    after_help = "If no job is running on this host, this command reads the latest flight records in ALLRAIL_RECORDS or in the default folder."
)]
pub struct Arguments {
    /// Read these flight records, or folders of records, and query no running job
    #[arg(value_name = "RECORDS", conflicts_with_all = ["watch", "stack", "job"])]
    records: Vec<PathBuf>,
    /// Show only the job whose id starts with this text
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Refresh every two seconds, until the job ends
    #[arg(long)]
    watch: bool,
    /// Print one JSON object for each job
    #[arg(long)]
    json: bool,
    /// Show the Python stacks of these ranks, or of these members of an elastic job [default: those that the verdict names]
    #[arg(long, value_name = "RANKS", num_args = 0.., value_delimiter = ',')]
    stack: Option<Vec<String>>,
}

pub fn main(arguments: Arguments) -> CommandResult {
    ActorThread::start("status", None)?.run(async move || arguments.run().await)?;
    Ok(0)
}

impl Arguments {
    async fn run(&self) -> Result<()> {
        if !self.records.is_empty() {
            let snapshot = FlightRecord::read(&self.records)?;
            let missing = || Error::invalid("there is no flight record there");
            return self.show(&[snapshot.ok_or_else(missing)?]);
        }
        let mut seen = Vec::new();
        loop {
            let mut files =
                JobFile::find().map_err(|cause| Error::system("look for jobs", cause))?;
            files.retain(|file| self.is_wanted(&file.job));
            if files.is_empty() {
                return self.show_ended(&seen);
            }
            let mut snapshots = Vec::new();
            for file in &files {
                snapshots.push(self.ask(file).await?);
            }
            self.show(&snapshots)?;
            if !self.watch {
                return Ok(());
            }
            seen = files.into_iter().map(|file| file.job).collect();
            tokio::time::sleep(WATCH_PAUSE).await;
        }
    }

    fn is_wanted(&self, job: &str) -> bool {
        self.job.as_ref().is_none_or(|start| job.starts_with(&start.trim().to_lowercase()))
    }

    /// Shows the latest flight records. If any jobs were `seen` running, only their records count.
    fn show_ended(&self, seen: &[String]) -> Result<()> {
        let chosen = std::env::var("ALLRAIL_RECORDS").ok().map(|path| PathBuf::from(path.trim()));
        let folder = flight_records_folder(chosen.as_deref().filter(|path| path.is_dir()))
            .map_err(|cause| Error::system("look for flight records", cause))?;
        let is_candidate = |job: &str| {
            self.is_wanted(job) && (seen.is_empty() || seen.iter().any(|seen| seen == job))
        };
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let jobs = entries.filter(|entry| is_candidate(&entry.file_name().to_string_lossy()));
        let latest =
            jobs.max_by_key(|entry| entry.metadata().and_then(|facts| facts.modified()).ok());
        match FlightRecord::read(&Vec::from_iter(latest.map(|entry| entry.path())))? {
            Some(snapshot) => self.show(&[snapshot]),
            None if !seen.is_empty() => Ok(()),
            None => Err(Error::invalid(format!(
                "no such job of this user has a rank on this host, or flight records in {}",
                folder.display()
            ))),
        }
    }

    async fn ask(&self, file: &JobFile) -> Result<JobSnapshot> {
        let peers = file.peers()?;
        let ask = |_| Some(ReportRequest::default());
        let (first, ()) = tokio::join!(gather(&peers, ask), tokio::time::sleep(RATE_TIME));
        let mut reports = gather(&peers, |rank| first[rank as usize].as_ref().and(ask(rank))).await;
        let pairs = reports.iter_mut().zip(&first);
        pairs.filter_map(|(now, then)| now.as_mut().zip(then.as_ref())).for_each(set_rates);
        let hosts = file.ranks.iter().map(|rank| rank.host.clone()).collect();
        let names = MemberNames::from_table(file.names.clone());
        let mut snapshot =
            JobSnapshot { job: file.job.clone(), hosts, names, reports, recorded: None };
        if let Some(ranks) = &self.stack {
            add_stacks(&mut snapshot, &peers, ranks).await?;
        }
        Ok(snapshot)
    }

    fn show(&self, snapshots: &[JobSnapshot]) -> Result<()> {
        let mut out = std::io::stdout().lock();
        let clear =
            if self.watch && !self.json && out.is_terminal() { "\x1b[H\x1b[2J" } else { "" };
        let texts: Vec<_> =
            snapshots.iter().map(if self.json { json } else { table::of }).collect();
        writeln!(out, "{clear}{}", texts.join("\n"))
            .map_err(|cause| Error::system("write the status", cause))
    }
}

fn set_rates((now, then): (&mut RankReport, &RankReport)) {
    let rate = |new: u64, old| new.saturating_sub(old) as f64 / (now.time - then.time).max(1e-3);
    for (rail, before) in now.rails.iter_mut().zip(&then.rails) {
        rail.sent_per_second = rate(rail.sent_bytes, before.sent_bytes);
        rail.received_per_second = rate(rail.received_bytes, before.received_bytes);
    }
}

/// The rank that `text` gives by its number, or the seat of the member with that name.
fn find_rank(snapshot: &JobSnapshot, text: &str) -> Result<u32> {
    let text = text.trim();
    let size = snapshot.reports.len() as u32;
    let members = snapshot.names.table();
    let is_present =
        |seat: &u32| snapshot.hosts.get(*seat as usize).is_some_and(|host| !host.is_empty());
    let by_name = members.iter().find(|(seat, name)| *name == text && is_present(seat));
    let rank = by_name.map(|(&seat, _)| seat).or(text.parse().ok()).filter(|&rank| rank < size);
    rank.ok_or_else(|| {
        Error::invalid(match members.is_empty() {
            true => format!("--stack names rank {text}, but the job has {size}"),
            false => format!("--stack names {text:?}, but the job has no such member or seat"),
        })
    })
}

async fn add_stacks(snapshot: &mut JobSnapshot, peers: &Peers, named: &[String]) -> Result<()> {
    let size = snapshot.reports.len() as u32;
    let named = named.iter().map(|text| find_rank(snapshot, text)).collect::<Result<Vec<_>>>()?;
    let mut ranks = Some(snapshot.verdict().culprits)
        .filter(|ranks| !ranks.is_empty())
        .unwrap_or_else(|| (0..size).collect());
    ranks.truncate(MAX_STACKS);
    let ranks = if named.is_empty() { ranks } else { named };
    let request = ReportRequest { stack: true, logging: false };
    let answers = gather(peers, |rank| ranks.contains(&rank).then_some(request)).await;
    for (report, answer) in snapshot.reports.iter_mut().zip(answers) {
        if let Some((report, RankReport { stack, .. })) = report.as_mut().zip(answer) {
            report.stack = if stack.is_empty() { "it is not a Python rank".into() } else { stack };
        }
    }
    Ok(())
}

fn json(snapshot: &JobSnapshot) -> String {
    let verdict = snapshot.verdict();
    let JobSnapshot { job, hosts, names, reports, recorded } = snapshot;
    let object = serde_json::json!({
        "job": job, "recorded_at": recorded, "verdict": verdict.lines, "culprits": verdict.culprits,
        "hosts": hosts, "names": names.table(), "ranks": reports,
    });
    object.to_string()
}

#[test]
fn a_stack_is_asked_for_by_name_or_by_number() {
    let snapshot = JobSnapshot {
        hosts: vec!["host".into(); 2],
        names: MemberNames::elastic([(0, "worker-1".into()), (1, "worker-0".into())]),
        reports: vec![None; 2],
        ..JobSnapshot::default()
    };
    assert_eq!([" worker-0", "0"].map(|text| find_rank(&snapshot, text)), [Ok(1), Ok(0)]);
    let error = find_rank(&snapshot, "2").unwrap_err();
    assert!(error.to_string().contains("no such member or seat"), "{error}");
}
