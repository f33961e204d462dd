//! Layouts and checkpoints as they cross the socket.

use std::collections::HashSet;
use std::ops::Range;

use memra_core::{DType, Device};
use serde::{Deserialize, Serialize};

use super::invalid;
use crate::model::Kind;
use crate::{Checkpoint, Error, Layout, Metadata, Plane, PlaneProblem, Result, Value};

/// The largest state or logits plane.
const MAX_PLANE_BYTES: usize = 1 << 40;

/// A layout without its devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::service) struct LayoutDescription {
    page_tokens: usize,
    alignment: usize,
    has_digest_keys: bool,
    planes: Vec<PlaneDescription>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PlaneDescription {
    name: String,
    dtype: String,
    kind: Kind,
    row_elements: usize,
    tokens_per_row: usize,
    window: Option<usize>,
    lookahead: usize,
    layer: usize,
    optional: bool,
    group: usize,
    ranks: Range<usize>,
}

impl LayoutDescription {
    pub(in crate::service) fn of(layout: &Layout) -> Result<Self> {
        let mut seen = HashSet::new();
        if let Some(ranks) = layout.shard_ranks().iter().find(|&ranks| !seen.insert(ranks)) {
            return Err(Error::Configuration(format!(
                "rank {} has planes on two devices: in a shared cache each device is a rank",
                ranks.start
            )));
        }
        let has_planes =
            |rank: &usize| layout.shard_ranks().iter().any(|ranks| ranks.contains(rank));
        if let Some(rank) = (0..layout.ranks()).find(|rank| !has_planes(rank)) {
            return Err(Error::Configuration(format!("rank {rank} has no plane in this layout")));
        }
        let plane = |plane: &Plane| PlaneDescription {
            name: plane.name.clone(),
            dtype: plane.dtype.name().into(),
            kind: plane.kind,
            row_elements: plane.row_elements,
            tokens_per_row: plane.tokens_per_row,
            window: plane.window,
            lookahead: plane.lookahead,
            layer: plane.layer,
            optional: plane.optional,
            group: plane.group,
            ranks: plane.ranks(),
        };
        Ok(Self {
            page_tokens: layout.page_tokens(),
            alignment: layout.alignment(),
            has_digest_keys: layout.has_digest_keys(),
            planes: layout.planes().iter().map(plane).collect(),
        })
    }

    /// The layout, with every plane on the CPU.
    pub(in crate::service) fn build(self) -> Result<Layout> {
        let cpu = Device::cpu();
        let plane = |plane: PlaneDescription| -> Result<Plane> {
            let dtype = DType::from_name(&plane.dtype);
            let dtype = dtype.ok_or_else(|| invalid(format!("`{}` is not a type", plane.dtype)))?;
            Ok(Plane {
                row_elements: plane.row_elements,
                tokens_per_row: plane.tokens_per_row,
                window: plane.window,
                lookahead: plane.lookahead,
                layer: plane.layer,
                optional: plane.optional,
                group: plane.group,
                ranks: plane.ranks,
                ..Plane::new(plane.name, &cpu, dtype, plane.kind)
            })
        };
        let planes: Vec<_> = self.planes.into_iter().map(plane).collect::<Result<_>>()?;
        let layout = Layout::new(self.page_tokens, planes)?.with_alignment(self.alignment)?;
        if self.has_digest_keys { layout.with_digest_keys() } else { Ok(layout) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::service) struct CheckpointDescription {
    pub(in crate::service) tokens: Range<usize>,
    sizes: Box<[Option<usize>]>,
    metadata: Vec<(String, (u8, Vec<u8>))>,
}

impl CheckpointDescription {
    pub(in crate::service) fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            tokens: checkpoint.tokens.clone(),
            sizes: checkpoint.sizes.clone(),
            metadata: checkpoint.metadata.to_tagged(),
        }
    }

    pub(in crate::service) fn build(self, layout: &Layout) -> Result<Checkpoint> {
        if self.sizes.len() != layout.planes().len() {
            return Err(invalid("a checkpoint has other planes than the layout"));
        }
        for (plane, size) in layout.planes().iter().zip(&self.sizes) {
            match (plane.kind, size) {
                (Kind::Rows, Some(_)) => return Err(invalid("a checkpoint gives rows a size")),
                (Kind::State, None) if !plane.optional => {
                    return Err(plane.problem(PlaneProblem::Unbound));
                }
                _ => Error::check_limit(
                    "a plane's size in bytes",
                    size.unwrap_or(0),
                    MAX_PLANE_BYTES,
                )?,
            }
        }
        let mut metadata = Metadata::new();
        for (name, (tag, bytes)) in self.metadata {
            let value =
                Value::from_tagged(tag, &bytes).ok_or_else(|| invalid("malformed metadata"))?;
            metadata = metadata.with(name, value)?;
        }
        Ok(Checkpoint::new(layout, self.tokens, self.sizes, metadata, false))
    }
}
