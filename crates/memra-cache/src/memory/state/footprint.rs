//! Which memory a request has, in a form that can be compared with another request's.

use memra_core::DeviceId;

use super::EngineSide;
use crate::model::{Kind, Plane};

/// The addresses of a copying engine's request: its first plane of rows, and its first state plane.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    device: Option<DeviceId>,
    /// Each block of the rows, in order. Rows that are not in blocks count as one endless block.
    blocks: Vec<u64>,
    block_tokens: usize,
    state: Option<(DeviceId, u64)>,
}

impl Footprint {
    pub(crate) fn of(engine: &EngineSide<'_>) -> Self {
        let first = |is_wanted: fn(&Plane) -> bool| {
            engine.layout.planes().iter().enumerate().find_map(|(number, plane)| {
                let (bound, table) = engine.plane(number)?;
                let geometry = &bound.geometry;
                (is_wanted(plane) && geometry.row_bytes() > 0).then_some((plane, geometry, table))
            })
        };
        let state = first(|plane| plane.kind == Kind::State)
            .map(|(plane, state, _)| (plane.device.id(), state.block_address(0)));
        let rows = first(Plane::is_paged).or_else(|| first(|plane| plane.kind == Kind::Rows));
        let Some((plane, rows, table)) = rows else {
            return Self { state, ..Self::default() };
        };
        let (blocks, block_tokens) = match rows.block_rows() {
            Some(block_rows) => (
                table.iter().map(|&block| rows.block_address(block)).collect(),
                block_rows * plane.tokens_per_row,
            ),
            None => (vec![rows.block_address(0)], usize::MAX),
        };
        Self { device: Some(plane.device.id()), blocks, block_tokens, state }
    }

    /// For how many leading tokens `later` uses this memory. A request that has all these blocks,
    /// or this state, has everything.
    pub(crate) fn shared_tokens(&self, later: &Self) -> usize {
        let common = self.common_blocks(later);
        if self.state.is_some() && self.state == later.state
            || common > 0 && common == self.blocks.len()
        {
            return usize::MAX;
        }
        common.saturating_mul(self.block_tokens)
    }

    /// Whether `later` is this memory, perhaps with more blocks after it.
    pub(crate) fn is_continued_by(&self, later: &Self) -> bool {
        self.state == later.state && self.common_blocks(later) == self.blocks.len()
    }

    pub(crate) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    fn common_blocks(&self, other: &Self) -> usize {
        let pairs = self.blocks.iter().zip(&other.blocks).filter(|_| self.device == other.device);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }
}
