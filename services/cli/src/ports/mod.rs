//! `allrail check-ports`: checks and times every port between two hosts, and prints a report.

mod host;
mod measure;

use crate::common::{CommandResult, printable};
use crate::job::JobArguments;
use allrail::{Communicator, ErrorKind, Group, Settings, Transport};
use std::io::Write;
use std::time::Duration;

/// How long one message may take before its port counts as broken.
const MESSAGE_LIMIT: Duration = Duration::from_secs(20);
/// How long the ranks wait for each other after a port has broken.
const RECONNECT_LIMIT: Duration = Duration::from_secs(60);
const REMEDY: &str = "check its cable and address, or leave it out in ALLRAIL_RAILS";

#[derive(clap::Args)]
#[command(after_help = "\
Run it with one rank on each of two hosts, under srun, mpirun or torchrun, or by hand:
  ALLRAIL_COORDINATOR=first-host ALLRAIL_TOKEN=some-long-secret WORLD_SIZE=2 RANK=0 allrail check-ports
and the same with RANK=1 on the second host. Otherwise it starts two ranks on this host.")]
pub struct Arguments {
    /// The rails to check: auto, shm, tcp, rdma, or network (tcp and rdma) [default: auto]
    #[arg(long)]
    transport: Option<Transport>,
}

pub fn main(arguments: &Arguments, command_line: Vec<std::ffi::OsString>) -> CommandResult {
    let job = JobArguments::over(arguments.transport);
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        return job.launch(command_line);
    }
    let description = host::describe();
    let settings = Settings::new().profile("").probe(false);
    let mut world = match job.connect(settings.clone()) {
        Ok(world) if world.size() == 2 => world,
        Ok(world) => {
            return Err(format!(
                "check-ports needs two ranks, one on each host, and not {}",
                world.size()
            )
            .into());
        }
        Err(error) => {
            // The hosts cannot talk, so each has to report for itself.
            writeln!(
                std::io::stdout(),
                "{description}\nFAULT the hosts could not connect: {error}"
            )?;
            return Ok(1);
        }
    };
    let mut report = Report { is_printed: world.rank() == 0, ..Report::default() };
    let mut outcome =
        describe(&world, &description, &mut report).and_then(|()| check(&world, &mut report));
    while let Err(error) = outcome {
        let title = report.unfinished.take();
        report.fault(&format!(
            "{} {error}",
            title.as_deref().unwrap_or("the check could not go on:")
        ));
        if title.is_none() || error.kind() != ErrorKind::Timeout {
            return Err(error.into());
        }
        // A message that times out ends its job, so the other ports need a new one.
        drop(world);
        let again = job.connect(settings.clone().startup_timeout(RECONNECT_LIMIT));
        world = again
            .inspect_err(|error| report.fault(&format!("the check could not go on: {error}")))?;
        outcome = check(&world, &mut report);
    }
    world.close()?;
    Ok(report.has_fault.into())
}

/// The report, which rank 0 prints as it goes, so that a crash loses nothing.
#[derive(Default)]
struct Report {
    is_printed: bool,
    has_fault: bool,
    /// The titles of the rows that have been begun, and of the one that is being measured.
    titles: Vec<String>,
    unfinished: Option<String>,
}

impl Report {
    fn print(&self, text: &str) {
        for line in text.split('\n').filter(|_| self.is_printed) {
            let _ = writeln!(std::io::stdout(), "{}", printable(line));
        }
    }

    fn fault(&mut self, text: &str) {
        self.has_fault = true;
        self.print(&format!("FAULT {text}"));
    }

    /// Adds the row that `measure` makes, unless an earlier job has begun one with this `title`.
    fn row(
        &mut self,
        title: String,
        measure: impl FnOnce() -> allrail::Result<Result<String, String>>,
    ) -> allrail::Result<()> {
        if self.titles.contains(&title) {
            return Ok(());
        }
        self.titles.push(title.clone());
        self.unfinished = Some(title.clone());
        match measure()? {
            Ok(figures) => self.print(&format!("ok    {title} {figures}")),
            Err(problem) => self.fault(&format!("{title} {problem}")),
        }
        self.unfinished = None;
        Ok(())
    }
}

