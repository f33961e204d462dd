use std::fmt;
use std::ops::{Index, IndexMut};

/// A place where the cache keeps state, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Tier {
    /// The devices' own memory.
    Device,
    /// Pinned host memory.
    Host,
    /// A folder on a local disk.
    Disk,
    /// A store shared with other machines.
    Remote,
}

impl Tier {
    /// Every tier, nearest first.
    pub const ALL: &[Self] = &[Self::Device, Self::Host, Self::Disk, Self::Remote];

    /// The tiers that are cut into frames.
    pub(crate) const MEMORY: [Self; 2] = [Self::Device, Self::Host];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["device", "host", "disk", "remote"][*self as usize])
    }
}

/// A value for each of the first `N` tiers: by default, the device and the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "service",
    derive(serde::Serialize, serde::Deserialize),
    serde(bound(
        serialize = "[T; N]: serde::Serialize",
        deserialize = "[T; N]: serde::Deserialize<'de>"
    ))
)]
pub(crate) struct ByTier<T, const N: usize = 2>(pub(crate) [T; N]);

impl<T: Default, const N: usize> Default for ByTier<T, N> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| T::default()))
    }
}

impl<T, const N: usize> Index<Tier> for ByTier<T, N> {
    type Output = T;

    #[inline]
    fn index(&self, tier: Tier) -> &T {
        &self.0[tier as usize]
    }
}

impl<T, const N: usize> IndexMut<Tier> for ByTier<T, N> {
    #[inline]
    fn index_mut(&mut self, tier: Tier) -> &mut T {
        &mut self.0[tier as usize]
    }
}
