//! How much host memory, or how much disk behind less of it, reaches most of the possible hits.

use anyhow::Result;
use memra_cache::Eviction;

use super::packing::Stored;
use super::search::Search;
use super::workload::Workload;
use crate::Policy;

const PERCENTS: [u64; 2] = [90, 99];

pub(super) struct Targets {
    pub(super) policy: Policy,
    pub(super) stored: Stored,
    /// The tokens hit by a tier that never evicts.
    pub(super) possible: u64,
    /// Empty if nothing can hit.
    pub(super) sizes: Vec<Target>,
}

/// Two ways to reach a percentage of the possible hits.
pub(super) struct Target {
    pub(super) percent: u64,
    /// Host memory with no disk.
    pub(super) host_bytes: u64,
    /// The host memory in front of the disk.
    pub(super) front_bytes: u64,
    /// 0 if that memory is enough alone, and `None` if no disk makes up for so little.
    pub(super) disk_bytes: Option<u64>,
}

/// What to find targets for.
pub(super) struct Question<'a> {
    pub(super) workload: Workload<'a>,
    pub(super) stored: Stored,
    pub(super) policy: Policy,
    pub(super) eviction: Eviction,
    /// The host memory in front of the disk, if it was given.
    pub(super) front_bytes: Option<u64>,
}

impl Question<'_> {
    pub(super) fn answer(&self) -> Result<Targets> {
        let Self { workload, stored, policy, .. } = *self;
        // Beside checkpoints, entries are rounded up to whole frames, which may double them.
        let everything = 2 * workload.everything()?;
        let possible = workload.hit_tokens(everything, Policy::Lru)?;
        let mut targets = Targets { policy, stored, possible, sizes: Vec::new() };
        if possible == 0 {
            return Ok(targets);
        }
        let mut host = Search::new(everything as u64, possible, |pages| {
            workload.hit_tokens(pages as usize, policy)
        });
        let mut front_bytes =
            self.front_bytes.unwrap_or(workload.bytes(workload.longest_request()));
        let mut disk = self.disks(front_bytes, everything)?;

        let mut guess = everything as u64 / 16;
        for percent in PERCENTS {
            let wanted = (possible * percent).div_ceil(100);
            let pages = host.smallest(wanted, guess)?.unwrap_or(everything as u64);
            let host_bytes = workload.bytes(pages as usize);
            // Only the host can tell where prompts part, so a small one misses checkpoints that no
            // disk brings back. It may cost half of the hits that can be spared.
            while self.front_bytes.is_none()
                && front_bytes < host_bytes
                && disk.most_hits < wanted.midpoint(possible)
            {
                front_bytes = front_bytes.saturating_mul(2);
                disk = self.disks(front_bytes, everything)?;
            }
            let disk_bytes =
                if front_bytes < host_bytes { disk.smallest(wanted, host_bytes)? } else { Some(0) };
            let front_bytes = self.front_bytes.unwrap_or(front_bytes.min(host_bytes));
            targets.sizes.push(Target { percent, host_bytes, front_bytes, disk_bytes });
            guess = 2 * pages;
        }
        Ok(targets)
    }

    /// The hits for each size of disk behind so much host memory, up to room for `pages` pages.
    fn disks(
        &self,
        front_bytes: u64,
        pages: usize,
    ) -> Result<Search<impl FnMut(u64) -> Result<u64>>> {
        let play = move |disk_bytes| {
            self.workload.hit_tokens_with_disk(front_bytes, disk_bytes, self.eviction)
        };
        let ample = self.workload.ample_disk(pages);
        Ok(Search::new(ample, play(ample)?, play))
    }
}
