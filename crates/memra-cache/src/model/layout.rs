//! What a model's state is made of.

mod digests;
mod plane;
mod ranks;
mod ready;
mod shape;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

#[cfg(any(feature = "kv-events", feature = "service"))]
pub(crate) use digests::DIGEST_WORDS;
use memra_core::Device;
pub(crate) use plane::Kind;
pub use plane::Plane;
pub use ready::Attention;
use sha2::{Digest, Sha256};
pub(crate) use shape::{Segment, Shape};

use crate::error::{Error, Result};

/// A model's planes, and the size of the pages that their rows are stored in.
///
/// Planes are numbered in the order given. The cache knows their sizes and rules, not the model.
///
/// ```
/// use memra_cache::{Layout, Plane};
/// use memra_core::{DType, Device};
///
/// let gpu = Device::cpu();
/// let layout = Layout::new(16, [
///     Plane::rows("k", &gpu, DType::F8E4M3, 1024),
///     Plane::rows("v", &gpu, DType::BF16, 512),
///     Plane::rows("draft", &gpu, DType::BF16, 256).lookahead(1),
///     Plane::logits("logits", &gpu, DType::F32),
/// ])?;
/// assert_eq!(layout.page_bytes(), 16 * (1024 + 1024 + 512));
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layout(Arc<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    page_tokens: usize,
    alignment: usize,
    lookahead: usize,
    needs_checkpoint: bool,
    planes: Vec<Plane>,
    numbers: HashMap<String, usize>,
    has_digest_keys: bool,
    /// The device and the ranks of each shard, in the order that planes first name them.
    devices: Vec<Device>,
    ranks: Vec<Range<usize>>,
    page: Shape,
}

impl Layout {
    /// The most tokens in a page, and the longest lookahead.
    pub const MAX_PAGE_TOKENS: usize = 1 << 20;
    /// The most planes in a layout.
    pub const MAX_PLANES: usize = 1 << 14;
    /// The most ranks that planes can be on.
    pub const MAX_RANKS: usize = 1 << 10;

    /// A layout with pages of `page_tokens` tokens.
    pub fn new(page_tokens: usize, planes: impl IntoIterator<Item = Plane>) -> Result<Self> {
        let mut planes: Vec<Plane> = planes.into_iter().take(Self::MAX_PLANES + 1).collect();
        Error::check_limit("the number of planes", planes.len(), Self::MAX_PLANES)?;
        Error::check_limit("the page size in tokens", page_tokens, Self::MAX_PAGE_TOKENS)?;
        if page_tokens == 0 || planes.is_empty() {
            return Err(Error::Configuration(
                "a layout needs a plane, and pages of a token or more".into(),
            ));
        }
        let (mut shards, mut numbers) = (Vec::new(), HashMap::new());
        for (number, plane) in planes.iter_mut().enumerate() {
            plane.check(page_tokens)?;
            if numbers.insert(plane.name.clone(), number).is_some() {
                return Err(Error::Configuration(format!("two planes are named `{}`", plane.name)));
            }
            let shard = (plane.device.clone(), plane.ranks());
            plane.shard = shards.iter().position(|known| *known == shard).unwrap_or(shards.len());
            if plane.shard == shards.len() {
                shards.push(shard);
            }
        }
        let (devices, ranks): (Vec<_>, _) = shards.into_iter().unzip();
        if devices.iter().any(|device| device.is_cuda() != devices[0].is_cuda()) {
            return Err(Error::Configuration(
                "a layout's devices must be all CUDA or all host".into(),
            ));
        }
        Ok(Self(Arc::new(Inner {
            page_tokens,
            alignment: 1,
            lookahead: planes.iter().map(|plane| plane.lookahead).max().unwrap_or(0),
            needs_checkpoint: planes.iter().any(Plane::needs_checkpoint),
            page: Shape::page(&planes, devices.len(), page_tokens),
            planes,
            numbers,
            has_digest_keys: false,
            devices,
            ranks,
        })))
    }

