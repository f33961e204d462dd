//! The planner that counts bytes: for models that hit only at checkpoints, and for a disk tier.

use std::time::Duration;

use super::check_page_tokens;
use super::tier::PlannedTier;
use crate::index::Occasion;
use crate::model::{HitRules, Prompt};
use crate::{Error, Eviction, Model, Result, Scope};

/// A [`Planner`](super::Planner) for a model with windows or recurrent layers, whose checkpoints
/// share the tier with its pages. It can also have a [disk tier](Self::with_disk).
///
/// A request hits up to its deepest checkpoint. It then stores one where it leaves what is cached,
/// and one after its last whole page.
///
/// ```
/// use memra_cache::{CheckpointPlanner, CheckpointSizes, Eviction, PlannedRequest};
///
/// // Pages of two tokens and 4 KiB, and checkpoints of 1 MiB.
/// let sizes = CheckpointSizes::new(2, 4096, 1 << 20);
/// let mut planner = CheckpointPlanner::new(64 << 20, sizes, Eviction::Lru)?;
/// let hits = [[1, 2, 3, 3], [1, 2, 4, 4], [1, 2, 5, 5]]
///     .map(|prompt| planner.request(&PlannedRequest::new("acme", &prompt)));
/// // The second request finds where the prompts part, and only the third gains by it.
/// assert_eq!(hits, [0, 0, 2]);
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Debug)]
pub struct CheckpointPlanner {
    host: PlannedTier,
    disk: Option<PlannedTier>,
    sizes: CheckpointSizes,
    /// How many tokens the header of a page's record has.
    key_tokens: usize,
    eviction: Eviction,
    /// The last request's.
    scope: Scope,
}

/// The sizes of what a [`CheckpointPlanner`] stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckpointSizes {
    /// The tokens in a page.
    pub page_tokens: usize,
    /// The size of a page.
    pub page_bytes: u64,
    /// The size of a checkpoint, or 0 for a model that needs none and hits at any page.
    pub checkpoint_bytes: u64,
}

impl CheckpointSizes {
    /// Pages of `page_tokens` tokens and `page_bytes` bytes, and checkpoints of `checkpoint_bytes`.
    pub fn new(page_tokens: usize, page_bytes: u64, checkpoint_bytes: u64) -> Self {
        Self { page_tokens, page_bytes, checkpoint_bytes }
    }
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
        check_page_tokens(sizes.page_tokens)?;
        for (what, bytes) in [
            ("a page's size in bytes", sizes.page_bytes),
            ("a checkpoint's size in bytes", sizes.checkpoint_bytes),
        ] {
            Error::check_limit(what, bytes as usize, 1 << 40)?;
        }
        Ok(Self {
            host: PlannedTier::host(budget, sizes, eviction)?,
            disk: None,
            sizes,
            key_tokens: sizes.page_tokens,
            eviction,
            scope: Scope::first(Model::new(""), [0; 32], Default::default()),
        })
    }

    /// Puts an empty disk tier of `budget` bytes behind the host tier, with the same policy.
    ///
    /// As in the cache, whatever the host stores is written to the disk too, and a hit on the disk
    /// counts only as far as the host has room to load it.
    pub fn with_disk(mut self, budget: u64) -> Result<Self> {
        self.disk = Some(PlannedTier::disk(budget, self.sizes, self.key_tokens, self.eviction)?);
        Ok(self)
    }

    /// Gives the real page size, for prompts in abridged form. Call it before `with_disk`.
    #[doc(hidden)]
    pub fn with_key_tokens(self, key_tokens: usize) -> Result<Self> {
        check_page_tokens(key_tokens)?;
        Ok(Self { key_tokens, ..self })
    }

    /// Plays a request, and returns how many tokens it hits.
    pub fn request(&mut self, request: &PlannedRequest<'_>) -> usize {
        if self.scope.owner.tenant != request.tenant {
            self.scope = self.scope.tenant(request.tenant);
        }
        let Self { host, disk, sizes, scope, .. } = self;
        let (page_tokens, needs_checkpoint) = (sizes.page_tokens, sizes.checkpoint_bytes > 0);
        let rules =
            HitRules { page_tokens, lookahead: 0, alignment: 1, needs_checkpoint, paged: false };
        let first = |tokens: usize| Prompt { scope, tokens: &request.prompt[..tokens], rules };
        let prompt = first(request.prompt.len());

        host.index.set_time(request.arrival);
        let mut found = host.find(&prompt, request.longest_hit);
        if let Some(disk) = disk {
            let on_disk = disk.find(&prompt, request.longest_hit);
            // The disk is asked by the prefetch, and again by the lookup.
            (0..2).for_each(|_| disk.count_use(&on_disk, request.arrival));
            if on_disk.hit_tokens > found.hit_tokens {
                host.store(
                    first(on_disk.hit_tokens.next_multiple_of(page_tokens)),
                    Occasion::Lookup,
                );
                found = host.find(&prompt, request.longest_hit);
            }
        }
        found.checkpoint.into_iter().for_each(|leased| host.index.pin(leased));
        host.count_use(&found, request.arrival);

        let shareable = request.shareable_tokens.min(request.prompt.len());
        let end = shareable - shareable % page_tokens;
        let branch = Some(found.matched_tokens).filter(|&branch| needs_checkpoint && branch < end);
        let restored = if needs_checkpoint { found.hit_tokens } else { 0 };
        for stop in branch.into_iter().chain([end]).filter(|&stop| stop > restored) {
            let reply_tokens = request.reply_tokens;
            let stored = host.store(first(stop), Occasion::Store { reply_tokens });
            // The disk's policy is not told how long the reply is.
            if let Some(disk) = disk.as_mut().filter(|_| stored > 0) {
                disk.store(first(stored), Occasion::Store { reply_tokens: 0 });
            }
        }
        found.checkpoint.into_iter().for_each(|leased| host.index.unpin(leased));
        found.hit_tokens
    }
}
