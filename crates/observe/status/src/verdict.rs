//! From the ranks' reports to a sentence that names who is holding the job up.

use crate::JobSnapshot;
use allrail_proto::{PendingCall, RankReport};
use allrail_types::{MemberNames, Rank};
use std::collections::{BTreeMap, BTreeSet};

/// A call that has run for this long is stalled.
pub const STALLED_SECONDS: f64 = 1.0;
/// The most of each kind of thing that a verdict lists.
const LISTED: usize = 4;
/// A few ranks count as stragglers if the others spend this share of their time waiting for them.
const STRAGGLER_TIME_SHARE: f64 = 0.1;
/// The stragglers must also cause this share of all waiting.
const STRAGGLER_WAIT_SHARE: f64 = 2.0 / 3.0;

/// What is wrong with a job, if anything is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// One sentence for each finding.
    pub lines: Vec<String>,
    /// The ranks to look at, ascending.
    pub culprits: Vec<Rank>,
}

/// A stalled call, and the ranks that wait in it.
struct Stall<'a> {
    call: &'a PendingCall,
    waiters: Vec<Rank>,
    /// The waiters that are doing nothing else.
    blocked: Vec<Rank>,
    seconds: f64,
    /// The ranks without which the call cannot go on.
    missing: Vec<Rank>,
    /// Whether the call is a message that waits only for the network.
    is_in_transit: bool,
}

impl JobSnapshot {
    /// Works out what is wrong with the job, and which ranks to look at.
    pub fn verdict(&self) -> Verdict {
        let mut lines = Vec::new();
        let mut culprits = BTreeSet::new();
        let stalls = self.stalls();
        if let Some((_, report)) = self.answers().find(|(_, report)| !report.failure.is_empty()) {
            lines.push(format!("the job has failed: {}", report.failure));
            culprits.extend(&report.blamed);
        }
        if let Some(deadlock) = deadlock(&stalls) {
            let step = |(place, (rank, stall)): (usize, &(Rank, &Stall))| {
                format!(
                    "{} waits in {} for {}",
                    self.names.one(*rank),
                    call_title(stall.call, &self.names),
                    self.names.one(deadlock[(place + 1) % deadlock.len()].0)
                )
            };
            let steps: Vec<_> = deadlock.iter().enumerate().map(step).collect();
            let ranks = Vec::from_iter(BTreeSet::from_iter(deadlock.iter().map(|step| step.0)));
            culprits.extend(&ranks);
            lines.push(format!(
                "{} wait for each other: {}",
                self.names.many(&ranks),
                steps.join(", and ")
            ));
        }
        for stall in &stalls {
            culprits
                .extend(stall.missing.iter().filter(|&&rank| stall_of(&stalls, rank).is_none()));
        }
        lines.extend(stalls.iter().take(LISTED).map(|stall| self.explain(stall, &stalls)));
        lines.extend(
            (stalls.len() > LISTED)
                .then(|| format!("{} more calls are stalled", stalls.len() - LISTED)),
        );
        let mut silent = self.silent();
        silent.retain(|rank| self.recorded.is_none() && !culprits.contains(rank));
        if !silent.is_empty() {
            lines.push(format!("{} {}", self.name(&silent), self.absence(silent.len())));
            culprits.extend(silent);
        }
        if lines.is_empty() {
            let starting = self.answers().any(|(_, report)| !report.ready);
            lines.push(if starting { "the job is starting" } else { "no call is stalled" }.into());
            if let Some((ranks, share)) = self.stragglers() {
                lines.push(format!(
                    "the others have lately spent {:.0}% of their time waiting for {}",
                    100.0 * share,
                    self.name(&ranks)
                ));
                culprits.extend(ranks);
            }
        }
        lines.extend(self.lost_rails().into_iter().take(LISTED));
        Verdict { lines, culprits: culprits.into_iter().collect() }
    }

    fn answers(&self) -> impl Iterator<Item = (Rank, &RankReport)> {
        (0..).zip(&self.reports).filter_map(|(rank, report)| Some((rank, report.as_ref()?)))
    }

    fn report(&self, rank: Rank) -> Option<&RankReport> {
        self.reports.get(rank as usize)?.as_ref()
    }