    /// The same layout with more planes after its own.
    pub fn with_planes(&self, more: impl IntoIterator<Item = Plane>) -> Result<Self> {
        self.with_other_planes(self.planes().iter().cloned().chain(more))
    }

    fn with_other_planes(&self, planes: impl IntoIterator<Item = Plane>) -> Result<Self> {
        let layout = Self::new(self.page_tokens(), planes)?.with_alignment(self.alignment())?;
        if self.has_digest_keys() { layout.with_digest_keys() } else { Ok(layout) }
    }

    /// Allows hits and checkpoints only at multiples of `tokens`, for a model whose chunked scan is
    /// exact only on that grid.
    pub fn with_alignment(mut self, tokens: usize) -> Result<Self> {
        if tokens == 0 {
            return Err(Error::Configuration("an alignment must be a token or more".into()));
        }
        Arc::make_mut(&mut self.0).alignment = tokens;
        if self.has_digest_keys() { self.with_digest_keys() } else { Ok(self) }
    }

    /// How many tokens a page covers.
    pub fn page_tokens(&self) -> usize {
        self.0.page_tokens
    }

    /// The size of a page, over all devices.
    pub fn page_bytes(&self) -> u64 {
        self.0.page.bytes
    }

    /// What hits and checkpoints are a multiple of.
    pub fn alignment(&self) -> usize {
        self.0.alignment
    }

    /// How many tokens beyond a state's position its rows depend on. [`store`](crate::Cache::store)
    /// takes that many extra tokens.
    pub fn lookahead(&self) -> usize {
        self.0.lookahead
    }

    /// Whether a hit can only be at a checkpoint, because there are state planes or windows.
    pub fn needs_checkpoint(&self) -> bool {
        self.0.needs_checkpoint
    }

    /// The planes, by number.
    pub fn planes(&self) -> &[Plane] {
        &self.0.planes
    }

    /// The number of the plane called `name`.
    pub fn plane_number(&self, name: &str) -> Option<usize> {
        self.0.numbers.get(name).copied()
    }

    /// The devices that planes are on.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// The layers that planes belong to, in order.
    pub(crate) fn layers(&self) -> BTreeSet<usize> {
        self.planes().iter().map(|plane| plane.layer).collect()
    }

    pub(crate) fn page(&self) -> &Shape {
        &self.0.page
    }

    pub(crate) fn plane(&self, number: usize) -> Result<&Plane> {
        self.planes().get(number).ok_or(Error::NoSuchPlane { number, planes: self.planes().len() })
    }

    /// Whether memory described for `other` suits this layout too.
    pub(crate) fn has_planes_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.planes() == other.planes()
    }

    /// Covers everything that gives stored bytes their meaning, and is the same in every process.
    /// `opaque` says that a pool's blocks are stored in the engine's own order.
    pub(crate) fn digest(&self, opaque: bool) -> [u8; 32] {
        let mut hash = Sha256::new_with_prefix("memra layout 1");
        let numbers = |hash: &mut Sha256, numbers: &[usize]| {
            numbers.iter().for_each(|&number| hash.update((number as u64).to_le_bytes()));
        };
        numbers(
            &mut hash,
            &[self.page_tokens(), self.alignment(), opaque.into(), self.planes().len()],
        );
        for plane in self.planes() {
            for text in [&plane.name, plane.dtype.name()] {
                numbers(&mut hash, &[text.len()]);
                hash.update(text);
            }
            numbers(
                &mut hash,
                &[plane.kind as usize, plane.shard, plane.row_elements, plane.tokens_per_row],
            );
            numbers(
                &mut hash,
                &[plane.window.unwrap_or(0), plane.lookahead, plane.optional.into()],
            );
        }
        if self.ranks() > 1 {
            hash.update("ranks");
            self.0.ranks.iter().for_each(|ranks| numbers(&mut hash, &[ranks.start, ranks.end]));
        }
        if self.has_digest_keys() {
            hash.update("digest keys");
        }
        hash.finalize().into()
    }
}
