//! The kernels of `kernels/sampler.cu`, and the shapes that they are launched in.

use memra_core::{Device, Kernel, Launch, Module, Ptx, Result};

use crate::arithmetic::CHUNK;

const PTX: Ptx<'_> = Ptx::new(include_str!("../../ptx/sampler.sm_80.ptx"))
    .with_sm_90(include_str!("../../ptx/sampler.sm_90.ptx"));

/// A summary, a running mass and the raw row's summary.
const TABLE_ENTRY_BYTES: usize = 24;
/// A table of more chunks than this is kept in global memory instead of shared.
const SHARED_CHUNKS: usize = 640;
/// How many blocks can have such a table, unless there are more rows than that.
const SPILLED_BLOCKS: usize = 128;

/// What the launches must be able to take.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) vocabulary: usize,
    pub(super) max_rows: usize,
    /// The blocks of a team and the warps of a block, if they are not to follow the batch's size.
    pub(super) fixed: Option<(usize, usize)>,
}

#[derive(Debug)]
pub(super) struct Kernels {
    pub(super) draw: Kernel,
    pub(super) score: Kernel,
    pub(super) accept: Kernel,
    pub(super) deliver_draws: Kernel,
    pub(super) deliver_scores: Kernel,
    pub(super) update: Kernel,
    table_size: usize,
    hopper: bool,
    multiprocessors: usize,
    max_team: usize,
    /// How many blocks a launch can have.
    max_blocks: usize,
    fixed: Option<(usize, usize)>,
}

impl Kernels {
    pub(super) fn load(device: &Device, limits: Limits) -> Result<Self> {
        let module = Module::load(device, PTX)?;
        let mut kernels = Self {
            draw: module.kernel(c"draw")?,
            score: module.kernel(c"score")?,
            accept: module.kernel(c"accept")?,
            deliver_draws: module.kernel(c"deliver_draws")?,
            deliver_scores: module.kernel(c"deliver_scores")?,
            update: module.kernel(c"update")?,
            table_size: limits.vocabulary.div_ceil(CHUNK).next_multiple_of(32),
            hopper: device.architecture()? >= 90,
            multiprocessors: device.multiprocessors()? as usize,
            max_team: 1,
            max_blocks: 16 * limits.max_rows,
            fixed: limits.fixed,
        };
        if kernels.spills() {
            kernels.max_blocks = kernels.max_blocks.min(limits.max_rows.max(SPILLED_BLOCKS));
        }
        if kernels.hopper {
            let largest = Launch::new(16, 512).shared_bytes(kernels.shared_bytes());
            kernels.max_team = kernels.draw.allow_large_clusters(largest)? as usize;
        }
        Ok(kernels)
    }

    pub(super) fn spill_bytes(&self) -> usize {
        if self.spills() { self.max_blocks * self.table_size * TABLE_ENTRY_BYTES } else { 0 }
    }

    /// A launch with a team of blocks for each of `rows` rows.
    pub(super) fn teams(&self, rows: usize) -> Launch {
        let (team, warps) = self.fixed.unwrap_or_else(|| self.fastest(rows));
        let team = 1 << team.min(self.max_team).min(self.max_blocks / rows).max(1).ilog2();
        self.blocks(rows * team, 32 * warps).cluster(team as u32).shared_bytes(self.shared_bytes())
    }

    /// A launch with one block for each of `rows` rows.
    pub(super) fn singles(&self, rows: usize) -> Launch {
        let warps = if rows <= self.multiprocessors { 16 } else { 8 };
        self.blocks(rows, 32 * warps).shared_bytes(self.shared_bytes())
    }

    pub(super) fn blocks(&self, blocks: usize, threads: usize) -> Launch {
        Launch::new(blocks as u32, threads as u32).early(self.hopper)
    }

    /// The blocks of a team and the warps of a block, as measured on an H100.
    fn fastest(&self, rows: usize) -> (usize, usize) {
        // A cluster cannot span groups of multiprocessors, so large ones leave some unused.
        let usable = |team| self.multiprocessors * if team > 2 { 7 } else { 8 } / 8;
        let fits = |&team: &usize| team <= self.max_team && rows * team <= usable(team);
        let team = [16, 8, 4, 2].into_iter().find(fits).unwrap_or(1);
        // A multiprocessor has registers for 16 warps.
        let alone = rows <= self.multiprocessors;
        (team, if alone && self.table_size >= 32 * team { 16 } else { 8 })
    }

    fn spills(&self) -> bool {
        self.table_size > SHARED_CHUNKS
    }

    fn shared_bytes(&self) -> u32 {
        if self.spills() { 0 } else { (self.table_size * TABLE_ENTRY_BYTES) as u32 }
    }
}
