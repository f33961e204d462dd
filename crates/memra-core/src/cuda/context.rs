use std::ffi::{CStr, c_char, c_int, c_uint};

use super::{Handle, Keeper, call, cards, check, initialize, output, sys, versioned};
use crate::{Error, Result};

/// A CUDA context, and what must happen when the last user lets go of it.
pub(crate) struct Context {
    raw: Handle<sys::CUcontext>,
    pub(crate) card: sys::CUdevice,
    release: Release,
}

enum Release {
    Primary,
    Destroy,
    Adopted { _keeper: Keeper },
}

impl Context {
    pub(crate) fn primary(ordinal: usize) -> Result<Self> {
        let card = card(ordinal)?;
        // SAFETY: the driver is initialised and `card` is one of its devices.
        let raw = Handle(unsafe { output(|raw| call!(cuDevicePrimaryCtxRetain(raw, card)))? });
        let release = Release::Primary;
        Ok(Self { raw, card, release })
    }

    pub(crate) fn isolated(ordinal: usize) -> Result<Self> {
        type Create =
            unsafe extern "C" fn(*mut sys::CUcontext, c_uint, sys::CUdevice) -> sys::CUresult;
        let card = card(ordinal)?;
        // SAFETY: `Create` is the signature from CUDA 3.2 to 11.3. The new context is pushed on
        // this thread, and popping it puts the caller's back.
        let raw = Handle(unsafe {
            let create: Create = versioned(c"cuCtxCreate", 11_000)?;
            output(|raw| check("cuCtxCreate", create(raw, 0, card)))?;
            output(|raw| call!(cuCtxPopCurrent_v2(raw)))?
        });
        let release = Release::Destroy;
        Ok(Self { raw, card, release })
    }

    /// # Safety
    ///
    /// `raw` must be a context that lives at least as long as `keeper`.
    pub(crate) unsafe fn adopt(raw: sys::CUcontext, keeper: Keeper) -> Result<Self> {
        initialize()?;
        let mut context =
            Self { raw: Handle(raw), card: 0, release: Release::Adopted { _keeper: keeper } };
        // SAFETY: the call writes one integer.
        context.card = context.with(|| unsafe { output(|card| call!(cuCtxGetDevice(card))) })?;
        Ok(context)
    }

    pub(crate) fn raw(&self) -> sys::CUcontext {
        self.raw.0
    }

    /// The driver's id for the context, which no other context of this process ever has.
    pub(crate) fn id(&self) -> Result<u64> {
        // SAFETY: the context is alive, and the call writes one integer.
        unsafe { output(|id| call!(cuCtxGetId(self.raw(), id))) }
    }

    pub(crate) fn attribute(&self, attribute: sys::DeviceAttribute) -> Result<u32> {
        super::attribute(self.card, attribute)
    }

    pub(crate) fn card_name(&self) -> Result<String> {
        // SAFETY: the driver writes at most `room` bytes.
        text(|out, room| unsafe { call!(cuDeviceGetName(out, room, self.card)) })
    }

    /// The card's address on the bus, in lower case as `/sys` has it.
    pub(crate) fn pci_address(&self) -> Result<String> {
        // SAFETY: the driver writes at most `room` bytes.
        let ask = |out, room| unsafe { call!(cuDeviceGetPCIBusId(out, room, self.card)) };
        Ok(text(ask)?.to_ascii_lowercase())
    }

    /// Makes this the thread's context until the guard is dropped.
    pub(crate) fn enter(&self) -> Result<Current> {
        // SAFETY: the context is alive, and the first call writes one handle.
        unsafe {
            let previous = output(|previous| call!(cuCtxGetCurrent(previous)))?;
            if previous != self.raw() {
                call!(cuCtxSetCurrent(self.raw()))?;
            }
            Ok(Current { previous })
        }
    }

    /// Runs driver calls in this context, then puts the caller's back.
    pub(crate) fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        calls()
    }

    /// Like [`with`](Self::with), for calls that allocate, free, query or wait. By default CUDA
    /// answers those by invalidating any graph capture under way, even on another thread.
    pub(crate) fn beside_capture<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps `mode` with this thread's.
        let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        self.with(|| {
            exchange()?;
            let result = calls();
            // Failing to restore the mode must not lose an allocation that `calls` made.
            let _ = exchange();
            result
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference that the constructor took.
        let _ = unsafe {
            match self.release {
                Release::Primary => call!(cuDevicePrimaryCtxRelease_v2(self.card)),
                Release::Destroy => call!(cuCtxDestroy_v2(self.raw())),
                Release::Adopted { .. } => Ok(()),
            }
        };
    }
}

/// Puts the thread's earlier context back on drop.
#[derive(Debug)]
pub(crate) struct Current {
    previous: sys::CUcontext,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: `previous` was current on this thread, or is null, which unbinds.
        let _ = unsafe { call!(cuCtxSetCurrent(self.previous)) };
    }
}

fn card(ordinal: usize) -> Result<sys::CUdevice> {
    let cards = cards()?;
    cards.get(ordinal).copied().ok_or(Error::NoSuchDevice { ordinal, count: cards.len() })
}

/// The string that `fill` writes to a buffer, given the buffer's room.
fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), 255)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}
