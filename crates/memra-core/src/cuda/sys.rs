//! cudarc's bindings, and our own for what they lack when they are built for CUDA 11.
//!
//! cudarc compiles the bindings of whichever toolkit is on `PATH`, though Memra uses only the
//! driver. The items here hide cudarc's of the same names, so every toolkit gives the same code.
//! They follow `cuda.h` of CUDA 12.4, and of 12.8 for batches of copies.

#![allow(non_snake_case, reason = "the names are those of cuda.h")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub(crate) use cudarc::driver::sys::*;

/// Declares driver functions that are looked up on first use.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(clippy::too_many_arguments, reason = "they are those of cuda.h")]
        pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: the signature is the header's, and the caller vouches for the arguments.
            unsafe {
                let find = || Some(*super::library().ok()?.get(stringify!($name)).ok()?);
                match FUNCTION.get_or_init(find) {
                    Some(function) => function($($argument),*),
                    None => CUresult::CUDA_ERROR_NOT_SUPPORTED,
                }
            }
        }
    )*};
}

functions! {
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuDeviceGetAttribute(value: *mut c_int, attribute: DeviceAttribute, card: CUdevice);
    cuFuncSetAttribute(kernel: CUfunction, attribute: FunctionAttribute, value: c_int);
    cuGetProcAddress_v2(
        name: *const c_char, address: *mut *mut c_void, version: c_int, flags: u64,
        status: *mut c_uint
    );
    cuGraphAddKernelNode_v2(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: *const KernelNode
    );
    cuLaunchKernelEx(
        config: *const LaunchConfig, kernel: CUfunction, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );
    cuMemcpyBatchAsync(
        to: *const u64, from: *const u64, bytes: *const usize, count: usize,
        attributes: *const CopyAttributes, first_copies: *const usize, attribute_count: usize,
        failed: *mut usize, stream: CUstream
    );
    cuOccupancyMaxPotentialClusterSize(
        size: *mut c_int, kernel: CUfunction, config: *const LaunchConfig
    );
    cuStreamWriteValue64_v2(stream: CUstream, address: u64, value: u64, flags: c_uint);
}

/// The values of `CUdevice_attribute` that Memra asks about.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum DeviceAttribute {
    MultiprocessorCount = 16,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    CanUseHostPointerForRegisteredMem = 91,
    HostRegisterSupported = 99,
    CanUse64BitStreamMemOps = 122,
}

/// The value of `CUfunction_attribute` that Memra sets.
#[repr(u32)]
pub(crate) enum FunctionAttribute {
    NonPortableClusterSizeAllowed = 14,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub(crate) struct CopyAttributes {
    source_order: c_uint,
    location_hints: [c_int; 4],
    flags: c_uint,
}

impl CopyAttributes {
    /// `CU_MEMCPY_SRC_ACCESS_ORDER_STREAM` and `CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE`.
    pub(crate) const BESIDE_COMPUTE: Self =
        Self { source_order: 1, location_hints: [0; 4], flags: 1 };
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub(crate) grid: [c_uint; 3],
    pub(crate) block: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) stream: CUstream,
    pub(crate) attributes: *mut LaunchAttribute,
    pub(crate) attribute_count: c_uint,
}

/// `CUlaunchAttribute`: an id, and a union of 64 bytes.
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION`.
    pub(crate) fn cluster(blocks: c_uint) -> Self {
        Self::new(4, &[blocks, 1, 1])
    }

    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
    pub(crate) fn early_start() -> Self {
        Self::new(6, &[1])
    }

    fn new(id: c_uint, fields: &[c_uint]) -> Self {
        let mut value = [0; 16];
        value[..fields.len()].copy_from_slice(fields);
        Self { id, padding: 0, value }
    }
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) kernel: CUfunction,
    pub(crate) grid: [c_uint; 3],
    pub(crate) block: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) arguments: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`, which stay null.
    pub(crate) unused: [*mut c_void; 3],
}

// The sizes that a C compiler gives the header's types.
const _: () = assert!(
    size_of::<CopyAttributes>() == 24
        && size_of::<LaunchConfig>() == 56
        && size_of::<LaunchAttribute>() == 72
        && size_of::<KernelNode>() == 72
);
