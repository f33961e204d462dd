//! The planner for models that hit only at checkpoints.

use std::sync::Arc;
use std::time::Duration;

use memra_core::{DType, Device};
use memra_pinned::Checksum;

use super::check_page_tokens;
use crate::index::{Admission, Body, Index, IndexPlan, NodeId, Occasion, Offer, TierPlan};
use crate::memory::Grid;
use crate::model::{HitRules, Prompt};
use crate::{Checkpoint, Error, Eviction, Layout, Metadata, Model, Plane, Result, Scope, Tier};

/// A [`Planner`](super::Planner) for a model with windows or recurrent layers, whose checkpoints
/// share the tier with its pages.
///
/// A request hits up to its deepest checkpoint. It then stores one where it leaves what is cached,
/// and one after its last whole page.
///
/// ```
/// use memra_cache::{CheckpointPlanner, CheckpointSizes, Eviction, PlannedRequest};
///
/// let sizes = CheckpointSizes { page_tokens: 2, page_bytes: 4096, checkpoint_bytes: 1 << 20 };
/// let mut planner = CheckpointPlanner::new(64 << 20, sizes, Eviction::Lru)?;
/// let hits = [[1, 2, 3, 3], [1, 2, 4, 4], [1, 2, 5, 5]]
///     .map(|prompt| planner.request(&PlannedRequest::new("acme", &prompt)));
/// // The second request finds where the prompts part, and only the third gains by it.
/// assert_eq!(hits, [0, 0, 2]);
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Debug)]
pub struct CheckpointPlanner {
    index: Index,
    rules: HitRules,
    /// A page's and a checkpoint's sizes, as the cache would be told them.
    layout: Layout,
    grid: Grid,
    checkpoint_bytes: usize,
    /// The last request's.
    scope: Scope,
}

/// The sizes of what a [`CheckpointPlanner`] stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckpointSizes {
    /// The tokens in a page.
    pub page_tokens: usize,
    /// The size of a page.
    pub page_bytes: u64,
    /// The size of a checkpoint.
    pub checkpoint_bytes: u64,
}

/// A request for a [`CheckpointPlanner`] to play.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PlannedRequest<'a> {
    /// Whose it is.
    pub tenant: &'a str,
    /// Its tokens.
    pub prompt: &'a [u32],
    /// The most tokens that may hit: by default, all but the last.
    pub longest_hit: usize,
    /// How many tokens a later request could share, and so are stored: by default, all.
    pub shareable_tokens: usize,
    /// The length of its reply, which the adaptive policy learns from.
    pub reply_tokens: usize,
    /// When it arrives.
    pub arrival: Duration,
}

impl<'a> PlannedRequest<'a> {
    /// A request with no reply that arrives at time 0.
    pub fn new(tenant: &'a str, prompt: &'a [u32]) -> Self {
        Self {
            tenant,
            prompt,
            longest_hit: prompt.len().saturating_sub(1),
            shareable_tokens: prompt.len(),
            reply_tokens: 0,
            arrival: Duration::ZERO,
        }
    }
}

impl CheckpointPlanner {
    /// An empty tier of `budget` bytes, cut into frames as a host tier is.
    pub fn new(budget: u64, sizes: CheckpointSizes, eviction: Eviction) -> Result<Self> {
        let CheckpointSizes { page_tokens, page_bytes, checkpoint_bytes } = sizes;
        check_page_tokens(page_tokens)?;
        Error::check_limit("a checkpoint's size in bytes", checkpoint_bytes as usize, 1 << 40)?;
        let layout = layout_of(page_bytes)?;
        let mut grid = Grid::new(&layout, false);
        // A tier has only so many frames, so a budget beyond them is cut more coarsely.
        while u64::from(Grid::frames_in(budget, grid.host_frame)) < budget / grid.host_frame {
            grid.host_frame *= 2;
            grid.page_cost.frames.0 = grid.page_cost.frames.0.map(|frames| frames.div_ceil(2));
        }
        let frames = Grid::frames_in(budget, grid.host_frame);
        let tier = TierPlan {
            frames,
            budget: u64::from(frames) * grid.host_frame,
            policy: eviction.policy((frames / grid.page_cost.frames[Tier::Host]) as usize),
        };
        let plan = IndexPlan {
            key_len: page_tokens,
            page_cost: grid.page_cost,
            pages_need_checkpoint: true,
            default_share: 1.0,
        };
        Ok(Self {
            index: Index::single_tier(plan, tier),
            rules: HitRules { page_tokens, ..HitRules::of(&layout, false) },
            layout,
            grid,
            checkpoint_bytes: checkpoint_bytes as usize,
            scope: Scope::first(Model::new(""), [0; 32], Default::default()),
        })
    }

