//! Searches in a graph of sites or of hosts.

use allrail_types::mix;
use std::cmp::Reverse;
use std::collections::VecDeque;

/// How many steps a search for a tour may take. It is far more than any real cabling needs.
const TOUR_STEPS: usize = 200_000;

/// For each node, its neighbours in ascending order, each with the edge's width: its number of links.
pub struct Graph(pub Vec<Vec<(u32, u32)>>);

impl Graph {
    /// Takes each edge once or more, in either direction, and keeps its greatest width.
    pub fn new(nodes: usize, edges: impl Iterator<Item = (u32, u32, u32)>) -> Self {
        let mut all = vec![Vec::new(); nodes];
        for (a, b, width) in edges.filter(|&(a, b, width)| a != b && width > 0) {
            all[a as usize].push((b, width));
            all[b as usize].push((a, width));
        }
        for neighbours in &mut all {
            neighbours.sort_by_key(|&(node, width)| (node, Reverse(width)));
            neighbours.dedup_by_key(|&mut (node, _)| node);
        }
        Self(all)
    }

    pub fn len(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn edges(&self) -> impl Iterator<Item = (u32, u32, u32)> {
        (0..).zip(&self.0).flat_map(|(a, all)| all.iter().map(move |&(b, width)| (a, b, width)))
    }

    /// The number of links between two nodes, which is zero unless they are neighbours.
    pub fn width(&self, a: u32, b: u32) -> u32 {
        let all = &self.0[a as usize];
        all.binary_search_by_key(&b, |&(node, _)| node).map_or(0, |index| all[index].1)
    }

    /// The pairs of nodes that are not neighbours.
    pub fn non_edges(&self) -> impl Iterator<Item = (u32, u32)> {
        let lacks = |&a: &u32| self.0[a as usize].len() + 1 < self.0.len();
        let pairs =
            (0..self.len()).filter(lacks).flat_map(|a| (a + 1..self.len()).map(move |b| (a, b)));
        pairs.filter(|&(a, b)| self.width(a, b) == 0)
    }

    /// A breadth-first search from `start` over `open` edges, which ends at `goal`. Returns the predecessor
    /// and the distance of each node that it reaches. `salt` decides between paths of equal length.
    pub fn search(
        &self,
        start: u32,
        goal: Option<u32>,
        salt: u64,
        open: impl Fn(u32, u32) -> bool,
    ) -> Vec<Option<(u32, u32)>> {
        let mut found = vec![None; self.0.len()];
        found[start as usize] = Some((start, 0));
        let mut queue = VecDeque::from([(start, 0)]);
        while let Some((node, distance)) = queue.pop_front()
            && goal.is_none_or(|goal| found[goal as usize].is_none())
        {
            let all = &self.0[node as usize];
            let (before, after) = all.split_at(mix(salt, node.into()) as usize % all.len().max(1));
            for &(next, _) in after.iter().chain(before) {
                if found[next as usize].is_none() && open(node.min(next), node.max(next)) {
                    found[next as usize] = Some((node, distance + 1));
                    queue.push_back((next, distance + 1));
                }
            }
        }
        found
    }

    /// A shortest path over `open` edges, both ends included.
    pub fn shortest_path(
        &self,
        from: u32,
        to: u32,
        salt: u64,
        open: impl Fn(u32, u32) -> bool,
    ) -> Option<Vec<u32>> {
        let found = self.search(to, Some(from), salt, open);
        found[from as usize]?;
        let next = |&node: &u32| found[node as usize].filter(|_| node != to).map(|step| step.0);
        Some(std::iter::successors(Some(from), next).collect())
    }

    /// A Hamiltonian path, or a Hamiltonian cycle if `closed`. The search prefers wider edges, and
    /// then lower node numbers.
    pub fn tour(&self, closed: bool) -> Option<Vec<u32>> {
        let choices = |node: u32| {
            let mut all = self.0[node as usize].clone();
            all.sort_by_key(|&(next, width)| (width, Reverse(next)));
            all.into_iter().map(|(next, _)| next).collect::<Vec<_>>()
        };
        let total = |&node: &u32| self.0[node as usize].iter().map(|edge| edge.1).sum::<u32>();
        let start = if closed { 0 } else { (0..self.len()).min_by_key(total)? };
        let mut order = vec![start];
        let mut untried = vec![choices(start)];
        let mut taken = vec![false; self.0.len()];
        taken[start as usize] = true;
        for _ in 0..TOUR_STEPS {
            let last = *order.last()?;
            if order.len() == self.0.len()
                && (!closed || last == start || self.width(last, start) > 0)
            {
                return Some(order);
            }
            let options = untried.last_mut()?;
            match std::iter::from_fn(|| options.pop()).find(|&next| !taken[next as usize]) {
                Some(next) => {
                    taken[next as usize] = true;
                    order.push(next);
                    untried.push(choices(next));
                }
                None => {
                    taken[last as usize] = false;
                    order.pop();
                    untried.pop();
                }
            }
        }
        None
    }
}
