//! Rows that can be given to a CPU sampler or put on a device.

use memra_core::{DType, Device, Stream};
use memra_sampler::{
    Batch, Builder, CpuPath, CpuSampler, Draws, Error, Logprobs, Request, Row, RowError, Sampler,
    Settings, bf16, f16,
};
use memra_tensor::{Element, Root, View};

pub(crate) const INF: f32 = f32::INFINITY;

pub(crate) fn request(settings: Settings) -> Request {
    Request::new(settings).unwrap()
}

pub(crate) fn cpu_samplers(vocabulary: usize) -> impl Iterator<Item = CpuSampler> {
    CpuPath::available().map(move |path| CpuSampler::with_path(vocabulary, path).unwrap())
}

pub(crate) fn row_error<T>(result: Result<T, Error>) -> Result<T, RowError> {
    result.map_err(|error| match error {
        Error::Row(error) => error,
        other => panic!("{other}"),
    })
}

/// Log-probabilities as bits, so that NaN compares.
pub(crate) type Bits = (u32, Vec<(u32, u32)>);

pub(crate) fn bits(logprobs: Logprobs<'_>) -> Bits {
    (logprobs.chosen().to_bits(), logprobs.top().map(|(id, p)| (id, p.to_bits())).collect())
}

pub(crate) fn upload<T: Element>(elements: &[T], stream: &Stream) -> Root {
    let mut root = Root::alloc(stream.device(), size_of_val(elements)).unwrap();
    root.view_mut(T::DTYPE, &[elements.len()]).unwrap().upload(elements, stream).unwrap();
    root
}

enum Stored {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

/// Rows in host memory, each followed by `padding` NaNs that must never be read.
pub(crate) struct Rows {
    stored: Stored,
    masks: Option<Vec<u32>>,
    pub(crate) count: usize,
    pub(crate) vocabulary: usize,
    stride: usize,
}

impl Rows {
    pub(crate) fn new(rows: &[impl AsRef<[f32]>]) -> Self {
        Self::stored_as(rows, DType::F32, 0)
    }

    pub(crate) fn stored_as(rows: &[impl AsRef<[f32]>], dtype: DType, padding: usize) -> Self {
        let vocabulary = rows[0].as_ref().len();
        let pad = std::iter::repeat_n(f32::NAN, padding);
        let all = rows.iter().flat_map(|row| row.as_ref().iter().copied().chain(pad.clone()));
        let stored = match dtype {
            DType::F16 => Stored::F16(all.map(f16::from_f32).collect()),
            DType::BF16 => Stored::Bf16(all.map(bf16::from_f32).collect()),
            _ => Stored::F32(all.collect()),
        };
        Self { stored, masks: None, count: rows.len(), vocabulary, stride: vocabulary + padding }
    }

    pub(crate) fn masked(self, masks: Option<Vec<u32>>) -> Self {
        Self { masks, ..self }
    }

    pub(crate) fn row(&self, index: usize) -> Row<'_> {
        let range = index * self.stride..index * self.stride + self.vocabulary;
        let row = match &self.stored {
            Stored::F32(all) => Row::from(&all[range]),
            Stored::F16(all) => Row::from(&all[range]),
            Stored::Bf16(all) => Row::from(&all[range]),
        };
        let Some(masks) = &self.masks else { return row };
        Row::masked(row, masks.chunks(masks.len() / self.count).nth(index).unwrap())
    }

    /// A builder with room for these rows and for any of the tests' requests.
    pub(crate) fn builder(&self) -> Builder {
        let builder = Sampler::builder(self.vocabulary).padded_to(self.stride);
        let builder = builder.slots(self.count).max_history(2048).max_logprobs(64);
        builder.dry(true).max_sequence_tokens(2048)
    }

    pub(crate) fn upload(&self, stream: &Stream) -> Resident {
        let (logits, dtype) = match &self.stored {
            Stored::F32(all) => (upload(all, stream), DType::F32),
            Stored::F16(all) => (upload(all, stream), DType::F16),
            Stored::Bf16(all) => (upload(all, stream), DType::BF16),
        };
        let masks =
            self.masks.as_ref().map(|masks| (upload(masks, stream), masks.len() / self.count));
        Resident { logits, dtype, shape: [self.count, self.stride], masks }
    }
}

/// Rows on a device.
pub(crate) struct Resident {
    logits: Root,
    dtype: DType,
    shape: [usize; 2],
    masks: Option<(Root, usize)>,
}

