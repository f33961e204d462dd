//! Pinned host memory, in whichever way the machine allows.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use super::name_size;
use crate::cuda::{Context, Handle, call, output, sys};
use crate::device::Backend;
use crate::mapping::Mapping;
use crate::numa::on_cpus;
use crate::{Device, Error, Numa, Pinning, Result};

/// Below this, finding the GPU's node costs more than a far page would.
const LEAST_PLACED_BYTES: usize = 2 << 20;

/// Host memory that devices address directly: zeroed at first, page-aligned, and on huge pages
/// where possible.
///
/// For a CUDA device it is pinned, cacheable, and mapped into every context at its host address.
/// It comes from the GPU's own NUMA node if it can, and a forked child must not touch it.
/// It tracks no work in flight; `memra-pinned` wraps it safely.
#[derive(Debug)]
pub struct HostMemory {
    device: Device,
    start: Handle<NonNull<u8>>,
    len: usize,
    source: Source,
}

#[derive(Debug)]
enum Source {
    /// Our own mapping, and the start of each part of it that is registered.
    Mapped { _mapping: Mapping, parts: Vec<u64> },
    /// The driver's allocation at this address.
    Allocated(u64),
}

impl HostMemory {
    /// Reserves `bytes` bytes, rounded up to a whole small page and no further, or by one more
    /// page if the driver allocates it.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::pin(device, bytes, None)
    }

    /// Like [`new`](Self::new), for the first `bytes` of a memory file that other processes map too.
    /// It keeps its contents. A GPU that cannot register memory, as under WSL2, refuses it.
    ///
    /// # Safety
    ///
    /// The file must stay at least that long, and the processes must agree on who touches what.
    pub unsafe fn shared(device: &Device, file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        Self::pin(device, bytes, Some(file))
    }

    fn pin(device: &Device, bytes: usize, file: Option<BorrowedFd<'_>>) -> Result<Self> {
        let (Backend::Cuda(context), Some(abilities)) = (device.backend(), device.abilities())
        else {
            return Ok(Self::mapped(device, Self::map(device, bytes, file)?, bytes));
        };
        let near = if bytes < LEAST_PLACED_BYTES { Vec::new() } else { cpus_near(context) };
        match abilities.pinning {
            Pinning::Allocated if file.is_some() => {
                Err(Error::Unsupported { what: "pinning memory that processes share" })
            }
            Pinning::Allocated => Self::allocate(device, bytes, &near),
            pinning => {
                let mut mapping = Self::map(device, bytes, file)?;
                mapping.populate(&near);
                Self::register(device, mapping, bytes, pinning)
            }
        }
        .map_err(name_size("host", bytes))
    }

    fn map(device: &Device, bytes: usize, file: Option<BorrowedFd<'_>>) -> Result<Mapping> {
        let mut mapping = device.map("cuMemHostRegister", bytes)?;
        file.into_iter().try_for_each(|file| mapping.share(file))?;
        // The host's own memory is not pinned, so a fork shares it at no cost.
        if !matches!(device.backend(), Backend::Host) {
            mapping.keep_from_children();
        }
        Ok(mapping)
    }

    fn mapped(device: &Device, mapping: Mapping, len: usize) -> Self {
        let start = Handle(mapping.start());
        let source = Source::Mapped { _mapping: mapping, parts: Vec::new() };
        Self { device: device.clone(), start, len, source }
    }

    fn register(device: &Device, mapping: Mapping, len: usize, pinning: Pinning) -> Result<Self> {
        let (context, bytes) = (device.context()?, mapping.bytes());
        let mut memory = Self::mapped(device, mapping, len);
        let address = memory.address();
        // A caller's own copies know nothing of seams, so what fits in one part gets none.
        let fits =
            matches!(pinning, Pinning::Registered { part_bytes } if bytes <= part_bytes.get());
        let wanted =
            if fits { vec![(0, bytes)] } else { pinning.pieces([address], bytes).collect() };
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        for (offset, bytes) in wanted {
            let part = address + offset as u64;
            // SAFETY: the range is in our mapping, and is unregistered before that is unmapped.
            let register = || unsafe { call!(cuMemHostRegister_v2(part as _, bytes, flags)) };
            // After a failure, dropping `memory` unregisters the parts so far.
            context.beside_capture(register)?;
            if let Source::Mapped { parts, .. } = &mut memory.source {
                parts.push(part);
            }
        }
        Ok(memory)
    }

    fn allocate(device: &Device, len: usize, near: &[usize]) -> Result<Self> {
        let (context, page) = (device.context()?, rustix::param::page_size());
        // The driver packs small allocations into shared pages, and promises no alignment.
        let bytes = len.max(1).checked_next_multiple_of(page).and_then(|b| b.checked_add(page));
        let bytes = bytes.ok_or(Error::OutOfMemory { what: "host", bytes: len })?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the call writes one address, of `bytes` bytes that nothing else uses.
        let allocate = || unsafe {
            let base = output(|out| call!(cuMemHostAlloc(out, bytes, flags)))?;
            base.cast::<u8>().write_bytes(0, bytes);
            Ok(base as u64)
        };
        let base = on_cpus(near, || context.beside_capture(allocate))?;
        let start = NonNull::new(base.next_multiple_of(page as u64) as *mut u8);
        let start = Handle(start.expect("an allocation is not at address zero"));
        Ok(Self { device: device.clone(), start, len, source: Source::Allocated(base) })
    }

    /// The first byte, for the host.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start.0
    }

    /// The first byte, for a device.
    pub fn address(&self) -> u64 {
        self.as_ptr().as_ptr() as u64
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that the memory was pinned through.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        self.device.before_free();
        let Ok(context) = self.device.context() else { return };
        // SAFETY: each call gives back what `new` took.
        let _ = context.beside_capture(|| unsafe {
            match &self.source {
                Source::Allocated(base) => call!(cuMemFreeHost(*base as _)),
                Source::Mapped { parts, .. } => {
                    parts.iter().for_each(|&part| _ = call!(cuMemHostUnregister(part as _)));
                    Ok(())
                }
            }
        });
    }
}

/// The CPUs that this thread may use on the GPU's own node. None where that is not known.
fn cpus_near(context: &Context) -> Vec<usize> {
    let numa = Numa::system();
    let node = context.pci_address().ok().and_then(|address| numa.node_of(&address));
    node.map(|node| numa.allowed_cpus(node)).unwrap_or_default()
}
