//! Plays a trace through the planner that suits the model.

use anyhow::Result;
use memra_cache::{CheckpointPlanner, CheckpointSizes, Eviction, PlannedRequest, Planner};

use super::packing::Stored;
use crate::Policy;
use crate::trace::{Request, common_divisor};

/// The requests, with one token standing for each `step` that always go together.
#[derive(Clone, Copy)]
pub(super) struct Workload<'a> {
    requests: &'a [Request],
    step: usize,
    page_tokens: usize,
    sizes: CheckpointSizes,
}

impl<'a> Workload<'a> {
    /// With no `stored` sizes, the model is dense and its pages can only be counted.
    pub(super) fn new(requests: &'a [Request], page_tokens: usize, stored: Option<Stored>) -> Self {
        let step = requests.iter().map(Request::block_tokens).fold(page_tokens, common_divisor);
        let (page_bytes, checkpoint_bytes) =
            stored.map_or((1, 0), |stored| (stored.page_bytes, stored.checkpoint_bytes));
        let sizes = CheckpointSizes::new(page_tokens / step, page_bytes, checkpoint_bytes);
        Self { requests, step, page_tokens, sizes }
    }

    /// The size of so many pages.
    pub(super) fn bytes(&self, pages: usize) -> u64 {
        self.sizes.page_bytes.saturating_mul(pages as u64)
    }

    /// The tokens hit in a tier that has the size of `pages` pages.
    pub(super) fn hit_tokens(&self, pages: usize, policy: Policy) -> Result<u64> {
        let page = self.sizes.page_tokens;
        let mut planner = match policy.eviction() {
            Some(eviction) if self.sizes.checkpoint_bytes > 0 => {
                let planner = CheckpointPlanner::new(self.bytes(pages), self.sizes, eviction)?;
                return Ok(self.sized_hits(planner));
            }
            Some(eviction) => Planner::new(pages, page, eviction)?,
            // A checkpoint needs all its pages, so the best that pages can do bounds any model.
            None => Planner::optimal(
                pages,
                page,
                self.requests.iter().map(|request| (&*request.tenant, request.tokens(self.step))),
            )?,
        };
        Ok(self.sum_hits(|request| self.play(&mut planner, request)))
    }

    /// The tokens hit in a host tier and a disk tier together.
    pub(super) fn hit_tokens_with_disk(
        &self,
        host_bytes: u64,
        disk_bytes: u64,
        eviction: Eviction,
    ) -> Result<u64> {
        let planner = CheckpointPlanner::new(host_bytes, self.sizes, eviction)?;
        Ok(self.sized_hits(planner.with_key_tokens(self.page_tokens)?.with_disk(disk_bytes)?))
    }

    fn sum_hits(&self, mut play: impl FnMut(&Request) -> usize) -> u64 {
        // As in the cache, a wholly cached prompt still has its last token to compute.
        let hit = |request| play(request).min(request.len.saturating_sub(1)) as u64;
        self.requests.iter().map(hit).sum()
    }

    fn play(&self, planner: &mut Planner, request: &Request) -> usize {
        planner.request(
            &request.tenant,
            &request.tokens(self.step),
            request.reply_tokens,
            request.arrival,
        ) * self.step
    }

    fn sized_hits(&self, mut planner: CheckpointPlanner) -> u64 {
        self.sum_hits(|request| {
            let tokens = request.tokens(self.step);
            let mut planned = PlannedRequest::new(&request.tenant, &tokens);
            planned.longest_hit = tokens.len();
            if self.sizes.checkpoint_bytes > 0 {
                planned.longest_hit = request.len.saturating_sub(1) / self.step;
                planned.shareable_tokens = (request.len - request.len % request.grain) / self.step;
            }
            planned.reply_tokens = request.reply_tokens;
            planned.arrival = request.arrival;
            planner.request(&planned) * self.step
        })
    }

    /// Powers of two, up to room for everything.
    pub(super) fn sweep(&self) -> Result<Vec<usize>> {
        let everything = self.everything()?;
        Ok((0..9).rev().map(|halvings| everything >> halvings).filter(|&pages| pages > 0).collect())
    }

    /// A power of two of pages that has room for every distinct page and every checkpoint.
    pub(super) fn everything(&self) -> Result<usize> {
        let mut unbounded = Planner::new(usize::MAX, self.sizes.page_tokens, Eviction::Lru)?;
        // A request stores at most two checkpoints.
        let new_pages = |request: &Request| {
            (request.len - self.play(&mut unbounded, request)) / self.page_tokens
                + 2 * self.checkpoint_pages()
        };
        Ok(self.requests.iter().map(new_pages).sum::<usize>().next_power_of_two())
    }

    /// The pages that the longest prompt takes, with the checkpoint that it restores and a new one.
    pub(super) fn longest_request(&self) -> usize {
        let tokens = self.requests.iter().map(|request| request.len).max().unwrap_or(0);
        tokens.div_ceil(self.page_tokens).max(1) + 2 * self.checkpoint_pages()
    }

    /// A size of disk that has room for `pages` pages, whatever their records' headers take.
    pub(super) fn ample_disk(&self, pages: usize) -> u64 {
        let record = self.sizes.page_bytes + 4 * self.page_tokens as u64 + (32 << 10);
        record.saturating_mul(pages as u64)
    }

    fn checkpoint_pages(&self) -> usize {
        self.sizes.checkpoint_bytes.div_ceil(self.sizes.page_bytes) as usize
    }
}
