use std::hash::{BuildHasher, RandomState};

use memra_core::DType;

use crate::Error;
use crate::error::in_range;

pub(crate) const MOST_BYTES: u64 = 64 << 30;
pub(crate) const MOST_DIMENSIONS: usize = 8;

/// What the host knows of a payload. It never travels with the bytes, so it can key their check.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label {
    pub(crate) hop: u64,
    /// Differs for each call that sends: one that failed may have left a sealed payload behind.
    pub(crate) attempt: u64,
    pub(crate) dtype: DType,
    pub(crate) bytes: usize,
    rank: usize,
    sizes: [usize; MOST_DIMENSIONS],
}

impl Label {
    pub(crate) const NONE: Self = Self {
        hop: u64::MAX,
        attempt: 0,
        dtype: DType::U8,
        bytes: 0,
        rank: 1,
        sizes: [0; MOST_DIMENSIONS],
    };

    pub(crate) fn new(
        hop: u64,
        attempt: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self, Error> {
        in_range("a payload's dimensions", shape.len(), 0, MOST_DIMENSIONS as u64)?;
        let bytes = |least| shape.iter().fold(dtype.size(), |n, &s| n.saturating_mul(s.max(least)));
        in_range("a payload's bytes", bytes(1), 0, MOST_BYTES)?;
        let mut sizes = [0; MOST_DIMENSIONS];
        sizes[..shape.len()].copy_from_slice(shape);
        Ok(Self { hop, attempt, dtype, bytes: bytes(0), rank: shape.len(), sizes })
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }

    /// Added to the payload's sum, so that a slot's stale contents, sum and all, do not pass. The
    /// boundary's `salt` does the same for memory that an earlier boundary left behind.
    pub(crate) fn key(&self, salt: u64) -> u64 {
        let name = self.dtype.name().bytes().map(u64::from);
        let shape = self.shape().iter().map(|&size| size as u64);
        let facts =
            [self.hop, self.attempt, self.bytes as u64].into_iter().chain(name).chain(shape);
        facts.fold(salt, |key, fact| {
            let mixed = (key ^ fact).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 32
        })
    }
}

pub(crate) fn fresh_seed() -> u64 {
    RandomState::new().hash_one(0)
}
