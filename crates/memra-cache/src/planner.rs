//! The cache's own index and policies, with no bytes behind them.

mod checkpoints;
mod tier;

use std::time::Duration;

pub use checkpoints::{CheckpointPlanner, CheckpointSizes, PlannedRequest};
use memra_pinned::Checksum;

use crate::index::{
    Admission, ByTier, Cost, Index, IndexPlan, NodeId, NodeMap, Occasion, Offer, Optimal, Policy,
    TierPlan,
};
use crate::memory::Grid;
use crate::model::{HitRules, Prompt};
use crate::{Error, Eviction, Layout, Model, Result, Scope};

/// Tells how many tokens a tier of some size would hit, for deciding how much memory to buy.
///
/// Requests run one at a time. Each is looked up, and then its whole pages are stored. For a model
/// with windows or recurrent layers, use a [`CheckpointPlanner`].
///
/// ```
/// use memra_cache::{Eviction, Planner};
/// use std::time::Duration;
///
/// let mut planner = Planner::new(1000, 2, Eviction::Lru)?;
/// assert_eq!(planner.request("acme", &[1, 2, 3, 4, 5], 0, Duration::ZERO), 0);
/// assert_eq!(planner.request("acme", &[1, 2, 3, 9, 9], 0, Duration::from_secs(5)), 2);
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Debug)]
pub struct Planner {
    index: Index,
    page_tokens: usize,
    /// The last request's.
    scope: Scope,
}

impl Planner {
    /// An empty tier with room for `pages` pages of `page_tokens` tokens.
    pub fn new(pages: usize, page_tokens: usize, eviction: Eviction) -> Result<Self> {
        Self::with_policy(pages, page_tokens, eviction.policy(pages))
    }

    /// A tier that knows the future, which bounds what any policy can hit. It must then be given
    /// the same tenants and prompts as `requests`, in the same order.
    pub fn optimal<'a, T: AsRef<[u32]>>(
        pages: usize,
        page_tokens: usize,
        requests: impl IntoIterator<Item = (&'a str, T)>,
    ) -> Result<Self> {
        let mut unbounded = Self::new(usize::MAX, page_tokens, Eviction::Lru)?;
        let path = |(tenant, tokens): (&str, T)| {
            let (_, last) = unbounded.serve(tenant, tokens.as_ref(), 0);
            last.map(|last| unbounded.index.path(last)).unwrap_or_default()
        };
        let paths: Vec<_> = requests.into_iter().map(path).collect();
        let mut next_use = NodeMap::<u32>::default();
        let urgencies = |(path, urgency): (Vec<NodeId>, u32)| {
            path.into_iter()
                .map(|id| std::mem::replace(&mut next_use.grow_to(id)[0], urgency))
                .collect()
        };
        let mut future: Vec<Vec<u32>> = paths.into_iter().rev().zip(1..).map(urgencies).collect();
        future.reverse();
        Self::with_policy(pages, page_tokens, Box::new(Optimal::new(future)))
    }

    fn with_policy(pages: usize, page_tokens: usize, policy: Box<dyn Policy>) -> Result<Self> {
        check_page_tokens(page_tokens)?;
        let tier =
            TierPlan { frames: Grid::frames_in(pages as u64, 1), budget: pages as u64, policy };
        let page_cost = Cost { frames: ByTier([1; 2]), bytes: 1 };
        let plan = IndexPlan {
            key_len: page_tokens,
            page_cost,
            pages_need_checkpoint: false,
            default_share: 1.0,
        };
        Ok(Self {
            index: Index::single_tier(plan, tier),
            page_tokens,
            scope: Scope::first(Model::new(""), [0; 32], Default::default()),
        })
    }

    /// Plays a request that arrives at `now`, and returns the tokens in the pages that it hits.
    pub fn request(
        &mut self,
        tenant: &str,
        prompt: &[u32],
        reply_tokens: usize,
        now: Duration,
    ) -> usize {
        self.index.set_time(now);
        self.serve(tenant, prompt, reply_tokens).0 * self.page_tokens
    }

    /// Returns the pages hit, and the last one cached.
    fn serve(
        &mut self,
        tenant: &str,
        tokens: &[u32],
        reply_tokens: usize,
    ) -> (usize, Option<NodeId>) {
        if self.scope.owner.tenant != tenant {
            self.scope = self.scope.tenant(tenant);
        }
        let rules = HitRules {
            page_tokens: self.page_tokens,
            lookahead: 0,
            alignment: 1,
            needs_checkpoint: false,
            paged: false,
        };
        let (index, prompt) = (&mut self.index, Prompt { scope: &self.scope, tokens, rules });
        let found = index.find(&prompt);
        let root =
            index.pin_root(&prompt.scope.owner).expect("the planner's model is never reloaded");
        let known = found.last.unwrap_or(root);
        index.move_pin(root, known);
        found.last.into_iter().for_each(|last| index.visit(Occasion::Lookup, last, None));

        let mut admission = Admission::after(known);
        index.admit(&Offer { prompt, checkpoint: None, blocks: None }, &mut admission, usize::MAX);
        let Admission { last, fresh, .. } = admission;
        fresh.iter().for_each(|entry| _ = index.publish(entry.node, Checksum::default()));
        index.visit(Occasion::Store { reply_tokens }, last, None);
        let cached = Some(last).filter(|&last| index.depth(last) > 0);
        index.unpin(last);
        (found.pages, cached)
    }
}

fn check_page_tokens(page_tokens: usize) -> Result<()> {
    Error::check_limit("the page size in tokens", page_tokens, Layout::MAX_PAGE_TOKENS)?;
    if page_tokens == 0 {
        return Err(Error::Configuration("a page needs a token or more".into()));
    }
    Ok(())
}
