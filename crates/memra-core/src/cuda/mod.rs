//! The CUDA driver: loading it, and turning its status codes into errors.
//!
//! Only symbols that every driver from 12.4 on exports are called directly, because cudarc panics
//! on a missing one.

mod context;
pub(crate) mod sys;

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};

pub(crate) use context::{Context, Current};

use crate::{Error, Result};

const OLDEST_DRIVER: (u32, u32) = (12, 4);

/// Calls a driver function and names it in the error.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($name), $crate::cuda::sys::$name($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(call: &'static str, status: sys::CUresult) -> Result<()> {
    match status as u32 {
        0 => Ok(()),
        code => Err(Error::Driver { call, code }),
    }
}

/// Returns what a driver call writes through its output pointer.
///
/// # Safety
///
/// `call` must write a valid `T` whenever it succeeds.
pub(crate) unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the call succeeded, so it wrote the value.
    Ok(unsafe { value.assume_init() })
}

/// The driver's library. It starts threads of its own, so it is never unloaded.
fn library() -> Result<ManuallyDrop<libloading::Library>> {
    // SAFETY: the driver's load-time initialisers have no preconditions.
    let library = unsafe { libloading::Library::new("libcuda.so.1") };
    library.map(ManuallyDrop::new).map_err(|_| Error::CudaUnavailable {
        reason: "the NVIDIA driver's libcuda.so.1 could not be loaded".to_owned(),
    })
}

/// The newest version of CUDA that the driver supports. It needs no GPU.
pub(crate) fn driver_version() -> Result<(u32, u32)> {
    // cudarc panics when the library is missing, so find out first.
    library()?;
    // SAFETY: the library is present, and the call writes one integer.
    let version = unsafe { output(|version| call!(cuDriverGetVersion(version)))? } as u32;
    Ok((version / 1000, version % 1000 / 10))
}

/// Loads and initialises the driver, and counts its devices.
pub(crate) fn initialize() -> Result<usize> {
    let unavailable = |reason: String| Error::CudaUnavailable { reason };
    library()?;
    // SAFETY: the library is present.
    unsafe { call!(cuInit(0)) }.map_err(|error| unavailable(error.to_string()))?;
    let (major, minor) = driver_version()?;
    if (major, minor) < OLDEST_DRIVER {
        return Err(unavailable(format!(
            "the driver supports CUDA {major}.{minor}, and 12.4 (driver 550) is needed"
        )));
    }
    // SAFETY: the driver is initialised, and the call writes one integer.
    Ok(unsafe { output(|count| call!(cuDeviceGetCount(count)))? } as usize)
}

/// Every card that the process sees, by ordinal.
pub(crate) fn cards() -> Result<Vec<sys::CUdevice>> {
    // SAFETY: the ordinal is in range, and the call writes one integer.
    let card = |ordinal| unsafe { output(|card| call!(cuDeviceGet(card, ordinal as i32))) };
    (0..initialize()?).map(card).collect()
}

pub(crate) fn attribute(card: sys::CUdevice, attribute: sys::DeviceAttribute) -> Result<u32> {
    // SAFETY: the call writes one integer.
    Ok(unsafe { output(|out| call!(cuDeviceGetAttribute(out, attribute, card)))? } as u32)
}

/// Looks up a function whose signature differs between toolkits, as it was in `version`.
///
/// # Safety
///
/// The driver must be initialised, and `F` must be that version's function pointer type.
pub(crate) unsafe fn versioned<F: Copy>(name: &CStr, version: i32) -> Result<F> {
    let no_status = std::ptr::null_mut();
    // SAFETY: the call writes one pointer, and the caller vouches for its type.
    unsafe {
        let address: *mut c_void =
            output(|out| call!(cuGetProcAddress_v2(name.as_ptr(), out, version, 0, no_status)))?;
        if address.is_null() {
            let reason = format!("the driver lacks {}", name.to_string_lossy());
            return Err(Error::CudaUnavailable { reason });
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

/// A driver handle that may be shared between threads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle<T>(pub(crate) T);

// SAFETY: handles are opaque, and the driver API is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Whatever keeps a handle that was adopted from the caller alive.
pub(crate) type Keeper = Box<dyn Send + Sync>;
