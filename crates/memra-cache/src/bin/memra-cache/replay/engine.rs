//! What an engine does for one request, with its own buffers or with a block pool.

use std::time::Duration;

use anyhow::{Result, ensure};
use memra_cache::{Arrangement, Builder, Cache, Layout, Pool, Scope, State};
use memra_core::{DType, Device, Stream};
use memra_pinned::Headroom;
use memra_tensor::{Root, ViewMut};

use super::model::{Pass, StandIn};
use super::planes::{Group, Planes};
use crate::size;
use crate::trace::Request;

/// A copying engine's blocks have nothing to do with the cache's pages.
pub(super) const BLOCK_TOKENS: usize = 64;
pub(super) const REMOTE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Engine {
    pub(super) cache: Cache,
    /// A paged engine serves as much of a longer prompt as its pool holds.
    pub(super) most_tokens: usize,
    stream: Stream,
    model: StandIn,
    buffers: Vec<Buffer>,
    /// A copying engine's blocks, shuffled. `None` for a paged one.
    scattered: Option<Vec<u32>>,
}

/// A group's memory: `[planes, blocks, block_rows, row_bytes]`.
pub(super) struct Buffer {
    pub(super) group: Group,
    pub(super) root: Root,
    pub(super) blocks: usize,
    pub(super) block_rows: usize,
}

impl Engine {
    pub(super) fn copying(planes: &Planes, builder: Builder, longest: usize) -> Result<Self> {
        let scattered = scattered(longest);
        let buffers =
            allocate(&planes.layout.devices()[0], &planes.groups, scattered.len(), BLOCK_TOKENS)?;
        Self::new(planes, builder, buffers, longest, Some(scattered))
    }

    pub(super) fn paged(
        planes: &Planes,
        builder: Builder,
        pool_bytes: u64,
        longest: usize,
    ) -> Result<Self> {
        let layout = &planes.layout;
        let blocks = (pool_bytes / layout.page_bytes()) as usize;
        ensure!(
            blocks > 0,
            "a paged engine needs a --device-cache of at least one page, {}",
            size::bytes(layout.page_bytes())
        );
        let mut buffers =
            allocate(&layout.devices()[0], &planes.groups, blocks, layout.page_tokens())?;
        let mut views = Vec::new();
        for buffer in buffers.iter_mut().filter(|buffer| buffer.group.tokens_per_row.is_some()) {
            views.extend(buffer.planes()?);
        }
        // SAFETY: `serve` touches only its table's blocks, on the stream that it gives.
        let pool = unsafe { Pool::register(layout, views)? };
        Self::new(
            planes,
            builder.pool(pool),
            buffers,
            longest.min(blocks * layout.page_tokens()),
            None,
        )
    }

    fn new(
        planes: &Planes,
        builder: Builder,
        buffers: Vec<Buffer>,
        most_tokens: usize,
        scattered: Option<Vec<u32>>,
    ) -> Result<Self> {
        let cache = builder.build()?;
        let stream = cache.layout().devices()[0].stream()?;
        let model = StandIn::new(&stream, &planes.source, most_tokens, buffers[0].blocks)?;
        Ok(Self { cache, most_tokens, stream, model, buffers, scattered })
    }

    /// Returns how many tokens hit.
    pub(super) fn serve(&mut self, scope: &Scope, request: &Request) -> Result<usize> {
        let mut tokens = request.tokens(1);
        tokens.truncate(self.most_tokens);
        self.model.set_prompt(&request.tenant, &tokens)?;
        let pooled = self.pooled();
        let Self { cache, stream, model, buffers, scattered, .. } = self;
        let (stream, layout) = (&*stream, cache.layout());

        cache.prefetch(scope, &tokens, REMOTE_TIMEOUT)?.wait();
        let mut lease = cache.lookup(scope, &tokens)?;
        let stops = stops(layout, lease.matched_tokens(), tokens.len(), request.grain);
        let (mut table, hit) = match scattered {
            Some(scattered) => {
                // Another request's bytes must never be where this one's belong.
                scattered.rotate_left(1);
                model.set_table(scattered)?;
                (
                    None,
                    lease
                        .restore_and_wait(state(layout, buffers)?.blocks(scattered), stream)?
                        .tokens(),
                )
            }
            None => {
                let (mut table, restored) =
                    lease.into_table(&state(layout, &mut buffers[pooled..])?, stream)?;
                let hit = restored.wait()?.tokens();
                table.grow(tokens.len(), stream)?;
                model.set_table(table.blocks())?;
                (Some(table), hit)
            }
        };
        // SAFETY: the prompt and the table are set, and cover every token.
        let sweep =
            |pass, buffers: &[Buffer], tokens| unsafe { model.sweep(pass, buffers, tokens) };
        sweep(Pass::Compare, buffers, 0..hit)?;

        let mut computed = hit;
        for stop in
            stops.into_iter().filter(|&stop| stop > hit || stop > 0 && !layout.needs_checkpoint())
        {
            sweep(Pass::Write, buffers, computed..stop)?;
            computed = stop;
            let mut state = state(layout, &mut buffers[pooled..])?;
            state.set_reply_tokens(request.reply_tokens);
            match (&mut table, &scattered) {
                (Some(table), _) => table.publish(&tokens[..stop], &state, stream)?,
                (None, blocks) => cache.store(
                    scope,
                    &tokens[..stop],
                    state.blocks(blocks.as_deref().unwrap_or_default()),
                    stream,
                )?,
            }
            .wait()?;
        }
        drop(table);
        cache.settle()?;
        Ok(hit)
    }

