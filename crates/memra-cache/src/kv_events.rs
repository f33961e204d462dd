//! A cache's events, in the form that vLLM publishes and its routers read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use crate::model::DIGEST_WORDS;
use crate::{Binding, CacheEvent, CacheEvents, Change, Layout, Parent, Tier};

/// Encodes [`CacheEvents`] as vLLM's KV events, which routers such as Dynamo's and llm-d's read.
///
/// A page is a block, in the medium `GPU`, `CPU` or `STORAGE`. Its `cache_salt` is its tenant, or
/// `TENANT/NAMESPACE`. Adapters and media go by their digests: as text if they are UTF-8, and
/// otherwise in hex. Checkpoints are left out, and so is a prompt from an adapter or a piece of media
/// on, if the cache no longer knows which that was.
///
/// With [digest keys](Layout::with_digest_keys) a block has no tokens. Its hash is then the last 8
/// bytes of its digest, big-endian, as vLLM shortens its own.
///
/// ```
/// # use memra_cache::{Attention, Cache, KvEvents, Layout};
/// # use memra_core::{DType, Device};
/// # let layout = Layout::dense(&Device::cpu(), 16, 2, Attention::new(2, 8, DType::F16))?;
/// let cache = Cache::builder(&layout).events(1 << 16).build()?;
/// let mut encoder = KvEvents::new(&layout);
/// // After each step:
/// let events = Some(cache.take_events()).filter(|events| events.missed == 0);
/// if let Some(payload) = encoder.encode(&events.unwrap_or_else(|| cache.snapshot_events())) {
///     // Publish a topic, a sequence number and the payload.
/// }
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Debug)]
pub struct KvEvents {
    page_tokens: usize,
    has_digest_keys: bool,
    data_parallel_rank: Option<u32>,
    /// The pages that have been announced and not removed, by id.
    blocks: HashMap<u64, Block>,
}

#[derive(Debug)]
struct Block {
    hash: u64,
    /// The position of its first token.
    start: usize,
    context: Arc<Context>,
    /// The tiers that it has been announced in.
    tiers: [bool; 4],
}

/// What a block's state depends on, beside its tokens.
#[derive(Clone, Debug)]
struct Context {
    salt: Option<String>,
    bindings: Vec<Binding>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event<'a> {
    BlockStored {
        block_hashes: [u64; 1],
        parent_block_hash: Option<u64>,
        token_ids: &'a [u32],
        block_size: usize,
        lora_id: Option<u64>,
        medium: &'static str,
        lora_name: Option<String>,
        /// Each piece of media, and where it starts from the start of the block.
        #[serde(skip_serializing_if = "Option::is_none")]
        extra_keys: Option<[Vec<(String, i64)>; 1]>,
        #[serde(skip_serializing_if = "Option::is_none")]
        cache_salt: Option<String>,
    },
    BlockRemoved {
        block_hashes: [u64; 1],
        medium: &'static str,
    },
    AllBlocksCleared,
}

impl KvEvents {
    /// An encoder for the events of one cache, which must be given all of them in order.
    pub fn new(layout: &Layout) -> Self {
        let (page_tokens, has_digest_keys) = (layout.page_tokens(), layout.has_digest_keys());
        Self { page_tokens, has_digest_keys, data_parallel_rank: None, blocks: HashMap::new() }
    }

    /// Says in each batch which data-parallel rank it is from.
    #[must_use]
    pub fn with_data_parallel_rank(self, rank: u32) -> Self {
        Self { data_parallel_rank: Some(rank), ..self }
    }

    /// One batch in MessagePack, or `None` if there is nothing to tell. A snapshot starts with
    /// `AllBlocksCleared`.
    pub fn encode(&mut self, events: &CacheEvents) -> Option<Vec<u8>> {
        let mut batch = Vec::new();
        if events.is_snapshot {
            self.blocks.clear();
            batch.push(Event::AllBlocksCleared);
        }
        batch.extend(events.events.iter().filter_map(|event| match event.change {
            Change::Removed => self.removed(event),
            Change::Stored { .. } => self.stored(event),
        }));
        let seconds =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let encode = || rmp_serde::to_vec_named(&(seconds, &batch, self.data_parallel_rank));
        (!batch.is_empty()).then(|| encode().expect("MessagePack can hold every field"))
    }

