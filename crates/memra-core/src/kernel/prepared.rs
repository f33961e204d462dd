use std::ptr;

use bytemuck::Pod;

use super::Kernel;
use crate::cuda::{call, output, sys};
use crate::graph::Template;
use crate::{Graph, Result, Stream};

/// A launch that is fixed ahead of time, and so takes the host about a third as long to queue.
///
/// It is a graph of one node, built without a capture, so making it disturbs no other thread.
#[derive(Debug)]
pub struct PreparedLaunch {
    graph: Graph,
    _kernel: Kernel,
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
        let device = &self.module.0.device;
        let node = sys::KernelNode {
            kernel: self.raw.0,
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: 0,
            arguments: arguments.as_mut_ptr(),
            unused: [ptr::null_mut(); 3],
        };
        // SAFETY: the driver copies the argument, and each call writes one handle.
        let graph = device.context()?.beside_capture(|| unsafe {
            let template = Template(output(|raw| call!(cuGraphCreate(raw, 0)))?);
            output(|out| call!(cuGraphAddKernelNode_v2(out, template.0, ptr::null(), 0, &node)))?;
            template.instantiate(device)
        })?;
        Ok(PreparedLaunch { graph, _kernel: self.clone() })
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
        // SAFETY: the caller's promises are those of a replay.
        unsafe { self.replay(&launch.graph) }
    }
}
