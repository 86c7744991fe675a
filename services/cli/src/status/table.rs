//! Formats a job's status as text.

use crate::common::printable;
use allrail_proto::{RailReport, RankReport};
use allrail_status::{JobSnapshot, call_title};
use allrail_types::{MemberNames, count};
use std::time::{Duration, SystemTime};

/// The most ranks that are shown. The ranks that the verdict names are picked first, and then the
/// lowest.
const MAX_ROWS: usize = 32;

pub fn of(snapshot: &JobSnapshot) -> String {
    // An elastic job's vacant seats have no host.
    let mut shown =
        Vec::from_iter((0..snapshot.hosts.len()).filter(|&rank| !snapshot.hosts[rank].is_empty()));
    let verdict = snapshot.verdict();
    let size = shown.len();
    let any = snapshot.reports.iter().flatten().next();
    let names = &snapshot.names;
    let members = names.table();
    let who = if members.is_empty() { "rank" } else { "member" };
    let mut lines = vec![format!("job {}: {}", snapshot.job, count(size, who))];
    lines[0].extend(any.map(|report| format!(", epoch {}", report.epoch)));
    if let Some((reason, report)) = snapshot.recorded.as_ref().zip(any) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        lines[0] +=
            &format!("; flight records written at {reason}, {} ago", time(now - report.time));
    }
    lines.extend(verdict.lines.iter().map(|line| format!("  {line}")));

    shown.sort_by_key(|&rank| !verdict.culprits.contains(&(rank as u32)));
    shown.truncate(MAX_ROWS);
    shown.sort_unstable();
    let mut calls = vec![[who, "host", "pid", "last finished", "pending"].map(String::from)];
    let mut rails =
        vec![[who, "rail", "links", "sending", "receiving", "health"].map(String::from)];
    for &rank in &shown {
        let member = members.get(&(rank as u32));
        let name = member.map_or(rank.to_string(), |name| format!("{name} (seat {rank})"));
        let host = snapshot.hosts[rank].clone();
        let Some(report) = &snapshot.reports[rank] else {
            let state = if snapshot.has_left(rank as u32) { "has left" } else { "unknown" };
            calls.push([name, host, String::new(), state.into(), String::new()]);
            continue;
        };
        let used = report.rails.iter().filter(|rail| rail.links > 0 || rail.losses > 0);
        rails.extend(used.map(|rail| rail_row(&name, rail, snapshot.recorded.is_none(), names)));
        calls.push([name, host, report.pid.to_string(), last(report), pending(report, names)]);
    }
    lines.extend(columns(&calls));
    lines.extend(
        (size > MAX_ROWS).then(|| format!("and {} more, which --json shows", size - MAX_ROWS)),
    );
    lines.extend(columns(&rails).into_iter().filter(|_| rails.len() > 1));
    for report in snapshot.reports.iter().flatten().filter(|report| !report.stack.is_empty()) {
        lines.extend([String::new(), format!("the stack of {}:", names.one(report.rank))]);
        lines.extend(report.stack.lines().map(|line| format!("  {line}")));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn last(report: &RankReport) -> String {
    let Some(call) = report.finished.first() else { return "nothing".into() };
    let group = if call.group == "world" { String::new() } else { format!(" in {}", call.group) };
    format!("{} {}{group}, {} ago", call.operation, call.sequence, time(report.time - call.time))
}

fn pending(report: &RankReport, names: &MemberNames) -> String {
    let Some(oldest) = report.pending.iter().max_by(|a, b| {
        (a.awaited, a.seconds)
            .partial_cmp(&(b.awaited, b.seconds))
            .unwrap_or(std::cmp::Ordering::Equal)
    }) else {
        return if report.ready { "" } else { "start-up" }.into();
    };
    let others = report.pending.len() - 1;
    let more = if others > 0 { format!(", and {others} more") } else { String::new() };
    format!("{} for {}{more}", call_title(oldest, names), time(oldest.seconds))
}

fn rail_row(rank: &str, rail: &RailReport, live: bool, names: &MemberNames) -> [String; 6] {
    let amount = |rate: f64, total: u64| {
        if live {
            format!("{:.1} MB/s", rate / 1e6)
        } else {
            format!("{:.1} MB", total as f64 / 1e6)
        }
    };
    let health = match rail.losses {
        _ if !rail.lost.is_empty() => format!("lost to {}", names.many(&rail.lost)),
        0 => "ok".into(),
        losses => format!("ok, but lost {losses} time{}", if losses == 1 { "" } else { "s" }),
    };
    let sending = amount(rail.sent_per_second, rail.sent_bytes);
    let receiving = amount(rail.received_per_second, rail.received_bytes);
    [rank.into(), rail.name.clone(), rail.links.to_string(), sending, receiving, health]
}

fn time(seconds: f64) -> String {
    match seconds {
        7200.0.. => format!("{:.0} h", seconds / 3600.0),
        120.0.. => format!("{:.0} min", seconds / 60.0),
        1.0.. => format!("{seconds:.0} s"),
        _ => format!("{:.0?}", Duration::try_from_secs_f64(seconds).unwrap_or_default()),
    }
}

/// Returns an empty line, followed by the rows with their columns aligned.
fn columns<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    [String::new()].into_iter().chain(rows.iter().map(line)).collect()
}
