//! A layout of each kind, with a given number of bytes for a token.

use anyhow::Result;
use memra_cache::{Layout, Plane};
use memra_core::{DType, Device};

const MOST_PLANES: u64 = 64;
const SHORTEST_ROW: u64 = 512;
const POOLED_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Kind {
    Dense,
    Hybrid,
    Latent,
}

pub(super) struct Planes {
    pub(super) layout: Layout,
    /// In the layout's order.
    pub(super) groups: Vec<Group>,
}

/// Planes of one size, which share an allocation.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) planes: usize,
    pub(super) row_bytes: usize,
    /// `None` for a checkpoint's planes, which are one row each.
    pub(super) tokens_per_row: Option<usize>,
}

impl Planes {
    pub(super) fn new(
        device: &Device,
        kind: Kind,
        page_tokens: usize,
        token_bytes: u64,
        checkpoint_bytes: u64,
    ) -> Result<Self> {
        let pools_keys = kind == Kind::Latent && page_tokens.is_multiple_of(POOLED_TOKENS);
        let index_bytes = if pools_keys { token_bytes / 8 } else { 0 };
        let mut groups = vec![Group::new(token_bytes - index_bytes, Some(1))];
        if index_bytes > 0 {
            groups.push(Group::new(index_bytes * POOLED_TOKENS as u64, Some(POOLED_TOKENS)));
        }
        if kind != Kind::Dense {
            groups.push(Group::new(checkpoint_bytes, None));
        }
        let each_plane = groups.iter().flat_map(|group| std::iter::repeat_n(group, group.planes));
        let planes = each_plane.enumerate().map(|(number, group)| match group.tokens_per_row {
            Some(tokens) => {
                Plane::rows(format!("rows.{number}"), device, DType::U8, group.row_bytes)
                    .pooled(tokens)
            }
            None => Plane::state(format!("state.{number}"), device, DType::U8),
        });
        Ok(Self { layout: Layout::new(page_tokens, planes)?, groups })
    }
}

impl Group {
    /// Splits `bytes` over as many planes as a real model would have, if it splits evenly.
    fn new(bytes: u64, tokens_per_row: Option<usize>) -> Self {
        let splits =
            |planes: &u64| bytes.is_multiple_of(planes * 16) && bytes / planes >= SHORTEST_ROW;
        let planes = (1..=MOST_PLANES).rfind(splits).unwrap_or(1);
        Self { planes: planes as usize, row_bytes: (bytes / planes) as usize, tokens_per_row }
    }
}
