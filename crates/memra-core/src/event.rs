use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::cuda::{Context, Handle, call, check, output, sys, versioned};
use crate::device::Backend;
use crate::{Device, Error, Result, Stream, StreamId};

const NOT_READY: u32 = 600;

/// How many events the process has recorded.
static RECORDED: AtomicU64 = AtomicU64::new(0);

/// A point in a stream: complete once everything queued before it has run.
///
/// An event is recorded once, and clones name the same point. The driver's events are pooled, so
/// recording allocates nothing in steady state.
#[derive(Clone)]
pub struct Event {
    device: Device,
    point: Point,
    stream: StreamId,
    /// The event's own number, from 1.
    number: u64,
    /// The events up to this number had been recorded before its own recording began.
    after: u64,
}

#[derive(Clone)]
enum Point {
    Passed,
    #[cfg(feature = "testing")]
    Simulated(crate::testing::Simulator, crate::testing::Mark),
    Cuda(Arc<CudaEvent>),
}

impl Stream {
    /// Marks everything queued so far.
    pub fn record(&self) -> Result<Event> {
        self.record_as(Flavor::Spinning)
    }

    /// Like [`record`](Self::record), but [`Event::synchronize`] sleeps in the driver instead of
    /// spinning: it frees the core and wakes some tens of microseconds late.
    pub fn record_blocking(&self) -> Result<Event> {
        self.record_as(Flavor::Blocking)
    }

    /// Like [`record`](Self::record), with a timestamp for [`Event::elapsed_since`].
    pub fn record_timed(&self) -> Result<Event> {
        self.record_as(Flavor::Timed)
    }

    fn record_as(&self, flavor: Flavor) -> Result<Event> {
        let (device, after) = (self.device().clone(), RECORDED.load(Ordering::Acquire));
        let point = match device.backend() {
            Backend::Host => Point::Passed,
            #[cfg(feature = "testing")]
            Backend::Simulated(simulator) => {
                simulator.call("cuEventRecord", device.id())?;
                Point::Simulated(simulator.clone(), simulator.mark(self.id()))
            }
            Backend::Cuda(context) => {
                let event = device.events().take(context, flavor)?;
                // SAFETY: the event and the stream are alive and of one context.
                self.enqueue(|stream| unsafe { call!(cuEventRecord(event.raw.0, stream)) })?;
                Point::Cuda(event)
            }
        };
        let number = RECORDED.fetch_add(1, Ordering::AcqRel) + 1;
        Ok(Event { device, point, stream: self.id(), number, after })
    }

    /// Holds back this stream's later work until `event`, which may be another device's, is
    /// complete. The thread does not wait, unless the two are on different back ends.
    pub fn wait(&self, event: &Event) -> Result<()> {
        match (self.device().backend(), &event.point) {
            (Backend::Cuda(_), Point::Cuda(event)) => {
                // SAFETY: the event and the stream are alive.
                self.enqueue(|stream| unsafe { call!(cuStreamWaitEvent(stream, event.raw.0, 0)) })
            }
            #[cfg(feature = "testing")]
            (Backend::Simulated(ours), Point::Simulated(theirs, mark)) if ours.is(theirs) => {
                ours.wait(self.id(), *mark)
            }
            _ => event.synchronize(),
        }
    }
}

impl Event {
    /// The device whose stream recorded the event.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether this event is `other`, or is known to be later on the same stream, so that waiting
    /// for it is enough for both. Of two that were recorded at once, neither covers the other.
    #[doc(hidden)]
    pub fn covers(&self, other: &Self) -> bool {
        self.number == other.number || self.stream == other.stream && self.after >= other.number
    }

    /// Whether the point has been reached. Never blocks; a device fault is an error.
    pub fn is_complete(&self) -> Result<bool> {
        match &self.point {
            Point::Passed => Ok(true),
            #[cfg(feature = "testing")]
            Point::Simulated(simulator, mark) => simulator.query(*mark),
            Point::Cuda(event) => {
                // SAFETY: the event is alive.
                let query = || unsafe { call!(cuEventQuery(event.raw.0)) };
                match event.context.beside_capture(query) {
                    Ok(()) => Ok(true),
                    Err(Error::Driver { code: NOT_READY, .. }) => Ok(false),
                    Err(error) => Err(error),
                }
            }
        }
    }

    /// Blocks until the point has been reached.
    pub fn synchronize(&self) -> Result<()> {
        match &self.point {
            Point::Passed => Ok(()),
            #[cfg(feature = "testing")]
            Point::Simulated(simulator, mark) => simulator.finish(*mark),
            Point::Cuda(event) => {
                // SAFETY: the event is alive.
                event.context.beside_capture(|| unsafe { call!(cuEventSynchronize(event.raw.0)) })
            }
        }
    }

    /// The device time between two complete events from [`Stream::record_timed`]. CUDA only.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let (Point::Cuda(start), Point::Cuda(end)) = (&start.point, &self.point) else {
            return Err(Error::Unsupported { what: "timed events" });
        };
        // SAFETY: `Elapsed` is the function's signature, and both events are alive.
        let milliseconds = end.context.with(|| unsafe {
            let elapsed: Elapsed = versioned(c"cuEventElapsedTime", 12_000)?;
            output(|out| check("cuEventElapsedTime", elapsed(out, start.raw.0, end.raw.0)))
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Point::Cuda(mut event) = std::mem::replace(&mut self.point, Point::Passed)
            && Arc::get_mut(&mut event).is_some()
        {
            // Recording it again is safe: a stream's wait took the event as it was at that call.
            self.device.events().idle[event.flavor as usize].lock().push(event);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(on {})", self.device.id())
    }
}

#[derive(Clone, Copy)]
enum Flavor {
    Spinning,
    Blocking,
    Timed,
}

/// A device's idle driver events, by flavor.
#[derive(Default)]
pub(crate) struct EventPool {
    idle: [Mutex<Vec<Arc<CudaEvent>>>; 3],
}

impl EventPool {
    fn take(&self, context: &Arc<Context>, flavor: Flavor) -> Result<Arc<CudaEvent>> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        if let Some(event) = self.idle[flavor as usize].lock().pop() {
            return Ok(event);
        }
        let flags = match flavor {
            Flavor::Spinning => CU_EVENT_DISABLE_TIMING as u32,
            Flavor::Blocking => CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32,
            Flavor::Timed => 0,
        };
        // SAFETY: the call writes one handle.
        let raw = context.with(|| unsafe { output(|raw| call!(cuEventCreate(raw, flags))) })?;
        let (raw, context) = (Handle(raw), context.clone());
        Ok(Arc::new(CudaEvent { raw, context, flavor }))
    }
}

struct CudaEvent {
    raw: Handle<sys::CUevent>,
    context: Arc<Context>,
    flavor: Flavor,
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver defers the release if it is still pending.
        let _ = self.context.with(|| unsafe { call!(cuEventDestroy_v2(self.raw.0)) });
    }
}
