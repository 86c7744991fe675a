//! Explains a call that is stuck, by comparing what the ranks passed to it.

use allrail_actor::is_outnumbered;
use allrail_engine::{CallStatus, StalledCall};
use allrail_grpc::Peers;
use allrail_plane::DataPlane;
use allrail_proto::scheduler_client::SchedulerClient;
use allrail_proto::{CallId, Description};
use allrail_types::{Call, Error, ErrorKind, GroupId, Member};
use futures_util::StreamExt;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const ANSWER_LIMIT: Duration = Duration::from_secs(1);
const QUESTIONS_AT_ONCE: usize = 64;
/// A stalled call asks at most this many of the peers that it waits for. If a mismatch stalls it, some
/// rank is waiting directly for one that differs, so not every rank needs to ask every other.
const STALL_QUESTIONS: usize = 8;
/// Once a mismatch shows, how long the other ranks get to make the call too, so that the error can name
/// the minority.
const GATHER_LIMIT: Duration = Duration::from_secs(1);

/// Each member's description of the call. `None` if the member did not answer.
type Answers = BTreeMap<Member, Option<Description>>;

const DROPPED: &str = "dropped the group";

/// This member's description of a call, if it has made the call and still has a record of it.
fn own_description(
    plane: &DataPlane,
    group: GroupId,
    sequence: u64,
    call_status: CallStatus,
) -> Option<Call> {
    match call_status {
        CallStatus::Pending(call) => Some(call),
        CallStatus::Past => plane.recorder().find(group, sequence).map(|record| record.call),
        _ => None,
    }
}

/// Answers a peer that asks how far this member has got with a call, and what it passed.
pub fn describe(plane: &DataPlane, group: GroupId, sequence: u64) -> Description {
    let call_status = plane.engine().call_status(group, sequence);
    let made = Description { made: true, ..Description::default() };
    match call_status {
        CallStatus::Absent => Description::default(),
        CallStatus::Dropped => Description { fields: vec![DROPPED.into()], ..made },
        CallStatus::NeedsLeaver(leaver) => Description { leaver: Some(leaver), ..made },
        _ => {
            let call = own_description(plane, group, sequence, call_status);
            Description { fields: call.map(|call| call.phrases()).unwrap_or_default(), ..made }
        }
    }
}

/// Finds out why one call is stuck, by asking the other members.
pub struct Diagnosis {
    pub me: Member,
    pub plane: Arc<DataPlane>,
    pub peers: Arc<Peers>,
    pub group: GroupId,
    pub sequence: u64,
}

impl Diagnosis {
    /// Diagnoses a call that has stalled. Returns an error only if the ranks disagree about the call.
    pub async fn stalled(&self, waiting: &StalledCall) -> Option<Error> {
        // Ask a different few each time, in case the call waits for many peers.
        let skip = waiting.age.as_secs() as usize * STALL_QUESTIONS % waiting.peers.len().max(1);
        let some =
            waiting.peers.iter().cycle().skip(skip).take(STALL_QUESTIONS.min(waiting.peers.len()));
        let answers = self.ask(some.copied().chain([self.me]).collect()).await;
        // If a leaver's completed calls omit this group, only the ranks that wait directly for it know.
        if let Some(leaver) = answers.values().flatten().find_map(|answer| answer.leaver) {
            self.plane.fail_calls_from(self.group, self.sequence, leaver);
            return None;
        }
        let first = self.fatal_mismatch(waiting, &answers)?;
        Some(self.mismatch(&self.gather(self.members()).await).unwrap_or(first))
    }

    /// The error for a frame from `peer` that did not match the call, or for `peer` leaving without
    /// one.
    #[tracing::instrument(name = "allrail.diagnose", skip_all)]
    pub async fn disagreed(&self, peer: Member) -> Error {
        let mut members = self.members();
        // A dropped group has no list of members.
        if members.is_empty() {
            members = vec![self.me, peer];
        }
        self.mismatch(&self.gather(members).await).unwrap_or_else(|| {
            let (call_status, left) = {
                let engine = self.plane.engine();
                (engine.call_status(self.group, self.sequence), engine.has_left(peer))
            };
            let what = if left { "has left, having made a call" } else { "sent data" };
            let own = own_description(&self.plane, self.group, self.sequence, call_status);
            let message = format!(
                "{}: {} {what} that does not fit the call of {}{}",
                self.title(),
                self.plane.names.one(peer),
                self.plane.names.one(self.me),
                own.map(|call| format!(", which {}", call.summary())).unwrap_or_default()
            );
            Error::blaming(ErrorKind::Mismatch, &[peer], message)
        })
    }

