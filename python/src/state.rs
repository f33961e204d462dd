//! The engine's own tensors.

use memra_cache::{Arrangement, Place};
use memra_core::Stream;
use memra_tensor::dlpack::Tensor;
use pyo3::prelude::*;

use crate::arguments::{Tables, choose};
use crate::error::{Result, invalid};
use crate::handle::Handle;
use crate::layout::Layout;
use crate::{device, tensor};

/// Where the engine keeps each plane: what a store reads and a restore writes.
///
/// `tensors` are bound to the layout's planes in order, as by `bind`. The state keeps their memory
/// allocated. Dropping it, or binding a plane again, waits for the copies that use that memory.
#[pyclass(frozen, module = "memra_llm")]
pub struct State {
    layout: memra_cache::Layout,
    bindings: Handle<Bindings>,
}

struct Bindings {
    /// It borrows from `tensors`, so it comes first and is dropped first.
    state: memra_cache::State<'static>,
    tensors: Vec<Option<Box<Tensor>>>,
}

/// A plane's number or name.
#[derive(FromPyObject)]
enum PlaneKey {
    Number(usize),
    Name(String),
}

#[pymethods]
impl State {
    #[new]
    #[pyo3(signature = (layout, tensors=None, *, arrangement="rows"))]
    fn new(
        layout: &Layout,
        tensors: Option<Vec<Bound<'_, PyAny>>>,
        arrangement: &str,
    ) -> Result<Self> {
        let planes = layout.0.planes().len();
        if let Some(given) = tensors.as_ref().map(Vec::len).filter(|&given| given != planes) {
            return Err(invalid(format!("{given} tensors were given for {planes} planes")));
        }
        let state = Self::unbound(&layout.0);
        for (number, tensor) in tensors.iter().flatten().enumerate() {
            state.bind(PlaneKey::Number(number), tensor, arrangement, 0)?;
        }
        Ok(state)
    }

    /// Gives a plane, by number or name, its tensor. That has the plane's dtype, or `uint8`.
    ///
    /// State and logits take any shape. Rows may have any strides, and are arranged as:
    ///
    /// - `"rows"`: `[rows, ...]`, starting with row `first_row`.
    /// - `"ring"`: `[rows, ...]`, with row `r` at `r % rows`.
    /// - `"blocks"`: `[blocks, rows, ...]`, in the order of each call's `blocks`. That is one
    ///   table, or a list with a table for each `group` of planes.
    #[pyo3(signature = (plane, tensor, *, arrangement="rows", first_row=0))]
    fn bind(
        &self,
        plane: PlaneKey,
        tensor: &Bound<'_, PyAny>,
        arrangement: &str,
        first_row: usize,
    ) -> Result<()> {
        let (py, number) = (tensor.py(), self.number_of(plane)?);
        if first_row != 0 && arrangement != "rows" {
            return Err(invalid("only the arrangement `rows` has a first row"));
        }
        let arrangements = [
            ("rows", Arrangement::From(first_row)),
            ("ring", Arrangement::Ring),
            ("blocks", Arrangement::Blocks),
        ];
        let arrangement = choose("arrangement", arrangement, &arrangements)?;
        let stream = device::stream(py, self.layout.planes()[number].device(), None)?;
        let mut tensor = Box::new(tensor::import(tensor, &stream)?);
        let replaced = self.bindings.quick(py, |Bindings { state, tensors }| -> Result<_> {
            // SAFETY: the boxed tensor is not used again, and is kept until the state has been
            // dropped or has let go of this view.
            let borrowed: &'static mut Tensor = unsafe { &mut *std::ptr::from_mut(&mut *tensor) };
            if borrowed.view_mut().is_ok() {
                state.bind_as(number, borrowed.view_mut()?, arrangement)?;
            } else {
                state.bind_read_only(number, borrowed.view(), arrangement)?;
            }
            Ok(tensors[number].replace(tensor))
        })??;
        if replaced.is_some() {
            py.detach(|| drop(replaced));
        }
        Ok(())
    }
}

impl State {
    pub fn unbound(layout: &memra_cache::Layout) -> Self {
        let bindings = Bindings {
            state: memra_cache::State::new(layout),
            tensors: layout.planes().iter().map(|_| None).collect(),
        };
        Self { layout: layout.clone(), bindings: Handle::new("state", bindings) }
    }

    fn number_of(&self, plane: PlaneKey) -> Result<usize> {
        let planes = self.layout.planes().len();
        match plane {
            PlaneKey::Number(number) if number < planes => Ok(number),
            PlaneKey::Number(number) => {
                Err(memra_cache::Error::NoSuchPlane { number, planes }.into())
            }
            PlaneKey::Name(name) => {
                let number = self.layout.plane_number(&name);
                number.ok_or_else(|| invalid(format!("the layout has no plane `{name}`")))
            }
        }
    }
}

/// The engine's side of a copy: its memory, and the streams that order it.
pub struct Transfer<'a> {
    state: Option<&'a State>,
    blocks: Tables,
    after: usize,
    reply_tokens: usize,
    streams: Vec<Stream>,
}

impl<'a> Transfer<'a> {
    /// Reads the arguments that every call which moves bytes has.
    pub fn new(
        py: Python<'_>,
        layout: &memra_cache::Layout,
        state: Option<&'a State>,
        blocks: Option<Tables>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        Ok(Self::on(device::streams(py, layout.devices(), stream)?, state, blocks))
    }

    /// Like [`new`](Self::new), with the streams chosen.
    pub fn on(streams: Vec<Stream>, state: Option<&'a State>, blocks: Option<Tables>) -> Self {
        Self {
            state,
            blocks: blocks.unwrap_or(Tables::One(Vec::new())),
            after: 0,
            reply_tokens: 0,
            streams,
        }
    }

    /// For a restore into memory that has the first `tokens` tokens already.
    pub fn after(self, tokens: usize) -> Self {
        Self { after: tokens, ..self }
    }

    /// For a store whose prompt had a reply of `tokens` tokens.
    pub fn reply_tokens(self, tokens: usize) -> Self {
        Self { reply_tokens: tokens, ..self }
    }

    /// Makes the call, from a thread that has released the GIL.
    pub fn run<R>(
        &self,
        call: impl FnOnce(Place<'_>, &[Stream]) -> memra_cache::Result<R>,
    ) -> Result<R> {
        let call = |place: Place<'_>| Ok(call(place.after(self.after), &self.streams)?);
        let Some(state) = self.state else { return call(Place::NONE) };
        state.bindings.detached(|bound| {
            bound.state.set_reply_tokens(self.reply_tokens);
            match &self.blocks {
                Tables::One(table) => call(bound.state.blocks(table)),
                Tables::ByGroup(tables) => {
                    let tables: Vec<_> = tables.iter().map(Vec::as_slice).collect();
                    call(bound.state.block_groups(&tables))
                }
            }
        })
    }
}
