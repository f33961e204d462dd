use crate::DeviceId;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver library is missing or too old, or sees no GPU.
    #[error("CUDA is not available: {reason}")]
    CudaUnavailable {
        /// What is missing.
        reason: String,
    },
    /// The ordinal names no GPU.
    #[error("there is no cuda:{ordinal}: this machine has {count} CUDA device(s)")]
    NoSuchDevice {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs the driver sees.
        count: usize,
    },
    /// A driver call returned a failure.
    #[error("{call} failed with {} ({code})", status_name(*.code))]
    Driver {
        /// The driver function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
    },
    /// An allocation was refused.
    #[error("cannot allocate {bytes} bytes of {what} memory")]
    OutOfMemory {
        /// `"device"` or `"host"`.
        what: &'static str,
        /// The size asked for.
        bytes: usize,
    },
    /// A stream, kernel or graph belongs to another device or context.
    #[error("{what} belongs to {actual}, not to {expected}")]
    WrongDevice {
        /// What was passed.
        what: &'static str,
        /// The device that the operation is for.
        expected: DeviceId,
        /// The device of what was passed.
        actual: DeviceId,
    },
    /// CUDA's per-thread stream was used away from the thread that adopted it.
    #[error("the per-thread stream was adopted on another thread, where it is a different stream")]
    WrongThread,
    /// The stream is being captured into a graph, which cannot hold this call. Nothing was queued.
    #[error("cannot {operation} on a stream that is being captured")]
    Capturing {
        /// What was tried.
        operation: &'static str,
    },
    /// This device cannot do what was asked.
    #[error("this device does not support {what}")]
    Unsupported {
        /// What was asked.
        what: &'static str,
    },
}

/// What a caller can do about an error. Every Memra error has a `kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A resource is short now. The same call may succeed later.
    TryLater,
    /// The arguments are wrong. The same call will fail again.
    Invalid,
    /// Data failed its check and was not accepted.
    Corrupt,
    /// The device faulted. Nothing more will run in its context.
    DeviceLost,
    /// This machine lacks what the call needs.
    Unavailable,
}

/// Converts the errors of the crates below into the `Error` in scope, so that a device's error is
/// always its `Device` variant, whichever crate met it.
#[doc(hidden)]
#[macro_export]
macro_rules! errors_from_below {
    ($($($module:ident)::+ => $variant:ident),*) => {$(
        impl From<$($module)::+::Error> for Error {
            fn from(error: $($module)::+::Error) -> Self {
                match error {
                    $($module)::+::Error::Device(error) => Self::Device(error),
                    other => Self::$variant(other),
                }
            }
        }
    )*};
}

impl Error {
    /// What a caller can do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::CudaUnavailable { .. } | Self::Unsupported { .. } => ErrorKind::Unavailable,
            Self::OutOfMemory { .. } => ErrorKind::TryLater,
            Self::NoSuchDevice { .. }
            | Self::WrongDevice { .. }
            | Self::WrongThread
            | Self::Capturing { .. } => ErrorKind::Invalid,
            Self::Driver { code, .. } => status(*code).map_or(ErrorKind::Invalid, |(_, kind)| kind),
        }
    }
}

fn status_name(code: u32) -> &'static str {
    status(code).map_or("a CUDA error", |(name, _)| name)
}