    /// Whether any rank knows that `rank` has left in good order.
    pub fn has_left(&self, rank: Rank) -> bool {
        self.answers().any(|(_, report)| report.left.contains(&rank))
    }

    /// The ranks that should have given a report, but did not.
    fn silent(&self) -> Vec<Rank> {
        (0..self.reports.len() as Rank)
            .filter(|&rank| self.report(rank).is_none() && !self.has_left(rank))
            .filter(|&rank| self.hosts.get(rank as usize).is_some_and(|host| !host.is_empty()))
            .collect()
    }

    /// How many collectives `rank` has made in `group`, and how many have finished.
    fn progress(&self, rank: Rank, group: &str) -> Option<(u64, u64)> {
        let own = self.report(rank)?.groups.iter().find(|own| own.group == group)?;
        Some((own.made, own.finished))
    }

    /// The stalled calls, longest first.
    fn stalls(&self) -> Vec<Stall<'_>> {
        let mut all = BTreeMap::new();
        for (rank, call) in self
            .answers()
            .flat_map(|(rank, report)| report.pending.iter().map(move |call| (rank, call)))
        {
            // A receive that nobody waits for may be meant to stay open.
            if call.seconds < STALLED_SECONDS || (call.tag.is_some() && !call.awaited) {
                continue;
            }
            let message = call.tag.map(|tag| (tag, &call.operation, &call.needs));
            let key = (
                &call.group,
                &call.barrier,
                message,
                if message.is_none() { call.sequence } else { 0 },
            );
            let is_in_transit = self.is_in_transit(rank, call);
            let stall = all.entry((key, is_in_transit)).or_insert_with(|| Stall {
                call,
                waiters: Vec::new(),
                blocked: Vec::new(),
                seconds: 0.0,
                missing: if is_in_transit { Vec::new() } else { self.missing(call) },
                is_in_transit,
            });
            if stall.waiters.last() != Some(&rank) {
                stall.waiters.push(rank);
            }
            stall.blocked.extend(call.awaited.then_some(rank));
            stall.seconds = stall.seconds.max(call.seconds);
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        all
    }

    /// Whether `call` of `rank` is a message whose other side has done its part.
    fn is_in_transit(&self, rank: Rank, call: &PendingCall) -> bool {
        let (Some(_), &[peer]) = (call.tag, &call.needs[..]) else { return false };
        let (Some(own), Some(theirs)) = (self.report(rank), self.report(peer)) else {
            return false;
        };
        let is_counterpart = |other: &PendingCall| {
            (&other.group, other.tag) == (&call.group, call.tag)
                && other.operation != call.operation
                && other.needs.iter().all(|&needed| needed == rank)
        };
        theirs.pending.iter().any(is_counterpart)
            || match &call.operation[..] {
                "send" => own.sending_to.contains(&peer) && !is_crowded_out(rank, call, theirs),
                _ => theirs.sending_to.contains(&rank),
            }
    }

    fn missing(&self, call: &PendingCall) -> Vec<Rank> {
        if call.members.is_empty() {
            // In a large group, a rank that is late at a barrier hides the arrivals that it should relay.
            let is_same = |other: &PendingCall| {
                other.barrier.is_some()
                    && (&other.barrier, &other.group, other.sequence)
                        == (&call.barrier, &call.group, call.sequence)
            };
            let has_arrived =
                |rank| self.report(rank).is_some_and(|report| report.pending.iter().any(is_same));
            return call.needs.iter().copied().filter(|&rank| !has_arrived(rank)).collect();
        }
        // A rank that has not finished the previous call has not reached this one.
        let is_behind = |&rank: &Rank| {
            self.progress(rank, &call.group)
                .is_none_or(|(made, finished)| made <= call.sequence || finished < call.sequence)
        };
        let mut missing: Vec<_> = call.members.iter().copied().filter(is_behind).collect();
        missing.sort_unstable();
        missing
    }

