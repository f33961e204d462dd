//! Applying a row's mask and its request's edits. CUDA twin: `kernels/sampler/row.cuh`.

use super::loops::Loops;
use crate::edit::{Count, Edits, deduct};
use crate::row::Logits;
use crate::rules::{Rules, feature};
use crate::{CpuPath, Row};

/// Room for a row that cannot be read where it lies.
#[derive(Debug)]
pub(crate) struct Editor {
    loops: Loops,
    logits: Vec<f32>,
    /// Each token's greatest DRY penalty so far. All are 0 between rows.
    penalties: Vec<f32>,
    /// The tokens that have one.
    penalised: Vec<u32>,
}

impl Editor {
    pub(crate) fn new(path: CpuPath, vocabulary: usize) -> Self {
        Self {
            loops: Loops::of(path).unwrap_or(Loops::PORTABLE),
            logits: vec![0.0; vocabulary],
            penalties: vec![0.0; vocabulary],
            penalised: Vec::with_capacity(vocabulary),
        }
    }

    /// The logits after their mask alone.
    pub(crate) fn unedited<'a>(&'a mut self, row: Row<'a>) -> &'a [f32] {
        self.process(row, &Rules::RAW, Edits::default(), [])
    }

    /// The logits after every edit. `counts` has each id at most once.
    pub(crate) fn process<'a>(
        &'a mut self,
        row: Row<'a>,
        rules: &Rules,
        edits: Edits<'_>,
        counts: impl IntoIterator<Item = (u32, Count)>,
    ) -> &'a [f32] {
        let mut banned = edits.banned(rules).peekable();
        if let Row { logits: Logits::F32(logits), mask: None } = row
            && edits.biases.is_empty()
            && !rules.uses(feature::PENALTIES | feature::DRY)
            && banned.peek().is_none()
        {
            return logits;
        }
        let logits = &mut self.logits;
        row.logits.widen(logits);
        if let Some(mask) = row.mask {
            self.loops.mask(logits, mask);
        }
        for bias in edits.biases {
            logits[bias.id as usize] = bias.apply(logits[bias.id as usize]);
        }
        for (id, count) in counts.into_iter().take_while(|_| rules.uses(feature::PENALTIES)) {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = count.penalise(*logit, rules);
            }
        }
        if rules.uses(feature::DRY) {
            self.penalise_repeats(rules, edits);
        }
        banned.for_each(|id| self.logits[id as usize] = f32::NEG_INFINITY);
        &self.logits
    }

    fn penalise_repeats(&mut self, rules: &Rules, edits: Edits<'_>) {
        rules.dry.each_repeat(edits.history, edits.sequences, |id, penalty| {
            let Some(greatest) = self.penalties.get_mut(id as usize) else { return };
            if *greatest == 0.0 {
                self.penalised.push(id);
            }
            *greatest = greatest.max(penalty);
        });
        for id in self.penalised.drain(..).map(|id| id as usize) {
            self.logits[id] = deduct(self.logits[id], std::mem::take(&mut self.penalties[id]));
        }
    }
}
