//! Opens a store from the ranks' offers. Nothing is written until all ranks agree.

use crate::directory::{Directory, Identity};
use crate::index::Index;
use crate::leader::Leader;
use crate::local::LocalShards;
use crate::shard::{is_confirmed, owner};
use crate::store::Role;
use crate::{Store, StoreGroup, reworded};
use allrail_proto::StoreOffer;
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};
use prost::Message;
use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;
use twox_hash::XxHash3_64;

/// The most bytes in the name of a model or format. A reason to decline is cut to this length.
const MAX_TEXT_BYTES: usize = 4096;
/// A refusal gives the reasons of this many ranks.
const MAX_REASONS: usize = 8;

/// One rank's arguments for opening a [`Store`].
#[derive(Clone, Debug)]
pub struct Offer {
    directory: PathBuf,
    budget: u64,
    model: String,
    format: String,
    objection: Option<String>,
}

impl Offer {
    /// A `directory` that no other rank uses, and how many bytes of shards may be kept there.
    pub fn new(directory: impl Into<PathBuf>, budget: u64) -> Self {
        let directory = directory.into();
        Self { directory, budget, model: String::new(), format: String::new(), objection: None }
    }

    /// The model that the records belong to. It must be the same on all ranks and at every opening.
    #[must_use]
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: model.into(), ..self }
    }

    /// How a shard's bytes are laid out. It must be the same on all ranks and at every opening.
    #[must_use]
    pub fn format(self, format: impl Into<String>) -> Self {
        Self { format: format.into(), ..self }
    }

    /// Makes opening the shared store fail on every rank, with this reason.
    #[must_use]
    pub fn decline(self, reason: impl Into<String>) -> Self {
        Self { objection: Some(reason.into()), ..self }
    }

    fn identity(&self, group: &dyn StoreGroup) -> Identity {
        let model = self.model.clone();
        let format = self.format.clone();
        Identity { model, format, rank: group.rank(), world_size: group.members().len() }
    }
}

/// Opens the store that all ranks of `group` share.
pub fn open(group: Box<dyn StoreGroup>, offer: &Offer) -> Result<Store> {
    let members = group.members().to_vec();
    let rank = group.rank();
    open_in(group, offer, "pool", members, rank).map_err(cannot_open)
}

/// Opens a store that only this rank uses. Each model, format, rank and size has its own folder.
pub fn open_local(group: Box<dyn StoreGroup>, offer: &Offer) -> Result<Store> {
    let Identity { model, format, rank, world_size } = offer.identity(&*group);
    let text = format!("{rank} {world_size} {} {model}{format}", model.len());
    let name = format!("local-{:016x}", XxHash3_64::oneshot(text.as_bytes()));
    let members = vec![group.members()[rank]];
    let offer = Offer { objection: None, ..offer.clone() };
    open_in(group, &offer, &name, members, 0).map_err(cannot_open)
}

fn cannot_open(error: Error) -> Error {
    reworded(&error, format!("cannot open the store: {error}"))
}

/// What a rank has found in its directory.
struct Contents {
    index: Option<Index>,
    shards: Vec<u64>,
    directory: Directory,
}

fn open_in(
    group: Box<dyn StoreGroup>,
    offer: &Offer,
    folder: &str,
    members: Vec<Member>,
    rank: usize,
) -> Result<Store> {
    let start = Instant::now();
    let names = group.order_service().names.clone();
    let fresh = u64::from_le_bytes(allrail_wire::random()?) | 1;
    let exchange = |mut own: StoreOffer| {
        own.objection
            .iter_mut()
            .for_each(|text| text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES)));
        let all = if members.len() == 1 {
            vec![own.encode_to_vec()]
        } else {
            group.exchange(own.encode_to_vec())?
        };
        let read = |bytes: &Vec<u8>| {
            let objection = Some("its offer cannot be read".into());
            StoreOffer::decode(&bytes[..])
                .unwrap_or(StoreOffer { objection, ..StoreOffer::default() })
        };
        let all: Vec<_> = all.iter().map(read).collect();
        refuse(&names, &members, all.iter().map(|offer| offer.objection.clone())).map(|()| all)
    };
    let objection = |cause: String| StoreOffer { objection: Some(cause), ..StoreOffer::default() };
    let within = |cause| format!("in {}, {cause}", offer.directory.display());

    let contents = check(offer)
        .and_then(|()| inspect(offer, folder, offer.identity(&*group), rank).map_err(within));
    let offers = exchange(contents.as_ref().map_or_else(
        |cause| objection(cause.clone()),
        |own| {
            StoreOffer {
                objection: None,
                model: offer.model.clone(),
                format: offer.format.clone(),
                budget: offer.budget,
                store: own.directory.store,
                highest_shard: own.shards.last().map_or(0, |&id| {
                    let is_kept =
                        File::open(own.directory.shard(id)).is_ok_and(|file| is_confirmed(&file));
                    id.saturating_add(is_kept.into())
                }),
                highest_record: (own.index.as_ref().map(|index| index.totals))
                    .filter(|totals| totals.store == own.directory.store)
                    .map(|totals| totals.highest),
                directory: offer.directory.display().to_string(),
                fresh,
            }
        },
    ))?;
    let id = choose_store_id(&names, &members, &offers)?;
    let channel = offers[0].fresh;
    let capacity = offers.iter().map(|offer| offer.budget).min().unwrap_or_default();

    let prepared = contents.and_then(|own| prepare(own, id, rank).map_err(within));
    let receiver = (rank > 0).then(|| group.order_service().receiver(channel));
    exchange(prepared.as_ref().err().cloned().map(objection).unwrap_or_default())?;
    let Contents { directory, index, shards } = prepared.map_err(Error::invalid)?;
    let local = LocalShards::new(directory, members[rank], names.clone(), shards);
    let ranks = members.len();
    let leader =
        |index| Role::Leader(Box::new(Leader::new(index, capacity, members, names, channel)));
    let role = index.map(leader).or(receiver.map(Role::Follower)).expect("rank 0 has an index");
    let (store, counts) = Store::open(role, local, group, capacity)?;
    if let Some([whole, damaged, used]) = counts {
        let place =
            if folder == "pool" { format!("on each of {ranks} ranks") } else { "locally".into() };
        let damaged = if damaged > 0 { format!(" and {damaged} damaged") } else { String::new() };
        let [used, capacity] = [used, capacity].map(|bytes| bytes as f64 / f64::from(1 << 20));
        let took = start.elapsed();
        store.report(&format!(
            "store: {whole} records{damaged}, {used:.1} of {capacity:.1} MiB {place}, in {took:.1?}"
        ));
    }
    Ok(store)
}

