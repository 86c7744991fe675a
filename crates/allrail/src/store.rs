//! Opening a shard store, and what that needs of a group.

use crate::{Group, Offer, Store};
use allrail_group::RawGroup;
use allrail_orders::OrderService;
use allrail_startup::announce;
use allrail_store::StoreGroup;
use allrail_types::{Member, Result};
use std::time::Duration;

impl Group {
    /// Opens the [`Store`] that this group's ranks keep together. Every rank must call it.
    ///
    /// The ranks' offers must match each other, and what their directories hold. Otherwise nothing
    /// is changed, and every rank gets a [`Refused`](crate::ErrorKind::Refused) error that says who
    /// declined and why.
    pub fn open_store(&self, offer: &Offer) -> Result<Store> {
        allrail_store::open(Box::new(GroupOfStore(self.0.clone())), offer)
    }

    /// Opens a [`Store`] for this rank alone, whose calls need no other rank. It can use the same
    /// directory as a shared store, and has a budget of its own.
    pub fn open_local_store(&self, offer: &Offer) -> Result<Store> {
        allrail_store::open_local(Box::new(GroupOfStore(self.0.clone())), offer)
    }
}

struct GroupOfStore(RawGroup);

impl StoreGroup for GroupOfStore {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn members(&self) -> &[Member] {
        self.0.members()
    }

    fn order_service(&self) -> &OrderService {
        &self.0.actors().order_service
    }

    fn exchange(&self, record: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.0.agree("allrail.store").exchange(record)
    }

    fn check(&self, member: Member) -> Result<()> {
        self.0.check_epoch()?;
        if self.0.data_plane().has_left(member) {
            Err(self.0.data_plane().names.left(member, "the store"))
        } else {
            Ok(())
        }
    }

    fn timeout(&self) -> Option<Duration> {
        self.0.options.timeout.or_else(|| self.0.data_plane().timeout())
    }

    fn report(&self, line: &str) {
        announce(self.0.actors().progress, self.0.rank(), line);
    }
}
