//! Carries a shard store's orders from rank 0 to the other ranks' programs, and their replies back.

use allrail_actor::Clock;
use allrail_grpc::{Peers, is_gone};
use allrail_proto::store_client::StoreClient;
use allrail_proto::store_order::Body;
use allrail_proto::store_server::{self, StoreServer};
use allrail_proto::{StoreOrder, StoreReply};
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};
use dashmap::DashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Condvar, Mutex};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tonic::{Code, Request, Response, Status};

/// Two keys of the greatest length, and room to spare.
const MAX_ORDER_BYTES: usize = 9 << 20;

/// Sends and receives one member's orders. It has a mailbox for each store in which the member is
/// not rank 0.
#[derive(Clone)]
pub struct OrderService {
    queues: Arc<DashMap<u64, Arc<OrderQueue>>>,
    peers: Arc<Peers>,
    /// What messages call the members.
    pub names: MemberNames,
    runtime: Handle,
}

/// Holds a single order, since rank 0 waits for each reply before it sends the next.
#[derive(Default)]
struct OrderQueue {
    /// The latest order's number, and that order until it is taken.
    order: Mutex<(u64, Option<StoreOrder>)>,
    order_arrived: Condvar,
    /// The latest reply and its number. The number is `u64::MAX` once the store is closed.
    reply: watch::Sender<(u64, StoreReply)>,
}

/// The gRPC service in front of `order_service`.
pub fn service(order_service: OrderService) -> StoreServer<OrderService> {
    StoreServer::new(order_service).max_decoding_message_size(MAX_ORDER_BYTES)
}

#[tonic::async_trait]
impl store_server::Store for OrderService {
    async fn perform(&self, request: Request<StoreOrder>) -> Result<Response<StoreReply>, Status> {
        let order = request.into_inner();
        let closed = || Status::not_found("the store is closed");
        let queue = self.queues.get(&order.channel).ok_or_else(closed)?.clone();
        let number = order.number;
        let is_end = matches!(order.body, Some(Body::End(_)));
        {
            let mut latest = queue.order.lock();
            if number > latest.0 {
                *latest = (number, Some(order));
                queue.order_arrived.notify_one();
            }
        }
        let mut replies = queue.reply.subscribe();
        let reply =
            replies.wait_for(|reply| is_end || reply.0 >= number).await.map_err(|_| closed())?;
        (is_end || reply.0 == number).then(|| Response::new(reply.1.clone())).ok_or_else(closed)
    }
}

impl OrderService {
    /// A service whose calls to `peers` run on `runtime`.
    pub fn new(peers: Arc<Peers>, names: MemberNames, runtime: Handle) -> Self {
        Self { queues: Arc::default(), peers, names, runtime }
    }

    /// Lengthens a wait that suits a LAN to suit this job's round trip.
    pub fn stretch(&self, wait: Duration) -> Duration {
        self.peers.round_trip().stretch(wait)
    }

    /// Opens the mailbox for the store with this `channel`.
    pub fn receiver(&self, channel: u64) -> OrderReceiver {
        let queue = Arc::new(OrderQueue::default());
        self.queues.insert(channel, queue.clone());
        OrderReceiver { order_service: self.clone(), channel, queue }
    }

    /// Sends each of these members its order, retrying until the result is dropped.
    pub fn dispatch(&self, orders: Vec<(Member, StoreOrder)>) -> PendingOrders {
        let (done, replies) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let missing: BTreeSet<_> = orders.iter().map(|order| order.0).collect();
        let calls = orders.into_iter().map(|(member, order)| deliver(self.clone(), member, order));
        let all = FuturesUnordered::from_iter(calls).take_until(stopped);
        if !missing.is_empty() {
            self.runtime.spawn(all.for_each(move |reply| std::future::ready(_ = done.send(reply))));
        }
        PendingOrders {
            names: self.names.clone(),
            missing,
            replies,
            since: Instant::now(),
            _stop: stop,
        }
    }
}

