//! One request of a continuous-batching engine, from its lookup to its last token.

use std::ops::Range;

use anyhow::Result;
use memra_cache::{
    BlockTable, Error, Layout, Lease, LoadStatus, Restored, Scope, State, Ticket, Tier,
};
use memra_core::Stream;

use super::super::engine::{self, BLOCK_TOKENS, Buffer, REMOTE_TIMEOUT};
use super::super::model::{Pass, StandIn};
use super::super::planes::Planes;
use super::Context;
use crate::trace::Request;

/// The memory that one request in flight has to itself.
pub(super) struct Slot {
    model: StandIn,
    /// Its planes that are not in the pool.
    buffers: Vec<Buffer>,
    /// A copying engine's blocks, shuffled.
    scattered: Vec<u32>,
}

pub(super) struct Sequence {
    slot: Slot,
    scope: Scope,
    /// The prompt, and then the reply that it is going to get.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// How many of the prompt's last tokens no later prompt of the trace can share.
    unshared: usize,
    /// How many tokens have their state in place, and how many of those are in the cache.
    computed: usize,
    stored: usize,
    /// The positions of the checkpoints still to store.
    checkpoints: Vec<usize>,
    has_restored: bool,
    pub(super) phase: Phase,
}

#[expect(
    clippy::large_enum_variant,
    reason = "there is one for each request, and it changes often"
)]
pub(super) enum Phase {
    /// It waits for room, with its state if it was parked.
    Queued(Option<Lease>),
    Loading {
        lease: Lease,
        parked: bool,
    },
    Restoring(Memory, Ticket<Restored>),
    Running(Memory),
    Parking(Ticket<Lease>),
}

/// Through what a request stores.
pub(super) enum Memory {
    Paged(BlockTable),
    Copying(Lease),
}

impl Slot {
    pub(super) fn new(
        planes: &Planes,
        stream: &Stream,
        pool: &[Buffer],
        most_tokens: usize,
    ) -> Result<Self> {
        let scattered = if pool.is_empty() { engine::scattered(most_tokens) } else { Vec::new() };
        let buffers = engine::allocate(
            stream.device(),
            &planes.groups[pool.len()..],
            scattered.len(),
            BLOCK_TOKENS,
        )?;
        let blocks = pool.first().map_or(scattered.len(), |rows| rows.blocks);
        Ok(Self {
            model: StandIn::new(stream, &planes.source, most_tokens, blocks)?,
            buffers,
            scattered,
        })
    }

    pub(super) fn wrong_bytes(&self) -> Result<u64> {
        self.model.wrong_bytes()
    }

    /// Its state, and a copying engine's block table.
    fn bind(&mut self, layout: &Layout) -> Result<(State<'_>, &[u32])> {
        Ok((engine::state(layout, &mut self.buffers)?, &self.scattered))
    }

    fn sweep(&self, pass: Pass, pool: &[Buffer], tokens: Range<usize>) -> Result<()> {
        // SAFETY: the prompt was set at the start, and the table whenever it grew.
        unsafe { self.model.sweep(pass, pool.iter().chain(&self.buffers), tokens) }
    }
}

