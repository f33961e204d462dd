//! The one pass that reads a whole row. CUDA twin: `kernels/sampler/survey.cuh`.

use super::loops::Loops;
use crate::RowError;
use crate::arithmetic::{CHUNK, Scale, chunk_mass, mass};

/// A value for each chunk of the row that was last surveyed.
#[derive(Debug)]
pub(super) struct Table {
    tops: Vec<f32>,
    sums: Vec<f32>,
    peaks: Vec<f32>,
}

/// A row that can be sampled, with what the survey found.
#[derive(Clone, Copy)]
pub(super) struct Survey<'a> {
    pub(super) loops: Loops,
    pub(super) logits: &'a [f32],
    pub(super) scale: Scale,
    /// Each chunk's greatest logit.
    pub(super) tops: &'a [f32],
    /// The weight of each top.
    pub(super) peaks: &'a [f32],
    /// Each chunk's weight relative to its top, if asked for.
    pub(super) sums: &'a [f32],
}

impl Table {
    pub(super) fn new(vocabulary: usize) -> Self {
        let column = || vec![0.0; vocabulary.div_ceil(CHUNK)];
        Self { tops: column(), sums: column(), peaks: column() }
    }

    pub(super) fn survey<'a>(
        &'a mut self,
        loops: Loops,
        logits: &'a [f32],
        per_logit: f32,
        with_sums: bool,
    ) -> Result<Survey<'a>, RowError> {
        let (whole, rest) = logits.as_chunks();
        let mut padded = [f32::NEG_INFINITY; CHUNK];
        padded[..rest.len()].copy_from_slice(rest);
        let mut top = f32::NEG_INFINITY;
        let summaries = self.tops.iter_mut().zip(&mut self.sums);
        for (chunk, (own_top, sum)) in whole.iter().chain([&padded]).zip(summaries) {
            *own_top = loops.greatest(chunk);
            top = top.max(*own_top);
            if with_sums {
                *sum = loops.chunk_sum(chunk, Scale { top: own_top.max(f32::MIN), per_logit });
            }
        }
        if top.is_infinite() {
            return Err(if top > 0.0 { RowError::NotFinite } else { RowError::NothingAllowed });
        }
        let scale = Scale { top, per_logit };
        let peaks = loops.weights(&self.tops, scale, &mut self.peaks);
        let sums = if with_sums { &self.sums[..] } else { &[] };
        Ok(Survey { loops, logits, scale, tops: &self.tops, peaks, sums })
    }
}

impl<'a> Survey<'a> {
    pub(super) fn chunk_masses(&self) -> impl Iterator<Item = u64> + Clone + use<'a> {
        self.peaks.iter().zip(self.sums).map(|(&peak, &sum)| chunk_mass(peak, sum))
    }

    /// The sum of these logits' own masses.
    pub(super) fn exact_mass(&self, logits: &[f32]) -> u64 {
        let mut weights = [0.0; CHUNK];
        let of_chunk = |chunk| -> u64 {
            self.loops.weights(chunk, self.scale, &mut weights).iter().copied().map(mass).sum()
        };
        logits.chunks(CHUNK).map(of_chunk).sum()
    }

    /// The chunks whose tops pass `test`, each with the id of its first token.
    pub(super) fn chunks(
        &self,
        test: impl Fn(f32) -> bool,
    ) -> impl Iterator<Item = (usize, &'a [f32])> {
        let chunks = self.logits.chunks(CHUNK).enumerate().zip(self.tops);
        chunks.filter(move |(_, top)| test(**top)).map(|((at, chunk), _)| (at * CHUNK, chunk))
    }
}
