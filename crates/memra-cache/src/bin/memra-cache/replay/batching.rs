//! A continuous-batching engine: many requests in flight, and a scheduler that never waits for the
//! cache.

mod sequence;

use std::time::Duration;

use anyhow::Result;
use memra_cache::{Cache, Scope, Tier};
use memra_core::Stream;

use super::calls::{Calls, Percentiles};
use super::engine::{Buffer, Engine};
use super::planes::Planes;
use crate::trace::Request;
use sequence::{Phase, Sequence, Slot};

/// How many prompt tokens one step computes, beside one token for each request that is decoding.
const PREFILL_TOKENS: usize = 8192;
/// The pause of a step in which every request is waiting for something.
const IDLE: Duration = Duration::from_micros(50);

/// What a run with several requests in flight adds to the report.
pub(super) struct Scheduling {
    pub(super) concurrency: usize,
    pub(super) preemptions: u64,
    pub(super) calls: Percentiles,
}

/// What every request's step uses.
struct Context {
    cache: Cache,
    compute: Stream,
    /// Restores go here, so that they overlap other requests' steps.
    restores: Stream,
    /// A paged engine's rows. A copying engine has none.
    pool: Vec<Buffer>,
    has_remote: bool,
    calls: Calls,
    /// The tokens of each request's first restore, by tier.
    hit_tokens: [u64; 4],
}

pub(super) struct Scheduler {
    context: Context,
    most_tokens: usize,
    /// Oldest first.
    in_flight: Vec<Sequence>,
    free_slots: Vec<Slot>,
    preemptions: u64,
}

impl Scheduler {
    pub(super) fn new(
        engine: Engine,
        planes: &Planes,
        concurrency: usize,
        has_remote: bool,
    ) -> Result<Self> {
        let most_tokens = engine.most_tokens;
        let (cache, compute, pool) = engine.into_parts();
        let slot = |_| Slot::new(planes, &compute, &pool, most_tokens);
        let free_slots = (0..concurrency).map(slot).collect::<Result<_>>()?;
        let (restores, calls) = (compute.device().stream()?, Calls::default());
        let context =
            Context { cache, compute, restores, pool, has_remote, calls, hit_tokens: [0; 4] };
        Ok(Self { context, most_tokens, in_flight: Vec::new(), free_slots, preemptions: 0 })
    }

    /// Steps until there is a free slot, and gives it to `request`.
    pub(super) fn submit(&mut self, scope: Scope, request: &Request, number: u32) -> Result<()> {
        loop {
            if let Some(slot) = self.free_slots.pop() {
                self.in_flight.push(Sequence::new(slot, scope, request, number, self.most_tokens)?);
                return Ok(());
            }
            self.step()?;
        }
    }

    /// Steps until every request has finished.
    pub(super) fn drain(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.step()?;
        }
        Ok(())
    }

    pub(super) fn hit_tokens(&self, tier: Tier) -> u64 {
        self.context.hit_tokens[tier as usize]
    }

    pub(super) fn wrong_bytes(&self) -> Result<u64> {
        self.free_slots.iter().map(Slot::wrong_bytes).sum()
    }

    pub(super) fn summary(&mut self) -> Scheduling {
        let (concurrency, calls) = (self.free_slots.len(), self.context.calls.percentiles());
        Scheduling { concurrency, preemptions: self.preemptions, calls }
    }

    fn step(&mut self) -> Result<()> {
        self.admit()?;
        let (mut budget, mut is_idle, mut is_full) = (PREFILL_TOKENS, true, false);
        for sequence in &mut self.in_flight {
            match sequence.forward(&mut self.context, &mut budget)? {
                Some(true) => is_idle = false,
                Some(false) => is_full = true,
                None => {}
            }
        }
        let Context { cache, compute, calls, .. } = &mut self.context;
        let tables: Vec<_> = self.in_flight.iter_mut().filter_map(Sequence::unpublished).collect();
        if !tables.is_empty() {
            calls.time(|| cache.publish(tables, &*compute).map(drop))?;
        }
        for sequence in self.in_flight.extract_if(.., |sequence| sequence.is_finished()) {
            self.free_slots.push(sequence.finish(&mut self.context)?);
        }
        if is_full
            && let Some(youngest) =
                self.in_flight.iter_mut().rfind(|sequence| sequence.is_running())
        {
            youngest.preempt(&mut self.context)?;
            self.preemptions += 1;
        }
        // A real engine waits here for the tokens that it has sampled.
        self.context.compute.synchronize()?;
        if is_idle {
            std::thread::sleep(IDLE);
        }
        Ok(())
    }

    /// Moves each request that is not running yet as far on as it can go without waiting.
    fn admit(&mut self) -> Result<()> {
        let context = &mut self.context;
        let is_queued = |sequence: &Sequence| matches!(sequence.phase, Phase::Queued(_));
        let mut free = match self.in_flight.iter().any(is_queued) && !context.pool.is_empty() {
            true => context.calls.time(|| context.cache.free_blocks()),
            false => usize::MAX,
        };
        let page_tokens = context.cache.layout().page_tokens();
        let started = || self.in_flight.iter().filter(|sequence| !is_queued(sequence));
        // Blocks are promised to the prompts that have started. Replies get theirs as they come.
        free = free
            .saturating_sub(started().map(|sequence| sequence.blocks_wanted(page_tokens)).sum());
        let mut is_alone = started().next().is_none();
        let mut has_no_room = false;
        for sequence in &mut self.in_flight {
            if is_queued(sequence) {
                let wanted = sequence.blocks_wanted(page_tokens);
                has_no_room |= wanted > free && !is_alone;
                if has_no_room || !sequence.start(context)? {
                    continue;
                }
                (free, is_alone) = (free.saturating_sub(wanted), false);
            }
            sequence.poll(context)?;
        }
        Ok(())
    }
}