    /// Plays a request, and returns how many tokens it hits.
    pub fn request(&mut self, request: &PlannedRequest<'_>) -> usize {
        if self.scope.owner.tenant != request.tenant {
            self.scope = self.scope.tenant(request.tenant);
        }
        self.index.set_time(request.arrival);
        let (scope, rules) = (self.scope.clone(), self.rules);
        let prompt = Prompt { scope: &scope, tokens: request.prompt, rules };
        let found = self.index.find(&prompt);
        let checkpoints = found.checkpoints.iter().map(|(_, checkpoint)| &**checkpoint);
        let hit = rules.choose(&scope, usize::MAX, found.pages, checkpoints, request.longest_hit);
        let leased = hit.checkpoint.map(|chosen| found.checkpoints[chosen].0.id());
        leased.into_iter().for_each(|checkpoint| self.index.pin(checkpoint));
        found.last.into_iter().for_each(|last| self.index.touch(Occasion::Lookup, last, leased));

        let shareable = request.shareable_tokens.min(request.prompt.len());
        let end = shareable - shareable % rules.page_tokens;
        let branch = Some(found.pages * rules.page_tokens).filter(|&branch| branch < end);
        for stop in branch.into_iter().chain([end]).filter(|&stop| stop > hit.tokens) {
            let prompt = Prompt { tokens: &request.prompt[..stop], ..prompt };
            let last = self.store(prompt);
            self.index.touch_end(Occasion::Store { reply_tokens: request.reply_tokens }, last);
            self.index.unpin(last);
        }
        leased.into_iter().for_each(|checkpoint| self.index.unpin(checkpoint));
        hit.tokens
    }

    /// Returns the prompt's last entry that is cached, pinned.
    fn store(&mut self, prompt: Prompt<'_>) -> NodeId {
        let checkpoint = Some(self.checkpoint_at(prompt.tokens.len()));
        let index = &mut self.index;
        let root =
            index.pin_root(&prompt.scope.owner).expect("the planner's model is never reloaded");
        let mut admission = Admission::after(root);
        index.admit(&Offer { prompt, checkpoint, blocks: None }, &mut admission, usize::MAX);
        admission.fresh.iter().for_each(|entry| _ = index.publish(entry.node, Checksum::default()));
        admission.last
    }

    fn checkpoint_at(&self, position: usize) -> Body {
        let planes = self.layout.planes().iter();
        let sizes = planes.map(|plane| (!plane.is_paged()).then_some(self.checkpoint_bytes));
        let checkpoint = Checkpoint::new(
            &self.layout,
            position..position,
            sizes.collect(),
            Metadata::new(),
            false,
        );
        self.grid.body(Some(Arc::new(checkpoint)), 0)
    }
}

/// A layout with a state plane, and pages of `page_bytes` that are one row of each other plane.
fn layout_of(page_bytes: u64) -> Result<Layout> {
    const ROW_BYTES: u64 = 1 << 28;
    let device = Device::cpu();
    let rows = (0..page_bytes.div_ceil(ROW_BYTES)).map(|row| {
        let bytes = (page_bytes - row * ROW_BYTES).min(ROW_BYTES);
        Plane::rows(row.to_string(), &device, DType::U8, bytes as usize)
    });
    Layout::new(1, rows.chain([Plane::state("state", &device, DType::U8)]))
}
