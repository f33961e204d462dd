//! The sampler.

use std::collections::{BTreeMap, VecDeque};

use memra_core::{Event, Stream};
use memra_sampler::{Batch, Draws, Request, Settings};
use memra_tensor::dlpack::Tensor;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Ids, with_options};
use crate::device::{self, DeviceName};
use crate::error::{Result, invalid};
use crate::handle::Handle;
use crate::results::Draw;
use crate::tensor::{self, DeviceTensor};
use crate::ticket::Ticket;

/// Turns logits into tokens. A token depends only on its row, its request's settings, a seed and a
/// position, so it is the same on every device and in any batch.
///
/// It keeps a request in each of `slots`, and works on one `stream`: by default the one that is
/// current in PyTorch when it is made. Penalties, DRY and banned sequences need `max_history`, the
/// longest prompt and reply together, and DRY needs `dry` too. `padded_to` also accepts rows of that
/// many logits. The other limits are for one request.
#[pyclass(frozen, module = "memra_llm")]
pub struct Sampler {
    stream: Stream,
    inner: Handle<Inner>,
}

struct Inner {
    sampler: memra_sampler::Sampler,
    /// The tensors of draws that may not have run. Dropping them sooner would wait for the stream.
    in_flight: VecDeque<(Event, Inputs)>,
    /// The tensors of draws in CUDA graphs, which may be replayed at any time.
    captured: Vec<Inputs>,
}