fn check(offer: &Offer) -> Result<(), String> {
    Err(match &offer.objection {
        Some(reason) => reason.clone(),
        None if offer.budget == 0 => "its budget is zero".into(),
        None if offer.model.len().max(offer.format.len()) > MAX_TEXT_BYTES => {
            format!("its model or format has more than {MAX_TEXT_BYTES} bytes")
        }
        None => return Ok(()),
    })
}

type Problem = Box<dyn std::error::Error>;

fn inspect(
    offer: &Offer,
    folder: &str,
    identity: Identity,
    rank: usize,
) -> Result<Contents, Problem> {
    let directory = Directory::open(&offer.directory, folder, identity)?;
    let has_index = rank == 0 && directory.index().try_exists()?;
    let index = has_index.then(|| Index::open(&directory.index())).transpose();
    let index = index.map_err(|cause| format!("the index cannot be opened: {cause}"))?;
    let shards = directory.ids()?;
    // Refuse only if the first and last shard agree: a single stray file costs only its record.
    let owners =
        [shards.first(), shards.last()].map(|id| owner(&File::open(directory.shard(*id?)).ok()?));
    if let [Some(first), Some(last)] = owners
        && first == last
        && first != directory.rank()
    {
        return Err(format!("the folder {folder}/shards is that of rank {first}").into());
    }
    Ok(Contents { shards, directory, index })
}

/// Checks that the offers belong to one store, and returns its id.
fn choose_store_id(names: &MemberNames, members: &[Member], offers: &[StoreOffer]) -> Result<u64> {
    let phrase = |offer: &StoreOffer| {
        format!("offered the model {:?} and the format {:?}", offer.model, offer.format)
    };
    let mut said: Vec<_> = members.iter().copied().zip(offers.iter().map(phrase)).collect();
    said.sort_unstable();
    if let Some((odd, text)) =
        names.differences(said.iter().map(|(member, phrase)| (*member, phrase.as_str())))
    {
        return Err(Error::blaming(ErrorKind::Refused, &odd, text));
    }
    let first = &offers[0];
    // With no shards there is nothing to lose, as after a kill during the first opening.
    if offers.iter().all(|offer| offer.highest_shard == 0) {
        let is_whole = first.store != 0 && offers.iter().all(|offer| offer.store == first.store);
        return Ok(if is_whole { first.store } else { first.fresh });
    }
    let ids = offers.iter().filter(|offer| offer.highest_shard > 0).map(|offer| offer.store);
    let mut counts = std::collections::HashMap::<_, usize>::new();
    ids.clone().for_each(|id| *counts.entry(id).or_default() += 1);
    let common = ids.rev().max_by_key(|id| counts[id]);
    let problem = |StoreOffer { store, directory, .. }: &StoreOffer| match store {
        0 => Some(format!("{directory} lacks its part of the store")),
        _ => (Some(*store) != common).then(|| format!("{directory} is part of another store")),
    };
    refuse(names, members, offers.iter().map(problem))?;
    // Only the one put that was under way can have left a shard that the index has never known.
    let known = first.highest_record.map_or(0, |highest| highest.saturating_add(1));
    let is_stale = offers.iter().any(|offer| offer.highest_shard > known);
    let stale = format!(
        "the index in {} is missing, another store's, or older than the shards",
        first.directory
    );
    refuse(names, members, [is_stale.then_some(stale)].into_iter())?;
    Ok(first.store)
}

fn refuse(
    names: &MemberNames,
    members: &[Member],
    reasons: impl Iterator<Item = Option<String>>,
) -> Result<()> {
    let given = members.iter().zip(reasons).filter_map(|(&member, reason)| Some((member, reason?)));
    let (ranks, reasons): (Vec<_>, Vec<_>) = given
        .map(|(member, reason)| (member, format!("{} declined: {reason}", names.one(member))))
        .unzip();
    let mut message = reasons[..ranks.len().min(MAX_REASONS)].join("; ");
    if ranks.len() > MAX_REASONS {
        message += &format!("; and {} more", ranks.len() - MAX_REASONS);
    }
    if ranks.is_empty() { Ok(()) } else { Err(Error::blaming(ErrorKind::Refused, &ranks, message)) }
}

fn prepare(mut own: Contents, id: u64, rank: usize) -> Result<Contents, Problem> {
    own.directory.assign_to(id)?;
    if rank == 0 && own.index.as_ref().is_none_or(|index| index.totals.store != id) {
        let path = own.directory.index();
        let draft = own.directory.index().with_extension("draft");
        Index::create(&draft, id)?;
        own.directory.publish(&draft, &path)?;
        own.index = Some(Index::open(&path)?);
    }
    Ok(own)
}