/// Retries until the member answers. Only the membership actor decides whether it is lost.
async fn deliver(
    OrderService { peers, names, .. }: OrderService,
    member: Member,
    order: StoreOrder,
) -> (Member, Result<StoreReply>) {
    loop {
        let call =
            async { StoreClient::new(peers.connection(member)?).perform(order.clone()).await };
        let (kind, how) = match call.await {
            Ok(reply) => return (member, Ok(reply.into_inner())),
            Err(status) if status.code() == Code::NotFound => {
                (ErrorKind::RankLeft, "has closed the store")
            }
            Err(status) if is_gone(&status) && matches!(order.body, Some(Body::End(_))) => {
                (ErrorKind::RankLeft, "is gone")
            }
            Err(_) => {
                tokio::time::sleep(Clock::TICK).await;
                continue;
            }
        };
        return (member, Err(names.blame(kind, member, how)));
    }
}

/// Orders that are on their way.
pub struct PendingOrders {
    names: MemberNames,
    missing: BTreeSet<Member>,
    replies: mpsc::Receiver<(Member, Result<StoreReply>)>,
    since: Instant,
    _stop: oneshot::Sender<()>,
}

impl PendingOrders {
    /// Waits until each member has replied or left, the job has failed, or `timeout` has passed.
    /// `check` fails if the job has failed or the given member has left.
    pub fn collect(
        mut self,
        check: impl Fn(Member) -> Result<()>,
        timeout: Option<Duration>,
    ) -> Result<BTreeMap<Member, StoreReply>> {
        let mut replies = BTreeMap::new();
        let mut failure = None;
        while !self.missing.is_empty() {
            let news = match self.replies.recv_timeout(Clock::TICK) {
                Ok(reply) => Some(reply),
                Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::closed()),
                Err(_) => self
                    .missing
                    .iter()
                    .find_map(|&member| Some((member, Err(check(member).err()?)))),
            };
            match news {
                Some((member, Ok(reply))) => {
                    self.missing.remove(&member);
                    replies.insert(member, reply);
                }
                Some((member, Err(error))) if error.kind() == ErrorKind::RankLeft => {
                    self.missing.remove(&member);
                    failure.get_or_insert(error);
                }
                Some((_, Err(error))) => return Err(error),
                None => {
                    allrail_actor::interrupted()?;
                    let late = Vec::from_iter(self.missing.iter().copied());
                    check_deadline(&self.names, self.since, timeout, &late)
                        .map_err(|late| failure.take().unwrap_or(late))?;
                }
            }
        }
        failure.map_or(Ok(replies), Err)
    }
}

fn check_deadline(
    names: &MemberNames,
    since: Instant,
    timeout: Option<Duration>,
    late: &[Member],
) -> Result<()> {
    timeout.filter(|&timeout| since.elapsed() >= timeout).map_or(Ok(()), |timeout| {
        let message = format!(
            "timed out after {timeout:?} of waiting for {} (ALLRAIL_TIMEOUT)",
            names.many(late)
        );
        Err(Error::blaming(ErrorKind::Timeout, late, message))
    })
}

/// A rank's end of its mailbox. Dropping it tells rank 0 that this rank has closed the store.
pub struct OrderReceiver {
    order_service: OrderService,
    channel: u64,
    queue: Arc<OrderQueue>,
}

impl OrderReceiver {
    /// Waits for the next order. `check` fails if the job has failed or `leader` has left.
    pub fn next(
        &self,
        leader: Member,
        check: impl Fn(Member) -> Result<()>,
        timeout: Option<Duration>,
    ) -> Result<StoreOrder> {
        let since = Instant::now();
        let mut health = Ok(());
        loop {
            {
                let mut latest = self.queue.order.lock();
                self.queue.order_arrived.wait_while_for(
                    &mut latest,
                    |latest| latest.1.is_none() && health.is_ok(),
                    Clock::TICK,
                );
                // Look once more after a failed check: rank 0 may have left just after this order.
                if let Some(order) = latest.1.take() {
                    return Ok(order);
                }
            }
            health?;
            allrail_actor::interrupted()?;
            health = check(leader).and_then(|()| {
                check_deadline(&self.order_service.names, since, timeout, &[leader])
            });
        }
    }

    /// Replies to the order with this `number`.
    pub fn answer(&self, number: u64, reply: StoreReply) {
        self.queue.reply.send_replace((number, reply));
    }
}

impl Drop for OrderReceiver {
    fn drop(&mut self) {
        self.order_service.queues.remove(&self.channel);
        self.answer(u64::MAX, StoreReply::default());
    }
}