    fn explain(&self, stall: &Stall, all: &[Stall]) -> String {
        let mut states = BTreeMap::<_, Vec<_>>::new();
        for &rank in &stall.missing {
            states.entry(self.state(rank, stall.call, all)).or_default().push(rank);
        }
        let describe = |(state, ranks): (Option<String>, Vec<Rank>)| {
            format!(
                "; {} {}",
                self.name(&ranks),
                state.unwrap_or_else(|| self.absence(ranks.len()).into())
            )
        };
        let mut why: String = states.into_iter().take(LISTED).map(describe).collect();
        if stall.is_in_transit {
            why = "; data between them is still on its way".into();
        } else if why.is_empty() && !stall.call.members.is_empty() {
            why = "; all ranks have made it, so it waits for data".into();
        }
        let is_full = |&rank: &Rank| {
            let report = self.report(rank);
            report.is_some_and(|report| {
                stall.waiters.iter().any(|&sender| is_crowded_out(sender, stall.call, report))
            })
        };
        if stall.missing.iter().any(is_full) {
            why += ", and its inbox has no room for a message that it has not asked for (ALLRAIL_INBOX)";
        }
        let have = if stall.waiters.len() == 1 { "has" } else { "have" };
        format!(
            "{} {have} waited {:.0} s in {}{why}",
            self.names.many(&stall.waiters),
            stall.seconds,
            call_title(stall.call, &self.names)
        )
    }

    /// Says what `rank`, for which `call` waits, is doing instead. `None` if nothing is known of
    /// it.
    fn state(&self, rank: Rank, call: &PendingCall, all: &[Stall]) -> Option<String> {
        let Some(report) = self.report(rank) else {
            return self.has_left(rank).then(|| "left the job".into());
        };
        let last = || {
            let last = report.finished.first();
            last.map(|last| {
                format!(
                    "last finished {}",
                    numbered_call(last.sequence, &last.group, &last.operation)
                )
            })
        };
        let finished = self.progress(rank, &call.group).filter(|_| !call.members.is_empty());
        Some(match (stall_of(all, rank), finished) {
            _ if report.blocked => "stopped inside a custom reduction or a rail".into(),
            _ if !report.ready => "never finished start-up".into(),
            (Some(other), _) => {
                format!("went into {} instead", call_title(other.call, &self.names))
            }
            (_, Some((_, finished @ 1..))) => format!("last finished {}", finished - 1),
            (_, Some(_)) => "made no call in that group yet".into(),
            (_, None) if !call.members.is_empty() => "never made that group".into(),
            (_, None) => last().unwrap_or_else(|| "made no call yet".into()),
        })
    }

    fn absence(&self, ranks: usize) -> &'static str {
        match ranks {
            _ if self.recorded.is_some() => "left no record",
            1 => "does not answer",
            _ => "do not answer",
        }
    }

    fn name(&self, ranks: &[Rank]) -> String {
        let hosts: BTreeSet<_> =
            ranks.iter().filter_map(|&rank| self.hosts.get(rank as usize)).collect();
        let known = hosts.iter().map(|host| host.as_str()).filter(|host| !host.is_empty());
        let shown: Vec<_> = known.take(LISTED).collect();
        if shown.is_empty() {
            return self.names.many(ranks);
        }
        format!(
            "{} on {}{}",
            self.names.many(ranks),
            shown.join(", "),
            if hosts.len() > LISTED { " and more" } else { "" }
        )
    }

    /// The few ranks that the others' latest calls have mostly waited for. Also returns the share
    /// of their time that the others spent on that.
    fn stragglers(&self) -> Option<(Vec<Rank>, f64)> {
        let mut caused = BTreeMap::<Rank, f64>::new();
        let mut suffered = BTreeMap::<_, f64>::new();
        for (rank, report) in self.answers().filter(|(_, report)| report.window_seconds > 0.0) {
            for delay in &report.delays {
                *caused.entry(delay.rank).or_default() += delay.seconds / report.window_seconds;
                *suffered.entry(rank).or_default() += delay.seconds / report.window_seconds;
            }
        }
        let all = caused.values().sum::<f64>();
        let mut worst = Vec::from_iter(caused);
        worst.sort_by(|a, b| b.1.total_cmp(&a.1));
        let sum = |count: usize| worst[..count].iter().map(|rank| rank.1).sum::<f64>();
        let count = (1..=worst.len().min(LISTED))
            .find(|&count| sum(count) >= STRAGGLER_WAIT_SHARE * all)?;
        let ranks = Vec::from_iter(BTreeSet::from_iter(worst[..count].iter().map(|rank| rank.0)));
        let others = self.answers().filter(|(other, _)| !ranks.contains(other)).count();
        let share = sum(count) / others.max(1) as f64;
        // Ranks that wait as much as they are waited for are only taking turns.
        let waits_little = |rank| suffered.get(rank).is_none_or(|&own| own < share / 2.0);
        (others > 0 && share >= STRAGGLER_TIME_SHARE && ranks.iter().all(waits_little))
            .then_some((ranks, share.min(1.0)))
    }

    fn lost_rails(&self) -> Vec<String> {
        let rails = self
            .answers()
            .flat_map(|(rank, report)| report.rails.iter().map(move |rail| (rank, rail)));
        let mut lost: Vec<_> = rails.filter(|(_, rail)| !rail.lost.is_empty()).collect();
        // The rank whose own cable has failed has lost the most peers.
        lost.sort_by_key(|(_, rail)| std::cmp::Reverse(rail.lost.len()));
        lost.iter()
            .map(|(rank, rail)| {
                format!(
                    "{} has lost rail {} to {}",
                    self.name(&[*rank]),
                    rail.name,
                    self.names.many(&rail.lost)
                )
            })
            .collect()
    }
}

