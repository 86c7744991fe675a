//! Asks every rank for its report. This does not depend on the coordinator, or on any one rank.

use allrail_grpc::{MAX_RESPONSE_BYTES, Peers};
use allrail_proto::inspector_client::InspectorClient;
use allrail_proto::{RankReport, ReportRequest};
use futures_util::StreamExt;
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const QUESTIONS_AT_ONCE: usize = 128;

/// Returns each rank's report. A rank's entry is `None` if `request` gives nothing for it, or if it
/// does not answer.
pub async fn gather(
    peers: &Peers,
    request: impl Fn(u32) -> Option<ReportRequest>,
) -> Vec<Option<RankReport>> {
    let ask = async |rank| {
        let request = request(rank)?;
        let connection = peers.connection(rank).ok()?;
        let mut client =
            InspectorClient::new(connection).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let round_trip = peers.round_trip();
        let report =
            round_trip.within(ANSWER_LIMIT, client.report(request)).await?.ok()?.into_inner();
        // A caller from outside the job learns from the nearest rank how long the others may take.
        let reported = Duration::try_from_secs_f64(report.round_trip_seconds).unwrap_or_default();
        round_trip.set(round_trip.get().max(reported));
        Some(report)
    };
    futures_util::stream::iter(0..peers.contacts().len() as u32)
        .map(ask)
        .buffered(QUESTIONS_AT_ONCE)
        .collect()
        .await
}
