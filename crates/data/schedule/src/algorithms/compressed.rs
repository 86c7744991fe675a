//! All-reduce and reduce-scatter whose blocks are compressed between hosts.
//!
//! Each host adds up its own inputs, and sends the total straight to the block's owner. The owner adds
//! the totals, and in an all-reduce sends the result straight back. So no value is compressed more
//! than twice, as it would be at every step of a ring or a tree.

use super::{Subgroup, Writer, forward};
use crate::builder::Operand;
use crate::{Hosts, Pattern, Region};
use allrail_types::Rank;
use std::sync::Arc;

impl Writer<'_> {
    pub(super) fn compressed(&mut self) {
        let spec = self.spec;
        let hosts = spec.hosts.clone().unwrap_or_else(|| Arc::new(Hosts::new(0..spec.ranks)));
        for (block, owner) in (0..).zip(spec.owners()) {
            let own = self.input.part(block, 1);
            if spec.pattern == Pattern::AllReduce {
                self.all_reduce_block(&hosts, owner, own, self.output.part(block, 1));
            } else {
                let result = (owner == self.all.me).then(|| self.own_block(self.output));
                if let (Some(totals), Some(result)) =
                    (self.totals(&hosts, owner, own, result), result)
                {
                    self.builder.transcode(&totals, result);
                }
            }
        }
    }

    fn all_reduce_block(&mut self, hosts: &Hosts, owner: Rank, own: Region, result: Region) {
        let me = self.all.me;
        let totals = self.totals(hosts, owner, own, Some(result));
        let (host, local_rank) = hosts.locations[me as usize];
        let leaders = hosts.leaders(hosts.locations[owner as usize].1);
        let leader = leaders[host as usize];
        if leader == me {
            let region = self.builder.compressed(own);
            match totals {
                Some(totals) => {
                    self.builder.transcode(&totals, region);
                    // Each owner starts with the next host, so that they do not all send to one at once.
                    let others = leaders.iter().cycle().skip(host as usize + 1);
                    others.take(leaders.len() - 1).for_each(|&to| self.builder.send(to, region));
                }
                None => self.builder.receive(owner, region),
            }
            // The owner decompresses its own result too, so that all ranks get the same bits.
            self.builder.transcode(&[Operand { region, inputs: self.spec.ranks }], result);
        }
        let within = Subgroup::new(&hosts.ranks[host as usize], local_rank)
            .node(self.spec.levels[0], hosts.locations[leader as usize].1);
        forward::spread(&mut self.builder, &within, result);
    }

    /// Brings every host's total of a block to `owner`, and returns them there. `spare` may be used
    /// as working space.
    fn totals(
        &mut self,
        hosts: &Hosts,
        owner: Rank,
        own: Region,
        spare: Option<Region>,
    ) -> Option<Vec<Operand>> {
        let me = self.all.me;
        let local_rank = hosts.locations[owner as usize].1;
        let leaders = hosts.leaders(local_rank);
        let host = hosts.locations[me as usize].0 as usize;
        let adds = leaders[host] == me && hosts.ranks[host].len() > 1;
        let into = if adds { Some(self.builder.partial(own, spare)) } else { spare };
        let total = self.reduce_within(hosts, local_rank, own, into)?;
        if owner != me {
            let compressed = self.builder.compressed(own);
            self.builder.transcode(&[total], compressed);
            self.builder.send(owner, compressed);
            return None;
        }
        let total_of = |(&leader, ranks): (&Rank, &Vec<Rank>)| {
            if leader == me {
                return total;
            }
            let region = self.builder.compressed(own);
            self.builder.receive(leader, region);
            Operand { region, inputs: ranks.len() as u32 }
        };
        Some(leaders.iter().zip(&hosts.ranks).map(total_of).collect())
    }
}
