//! The kernels' arguments and memory layouts, field for field. `kernels/sampler/slots.cuh`,
//! `row.cuh` and `update.cuh` say what the fields mean. Every `u64` that stands where they have a
//! pointer is a device address.

use bytemuck::{Pod, Zeroable};
use memra_pinned::wait::Word;

use crate::RowError;
use crate::logprobs::Normaliser;
use crate::settings::Rules;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slot {
    pub(super) rules: Rules,
    pub(super) position: u64,
    pub(super) length: u32,
    pub(super) prompt_length: u32,
    pub(super) biases: u32,
    pub(super) loaded: u32,
    pub(super) padding: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slots {
    pub(super) slots: u64,
    pub(super) order: u64,
    pub(super) histories: u64,
    pub(super) counts: u64,
    pub(super) marks: u64,
    pub(super) biases: u64,
    pub(super) vocabulary: u32,
    pub(super) max_history: u32,
    pub(super) max_biases: u32,
    pub(super) padding: u32,
}

pub(super) const PAYLOAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub(super) enum Change {
    Reset,
    Configure,
    Stage,
    Append,
    RollBack,
    Bias,
    Open,
    Arrange,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Update {
    pub(super) all: Slots,
    pub(super) change: u32,
    pub(super) index: u32,
    pub(super) offset: u32,
    pub(super) count: u32,
    pub(super) slot: Slot,
    pub(super) payload: [u32; PAYLOAD],
}

pub(super) const F32: u32 = 0;
pub(super) const F16: u32 = 1;
pub(super) const BF16: u32 = 2;

/// Fault `n + 1` is `FAULTS[n]`, and 0 is none.
pub(super) const FAULTS: [RowError; 4] =
    [RowError::NotFinite, RowError::NothingAllowed, RowError::EmptySlot, RowError::HistoryFull];

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Choice {
    pub(super) token: u32,
    pub(super) fault: u32,
    pub(super) logit: f32,
    pub(super) accepted: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outcome {
    pub(super) choice: Choice,
    pub(super) normaliser: Normaliser,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    pub(super) requests: u32,
    pub(super) rows_per_request: u32,
    pub(super) top_n: u32,
    pub(super) reported: u32,
}

impl Shape {
    pub(super) fn rows(self) -> usize {
        self.requests as usize * self.rows_per_request as usize
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ledger {
    pub(super) shape: Shape,
    pub(super) draws: u64,
    pub(super) padding: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Batch {
    pub(super) all: Slots,
    pub(super) logits: u64,
    pub(super) row_bytes: u64,
    pub(super) masks: u64,
    pub(super) mask_stride: u64,
    pub(super) drafts: u64,
    pub(super) tokens: u64,
    pub(super) accepted: u64,
    pub(super) outcomes: u64,
    pub(super) leaders: u64,
    pub(super) distributions: u64,
    pub(super) distribution_stride: u64,
    pub(super) spill: u64,
    pub(super) ledger: u64,
    pub(super) format: u32,
    pub(super) aligned: u32,
    pub(super) requests: u32,
    pub(super) rows_per_request: u32,
    pub(super) reported: u32,
    pub(super) top_n: u32,
    pub(super) raw: u32,
    pub(super) advance: u32,
    pub(super) table_size: u32,
    pub(super) padding: u32,
}

impl Batch {
    pub(super) fn shape(&self) -> Shape {
        let Self { requests, rows_per_request, top_n, reported, .. } = *self;
        Shape { requests, rows_per_request, top_n, reported }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Delivery {
    pub(super) ledger: u64,
    pub(super) outcomes: u64,
    pub(super) leaders: u64,
    pub(super) mailbox: u64,
    pub(super) word: Word,
}

// The kernels assert the same sizes.
const _: () = assert!(size_of::<Slot>() == 80 && size_of::<Outcome>() == 32);
const _: () = assert!(size_of::<Batch>() == 208 && size_of::<Update>() == 2208);
