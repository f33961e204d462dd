//! An engine's memory, with random or given state in shuffled blocks.

use anyhow::{Result, ensure};
use memra_cache::{
    Arrangement, Attention, Builder, Cache, Layout, Model, Place, Scope, State, Tier,
};
use memra_core::{DType, Device, Stream};
use memra_tensor::{Root, ViewMut};

use crate::state::Sample;

pub(super) const PAGE_TOKENS: usize = 16;
pub(super) const GIB: usize = 1 << 30;

/// Llama-3-8B's layers with `kv_heads` of its heads. With all 8, a block of one plane is 32 KiB.
pub(super) fn llama(device: &Device, kv_heads: usize) -> Result<Layout> {
    Ok(Layout::dense(device, PAGE_TOKENS, 32, Attention::new(kv_heads, 128, DType::BF16))?)
}

/// A host budget that holds `bytes` of entries, even if they do not shrink.
pub(super) fn room_for(bytes: usize) -> u64 {
    (bytes + bytes / 32) as u64
}

pub(super) struct Engine {
    pub(super) layout: Layout,
    pub(super) stream: Stream,
    /// The state's tokens, and one more to compute.
    pub(super) prompt: Vec<u32>,
    table: Vec<u32>,
    planes: Vec<Root>,
}

impl Engine {
    /// `state_bytes` gives the size of each plane that has no rows, by its number.
    pub(super) fn new(
        layout: &Layout,
        tokens: usize,
        state_bytes: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let stream = layout.devices()[0].stream()?;
        let sizes = layout.planes().iter().enumerate().map(|(number, plane)| {
            plane.row_bytes().map_or(state_bytes(number), |row| row * tokens)
        });
        let planes = sizes
            .zip(1..)
            .map(|(bytes, seed)| random(&stream, bytes, seed))
            .collect::<Result<_>>()?;
        let mut table: Vec<u32> = (0..(tokens / PAGE_TOKENS) as u32).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut table);
        Ok(Self {
            layout: layout.clone(),
            stream,
            prompt: (0..=tokens as u32).collect(),
            table,
            planes,
        })
    }

    /// With as many tokens as fill `bytes`.
    pub(super) fn dense(layout: &Layout, bytes: usize) -> Result<Self> {
        Self::new(layout, bytes / layout.page_bytes() as usize * PAGE_TOKENS, |_| 0)
    }

    /// Puts `sample`, if there is one, in place of the random state. Each plane takes up the sample
    /// where the one before it stopped.
    pub(super) fn holding(mut self, sample: Option<&Sample>) -> Result<Self> {
        let Some(sample) = sample else { return Ok(self) };
        let state = sample.repeated(self.bytes());
        let mut rest = &state[..];
        for root in &mut self.planes {
            let (plane, later) = rest.split_at(root.extent().len());
            root.view_mut(DType::U8, &[plane.len()])?.upload(plane, &self.stream)?;
            rest = later;
        }
        Ok(self)
    }

    pub(super) fn bytes(&self) -> usize {
        self.planes.iter().map(|root| root.extent().len()).sum()
    }

    pub(super) fn tokens(&self) -> &[u32] {
        &self.prompt[..self.prompt.len() - 1]
    }

    pub(super) fn views(&mut self) -> Result<Vec<ViewMut<'_>>> {
        views(&self.layout, &mut self.planes)
    }

    /// Builds a cache that holds the prompt.
    pub(super) fn cached(&mut self, builder: Builder) -> Result<(Cache, Scope)> {
        let cache = builder.build()?;
        let scope = cache.load_model(Model::new("bench").with_fingerprint("random"))?;
        ensure!(self.store(&cache, &scope)? == self.tokens().len(), "the prompt does not fit");
        Ok((cache, scope))
    }

    pub(super) fn store(&mut self, cache: &Cache, scope: &Scope) -> Result<usize> {
        self.store_first(self.tokens().len(), cache, scope)
    }

    /// Stores the prompt's first `pages` pages, from blocks chosen at random.
    pub(super) fn store_some(
        &mut self,
        pages: usize,
        rng: &mut fastrand::Rng,
        cache: &Cache,
        scope: &Scope,
    ) -> Result<usize> {
        let blocks = self.table.len();
        (0..pages).for_each(|page| self.table.swap(page, rng.usize(..blocks)));
        self.store_first(pages * PAGE_TOKENS, cache, scope)
    }

    fn store_first(&mut self, tokens: usize, cache: &Cache, scope: &Scope) -> Result<usize> {
        let tokens = &self.prompt[..tokens];
        let state = state(&self.layout, &mut self.planes)?;
        Ok(cache.store(scope, tokens, state.blocks(&self.table), &self.stream)?.wait()?.tokens())
    }

    /// From the lookup to the verdict, which must be a whole hit from `tier`.
    pub(super) fn restore(&mut self, cache: &Cache, scope: &Scope, tier: Tier) -> Result<()> {
        let mut lease = cache.lookup(scope, &self.prompt)?;
        let state = state(&self.layout, &mut self.planes)?;
        let restored = lease.restore(state.blocks(&self.table), &self.stream)?.wait()?;
        let hit = restored.tokens_from(tier);
        ensure!(hit == self.prompt.len() - 1, "only {hit} tokens came from the {tier} tier");
        Ok(())
    }

    /// Gives `copy` this memory, as that of one `rank` of a shared cache's `layout`.
    pub(super) fn as_rank<T>(
        &mut self,
        layout: &Layout,
        rank: usize,
        copy: impl FnOnce(Place<'_>, &Stream) -> memra_cache::Result<T>,
    ) -> Result<T> {
        let mut state = State::new(layout);
        for (plane, view) in layout.planes_of(rank).zip(views(&self.layout, &mut self.planes)?) {
            state.bind_as(plane, view, Arrangement::Blocks)?;
        }
        Ok(copy(state.blocks(&self.table), &self.stream)?)
    }

    /// Like [`restore`](Self::restore), a layer at a time.
    pub(super) fn restore_by_layer(&mut self, cache: &Cache, scope: &Scope) -> Result<()> {
        let (mut lease, mut batch) = (cache.lookup(scope, &self.prompt)?, cache.batch());
        let state = state(&self.layout, &mut self.planes)?;
        batch.add(&mut lease, state.blocks(&self.table))?;
        let hit = batch.launch_by_layer(&self.stream)?.1.wait()?[0].tokens_from(Tier::Host);
        ensure!(hit == self.prompt.len() - 1, "only {hit} tokens came from the host tier");
        Ok(())
    }
}

