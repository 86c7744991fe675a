//! Keeps a rank that has left running as a relay, while other ranks' links pass through it.

use allrail_actor::Clock;
use allrail_grpc::{Peers, is_gone};
use allrail_plane::DataPlane;
use allrail_proto::Empty;
use allrail_proto::membership_client::MembershipClient;
use allrail_types::{Member, Timeout};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

/// Returns when this rank is no longer needed as a relay, or after `limit`. A default limit
/// restarts whenever data passes.
pub(crate) async fn keep_relaying(
    dependents: Vec<[Vec<Member>; 2]>,
    data_plane: Arc<DataPlane>,
    peers: Arc<Peers>,
    limit: Timeout,
) {
    let overdue = async {
        let mut idle = Duration::ZERO;
        let mut activity = data_plane.activity();
        while idle < limit.at(data_plane.round_trip.get()) {
            tokio::time::sleep(Clock::TICK).await;
            let has_moved = std::mem::replace(&mut activity, data_plane.activity()) != activity;
            idle =
                if has_moved && !limit.is_explicit { Duration::ZERO } else { idle + Clock::TICK };
        }
    };
    tokio::select! {
        () = until_unneeded(dependents, &data_plane, &peers) => {}
        () = overdue => {}
    }
}

/// Returns when one side of each pair of `dependents` has left, and no link passes through this
/// rank. A rank that has left is not told of departures, so it has to poll.
async fn until_unneeded(dependents: Vec<[Vec<Member>; 2]>, data_plane: &DataPlane, peers: &Peers) {
    let mut gone = HashSet::new();
    for sides in dependents {
        let staying = |side: &[Member], gone: &HashSet<_>| {
            side.iter().copied().find(|member| !gone.contains(member))
        };
        while let (Some(a), Some(b)) = (staying(&sides[0], &gone), staying(&sides[1], &gone)) {
            let answers = tokio::join!(has_left(peers, a), has_left(peers, b));
            gone.extend([answers.0.then_some(a), answers.1.then_some(b)].into_iter().flatten());
            if answers == (false, false) {
                tokio::time::sleep(Clock::TICK).await;
            }
        }
    }
    while data_plane.is_relaying() {
        tokio::time::sleep(Clock::TICK / 5).await;
    }
}

async fn has_left(peers: &Peers, member: Member) -> bool {
    let ping = async { MembershipClient::new(peers.connection(member)?).ping(Empty {}).await };
    ping.await.map_or_else(|status| is_gone(&status), |pong| pong.into_inner().left)
}
