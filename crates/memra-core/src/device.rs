use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::cuda::sys::DeviceAttribute as Attribute;
use crate::cuda::{self, Context, Current, call, output};
use crate::event::EventPool;
use crate::stream::word::WordKernel;
use crate::{Abilities, Error, Result};

/// A place where memory lives and work runs: a CUDA context, or the host.
///
/// Clones are handles to the same device. Two handles are equal when their [`id`](Self::id)s are,
/// however each was made. On the host, work runs at once, on the thread that queues it.
#[derive(Clone)]
pub struct Device {
    inner: Arc<Inner>,
    baseline_kernels: bool,
}

struct Inner {
    id: DeviceId,
    backend: Backend,
    events: EventPool,
    /// Present on CUDA.
    abilities: Option<Abilities>,
    /// Present where streams cannot write words. A card too old for it fails only when it is used.
    word_kernel: Option<Result<WordKernel>>,
}

pub(crate) enum Backend {
    Host,
    #[cfg(feature = "testing")]
    Simulated(crate::testing::Simulator),
    Cuda(Arc<Context>),
}

impl Device {
    /// The host, whose memory is ordinary memory. Its id is [`DeviceId::CPU`].
    pub fn cpu() -> Self {
        Self::new(DeviceId::CPU, Backend::Host)
    }

    /// A host device with an id of its own, to stand for one of several stages or ranks.
    pub fn separate_cpu() -> Self {
        Self::new(DeviceId::separate_cpu(), Backend::Host)
    }

