//! Assigns ranks when each process hosts several peers and knows only their ids.

use crate::admission::{Refusal, check_name};
use allrail_proto::Roll;
use allrail_types::MAX_WORLD_SIZE;
use std::collections::HashSet;
use tokio::sync::oneshot;

/// The requests of the processes that have called so far, each with the sender for its answer.
#[derive(Default)]
pub struct RankAssigner(Vec<(Roll, oneshot::Sender<Vec<u64>>)>);

impl RankAssigner {
    /// Adds a request. Once all have come, each gets every id in rank order. Processes are sorted
    /// by their first id and keep their own order of peers, so arrival order does not matter.
    pub fn add(&mut self, request: Roll) -> Result<oneshot::Receiver<Vec<u64>>, Refusal> {
        let refuse = |reason| Err(Refusal::Final(reason));
        // A process may call again before the coordinator sees its earlier connection break.
        self.0.retain(|(other, waiter)| !waiter.is_closed() && other.caller != request.caller);
        if request.nodes == 0 || request.ids.is_empty() {
            return refuse("a job needs at least one node, and a node at least one peer id".into());
        }
        if let Some((first, _)) = self.0.first() {
            check_name(&request.job_name, &first.job_name)?;
            if first.nodes != request.nodes {
                return refuse(format!(
                    "it counts {} nodes, but this job has {}",
                    request.nodes, first.nodes
                ));
            }
        }
        let mut ids: HashSet<_> = self.0.iter().flat_map(|(other, _)| &other.ids).collect();
        if let Some(id) = request.ids.iter().find(|id| !ids.insert(id)) {
            return refuse(format!("the peer id {id} was given twice"));
        }
        if ids.len() > MAX_WORLD_SIZE as usize {
            return refuse(format!("a job has at most {MAX_WORLD_SIZE} ranks"));
        }
        let nodes = request.nodes as usize;
        let (waiter, answer) = oneshot::channel();
        self.0.push((request, waiter));
        if self.0.len() == nodes {
            self.0.sort_by_key(|(request, _)| request.ids[0]);
            let all: Vec<_> =
                self.0.iter().flat_map(|(request, _)| request.ids.iter().copied()).collect();
            self.0.drain(..).for_each(|(_, waiter)| drop(waiter.send(all.clone())));
        }
        Ok(answer)
    }

    /// Says which processes have called, for the timeout error.
    pub fn describe_arrivals(&self) -> String {
        let mut firsts: Vec<_> = self.0.iter().map(|(request, _)| request.ids[0]).collect();
        firsts.sort_unstable();
        format!("only {} came, whose first peer ids are {firsts:?}", firsts.len())
    }
}
