mod unchecked;
pub(crate) mod word;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::cuda::{Context, Handle, Keeper, call, output, sys};
use crate::device::{Backend, unique};
use crate::{Device, Error, Result};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// An ordered queue of work on one device. Clones are handles to the same queue.
///
/// Create one, or adopt your own, and pass it to the other Memra crates. Dropping it does not wait,
/// and its work goes on.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    id: StreamId,
    device: Device,
    raw: Handle<sys::CUstream>,
    /// Present when the stream is the caller's.
    keeper: Option<Keeper>,
    /// Present for the per-thread stream, whose handle means another stream on another thread.
    thread: Option<ThreadId>,
}

/// The identity of a stream. Adopting one CUDA stream twice gives the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(crate::DeviceId, u64);

impl Device {
    /// Creates a stream that does not synchronise with the legacy default stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with_priority(0)
    }

    /// Like [`stream`](Self::stream), with the highest priority: a hint, which preempts nothing.
    pub fn urgent_stream(&self) -> Result<Stream> {
        // Lower is more urgent, and the driver clamps to its range.
        self.stream_with_priority(i32::MIN)
    }

    fn stream_with_priority(&self, priority: i32) -> Result<Stream> {
        #[cfg(feature = "testing")]
        if let Backend::Simulated(simulator) = self.backend() {
            simulator.call("cuStreamCreate", self.id())?;
        }
        let Backend::Cuda(context) = self.backend() else {
            return Ok(Stream::new(self, unique(), std::ptr::null_mut(), None));
        };
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and each call writes one value.
        context.beside_capture(|| unsafe {
            let raw = output(|raw| call!(cuStreamCreateWithPriority(raw, flags, priority)))?;
            let id = output(|id| call!(cuStreamGetId(raw, id))).inspect_err(|_| {
                let _ = call!(cuStreamDestroy_v2(raw));
            })?;
            Ok(Stream::new(self, id, raw, None))
        })
    }
}

impl Stream {
    /// Adopts a `CUstream` of `device`'s context that the caller goes on owning.
    ///
    /// The default streams are accepted. Null is the legacy one, however the caller was compiled.
    /// The per-thread one, `CU_STREAM_PER_THREAD`, then works on this thread only.
    ///
    /// # Safety
    ///
    /// `stream` must be valid until this handle, its clones and the work queued through them are
    /// gone.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller keeps the stream alive.
        unsafe { Self::adopt(device, stream.cast(), Box::new(())) }
    }

    /// Adopts a cudarc stream, with its context, and keeps both alive.
    #[cfg(feature = "cudarc-0-19")]
    pub fn from_cudarc(stream: &Arc<cudarc::driver::CudaStream>) -> Result<Self> {
        let device = Device::from_cudarc(stream.context())?;
        // SAFETY: the clone keeps the stream alive.
        unsafe { Self::adopt(&device, stream.cu_stream(), Box::new(stream.clone())) }
    }

    unsafe fn adopt(device: &Device, raw: sys::CUstream, keeper: Keeper) -> Result<Self> {
        let context = device.context()?;
        // SAFETY: the caller vouches for the stream, and each call writes one value.
        context.with(|| unsafe {
            let owner = output(|owner| call!(cuStreamGetCtx(raw, owner)))?;
            if owner != context.raw() {
                device.check_owns("the stream", Device::from_raw_context(owner.cast())?.id())?;
            }
            let id = output(|id| call!(cuStreamGetId(raw, id)))?;
            Ok(Self::new(device, id, raw, Some(keeper)))
        })
    }

    fn new(device: &Device, id: u64, raw: sys::CUstream, keeper: Option<Keeper>) -> Self {
        Self(Arc::new(Inner {
            id: StreamId(device.id(), id),
            device: device.clone(),
            raw: Handle(raw),
            keeper,
            thread: (raw.addr() == PER_THREAD).then(|| thread::current().id()),
        }))
    }

    /// The stream's identity.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// The device that the stream's work runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The `CUstream`, valid for as long as this handle. `None` on the host.
    pub fn raw(&self) -> Option<*mut c_void> {
        self.device().is_cuda().then_some(self.0.raw.0.cast())
    }

    /// Blocks until everything queued so far has run.
    pub fn synchronize(&self) -> Result<()> {
        match self.device().backend() {
            Backend::Host => Ok(()),
            #[cfg(feature = "testing")]
            Backend::Simulated(simulator) => simulator.finish(simulator.mark(self.id())),
            Backend::Cuda(_) => {
                let (context, raw) = self.cuda()?;
                // SAFETY: the stream is alive.
                context.beside_capture(|| unsafe { call!(cuStreamSynchronize(raw)) })
            }
        }
    }

    /// Makes driver calls that queue work on this stream, in its context.
    pub(crate) fn enqueue<T>(&self, calls: impl FnOnce(sys::CUstream) -> Result<T>) -> Result<T> {
        let (context, raw) = self.cuda()?;
        context.with(|| calls(raw))
    }

    fn cuda(&self) -> Result<(&Context, sys::CUstream)> {
        if self.0.thread.is_some_and(|owner| owner != thread::current().id()) {
            return Err(Error::WrongThread);
        }
        Ok((self.device().context()?, self.0.raw.0))
    }
}

impl StreamId {
    /// The device that the stream belongs to.
    pub fn device(self) -> crate::DeviceId {
        self.0
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        #[cfg(feature = "testing")]
        if let (Backend::Simulated(simulator), None) = (self.device.backend(), &self.keeper) {
            simulator.close(self.id);
        }
        if let (Backend::Cuda(context), None) = (self.device.backend(), &self.keeper) {
            // SAFETY: the stream is ours. The driver lets its queued work finish first.
            let _ = context.beside_capture(|| unsafe { call!(cuStreamDestroy_v2(self.raw.0)) });
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.0.id.1, self.0.id.0)
    }
}

/// Lets one stream stand where a stream for each of several devices is accepted.
impl AsRef<[Stream]> for Stream {
    fn as_ref(&self) -> &[Stream] {
        std::slice::from_ref(self)
    }
}