    /// How many of the buffers are the pool. They come first.
    fn pooled(&self) -> usize {
        let rows = self.buffers.iter().filter(|buffer| buffer.group.tokens_per_row.is_some());
        if self.scattered.is_some() { 0 } else { rows.count() }
    }

    /// Its cache, its stream, and its pool if it has one.
    pub(super) fn into_parts(mut self) -> (Cache, Stream, Vec<Buffer>) {
        self.buffers.truncate(self.pooled());
        (self.cache, self.stream, self.buffers)
    }

    pub(super) fn wrong_bytes(&self) -> Result<u64> {
        self.model.wrong_bytes()
    }
}

/// Where to store. A model that needs checkpoints takes one where the prompt leaves the cached tree,
/// and one at the last boundary that a later turn can share.
fn stops(layout: &Layout, matched: usize, len: usize, grain: usize) -> Vec<usize> {
    let whole_pages = |tokens: usize| tokens - tokens % layout.page_tokens();
    if !layout.needs_checkpoint() {
        return vec![whole_pages(len)];
    }
    let end = whole_pages(len - len % grain);
    if matched < end { vec![matched, end] } else { vec![end] }
}

/// Binds `buffers`, which hold the last of the layout's planes.
pub(super) fn state<'a>(layout: &Layout, buffers: &'a mut [Buffer]) -> Result<State<'a>> {
    let (mut state, count) = (State::new(layout), layout.planes().len());
    let mut numbers =
        count - buffers.iter().map(|buffer| buffer.group.planes).sum::<usize>()..count;
    for buffer in buffers {
        for (view, number) in buffer.planes()?.into_iter().zip(&mut numbers) {
            state.bind_as(number, view, Arrangement::Blocks)?;
        }
    }
    Ok(state)
}

/// A copying engine's blocks for so many tokens, shuffled.
pub(super) fn scattered(tokens: usize) -> Vec<u32> {
    let mut blocks: Vec<u32> = (0..tokens.div_ceil(BLOCK_TOKENS).max(1) as u32).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    blocks
}

pub(super) fn allocate(
    device: &Device,
    groups: &[Group],
    blocks: usize,
    block_tokens: usize,
) -> Result<Vec<Buffer>> {
    let allocate = |&group: &Group| {
        let (blocks, block_rows) =
            group.tokens_per_row.map_or((1, 1), |pooled| (blocks, block_tokens / pooled));
        Buffer::new(device, group, blocks, block_rows)
    };
    groups.iter().map(allocate).collect()
}

impl Buffer {
    pub(super) fn new(
        device: &Device,
        group: Group,
        blocks: usize,
        block_rows: usize,
    ) -> Result<Self> {
        let bytes = [blocks, block_rows, group.row_bytes]
            .into_iter()
            .fold(group.planes, usize::saturating_mul);
        if let Some(headroom) = Headroom::measure().filter(|_| !device.is_cuda()) {
            ensure!(
                bytes as u64 <= headroom.usable(),
                "the engine needs {} for its own state, and {headroom}",
                size::bytes(bytes as u64)
            );
        }
        Ok(Self { group, root: Root::alloc(device, bytes)?, blocks, block_rows })
    }

    fn planes(&mut self) -> Result<Vec<ViewMut<'_>>> {
        let Group { planes, row_bytes, .. } = self.group;
        let (mut rest, mut views) = (
            self.root.view_mut(DType::U8, &[planes, self.blocks, self.block_rows, row_bytes])?,
            Vec::new(),
        );
        for _ in 0..planes {
            let (first, others) = rest.split_at(0, 1)?;
            views.push(first.select(0, 0)?);
            rest = others;
        }
        Ok(views)
    }
}