/// Whether `call` is a send of `sender` for which the inbox of `receiver` has no room.
fn is_crowded_out(sender: Rank, call: &PendingCall, receiver: &RankReport) -> bool {
    call.operation == "send"
        && receiver.crowded_out.iter().any(|message| {
            (message.sender, &message.group, Some(message.tag)) == (sender, &call.group, call.tag)
        })
}

fn stall_of<'a, 'b>(stalls: &'a [Stall<'b>], rank: Rank) -> Option<&'a Stall<'b>> {
    stalls.iter().find(|stall| stall.blocked.binary_search(&rank).is_ok())
}

/// Finds a deadlock: ranks that are each blocked waiting for the next, and the last for the first.
fn deadlock<'a, 'b>(stalls: &'a [Stall<'b>]) -> Option<Vec<(Rank, &'a Stall<'b>)>> {
    let mut blocked: BTreeMap<Rank, _> = stalls
        .iter()
        .rev()
        .flat_map(|stall| stall.blocked.iter().map(move |&rank| (rank, stall)))
        .collect();
    // Reports are taken at different times, so a call may seem to wait for a rank that has reached
    // it.
    let next = |blocked: &BTreeMap<_, _>, stall: &Stall| {
        let has_come = |rank| stall.call.tag.is_none() && stall.waiters.contains(rank);
        stall.missing.iter().find(|&rank| blocked.contains_key(rank) && !has_come(rank)).copied()
    };
    // Keep removing the ranks that wait for no blocked rank. Any that remain lead into a cycle.
    while let ends @ [_, ..] = &Vec::from_iter(
        blocked.iter().filter(|(_, stall)| next(&blocked, stall).is_none()).map(|(&rank, _)| rank),
    )[..]
    {
        ends.iter().for_each(|rank| _ = blocked.remove(rank));
    }
    let mut path = Vec::<(Rank, _)>::new();
    let mut rank = *blocked.keys().next()?;
    loop {
        if let Some(start) = path.iter().position(|step| step.0 == rank) {
            return Some(path.split_off(start));
        }
        path.push((rank, blocked[&rank]));
        rank = next(&blocked, blocked[&rank])?;
    }
}

fn numbered_call(sequence: u64, group: &str, operation: &str) -> String {
    match operation {
        "send" | "receive" => format!("a {operation}{}", of_group(group)),
        _ => format!("call {sequence}{} ({operation})", of_group(group)),
    }
}

fn of_group(group: &str) -> String {
    if group == "world" { String::new() } else { format!(" of group {group}") }
}

/// How a verdict or a table names a call.
pub fn call_title(call: &PendingCall, names: &MemberNames) -> String {
    let PendingCall { group, sequence, operation, needs, .. } = call;
    match (&call.barrier, call.tag) {
        (Some(name), _) => format!("barrier {name:?}{}", of_group(group)),
        (_, Some(tag)) => {
            let peer = if needs.is_empty() { "any rank".into() } else { names.many(needs) };
            format!(
                "a {operation}{} {} {peer} with tag {tag}",
                of_group(group),
                if operation == "send" { "to" } else { "from" }
            )
        }
        _ => numbered_call(*sequence, group, operation),
    }
}
