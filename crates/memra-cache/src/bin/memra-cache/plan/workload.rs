//! Plays a trace through the planner that suits the model.

use anyhow::Result;
use memra_cache::{CheckpointPlanner, CheckpointSizes, Eviction, PlannedRequest, Planner};

use crate::Policy;
use crate::trace::Request;

/// The requests, with one token standing for each `step` that always go together.
pub(super) struct Workload<'a> {
    requests: &'a [Request],
    step: usize,
    page_tokens: usize,
    /// For a model that hits only at checkpoints.
    checkpoints: Option<CheckpointSizes>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(
        requests: &'a [Request],
        page_tokens: usize,
        page_bytes: Option<u64>,
        checkpoint_bytes: u64,
    ) -> Self {
        let step = requests.iter().map(|request| request.grain).fold(page_tokens, common_divisor);
        let checkpoints = page_bytes.filter(|_| checkpoint_bytes > 0).map(|page_bytes| {
            CheckpointSizes { page_tokens: page_tokens / step, page_bytes, checkpoint_bytes }
        });
        Self { requests, step, page_tokens, checkpoints }
    }

    /// The tokens hit in a tier that has the size of `pages` pages.
    pub(super) fn hit_tokens(&self, pages: usize, policy: Policy) -> Result<u64> {
        let page = self.page_tokens / self.step;
        let mut planner = match (policy.eviction(), self.checkpoints) {
            (Some(eviction), Some(sizes)) => {
                let budget = sizes.page_bytes.saturating_mul(pages as u64);
                return Ok(self.checkpoint_hits(CheckpointPlanner::new(budget, sizes, eviction)?));
            }
            (Some(eviction), None) => Planner::new(pages, page, eviction)?,
            // A checkpoint needs all its pages, so the best that pages can do bounds any model.
            (None, _) => Planner::optimal(
                pages,
                page,
                self.requests.iter().map(|request| (&*request.tenant, request.tokens(self.step))),
            )?,
        };
        // As in the cache, a wholly cached prompt still has its last token to compute.
        let hits = self
            .requests
            .iter()
            .map(|request| self.play(&mut planner, request).min(request.len.saturating_sub(1)));
        Ok(hits.map(|tokens| tokens as u64).sum())
    }

    fn play(&self, planner: &mut Planner, request: &Request) -> usize {
        planner.request(
            &request.tenant,
            &request.tokens(self.step),
            request.reply_tokens,
            request.arrival,
        ) * self.step
    }

    fn checkpoint_hits(&self, mut planner: CheckpointPlanner) -> u64 {
        let play = |request: &Request| {
            let tokens = request.tokens(self.step);
            let mut planned = PlannedRequest::new(&request.tenant, &tokens);
            planned.longest_hit = request.len.saturating_sub(1) / self.step;
            // A trace gives a partial block an id of its own, which no later turn shares.
            planned.shareable_tokens = (request.len - request.len % request.grain) / self.step;
            planned.reply_tokens = request.reply_tokens;
            planned.arrival = request.arrival;
            (planner.request(&planned) * self.step) as u64
        };
        self.requests.iter().map(play).sum()
    }

    /// Powers of two, up to room for everything.
    pub(super) fn sweep(&self) -> Result<Vec<usize>> {
        let everything = self.everything()?;
        Ok((0..9).rev().map(|halvings| everything >> halvings).filter(|&pages| pages > 0).collect())
    }

    /// A power of two of pages that has room for every distinct page and every checkpoint.
    pub(super) fn everything(&self) -> Result<usize> {
        let mut unbounded = Planner::new(usize::MAX, self.page_tokens / self.step, Eviction::Lru)?;
        let checkpoint_pages =
            self.checkpoints.map_or(0, |sizes| sizes.checkpoint_bytes.div_ceil(sizes.page_bytes));
        // A request stores at most two checkpoints.
        let new_pages = |request: &Request| {
            (request.len - self.play(&mut unbounded, request)) / self.page_tokens
                + 2 * checkpoint_pages as usize
        };
        Ok(self.requests.iter().map(new_pages).sum::<usize>().next_power_of_two())
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
