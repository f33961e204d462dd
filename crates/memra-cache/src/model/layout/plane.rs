use std::ops::Range;

use memra_core::{DType, Device};

use super::Layout;
use crate::error::{Error, PlaneProblem, Result};

/// Keeps every size in a layout far from overflow.
const MAX_ROW_BYTES: usize = 1 << 28;

/// One tensor of a model's state, on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Plane {
    pub(crate) name: String,
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) kind: Kind,
    pub(crate) row_elements: usize,
    pub(crate) tokens_per_row: usize,
    pub(crate) window: Option<usize>,
    pub(crate) lookahead: usize,
    pub(crate) layer: usize,
    pub(crate) optional: bool,
    pub(crate) group: usize,
    pub(crate) ranks: Range<usize>,
    pub(crate) shard: usize,
}

/// The numbers are part of the layout's digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "service", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Kind {
    Rows = 0,
    State = 1,
    Logits = 2,
}

impl Plane {
    /// A row of `row_elements` for each token, such as K, V or latent rows. Rows are stored in
    /// pages, once, however many prompts share them.
    pub fn rows(
        name: impl Into<String>,
        device: &Device,
        dtype: DType,
        row_elements: usize,
    ) -> Self {
        Self { row_elements, ..Self::new(name.into(), device, dtype, Kind::Rows) }
    }

    /// Data of any size that is true at one position only, such as convolution or SSM state. With
    /// such a plane, a hit is the deepest checkpoint within the match.
    pub fn state(name: impl Into<String>, device: &Device, dtype: DType) -> Self {
        Self::new(name.into(), device, dtype, Kind::State)
    }

    /// The logits after a checkpoint's last token. A prompt that ends at a checkpoint that has them
    /// hits whole, and needs no forward pass. Any store may leave them out.
    pub fn logits(name: impl Into<String>, device: &Device, dtype: DType) -> Self {
        Self::new(name.into(), device, dtype, Kind::Logits).optional()
    }

    pub(crate) fn new(name: String, device: &Device, dtype: DType, kind: Kind) -> Self {
        Self {
            name,
            device: device.clone(),
            dtype,
            kind,
            row_elements: 0,
            tokens_per_row: 1,
            window: None,
            lookahead: 0,
            layer: 0,
            optional: false,
            group: 0,
            ranks: 0..1,
            shard: 0,
        }
    }

    /// Has one row for each `tokens` whole tokens, as pooled index keys do. It must divide the
    /// page size.
    pub fn pooled(self, tokens: usize) -> Self {
        Self { tokens_per_row: tokens, ..self }
    }

    /// Needs only the rows of the last `tokens` tokens. They are stored in checkpoints, not pages.
    pub fn window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Each row also depends on the next `tokens` tokens, as a draft model's does, so a match must
    /// cover those too.
    pub fn lookahead(self, tokens: usize) -> Self {
        Self { lookahead: tokens, ..self }
    }

    /// Which layer reads the plane, for [restoring by layer](crate::RestoreBatch::launch_by_layer). The
    /// default is 0.
    pub fn layer(self, layer: usize) -> Self {
        Self { layer, ..self }
    }

    /// Lets a checkpoint go without this state plane.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Which of a request's [block tables](crate::State::block_groups) it goes by. The default is 0.
    pub fn group(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Which ranks have it, where each rank is a process and they share a cache. Several ranks have
    /// the same bytes, which are stored once. The default is rank 0 alone.
    pub fn on_ranks(self, ranks: Range<usize>) -> Self {
        Self { ranks, ..self }
    }

    /// The [ranks](Self::on_ranks) that have it.
    pub fn ranks(&self) -> Range<usize> {
        self.ranks.clone()
    }

    /// Its [group](Self::group).
    pub fn group_index(&self) -> usize {
        self.group
    }

    /// The plane's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that its memory must be on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of a row, or `None` for state and logits.
    pub fn row_bytes(&self) -> Option<usize> {
        (self.kind == Kind::Rows).then(|| self.row_elements.saturating_mul(self.dtype.size()))
    }

    /// How many tokens each row stands for: 1 unless it is [pooled](Self::pooled).
    pub fn tokens_per_row(&self) -> usize {
        self.tokens_per_row
    }

    /// The length of its [window](Self::window), if it has one.
    pub fn window_tokens(&self) -> Option<usize> {
        self.window
    }

    /// Its [lookahead](Self::lookahead).
    pub fn lookahead_tokens(&self) -> usize {
        self.lookahead
    }

    /// The [layer](Self::layer) that reads it.
    pub fn layer_index(&self) -> usize {
        self.layer
    }

    /// How many elements a row has, or `None` for state and logits.
    pub fn row_elements(&self) -> Option<usize> {
        (self.kind == Kind::Rows).then_some(self.row_elements)
    }

    /// Whether a checkpoint may go without it.
    pub fn is_optional(&self) -> bool {
        self.optional
    }

    /// Whether it holds [logits](Self::logits).
    pub fn is_logits(&self) -> bool {
        self.kind == Kind::Logits
    }

    /// Whether its rows are stored in pages, and so belong in a paged engine's pool.
    pub fn is_paged(&self) -> bool {
        self.kind == Kind::Rows && self.window.is_none()
    }

    pub(crate) fn needs_checkpoint(&self) -> bool {
        self.kind == Kind::State || self.window.is_some()
    }

    pub(crate) fn problem(&self, problem: PlaneProblem) -> Error {
        Error::Plane { plane: self.name.clone(), problem }
    }

    pub(super) fn check(&self, page_tokens: usize) -> Result<()> {
        Error::check_limit("a row's size in bytes", self.row_bytes().unwrap_or(0), MAX_ROW_BYTES)?;
        Error::check_limit("a lookahead", self.lookahead, Layout::MAX_PAGE_TOKENS)?;
        Error::check_limit("the number of ranks", self.ranks.end, Layout::MAX_RANKS)?;
        let mistake = if self.tokens_per_row == 0
            || !page_tokens.is_multiple_of(self.tokens_per_row)
        {
            "pools a number of tokens that does not divide the page size"
        } else if self.ranks.is_empty() {
            "is on no rank"
        } else if self.window == Some(0) {
            "has an empty window"
        } else if self.kind != Kind::Rows && (self.window.is_some() || self.tokens_per_row != 1) {
            "has no rows to pool or to window"
        } else if self.kind == Kind::Rows && self.optional {
            "has rows, which cannot be optional"
        } else {
            return Ok(());
        };
        Err(Error::Configuration(format!("plane `{}` {mistake}", self.name)))
    }
}