    /// The primary context of a GPU: the one that the CUDA runtime, PyTorch and cudarc use.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::from_context(Context::primary(ordinal)?)
    }

    /// A new context on a GPU. It counts as another device, and time-slices with the card's others.
    pub fn cuda_isolated(ordinal: usize) -> Result<Self> {
        Self::from_context(Context::isolated(ordinal)?)
    }

    /// How many GPUs the driver sees.
    pub fn cuda_count() -> Result<usize> {
        cuda::initialize()
    }

    /// Adopts a `CUcontext` that the caller goes on owning.
    ///
    /// # Safety
    ///
    /// `context` must be valid until this device, and everything made from it, has been dropped.
    pub unsafe fn from_raw_context(context: *mut c_void) -> Result<Self> {
        // SAFETY: the caller keeps the context alive.
        Self::from_context(unsafe { Context::adopt(context.cast(), Box::new(()))? })
    }

    /// Adopts a cudarc context and keeps it alive. Its settings are left alone.
    #[cfg(feature = "cudarc-0-19")]
    pub fn from_cudarc(context: &Arc<cudarc::driver::CudaContext>) -> Result<Self> {
        // SAFETY: the clone keeps the context alive.
        Self::from_context(unsafe { Context::adopt(context.cu_ctx(), Box::new(context.clone()))? })
    }

    fn from_context(context: Context) -> Result<Self> {
        let id = DeviceId(Id::Cuda { ordinal: context.card as u32, context: context.id()? });
        let abilities = Abilities::of(&context)?;
        Ok(Self::with_context(id, Arc::new(context), abilities))
    }

    fn with_context(id: DeviceId, context: Arc<Context>, abilities: Abilities) -> Self {
        // Loading a kernel can wait for the device, so it is not left until the first word. The
        // kernel holds a handle of its own, since holding this one would make a cycle.
        let load = || WordKernel::load(&Self::new(id, Backend::Cuda(context.clone())));
        let word_kernel = (!abilities.stream_writes).then(load);
        let (backend, events) = (Backend::Cuda(context), EventPool::default());
        let inner = Inner { id, backend, events, abilities: Some(abilities), word_kernel };
        Self { inner: Arc::new(inner), baseline_kernels: false }
    }

    pub(crate) fn new(id: DeviceId, backend: Backend) -> Self {
        let events = EventPool::default();
        let inner = Inner { id, backend, events, abilities: None, word_kernel: None };
        Self { inner: Arc::new(inner), baseline_kernels: false }
    }

    /// How this machine pins memory and writes words. `None` on the host.
    #[doc(hidden)]
    pub fn abilities(&self) -> Option<Abilities> {
        self.inner.abilities
    }

    /// The same CUDA context, but acting as on another machine, so that this one can test it.
    #[cfg(feature = "testing")]
    pub(crate) fn with_abilities(&self, abilities: Abilities) -> Result<Self> {
        Ok(Self::with_context(self.id(), self.context()?.clone(), abilities))
    }

    /// The same device, but loading the sm_80 build of every kernel, so that a newer card can
    /// test it.
    #[must_use]
    #[doc(hidden)]
    pub fn with_baseline_kernels(mut self) -> Self {
        self.baseline_kernels = true;
        self
    }

    /// The device's identity.
    pub fn id(&self) -> DeviceId {
        self.inner.id
    }

    /// Whether this is a CUDA context.
    pub fn is_cuda(&self) -> bool {
        self.cuda_ordinal().is_some()
    }

    /// Which GPU this context is on.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.id().cuda_ordinal()
    }

    /// The `CUcontext`, valid for as long as this handle. `None` on the host.
    pub fn raw_context(&self) -> Option<*mut c_void> {
        self.context().ok().map(|context| context.raw().cast())
    }

    /// The card's product name, or `cpu`.
    pub fn name(&self) -> Result<String> {
        match self.backend() {
            Backend::Cuda(context) => context.card_name(),
            _ => Ok("cpu".to_owned()),
        }
    }

    /// The compute capability that kernels are chosen for, as in `90` for sm_90.
    #[doc(hidden)]
    pub fn architecture(&self) -> Result<u32> {
        let context = self.context()?;
        let major = context.attribute(Attribute::ComputeCapabilityMajor)?;
        let minor = context.attribute(Attribute::ComputeCapabilityMinor)?;
        let newest = if self.baseline_kernels { 80 } else { u32::MAX };
        Ok(newest.min(major * 10 + minor))
    }

    /// How many streaming multiprocessors the card has.
    #[doc(hidden)]
    pub fn multiprocessors(&self) -> Result<u32> {
        self.context()?.attribute(Attribute::MultiprocessorCount)
    }

    /// Makes this device's context the thread's current one until the guard is dropped.
    ///
    /// Memra's own calls never need this. It is for code that calls CUDA itself.
    pub fn bind(&self) -> Result<Bound<'_>> {
        let current = self.context().ok().map(|context| context.enter());
        Ok(Bound { _current: current.transpose()?, _device: PhantomData })
    }

    /// Blocks until everything queued on the device has run. CUDA forbids this while any of the
    /// context's streams is being captured; prefer an [`Event`](crate::Event).
    pub fn synchronize(&self) -> Result<()> {
        match self.backend() {
            Backend::Host => Ok(()),
            #[cfg(feature = "testing")]
            Backend::Simulated(simulator) => simulator.drain_device(self.id()),
            // SAFETY: the context is current.
            Backend::Cuda(context) => context.with(|| unsafe { call!(cuCtxSynchronize()) }),
        }
    }

    /// Whether the driver claims that this device can address `peer`'s memory directly.
    pub fn can_access_peer(&self, peer: &Self) -> Result<bool> {
        match (self.backend(), peer.backend()) {
            _ if self == peer => Ok(true),
            (Backend::Cuda(ours), Backend::Cuda(theirs)) => {
                // SAFETY: the call writes one integer.
                let answer = unsafe {
                    output(|out| call!(cuDeviceCanAccessPeer(out, ours.card, theirs.card)))?
                };
                Ok(answer != 0)
            }
            _ => Ok(!self.is_cuda() && !peer.is_cuda()),
        }
    }

    /// Lets this device address `peer`'s memory. Granting it twice is not an error.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        const ALREADY_ENABLED: u32 = 704;
        if self == peer || !self.is_cuda() && !peer.is_cuda() {
            return Ok(());
        }
        let (ours, theirs) = (self.context()?, peer.context()?);
        // SAFETY: both contexts are alive.
        match ours.beside_capture(|| unsafe { call!(cuCtxEnablePeerAccess(theirs.raw(), 0)) }) {
            Err(Error::Driver { code: ALREADY_ENABLED, .. }) => Ok(()),
            result => result,
        }
    }

    /// Refuses `what`, which belongs to `actual`, unless that is this device.
    #[doc(hidden)]
    pub fn check_owns(&self, what: &'static str, actual: DeviceId) -> Result<()> {
        let expected = self.id();
        if expected == actual {
            return Ok(());
        }
        Err(Error::WrongDevice { what, expected, actual })
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.inner.backend
    }

    pub(crate) fn events(&self) -> &EventPool {
        &self.inner.events
    }

    pub(crate) fn word_kernel(&self) -> Result<Option<&WordKernel>> {
        let loaded = self.inner.word_kernel.as_ref();
        loaded.map(|kernel| kernel.as_ref().map_err(Error::clone)).transpose()
    }

    pub(crate) fn context(&self) -> Result<&Arc<Context>> {
        match self.backend() {
            Backend::Cuda(context) => Ok(context),
            _ => Err(Error::Unsupported { what: "CUDA calls" }),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.id())
    }
}

/// Keeps a device's context current on this thread. See [`Device::bind`].
#[derive(Debug)]
#[must_use = "the context is unbound when the guard is dropped"]
pub struct Bound<'a> {
    _current: Option<Current>,
    _device: PhantomData<&'a Device>,
}

/// The identity of a device. Two contexts on one card differ, and an id is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(Id);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Id {
    Cpu(u64),
    Cuda { ordinal: u32, context: u64 },
}

impl DeviceId {
    /// The id of [`Device::cpu`], which owns ordinary host memory.
    pub const CPU: Self = Self(Id::Cpu(0));

    pub(crate) fn separate_cpu() -> Self {
        Self(Id::Cpu(unique()))
    }

    /// Which GPU the device is on, if it is a CUDA context.
    pub fn cuda_ordinal(self) -> Option<usize> {
        match self.0 {
            Id::Cpu(_) => None,
            Id::Cuda { ordinal, .. } => Some(ordinal as usize),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Id::Cpu(0) => f.write_str("cpu"),
            Id::Cpu(number) => write!(f, "cpu#{number}"),
            Id::Cuda { ordinal, context } => write!(f, "cuda:{ordinal} (context {context})"),
        }
    }
}

/// A number above zero that this process has not seen before.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
