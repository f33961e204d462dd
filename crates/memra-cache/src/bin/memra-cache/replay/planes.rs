//! A layout of each kind, with a given number of bytes for a token.

use std::rc::Rc;

use anyhow::Result;
use memra_cache::{Layout, Plane};
use memra_core::{DType, Device};

use super::model::Source;

const MOST_PLANES: u64 = 64;
const SHORTEST_ROW: u64 = 512;
const POOLED_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Kind {
    Dense,
    Hybrid,
    Latent,
}

pub(super) struct Sizes {
    pub(super) page_tokens: usize,
    pub(super) token_bytes: u64,
    pub(super) rows_are_bf16: bool,
    pub(super) checkpoint_bytes: u64,
    pub(super) checkpoint_bf16_bytes: u64,
}

pub(super) struct Planes {
    pub(super) layout: Layout,
    /// In the layout's order.
    pub(super) groups: Vec<Group>,
    pub(super) source: Rc<Source>,
}

/// Planes of one size, which share an allocation.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) planes: usize,
    pub(super) row_bytes: usize,
    /// `BF16`, or `U8` for state of any other type.
    pub(super) dtype: DType,
    /// `None` for a checkpoint's planes, which are one row each.
    pub(super) tokens_per_row: Option<usize>,
}

impl Planes {
    pub(super) fn new(device: &Device, kind: Kind, sizes: &Sizes, source: Source) -> Result<Self> {
        let Sizes { page_tokens, token_bytes, rows_are_bf16, .. } = *sizes;
        let pools_keys = kind == Kind::Latent && page_tokens.is_multiple_of(POOLED_TOKENS);
        let index_bytes = if pools_keys { token_bytes / 8 } else { 0 };
        let mut groups = vec![Group::new(token_bytes - index_bytes, Some(1), rows_are_bf16)];
        if index_bytes > 0 {
            groups.push(Group::new(
                index_bytes * POOLED_TOKENS as u64,
                Some(POOLED_TOKENS),
                rows_are_bf16,
            ));
        }
        if kind != Kind::Dense {
            let bf16_bytes = sizes.checkpoint_bf16_bytes;
            groups.extend((bf16_bytes > 0).then(|| Group::new(bf16_bytes, None, true)));
            if bf16_bytes == 0 || bf16_bytes < sizes.checkpoint_bytes {
                groups.push(Group::new(sizes.checkpoint_bytes - bf16_bytes, None, false));
            }
        }
        let each_plane = groups.iter().flat_map(|group| std::iter::repeat_n(group, group.planes));
        let planes = each_plane.enumerate().map(|(number, group)| match group.tokens_per_row {
            Some(tokens) => {
                let elements = group.row_bytes / group.dtype.size();
                Plane::rows(format!("rows.{number}"), device, group.dtype, elements).pooled(tokens)
            }
            None => Plane::state(format!("state.{number}"), device, group.dtype),
        });
        Ok(Self { layout: Layout::new(page_tokens, planes)?, groups, source: Rc::new(source) })
    }
}

impl Group {
    /// Splits `bytes` over as many planes as a real model would have, if it splits evenly.
    fn new(bytes: u64, tokens_per_row: Option<usize>, is_bf16: bool) -> Self {
        let splits =
            |planes: &u64| bytes.is_multiple_of(planes * 16) && bytes / planes >= SHORTEST_ROW;
        let planes = (1..=MOST_PLANES).rfind(splits).unwrap_or(1);
        let dtype = if is_bf16 && bytes.is_multiple_of(2) { DType::BF16 } else { DType::U8 };
        Self {
            planes: planes as usize,
            row_bytes: (bytes / planes) as usize,
            dtype,
            tokens_per_row,
        }
    }
}
