//! The engine's own memory.

mod footprint;
mod geometry;
mod side;

use std::cell::Cell;
use std::marker::PhantomData;

use memra_core::DType;
use memra_tensor::{KeepAlive, View, ViewMut};

pub(crate) use footprint::Footprint;
pub use geometry::Arrangement;
pub(crate) use geometry::{Geometry, Run};
pub(crate) use side::{Access, EngineSide, PageSlot};

use crate::error::{PlaneProblem, Result};
use crate::model::{Layout, Metadata, Plane};

/// Where the engine keeps each plane: what a store reads and a restore writes.
///
/// A plane with rows takes a view whose first axis is the row, and whose other axes make up a row
/// in any strides. State and logits take a view of any shape. A view has the plane's element type,
/// or bytes.
///
/// The borrows end with the state, not with the work. Each root is fenced instead, so host access
/// and dropping wait for the copy.
///
/// ```
/// # use memra_cache::{Arrangement, Layout, Plane, State};
/// # use memra_core::{DType::BF16, Device};
/// # use memra_tensor::Root;
/// # let gpu = Device::cpu();
/// # let layout = Layout::new(16, ["a", "b", "c"].map(|name| Plane::rows(name, &gpu, BF16, 8 * 64)))?;
/// # let [mut a, mut b, mut c] = [(); 3].map(|()| Root::alloc(&gpu, 1 << 20).unwrap());
/// let (tokens, heads, dim) = (1024, 8, 64);
/// let mut state = State::new(&layout);
/// // Contiguous, head-major, and paged by a block table:
/// state.bind(0, a.view_mut(BF16, &[tokens, heads, dim])?)?;
/// state.bind(1, b.view_mut(BF16, &[heads, tokens, dim])?.permute(&[1, 0, 2])?)?;
/// state.bind_as(2, c.view_mut(BF16, &[32, 32, heads, dim])?, Arrangement::Blocks)?;
/// let request = state.blocks(&[7, 0, 19]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct State<'a> {
    pub(crate) layout: Layout,
    pub(crate) planes: Vec<Option<Bound>>,
    pub(crate) metadata: Metadata,
    pub(crate) reply_tokens: usize,
    /// Restores write through a shared borrow, so two threads must not share one.
    _views: PhantomData<(ViewMut<'a>, Cell<()>)>,
}

/// One plane's memory.
#[derive(Debug)]
pub(crate) struct Bound {
    pub(crate) root: KeepAlive,
    pub(crate) geometry: Geometry,
    pub(crate) writable: bool,
}

impl<'a> State<'a> {
    /// A state with no plane bound.
    pub fn new(layout: &Layout) -> Self {
        Self {
            layout: layout.clone(),
            planes: layout.planes().iter().map(|_| None).collect(),
            metadata: Metadata::new(),
            reply_tokens: 0,
            _views: PhantomData,
        }
    }

    /// Gives plane number `plane` its memory. Rows start with the first token's.
    pub fn bind(&mut self, plane: usize, view: ViewMut<'a>) -> Result<()> {
        self.bind_as(plane, view, Arrangement::From(0))
    }

    /// Like [`bind`](Self::bind), for rows that are arranged another way.
    pub fn bind_as(
        &mut self,
        plane: usize,
        view: ViewMut<'a>,
        arrangement: Arrangement,
    ) -> Result<()> {
        self.set(plane, &view.into_view(), arrangement, true)
    }

    /// Like [`bind_as`](Self::bind_as), for a state that is only stored.
    pub fn bind_read_only(
        &mut self,
        plane: usize,
        view: View<'a>,
        arrangement: Arrangement,
    ) -> Result<()> {
        self.set(plane, &view, arrangement, false)
    }

    /// Sets what a stored checkpoint carries beside its planes.
    pub fn set_metadata(&mut self, metadata: Metadata) {
        self.metadata = metadata;
    }

