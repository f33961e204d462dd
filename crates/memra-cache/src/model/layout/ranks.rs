//! Layouts whose planes are spread over the processes of an engine.

use std::ops::Range;

use super::{Layout, Plane};
use crate::error::{Error, Result};

impl Layout {
    /// The layout of `ranks` processes that each have these planes, as in tensor parallelism.
    ///
    /// `replicas` says how many neighbouring ranks have the same bytes of a plane, which are then
    /// stored once: all of them for latent rows, `ranks / heads` where there are more ranks than KV
    /// heads, and otherwise 1. Each copy of a plane is named `NAME@FIRST_RANK`.
    ///
    /// ```
    /// # use memra_cache::{Layout, Plane};
    /// # use memra_core::{DType::BF16, Device};
    /// # let gpu = Device::cpu();
    /// let one_rank = Layout::new(16, ["k", "v"].map(|name| Plane::rows(name, &gpu, BF16, 128)))?;
    /// let layout = one_rank.across_ranks(8, |_| 2)?; // four KV heads
    /// assert_eq!(layout.page_bytes(), 4 * one_rank.page_bytes());
    /// assert_eq!(layout.planes_of(5).collect::<Vec<_>>(), [2, 6]);
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn across_ranks(&self, ranks: usize, replicas: impl Fn(&Plane) -> usize) -> Result<Self> {
        Error::check_limit("the number of ranks", ranks, Self::MAX_RANKS)?;
        let mut planes = Vec::new();
        for plane in self.planes() {
            let replicas = replicas(plane);
            if ranks == 0 || !ranks.is_multiple_of(replicas) {
                return Err(Error::Configuration(format!(
                    "{ranks} ranks cannot have plane `{}` in sets of {replicas}",
                    plane.name
                )));
            }
            let copy = |first| Plane {
                name: format!("{}@{first}", plane.name),
                ranks: first..first + replicas,
                ..plane.clone()
            };
            planes.extend((0..ranks).step_by(replicas).map(copy));
            Error::check_limit("the number of planes", planes.len(), Self::MAX_PLANES)?;
        }
        self.with_other_planes(planes)
    }

    /// How many ranks its planes are on.
    pub fn ranks(&self) -> usize {
        self.shard_ranks().iter().map(|ranks| ranks.end).max().unwrap_or(1)
    }

    /// The numbers of the planes that `rank` has, in order.
    pub fn planes_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.planes().len()).filter(move |&plane| self.planes()[plane].ranks.contains(&rank))
    }

    /// The ranks that have each shard.
    pub(crate) fn shard_ranks(&self) -> &[Range<usize>] {
        &self.0.ranks
    }
}
