//! How large a tier must be to reach most of the hits that are possible.

use std::collections::BTreeMap;

use anyhow::Result;

use super::workload::Workload;
use crate::Policy;

const PERCENTS: [u64; 2] = [90, 99];
/// The search stops within one part in this many of the size.
const PRECISION: usize = 50;

pub(super) struct Targets {
    pub(super) policy: Policy,
    /// The tokens hit by a tier that never evicts.
    pub(super) possible: u64,
    /// A percentage of those, and a capacity in pages that reaches it.
    pub(super) sizes: Vec<(u64, usize)>,
}

impl Targets {
    /// `known` has the hits of the capacities that have been played under `policy` already.
    pub(super) fn find(
        workload: &Workload<'_>,
        policy: Policy,
        mut known: BTreeMap<usize, u64>,
    ) -> Result<Self> {
        // Beside checkpoints, entries are rounded up to whole frames, which may double them.
        let everything = 2 * workload.everything()?;
        let possible = workload.hit_tokens(everything, Policy::Lru)?;
        known.insert(everything, possible);
        let mut sizes = Vec::new();
        for percent in PERCENTS.into_iter().filter(|_| possible > 0) {
            let reaches = |hits: u64| hits * 100 >= possible * percent;
            loop {
                let enough = known.iter().find(|&(_, &hits)| reaches(hits));
                let enough = enough.map_or(everything, |(&pages, _)| pages);
                let short = known.range(..enough).next_back().map_or(0, |(&pages, _)| pages);
                if enough - short <= (enough / PRECISION).max(1) {
                    sizes.push((percent, enough));
                    break;
                }
                let middle = short.midpoint(enough);
                known.insert(middle, workload.hit_tokens(middle, policy)?);
            }
        }
        Ok(Self { policy, possible, sizes })
    }
}