impl Sequence {
    pub(super) fn new(
        mut slot: Slot,
        scope: Scope,
        request: &Request,
        number: u32,
        most_tokens: usize,
    ) -> Result<Self> {
        let mut tokens = request.tokens(1);
        // A trace does not say what its replies were, so no later prompt repeats one.
        tokens.resize(
            most_tokens.min(request.len.saturating_add(request.reply_tokens)),
            u32::MAX - number,
        );
        slot.model.set_prompt(&request.tenant, &tokens)?;
        // Another request's bytes must never be where this one's belong.
        let turn = slot.scattered.len().min(1);
        slot.scattered.rotate_left(turn);
        slot.model.set_table(&slot.scattered)?;
        let prompt_len = request.len.min(tokens.len());
        Ok(Self {
            slot,
            scope,
            tokens,
            prompt_len,
            unshared: prompt_len % request.grain,
            computed: 0,
            stored: 0,
            checkpoints: Vec::new(),
            has_restored: false,
            phase: Phase::Queued(None),
        })
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running(_))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_running() && self.computed == self.tokens.len()
    }

    /// How many tokens are known: the prompt, and as much of the reply as has been sampled.
    fn known(&self) -> usize {
        self.prompt_len.max(self.computed + 1).min(self.tokens.len())
    }

    /// How many more blocks those tokens may take.
    pub(super) fn blocks_wanted(&self, page_tokens: usize) -> usize {
        let held = match &self.phase {
            Phase::Restoring(Memory::Paged(table), _) | Phase::Running(Memory::Paged(table)) => {
                table.blocks().len()
            }
            _ => 0,
        };
        self.known().div_ceil(page_tokens).saturating_sub(held)
    }

    /// Looks a queued request up. Returns false if it should wait for an equal prompt instead.
    pub(super) fn start(
        &mut self,
        Context { cache, calls, has_remote, .. }: &mut Context,
    ) -> Result<bool> {
        if let Phase::Queued(parked) = &mut self.phase
            && let Some(lease) = parked.take()
        {
            self.phase = Phase::Loading { lease, parked: true };
            return Ok(true);
        }
        let prompt = &self.tokens[..self.known()];
        let probe = calls.time(|| cache.probe(&self.scope, prompt))?;
        if probe.upcoming_tokens() > probe.tokens() {
            return Ok(false);
        }
        let lease = calls.time(|| match has_remote {
            true => cache.lookup_remote(&self.scope, prompt, REMOTE_TIMEOUT),
            false => cache.lookup(&self.scope, prompt),
        })?;
        self.phase = Phase::Loading { lease, parked: false };
        Ok(true)
    }

    /// Goes on to the next phase if what it waits for has happened.
    pub(super) fn poll(&mut self, context: &mut Context) -> Result<()> {
        let calls = &mut context.calls;
        self.phase = match std::mem::replace(&mut self.phase, Phase::Queued(None)) {
            Phase::Loading { mut lease, parked } => match calls.time(|| lease.poll()) {
                LoadStatus::Loading => Phase::Loading { lease, parked },
                _ => self.restore(context, lease, parked)?,
            },
            Phase::Restoring(memory, mut ticket) => match calls.time(|| ticket.poll()) {
                Some(restored) => self.resume(context, memory, &restored?)?,
                None => Phase::Restoring(memory, ticket),
            },
            Phase::Parking(mut ticket) => match calls.time(|| ticket.poll()) {
                Some(lease) => Phase::Queued(Some(lease?)),
                None => Phase::Parking(ticket),
            },
            other => other,
        };
        Ok(())
    }

    fn restore(&mut self, context: &mut Context, mut lease: Lease, parked: bool) -> Result<Phase> {
        let Context { cache, restores, calls, pool, .. } = context;
        if !parked {
            self.checkpoints =
                lease.plan_checkpoints(self.known() - self.prompt_len + self.unshared);
        }
        let (state, scattered) = self.slot.bind(cache.layout())?;
        if pool.is_empty() {
            let ticket = calls.time(|| lease.restore(state.blocks(scattered), &*restores))?;
            return Ok(Phase::Restoring(Memory::Copying(lease), ticket));
        }
        let restored = calls.time(|| lease.restore_paged(&state, &*restores));
        // A lease that waits keeps its blocks from the others, unless it is a parked request's.
        let kept = calls.time(|| Some(lease).filter(|_| parked && restored.is_err()));
        match restored {
            Ok((table, ticket)) => Ok(Phase::Restoring(Memory::Paged(table), ticket)),
            Err(Error::NoRoom { .. }) => Ok(Phase::Queued(kept)),
            Err(error) => Err(error.into()),
        }
    }

    fn resume(
        &mut self,
        context: &mut Context,
        mut memory: Memory,
        restored: &Restored,
    ) -> Result<Phase> {
        (self.computed, self.stored) = (restored.tokens(), 0);
        if !std::mem::replace(&mut self.has_restored, true) {
            Tier::ALL.iter().for_each(|&tier| {
                context.hit_tokens[tier as usize] += restored.tokens_from(tier) as u64
            });
        }
        if let Memory::Paged(table) = &mut memory {
            context.calls.time(|| table.grow(self.computed, &context.compute))?;
            self.slot.model.set_table(table.blocks())?;
        }
        self.checkpoints.retain(|&position| position > self.computed);
        self.slot.sweep(Pass::Compare, &context.pool, 0..self.computed)?;
        Ok(Phase::Running(memory))
    }

    /// Computes one token of the reply, or as much of the prompt as `budget` allows. Returns whether
    /// the pool had room for that, or `None` if there was nothing to do.
    pub(super) fn forward(
        &mut self,
        context: &mut Context,
        budget: &mut usize,
    ) -> Result<Option<bool>> {
        let Context { cache, compute, calls, pool, .. } = context;
        let stop = self.checkpoints.first().copied();
        let end = self.known().min(stop.unwrap_or(usize::MAX));
        let end =
            if self.computed < self.prompt_len { end.min(self.computed + *budget) } else { end };
        let (Phase::Running(memory), true) = (&mut self.phase, end > self.computed) else {
            return Ok(None);
        };
        let (layout, page_tokens) = (cache.layout(), cache.layout().page_tokens());
        if let Memory::Paged(table) = memory
            && end > table.blocks().len() * page_tokens
        {
            match calls.time(|| table.grow(end, &*compute)) {
                Err(Error::NoRoom { .. }) => return Ok(Some(false)),
                grown => grown?,
            }
            self.slot.model.set_table(table.blocks())?;
        }
        self.slot.sweep(Pass::Write, pool, self.computed..end)?;
        *budget -= end.min(self.prompt_len).saturating_sub(self.computed);
        self.computed = end;

        // Pages of a pool are published for the whole step at once. The rest is stored here.
        let has_page = end / page_tokens > self.stored / page_tokens && !layout.needs_checkpoint();
        if stop == Some(end) || has_page && pool.is_empty() {
            let ((mut state, scattered), tokens) = (self.slot.bind(layout)?, &self.tokens[..end]);
            state.set_reply_tokens(self.tokens.len() - self.prompt_len);
            calls.time(|| match memory {
                Memory::Paged(table) => table.publish(tokens, &state, &*compute).map(drop),
                Memory::Copying(lease) => {
                    lease.store(tokens, state.blocks(scattered), &*compute).map(drop)
                }
            })?;
            self.checkpoints.retain(|&position| position > end);
            self.stored = end;
        }
        Ok(Some(true))
    }

    /// Its table and its tokens, if it has filled a block since they were last taken.
    pub(super) fn unpublished(&mut self) -> Option<(&mut BlockTable, &[u32])> {
        let Phase::Running(Memory::Paged(table)) = &mut self.phase else { return None };
        let page_tokens = table.page_tokens();
        let has_page = self.computed / page_tokens > self.stored / page_tokens;
        has_page.then(|| {
            self.stored = self.computed;
            (table, &self.tokens[..self.computed])
        })
    }

    /// Gives up its blocks. If the host cannot take its state, it will be computed again.
    pub(super) fn preempt(
        &mut self,
        Context { cache, compute, calls, .. }: &mut Context,
    ) -> Result<()> {
        let Phase::Running(Memory::Paged(mut table)) =
            std::mem::replace(&mut self.phase, Phase::Queued(None))
        else {
            unreachable!("only a pool runs out of room");
        };
        let (state, _) = self.slot.bind(cache.layout())?;
        match calls.time(|| table.park(self.computed, &state, &*compute)) {
            Ok(ticket) => self.phase = Phase::Parking(ticket),
            Err(Error::NoRoom { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        calls.time(|| drop(table));
        Ok(())
    }

    /// Compares all its state once more, in case anything wrote its blocks while it ran.
    pub(super) fn finish(self, context: &mut Context) -> Result<Slot> {
        self.slot.sweep(Pass::Compare, &context.pool, 0..self.computed)?;
        context.calls.time(|| drop(self.phase));
        Ok(self.slot)
    }
}
