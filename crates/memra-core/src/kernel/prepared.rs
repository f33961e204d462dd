use std::ptr;

use bytemuck::Pod;

use super::Kernel;
use crate::cuda::{Handle, call, output, sys};
use crate::{Result, Stream};

/// A launch that is fixed ahead of time, and so takes the host about a third as long to queue.
///
/// It is a graph of one node, built without a capture, so making it disturbs no other thread.
#[derive(Debug)]
pub struct PreparedLaunch {
    kernel: Kernel,
    raw: Handle<sys::CUgraphExec>,
}

impl Kernel {
    /// Prepares launching `blocks` blocks of `threads` threads, with a copy of `argument`.
    ///
    /// # Safety
    ///
    /// `A` must have the layout of the kernel's one argument.
    pub unsafe fn prepare<A: Pod>(
        &self,
        blocks: u32,
        threads: u32,
        argument: &A,
    ) -> Result<PreparedLaunch> {
        let mut arguments = [ptr::from_ref(argument).cast_mut().cast()];
        // SAFETY: zeros are valid settings, the driver copies the argument, each call writes one
        // handle, and the template is not used once it is destroyed.
        let raw = self.module.0.device.context()?.beside_capture(|| unsafe {
            let mut node: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
            (node.func, node.kernelParams) = (self.raw.0, arguments.as_mut_ptr());
            (node.gridDimX, node.gridDimY, node.gridDimZ) = (blocks, 1, 1);
            (node.blockDimX, node.blockDimY, node.blockDimZ) = (threads, 1, 1);
            let template = output(|template| call!(cuGraphCreate(template, 0)))?;
            let raw =
                output(|out| call!(cuGraphAddKernelNode_v2(out, template, ptr::null(), 0, &node)))
                    .and_then(|_| {
                        output(|raw| call!(cuGraphInstantiateWithFlags(raw, template, 0)))
                    });
            let _ = call!(cuGraphDestroy(template));
            raw
        })?;
        Ok(PreparedLaunch { kernel: self.clone(), raw: Handle(raw) })
    }
}

impl Stream {
    /// Queues a prepared launch.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch), and no other thread is queuing the same one.
    #[doc(hidden)]
    pub unsafe fn launch_prepared(&self, launch: &PreparedLaunch) -> Result<()> {
        self.device().check_owns("the kernel", launch.kernel.module.0.device.id())?;
        // SAFETY: the graph is alive, and the caller vouches for its memory.
        self.enqueue(|stream| unsafe { call!(cuGraphLaunch(launch.raw.0, stream)) })
    }
}

impl Drop for PreparedLaunch {
    fn drop(&mut self) {
        if let Ok(context) = self.kernel.module.0.device.context() {
            // SAFETY: the graph is ours. The driver defers the release while it is in flight.
            let _ = context.beside_capture(|| unsafe { call!(cuGraphExecDestroy(self.raw.0)) });
        }
    }
}
