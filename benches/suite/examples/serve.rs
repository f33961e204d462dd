//! Serves several conversations at once under tokio, awaiting each restore and each sample.
//!
//! ```sh
//! cargo run --release -p memra-bench --example serve
//! ```
//!
//! It uses the first GPU, or the host where there is none. The model is a stand-in: a token's state
//! is a row filled with its id, and the logits are fixed.

use std::sync::Arc;

use anyhow::{Result, ensure};
use memra_cache::{Cache, Layout, Model, Plane, Scope, State};
use memra_core::{DType, Device, Stream};
use memra_pinned::wait::Watcher;
use memra_sampler::{Batch, Request, Sampler, Settings};
use memra_tensor::Root;

const CONVERSATIONS: u32 = 4;
const TURNS: u32 = 3;
const PAGE_TOKENS: usize = 16;
const REPLY_TOKENS: usize = 24;
const CONTEXT_TOKENS: usize = 256;
const ROW: usize = 1024;
const VOCABULARY: usize = 1000;

/// What every request shares. One watcher thread wakes them all.
struct Server {
    device: Device,
    cache: Cache,
    scope: Scope,
    watcher: Watcher,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    println!("serving on {}", device.name()?);
    let layout = Layout::new(PAGE_TOKENS, [Plane::rows("kv", &device, DType::U32, ROW)])?;
    let cache = Cache::builder(&layout).host_budget(16 << 20).build()?;
    let scope = cache.load_model(Model::new("stand-in"))?;
    let server = Arc::new(Server { device, cache, scope, watcher: Watcher::new() });

    let mut conversations = tokio::task::JoinSet::new();
    for user in 0..CONVERSATIONS {
        conversations.spawn(converse(server.clone(), user));
    }
    conversations.join_all().await.into_iter().collect()
}

async fn converse(server: Arc<Server>, user: u32) -> Result<()> {
    let Server { device, cache, scope, watcher } = &*server;
    let stream = device.stream()?;
    let mut model = StandIn::new(&stream)?;
    let mut sampler = Sampler::builder(VOCABULARY).build(&stream)?;
    sampler.load(0, &Request::new(Settings::new().top_p(0.9).seed(user.into()))?)?;

    let mut tokens = Vec::new();
    for turn in 0..TURNS {
        tokens.extend((0..40).map(|word| user * 200 + turn * 40 + word));
        model.forget()?;
        let restoring = cache.lookup(scope, &tokens)?.restore(&model.state(cache)?, &stream)?;
        let reused = restoring.with_watcher(watcher).await?.tokens();
        model.prefill(&tokens, reused)?;
        let storing = cache.store(scope, &tokens, &model.state(cache)?, &stream)?;

        let prompt = tokens.len();
        for _ in 0..REPLY_TOKENS {
            let logits = Batch::new(model.logits.view(DType::F32, &[1, VOCABULARY])?);
            let draws = sampler.sample(logits, &stream)?.with_watcher(watcher).await?;
            for token in draws.tokens() {
                tokens.push(token?);
            }
        }
        storing.with_watcher(watcher).await?;
        println!(
            "user {user}, turn {turn}: reused {reused} of {prompt} tokens, replied {:?}...",
            &tokens[prompt..][..4]
        );
    }
    Ok(())
}

/// Its uploads block, where a real model would only queue kernels.
struct StandIn {
    stream: Stream,
    kv: Root,
    logits: Root,
}

impl StandIn {
    fn new(stream: &Stream) -> Result<Self> {
        let kv = Root::alloc(stream.device(), CONTEXT_TOKENS * ROW * 4)?;
        let mut logits = Root::alloc(stream.device(), VOCABULARY * 4)?;
        let values: Vec<f32> = (0..VOCABULARY).map(|token| -(token as f32) / 50.0).collect();
        logits.view_mut(DType::F32, &[VOCABULARY])?.upload(&values, stream)?;
        Ok(Self { stream: stream.clone(), kv, logits })
    }

    fn state(&mut self, cache: &Cache) -> Result<State<'_>> {
        let mut state = State::new(cache.layout());
        state.bind(0, self.kv.view_mut(DType::U32, &[CONTEXT_TOKENS, ROW])?)?;
        Ok(state)
    }

    /// Between turns, an engine gives a conversation's memory to other requests.
    fn forget(&mut self) -> Result<()> {
        let mut kv = self.kv.view_mut(DType::U32, &[CONTEXT_TOKENS * ROW])?;
        Ok(kv.upload(&vec![u32::MAX; kv.len()], &self.stream)?)
    }

    /// Checks the rows that were restored, and makes the rest.
    fn prefill(&mut self, tokens: &[u32], reused: usize) -> Result<()> {
        let rows =
            |tokens: &[u32]| -> Vec<u32> { tokens.iter().flat_map(|&id| [id; ROW]).collect() };
        let kv = self.kv.view_mut(DType::U32, &[tokens.len(), ROW])?;
        let (restored, mut missing) = kv.split_at(0, reused)?;
        let restored = restored.as_view().download::<u32>(&self.stream)?;
        ensure!(restored == rows(&tokens[..reused]), "the restored state is wrong");
        Ok(missing.upload(&rows(&tokens[reused..]), &self.stream)?)
    }
}
