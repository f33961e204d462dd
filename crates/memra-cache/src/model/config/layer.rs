//! What one layer keeps, as sizes and as planes.

use memra_core::{DType, Device};

use super::dtypes::DTypes;
use crate::model::Plane;

/// What one layer of a model keeps between tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelLayer {
    /// Keys and values for every token.
    Full(Heads),
    /// Keys and values for the latest tokens only: a sliding window, or one chunk.
    #[non_exhaustive]
    Windowed {
        /// The size of a token's keys and values.
        heads: Heads,
        /// The most tokens that it keeps.
        tokens: usize,
    },
    /// One compressed row for every token.
    #[non_exhaustive]
    Latent {
        /// The elements in a row, its rotary part included.
        width: usize,
        /// The elements in a token's sparse-attention index key, or 0 if it has none.
        index_width: usize,
    },
    /// State of a fixed size.
    Recurrent(Recurrent),
    /// Full attention and a recurrent mixer, side by side.
    FullAndRecurrent(Heads, Recurrent),
    /// Nothing: it has no attention, or reads an earlier layer's keys and values.
    None,
}

/// The size of a token's keys, and of its values, in one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Heads {
    /// How many heads of keys there are.
    pub kv_heads: usize,
    /// The elements in a head.
    pub head_dim: usize,
}

/// The size of a recurrent layer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recurrent {
    /// The convolution's past inputs: one column fewer than its kernel has.
    pub conv_elements: usize,
    /// The recurrence's own state, or 0 for a layer that only convolves.
    pub ssm_elements: usize,
}

impl ModelLayer {
    pub(super) fn bytes_per_token(&self, dtypes: DTypes) -> u64 {
        match *self {
            Self::Full(heads) | Self::FullAndRecurrent(heads, _) => heads.bytes(dtypes),
            Self::Latent { width, index_width } => bytes(width + index_width, dtypes.rows),
            Self::Windowed { .. } | Self::Recurrent(_) | Self::None => 0,
        }
    }

    /// Its part of a checkpoint, in the element types that `counts` accepts.
    pub(super) fn state_bytes(&self, dtypes: DTypes, counts: impl Fn(DType) -> bool) -> u64 {
        match *self {
            Self::Windowed { heads, tokens } if counts(dtypes.rows) => {
                heads.bytes(dtypes).saturating_mul(tokens as u64)
            }
            Self::Recurrent(state) | Self::FullAndRecurrent(_, state) => {
                let parts = [(state.conv_elements, dtypes.conv), (state.ssm_elements, dtypes.ssm)];
                let counted = parts.into_iter().filter(|&(_, dtype)| counts(dtype));
                counted.map(|(elements, dtype)| bytes(elements, dtype)).fold(0, u64::saturating_add)
            }
            Self::Windowed { .. } | Self::Full(_) | Self::Latent { .. } | Self::None => 0,
        }
    }

    pub(super) fn planes(&self, number: usize, device: &Device, dtypes: DTypes) -> Vec<Plane> {
        let rows = |name: &str, elements: usize| {
            let plane = Plane::rows(format!("{name}.{number}"), device, dtypes.rows, elements);
            (elements > 0).then_some(plane)
        };
        let state = |name: &str, elements: usize, dtype| {
            (elements > 0).then(|| Plane::state(format!("{name}.{number}"), device, dtype))
        };
        let attention = |heads: Heads| ["k", "v"].map(|name| rows(name, heads.elements()));
        let recurrent = |sizes: Recurrent| {
            [
                state("conv", sizes.conv_elements, dtypes.conv),
                state("ssm", sizes.ssm_elements, dtypes.ssm),
            ]
        };
        let planes: Vec<Option<Plane>> = match *self {
            Self::Full(heads) => attention(heads).into(),
            Self::Windowed { heads, tokens } => {
                attention(heads).map(|plane| Some(plane?.window(tokens))).into()
            }
            Self::Latent { width, index_width } => {
                vec![rows("latent", width), rows("index", index_width)]
            }
            Self::Recurrent(sizes) => recurrent(sizes).into(),
            Self::FullAndRecurrent(heads, sizes) => [attention(heads), recurrent(sizes)].concat(),
            Self::None => Vec::new(),
        };
        planes.into_iter().flatten().map(|plane| plane.layer(number)).collect()
    }
}

impl Heads {
    fn elements(self) -> usize {
        self.kv_heads.saturating_mul(self.head_dim)
    }

    fn bytes(self, dtypes: DTypes) -> u64 {
        bytes(self.elements(), dtypes.rows).saturating_mul(2)
    }
}

fn bytes(elements: usize, dtype: DType) -> u64 {
    (elements as u64).saturating_mul(dtype.size() as u64)
}
