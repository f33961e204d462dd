//! Sealing a payload and checking its seal. CUDA twin: `kernels/hop.cu`.

use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::{DeviceMemory, Kernel, Launch, Module, Ptx, Stream};
use memra_pinned::Checksum;
use memra_pinned::wait::Word;

use crate::Error;

/// A slot starts with its seal, and then pads so that the payload is aligned like an allocation.
pub(crate) const HEADER_BYTES: usize = 256;

const PTX: Ptx<'_> =
    Ptx::new(include_str!("../ptx/hop.sm_80.ptx")).with_sm_90(include_str!("../ptx/hop.sm_90.ptx"));
const THREADS: u32 = 256;
const TILE_BYTES: usize = 16 << 10;
const BLOCKS_A_MULTIPROCESSOR: u32 = 4;

/// One end's stream, with the kernel that it runs on each payload.
pub(crate) struct Checker {
    pub(crate) stream: Stream,
    gpu: Option<Gpu>,
}

struct Gpu {
    pack: Kernel,
    verify: Kernel,
    /// Where blocks add up their sums. Launches on one stream take turns with it.
    tally: DeviceMemory,
    most_blocks: u32,
}

/// A payload in a slot.
#[derive(Clone, Copy)]
pub(crate) struct Parcel {
    pub(crate) slot: u64,
    pub(crate) bytes: usize,
    pub(crate) key: u64,
}

/// Where a check reports: `check * 2 + 1` at `verdict` for a pass, `check * 2` for a failure.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Report {
    pub(crate) verdict: u64,
    pub(crate) check: u64,
    pub(crate) word: Word,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Arguments {
    from: u64,
    to: u64,
    bytes: u64,
    key: u64,
    seal: u64,
    tally: u64,
    report: Report,
}

impl Checker {
    pub(crate) fn new(stream: Stream) -> Result<Self, Error> {
        let device = stream.device();
        if !device.is_cuda() {
            return Ok(Self { stream, gpu: None });
        }
        let (module, tally, clearing) =
            (Module::load(device, PTX)?, device.alloc(16)?, device.stream()?);
        // SAFETY: the memory is new, and the fill ends here.
        unsafe { clearing.fill(tally.address(), 0, tally.len())? };
        clearing.synchronize()?;
        let (pack, verify) = (module.kernel(c"pack")?, module.kernel(c"verify")?);
        let most_blocks = device.multiprocessors()? * BLOCKS_A_MULTIPROCESSOR;
        Ok(Self { stream, gpu: Some(Gpu { pack, verify, tally, most_blocks }) })
    }

    /// Queues copying the payload at `from` into its slot, sealed with the sum of what was read.
    ///
    /// # Safety
    ///
    /// The source, the slot and `self` stay valid and free of races until the work has run.
    pub(crate) unsafe fn pack(&self, from: u64, parcel: Parcel) -> Result<(), Error> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if let Some(gpu) = &self.gpu {
                let arguments = Arguments { from, to: parcel.payload(), ..gpu.arguments(parcel) };
                return Ok(self.stream.launch(&gpu.pack, gpu.shape(parcel), &arguments)?);
            }
            Ok(self.stream.run_on_host(move |link| {
                *(parcel.slot as *mut u64) = parcel.seal_of(from);
                link.copy(parcel.payload(), from, parcel.bytes);
            })?)
        }
    }

    /// Queues summing the payload in its slot, and comparing that with its seal.
    ///
    /// # Safety
    ///
    /// As for [`pack`](Self::pack), and `report` is of pinned words that stay valid as long.
    pub(crate) unsafe fn verify(&self, parcel: Parcel, report: Report) -> Result<(), Error> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if let Some(gpu) = &self.gpu {
                let arguments =
                    Arguments { from: parcel.payload(), report, ..gpu.arguments(parcel) };
                return Ok(self.stream.launch(&gpu.verify, gpu.shape(parcel), &arguments)?);
            }
            Ok(self.stream.run_on_host(move |_| {
                let passed = *(parcel.slot as *const u64) == parcel.seal_of(parcel.payload());
                let verdict = AtomicU64::from_ptr(report.verdict as *mut u64);
                verdict.store(report.check << 1 | u64::from(passed), Ordering::Release);
                report.word.write();
            })?)
        }
    }
}

impl Gpu {
    fn arguments(&self, Parcel { slot, bytes, key }: Parcel) -> Arguments {
        let (bytes, tally) = (bytes as u64, self.tally.address());
        Arguments { bytes, key, seal: slot, tally, ..bytemuck::Zeroable::zeroed() }
    }

    fn shape(&self, parcel: Parcel) -> Launch {
        let blocks = parcel.bytes.div_ceil(TILE_BYTES).clamp(1, self.most_blocks as usize);
        Launch::new(blocks as u32, THREADS)
    }
}

impl Parcel {
    fn payload(self) -> u64 {
        self.slot + HEADER_BYTES as u64
    }

    /// # Safety
    ///
    /// The host can read the payload's bytes at `address`.
    unsafe fn seal_of(self, address: u64) -> u64 {
        if self.bytes == 0 {
            return self.key;
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, self.bytes) };
        Checksum::of(bytes, 0).to_bits().wrapping_add(self.key)
    }
}
