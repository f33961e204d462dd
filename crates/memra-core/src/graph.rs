use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::cuda::{Handle, call, output, sys};
use crate::{Device, Error, Result, Stream};

/// Work captured from a CUDA stream, ready to be replayed.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    raw: Handle<sys::CUgraphExec>,
}

impl Stream {
    /// Captures what `work` queues on this stream instead of running it. CUDA only.
    ///
    /// The capture is in CUDA's strictest mode, the global one, as PyTorch's is by default. It
    /// ends even if `work` fails or panics. CUDA cannot capture the legacy default stream.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is alive.
        self.enqueue(|stream| unsafe { call!(cuStreamBeginCapture_v2(stream, mode)) })?;
        let queued = catch_unwind(AssertUnwindSafe(work));
        let graph = self.enqueue(|stream| {
            // SAFETY: the call writes one handle.
            let raw = unsafe { output(|raw| call!(cuStreamEndCapture(stream, raw)))? };
            Template(raw).instantiate(self.device())
        });
        queued.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(graph?)
    }

    /// Whether work queued now would be captured into a graph instead of run.
    pub fn is_capturing(&self) -> Result<bool> {
        if !self.device().is_cuda() {
            return Ok(false);
        }
        // SAFETY: the call writes one status.
        let status = self
            .enqueue(|stream| unsafe { output(|out| call!(cuStreamIsCapturing(stream, out))) })?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Refuses `operation` while the stream is being captured.
    #[doc(hidden)]
    pub fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        if self.is_capturing()? { Err(Error::Capturing { operation }) } else { Ok(()) }
    }

    /// Queues one replay of `graph`.
    ///
    /// # Safety
    ///
    /// Everything that the captured work touches must be valid and free of races until it has run,
    /// and no other thread may be queuing the same graph.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        self.device().check_owns("the graph", graph.device.id())?;
        // SAFETY: the graph is alive, and the caller vouches for its memory.
        self.enqueue(|stream| unsafe { call!(cuGraphLaunch(graph.raw.0, stream)) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(context) = self.device.context() {
            // SAFETY: the graph is ours. The driver defers the release while a replay is in flight.
            let _ = context.beside_capture(|| unsafe { call!(cuGraphExecDestroy(self.raw.0)) });
        }
    }
}

/// A graph that cannot be launched yet. It is used and dropped with its context current.
pub(crate) struct Template(pub(crate) sys::CUgraph);

impl Template {
    pub(crate) fn instantiate(self, device: &Device) -> Result<Graph> {
        // SAFETY: the template is alive, and the call writes one handle.
        let raw = unsafe { output(|raw| call!(cuGraphInstantiateWithFlags(raw, self.0, 0)))? };
        Ok(Graph { device: device.clone(), raw: Handle(raw) })
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the template is ours, and what was instantiated from it does not need it.
        let _ = unsafe { call!(cuGraphDestroy(self.0)) };
    }
}
