//! Layouts for the usual kinds of model. [`Layout::with_planes`] adds to any of them.

use memra_core::{DType, Device};

use super::{Layout, Plane};
use crate::error::{Error, Result};

/// The size of one attention layer's K and V.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    kv_heads: usize,
    head_dim: usize,
    dtype: DType,
}

impl Attention {
    /// `kv_heads` heads of `head_dim` elements, for K and for V.
    pub fn new(kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        Self { kv_heads, head_dim, dtype }
    }

    fn planes(self, device: &Device, layer: usize, suffix: &str) -> [Plane; 2] {
        let elements = self.kv_heads.saturating_mul(self.head_dim);
        ["k", "v"].map(|name| {
            Plane::rows(format!("{name}.{layer}{suffix}"), device, self.dtype, elements)
                .layer(layer)
        })
    }
}

impl Layout {
    /// Attention in every layer. Layer `n` has planes `2n` and `2n + 1`, named `k.n` and `v.n`.
    ///
    /// ```
    /// # use memra_cache::{Attention, Layout};
    /// # use memra_core::{DType, Device};
    /// # let gpu = Device::cpu();
    /// let llama_8b = Layout::dense(&gpu, 16, 32, Attention::new(8, 128, DType::BF16))?;
    /// assert_eq!(llama_8b.page_bytes(), 16 * 128 * 1024);
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn dense(
        device: &Device,
        page_tokens: usize,
        layers: usize,
        attention: Attention,
    ) -> Result<Self> {
        Self::pipelined(std::iter::repeat_n(device, layers), page_tokens, attention)
    }

    /// Like [`dense`](Self::dense), with the layers spread over pipeline stages: `layers` gives
    /// each one's device.
    ///
    /// ```
    /// # use memra_cache::{Attention, Layout};
    /// # use memra_core::{DType, Device};
    /// let stages = [Device::separate_cpu(), Device::separate_cpu()];
    /// let layers = (0..32).map(|layer| &stages[layer / 16]);
    /// let layout = Layout::pipelined(layers, 16, Attention::new(8, 128, DType::BF16))?;
    /// assert_eq!(layout.planes()[2 * 16].device(), &stages[1]);
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn pipelined<'a>(
        layers: impl IntoIterator<Item = &'a Device>,
        page_tokens: usize,
        attention: Attention,
    ) -> Result<Self> {
        let planes = |(layer, device)| attention.planes(device, layer, "");
        Self::new(page_tokens, layers.into_iter().enumerate().flat_map(planes))
    }

    /// A layer for each item of `layers`: attention, or `None` for a recurrent one. Layer `n` has
    /// planes `2n` and `2n + 1`: `k.n` and `v.n`, or `conv.n` and `ssm.n` of type `state`.
    ///
    /// ```
    /// # use memra_cache::{Attention, Layout};
    /// # use memra_core::{DType, Device};
    /// # let gpu = Device::cpu();
    /// let attention = Attention::new(2, 256, DType::BF16);
    /// let layers = (0..48).map(|layer| (layer % 4 == 3).then_some(attention));
    /// let layout = Layout::hybrid(&gpu, 64, layers, DType::F32)?.with_alignment(64)?;
    /// assert!(layout.needs_checkpoint());
    /// assert_eq!(layout.plane_number("ssm.2"), Some(5));
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn hybrid(
        device: &Device,
        page_tokens: usize,
        layers: impl IntoIterator<Item = Option<Attention>>,
        state: DType,
    ) -> Result<Self> {
        let planes =
            layers.into_iter().enumerate().flat_map(|(layer, attention)| match attention {
                Some(attention) => attention.planes(device, layer, ""),
                None => ["conv", "ssm"].map(|name| {
                    Plane::state(format!("{name}.{layer}"), device, state).layer(layer)
                }),
            });
        Self::new(page_tokens, planes)
    }

    /// Latent attention: layer `n` has plane `n`, named `latent.n`, with rows of `width` elements.
    ///
    /// ```
    /// # use memra_cache::{Layout, Plane};
    /// # use memra_core::{DType, Device};
    /// # let gpu = Device::cpu();
    /// // With a sparse-attention index: a key for every 4 tokens, and the tokens not yet pooled.
    /// let index = (0..61).flat_map(|layer| [
    ///     Plane::rows(format!("index.{layer}"), &gpu, DType::F8E4M3, 128).pooled(4).layer(layer),
    ///     Plane::state(format!("tail.{layer}"), &gpu, DType::BF16).layer(layer),
    /// ]);
    /// let layout = Layout::latent(&gpu, 64, 61, 576, DType::BF16)?.with_planes(index)?;
    /// assert_eq!(layout.page_bytes(), 61 * (64 * 576 * 2 + 16 * 128));
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn latent(
        device: &Device,
        page_tokens: usize,
        layers: usize,
        width: usize,
        dtype: DType,
    ) -> Result<Self> {
        let plane =
            |layer| Plane::rows(format!("latent.{layer}"), device, dtype, width).layer(layer);
        Self::new(page_tokens, (0..layers).map(plane))
    }

    /// Attention with its heads split evenly over `ranks`. Each rank in turn has the planes of a
    /// [dense](Self::dense) layout, named `k.n/rank` and `v.n/rank`.
    ///
    /// ```
    /// # use memra_cache::{Attention, Layout};
    /// # use memra_core::{DType, Device};
    /// let ranks = [Device::separate_cpu(), Device::separate_cpu()];
    /// let layout = Layout::sharded(&ranks, 16, 80, Attention::new(8, 128, DType::BF16))?;
    /// let plane = &layout.planes()[layout.plane_number("v.0/1").unwrap()];
    /// assert_eq!((plane.device(), plane.row_bytes()), (&ranks[1], Some(4 * 128 * 2)));
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn sharded(
        ranks: &[Device],
        page_tokens: usize,
        layers: usize,
        attention: Attention,
    ) -> Result<Self> {
        let (heads, count) = (attention.kv_heads, ranks.len());
        if count == 0 || !heads.is_multiple_of(count) {
            return Err(Error::Configuration(format!(
                "{heads} heads do not split over {count} ranks"
            )));
        }
        let shard = Attention { kv_heads: heads / count, ..attention };
        let planes = ranks.iter().enumerate().flat_map(|(rank, device)| {
            (0..layers).flat_map(move |layer| shard.planes(device, layer, &format!("/{rank}")))
        });
        Self::new(page_tokens, planes)
    }
}
