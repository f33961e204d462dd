//! The glue between candle and Memra: one context, one stream, and tensors used where they are.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use candle_core::{CpuStorage, InplaceOp1, Layout, Tensor};
use memra_core::{DType, Device, Stream};
use memra_tensor::{Root, View, ViewMut};

/// The kind of device to compute on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Processor {
    /// The host, in `f32`.
    Cpu,
    /// NVIDIA GPUs, in `bf16`.
    #[cfg(feature = "cuda")]
    Cuda,
}

/// A candle device, and the stream that candle queues its work on as Memra sees it.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(crate) candle: candle_core::Device,
    pub(crate) dtype: candle_core::DType,
    pub(crate) stream: Stream,
}

impl Backend {
    /// A backend for each of `count` stages. They share GPUs if there are too few.
    pub(crate) fn open(processor: Processor, count: usize) -> Result<Vec<Self>> {
        match processor {
            Processor::Cpu => (0..count).map(|_| Self::cpu()).collect(),
            #[cfg(feature = "cuda")]
            Processor::Cuda => {
                let gpus = Device::cuda_count()?.clamp(1, count);
                let gpus = (0..gpus).map(Self::cuda).collect::<Result<Vec<_>>>()?;
                Ok((0..count).map(|stage| gpus[stage * gpus.len() / count].clone()).collect())
            }
        }
    }

    fn cpu() -> Result<Self> {
        let stream = Device::separate_cpu().stream()?;
        Ok(Self { candle: candle_core::Device::Cpu, dtype: candle_core::DType::F32, stream })
    }

    #[cfg(feature = "cuda")]
    fn cuda(ordinal: usize) -> Result<Self> {
        let candle = candle_core::Device::new_cuda(ordinal)?;
        let stream = Stream::from_cudarc(&candle.as_cuda_device()?.cuda_stream())?;
        Ok(Self { candle, dtype: candle_core::DType::BF16, stream })
    }

    /// Lets Memra read and write a contiguous tensor of this backend in place.
    pub(crate) fn register(&self, tensor: &Tensor) -> Result<Registered> {
        ensure!(tensor.is_contiguous() && tensor.device().same_device(&self.candle));
        let (start, size) = (StorageAddress::default(), tensor.dtype().size_in_bytes());
        tensor.inplace_op1(&start)?;
        let address = start.0.get() + (tensor.layout().start_offset() * size) as u64;
        let (device, bytes) = (self.stream.device(), tensor.elem_count() * size);
        // SAFETY: the clone keeps the storage allocated, and candle never moves it. The engine has
        // one thread and gives Memra candle's own stream, so their uses of it are in order.
        let root = unsafe { Root::from_raw_owned(device, address, bytes, tensor.clone())? };
        Ok(Registered { root, dtype: dtype(tensor.dtype())?, shape: tensor.dims().to_vec() })
    }
}

/// A tensor's memory, for Memra. Dropping it waits for Memra's work on that memory.
pub(crate) struct Registered {
    root: Root,
    dtype: DType,
    shape: Vec<usize>,
}

impl Registered {
    pub(crate) fn view(&self) -> Result<View<'_>> {
        Ok(self.root.view(self.dtype, &self.shape)?)
    }

    pub(crate) fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.root.view_mut(self.dtype, &self.shape)?)
    }
}

pub(crate) fn dtype(dtype: candle_core::DType) -> Result<DType> {
    match dtype {
        candle_core::DType::F32 => Ok(DType::F32),
        candle_core::DType::BF16 => Ok(DType::BF16),
        other => bail!("this engine does not compute in {other:?}"),
    }
}

/// Finds where a tensor's storage starts. Only an in-place operation gets to borrow it mutably.
#[derive(Default)]
struct StorageAddress(Cell<u64>);

impl InplaceOp1 for StorageAddress {
    fn name(&self) -> &'static str {
        "storage-address"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let CpuStorage::F32(elements) = storage else { candle_core::bail!("expected f32") };
        self.0.set(elements.as_mut_ptr() as u64);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &mut candle_core::CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<()> {
        use candle_core::cuda::cudarc::driver::DevicePtrMut;
        let stream = storage.device.cuda_stream();
        self.0.set(storage.as_cuda_slice_mut::<memra_tensor::bf16>()?.device_ptr_mut(&stream).0);
        Ok(())
    }
}