    /// The error for a call that has timed out.
    #[tracing::instrument(name = "allrail.diagnose", skip_all)]
    pub async fn timed_out(&self, waiting: &StalledCall, timeout: Duration) -> Error {
        let answers = self.ask(self.members()).await;
        self.fatal_mismatch(waiting, &answers).unwrap_or_else(|| {
            let who = |wanted: Option<bool>| {
                answers
                    .iter()
                    .filter(|(_, answer)| answer.as_ref().map(|a| a.made) == wanted)
                    .map(|(&member, _)| member)
                    .collect::<Vec<_>>()
            };
            let findings = [
                (
                    Vec::from_iter(self.is_cut_off(&answers).then_some(self.me)),
                    "hears no other host",
                ),
                // These come first, since the late ranks may be waiting for one that is stopped or cut
                // off.
                (who(None), "did not answer"),
                (who(Some(false)), "did not make the call"),
                (waiting.peers.clone(), "did not finish it"),
            ];
            let (late, what) =
                findings.iter().find(|(ranks, _)| !ranks.is_empty()).unwrap_or(&findings[3]);
            let message = format!(
                "{} ({}) timed out after {timeout:?}: {} {what} (ALLRAIL_TIMEOUT)",
                self.title(),
                waiting.call.operation,
                self.plane.names.many(late)
            );
            Error::blaming(ErrorKind::Timeout, late, message)
        })
    }

    /// Whether no member on another host has answered, and this host has a minority of the members.
    fn is_cut_off(&self, answers: &Answers) -> bool {
        let beside = self.peers.same_host_as(self.me);
        let remote =
            answers.iter().filter(|(member, _)| beside.get(**member as usize) == Some(&false));
        is_outnumbered(answers.len() - remote.clone().count(), answers.len())
            && remote.into_iter().all(|(_, answer)| answer.is_none())
    }

    fn title(&self) -> String {
        format!("call {} of group {}", self.sequence, self.group)
    }

    fn members(&self) -> Vec<Member> {
        self.plane.engine().members(self.group).to_vec()
    }

    /// Asks `members`, and for a short while keeps asking those that have not made the call yet.
    async fn gather(&self, members: Vec<Member>) -> Answers {
        let deadline = Instant::now() + self.plane.round_trip.stretch(GATHER_LIMIT);
        let mut answers = self.ask(members).await;
        loop {
            let absent = answers
                .iter()
                .filter(|(_, answer)| answer.as_ref().is_some_and(|answer| !answer.made));
            let absent: Vec<_> = absent.map(|(&member, _)| member).collect();
            if absent.is_empty() || Instant::now() >= deadline {
                return answers;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
            answers.extend(self.ask(absent).await);
        }
    }

    async fn ask(&self, members: Vec<Member>) -> Answers {
        let ask = async |member| {
            if member == self.me {
                return (member, Some(describe(&self.plane, self.group, self.sequence)));
            }
            let id = CallId { group: self.group.0, sequence: self.sequence };
            let call =
                async { SchedulerClient::new(self.peers.connection(member)?).describe(id).await };
            let answer = self.plane.round_trip.within(ANSWER_LIMIT, call).await;
            (member, answer.and_then(Result::ok).map(tonic::Response::into_inner))
        };
        futures_util::stream::iter(members)
            .map(ask)
            .buffer_unordered(QUESTIONS_AT_ONCE)
            .collect()
            .await
    }

    /// A mismatch that the call will not report by itself. A vote does, unless a rank dropped the
    /// group.
    fn fatal_mismatch(&self, waiting: &StalledCall, answers: &Answers) -> Option<Error> {
        let dropped = answers.values().flatten().any(|answer| answer.fields == [DROPPED]);
        self.mismatch(answers).filter(|_| dropped || !waiting.votes)
    }

    /// The first field in which the members that have made the call differ.
    fn mismatch(&self, answers: &Answers) -> Option<Error> {
        let known = answers
            .iter()
            .filter_map(|(&member, answer)| Some((member, answer.as_ref()?.fields.clone())));
        allrail_engine::mismatch(
            &self.plane.names,
            self.group,
            self.sequence,
            &known.collect::<Vec<_>>(),
        )
    }
}