fn views<'a>(layout: &Layout, roots: &'a mut [Root]) -> Result<Vec<ViewMut<'a>>> {
    let view = |(plane, root): (&memra_cache::Plane, &'a mut Root)| {
        let bytes = root.extent().len();
        Ok(match plane.row_bytes() {
            Some(row) => {
                root.view_mut(DType::U8, &[bytes / row / PAGE_TOKENS, PAGE_TOKENS, row])?
            }
            None => root.view_mut(DType::U8, &[bytes])?,
        })
    };
    layout.planes().iter().zip(roots).map(view).collect()
}

fn state<'a>(layout: &Layout, roots: &'a mut [Root]) -> Result<State<'a>> {
    let mut state = State::new(layout);
    for (plane, view) in views(layout, roots)?.into_iter().enumerate() {
        state.bind_as(plane, view, Arrangement::Blocks)?;
    }
    Ok(state)
}

pub(super) fn random(stream: &Stream, bytes: usize, seed: u64) -> Result<Root> {
    let (mut root, mut contents) = (Root::alloc(stream.device(), bytes)?, vec![0; bytes]);
    fastrand::Rng::with_seed(seed).fill(&mut contents);
    root.view_mut(DType::U8, &[bytes])?.upload(&contents, stream)?;
    Ok(root)
}