struct Inputs {
    logits: Tensor,
    masks: Option<Tensor>,
    drafts: Option<Tensor>,
}

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (
        vocabulary, device, *, slots=1, stream=None, padded_to=None, max_history=None, dry=false,
        max_drafts=None, max_logprobs=None, max_biases=None, max_sequence_tokens=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        vocabulary: usize,
        device: DeviceName,
        slots: usize,
        stream: Option<&Bound<'_, PyAny>>,
        padded_to: Option<usize>,
        max_history: Option<usize>,
        dry: bool,
        max_drafts: Option<usize>,
        max_logprobs: Option<usize>,
        max_biases: Option<usize>,
        max_sequence_tokens: Option<usize>,
    ) -> Result<Self> {
        let stream = device::stream(py, &device.0, stream)?;
        let builder = with_options!(
            memra_sampler::Sampler::builder(vocabulary).slots(slots).dry(dry),
            padded_to(padded_to),
            max_history(max_history),
            max_drafts(max_drafts),
            max_logprobs(max_logprobs),
            max_biases(max_biases),
            max_sequence_tokens(max_sequence_tokens),
        );
        let sampler = py.detach(|| builder.build(&stream))?;
        let inner = Inner { sampler, in_flight: VecDeque::new(), captured: Vec::new() };
        Ok(Self { stream, inner: Handle::new("sampler", inner) })
    }

    /// Puts a request in a slot, with `settings` such as `seed`, `temperature`, `top_k` and `top_p`.
    ///
    /// The seed is 0 by default, so give each request its own. `prompt` and then `reply` are the
    /// history that penalties look at. The next draw is for position `len(reply)`, so a request that
    /// is loaded again goes on as it would have. `stop_tokens` are banned until `min_tokens`.
    #[pyo3(signature = (
        slot, *, prompt=None, reply=None, bias=None, stop_tokens=None, banned_sequences=None,
        dry_breakers=None, **settings,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn load(
        &self,
        py: Python<'_>,
        slot: usize,
        prompt: Option<Ids>,
        reply: Option<Ids>,
        bias: Option<BTreeMap<u32, f32>>,
        stop_tokens: Option<Ids>,
        banned_sequences: Option<Vec<Ids>>,
        dry_breakers: Option<Vec<Ids>>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> Result<()> {
        let sequences = |given: Option<Vec<Ids>>| given.into_iter().flatten().map(|ids| ids.0);
        let prompt = prompt.unwrap_or_default().0;
        let mut request = Request::new(read_settings(settings)?)?
            .with_history(&prompt, prompt.len())
            .with_bias(bias.unwrap_or_default())?
            .with_stop_tokens(stop_tokens.unwrap_or_default().0)?
            .with_banned_sequences(sequences(banned_sequences))?
            .with_dry_breakers(sequences(dry_breakers))?;
        request.push(&reply.unwrap_or_default().0);
        self.call(py, |sampler| sampler.load(slot, &request))
    }

    /// Replaces a slot's settings from the next draw on. Those left out go back to their defaults.
    #[pyo3(signature = (slot, **settings))]
    fn configure(
        &self,
        py: Python<'_>,
        slot: usize,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> Result<()> {
        let settings = read_settings(settings)?;
        self.call(py, |sampler| sampler.configure(slot, settings))
    }

    /// Appends tokens that were not drawn here to a slot's request.
    fn push(&self, py: Python<'_>, slot: usize, tokens: Ids) -> Result<()> {
        self.call(py, |sampler| sampler.push(slot, &tokens.0))
    }

    /// Forgets the last `count` tokens of a slot's request.
    fn roll_back(&self, py: Python<'_>, slot: usize, count: usize) -> Result<()> {
        self.call(py, |sampler| sampler.roll_back(slot, count))
    }

    /// Makes row `i` of later batches be drawn for `slots[i]`. The other slots follow, lowest first.
    fn arrange(&self, py: Python<'_>, slots: Vec<usize>) -> Result<()> {
        self.call(py, |sampler| sampler.arrange(&slots))
    }

    /// Queues a draw for each row of `logits`, and the delivery of the results to the host.
    ///
    /// `logits` is `[rows, vocabulary]` in float32, float16 or bfloat16, and is not modified.
    /// `masks` is an int32 bitmask for each row, as llguidance and xgrammar make them. `drafts` is
    /// int32 `[requests, drafts]` to verify, and each request then has `drafts + 1` rows. With
    /// `peek`, the requests do not move on.
    #[pyo3(signature = (logits, *, masks=None, drafts=None, peek=false))]
    fn sample(
        &self,
        logits: &Bound<'_, PyAny>,
        masks: Option<&Bound<'_, PyAny>>,
        drafts: Option<&Bound<'_, PyAny>>,
        peek: bool,
    ) -> Result<Ticket> {
        self.draw(logits, masks, drafts, peek, memra_sampler::Sampler::sample).map(deliver)
    }

    /// Like `sample`, but the results stay on the device, in `tokens`. A CUDA graph can capture it.
    #[pyo3(signature = (logits, *, masks=None, drafts=None, peek=false))]
    fn queue(
        &self,
        logits: &Bound<'_, PyAny>,
        masks: Option<&Bound<'_, PyAny>>,
        drafts: Option<&Bound<'_, PyAny>>,
        peek: bool,
    ) -> Result<()> {
        self.draw(logits, masks, drafts, peek, memra_sampler::Sampler::queue)
    }

    /// Queues the delivery of the last draw's results to the host, whether queued or replayed.
    fn read(&self, py: Python<'_>) -> Result<Ticket> {
        self.call(py, |sampler| sampler.read()).map(deliver)
    }

    /// Each request's last token, on the device and at an address that never changes. A row that
    /// failed has token 0, and only `read` tells that it failed.
    #[getter]
    fn tokens(&self, py: Python<'_>) -> Result<DeviceTensor> {
        self.inner.quick(py, |inner| DeviceTensor::new(&inner.sampler.tokens(), &self.stream))
    }
}

impl Sampler {
    fn call<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut memra_sampler::Sampler) -> memra_sampler::Result<R> + Send,
    ) -> Result<R> {
        self.inner.blocking(py, |inner| Ok(call(&mut inner.sampler)?))
    }

    fn draw<R: Send>(
        &self,
        logits: &Bound<'_, PyAny>,
        masks: Option<&Bound<'_, PyAny>>,
        drafts: Option<&Bound<'_, PyAny>>,
        peek: bool,
        launch: fn(&mut memra_sampler::Sampler, Batch<'_>, &Stream) -> memra_sampler::Result<R>,
    ) -> Result<R> {
        let (py, stream) = (logits.py(), &self.stream);
        let import = |object| tensor::import(object, stream);
        let inputs = Inputs {
            logits: import(logits)?,
            masks: masks.map(import).transpose()?,
            drafts: drafts.map(import).transpose()?,
        };
        self.inner.blocking(py, |inner| {
            let batch = with_options!(
                Batch::new(inputs.logits.view()),
                masks(inputs.masks.as_ref().map(Tensor::view)),
                drafts(inputs.drafts.as_ref().map(Tensor::view)),
            );
            let result =
                launch(&mut inner.sampler, if peek { batch.peek() } else { batch }, stream)?;
            inner.keep(inputs, stream)?;
            Ok(result)
        })
    }
}

impl Inner {
    /// Holds a draw's tensors until it has run, and lets go of those of earlier draws that have.
    fn keep(&mut self, inputs: Inputs, stream: &Stream) -> Result<()> {
        if stream.is_capturing()? {
            self.captured.push(inputs);
            return Ok(());
        }
        self.in_flight.push_back((stream.record()?, inputs));
        while let Some((event, _)) = self.in_flight.front()
            && event.is_complete()?
        {
            self.in_flight.pop_front();
        }
        Ok(())
    }
}

fn deliver(ticket: memra_sampler::Ticket<Draws>) -> Ticket {
    Ticket::new(ticket, |draws| draws.iter().map(Draw::from).collect::<Vec<_>>())
}

fn read_settings(settings: Option<&Bound<'_, PyDict>>) -> Result<Settings> {
    let Some(settings) = settings else { return Ok(Settings::new()) };
    pythonize::depythonize(settings).map_err(|error| invalid(format!("bad setting: {error}")))
}
