//! One request from start to end: restore, prefill, sample, store.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use memra_cache::{Attention, Cache, Layout, Model, Restored, Scope, State};
use memra_core::Stream;
use memra_sampler::{Batch, Request, Sampler, Settings};

use crate::glue::{self, Registered};
use crate::llama::CHUNK_TOKENS;
use crate::pipeline::Pipeline;
use crate::{Config, Processor, Weights};

const PAGE_TOKENS: usize = 16;
const MOST_CONTEXT: usize = 1 << 20;

/// How an engine is set up.
#[derive(Clone, Debug)]
pub struct Options {
    pub processor: Processor,
    pub stages: usize,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// The folder of the disk tier.
    pub disk: Option<PathBuf>,
}

/// What the engine answered, and how.
#[derive(Debug)]
pub struct Reply {
    pub tokens: Vec<u32>,
    /// The start of the prompt that came from the cache.
    pub restored: Restored,
    /// From the call to the first token on the host.
    pub first_token: Duration,
    /// The bits of the logits that the first token was drawn from, as `f32`.
    pub first_logits: Vec<u32>,
}

/// Answers one prompt at a time. Between prompts, its only state is in the cache.
pub struct Engine {
    config: Config,
    context: usize,
    pipeline: Pipeline,
    /// The model's keys and values, in the order of the layout's planes.
    planes: Vec<Registered>,
    /// candle's stream for each layer.
    streams: Vec<Stream>,
    cache: Cache,
    scope: Scope,
    sampler: Sampler,
}

impl Engine {
    pub fn new(weights: &Weights, options: &Options) -> Result<Self> {
        let (config, context) = (weights.config.clone(), options.context);
        ensure!((2..=MOST_CONTEXT).contains(&context), "the context is 2 to {MOST_CONTEXT} tokens");
        let pipeline = Pipeline::load(weights, options)?;

        let dtype = glue::dtype(pipeline.last().dtype)?;
        let attention = Attention::new(config.kv_heads(), config.head_dim(), dtype);
        let streams: Vec<_> =
            pipeline.state().step_by(2).map(|(backend, _)| backend.stream.clone()).collect();
        let layout = Layout::pipelined(streams.iter().map(Stream::device), PAGE_TOKENS, attention)?;
        let planes = pipeline.state().map(|(backend, tensor)| backend.register(tensor));
        let planes = planes.collect::<Result<_>>()?;

        let context_bytes = layout.page_bytes() * context.div_ceil(PAGE_TOKENS) as u64;
        let mut cache = Cache::builder(&layout)
            .device_budget(2 * context_bytes / layout.devices().len() as u64)
            .host_budget(2 * context_bytes);
        if let Some(folder) = &options.disk {
            cache = cache.disk(folder, (16 * context_bytes).max(1 << 30));
        }
        let cache = cache.build()?;
        let scope =
            cache.load_model(Model::new("llama").with_fingerprint(&*weights.fingerprint))?;
        let sampler = Sampler::builder(config.vocab_size).build(&pipeline.last().stream)?;
        Ok(Self { config, context, pipeline, planes, streams, cache, scope, sampler })
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Replies until the model stops, `max_tokens` are drawn or the context is full. After each
    /// token, `on_token` sees the reply so far.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        settings: Settings,
        max_tokens: usize,
        mut on_token: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<Reply> {
        let start = Instant::now();
        self.check(prompt, max_tokens)?;
        self.sampler.load(0, &Request::new(settings)?)?;

        let state = bind(self.cache.layout(), &mut self.planes)?;
        let mut hit = self.cache.lookup(&self.scope, prompt)?;
        hit.truncate(last_page(prompt));
        let restored = hit.restore_and_wait(&state, &self.streams)?;
        drop(hit);
        let logits = self.prefill(prompt, restored.tokens())?;
        let mut token = self.sample(&logits)?;
        let first_token = start.elapsed();

        let (mut consumed, mut tokens) = (prompt.to_vec(), Vec::new());
        let max_tokens = max_tokens.min(self.context - prompt.len());
        loop {
            tokens.push(token);
            on_token(&tokens)?;
            if tokens.len() == max_tokens || self.config.ends_reply(token) {
                break;
            }
            let logits = self.pipeline.forward(&[token], consumed.len())?;
            consumed.push(token);
            token = self.sample(&logits)?;
        }

        let state = bind(self.cache.layout(), &mut self.planes)?;
        self.cache.store(&self.scope, &consumed, &state, &self.streams)?.wait()?;
        self.wipe(consumed.len())?;
        let first_logits = logits.to_dtype(candle_core::DType::F32)?.to_vec1()?;
        let first_logits = first_logits.into_iter().map(f32::to_bits).collect();
        Ok(Reply { tokens, restored, first_token, first_logits })
    }

    fn check(&self, prompt: &[u32], max_tokens: usize) -> Result<()> {
        let (length, context, vocabulary) = (prompt.len(), self.context, self.config.vocab_size);
        ensure!(length > 0 && max_tokens > 0, "a prompt and a reply have at least one token each");
        ensure!(length < context, "a prompt of {length} tokens fills the context of {context}");
        let known = |&token: &u32| (token as usize) < vocabulary;
        ensure!(prompt.iter().all(known), "the prompt has a token beyond the model's {vocabulary}");
        Ok(())
    }

    /// Consumes `prompt[position..]`, and gives the next token's logits.
    fn prefill(&mut self, prompt: &[u32], mut position: usize) -> Result<Tensor> {
        let last_page = last_page(prompt);
        for chunk in prompt[position..last_page].chunks(CHUNK_TOKENS) {
            self.pipeline.forward(chunk, position)?;
            position += chunk.len();
        }
        self.pipeline.forward(&prompt[last_page..], last_page)
    }

    fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let backend = self.pipeline.last();
        let logits = backend.register(logits)?;
        let draws = self.sampler.sample(Batch::new(logits.view()?), &backend.stream)?.wait()?;
        Ok(draws.tokens().next().context("the sampler drew nothing")??)
    }

    /// Zeroes the used state, so that a later hit owes nothing to what was left behind.
    fn wipe(&self, tokens: usize) -> Result<()> {
        for (_, tensor) in self.pipeline.state() {
            tensor.narrow(1, 0, tokens)?.zero_set()?;
        }
        Ok(())
    }
}

/// Where the prompt's last page starts. A matrix product rounds according to its shape, so that
/// page is always computed in a pass of its own: a repeated prompt then gets the same logits.
fn last_page(prompt: &[u32]) -> usize {
    (prompt.len() - 1) / PAGE_TOKENS * PAGE_TOKENS
}

/// Describes the model's head-major tensors to the cache, which wants the token axis first.
fn bind<'a>(layout: &Layout, planes: &'a mut [Registered]) -> Result<State<'a>> {
    let mut state = State::new(layout);
    for (number, plane) in planes.iter_mut().enumerate() {
        state.bind(number, plane.view_mut()?.permute(&[1, 0, 2])?)?;
    }
    Ok(state)
}
