use std::collections::HashMap;
use std::ops::Range;

use crate::edit::{Bias, Count, Edits, window, window_changes};
use crate::error::check_range;
use crate::rules::Rules;
use crate::sequences::{Kind, Table};
use crate::{Result, Settings};

/// One sequence's sampling state: its settings, logit bias, bans, position and history.
///
/// The penalty counts follow the history by what enters and leaves the window, so without DRY a
/// step costs the same however long the history or large the vocabulary is.
#[derive(Clone, Debug)]
pub struct Request {
    settings: Settings,
    pub(crate) rules: Rules,
    position: u64,
    history: Vec<u32>,
    pub(crate) prompt_len: usize,
    /// Sorted by id.
    pub(crate) biases: Vec<Bias>,
    pub(crate) sequences: Table,
    pub(crate) counts: HashMap<u32, Count>,
}

impl Request {
    /// A request at position 0 with no history. Refuses settings that are out of range.
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            settings,
            rules: Rules::new(&settings)?,
            position: 0,
            history: Vec::new(),
            prompt_len: 0,
            biases: Vec::new(),
            sequences: Table::default(),
            counts: HashMap::new(),
        })
    }

    /// Replaces the history that penalties and bans look at, and leaves the position alone.
    ///
    /// The first `prompt_len` ids are exempt from the frequency and presence penalties, as in vLLM.
    /// Ids outside the vocabulary take up a place in the window and penalise nothing.
    #[must_use]
    pub fn with_history(mut self, history: &[u32], prompt_len: usize) -> Self {
        self.history = history.to_vec();
        self.prompt_len = prompt_len.min(history.len());
        self.counts.clear();
        self.recount(0..0, self.window());
        self
    }

    /// Replaces the logit bias with these `(token, value)` pairs. A value of -inf bans its token;
    /// NaN and +inf are refused. Of two values for one token, the later holds.
    pub fn with_bias(mut self, bias: impl IntoIterator<Item = (u32, f32)>) -> Result<Self> {
        self.set_bias(bias)?;
        Ok(self)
    }

    /// Like [`with_bias`](Self::with_bias), in place. If the bias is refused, the old one stays.
    pub fn set_bias(&mut self, bias: impl IntoIterator<Item = (u32, f32)>) -> Result<()> {
        self.biases = Bias::sorted(bias)?;
        Ok(())
    }

    /// Replaces the tokens that are banned until [`min_tokens`](Settings::min_tokens) follow the
    /// prompt. Ending the reply when one is drawn is left to the caller.
    pub fn with_stop_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Result<Self> {
        self.with_sequences(Kind::Stop, tokens.into_iter().map(|token| [token]))
    }

    /// Replaces the sequences that may not be completed: a sequence's last token is banned whenever
    /// the history, prompt included, ends with its others. Each has 1 to
    /// [`MAX_SEQUENCE`](crate::MAX_SEQUENCE) tokens.
    pub fn with_banned_sequences(
        self,
        sequences: impl IntoIterator<Item: AsRef<[u32]>>,
    ) -> Result<Self> {
        self.with_sequences(Kind::Ban, sequences)
    }

    /// Replaces DRY's sequence breakers. A repeat counts only the tokens after the last breaker,
    /// and a token that is a breaker by itself is never penalised. Each has 1 to
    /// [`MAX_SEQUENCE`](crate::MAX_SEQUENCE) tokens.
    pub fn with_dry_breakers(
        self,
        breakers: impl IntoIterator<Item: AsRef<[u32]>>,
    ) -> Result<Self> {
        self.with_sequences(Kind::Breaker, breakers)
    }

    fn with_sequences(
        self,
        kind: Kind,
        sequences: impl IntoIterator<Item: AsRef<[u32]>>,
    ) -> Result<Self> {
        let sequences = self.sequences.with(kind, &Vec::from_iter(sequences))?;
        Ok(Self { sequences, ..self })
    }

    /// Sets the position of the next draw.
    #[must_use]
    pub fn at(mut self, position: u64) -> Self {
        self.position = position;
        self
    }

    /// Makes room for `tokens` more tokens, so that drawing them allocates nothing.
    pub fn reserve(&mut self, tokens: usize) {
        // Room is only a hint: a size that cannot be had is left to grow as needed.
        let _ = self.history.try_reserve(tokens);
        let _ = self.counts.try_reserve(tokens.min(self.rules.window as usize).saturating_mul(2));
    }

    /// Changes the settings from the next draw on. If they are refused, the old ones stay.
    pub fn configure(&mut self, settings: Settings) -> Result<()> {
        let before = self.window();
        (self.rules, self.settings) = (Rules::new(&settings)?, settings);
        self.recount(before, self.window());
        Ok(())
    }

    /// Appends tokens that were not drawn here, and moves the position past them.
    pub fn push(&mut self, tokens: &[u32]) {
        let before = self.window();
        self.history.extend_from_slice(tokens);
        self.position = self.position.wrapping_add(tokens.len() as u64);
        self.recount(before, self.window());
    }

    /// Forgets the last `tokens` tokens, or all if there are fewer, and moves the position back
    /// by as many.
    pub fn roll_back(&mut self, tokens: usize) {
        let len = self.history.len().saturating_sub(tokens);
        self.recount(self.window(), window(len, self.rules.window));
        self.position = self.position.wrapping_sub((self.history.len() - len) as u64);
        self.history.truncate(len);
        self.prompt_len = self.prompt_len.min(len);
    }

    /// The current settings.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// The position of the next draw.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The prompt and every token since.
    pub fn history(&self) -> &[u32] {
        &self.history
    }

    pub(crate) fn window(&self) -> Range<usize> {
        window(self.history.len(), self.rules.window)
    }

    pub(crate) fn edits(&self) -> Edits<'_> {
        Edits {
            biases: &self.biases,
            sequences: self.sequences.view(),
            history: &self.history,
            generated: self.history.len() - self.prompt_len,
        }
    }

    /// Refuses a request that biases or bans a token that does not exist.
    pub(crate) fn check_tokens(&self, vocabulary: usize) -> Result<()> {
        for (kind, token) in self.sequences.view().greatest_banned() {
            let what =
                if kind == Kind::Stop { "a stop token" } else { "a banned sequence's last token" };
            check_range(what, token as usize, 0, vocabulary - 1)?;
        }
        Bias::check_tokens(&self.biases, vocabulary)
    }

    fn recount(&mut self, from: Range<usize>, to: Range<usize>) {
        for (at, change) in window_changes(from, to) {
            let id = self.history[at];
            let count = self.counts.entry(id).or_default();
            count.add(change, at < self.prompt_len);
            if count.seen == 0 {
                self.counts.remove(&id);
            }
        }
    }
}
