//! The time to the first token from a cached prefix, against computing that prefix.

#[path = "../../../../benches/suite/src/harness.rs"]
mod harness;

use anyhow::{Result, ensure};
use harness::{Bench, Figure, median};
use memra_cache::Tier;
use memra_chat::{Config, Engine, Options, Processor, Reply, Weights};
use memra_sampler::Settings;

const PREFIX_TOKENS: usize = 8192;
const QUESTION_TOKENS: usize = 16;
const RUNS: usize = 5;

fn main() -> Result<()> {
    let bench = Bench::from_arguments();
    bench.on_gpu("first-token-host", |_| {
        let config = Config::parse(include_str!("../../models/llama-3-8b.json"))?;
        let mut random = fastrand::Rng::with_seed(1);
        let prompt: Vec<u32> = (0..PREFIX_TOKENS + QUESTION_TOKENS)
            .map(|_| random.u32(..config.vocab_size as u32))
            .collect();
        let context = prompt.len() + 16;
        let options = Options { processor: Processor::Cuda, stages: 1, context, disk: None };
        let mut engine = Engine::new(&Weights::random(config), &options)?;

        let rounds = (0..=RUNS).map(|_| round(&mut engine, &prompt)).collect::<Result<Vec<_>>>()?;
        let [cold, device, host, pieces] =
            [0, 1, 2, 3].map(|kind| median(rounds[1..].iter().map(|times| times[kind]).collect()));
        bench.report("first-token-host/device-tier", Figure::cost(device, cold, "ms"));
        bench.report("first-token-host/short-attention", Figure::cost(host, pieces, "ms"));
        Ok(Figure::cost(host, cold, "ms"))
    });
    bench.finish()
}

/// Milliseconds cold, from the device tier, from the host tier, and for the prefix as eight
/// separate prompts: the same matrix products with far less attention.
fn round(engine: &mut Engine, prompt: &[u32]) -> Result<[f64; 4]> {
    let cache = engine.cache().clone();
    let mut ask = |prompt: &[u32]| {
        cache.settle()?;
        engine.generate(prompt, Settings::new().temperature(0.0), 1, |_| Ok(()))
    };
    let ms = |reply: &Reply| reply.first_token.as_secs_f64() * 1e3;

    cache.clear();
    let cold = ask(prompt)?;
    let device = ask(prompt)?;
    cache.demote()?;
    let host = ask(prompt)?;
    ensure!(cold.restored.tokens() == 0, "the cold run hit the cache");
    for (tier, warm) in [(Tier::Device, &device), (Tier::Host, &host)] {
        ensure!(warm.restored.tokens_from(tier) == PREFIX_TOKENS, "the {tier} tier missed");
        ensure!(warm.first_logits == cold.first_logits, "the {tier} tier changed the logits");
    }
    cache.clear();
    let pieces = prompt.chunks_exact(PREFIX_TOKENS / 8).map(|piece| Ok(ms(&ask(piece)?)));
    Ok([ms(&cold), ms(&device), ms(&host), pieces.sum::<Result<_>>()?])
}
