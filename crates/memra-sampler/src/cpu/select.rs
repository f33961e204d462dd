//! Exact cuts through a row, in linear time. CUDA twin: `kernels/sampler/select.cuh`.

use std::cmp::Reverse;

use super::survey::Survey;
use crate::arithmetic::{CHUNK, Key, mass, portion};
use crate::settings::Rules;

/// Some of a row's tokens, in no order.
#[derive(Debug)]
pub(super) struct Selection(Vec<Key>);

impl Selection {
    pub(super) fn new(vocabulary: usize) -> Self {
        Self(Vec::with_capacity(vocabulary))
    }

    /// Selects what top-k, top-p and min-p keep.
    pub(super) fn filter(&mut self, row: &Survey<'_>, rules: &Rules) {
        let scale = row.scale;
        let mut limit = None;
        if rules.top_k > 0 {
            self.first(row, rules.top_k as usize);
            limit = rules.top_p().map(|share| portion(self.mass(row), share));
        } else if let Some(share) = rules.top_p() {
            let needed = *limit.insert(portion(mass_of_logits(row.logits, row), share));
            // Most rows have the mass near the top, and nothing past a depth of 40 has any.
            for depth in [6.0, 12.0, 20.0, 40.0] {
                self.gather(row, |logit| scale.depth(logit) <= depth);
                if self.mass(row) > needed {
                    break;
                }
            }
        } else {
            self.gather(row, |logit| scale.depth(logit) <= rules.max_depth);
        }
        if let Some(limit) = limit {
            let last = self.passing(row, limit);
            self.0.truncate(last + 1);
        }
        self.0.retain(|key| scale.depth(key.logit()) <= rules.max_depth);
    }

    /// Selects the first `k` tokens, which is at least one.
    pub(super) fn first(&mut self, row: &Survey<'_>, k: usize) {
        // The k-th greatest of the chunks' tops has k tokens at or above it.
        self.0.clear();
        self.0.extend(row.tops.iter().map(|&top| Key::new(top, 0)));
        self.keep_first(k);
        let floor = if self.0.len() == k { self.last().logit() } else { f32::MIN };
        self.gather(row, |logit| logit >= floor);
        self.keep_first(k);
    }

    /// Draws from the selection in rank order.
    pub(super) fn pick(&mut self, row: &Survey<'_>, word: u64) -> Key {
        let at = self.passing(row, portion(self.mass(row), word));
        self.0[at]
    }

    /// Cuts the selection down to its first `n` tokens, in rank order.
    pub(super) fn ranked(&mut self, n: usize) -> &[Key] {
        self.keep_first(n);
        self.0.sort_unstable_by_key(|&key| Reverse(key));
        &self.0
    }

    pub(super) fn last(&self) -> Key {
        self.0.iter().copied().min().unwrap_or(Key::LOWEST)
    }

    pub(super) fn mass(&self, row: &Survey<'_>) -> u64 {
        mass_of(&self.0, row)
    }

    /// Selects the finite logits that pass `test`, which passes everything above what it passes.
    fn gather(&mut self, row: &Survey<'_>, test: impl Fn(f32) -> bool) {
        self.0.clear();
        for (start, chunk) in row.chunks(&test) {
            let passed =
                (start..).zip(chunk).filter(|(_, logit)| test(**logit) && logit.is_finite());
            self.0.extend(passed.map(|(id, &logit)| Key::new(logit, id)));
        }
    }

    fn keep_first(&mut self, n: usize) {
        if n < self.0.len() {
            self.0.select_nth_unstable_by_key(n, |&key| Reverse(key));
            self.0.truncate(n);
        }
    }

    /// Finds the rank at which the running mass exceeds `point`, and leaves that token at that
    /// index with the higher ones before it.
    fn passing(&mut self, row: &Survey<'_>, mut point: u64) -> usize {
        let (mut start, mut end) = (0, self.0.len());
        while end - start > 1 {
            let half = (end - start) / 2;
            let (upper, ..) =
                self.0[start..end].select_nth_unstable_by_key(half, |&key| Reverse(key));
            match point.checked_sub(mass_of(upper, row)) {
                Some(rest) => (point, start) = (rest, start + half),
                None => end = start + half,
            }
        }
        start
    }
}

fn mass_of(keys: &[Key], row: &Survey<'_>) -> u64 {
    let mut logits = [0.0; CHUNK];
    let of_chunk = |keys: &[Key]| {
        logits.iter_mut().zip(keys).for_each(|(logit, key)| *logit = key.logit());
        mass_of_logits(&logits[..keys.len()], row)
    };
    keys.chunks(CHUNK).map(of_chunk).sum()
}

fn mass_of_logits(logits: &[f32], row: &Survey<'_>) -> u64 {
    let mut weights = [0.0; CHUNK];
    let of_chunk = |chunk| -> u64 {
        row.loops.weights(chunk, row.scale, &mut weights).iter().copied().map(mass).sum()
    };
    logits.chunks(CHUNK).map(of_chunk).sum()
}
