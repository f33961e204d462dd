//! From an edited row to a token or a distribution. CUDA twins: `kernels/sampler/draw.cuh` and
//! `report.cuh`.

use super::filters::filter;
use super::loops::Loops;
use super::propose::first_kept;
use super::select::Selection;
use super::survey::Table;
use crate::arithmetic::{CHUNK, Key, PICK_WORD, Random, mass};
use crate::logprobs::Normaliser;
use crate::rules::Rules;
use crate::{CpuPath, RowError};

/// What the filters keep of a row: a run of ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kept {
    pub(crate) normaliser: Normaliser,
    /// No kept token ranks above this.
    pub(crate) first: Key,
    /// Nor below this.
    pub(crate) last: Key,
}

impl Kept {
    fn contains(&self, logit: f32, id: usize) -> bool {
        (self.last..=self.first).contains(&Key::new(logit, id))
    }

    /// Sets the bit of each kept token, as in a mask, and clears the rest.
    pub(crate) fn write_bits(&self, logits: &[f32], words: &mut [u32]) {
        for ((start, logits), word) in (0..).step_by(32).zip(logits.chunks(32)).zip(words) {
            let bits = logits.iter().enumerate();
            *word = bits.map(|(bit, &x)| u32::from(self.contains(x, start + bit)) << bit).sum();
        }
    }
}

/// Samples edited rows of one length without allocating.
#[derive(Debug)]
pub(crate) struct Engine {
    loops: Loops,
    table: Table,
    selection: Selection,
}

impl Engine {
    pub(crate) fn new(path: CpuPath, vocabulary: usize) -> Self {
        let loops = Loops::of(path).unwrap_or(Loops::PORTABLE);
        Self { loops, table: Table::new(vocabulary), selection: Selection::new(vocabulary) }
    }

    pub(crate) fn draw(
        &mut self,
        logits: &[f32],
        rules: &Rules,
        random: Random,
    ) -> Result<Key, RowError> {
        let mut row = self.table.survey(self.loops, logits, rules.scale, rules.proposes())?;
        let exact_cut = || {
            filter(&mut self.selection, &row, rules);
            self.selection.last()
        };
        if rules.proposes()
            && let Some(key) = first_kept(&row, rules, random, exact_cut)
        {
            return Ok(key);
        }
        row.scale = filter(&mut self.selection, &row, rules);
        Ok(self.selection.pick(&row, random.word(PICK_WORD)))
    }

    /// What is kept, and its first `top_n` tokens in rank order.
    pub(crate) fn describe(
        &mut self,
        logits: &[f32],
        rules: &Rules,
        top_n: usize,
    ) -> Result<(Kept, &[Key]), RowError> {
        let mut row = self.table.survey(self.loops, logits, rules.scale, !rules.is_filtered())?;
        let (total, last) = if rules.is_filtered() {
            row.scale = filter(&mut self.selection, &row, rules);
            (self.selection.mass(&row), self.selection.last())
        } else {
            self.selection.first(&row, top_n.max(1));
            (row.chunk_masses().sum(), Key::LOWEST)
        };
        let normaliser = Normaliser { scale: row.scale, total };
        let kept = Kept { normaliser, first: self.selection.highest(), last };
        Ok((kept, self.selection.ranked(top_n)))
    }

    pub(crate) fn distribution(&self, logits: &[f32], kept: Kept, probabilities: &mut [f32]) {
        let Normaliser { scale, total } = kept.normaliser;
        let chunks = logits.chunks(CHUNK).zip(probabilities.chunks_mut(CHUNK));
        for (start, (logits, probabilities)) in (0..).step_by(CHUNK).zip(chunks) {
            self.loops.weights(logits, scale, probabilities);
            for (id, (&logit, weight)) in (start..).zip(logits.iter().zip(probabilities)) {
                let mass = if kept.contains(logit, id) { mass(*weight) } else { 0 };
                *weight = mass as f32 / total as f32;
            }
        }
    }
}
