//! Describing a model's state.

use memra_cache::Attention;
use pyo3::prelude::*;

use crate::arguments::{ElementType, with_options};
use crate::device::DeviceName;
use crate::error::Result;

/// One tensor of a model's state, on one device. `layer` is the layer that reads it.
#[pyclass(frozen, module = "memra_llm")]
pub struct Plane(memra_cache::Plane);

#[pymethods]
impl Plane {
    /// A row of `elements` for each token, such as K, V or latent rows.
    ///
    /// With `window`, only the rows of that many last tokens are needed. With `pooled`, a row
    /// stands for that many tokens. With `lookahead`, it also depends on that many later ones.
    #[staticmethod]
    #[pyo3(signature = (name, device, dtype, elements, *, layer=0, window=None, pooled=None, lookahead=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn rows(
        name: String,
        device: DeviceName,
        dtype: ElementType,
        elements: usize,
        layer: usize,
        window: Option<usize>,
        pooled: Option<usize>,
        lookahead: Option<usize>,
    ) -> Self {
        let plane = memra_cache::Plane::rows(name, &device.0, dtype.0, elements).layer(layer);
        Self(with_options!(plane, window(window), pooled(pooled), lookahead(lookahead)))
    }

    /// Data of any size that is true at one position only, such as convolution or SSM state.
    ///
    /// A hit then ends at a checkpoint. One may go without a plane that is `optional`.
    #[staticmethod]
    #[pyo3(signature = (name, device, dtype, *, layer=0, optional=false))]
    fn state(
        name: String,
        device: DeviceName,
        dtype: ElementType,
        layer: usize,
        optional: bool,
    ) -> Self {
        let plane = memra_cache::Plane::state(name, &device.0, dtype.0).layer(layer);
        Self(if optional { plane.optional() } else { plane })
    }

    /// The logits after a checkpoint's last token. A prompt that ends there hits whole.
    #[staticmethod]
    fn logits(name: String, device: DeviceName, dtype: ElementType) -> Self {
        Self(memra_cache::Plane::logits(name, &device.0, dtype.0))
    }

    /// The plane's name.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// A model's planes, and how many tokens a page of their rows covers.
///
/// With `alignment`, hits and checkpoints are only at multiples of that many tokens.
#[pyclass(frozen, module = "memra_llm")]
pub struct Layout(pub memra_cache::Layout);

#[pymethods]
impl Layout {
    #[new]
    #[pyo3(signature = (page_tokens, planes, *, alignment=None))]
    fn new(page_tokens: usize, planes: Vec<Py<Plane>>, alignment: Option<usize>) -> Result<Self> {
        let planes = planes.iter().map(|plane| plane.get().0.clone());
        let layout = memra_cache::Layout::new(page_tokens, planes)?;
        Ok(Self(match alignment {
            Some(tokens) => layout.with_alignment(tokens)?,
            None => layout,
        }))
    }

    /// Attention in every layer. Layer `n` has the planes `k.n` and `v.n`, in that order.
    #[staticmethod]
    #[pyo3(signature = (device, dtype, *, layers, kv_heads, head_dim, page_tokens=16))]
    fn dense(
        device: DeviceName,
        dtype: ElementType,
        layers: usize,
        kv_heads: usize,
        head_dim: usize,
        page_tokens: usize,
    ) -> Result<Self> {
        let attention = Attention::new(kv_heads, head_dim, dtype.0);
        Ok(Self(memra_cache::Layout::dense(&device.0, page_tokens, layers, attention)?))
    }

    /// How many tokens a page covers.
    #[getter]
    fn page_tokens(&self) -> usize {
        self.0.page_tokens()
    }

    /// The size of a page, over all devices.
    #[getter]
    fn page_bytes(&self) -> u64 {
        self.0.page_bytes()
    }

    /// Whether a hit can only be at a checkpoint, because there are state planes or windows.
    #[getter]
    fn needs_checkpoint(&self) -> bool {
        self.0.needs_checkpoint()
    }

    /// The planes, in order.
    #[getter]
    fn planes(&self) -> Vec<Plane> {
        self.0.planes().iter().cloned().map(Plane).collect()
    }
}
