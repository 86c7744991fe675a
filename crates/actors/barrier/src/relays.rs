//! Who passes which arrivals on to whom. This is Bruck's all-gather.
//!
//! With a radix of 16, each rank tells the next 15 of its own arrival. Once it knows of the 15 before
//! it, it tells every 16th rank of those 16 arrivals, then every 256th of 256, and so on. A rank thus
//! hears of each arrival once, and sends 33 messages in a group of 1,024. In a group of up to 16, every
//! rank simply tells every other.

/// One message, which every rank sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    /// How many ranks ahead of the sender the receiver is.
    pub distance: usize,
    /// How many arrivals it carries: the sender's, and those of the ranks just before it.
    pub arrivals: usize,
}

/// The hops of a group of `size`, nearest first.
pub fn hops(size: usize, radix: usize) -> Vec<Hop> {
    let strides = std::iter::successors(Some(1), |stride| Some(stride * radix));
    let level = |stride: usize| {
        let distances =
            (1..radix).map(move |step| step * stride).filter(move |&distance| distance < size);
        distances.map(move |distance| Hop { distance, arrivals: stride.min(size - distance) })
    };
    strides.take_while(|&stride| stride < size).flat_map(level).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rank_hears_of_every_other_once() {
        for (size, radix) in (1..300).flat_map(|size| [2, 3, 16].map(|radix| (size, radix))) {
            let hops = super::hops(size, radix);
            let heard = hops.iter().flat_map(|hop| hop.distance..hop.distance + hop.arrivals);
            assert!(heard.eq(1..size));
            // What a hop carries has come by nearer hops, so no two ranks wait for each other.
            assert!(hops.iter().all(|hop| hop.arrivals <= hop.distance));
        }
    }
}
