//! Llama's forward pass for one sequence, in plain candle.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm};

use crate::Weights;

/// The most tokens in one forward pass. It bounds the attention scores, which are held whole.
pub(crate) const CHUNK_TOKENS: usize = 1024;

/// Puts weights on one device.
pub(crate) struct Loader<'a> {
    pub(crate) weights: &'a Weights,
    pub(crate) device: &'a Device,
    pub(crate) dtype: DType,
}

impl Loader<'_> {
    pub(crate) fn embedding(&self) -> Result<Embedding> {
        let config = &self.weights.config;
        let table = self.tensor("model.embed_tokens", &[config.vocab_size, config.hidden_size])?;
        Ok(Embedding::new(table, config.hidden_size))
    }

    pub(crate) fn head(&self) -> Result<Head> {
        let config = &self.weights.config;
        let name = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        let output = self.linear(name, config.hidden_size, config.vocab_size)?;
        Ok(Head { norm: self.norm("model.norm")?, output })
    }

    /// Loads these layers, with room for the keys and values of `context` tokens.
    pub(crate) fn layers(&self, numbers: Range<usize>, context: usize) -> Result<Layers> {
        let (theta, dim) = (self.weights.config.rope_theta(), self.weights.config.head_dim());
        let table = |rows: usize, columns: usize, value: &dyn Fn(f32, f32) -> f32| {
            let values =
                (0..rows * columns).map(|i| value((i / columns) as f32, (i % columns) as f32));
            Tensor::from_vec(values.collect(), (rows, columns), self.device)?.to_dtype(self.dtype)
        };
        let angle =
            |position: f32, pair: f32| position * theta.powf(2.0 * pair / dim as f32).recip();
        let hide_later = |query: f32, key: f32| if key > query { f32::NEG_INFINITY } else { 0.0 };
        let chunk = CHUNK_TOKENS.min(context);
        Ok(Layers {
            layers: numbers.map(|number| self.layer(number, context)).collect::<Result<_>>()?,
            cos: table(context, dim / 2, &|position, pair| angle(position, pair).cos())?,
            sin: table(context, dim / 2, &|position, pair| angle(position, pair).sin())?,
            mask: table(chunk, chunk, &hide_later)?,
        })
    }

    fn layer(&self, number: usize, context: usize) -> Result<Layer> {
        let config = &self.weights.config;
        let (hidden, inner, dim) =
            (config.hidden_size, config.intermediate_size, config.head_dim());
        let (queries, keys) = (config.num_attention_heads * dim, config.kv_heads() * dim);
        let name = |part: &str| format!("model.layers.{number}.{part}");
        let state = || Tensor::zeros((config.kv_heads(), context, dim), self.dtype, self.device);
        Ok(Layer {
            attention_norm: self.norm(&name("input_layernorm"))?,
            query: self.linear(&name("self_attn.q_proj"), hidden, queries)?,
            key: self.linear(&name("self_attn.k_proj"), hidden, keys)?,
            value: self.linear(&name("self_attn.v_proj"), hidden, keys)?,
            output: self.linear(&name("self_attn.o_proj"), queries, hidden)?,
            mlp_norm: self.norm(&name("post_attention_layernorm"))?,
            gate: self.linear(&name("mlp.gate_proj"), hidden, inner)?,
            up: self.linear(&name("mlp.up_proj"), hidden, inner)?,
            down: self.linear(&name("mlp.down_proj"), inner, hidden)?,
            keys: state()?,
            values: state()?,
        })
    }

    fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear::new(self.tensor(name, &[outputs, inputs])?, None))
    }

    fn norm(&self, name: &str) -> Result<RmsNorm> {
        let config = &self.weights.config;
        Ok(RmsNorm::new(self.tensor(name, &[config.hidden_size])?, config.rms_norm_eps))
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.weights.tensor(&format!("{name}.weight"), shape, self.device, self.dtype)
    }
}

/// Consecutive layers on one device.
pub(crate) struct Layers {
    layers: Vec<Layer>,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Layers {
    /// Runs the `[tokens, hidden]` activations of the tokens from `position` on.
    pub(crate) fn forward(&self, mut hidden: Tensor, position: usize) -> Result<Tensor> {
        let tokens = hidden.dim(0)?;
        let step = Step {
            position,
            cos: self.cos.narrow(0, position, tokens)?,
            sin: self.sin.narrow(0, position, tokens)?,
            mask: self.mask.narrow(0, 0, tokens)?.narrow(1, 0, tokens)?,
        };
        for layer in &self.layers {
            hidden = (layer.attend(&hidden.apply(&layer.attention_norm)?, &step)? + hidden)?;
            hidden = (layer.mlp(&hidden.apply(&layer.mlp_norm)?)? + hidden)?;
        }
        Ok(hidden)
    }

    /// Each layer's keys and then its values, shaped `[heads, context, dim]`.
    pub(crate) fn state(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values])
    }
}

/// What the layers share in one forward pass.
struct Step {
    position: usize,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    keys: Tensor,
    values: Tensor,
}

impl Layer {
    fn attend(&self, input: &Tensor, step: &Step) -> Result<Tensor> {
        let (tokens, (kv_heads, _, dim)) = (input.dim(0)?, self.keys.dims3()?);
        let by_head = |projection: &Linear| {
            input.apply(projection)?.reshape((1, tokens, (), dim))?.transpose(1, 2)?.contiguous()
        };
        let rotated = |projection: &Linear| rope(&by_head(projection)?, &step.cos, &step.sin);
        self.keys.slice_set(&rotated(&self.key)?.squeeze(0)?, 1, step.position)?;
        self.values.slice_set(&by_head(&self.value)?.squeeze(0)?, 1, step.position)?;
        let seen = step.position + tokens;

        // The query heads that share a key head are stacked, so keys and values are read in place.
        let queries =
            (rotated(&self.query)? / (dim as f64).sqrt())?.reshape((kv_heads, (), dim))?;
        let scores = queries.matmul(&self.keys.narrow(1, 0, seen)?.t()?)?;
        if tokens > 1 {
            // Only this pass's own keys can lie after one of its queries.
            let scores = scores.reshape(((), tokens, seen))?;
            let own = scores.narrow(2, step.position, tokens)?.broadcast_add(&step.mask)?;
            scores.slice_set(&own, 2, step.position)?;
        }
        let mixed = softmax_last_dim(&scores)?.matmul(&self.values.narrow(1, 0, seen)?)?;
        let mixed = mixed.reshape(((), tokens, dim))?.transpose(0, 1)?.reshape((tokens, ()))?;
        Ok(mixed.apply(&self.output)?)
    }

    fn mlp(&self, input: &Tensor) -> Result<Tensor> {
        Ok((input.apply(&self.gate)?.silu()? * input.apply(&self.up)?)?.apply(&self.down)?)
    }
}

/// The end of the model.
pub(crate) struct Head {
    norm: RmsNorm,
    output: Linear,
}

impl Head {
    /// The logits that follow the last of these `[tokens, hidden]` activations.
    pub(crate) fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let last = hidden.narrow(0, hidden.dim(0)? - 1, 1)?;
        Ok(last.apply(&self.norm)?.apply(&self.output)?.squeeze(0)?)
    }
}
