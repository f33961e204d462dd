use memra_tensor::ViewMut;

use super::state::Bound;
use super::{Arrangement, Geometry};
use crate::error::{Error, PlaneProblem, Result};
use crate::model::Layout;

/// A paged engine's block pool, registered as the device tier.
///
/// A block is a page: one number, with a slot in each plane that has rows and no window. What is
/// inside a slot is the engine's business, and comes back bit for bit.
#[derive(Debug)]
pub struct Pool {
    pub(crate) layout: Layout,
    pub(crate) planes: Vec<Option<Bound>>,
    pub(crate) blocks: usize,
}

impl Pool {
    /// Registers a view for each such plane of `layout`, in order. A view's first axis is the
    /// block, and the rest of it is contiguous.
    ///
    /// # Safety
    ///
    /// The cache goes on using the memory after these borrows end. Until it is dropped, the engine
    /// touches only blocks in its live [`BlockTable`](crate::BlockTable)s, writes only those that
    /// it has not published or been given as a hit, and does so on streams that the table has been
    /// given. Once the cache's last clone, lease, table and ticket have been dropped, and the work
    /// on those streams has run, the cache touches the memory no more.
    pub unsafe fn register<'a>(
        layout: &Layout,
        views: impl IntoIterator<Item = ViewMut<'a>>,
    ) -> Result<Self> {
        let mut views = views.into_iter();
        let (mut planes, mut blocks) = (Vec::new(), None);
        for plane in layout.planes() {
            if !plane.is_paged() {
                planes.push(None);
                continue;
            }
            let view =
                views.next().ok_or_else(|| plane.problem(PlaneProblem::Unbound))?.into_view();
            let block =
                Bound::geometry_for(plane, &view, || Geometry::rows(&view, Arrangement::From(0)))?;
            let (rows, row_bytes) =
                (layout.page_tokens() / plane.tokens_per_row, plane.row_bytes().unwrap_or(0));
            let (expected, actual, count) = (rows * row_bytes, block.row_bytes(), view.shape()[0]);
            if expected != actual {
                return Err(plane.problem(PlaneProblem::Size { expected, actual }));
            }
            if block.fragments.len() != 1 {
                return Err(plane.problem(PlaneProblem::Shape("a block is not contiguous")));
            }
            if *blocks.get_or_insert(count) != count {
                return Err(plane
                    .problem(PlaneProblem::Shape("it has more or fewer blocks than the first")));
            }
            let geometry = Geometry::pool(view.address(), count, block.row_stride, rows, row_bytes);
            planes.push(Some(Bound { root: view.keep_alive(), geometry, writable: true }));
        }
        match blocks {
            Some(blocks) if views.next().is_none() => {
                Ok(Self { layout: layout.clone(), planes, blocks })
            }
            _ => Err(Error::Configuration(
                "a pool needs one view for each plane with rows and no window, and at least one"
                    .into(),
            )),
        }
    }

    /// The address and size of each of a block's slots on one device, in a page's order.
    pub(crate) fn spans(
        &self,
        layout: &Layout,
        shard: usize,
        block: u32,
    ) -> impl Iterator<Item = (u64, u64)> {
        let segments = layout.page().segments.iter().filter(move |segment| segment.shard == shard);
        segments.filter_map(move |segment| {
            Some((
                self.planes[segment.plane].as_ref()?.geometry.block_address(block),
                segment.bytes(),
            ))
        })
    }
}
