//! The vector paths, from a row and its edits to a token or a distribution.

use super::loops::Loops;
use super::propose::first_kept;
use super::select::Selection;
use super::survey::Table;
use crate::arithmetic::{CHUNK, Key, PROPOSALS, Random, mass};
use crate::edit::{Bias, Count};
use crate::logprobs::Normaliser;
use crate::row::Logits;
use crate::settings::Rules;
use crate::{CpuPath, Row, RowError};

/// What the filters keep of a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kept {
    pub(crate) normaliser: Normaliser,
    /// Tokens are kept if they rank at or above this.
    pub(crate) last: Key,
}

/// Room for a row that cannot be read where it lies.
#[derive(Debug)]
pub(crate) struct Editor {
    loops: Loops,
    logits: Vec<f32>,
}

impl Editor {
    pub(crate) fn new(path: CpuPath, vocabulary: usize) -> Self {
        Self { loops: Loops::of(path).unwrap_or(Loops::PORTABLE), logits: vec![0.0; vocabulary] }
    }

    /// The logits after mask, bias and penalties. `counts` has each id at most once.
    pub(crate) fn process<'a>(
        &'a mut self,
        row: Row<'a>,
        rules: &Rules,
        biases: &[Bias],
        counts: impl IntoIterator<Item = (u32, Count)>,
    ) -> &'a [f32] {
        if let Row { logits: Logits::F32(logits), mask: None } = row
            && biases.is_empty()
            && !rules.is_penalised()
        {
            return logits;
        }
        let logits = &mut self.logits;
        row.logits.widen(logits);
        if let Some(mask) = row.mask {
            self.loops.mask(logits, mask);
        }
        for bias in biases {
            logits[bias.id as usize] = bias.apply(logits[bias.id as usize]);
        }
        for (id, count) in counts.into_iter().take_while(|_| rules.is_penalised()) {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = count.penalise(*logit, rules);
            }
        }
        logits
    }
}

/// Samples processed rows of one length without allocating.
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
        let proposes = rules.top_k == 0;
        let row = self.table.survey(self.loops, logits, rules.scale, proposes)?;
        let exact_cut = || {
            self.selection.filter(&row, rules);
            self.selection.last()
        };
        if proposes && let Some(key) = first_kept(&row, rules, random, exact_cut) {
            return Ok(key);
        }
        self.selection.filter(&row, rules);
        Ok(self.selection.pick(&row, random.word(2 * PROPOSALS)))
    }

    /// What is kept, and its first `top_n` tokens in rank order.
    pub(crate) fn describe(
        &mut self,
        logits: &[f32],
        rules: &Rules,
        top_n: usize,
    ) -> Result<(Kept, &[Key]), RowError> {
        let row = self.table.survey(self.loops, logits, rules.scale, !rules.is_filtered())?;
        let (total, last) = if rules.is_filtered() {
            self.selection.filter(&row, rules);
            (self.selection.mass(&row), self.selection.last())
        } else {
            self.selection.first(&row, top_n.max(1));
            (row.chunk_masses().sum(), Key::LOWEST)
        };
        let kept = Kept { normaliser: Normaliser { scale: row.scale, total }, last };
        Ok((kept, self.selection.ranked(top_n)))
    }

    pub(crate) fn distribution(&self, logits: &[f32], kept: Kept, probabilities: &mut [f32]) {
        let Normaliser { scale, total } = kept.normaliser;
        let chunks = logits.chunks(CHUNK).zip(probabilities.chunks_mut(CHUNK));
        for (start, (logits, probabilities)) in (0..).step_by(CHUNK).zip(chunks) {
            self.loops.weights(logits, scale, probabilities);
            for (id, (&logit, weight)) in (start..).zip(logits.iter().zip(probabilities)) {
                let mass = if Key::new(logit, id) >= kept.last { mass(*weight) } else { 0 };
                *weight = mass as f32 / total as f32;
            }
        }
    }
}
