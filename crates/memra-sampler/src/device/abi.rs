//! The kernels' arguments and memory layouts, field for field. The headers in `kernels/sampler` say
//! what the fields mean. Every `u64` that stands where they have a pointer is a device address.

use bytemuck::{Pod, Zeroable};
use memra_pinned::wait::Word;

use crate::RowError;
use crate::logprobs::Normaliser;
use crate::rules::Rules;
use crate::sequences::Kinds;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slot {
    pub(super) rules: Rules,
    pub(super) position: u64,
    pub(super) length: u32,
    pub(super) prompt_length: u32,
    pub(super) biases: u32,
    pub(super) loaded: u32,
    pub(super) kinds: Kinds,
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
    pub(super) staged: u64,
    pub(super) sequences: u64,
    pub(super) vocabulary: u32,
    pub(super) max_history: u32,
    pub(super) max_biases: u32,
    pub(super) sequence_words: u32,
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
    StageBias,
    SetBias,
    Sequences,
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

/// 0 for none, and otherwise one more than a place in [`Fault::ALL`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Fault(u32);

impl Fault {
    const ALL: [RowError; 6] = [
        RowError::NotFinite,
        RowError::NothingAllowed,
        RowError::EmptySlot,
        RowError::HistoryFull,
        RowError::DraftTree,
        RowError::DraftProbabilities,
    ];

    pub(super) fn of(error: RowError) -> Self {
        Self((1..).zip(Self::ALL).find(|(_, fault)| *fault == error).map_or(1, |(code, _)| code))
    }

    pub(super) fn check(self) -> Result<(), RowError> {
        self.0.checked_sub(1).map_or(Ok(()), |at| Err(Self::ALL[at as usize]))
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Choice {
    pub(super) token: u32,
    pub(super) fault: Fault,
    pub(super) logit: f32,
    pub(super) next: u16,
    pub(super) report: u16,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outcome {
    pub(super) choice: Choice,
    pub(super) normaliser: Normaliser,
}

/// The rows of a request that its accepted drafts lead through, starting with row 0.
pub(super) fn walk(rows: &[Outcome]) -> impl Iterator<Item = usize> {
    let next = |&at: &usize| Some(usize::from(rows[at].choice.next)).filter(|&next| next > 0);
    std::iter::successors(Some(0), next)
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    pub(super) requests: u32,
    pub(super) rows_per_request: u32,
    pub(super) listed: u32,
    pub(super) padding: u32,
}

impl Shape {
    pub(super) fn new(requests: usize, rows_per_request: usize, listed: usize) -> Self {
        let [requests, rows_per_request, listed] =
            [requests, rows_per_request, listed].map(|count| count as u32);
        Self { requests, rows_per_request, listed, padding: 0 }
    }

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
pub(super) struct Matrix {
    pub(super) start: u64,
    pub(super) stride: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Source {
    /// Its stride is in bytes.
    pub(super) logits: Matrix,
    pub(super) masks: Matrix,
    pub(super) spill: u64,
    pub(super) format: u32,
    pub(super) aligned: u32,
    pub(super) vocabulary: u32,
    pub(super) padding: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Batch {
    pub(super) shape: Shape,
    pub(super) all: Slots,
    pub(super) source: Source,
    pub(super) drafts: u64,
    pub(super) parents: u64,
    pub(super) draft_probabilities: Matrix,
    pub(super) distributions: Matrix,
    pub(super) kept: Matrix,
    pub(super) deductions: Matrix,
    pub(super) tokens: u64,
    pub(super) accepted: u64,
    pub(super) paths: u64,
    pub(super) outcomes: u64,
    pub(super) leaders: u64,
    pub(super) ledger: u64,
    pub(super) report: u32,
    pub(super) top_n: u32,
    pub(super) advance: u32,
    pub(super) max_drafts: u32,
    pub(super) padding: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Listed {
    pub(super) id: u32,
    pub(super) logprob: f32,
}

impl Listed {
    pub(super) const NONE: Self = Self { id: u32::MAX, logprob: f32::NAN };
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Scoring {
    pub(super) shape: Shape,
    pub(super) source: Source,
    pub(super) tokens: u64,
    pub(super) faults: u64,
    pub(super) logprobs: u64,
    pub(super) ranks: u64,
    pub(super) leaders: u64,
    pub(super) ledger: u64,
    pub(super) scale: f32,
    pub(super) padding: u32,
}

/// Which results a delivery carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Results {
    Draws,
    Scores,
}

impl Results {
    /// The size of each part of a mailbox, after its shape.
    pub(super) fn bytes(self, shape: Shape) -> [usize; 4] {
        let (requests, rows, listed) =
            (shape.requests as usize, shape.rows(), shape.listed as usize);
        match self {
            Self::Draws => [rows * size_of::<Outcome>(), rows * listed * 8, 0, 0],
            Self::Scores => [4 * requests, 4 * rows, 4 * rows, requests * listed * 8],
        }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Delivery {
    pub(super) shape: u64,
    pub(super) parts: [u64; 4],
    pub(super) mailbox: u64,
    pub(super) word: Word,
}

// The kernels assert the same sizes.
const _: () = {
    assert!(size_of::<Slot>() == 144 && size_of::<Outcome>() == 32 && size_of::<Delivery>() == 64);
    assert!(size_of::<Batch>() == 304 && size_of::<Scoring>() == 128);
    assert!(size_of::<Update>() == 2288);
};
