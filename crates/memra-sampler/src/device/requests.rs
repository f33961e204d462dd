//! Putting requests into a sampler's slots, and changing them there.

use bytemuck::Zeroable;

use super::Sampler;
use super::abi::{Change, PAYLOAD, Slot, Update};
use crate::edit::Bias;
use crate::error::check_range;
use crate::rules::{Rules, feature};
use crate::{Error, Request, Result, Settings};

/// These calls queue their change on the sampler's stream and do not wait. A change takes effect
/// between the draws queued before and after it, replayed ones included. One that fails leaves the
/// slot as it was, except where [`load`](Self::load) says otherwise.
impl Sampler {
    /// Replaces a slot's request with a copy of this one. The cost follows the two requests'
    /// histories, biases and sequences, not the vocabulary.
    ///
    /// If the device fails part of the way, the slot is left empty and can be loaded again.
    pub fn load(&mut self, slot: usize, request: &Request) -> Result<()> {
        let mut update = self.update_of(slot)?;
        let (rules, history) = (self.fit(request.rules)?, request.history());
        let sequences = request.sequences.view();
        request.check_tokens(self.sizes.vocabulary)?;
        self.check_bias(&request.biases)?;
        let (tokens, most) = (sequences.tokens(), self.sizes.max_sequence_tokens);
        check_range("the number of tokens in stops, bans and breakers", tokens, 0, most)?;
        let looks_back = sequences.kinds.looks_back();
        if looks_back && self.sizes.max_history == 0 {
            return Err(Error::NoHistory);
        }
        let stored = looks_back || rules.uses(feature::PENALTIES | feature::DRY);
        let most = if stored { self.sizes.max_history } else { u32::MAX as usize };
        check_range("the history's length", history.len(), 0, most)?;

        let at_once = history.is_empty() && request.biases.is_empty() && tokens == 0;
        update.slot = Slot {
            rules,
            position: request.position().wrapping_sub(history.len() as u64),
            prompt_length: request.prompt_len as u32,
            loaded: at_once.into(),
            kinds: sequences.kinds,
            ..Slot::zeroed()
        };
        self.send(Change::Reset, update, &[])?;
        if at_once {
            return Ok(());
        }
        if !request.biases.is_empty() {
            self.send_bias(update, &request.biases)?;
        }
        for (offset, words) in (0..).step_by(PAYLOAD).zip(sequences.words.chunks(PAYLOAD)) {
            let update = Update { offset, count: words.len() as u32, ..update };
            self.send(Change::Sequences, update, words)?;
        }
        self.push(slot, history)?;
        self.send(Change::Open, update, &[])
    }

    /// Changes a slot's settings, as [`Request::configure`] does.
    pub fn configure(&mut self, slot: usize, settings: Settings) -> Result<()> {
        let mut update = self.update_of(slot)?;
        update.slot.rules = self.fit(Rules::new(&settings)?)?;
        self.send(Change::Configure, update, &[])
    }

    /// Replaces a slot's logit bias, as [`Request::set_bias`] does. Its history and position stay,
    /// and the cost follows only the two biases.
    pub fn set_bias(
        &mut self,
        slot: usize,
        bias: impl IntoIterator<Item = (u32, f32)>,
    ) -> Result<()> {
        let (update, biases) = (self.update_of(slot)?, Bias::sorted(bias)?);
        self.check_bias(&biases)?;
        self.send_bias(update, &biases)
    }

    /// Appends tokens that were not drawn here, as [`Request::push`] does.
    pub fn push(&mut self, slot: usize, tokens: &[u32]) -> Result<()> {
        let update = self.update_of(slot)?;
        check_range("the number of tokens", tokens.len(), 0, u32::MAX as usize)?;
        for (offset, piece) in (0..).step_by(PAYLOAD).zip(tokens.chunks(PAYLOAD)) {
            let update = Update { offset: offset as u32, count: piece.len() as u32, ..update };
            if offset + piece.len() == tokens.len() {
                self.send(Change::Append, update, piece)?;
            } else if offset < self.sizes.max_history {
                self.send(Change::Stage, update, piece)?;
            }
        }
        Ok(())
    }

