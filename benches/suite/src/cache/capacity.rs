//! How much state a host tier holds.

use anyhow::{Result, ensure};
use memra_cache::{Cache, Tier};
use memra_core::Device;

use super::engine::{Engine, GIB, llama};
use super::lookups::number_prompt;
use crate::harness::Figure;
use crate::state::Sample;

/// The plain bytes in a host tier after it has been offered twice its budget.
pub(super) fn full_host(sample: &Sample) -> Result<Figure> {
    const PROMPT_BYTES: usize = 16 << 20;
    let mut engine =
        Engine::dense(&llama(&Device::cpu(), 8)?, PROMPT_BYTES)?.holding(Some(sample))?;
    number_prompt(&mut engine.prompt, 0);
    let (cache, scope) = engine.cached(Cache::builder(&engine.layout).host_budget(GIB as u64))?;
    for number in 1..2 * GIB / PROMPT_BYTES {
        number_prompt(&mut engine.prompt, number as u32);
        engine.store(&cache, &scope)?;
    }
    engine.restore(&cache, &scope, Tier::Host)?;
    cache.settle()?;
    let host = cache.stats().host;
    ensure!(host.evictions > 0, "the tier did not fill");
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    Ok(Figure::rate(
        mebibytes(host.entries * engine.layout.page_bytes()),
        mebibytes(GIB as u64),
        "MiB",
    ))
}
