//! The model's layers split into stages, with memra-pp between them.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_nn::Embedding;
use memra_pp::{Receiver, Sender};

use crate::glue::Backend;
use crate::llama::{Head, Layers, Loader};
use crate::{Options, Weights};

pub(crate) struct Pipeline {
    embedding: Embedding,
    stages: Vec<(Backend, Layers)>,
    /// Boundary `n` leads from stage `n` to the next.
    boundaries: Vec<(Sender, Receiver)>,
    head: Head,
}

impl Pipeline {
    pub(crate) fn load(weights: &Weights, options: &Options) -> Result<Self> {
        let (layers, count) = (weights.config.num_hidden_layers, options.stages);
        ensure!((1..=layers).contains(&count), "this model takes from 1 to {layers} stages");
        let backends = Backend::open(options.processor, count)?;
        let loader = |stage: usize| {
            let Backend { candle, dtype, .. } = &backends[stage];
            Loader { weights, device: candle, dtype: *dtype }
        };
        let stages = (0..count).map(|stage| {
            let numbers = stage * layers / count..(stage + 1) * layers / count;
            Ok((backends[stage].clone(), loader(stage).layers(numbers, options.context)?))
        });
        let boundaries = backends.windows(2).map(|pair| {
            let [from, to] = [0, 1].map(|end| memra_pp::Stage::new(pair[end].stream.clone()));
            from.connect(&to, &memra_pp::Config::new())
        });
        Ok(Self {
            embedding: loader(0).embedding()?,
            stages: stages.collect::<Result<_>>()?,
            boundaries: boundaries.collect::<Result<_, _>>()?,
            head: loader(count - 1).head()?,
        })
    }

    /// Consumes the tokens from `position` on, and gives the next one's logits.
    pub(crate) fn forward(&mut self, tokens: &[u32], position: usize) -> Result<Tensor> {
        let (first, layers) = &self.stages[0];
        let embedded = Tensor::new(tokens, &first.candle)?.apply(&self.embedding)?;
        let mut hidden = layers.forward(embedded, position)?;
        for (pair, (sender, receiver)) in self.stages.windows(2).zip(&mut self.boundaries) {
            let ((from, _), (to, layers)) = (&pair[0], &pair[1]);
            sender.send(&from.register(&hidden)?.view()?)?;
            let payload = receiver.recv()?.verified()?;
            // A candle tensor owns its memory, so it cannot be a view of the boundary's slot.
            let input = Tensor::zeros(hidden.shape(), to.dtype, &to.candle)?;
            to.register(&input)?.view_mut()?.copy_from(&payload.view(), &to.stream)?;
            hidden = layers.forward(input, position)?;
        }
        self.head.logits(&hidden)
    }

    /// The backend that the logits are on.
    pub(crate) fn last(&self) -> &Backend {
        &self.stages[self.stages.len() - 1].0
    }

    /// Every layer's keys and values, shaped `[heads, context, dim]`, and where each is.
    pub(crate) fn state(&self) -> impl Iterator<Item = (&Backend, &Tensor)> {
        let stages = self.stages.iter();
        stages.flat_map(|(backend, layers)| layers.state().map(move |tensor| (backend, tensor)))
    }
}
