//! Adds up what the ranks found into what one process would have.

use memra_pinned::Checksum;

use crate::index::Entry;
use crate::service::protocol::{Assignment, Copied, assignments, invalid};
use crate::transfer::Way;
use crate::{Layout, Result};

pub(super) struct Totals {
    /// Each entry's, over all its shards.
    pub(super) checksums: Vec<Checksum>,
    /// Those of a store's packed parts, in the order of its entries.
    pub(super) packed_sizes: Vec<u64>,
}

/// `reports` are in the order of their ranks.
///
/// Each replica of a shard restores all of it. Where two disagree, at least one has wrong bytes, and
/// the checksums end before that entry.
pub(super) fn total<'a>(
    layout: &Layout,
    way: Way,
    entries: &[Entry],
    reports: impl Iterator<Item = &'a Copied>,
) -> Result<Totals> {
    let (shards, mut agreed) = (layout.shard_ranks().len(), entries.len());
    let mut by_shard = vec![None; entries.len() * shards];
    let packed_parts =
        |entry: &Entry| if way == Way::Store { entry.packed.sizes().len() } else { 0 };
    let mut sizes: Vec<_> = entries.iter().map(|entry| vec![0; packed_parts(entry)]).collect();

    for (rank, report) in reports.enumerate() {
        let too_short = || invalid(format!("rank {rank} reported on less than it was given"));
        let (mut checksums, mut packed) = (report.checksums.iter(), report.packed_sizes.iter());
        for Assignment { shard, entries: assigned } in assignments(layout, rank, way, entries.len())
        {
            for entry in assigned {
                let checksum = *checksums.next().ok_or_else(too_short)?;
                if *by_shard[entry * shards + shard].get_or_insert(checksum) != checksum {
                    agreed = agreed.min(entry);
                }
                let shape = entries[entry]
                    .checkpoint
                    .as_ref()
                    .map_or(layout.page(), |checkpoint| &checkpoint.shape);
                for (_, size) in shape
                    .parts
                    .iter()
                    .zip(&mut sizes[entry])
                    .filter(|(part, _)| part.shard == shard)
                {
                    *size = *packed.next().ok_or_else(too_short)?;
                }
            }
        }
    }
    let sum = |shards: &[Option<u64>]| {
        shards
            .iter()
            .flatten()
            .fold(Checksum::default(), |sum, &bits| sum + Checksum::from_bits(bits))
    };
    Ok(Totals {
        checksums: by_shard.chunks(shards).take(agreed).map(sum).collect(),
        packed_sizes: sizes.concat(),
    })
}
