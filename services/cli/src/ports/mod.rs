//! `allrail check-ports`: checks and times every port between two hosts, and prints a report.

mod measure;

use crate::common::{CommandResult, printable};
use crate::job::JobArguments;
use allrail::{Communicator, Group, Settings};
use std::io::Write;
use std::time::Duration;

/// How long one message may take before its port counts as broken.
const MESSAGE_LIMIT: Duration = Duration::from_secs(20);
/// A host's description is cut here, to fit an agreement.
const MAX_DESCRIPTION_BYTES: usize = 60 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: JobArguments,
}

pub fn main(arguments: &Arguments, command_line: Vec<std::ffi::OsString>) -> CommandResult {
    let refuse =
        |ranks| format!("check-ports needs two ranks, one on each host, and not {ranks}").into();
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        return match arguments.job.ranks() {
            2 => arguments.job.launch(command_line),
            ranks => Err(refuse(ranks as usize)),
        };
    }
    let description = describe_host();
    let world = match arguments.job.connect(Settings::new().profile("").probe(false)) {
        Ok(world) if world.size() == 2 => world,
        Ok(world) => return Err(refuse(world.size())),
        Err(error) => {
            // The hosts cannot talk, so each has to report for itself.
            writeln!(
                std::io::stdout(),
                "{description}\nFAULT the hosts could not connect: {error}"
            )?;
            return Ok(1);
        }
    };
    let mut report = Report { is_printed: world.rank() == 0, has_fault: false };
    if let Err(error) = check(&world, &description, &mut report) {
        report.fault(&format!("the check could not go on: {error}"));
        return Err(error.into());
    }
    world.close()?;
    Ok(report.has_fault.into())
}

/// The report, which rank 0 prints as it goes, so that a crash loses nothing.
struct Report {
    is_printed: bool,
    has_fault: bool,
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
}

/// This host, its devices and its settings, without the token.
fn describe_host() -> String {
    let system = rustix::system::uname();
    let [kernel, machine] = [system.release(), system.machine()].map(|text| text.to_string_lossy());
    let host = allrail_telemetry::place().0;
    let mut text =
        format!("{host}: allrail {}, Linux {kernel} on {machine}\n", env!("CARGO_PKG_VERSION"));
    for (name, value) in allrail_settings::environment() {
        // A variable that is no setting may be a misspelt token.
        if name != "ALLRAIL_TOKEN" && allrail_settings::VARIABLES.contains(&name.as_str()) {
            text += &format!("{:5} {:11} {name}={value}\n", "", "settings");
        }
    }
    text += &crate::doctor::describe_host();
    text.truncate(text.floor_char_boundary(MAX_DESCRIPTION_BYTES));
    text
}

/// Both ranks' texts.
fn exchange(world: &Group, text: &str) -> allrail::Result<Vec<String>> {
    let all = world.agree("check-ports").exchange(text)?;
    Ok(all.iter().map(|text| String::from_utf8_lossy(text).into()).collect())
}

fn check(world: &Communicator, description: &str, report: &mut Report) -> allrail::Result<()> {
    for (rank, description) in exchange(world, description)?.iter().enumerate() {
        report.print(&format!("rank {rank} on {description}"));
    }
    let rank = world.rank();
    let lists = exchange(world, &world.rails().join("\n"))?;
    let rails = Vec::from_iter(lists.iter().map(|list| Vec::from_iter(list.lines())));
    let cable = |own| {
        let theirs = allrail::unstable::peer_rail(world, 1 - rank, own)?;
        Some(if rank == 0 { [own, theirs] } else { [theirs, own] })
    };
    let mut cables = Vec::from_iter((0..world.rails().len()).filter_map(cable));
    cables.sort_unstable();
    report.print(&format!(
        "      {:18} {:18} {:10} {:>12} {:>14} {:>14}",
        "rank 0", "rank 1", "buffers", "latency (us)", "Gbit/s 0 to 1", "Gbit/s 1 to 0"
    ));
    let mut tags = 0..;
    for ends in &cables {
        let [first, second] = [0, 1].map(|rank| rails[rank][ends[rank]]);
        let link = world.with_rail(rails[rank][ends[rank]])?.with_timeout(MESSAGE_LIMIT)?;
        let kinds =
            if first.starts_with("rdma:") { &["heap", "registered"][..] } else { &["heap"] };
        for (&kind, tag) in kinds.iter().zip(&mut tags) {
            let title = format!("{first:18} {second:18} {kind:10}");
            let outcome = match agree_on(world, measure::buffer(world, kind == "registered"))? {
                Ok(mut buffer) => agree_on(world, measure::port(&link, tag, (*buffer).as_mut()))?,
                Err(problem) => Err(problem),
            };
            match outcome {
                Ok(measure::Figures { latency_us, gigabits: [out, back] }) => {
                    report.print(&format!("ok    {title} {latency_us:12.1} {out:14.3} {back:14.3}"))
                }
                Err(problem) => report.fault(&format!("{title} {problem}")),
            }
        }
    }
    for (rank, rails) in rails.iter().enumerate() {
        let is_paired = |index| cables.iter().any(|ends| ends[rank] == index);
        let is_local =
            |name: &str| name == "shm" || name == "tcp:lo" || name.starts_with("tcp:127.");
        for (_, name) in
            rails.iter().enumerate().filter(|&(index, name)| !is_paired(index) && !is_local(name))
        {
            report.fault(&format!(
                "{name} of rank {rank} has no port of its own at the other end: check its cable and address, or leave it out in ALLRAIL_RAILS"
            ));
        }
    }
    match agree_on(world, measure::all_reduce(world))? {
        Ok(gigabits) => report.print(&format!(
            "ok    all-reduce on the best ports together: {gigabits:.3} Gbit/s each way"
        )),
        Err(problem) => report.fault(&format!("all-reduce on the best ports together: {problem}")),
    }
    Ok(())
}

/// This rank's outcome if both ranks have succeeded, and otherwise the problems of both.
fn agree_on<T>(world: &Group, own: measure::Outcome<T>) -> allrail::Result<Result<T, String>> {
    let own = own.map_err(|problem| problem.to_string());
    let vote = world.agree("check-ports").vote(own.as_ref().err().map(String::as_str))?;
    let problems =
        vote.objections().iter().map(|(rank, problem)| format!("on rank {rank}, {problem}"));
    Ok(if vote.passed() { own } else { Err(Vec::from_iter(problems).join("; ")) })
}
