//! Which entries are packed, and how large they then are.

use memra_core::DType;
use memra_pinned::packing::{MAX_SECTION_BYTES, most_bytes};
use smallvec::SmallVec;

use super::{Checkpoint, Layout, Shape};

/// Smaller entries gain too little for the table that packing adds.
const LEAST_PACKED: u64 = 8 << 10;
/// Each part of a packed entry has at least this many frames, so that its last wastes under 1%.
const LEAST_FRAMES: u64 = 128;

/// The size of each of an entry's [parts](Shape::parts) once packed. It has none for an entry that is
/// kept plain.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Packed {
    sizes: SmallVec<[u64; 1]>,
    /// Whether the sizes are the worst case, because the entry is still being packed.
    pub(crate) is_reserved: bool,
}

impl Packed {
    pub(crate) fn is_plain(&self) -> bool {
        self.sizes.is_empty()
    }

    pub(crate) fn sizes(&self) -> &[u64] {
        &self.sizes
    }

    /// The size of an entry of `plain_bytes` as it is stored.
    pub(crate) fn stored_bytes(&self, plain_bytes: u64) -> u64 {
        if self.is_plain() { plain_bytes } else { self.sizes.iter().sum() }
    }

    /// How many frames of `frame` bytes that takes. Each part starts a frame.
    pub(crate) fn frames(&self, plain_bytes: u64, frame: u64) -> u64 {
        let packed = self.sizes.iter().map(|size| size.div_ceil(frame));
        if self.is_plain() { plain_bytes.div_ceil(frame).max(1) } else { packed.sum() }
    }

    /// The true sizes of a reserved entry, which are the next of those that a transfer reported.
    pub(crate) fn settled(&self, reported: &mut impl Iterator<Item = u64>) -> Self {
        let fit = |(&most, size): (&u64, u64)| size.min(most).next_multiple_of(16).clamp(16, most);
        self.sizes.iter().zip(reported).map(fit).collect()
    }
}

impl FromIterator<u64> for Packed {
    fn from_iter<I: IntoIterator<Item = u64>>(sizes: I) -> Self {
        Self { sizes: sizes.into_iter().collect(), is_reserved: false }
    }
}

/// How a cache packs the entries that leave its devices.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    layout: Layout,
    /// The size of a host frame.
    pub(crate) frame: u64,
    page: Packed,
}

impl Packing {
    /// `None` if the layout has nothing that would shrink. Frames are `frame` bytes, unless pages are
    /// packed and need smaller ones, and at least `least_frame`.
    pub(crate) fn new(layout: &Layout, frame: u64, least_frame: u64) -> Option<Self> {
        let mut packing = Self { layout: layout.clone(), frame: 1, page: Packed::default() };
        let page = layout.page();
        packing.frame = match packing.worst_case_of(page).sizes.len() as u64 {
            0 => frame,
            parts => (1 << (page.bytes / parts / LEAST_FRAMES).ilog2()).min(frame).max(least_frame),
        };
        packing.page = packing.worst_case_of(page);
        let packs_checkpoints = layout.planes().iter().any(|plane| !plane.is_paged())
            && layout.planes().iter().any(|plane| plane.dtype == DType::BF16);
        (!packing.page.is_plain() || packs_checkpoints).then_some(packing)
    }

    /// The room to reserve for a checkpoint, or with none, for a page. It is plain if they are not
    /// packed.
    pub(crate) fn worst_case(&self, checkpoint: Option<&Checkpoint>) -> Packed {
        checkpoint
            .map_or_else(|| self.page.clone(), |checkpoint| self.worst_case_of(&checkpoint.shape))
    }

    /// Other types gain next to nothing, and their tiles stay plain. So an eighth must be bf16.
    fn worst_case_of(&self, shape: &Shape) -> Packed {
        let planes = self.layout.planes();
        let bf16 =
            shape.segments.iter().filter(|segment| planes[segment.plane].dtype == DType::BF16);
        let sizes = shape.parts.iter().map(|part| part.bytes.end - part.bytes.start);
        let is_worth_it = bf16.map(|segment| segment.bytes()).fold(0, u64::saturating_add)
            >= shape.bytes / 8
            && shape.bytes / shape.parts.len().max(1) as u64
                >= LEAST_PACKED.max(LEAST_FRAMES * self.frame)
            && sizes.clone().all(|size| (1..=MAX_SECTION_BYTES).contains(&size));
        Packed {
            sizes: sizes.filter(|_| is_worth_it).map(most_bytes).collect(),
            is_reserved: is_worth_it,
        }
    }
}
