//! State that packs as a model's does, which random bytes do not. The benchmarks use it too.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use memra_tensor::bf16;

/// A few megabytes of bf16 keys and values, which stand for any amount.
pub(crate) struct Sample(Vec<u8>);

impl Sample {
    /// The contents of a file, or with none, generated state.
    pub(crate) fn of(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::generated()) };
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            !bytes.is_empty() && bytes.len().is_multiple_of(2),
            "{} has {} bytes, so it is not bf16 state",
            path.display(),
            bytes.len()
        );
        Ok(Self(bytes))
    }

    /// Blocks of normally distributed values. Each block has a scale, as each layer does, and each
    /// of its channels has a scale and a mean.
    fn generated() -> Self {
        const BLOCKS: usize = 128;
        const TOKENS: usize = 16;
        const CHANNELS: usize = 1024;
        /// The deviation of the channels' scales, in powers of two. It is set so that this state
        /// packs about as well as SmolLM2's.
        const SPREAD: f32 = 0.75;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut normal =
            || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        let mut bytes = Vec::with_capacity(BLOCKS * TOKENS * CHANNELS * size_of::<bf16>());
        for _ in 0..BLOCKS {
            let block = normal();
            let channels: Vec<_> = (0..CHANNELS)
                .map(|_| ((block + SPREAD * normal()).exp2(), normal() / 2.0))
                .collect();
            for (scale, mean) in channels.iter().cycle().take(TOKENS * CHANNELS) {
                bytes.extend(bf16::from_f32(scale * (mean + normal())).to_le_bytes());
            }
        }
        Self(bytes)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The sample over and over. No tile's packing depends on another's, so repeats gain nothing.
    pub(crate) fn repeated(&self, bytes: usize) -> Vec<u8> {
        let mut repeated = self.0.repeat(bytes.div_ceil(self.0.len()));
        repeated.truncate(bytes);
        repeated
    }
}
