//! The kernels of `kernels/sampler.cu` for the host, on the same memory layouts.

mod slots;

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use slots::SlotMemory;
pub(super) use slots::update;

use super::abi::{self, Batch, Choice, Delivery, FAULTS, Ledger, Outcome, Shape};
use crate::arithmetic::{Key, Random};
use crate::cpu::{Editor, Engine};
use crate::logprobs::Normaliser;
use crate::row::Logits;
use crate::settings::Rules;
use crate::{CpuPath, Row, RowError};

/// The scratch space of a sampler on the host.
#[derive(Debug)]
pub(super) struct Twin {
    editor: Editor,
    engine: Engine,
}

/// Where one row's results go.
struct Output<'a> {
    outcome: &'a mut Outcome,
    leaders: &'a mut [Key],
    distribution: Option<&'a mut [f32]>,
}

impl Twin {
    pub(super) fn new(vocabulary: usize) -> Self {
        let path = CpuPath::fastest();
        Self { editor: Editor::new(path, vocabulary), engine: Engine::new(path, vocabulary) }
    }

    /// `describe`, `draw` and `accept` together.
    ///
    /// # Safety
    ///
    /// A live sampler resolved the batch, and nothing else writes its memory or reads its outputs.
    pub(super) unsafe fn batch(&mut self, batch: &Batch) {
        // SAFETY: the caller vouches for the ledger and for every request.
        unsafe {
            let ledger: &mut Ledger = &mut elements_mut(batch.ledger, 0, 1)[0];
            ledger.shape = batch.shape();
            ledger.draws += batch.shape().rows() as u64;
            (0..batch.requests as usize).for_each(|request| self.request(batch, request));
        }
    }

    /// Draws a request's rows in turn, with each draft in the history for the rows after it.
    unsafe fn request(&mut self, batch: &Batch, request: usize) {
        let rows = batch.rows_per_request as usize;
        // SAFETY: the sampler checked the order and the shape of the drafts.
        let (mut slot, drafts) = unsafe {
            let index = elements::<u32>(batch.all.order, request, 1)[0] as usize;
            (
                SlotMemory::new(&batch.all, index),
                elements(batch.drafts, request * (rows - 1), rows - 1),
            )
        };
        let before = *slot.header;
        for step in 0..rows {
            // SAFETY: the row is one of the batch's.
            let (row, output) = unsafe { row_of(batch, request * rows + step) };
            self.row(batch, &slot, row, output);
            drafts.get(step).into_iter().for_each(|&draft| slot.push(draft));
        }
        slot.move_to(before);

        // SAFETY: the sampler has room for this many rows and requests.
        let (outcomes, token, accepted) = unsafe {
            let of_request = |address| &mut elements_mut::<u32>(address, request, 1)[0];
            let outcomes = elements_mut::<Outcome>(batch.outcomes, request * rows, rows);
            (outcomes, of_request(batch.tokens), of_request(batch.accepted))
        };
        let agrees =
            |(row, draft): &(&Outcome, &u32)| row.choice.fault == 0 && row.choice.token == **draft;
        let count = outcomes.iter().zip(drafts).take_while(agrees).count();
        (*token, *accepted) = (outcomes[count].choice.token, count as u32);
        outcomes[0].choice.accepted = count as u32;
        if batch.advance != 0 && outcomes[count].choice.fault == 0 {
            outcomes[..=count].iter().for_each(|row| slot.push(row.choice.token));
        }
    }

    fn row(&mut self, batch: &Batch, slot: &SlotMemory<'_>, row: Row<'_>, mut output: Output<'_>) {
        output.leaders.fill(Key::NONE);
        output.outcome.normaliser = Normaliser::default();
        output.outcome.choice =
            self.try_row(batch, slot, row, &mut output).unwrap_or_else(|error| {
                output.distribution.into_iter().for_each(|distribution| distribution.fill(0.0));
                let fault = (1..)
                    .zip(FAULTS)
                    .find(|(_, fault)| *fault == error)
                    .map_or(1, |(code, _)| code);
                Choice { fault, ..Choice::default() }
            });
    }