    fn stored<'a>(&mut self, event: &'a CacheEvent) -> Option<Event<'a>> {
        let Change::Stored { parent, tokens, checkpoint: false, bound, bindings } = &event.change
        else {
            return None;
        };
        let (parent_block_hash, start, context) = match parent {
            Parent::Page(id) => {
                let parent = self.blocks.get(id)?;
                (Some(parent.hash), parent.start + self.page_tokens, parent.context.clone())
            }
            Parent::Scope { tenant, namespace, .. } => {
                (None, 0, Context::of(tenant, namespace).into())
            }
        };
        if *bound && bindings.is_empty() && !self.blocks.contains_key(&event.id) {
            return None;
        }
        let end = start + self.page_tokens;
        let (hash, token_ids) = if self.has_digest_keys {
            let [high, low] =
                [2, 1].map(|back| u64::from(tokens[DIGEST_WORDS - back].swap_bytes()));
            (high << 32 | low, &[][..])
        } else {
            (event.id, &tokens[..self.page_tokens])
        };
        let block = self.blocks.entry(event.id).or_insert_with(|| {
            let mut context = context;
            // One that starts in the lookahead comes again with the next page.
            for binding in bindings.iter().filter(|binding| binding.tokens.start < end) {
                Arc::make_mut(&mut context).bindings.push(binding.clone());
            }
            Block { hash, start, context, tiers: [false; 4] }
        });
        block.tiers[event.tier as usize] = true;
        let media = block.context.media_from(start);
        Some(Event::BlockStored {
            block_hashes: [hash],
            parent_block_hash,
            token_ids,
            block_size: self.page_tokens,
            lora_id: None,
            medium: medium(event.tier),
            lora_name: block.context.adapters(),
            extra_keys: (!media.is_empty()).then_some([media]),
            cache_salt: block.context.salt.clone(),
        })
    }

    fn removed(&mut self, event: &CacheEvent) -> Option<Event<'static>> {
        let block = self.blocks.get_mut(&event.id)?;
        let (hash, was_announced) =
            (block.hash, std::mem::take(&mut block.tiers[event.tier as usize]));
        if !block.tiers.contains(&true) {
            self.blocks.remove(&event.id);
        }
        was_announced
            .then_some(Event::BlockRemoved { block_hashes: [hash], medium: medium(event.tier) })
    }
}

impl Context {
    fn of(tenant: &str, namespace: &str) -> Self {
        let salt =
            if namespace.is_empty() { tenant.to_owned() } else { format!("{tenant}/{namespace}") };
        Self { salt: (!salt.is_empty()).then_some(salt), bindings: Vec::new() }
    }

    fn adapters(&self) -> Option<String> {
        let adapters = self.bindings.iter().filter(|binding| binding.is_adapter);
        adapters.map(name).reduce(|earlier, later| earlier + "+" + &later)
    }

    /// The media that reach into the block at `start`.
    fn media_from(&self, start: usize) -> Vec<(String, i64)> {
        let media = self.bindings.iter().filter(|binding| !binding.is_adapter);
        let within = media.filter(|media| media.tokens.start >= start || media.tokens.end > start);
        within.map(|media| (name(media), media.tokens.start as i64 - start as i64)).collect()
    }
}

fn name(binding: &Binding) -> String {
    let hex = |_| binding.digest.iter().map(|byte| format!("{byte:02x}")).collect();
    str::from_utf8(&binding.digest).map_or_else(hex, str::to_owned)
}

fn medium(tier: Tier) -> &'static str {
    match tier {
        Tier::Device => "GPU",
        Tier::Host => "CPU",
        Tier::Disk | Tier::Remote => "STORAGE",
    }
}
