pub(crate) mod prepared;

use std::ffi::{CStr, CString};
use std::sync::Arc;

use bytemuck::Pod;

use crate::cuda::{Handle, call, output, sys};
use crate::{Device, Error, Result, Stream};

/// The PTX of one set of kernels, built for each supported architecture.
#[derive(Clone, Copy, Debug)]
pub struct Ptx<'a> {
    sm_80: &'a str,
    sm_90: Option<&'a str>,
}

impl<'a> Ptx<'a> {
    /// Kernels that run on sm_80 and later.
    pub const fn new(sm_80: &'a str) -> Self {
        Self { sm_80, sm_90: None }
    }

    /// Adds the build to prefer on sm_90 and later.
    #[must_use]
    pub const fn with_sm_90(mut self, sm_90: &'a str) -> Self {
        self.sm_90 = Some(sm_90);
        self
    }
}

/// Kernels loaded into one CUDA context.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    device: Device,
    raw: Handle<sys::CUmodule>,
}

impl Module {
    /// Loads the build that suits [`Device::architecture`]. The driver compiles it on first use,
    /// which can take seconds, and caches the result on disk.
    pub fn load(device: &Device, ptx: Ptx<'_>) -> Result<Self> {
        let text = match device.architecture()? {
            90.. => ptx.sm_90.unwrap_or(ptx.sm_80),
            80.. => ptx.sm_80,
            _ => {
                return Err(Error::Unsupported { what: "kernels built for sm_80" });
            }
        };
        let text =
            CString::new(text).map_err(|_| Error::Unsupported { what: "PTX with a NUL byte" })?;
        // SAFETY: the text ends in NUL, and the call writes one handle.
        let load = || unsafe { output(|raw| call!(cuModuleLoadData(raw, text.as_ptr().cast()))) };
        let raw = Handle(device.context()?.beside_capture(load)?);
        Ok(Self(Arc::new(Loaded { device: device.clone(), raw })))
    }

    /// Finds an `extern "C"` kernel by name.
    pub fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let module = self.0.raw.0;
        // SAFETY: the module is alive, and the call writes one handle.
        let find =
            || unsafe { output(|raw| call!(cuModuleGetFunction(raw, module, name.as_ptr()))) };
        let raw = Handle(self.0.device.context()?.beside_capture(find)?);
        Ok(Kernel { module: self.clone(), raw })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Ok(context) = self.device.context() {
            // SAFETY: the module is ours, and no kernel handle refers to it.
            let _ = context.beside_capture(|| unsafe { call!(cuModuleUnload(self.raw.0)) });
        }
    }
}

/// One kernel of a [`Module`], which it keeps loaded.
#[derive(Clone, Debug)]
pub struct Kernel {
    module: Module,
    raw: Handle<sys::CUfunction>,
}

impl Kernel {
    /// Asks for clusters beyond the portable 8 blocks, and returns the largest that the card can
    /// run with `shape`'s threads and shared memory. Needs sm_90.
    pub fn allow_large_clusters(&self, shape: Launch) -> Result<u32> {
        let large = sys::FunctionAttribute::NonPortableClusterSizeAllowed;
        let config = shape.config(std::ptr::null_mut(), &mut []);
        // SAFETY: the kernel is alive, and the second call writes one number.
        let largest = self.module.0.device.context()?.with(|| unsafe {
            call!(cuFuncSetAttribute(self.raw.0, large, 1))?;
            output(|out| call!(cuOccupancyMaxPotentialClusterSize(out, self.raw.0, &config)))
        })?;
        Ok(largest as u32)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    cluster: u32,
    early: bool,
}

impl Launch {
    /// `blocks` blocks of `threads` threads.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, cluster: 1, early: false }
    }

    /// Gives each block this much dynamic shared memory.
    #[must_use]
    pub const fn shared_bytes(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Groups the blocks in clusters of this size. More than 1 needs sm_90.
    #[must_use]
    pub const fn cluster(mut self, blocks: u32) -> Self {
        self.cluster = blocks;
        self
    }

    /// Lets the kernel start while the one before it on the stream drains. Needs sm_90, and a
    /// kernel that runs `griddepcontrol.wait` before it touches global memory.
    #[must_use]
    pub const fn early(mut self, early: bool) -> Self {
        self.early = early;
        self
    }

    fn config(self, stream: sys::CUstream, with: &mut [sys::LaunchAttribute]) -> sys::LaunchConfig {
        sys::LaunchConfig {
            grid: [self.blocks, 1, 1],
            block: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            stream,
            attributes: with.as_mut_ptr(),
            attribute_count: with.len() as u32,
        }
    }
}

impl Stream {
    /// Queues a kernel that takes one argument, by value.
    ///
    /// # Safety
    ///
    /// `A` must have the layout of the kernel's argument. The kernel, and the memory that it
    /// touches, must stay valid and free of races until it has run.
    #[doc(hidden)]
    pub unsafe fn launch<A: Pod>(
        &self,
        kernel: &Kernel,
        shape: Launch,
        argument: &A,
    ) -> Result<()> {
        self.device().check_owns("the kernel", kernel.module.0.device.id())?;
        let mut attributes =
            [sys::LaunchAttribute::cluster(shape.cluster), sys::LaunchAttribute::early_start()];
        let wanted = usize::from(shape.cluster <= 1)..1 + usize::from(shape.early);
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
        self.enqueue(|stream| {
            let config = shape.config(stream, &mut attributes[wanted]);
            let no_extra = std::ptr::null_mut();
            // SAFETY: the driver copies the argument now, and the caller vouches for the rest.
            unsafe {
                call!(cuLaunchKernelEx(&config, kernel.raw.0, arguments.as_mut_ptr(), no_extra))
            }
        })
    }
}
