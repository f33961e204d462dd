//! Exact cuts through a row, in linear time. CUDA twin: `kernels/sampler/select.cuh`.

use std::cmp::Reverse;

use super::survey::Survey;
use crate::arithmetic::{CHUNK, Key, portion};

/// Some of a row's tokens, in no order.
#[derive(Debug)]
pub(super) struct Selection(Vec<Key>);

impl Selection {
    pub(super) fn new(vocabulary: usize) -> Self {
        Self(Vec::with_capacity(vocabulary))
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

    /// Keeps the ranked tokens up to the one at which the running mass exceeds `limit`.
    pub(super) fn keep_through(&mut self, row: &Survey<'_>, limit: u64) {
        let last = self.passing(row, limit);
        self.0.truncate(last + 1);
    }

    pub(super) fn retain(&mut self, keep: impl Fn(Key) -> bool) {
        self.0.retain(|&key| keep(key));
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.iter().copied()
    }

    pub(super) fn highest(&self) -> Key {
        self.keys().max().unwrap_or(Key::LOWEST)
    }

    pub(super) fn last(&self) -> Key {
        self.keys().min().unwrap_or(Key::LOWEST)
    }

    pub(super) fn mass(&self, row: &Survey<'_>) -> u64 {
        mass_of(&self.0, row)
    }

    /// Selects the finite logits that pass `test`, which passes everything above what it passes.
    pub(super) fn gather(&mut self, row: &Survey<'_>, test: impl Fn(f32) -> bool) {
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
        row.exact_mass(&logits[..keys.len()])
    };
    keys.chunks(CHUNK).map(of_chunk).sum()
}
