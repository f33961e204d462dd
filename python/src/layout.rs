//! Describing a model's state.

use memra_cache::Attention;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arguments::{ElementType, exactly, with_options};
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
    /// `group` says which of a request's block tables it goes by.
    #[staticmethod]
    #[pyo3(signature = (
        name, device, dtype, elements, *, layer=0, window=None, pooled=None, lookahead=None, group=0,
    ))]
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
        group: usize,
    ) -> Self {
        let plane = memra_cache::Plane::rows(name, &device.0, dtype.0, elements).layer(layer);
        Self(with_options!(
            plane.group(group),
            window(window),
            pooled(pooled),
            lookahead(lookahead)
        ))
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

    /// The same plane on `count` ranks from `first` on, which have the same bytes of it. Those are
    /// stored once. Without this, a plane is rank 0's.
    #[pyo3(signature = (first, *, count=1))]
    fn on_ranks(&self, first: usize, count: usize) -> Self {
        Self(self.0.clone().on_ranks(first..first.saturating_add(count)))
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
/// With `alignment`, hits and checkpoints are only at multiples of that many tokens. With
/// `digest_keys`, pages go by the engine's own digest of each: see `digest_prompt`.
#[pyclass(frozen, module = "memra_llm")]
pub struct Layout(pub memra_cache::Layout);

#[pymethods]
impl Layout {
    #[new]
    #[pyo3(signature = (page_tokens, planes, *, alignment=None, digest_keys=false))]
    fn new(
        page_tokens: usize,
        planes: Vec<Py<Plane>>,
        alignment: Option<usize>,
        digest_keys: bool,
    ) -> Result<Self> {
        let planes = planes.iter().map(|plane| plane.get().0.clone());
        let layout = memra_cache::Layout::new(page_tokens, planes)?;
        let layout = layout.with_alignment(alignment.unwrap_or(1))?;
        Ok(Self(if digest_keys { layout.with_digest_keys()? } else { layout }))
    }

    /// What stands for a prompt of `token_count` tokens in every call, given 32 bytes for each whole
    /// page.
    ///
    /// Pages with equal digests are taken to be equal, so hash all that a page depends on.
    fn digest_prompt(
        &self,
        digests: Vec<PyBackedBytes>,
        token_count: usize,
    ) -> Result<DigestPrompt> {
        let digests = digests.iter().map(|digest| exactly("a digest", digest));
        Ok(DigestPrompt(self.0.digest_prompt(&digests.collect::<Result<Vec<_>>>()?, token_count)?))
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

/// A prompt that is known by its pages' digests. `Layout.digest_prompt` makes it.
#[pyclass(frozen, module = "memra_llm")]
pub struct DigestPrompt(pub Vec<u32>);

#[pymethods]
impl DigestPrompt {
    fn __len__(&self) -> usize {
        self.0.len()
    }
}
