//! The side of each call on the ranks other than 0.

use crate::leader::CallResult;
use crate::local::{LocalShards, Shards};
use crate::{Key, StoreGroup};
use allrail_orders::OrderReceiver;
use allrail_proto::store_call::Kind;
use allrail_proto::store_order::Body;
use allrail_proto::{StoreCall, StoreReply};
use allrail_types::{Error, ErrorKind, Result};

/// What a rank is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum RankActivity<'a> {
    Opening,
    Calling(&'a StoreCall),
    Serving,
}

/// Carries out the orders of one call. The outer error ends the store.
pub fn follow(
    group: &dyn StoreGroup,
    local: &mut LocalShards,
    receiver: &OrderReceiver,
    activity: RankActivity,
    callbacks: &mut dyn Shards,
) -> Result<Result<CallResult>> {
    let leader = group.members()[0];
    let serving = activity == RankActivity::Serving;
    let mut keys = Vec::new();
    let mut timeout = group.timeout().filter(|_| !serving);
    loop {
        let order = receiver.next(leader, |member| group.check(member), timeout)?;
        // After the first order, wait twice as long: rank 0 knows better who is late, so it should
        // time out first.
        timeout = timeout.and(group.timeout()).map(|timeout| timeout.saturating_mul(2));
        let reply = match (&order.body, activity) {
            (Some(Body::End(fault)), _) => return Err(fault.into()),
            (Some(Body::Call(first)), RankActivity::Calling(own))
                if (first.kind, &first.key, &first.shorter)
                    != (own.kind, &own.key, &own.shorter) =>
            {
                let me = group.members()[group.rank()];
                let names = &group.order_service().names;
                let message = format!(
                    "{} wants to {}, but {} to {}",
                    names.one(me),
                    describe(own),
                    names.one(leader),
                    describe(first)
                );
                let fault = Some((&Error::blaming(ErrorKind::Mismatch, &[me], message)).into());
                StoreReply { fault, ..StoreReply::default() }
            }
            _ => local.perform(&order, callbacks),
        };
        receiver.answer(order.number, StoreReply { serving, ..reply });
        match order.body {
            Some(Body::Keys(page)) if !serving => {
                keys.extend(page.keys.iter().map(|key| Key::decode(key)))
            }
            Some(Body::Outcome(outcome)) => {
                let answer = CallResult { found: outcome.found, keys };
                return Ok(outcome.fault.map_or(Ok(answer), |fault| Err((&fault).into())));
            }
            _ => {}
        }
    }
}

/// Describes a call for an error message.
pub fn describe(call: &StoreCall) -> String {
    let [key, shorter] = [&call.key, &call.shorter].map(|key| Key::decode(key));
    match call.kind() {
        Kind::Put => format!("put {key}"),
        Kind::Get => format!("get {key}"),
        Kind::Truncate if key == shorter => format!("truncate {key}"),
        Kind::Truncate => format!("truncate {key} to {shorter}"),
        Kind::Delete => format!("delete {key}"),
        Kind::Lookup => format!("look up {key}"),
        Kind::List => "list the records".into(),
        Kind::Unspecified => format!("give up its call for {key}"),
    }
}
