//! What the survivors of a fixed job ask of the membership actor, to go on without the others.

use crate::actor::{ANSWER_LIMIT, Membership, NOTICES_AT_ONCE};
use actix::prelude::*;
use allrail_actor::Regroup;
use allrail_grpc::is_gone;
use allrail_proto::Empty;
use allrail_proto::membership_client::MembershipClient;
use allrail_types::Member;
use futures_util::StreamExt;

/// Leaves the coordinator, and ignores all faults and news until [`Shrink`].
#[derive(Message)]
#[rtype(result = "()")]
pub struct Suspend;

/// Begins an epoch without some ranks and without a coordinator, even if the job had failed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Shrink(pub Regroup);

/// Pings these members, and returns the first whose process has ended.
#[derive(Message)]
#[rtype(result = "Option<Member>")]
pub struct FindEnded(pub Vec<Member>);

impl Handler<Suspend> for Membership {
    type Result = ();

    fn handle(&mut self, _: Suspend, context: &mut Context<Self>) {
        self.step(context, |state, _| state.suspend());
    }
}

impl Handler<Shrink> for Membership {
    type Result = ();

    fn handle(&mut self, Shrink(regroup): Shrink, context: &mut Context<Self>) {
        self.shrunk_in = regroup.epoch;
        self.failure = None;
        self.has_ended.send_replace(false);
        self.step(context, |state, now| state.shrink(regroup, now));
    }
}

impl Handler<FindEnded> for Membership {
    type Result = ResponseFuture<Option<Member>>;

    fn handle(&mut self, FindEnded(members): FindEnded, _: &mut Context<Self>) -> Self::Result {
        let peers = self.wiring.peers.clone();
        Box::pin(async move {
            let if_ended = async |member| {
                let ping =
                    async { MembershipClient::new(peers.connection(member)?).ping(Empty {}).await };
                let status = peers.round_trip().within(ANSWER_LIMIT, ping).await?.err()?;
                is_gone(&status).then_some(member)
            };
            let answers =
                futures_util::stream::iter(members).map(if_ended).buffered(NOTICES_AT_ONCE);
            answers.collect::<Vec<_>>().await.into_iter().flatten().next()
        })
    }
}