/// Both ranks' lists of lines.
fn exchange(world: &Group, lines: &[String]) -> allrail::Result<Vec<Vec<String>>> {
    let all = world.agree("check-ports").exchange(lines.join("\n"))?;
    Ok(all
        .iter()
        .map(|text| String::from_utf8_lossy(text).lines().map(str::to_owned).collect())
        .collect())
}

/// This rank's outcome if both ranks have succeeded, and otherwise the problems of both.
fn agree_on<T>(world: &Group, own: measure::Outcome<T>) -> allrail::Result<Result<T, String>> {
    let own = own.map_err(|problem| problem.to_string());
    let vote = world.agree("check-ports").vote(own.as_ref().err().map(String::as_str))?;
    let problems =
        vote.objections().iter().map(|(rank, problem)| format!("on rank {rank}, {problem}"));
    Ok(if vote.passed() { own } else { Err(Vec::from_iter(problems).join("; ")) })
}

/// Reports on the two hosts, and heads the table.
fn describe(world: &Group, description: &str, report: &mut Report) -> allrail::Result<()> {
    for (rank, lines) in exchange(world, &[description.into()])?.iter().enumerate() {
        report.print(&format!("rank {rank} on {}\n", lines.join("\n")));
    }
    report.print(&format!(
        "      {:18} {:18} {:10} {:>12} {:>14} {:>14}",
        "rank 0", "rank 1", "buffers", "latency (us)", "Gbit/s 0 to 1", "Gbit/s 1 to 0"
    ));
    Ok(())
}

/// Adds the rows that the report lacks.
fn check(world: &Communicator, report: &mut Report) -> allrail::Result<()> {
    let rank = world.rank();
    report.titles = exchange(world, &report.titles)?.swap_remove(0);
    let rails = exchange(world, world.rails())?;
    let cable = |own| {
        let theirs = allrail::unstable::peer_rail(world, 1 - rank, own)?;
        Some(if rank == 0 { [own, theirs] } else { [theirs, own] })
    };
    let mut cables = Vec::from_iter((0..world.rails().len()).filter_map(cable));
    cables.sort_unstable();
    for (rank, down) in exchange(world, &host::down_ports())?.iter().enumerate() {
        let is_local =
            |name: &str| name == "shm" || name == "tcp:lo" || name.starts_with("tcp:127.");
        let is_paired = |index| cables.iter().any(|ends| ends[rank] == index);
        let unpaired = rails[rank]
            .iter()
            .enumerate()
            .filter(|&(index, name)| !is_paired(index) && !is_local(name));
        let unpaired = unpaired.map(|(_, name)| (name, "has no port of its own at the other end"));
        for (name, problem) in down.iter().map(|name| (name, "is down")).chain(unpaired) {
            report.row(format!("{name} of rank {rank}"), || {
                Ok(Err(format!("{problem}: {REMEDY}")))
            })?;
        }
    }
    let limited = world.with_timeout(MESSAGE_LIMIT)?;
    let mut tags = 0..;
    for ends in &cables {
        let [first, second] = [0, 1].map(|rank| &rails[rank][ends[rank]]);
        let link = limited.with_rail(&rails[rank][ends[rank]])?;
        let kinds =
            if first.starts_with("rdma:") { &["heap", "registered"][..] } else { &["heap"] };
        for (&kind, tag) in kinds.iter().zip(&mut tags) {
            report.row(format!("{first:18} {second:18} {kind:10}"), || {
                match agree_on(world, measure::buffer(world, kind == "registered"))? {
                    Ok(mut buffer) => {
                        agree_on(world, measure::port(&link, tag, (*buffer).as_mut()))
                    }
                    Err(problem) => Ok(Err(problem)),
                }
            })?;
        }
    }
    report.row("all-reduce on the best ports together:".into(), || {
        agree_on(world, measure::all_reduce(&limited))
    })
}
