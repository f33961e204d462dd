//! What a sampler keeps in its scratch.

use bytemuck::Zeroable;
use memra_core::Stream;

use super::Builder;
use super::abi::{self, Ledger, Matrix, Outcome, Slot, Slots, Source};
use super::scratch::Scratch;
use crate::Result;
use crate::arithmetic::CHUNK;

/// The buffers that callers can read, in their order at the start of the scratch.
#[derive(Clone, Copy, Debug)]
pub(super) enum Buffer {
    Tokens,
    Accepted,
    Paths,
    Ledger,
}

/// The scratch, and the part of a batch's argument that never changes.
pub(super) fn allocate(
    sizes: &Builder,
    spill_bytes: usize,
    stream: &Stream,
) -> Result<(Scratch, abi::Batch)> {
    let &Builder { slots, vocabulary, max_history, max_biases, max_drafts, .. } = sizes;
    // A sequence of one token takes two words, and each further token one.
    let sequence_words = 2 * sizes.max_sequence_tokens;
    // A row has at most one for each sequence, and one for each place in DRY's window.
    let each_row = sizes.max_sequence_tokens + if sizes.dry { max_history } else { 0 };
    let (scratch, addresses) = Scratch::new(
        stream,
        [
            ("tokens", 4 * slots),
            ("accepted lengths", 4 * slots),
            ("accepted drafts", 4 * max_drafts * slots),
            ("draw count", size_of::<Ledger>()),
            ("outcomes", size_of::<Outcome>() * sizes.max_rows()),
            ("log-probabilities", 8 * sizes.max_logprobs * sizes.max_rows()),
            ("deductions", 8 * each_row * sizes.max_rows()),
            ("chunk tables", spill_bytes),
            ("slots", size_of::<Slot>() * slots),
            ("order", 4 * slots),
            ("histories", 4 * max_history * slots),
            ("penalty counts", if max_history > 0 { 8 * vocabulary * slots } else { 0 }),
            ("marks", vocabulary.next_multiple_of(CHUNK) / 8 * slots),
            ("biases", 8 * max_biases * slots),
            ("staged biases", 8 * max_biases),
            ("sequences", 4 * sequence_words * slots),
        ],
    )?;
    let [tokens, accepted, paths, ledger, outcomes, leaders, deductions, spill, of_slots @ ..] =
        addresses;
    let [slots, order, histories, counts, marks, biases, staged, sequences] = of_slots;
    let vocabulary = vocabulary as u32;
    let template = abi::Batch {
        shape: sizes.largest_batch(),
        all: Slots {
            slots,
            order,
            histories,
            counts,
            marks,
            biases,
            staged,
            sequences,
            vocabulary,
            max_history: max_history as u32,
            max_biases: max_biases as u32,
            sequence_words: sequence_words as u32,
        },
        source: Source {
            spill: if spill_bytes > 0 { spill } else { 0 },
            vocabulary,
            ..Source::zeroed()
        },
        deductions: Matrix { start: deductions, stride: each_row as u64 },
        tokens,
        accepted,
        paths,
        outcomes,
        leaders,
        ledger,
        max_drafts: max_drafts as u32,
        ..Zeroable::zeroed()
    };
    Ok((scratch, template))
}
