//! Sealing a payload and checking its seal. CUDA twin: `kernels/hop.cu`.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::{
    Device, DeviceMemory, HostMemory, Kernel, Launch, Module, PreparedLaunch, Ptx, Stream,
};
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
/// A hop of few tiles is bound by the host's time to queue its kernels, so these grids are prepared.
const PREPARED_BLOCKS: [usize; 2] = [1, 16];
const POST_BYTES: usize = 128;
const _: () = assert!(size_of::<Arguments>() <= POST_BYTES);

/// One end's stream, with the kernel that it runs on each payload.
pub(crate) struct Checker {
    pub(crate) stream: Stream,
    gpu: Option<Gpu>,
}

struct Gpu {
    kernel: Kernel,
    /// For each slot, launches that read their arguments from the slot's place in `posts`.
    prepared: Vec<[PreparedLaunch; 2]>,
    posts: HostMemory,
    /// Where blocks add up their sums. Launches on one stream take turns with it.
    tally: DeviceMemory,
    most_blocks: usize,
}

/// A payload in a slot.
#[derive(Clone, Copy)]
pub(crate) struct Parcel {
    pub(crate) index: usize,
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
    /// A checker that can [`pack`](Self::pack).
    pub(crate) fn packer(stream: Stream, slots: usize) -> Result<Self, Error> {
        Ok(Self { gpu: Gpu::load(stream.device(), [c"pack", c"pack_posted"], slots)?, stream })
    }

    /// A checker that can [`verify`](Self::verify).
    pub(crate) fn verifier(stream: Stream, slots: usize) -> Result<Self, Error> {
        Ok(Self { gpu: Gpu::load(stream.device(), [c"verify", c"verify_posted"], slots)?, stream })
    }

    /// Queues copying the payload at `from` into its slot, sealed with the sum of what was read.
    ///
    /// # Safety
    ///
    /// The source, the slot and `self` stay valid and free of races until the work has run. The
    /// slot's last kernel from this checker has already run.
    pub(crate) unsafe fn pack(&self, from: u64, parcel: Parcel) -> Result<(), Error> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if let Some(gpu) = &self.gpu {
                let arguments = Arguments { from, to: parcel.payload(), ..gpu.arguments(parcel) };
                return gpu.launch(&self.stream, parcel.index, arguments);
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
                return gpu.launch(&self.stream, parcel.index, arguments);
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
    fn load(
        device: &Device,
        [plain, posted]: [&CStr; 2],
        slots: usize,
    ) -> Result<Option<Self>, Error> {
        if !device.is_cuda() {
            return Ok(None);
        }
        let (tally, clearing) = (device.alloc(16)?, device.stream()?);
        // SAFETY: the memory is new, and the fill ends here.
        unsafe { clearing.fill(tally.address(), 0, tally.len())? };
        clearing.synchronize()?;
        let module = Module::load(device, PTX)?;
        let (kernel, posted) = (module.kernel(plain)?, module.kernel(posted)?);
        let posts = HostMemory::new(device, slots * POST_BYTES)?;
        let prepare = |index| {
            let post = posts.address() + (index * POST_BYTES) as u64;
            // SAFETY: the kernel takes one pointer.
            let [few, more] = PREPARED_BLOCKS
                .map(|blocks| unsafe { posted.prepare(blocks as u32, THREADS, &post) });
            Ok([few?, more?])
        };
        let prepared = (0..slots).map(prepare).collect::<Result<_, Error>>()?;
        let most_blocks = (device.multiprocessors()? * BLOCKS_A_MULTIPROCESSOR) as usize;
        Ok(Some(Self { kernel, prepared, posts, tally, most_blocks }))
    }

    fn arguments(&self, Parcel { slot, bytes, key, .. }: Parcel) -> Arguments {
        let (bytes, tally) = (bytes as u64, self.tally.address());
        Arguments { bytes, key, seal: slot, tally, ..bytemuck::Zeroable::zeroed() }
    }

    /// # Safety
    ///
    /// As for [`Checker::pack`].
    unsafe fn launch(
        &self,
        stream: &Stream,
        index: usize,
        arguments: Arguments,
    ) -> Result<(), Error> {
        let tiles = (arguments.bytes as usize).div_ceil(TILE_BYTES);
        let prepared =
            self.prepared[index].iter().zip(PREPARED_BLOCKS).find(|(_, blocks)| tiles <= *blocks);
        // SAFETY: the caller vouches for the memory, and that nothing still reads the slot's post.
        let queued = unsafe {
            if let Some((prepared, _)) = prepared {
                self.posts.as_ptr().add(index * POST_BYTES).cast().write_volatile(arguments);
                stream.launch_prepared(prepared)
            } else {
                let shape = Launch::new(tiles.min(self.most_blocks) as u32, THREADS);
                stream.launch(&self.kernel, shape, &arguments)
            }
        };
        Ok(queued?)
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
