//! The checked transfer: one kernel moves a list of pieces and sums each page on the way.

pub(crate) mod grid;
mod part;
mod piece;
mod queue;
mod scratch;
mod section;
mod staging;
mod twin;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use memra_core::{Device, Kernel, Launch, Module, Ptx, Stream};
use parking_lot::Mutex;
pub use part::Part;
pub use piece::Piece;
pub use queue::{InFlight, Transfer};
use scratch::Shelf;
pub use section::Section;
use staging::Staging;

use crate::Error;
use crate::wait::Completions;

const PTX: Ptx<'static> = Ptx::new(include_str!("../ptx/transfer.sm_80.ptx"))
    .with_sm_90(include_str!("../ptx/transfer.sm_90.ptx"));
const PACKING_PTX: Ptx<'static> = Ptx::new(include_str!("../ptx/packing.sm_80.ptx"))
    .with_sm_90(include_str!("../ptx/packing.sm_90.ptx"));

/// Runs checked transfers on one device. Clones share its kernel and scratch memory.
#[derive(Clone, Debug)]
pub struct Copier(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    // First, so that the work in flight has ended before the rest is dropped.
    shelf: Shelf,
    device: Device,
    completions: Completions,
    /// `None` on the host.
    kernels: Option<Kernels>,
    /// Loaded when first wanted, and never on the host.
    packing: OnceLock<PackingKernels>,
    staging: Option<Mutex<Staging>>,
    /// The bits of an `f64`: the least share of its worst case that a section had, in the last
    /// transfer whose packed sizes were read.
    packed_share: AtomicU64,
}

#[derive(Debug)]
struct Kernels {
    list: Kernel,
    grid: Kernel,
}

#[derive(Debug)]
struct PackingKernels {
    measure: Kernel,
    pack: Kernel,
    unpack: Kernel,
}

/// Which way pieces go. It sets how much of the card moves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// From pinned memory to the device. The sums are of what arrived.
    Upload,
    /// From the device to pinned memory. The sums are of what left.
    Download,
    /// Within the device.
    Local,
}

impl Copier {
    /// The most pages that one transfer can sum.
    pub const MAX_PAGES: usize = 1 << 26;

    /// Loads the kernel on `device`. A host device uses the kernel's vectorised twin.
    pub fn new(device: &Device) -> Result<Self, Error> {
        Self::with_staging(device, 0)
    }

    /// Like [`new`](Self::new), with `bytes` of device memory through which the copy engine
    /// carries long stretches of host memory, leaving the multiprocessors to the model. One stream
    /// has it at a time, and the others do without.
    ///
    /// Each half should outlast the model's longest kernel on the link: 256 MiB in all covers
    /// kernels of 2 ms on PCIe 5.
    pub fn with_staging(device: &Device, bytes: usize) -> Result<Self, Error> {
        let load = || -> memra_core::Result<_> {
            let module = Module::load(device, PTX)?;
            Ok(Kernels {
                list: module.kernel(c"checked_transfer")?,
                grid: module.kernel(c"checked_grid")?,
            })
        };
        let kernels = device.is_cuda().then(load).transpose()?;
        let staging =
            (bytes > 0).then(|| Staging::new(device, bytes).map(Mutex::new)).transpose()?;
        let (shelf, completions) = (Shelf::default(), Completions::new(device)?);
        let (device, packing) = (device.clone(), OnceLock::new());
        let packed_share = AtomicU64::new(0);
        Ok(Self(Arc::new(Inner {
            shelf,
            device,
            completions,
            kernels,
            packing,
            staging,
            packed_share,
        })))
    }

    /// The device that the transfers run on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Loads the packing kernels, which the first transfer that packs or unpacks would otherwise
    /// wait for. The driver compiles them on a machine's first use, which can take seconds.
    pub fn prepare_packing(&self) -> Result<(), Error> {
        if self.device().is_cuda() && self.0.packing.get().is_none() {
            let module = Module::load(self.device(), PACKING_PTX)?;
            let kernels = PackingKernels {
                measure: module.kernel(c"measure_sections")?,
                pack: module.kernel(c"pack_sections")?,
                unpack: module.kernel(c"unpack_sections")?,
            };
            self.0.packing.get_or_init(|| kernels);
        }
        Ok(())
    }

    /// Starts a transfer of raw pieces on `stream`, with a sum for each of `pages` pages.
    pub fn begin<'a>(&'a self, stream: &'a Stream, pages: usize) -> Result<Transfer<'a>, Error> {
        self.device().check_owns("the stream", stream.device().id())?;
        if pages > Self::MAX_PAGES {
            return Err(Error::TooManyPages(pages));
        }
        stream.refuse_capture("queue a checked transfer")?;
        Transfer::begin(self, stream, pages)
    }
}

impl Direction {
    fn shape(self, entries: usize) -> Launch {
        let (blocks, threads) = match self {
            // 256 warps with 4 KiB each in flight fill PCIe 5, and leave most of the card alone.
            Self::Upload | Self::Download => (16, 512),
            // A warp to a piece, so that the card balances the load.
            Self::Local => (entries.div_ceil(4) as u32, 128),
        };
        Launch::new(blocks.min(entries as u32), threads)
    }
}
