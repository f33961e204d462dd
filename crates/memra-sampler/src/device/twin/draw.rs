//! The twin of `kernels/sampler/draw.cuh` and `accept.cuh`.

use super::Twin;
use super::memory::{self, elements, elements_mut, output};
use super::slots::SlotMemory;
use crate::arithmetic::{Key, Random};
use crate::cpu::{Decision, sample_by_rejection};
use crate::device::abi::{Batch, Choice, Fault, Ledger, Outcome, walk};
use crate::logprobs::Normaliser;
use crate::rules::{Rules, feature};
use crate::{Drafts, Report, Row, RowError};

/// One of a request's rows, and where its results go.
struct Task<'a> {
    row: Row<'a>,
    /// Its place among the request's rows.
    at: usize,
    /// The batch's.
    report: Option<Report>,
    normaliser: &'a mut Normaliser,
    leaders: &'a mut [Key],
    distribution: Option<&'a mut [f32]>,
    kept: Option<&'a mut [u32]>,
}

impl Twin {
    /// # Safety
    ///
    /// A live sampler resolved the batch, and nothing else writes its memory or reads its outputs.
    pub(in crate::device) unsafe fn batch(&mut self, batch: &Batch) {
        // SAFETY: the caller vouches for the ledger and for every request.
        unsafe {
            let ledger: &mut Ledger = &mut elements_mut(batch.ledger, 0, 1)[0];
            ledger.shape = batch.shape;
            ledger.draws += batch.shape.rows() as u64;
            (0..batch.shape.requests as usize).for_each(|request| self.request(batch, request));
        }
    }

    /// Decides each of a request's rows, then follows the drafts that they accepted.
    unsafe fn request(&mut self, batch: &Batch, request: usize) {
        let (rows, most) = (batch.shape.rows_per_request as usize, batch.max_drafts as usize);
        // SAFETY: the sampler checked the order and the drafts, and has room for the results.
        let (mut slot, drafts, outcomes, token, accepted, path) = unsafe {
            let of_request = |address| &mut elements_mut::<u32>(address, request, 1)[0];
            (
                SlotMemory::new(&batch.all, *of_request(batch.all.order) as usize),
                drafts_of(batch, request),
                elements_mut::<Outcome>(batch.outcomes, request * rows, rows),
                of_request(batch.tokens),
                of_request(batch.accepted),
                elements_mut::<u32>(batch.paths, request * most, most),
            )
        };
        let before = *slot.header;
        for (at, Outcome { choice, normaliser }) in outcomes.iter_mut().enumerate() {
            // SAFETY: the row is one of the batch's.
            let mut task = unsafe { Task::new(batch, request * rows + at, normaliser) };
            *choice = self.row(&mut slot, &drafts, &mut task).unwrap_or_else(|error| {
                task.distribution.into_iter().for_each(|distribution| distribution.fill(0.0));
                task.kept.into_iter().for_each(|kept| kept.fill(0));
                Choice { fault: Fault::of(error), ..Choice::default() }
            });
            slot.move_to(before);
        }

        let mut last = outcomes[0].choice;
        *accepted = 0;
        for (draft, at) in path.iter_mut().zip(walk(outcomes).skip(1)) {
            (*draft, *accepted, last) = (at as u32 - 1, *accepted + 1, outcomes[at].choice);
        }
        *token = last.token;
        if batch.advance != 0 && last.fault.check().is_ok() {
            walk(outcomes).for_each(|at| slot.push(outcomes[at].choice.token));
        }
    }

    /// Leaves the drafts that come before the row in the slot's history.
    fn row(
        &mut self,
        slot: &mut SlotMemory<'_>,
        drafts: &Drafts<'_>,
        task: &mut Task<'_>,
    ) -> Result<Choice, RowError> {
        if slot.header.loaded == 0 {
            return Err(RowError::EmptySlot);
        }
        drafts.check_tree()?;
        let mut path = [0; u8::MAX as usize];
        let backwards = path.iter_mut().rev().zip(drafts.ancestors(task.at));
        let depth = backwards.map(|(token, draft)| *token = drafts.tokens[draft]).count();
        path[path.len() - depth..].iter().for_each(|&token| slot.push(token));
        if slot.is_full() {
            return Err(RowError::HistoryFull);
        }

        let random = Random::new(slot.header.rules.seed, slot.header.position);
        let rules = slot.header.rules.for_draw(random);
        let mut logits = self.editor.process(task.row, &rules, slot.edits(), slot.counts());
        let rejects = rules.uses(feature::REJECTION) && drafts.probabilities.is_some();
        let mut decision = None;
        if rejects || task.distribution.is_some() || task.kept.is_some() {
            let (kept, _) = self.engine.describe(logits, &rules, 0)?;
            task.kept.iter_mut().for_each(|words| kept.write_bits(logits, words));
            task.distribution.iter_mut().for_each(|p| self.engine.distribution(logits, kept, p));
            if rejects {
                self.engine.distribution(logits, kept, &mut self.residual);
                decision = sample_by_rejection(&mut self.residual, drafts, task.at, random)?;
            }
        }
        let Decision { token, accepted } = match decision {
            Some(decision) => decision,
            None => {
                let token = self.engine.draw(logits, &rules, random)?.id();
                Decision { token, accepted: drafts.matching(task.at, token).filter(|_| !rejects) }
            }
        };
        let next = accepted.map_or(0, |draft| draft as u16 + 1);
        let choice = Choice { token, next, ..Choice::default() };

        let Some(report) = rules.report().or(task.report) else { return Ok(choice) };
        if report.is_raw() {
            logits = self.editor.unedited(Row { mask: None, ..task.row });
        }
        let rules = if report.is_raw() { Rules::RAW } else { rules };
        task.leaders.fill(Key::NONE);
        *task.normaliser = Normaliser::default();
        if let Ok((kept, leaders)) = self.engine.describe(logits, &rules, report.top_n()) {
            *task.normaliser = kept.normaliser;
            task.leaders[..leaders.len()].copy_from_slice(leaders);
        }
        Ok(Choice { logit: logits[token as usize], report: report.top_n() as u16 + 1, ..choice })
    }
}

impl<'a> Task<'a> {
    unsafe fn new(batch: &Batch, index: usize, normaliser: &'a mut Normaliser) -> Self {
        let (vocabulary, listed) = (batch.all.vocabulary as usize, batch.shape.listed as usize);
        // SAFETY: the sampler checked each of these against a view, or against its own sizes.
        unsafe {
            Self {
                row: memory::row(&batch.source, index),
                at: index % batch.shape.rows_per_request as usize,
                report: Report::from_features(batch.report, batch.top_n),
                normaliser,
                leaders: elements_mut(batch.leaders, index * listed, listed),
                distribution: output(batch.distributions, index, vocabulary),
                kept: output(batch.kept, index, vocabulary.div_ceil(32)),
            }
        }
    }
}

unsafe fn drafts_of<'a>(batch: &Batch, request: usize) -> Drafts<'a> {
    let (count, matrix) = (batch.shape.rows_per_request as usize - 1, batch.draft_probabilities);
    let (first, stride) = (request * count, matrix.stride as usize);
    let len = count.checked_sub(1).map_or(0, |last| last * stride + batch.all.vocabulary as usize);
    // SAFETY: the sampler checked the shape of each.
    unsafe {
        Drafts {
            tokens: elements(batch.drafts, first, count),
            parents: (batch.parents != 0).then(|| elements(batch.parents, first, count)),
            probabilities: (matrix.start != 0)
                .then(|| (elements(matrix.start, first * stride, len), stride)),
        }
    }
}