    fn try_row(
        &mut self,
        batch: &Batch,
        slot: &SlotMemory<'_>,
        row: Row<'_>,
        output: &mut Output<'_>,
    ) -> Result<Choice, RowError> {
        if slot.header.loaded == 0 {
            return Err(RowError::EmptySlot);
        }
        if slot.is_full() {
            return Err(RowError::HistoryFull);
        }
        let mut rules = slot.header.rules;
        let mut logits = self.editor.process(row, &rules, slot.biases(), slot.counts());
        let key =
            self.engine.draw(logits, &rules, Random::new(rules.seed, slot.header.position))?;
        let mut choice = Choice { token: key.id(), logit: key.logit(), ..Choice::default() };
        if let Some(distribution) = &mut output.distribution {
            let (kept, _) = self.engine.describe(logits, &rules, 0)?;
            self.engine.distribution(logits, kept, distribution);
        }
        if batch.raw != 0 {
            rules = Rules::RAW;
            logits = self.editor.process(Row { mask: None, ..row }, &rules, &[], []);
            choice.logit = logits[key.id() as usize];
        }
        if batch.reported != 0
            && let Ok((kept, leaders)) = self.engine.describe(logits, &rules, output.leaders.len())
        {
            output.outcome.normaliser = kept.normaliser;
            output.leaders[..leaders.len()].copy_from_slice(leaders);
        }
        Ok(choice)
    }
}

unsafe fn row_of<'a>(batch: &Batch, index: usize) -> (Row<'a>, Output<'a>) {
    let (vocabulary, top_n) = (batch.all.vocabulary as usize, batch.top_n as usize);
    let start = batch.logits + index as u64 * batch.row_bytes;
    // SAFETY: the sampler checked each of these against a view, or against its own sizes.
    unsafe {
        let logits = match batch.format {
            abi::F32 => Logits::F32(elements(start, 0, vocabulary)),
            abi::F16 => Logits::F16(elements(start, 0, vocabulary)),
            _ => Logits::Bf16(elements(start, 0, vocabulary)),
        };
        let mask =
            || elements(batch.masks, index * batch.mask_stride as usize, vocabulary.div_ceil(32));
        let distribution = || {
            elements_mut(
                batch.distributions,
                index * batch.distribution_stride as usize,
                vocabulary,
            )
        };
        let output = Output {
            outcome: &mut elements_mut(batch.outcomes, index, 1)[0],
            leaders: elements_mut(batch.leaders, index * top_n, top_n),
            distribution: (batch.distributions != 0).then(distribution),
        };
        (Row { logits, mask: (batch.masks != 0).then(mask) }, output)
    }
}

/// # Safety
///
/// The addresses are a live sampler's and one of its mailboxes, and this is the work that the word
/// was given for.
pub(super) unsafe fn deliver(delivery: &Delivery) {
    // SAFETY: a mailbox has room for the largest batch.
    unsafe {
        let shape = elements::<Ledger>(delivery.ledger, 0, 1)[0].shape;
        let mut to = delivery.mailbox;
        for (from, bytes) in [
            (delivery.ledger, size_of::<Shape>()),
            (delivery.outcomes, shape.rows() * size_of::<Outcome>()),
            (delivery.leaders, shape.rows() * shape.top_n as usize * size_of::<Key>()),
        ] {
            elements_mut::<u8>(to, 0, bytes).copy_from_slice(elements(from, 0, bytes));
            to += bytes as u64;
        }
        delivery.word.write();
    }
}

/// Elements `start..start + len` of the array at a host device's address.
unsafe fn elements<'a, T>(address: u64, start: usize, len: usize) -> &'a [T] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller vouches for the range.
    unsafe { slice::from_raw_parts(with_exposed_provenance::<T>(address as usize).add(start), len) }
}

unsafe fn elements_mut<'a, T>(address: u64, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for the range, and that it has it alone.
    unsafe {
        slice::from_raw_parts_mut(
            with_exposed_provenance_mut::<T>(address as usize).add(start),
            len,
        )
    }
}