/// Names from `cuda.h`. The driver could name them, but an error must print where there is none.
fn status(code: u32) -> Option<(&'static str, ErrorKind)> {
    use ErrorKind::{DeviceLost, Invalid, TryLater, Unavailable};
    Some(match code {
        1 => ("CUDA_ERROR_INVALID_VALUE", Invalid),
        2 => ("CUDA_ERROR_OUT_OF_MEMORY", TryLater),
        3 => ("CUDA_ERROR_NOT_INITIALIZED", Unavailable),
        4 => ("CUDA_ERROR_DEINITIALIZED", DeviceLost),
        34 => ("CUDA_ERROR_STUB_LIBRARY", Unavailable),
        36 => ("CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER", Unavailable),
        46 => ("CUDA_ERROR_DEVICE_UNAVAILABLE", Unavailable),
        100 => ("CUDA_ERROR_NO_DEVICE", Unavailable),
        102 => ("CUDA_ERROR_DEVICE_NOT_LICENSED", Unavailable),
        201 => ("CUDA_ERROR_INVALID_CONTEXT", Invalid),
        209 => ("CUDA_ERROR_NO_BINARY_FOR_GPU", Unavailable),
        214 => ("CUDA_ERROR_ECC_UNCORRECTABLE", DeviceLost),
        217 => ("CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", Unavailable),
        218 => ("CUDA_ERROR_INVALID_PTX", Invalid),
        220 => ("CUDA_ERROR_NVLINK_UNCORRECTABLE", DeviceLost),
        221 => ("CUDA_ERROR_JIT_COMPILER_NOT_FOUND", Unavailable),
        222 => ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", Unavailable),
        223 => ("CUDA_ERROR_JIT_COMPILATION_DISABLED", Unavailable),
        226 => ("CUDA_ERROR_CONTAINED", DeviceLost),
        304 => ("CUDA_ERROR_OPERATING_SYSTEM", Unavailable),
        400 => ("CUDA_ERROR_INVALID_HANDLE", Invalid),
        500 => ("CUDA_ERROR_NOT_FOUND", Invalid),
        600 => ("CUDA_ERROR_NOT_READY", TryLater),
        700 => ("CUDA_ERROR_ILLEGAL_ADDRESS", DeviceLost),
        701 => ("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", Invalid),
        702 => ("CUDA_ERROR_LAUNCH_TIMEOUT", DeviceLost),
        709 => ("CUDA_ERROR_CONTEXT_IS_DESTROYED", DeviceLost),
        710 => ("CUDA_ERROR_ASSERT", DeviceLost),
        711 => ("CUDA_ERROR_TOO_MANY_PEERS", Unavailable),
        714 => ("CUDA_ERROR_HARDWARE_STACK_ERROR", DeviceLost),
        715 => ("CUDA_ERROR_ILLEGAL_INSTRUCTION", DeviceLost),
        716 => ("CUDA_ERROR_MISALIGNED_ADDRESS", DeviceLost),
        717 => ("CUDA_ERROR_INVALID_ADDRESS_SPACE", DeviceLost),
        718 => ("CUDA_ERROR_INVALID_PC", DeviceLost),
        719 => ("CUDA_ERROR_LAUNCH_FAILED", DeviceLost),
        721 => ("CUDA_ERROR_TENSOR_MEMORY_LEAK", DeviceLost),
        800 => ("CUDA_ERROR_NOT_PERMITTED", Unavailable),
        801 => ("CUDA_ERROR_NOT_SUPPORTED", Unavailable),
        802 => ("CUDA_ERROR_SYSTEM_NOT_READY", Unavailable),
        803 => ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", Unavailable),
        804 => ("CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE", Unavailable),
        805 => ("CUDA_ERROR_MPS_CONNECTION_FAILED", Unavailable),
        806 => ("CUDA_ERROR_MPS_RPC_FAILURE", Unavailable),
        807 => ("CUDA_ERROR_MPS_SERVER_NOT_READY", Unavailable),
        808 => ("CUDA_ERROR_MPS_MAX_CLIENTS_REACHED", Unavailable),
        809 => ("CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED", Unavailable),
        810 => ("CUDA_ERROR_MPS_CLIENT_TERMINATED", DeviceLost),
        900 => ("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", Invalid),
        901 => ("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", Invalid),
        906 => ("CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", Invalid),
        907 => ("CUDA_ERROR_CAPTURED_EVENT", Invalid),
        911 => ("CUDA_ERROR_EXTERNAL_DEVICE", DeviceLost),
        912 => ("CUDA_ERROR_INVALID_CLUSTER_SIZE", Invalid),
        999 => ("CUDA_ERROR_UNKNOWN", DeviceLost),
        _ => return None,
    })
}
