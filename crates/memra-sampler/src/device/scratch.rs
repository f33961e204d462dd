//! The sampler's one device allocation, cut into buffers with guard words between them.

use bytemuck::Zeroable;
use memra_core::{DType, Stream};
use memra_tensor::{Root, View};

use super::Builder;
use super::abi::{self, Ledger, Outcome, Slot, Slots};
use crate::{Error, Result};

const GUARD_BYTE: u8 = 0xA5;
/// The least size of a guard, and the alignment of every buffer.
const GUARD: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) enum Buffer {
    Tokens,
    Accepted,
    Outcomes,
    Leaders,
    Ledger,
    Slots,
    Order,
    Histories,
    Counts,
    Marks,
    Biases,
    Spill,
}

#[derive(Clone, Copy, Debug)]
struct Extent {
    name: &'static str,
    start: usize,
    len: usize,
}

#[derive(Debug)]
pub(super) struct Scratch {
    pub(super) root: Root,
    stream: Stream,
    /// In the order of [`Buffer`].
    extents: [Extent; 12],
    /// The part of a batch's argument that never changes.
    pub(super) template: abi::Batch,
}

impl Scratch {
    pub(super) fn new(sizes: &Builder, spill_bytes: usize, stream: &Stream) -> Result<Self> {
        let &Builder { slots, vocabulary, max_history, max_biases, .. } = sizes;
        let mut end = 0;
        let extents = [
            ("tokens", 4 * slots),
            ("accepted lengths", 4 * slots),
            ("outcomes", size_of::<Outcome>() * sizes.max_rows()),
            ("log-probabilities", 8 * sizes.max_logprobs * sizes.max_rows()),
            ("draw count", size_of::<Ledger>()),
            ("slots", size_of::<Slot>() * slots),
            ("order", 4 * slots),
            ("histories", 4 * max_history * slots),
            ("penalty counts", if max_history > 0 { 8 * vocabulary * slots } else { 0 }),
            ("marks", 4 * vocabulary.div_ceil(32) * slots),
            ("biases", 8 * max_biases * slots),
            ("chunk tables", spill_bytes),
        ]
        .map(|(name, len)| {
            let start = (end + GUARD).next_multiple_of(GUARD);
            end = start + len;
            Extent { name, start, len }
        });
        let root = Root::alloc(stream.device(), end + GUARD)?;
        let base = root.view(DType::U8, &[end + GUARD])?.address();
        let at = |buffer: Buffer| base + extents[buffer as usize].start as u64;
        let all = Slots {
            slots: at(Buffer::Slots),
            order: at(Buffer::Order),
            histories: at(Buffer::Histories),
            counts: at(Buffer::Counts),
            marks: at(Buffer::Marks),
            biases: at(Buffer::Biases),
            vocabulary: vocabulary as u32,
            max_history: max_history as u32,
            max_biases: max_biases as u32,
            padding: 0,
        };
        let template = abi::Batch {
            all,
            tokens: at(Buffer::Tokens),
            accepted: at(Buffer::Accepted),
            outcomes: at(Buffer::Outcomes),
            leaders: at(Buffer::Leaders),
            ledger: at(Buffer::Ledger),
            spill: if spill_bytes > 0 { at(Buffer::Spill) } else { 0 },
            ..Zeroable::zeroed()
        };
        let scratch = Self { root, stream: stream.clone(), extents, template };
        // SAFETY: the ranges are the root's, and dropping the scratch waits for the stream.
        unsafe {
            stream.fill(base, GUARD_BYTE, end + GUARD)?;
            for extent in extents {
                stream.fill(base + extent.start as u64, 0, extent.len)?;
            }
        }
        Ok(scratch)
    }

    pub(super) fn words(&self, buffer: Buffer) -> View<'_> {
        let Extent { start, len, .. } = self.extents[buffer as usize];
        self.view(start, len, DType::U32).expect("a buffer lies inside the root, aligned")
    }

    pub(super) fn check_guards(&self) -> Result<()> {
        let check = |start, end: usize, side, buffer| -> Result<()> {
            let guard = self.view(start, end - start, DType::U8)?.download::<u8>(&self.stream)?;
            let intact = guard.iter().all(|&byte| byte == GUARD_BYTE);
            if intact { Ok(()) } else { Err(Error::GuardOverwritten { side, buffer }) }
        };
        check(0, GUARD, "before", self.extents[0].name)?;
        let ends =
            self.extents[1..].iter().map(|next| next.start).chain([self.root.extent().len()]);
        let mut guards = self.extents.iter().zip(ends);
        guards.try_for_each(|(extent, end)| {
            check(extent.start + extent.len, end, "after", extent.name)
        })
    }

    fn view(&self, start: usize, bytes: usize, dtype: DType) -> Result<View<'_>> {
        let span = self.root.span(start, bytes)?;
        Ok(self.root.view_strided(span, dtype, &[bytes / dtype.size()], &[1])?)
    }
}

impl Drop for Scratch {
    /// Draws fence the root, but updates do not, and CUDA does not promise that a free waits.
    fn drop(&mut self) {
        if self.stream.is_capturing() == Ok(false) && self.stream.synchronize().is_err() {
            std::mem::forget(self.root.keep_alive());
        }
    }
}