    /// Tells a store how long the reply to its prompt was. The adaptive policy learns from it.
    pub fn set_reply_tokens(&mut self, tokens: usize) {
        self.reply_tokens = tokens;
    }

    /// One request's part of this state, where planes arranged in [blocks](Arrangement::Blocks)
    /// use these, in order.
    pub fn blocks<'s>(&'s self, table: &'s [u32]) -> Place<'s> {
        Place { state: Some(self), tables: Tables::One(table), start: 0 }
    }

    /// Like [`blocks`](Self::blocks), with a table for each [group](Plane::group) of planes, as a
    /// hybrid model has. Groups may differ in the size of their blocks.
    ///
    /// Each table starts with the first token's block. Where a window has moved on, it may hold any
    /// number.
    pub fn block_groups<'s>(&'s self, tables: &'s [&'s [u32]]) -> Place<'s> {
        Place { state: Some(self), tables: Tables::ByGroup(tables), start: 0 }
    }

    fn set(
        &mut self,
        index: usize,
        view: &View<'a>,
        arrangement: Arrangement,
        writable: bool,
    ) -> Result<()> {
        let plane = self.layout.plane(index)?;
        let geometry = Bound::geometry_for(plane, view, || {
            let Some(expected) = plane.row_bytes() else { return Geometry::whole(view) };
            let geometry = Geometry::rows(view, arrangement)?;
            let actual = geometry.row_bytes();
            if expected == actual {
                Ok(geometry)
            } else {
                Err(PlaneProblem::Size { expected, actual })
            }
        })?;
        self.planes[index] = Some(Bound { root: view.keep_alive(), geometry, writable });
        Ok(())
    }
}

impl Bound {
    /// Checks that `view` has the plane's device and type, then measures it.
    pub(crate) fn geometry_for(
        plane: &Plane,
        view: &View<'_>,
        measure: impl FnOnce() -> Result<Geometry, PlaneProblem>,
    ) -> Result<Geometry> {
        let (expected, actual) = (plane.device.id(), view.device_id());
        if expected != actual {
            return Err(plane.problem(PlaneProblem::Device { expected, actual }));
        }
        if ![plane.dtype, DType::U8].contains(&view.dtype()) {
            return Err(
                plane.problem(PlaneProblem::DType { expected: plane.dtype, actual: view.dtype() })
            );
        }
        measure().map_err(|problem| plane.problem(problem))
    }
}

/// One request's memory: a `&`[`State`], or a state with a [block table](State::blocks).
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(crate) state: Option<&'a State<'a>>,
    tables: Tables<'a>,
    /// How many tokens' rows the engine has already.
    pub(crate) start: usize,
}

#[derive(Clone, Copy, Debug)]
enum Tables<'a> {
    One(&'a [u32]),
    ByGroup(&'a [&'a [u32]]),
}

impl<'a> Place<'a> {
    /// No memory, for a paged engine whose planes are all in its pool.
    pub const NONE: Self = Self { state: None, tables: Tables::One(&[]), start: 0 };

    /// Says that the engine has the rows of the first `tokens` tokens already, perhaps in blocks that
    /// other requests are reading. A restore then writes none of them, and reads no page that lies
    /// among them. [`Restored::tokens`](crate::Restored::tokens) still counts from the first token.
    ///
    /// State planes and windows are the hit's whatever `tokens` is. So after a restore that failed, the
    /// engine still has its own rows, and must take its own checkpoint at `tokens` again.
    ///
    /// It makes no difference to a store. A cache that is built on a pool refuses it.
    pub fn after(self, tokens: usize) -> Self {
        Self { start: tokens, ..self }
    }

    #[inline]
    fn table(&self, group: usize) -> &'a [u32] {
        match self.tables {
            Tables::One(table) => table,
            Tables::ByGroup(tables) => tables.get(group).copied().unwrap_or_default(),
        }
    }
}

impl<'a, 'b: 'a> From<&'a State<'b>> for Place<'a> {
    fn from(state: &'a State<'b>) -> Self {
        state.blocks(&[])
    }
}
