//! Processes that hold several ranks, and know only their own peers' ids.

use allrail::{Communicator, ErrorKind, Op, Progress, Result, Settings};
use allrail_integration::{TEST_TIMEOUT, own_address};
use std::time::Duration;

/// Joins each list as one node, all at once.
fn join(nodes: usize, lists: &[&[u64]], timeout: Duration) -> Vec<Result<Vec<Communicator>>> {
    let settings = &Settings::new()
        .coordinator(own_address())
        .startup_timeout(timeout)
        .progress(Progress::Off);
    std::thread::scope(|scope| {
        let threads: Vec<_> = lists
            .iter()
            .map(|ids| {
                scope.spawn(move || Communicator::connect_node(settings.clone(), nodes, ids))
            })
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_coordinator_numbers_the_ranks_and_a_mean_divides_by_them() {
    let nodes = join(3, &[&[70, 71, 5], &[10], &[40, 41]], TEST_TIMEOUT);
    let ranks: Vec<_> = nodes.into_iter().flat_map(Result::unwrap).collect();
    assert!(
        ranks
            .iter()
            .map(|world| (world.rank(), world.size()))
            .eq([3, 4, 5, 0, 1, 2].map(|rank| (rank, 6)))
    );
    let means: Vec<_> = ranks
        .iter()
        .map(|world| world.queue().all_reduce([world.rank() as f64], Op::Mean).unwrap())
        .collect();
    means.into_iter().for_each(|mean| assert_eq!(mean.wait().unwrap(), [2.5]));
    assert_eq!(ranks[0].rank_of(41), Ok(2));
    assert_eq!(ranks[0].rank_of(3).unwrap_err().to_string(), "no peer of this job has the id 3");
    std::thread::scope(|scope| {
        ranks.into_iter().for_each(|world| drop(scope.spawn(|| world.close().unwrap())))
    });
}

#[test]
fn bad_lists_are_refused_and_a_timeout_counts_who_came() {
    let error = |nodes, ids: &[u64], timeout| join(nodes, &[ids], timeout).remove(0).unwrap_err();
    assert_eq!(error(1, &[], TEST_TIMEOUT).kind(), ErrorKind::Invalid);
    assert!(
        error(1, &[4, 4], TEST_TIMEOUT)
            .to_string()
            .ends_with("refused this process: the peer id 4 was given twice")
    );
    assert!(error(2, &[4], Duration::from_secs(1)).to_string().ends_with(
        "of 2 nodes, only 1 came, whose first peer ids are [4] (ALLRAIL_STARTUP_TIMEOUT)"
    ));
}