impl Resident {
    pub(crate) fn logits(&self) -> View<'_> {
        self.logits.view(self.dtype, &self.shape).unwrap()
    }

    pub(crate) fn batch(&self) -> Batch<'_> {
        let batch = Batch::new(self.logits());
        self.masks().into_iter().fold(batch, Batch::masks)
    }

    pub(crate) fn masks(&self) -> Option<View<'_>> {
        let (masks, words) = self.masks.as_ref()?;
        Some(masks.view(DType::U32, &[self.shape[0], *words]).unwrap())
    }
}

/// A loaded sampler with its rows.
pub(crate) struct Stand {
    pub(crate) stream: Stream,
    pub(crate) sampler: Sampler,
    pub(crate) resident: Resident,
    shape: [usize; 2],
}

impl Stand {
    pub(crate) fn new(device: &Device, rows: &Rows, requests: &[Request]) -> Self {
        Self::built(rows.builder(), device, rows, requests)
    }

    pub(crate) fn built(
        builder: Builder,
        device: &Device,
        rows: &Rows,
        requests: &[Request],
    ) -> Self {
        let stream = device.stream().unwrap();
        let mut sampler = builder.build(&stream).unwrap();
        for (slot, request) in requests.iter().enumerate() {
            sampler.load(slot, request).unwrap();
        }
        Self {
            resident: rows.upload(&stream),
            stream,
            sampler,
            shape: [rows.count, rows.vocabulary],
        }
    }

    pub(crate) fn draw(&mut self, shape: impl FnOnce(Batch<'_>) -> Batch<'_>) -> Draws {
        self.sampler.sample(shape(self.resident.batch()), &self.stream).unwrap().wait().unwrap()
    }

    pub(crate) fn step(&mut self) -> Vec<Result<u32, RowError>> {
        self.draw(|batch| batch).tokens().collect()
    }

    /// The rows' distributions end to end. The requests stay where they are.
    pub(crate) fn distributions(&mut self) -> Vec<f32> {
        let mut output = upload(&vec![f32::NAN; self.shape[0] * self.shape[1]], &self.stream);
        let into = output.view_mut(DType::F32, &self.shape).unwrap();
        self.sampler.queue(self.resident.batch().peek().distributions(into), &self.stream).unwrap();
        output.view(DType::F32, &self.shape).unwrap().download(&self.stream).unwrap()
    }

    /// The rows' kept sets end to end. The requests stay where they are.
    pub(crate) fn kept(&mut self) -> Vec<u32> {
        let shape = [self.shape[0], self.shape[1].div_ceil(32)];
        let mut output = upload(&vec![0xDEAD_BEEFu32; shape[0] * shape[1]], &self.stream);
        let into = output.view_mut(DType::U32, &shape).unwrap();
        self.sampler.queue(self.resident.batch().peek().kept(into), &self.stream).unwrap();
        output.view(DType::U32, &shape).unwrap().download(&self.stream).unwrap()
    }
}

/// The distribution of one row on the reference path.
pub(crate) fn reference_distribution(rows: &Rows, index: usize, request: &Request) -> Vec<f32> {
    let mut probabilities = vec![0.0; rows.vocabulary];
    let mut sampler = CpuSampler::with_path(rows.vocabulary, CpuPath::Scalar).unwrap();
    let _ = row_error(sampler.distribution(rows.row(index), request, &mut probabilities));
    probabilities
}

/// One row's token and distribution, which must be the same on `device` and on every CPU path.
pub(crate) fn everywhere(
    device: &Device,
    rows: &Rows,
    request: &Request,
) -> Result<(u32, Vec<f32>), RowError> {
    let mut stand = Stand::new(device, rows, std::slice::from_ref(request));
    let probabilities = stand.distributions();
    let token = stand.step()[0];
    for mut sampler in cpu_samplers(rows.vocabulary) {
        assert_eq!(row_error(sampler.peek(rows.row(0), request)), token, "{sampler:?}");
        let mut own = vec![0.0; rows.vocabulary];
        assert_eq!(sampler.distribution(rows.row(0), request, &mut own).is_ok(), token.is_ok());
        assert!(own == probabilities, "{sampler:?}");
    }
    token.map(|token| (token, probabilities))
}

/// The tokens that can be drawn from one row, on `device` and on every CPU path.
pub(crate) fn drawable(device: &Device, logits: &[f32], request: &Request) -> Vec<usize> {
    let (_, probabilities) = everywhere(device, &Rows::new(&[logits]), request).unwrap();
    (0..logits.len()).filter(|&id| probabilities[id] > 0.0).collect()
}
