//! Which rank copies what. The ranks and the owner work it out alike.

use std::ops::Range;

use crate::Layout;
use crate::transfer::Way;

/// One shard of some of a job's entries.
pub(in crate::service) struct Assignment {
    pub(in crate::service) shard: usize,
    pub(in crate::service) entries: Range<usize>,
}

/// What `rank` copies of a job that has so many `entries`.
///
/// Every rank that has a shard restores all of it. They divide a store among themselves, so that
/// each byte is written once and all their links carry some.
pub(in crate::service) fn assignments(
    layout: &Layout,
    rank: usize,
    way: Way,
    entries: usize,
) -> impl Iterator<Item = Assignment> {
    let shards = layout.shard_ranks().iter().enumerate();
    shards.filter(move |(_, ranks)| ranks.contains(&rank)).map(move |(shard, ranks)| {
        let first_of = |rank: usize| entries * (rank - ranks.start) / ranks.len();
        let entries = match way {
            Way::Restore => 0..entries,
            Way::Store => first_of(rank)..first_of(rank + 1),
        };
        Assignment { shard, entries }
    })
}