    /// Forgets a slot's last tokens, as [`Request::roll_back`] does.
    pub fn roll_back(&mut self, slot: usize, tokens: usize) -> Result<()> {
        let count = u32::try_from(tokens).unwrap_or(u32::MAX);
        self.send(Change::RollBack, Update { count, ..self.update_of(slot)? }, &[])
    }

    /// Puts these slots first in the order that batches use, so that row `i` is drawn for
    /// `slots[i]`. The other slots follow, lowest first. A new sampler has them all in that order.
    ///
    /// If the device fails part of the way, draws are refused until this succeeds.
    pub fn arrange(&mut self, slots: &[usize]) -> Result<()> {
        let update = self.update_of(0)?;
        self.listed.fill(false);
        for &slot in slots {
            check_range("the slot", slot, 0, self.sizes.slots - 1)?;
            if std::mem::replace(&mut self.listed[slot], true) {
                return Err(Error::RepeatedSlot { slot });
            }
        }
        let others = (0..self.sizes.slots).filter(|&slot| !self.listed[slot]);
        let mut order = slots.iter().copied().chain(others);
        for offset in (0..self.sizes.slots).step_by(PAYLOAD) {
            let count = PAYLOAD.min(self.sizes.slots - offset) as u32;
            let mut update = Update { offset: offset as u32, count, ..update };
            update.payload.iter_mut().zip(&mut order).for_each(|(word, slot)| *word = slot as u32);
            self.send(Change::Arrange, update, &[])?;
            self.arranged = offset + PAYLOAD >= self.sizes.slots;
        }
        Ok(())
    }

    fn fit(&self, rules: Rules) -> Result<Rules> {
        if rules.uses(feature::DRY) && !self.sizes.dry {
            return Err(Error::NoDry);
        }
        if rules.uses(feature::PENALTIES | feature::DRY) && self.sizes.max_history == 0 {
            return Err(Error::NoHistory);
        }
        rules.report().map_or(Ok(()), |report| report.check(self.sizes.max_logprobs))?;
        Ok(rules.for_vocabulary(self.sizes.vocabulary))
    }

    fn check_bias(&self, biases: &[Bias]) -> Result<()> {
        Bias::check_tokens(biases, self.sizes.vocabulary)?;
        check_range("the number of biases", biases.len(), 0, self.sizes.max_biases)
    }

    /// Only the last piece changes the slot.
    fn send_bias(&self, update: Update, biases: &[Bias]) -> Result<()> {
        for offset in (0..biases.len().max(1)).step_by(PAYLOAD / 2) {
            let end = biases.len().min(offset + PAYLOAD / 2);
            let change = if end == biases.len() { Change::SetBias } else { Change::StageBias };
            let update = Update { offset: offset as u32, count: (end - offset) as u32, ..update };
            self.send(change, update, bytemuck::cast_slice(&biases[offset..end]))?;
        }
        Ok(())
    }

    fn update_of(&self, slot: usize) -> Result<Update> {
        check_range("the slot", slot, 0, self.sizes.slots - 1)?;
        self.outbox.stream.refuse_capture("change a request")?;
        Ok(Update { all: self.template.all, index: slot as u32, ..Update::zeroed() })
    }

    fn send(&self, change: Change, mut update: Update, payload: &[u32]) -> Result<()> {
        update.change = change as u32;
        update.payload[..payload.len()].copy_from_slice(payload);
        // SAFETY: the addresses are the scratch's, which only this stream writes and which is not
        // freed before that stream is idle. The callers checked every index and count.
        Ok(unsafe { self.backend.update(&self.outbox.stream, update) }?)
    }
}
