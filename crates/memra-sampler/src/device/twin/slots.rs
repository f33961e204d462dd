//! The twin of `kernels/sampler/slots.cuh` and `update.cuh`.

use std::ops::Range;

use super::memory::elements_mut;
use crate::device::abi::{Change, Slot, Slots, Update};
use crate::edit::{Bias, Count, Edits, window, window_changes};
use crate::rules::feature;
use crate::sequences::Sequences;

/// One slot's share of each buffer.
pub(super) struct SlotMemory<'a> {
    pub(super) header: &'a mut Slot,
    history: &'a mut [u32],
    counts: &'a mut [Count],
    /// In the order of the ids, where the kernels have their own.
    marks: &'a mut [u32],
    biases: &'a mut [Bias],
    sequences: &'a mut [u32],
}

impl SlotMemory<'_> {
    /// # Safety
    ///
    /// `all` is a live sampler's, `index` is one of its slots, and nothing else uses that slot.
    pub(super) unsafe fn new(all: &Slots, index: usize) -> Self {
        let vocabulary = all.vocabulary as usize;
        let counted = if all.max_history > 0 { vocabulary } else { 0 };
        let (history, biases) = (all.max_history as usize, all.max_biases as usize);
        let (words, sequences) = (vocabulary.div_ceil(32), all.sequence_words as usize);
        // SAFETY: these are the sizes that the scratch was made with.
        unsafe {
            Self {
                header: &mut elements_mut(all.slots, index, 1)[0],
                history: elements_mut(all.histories, index * history, history),
                counts: elements_mut(all.counts, index * counted, counted),
                marks: elements_mut(all.marks, index * words, words),
                biases: elements_mut(all.biases, index * biases, biases),
                sequences: elements_mut(all.sequences, index * sequences, sequences),
            }
        }
    }

    pub(super) fn edits(&self) -> Edits<'_> {
        let Slot { length, prompt_length, kinds, .. } = *self.header;
        Edits {
            biases: self.biases(),
            sequences: Sequences { kinds, words: self.sequences },
            history: &self.history[..self.history.len().min(length as usize)],
            generated: (length - prompt_length) as usize,
        }
    }

    fn biases(&self) -> &[Bias] {
        &self.biases[..self.header.biases as usize]
    }

    /// The counts of the marked tokens.
    pub(super) fn counts(&self) -> impl Iterator<Item = (u32, Count)> {
        let words = (0..).zip(self.marks.iter()).filter(|(_, word)| **word != 0);
        let ids = words.flat_map(|(at, &word): (u32, _)| {
            (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| at * 32 + bit)
        });
        ids.filter_map(|id| Some((id, *self.counts.get(id as usize)?)))
    }

    pub(super) fn is_full(&self) -> bool {
        let Slot { rules, kinds, length, .. } = *self.header;
        let looks_back = rules.uses(feature::PENALTIES | feature::DRY) || kinds.looks_back();
        looks_back && length as usize > self.history.len()
    }

    pub(super) fn push(&mut self, token: u32) {
        self.stage(0, &[token]);
        self.append(1);
    }

    /// Takes a new header, and moves the counts to its window.
    pub(super) fn move_to(&mut self, header: Slot) {
        for (at, change) in window_changes(self.window(self.header), self.window(&header)) {
            let id = self.history[at];
            let Some(count) = self.counts.get_mut(id as usize) else { continue };
            count.add(change, at < self.header.prompt_length as usize);
            let on =
                count.seen > 0 || self.biases().binary_search_by_key(&id, |bias| bias.id).is_ok();
            self.mark(id, on);
        }
        *self.header = header;
    }

    fn window(&self, header: &Slot) -> Range<usize> {
        window(self.history.len().min(header.length as usize), header.rules.window)
    }

    fn mark(&mut self, id: u32, on: bool) {
        let word = &mut self.marks[id as usize / 32];
        *word = *word & !(1 << (id % 32)) | u32::from(on) << (id % 32);
    }

    fn set_biases(&mut self, biases: &[Bias]) {
        for at in 0..self.header.biases as usize {
            let id = self.biases[at].id;
            self.mark(id, self.counts.get(id as usize).is_some_and(|count| count.seen > 0));
        }
        self.biases[..biases.len()].copy_from_slice(biases);
        self.header.biases = biases.len() as u32;
        biases.iter().for_each(|bias| self.mark(bias.id, true));
    }

    fn stage(&mut self, offset: usize, tokens: &[u32]) {
        let room = self.history.iter_mut().skip(self.header.length as usize + offset);
        room.zip(tokens).for_each(|(place, &token)| *place = token);
    }

    fn append(&mut self, tokens: u32) {
        let length = self.header.length.saturating_add(tokens);
        let position = self.header.position.wrapping_add(tokens.into());
        self.move_to(Slot { length, position, ..*self.header });
    }
}

/// # Safety
///
/// The update is one that a live sampler made, and nothing else uses that sampler's memory.
pub(in crate::device) unsafe fn update(update: &Update) {
    let is = |change: Change| update.change == change as u32;
    let (offset, count) = (update.offset as usize, update.count as usize);
    if is(Change::Arrange) {
        // SAFETY: the sampler checked the range against its slots.
        let order = unsafe { elements_mut(update.all.order, offset, count) };
        return order.copy_from_slice(&update.payload[..count]);
    }
    // SAFETY: the sampler checked the index.
    let mut slot = unsafe { SlotMemory::new(&update.all, update.index as usize) };
    let old = *slot.header;
    if is(Change::Reset) {
        slot.set_biases(&[]);
        slot.move_to(update.slot);
    } else if is(Change::Configure) {
        slot.move_to(Slot { rules: update.slot.rules, ..old });
    } else if is(Change::Stage) {
        slot.stage(offset, &update.payload[..count]);
    } else if is(Change::Append) {
        slot.stage(offset, &update.payload[..count]);
        slot.append(update.offset + update.count);
    } else if is(Change::RollBack) {
        let length = old.length.saturating_sub(update.count);
        let position = old.position.wrapping_sub((old.length - length).into());
        slot.move_to(Slot {
            length,
            position,
            prompt_length: old.prompt_length.min(length),
            ..old
        });
    } else if is(Change::StageBias) || is(Change::SetBias) {
        // SAFETY: the sampler checked the number of biases.
        let staged = unsafe { elements_mut(update.all.staged, 0, offset + count) };
        staged[offset..].copy_from_slice(bytemuck::cast_slice(&update.payload[..2 * count]));
        if is(Change::SetBias) {
            slot.set_biases(staged);
        }
    } else if is(Change::Sequences) {
        slot.sequences[offset..][..count].copy_from_slice(&update.payload[..count]);
    } else {
        slot.header.loaded = 1;
    }
}
