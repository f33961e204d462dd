//! Work on raw addresses: the layer that the other Memra crates build on.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::cuda::call;
use crate::cuda::sys::CopyAttributes;
use crate::device::Backend;
use crate::{Device, Error, Link, Result, Stream};

impl Stream {
    /// Queues a copy on the copy engine. Each side is this device's memory or
    /// [`HostMemory`](crate::HostMemory); ordinary host memory works too, but slowly.
    ///
    /// # Safety
    ///
    /// The ranges must not overlap, and must stay valid and free of races until the copy has run.
    #[doc(hidden)]
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            let Some(abilities) = self.device().abilities() else {
                return self.run_on_host(move |link| link.copy(to, from, bytes));
            };
            // The driver refuses a copy that spans two registrations.
            let mut pieces = abilities.pinning.pieces([to, from], bytes);
            self.enqueue(|raw| {
                pieces.try_for_each(|(offset, len)| {
                    call!(cuMemcpyAsync(to + offset as u64, from + offset as u64, len, raw))
                })
            })
        }
    }

    /// Queues copies, each as `(to, from, bytes)`, which may run in any order. With
    /// [`batched_copies`](crate::Abilities::batched_copies) the link does not rest between them.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and none may write what another reads or writes. The stream
    /// must not be a default one.
    #[doc(hidden)]
    pub unsafe fn copy_all(&self, copies: &[(u64, u64, usize)]) -> Result<()> {
        let abilities = self.device().abilities();
        let Some(abilities) = abilities.filter(|can| can.batched_copies && copies.len() > 1) else {
            // SAFETY: the caller vouches for the ranges.
            return copies
                .iter()
                .try_for_each(|&(to, from, bytes)| unsafe { self.copy(to, from, bytes) });
        };
        let pieces = copies.iter().flat_map(|&(to, from, bytes)| {
            let pieces = abilities.pinning.pieces([to, from], bytes);
            pieces.map(move |(offset, len)| (to + offset as u64, from + offset as u64, len))
        });
        let (to, from, bytes): (Vec<_>, Vec<_>, Vec<_>) = pieces.collect();
        let (attributes, mut failed) = (CopyAttributes::BESIDE_COMPUTE, 0);
        // SAFETY: the caller vouches for the ranges, and the lists are read during the call.
        self.enqueue(|raw| unsafe {
            let (to, from, count) = (to.as_ptr(), from.as_ptr(), bytes.len());
            call!(cuMemcpyBatchAsync(
                to,
                from,
                bytes.as_ptr(),
                count,
                &attributes,
                &0,
                1,
                &mut failed,
                raw
            ))
        })
    }

    /// Queues a copy between the memory of two devices.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and each address must belong to the device beside it.
    #[doc(hidden)]
    pub unsafe fn copy_peer(
        &self,
        (to_device, to): (&Device, u64),
        (from_device, from): (&Device, u64),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            if ![self.device(), to_device, from_device].iter().any(|device| device.is_cuda()) {
                #[cfg(feature = "testing")]
                if let Backend::Simulated(simulator) = self.device().backend() {
                    simulator.before_peer_copy();
                }
                return self.run_on_host(move |link| link.copy_peer(to, from, bytes));
            }
            let (to_context, from_context) =
                (to_device.context()?.raw(), from_device.context()?.raw());
            self.enqueue(|raw| {
                call!(cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, raw))
            })
        }
    }

    /// Queues setting `bytes` bytes of device memory to `value`.
    ///
    /// # Safety
    ///
    /// The range must stay valid and free of races until the fill has run.
    #[doc(hidden)]
    pub unsafe fn fill(&self, address: u64, value: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        unsafe {
            if !self.device().is_cuda() {
                return self.run_on_host(move |_| (address as *mut u8).write_bytes(value, bytes));
            }
            self.enqueue(|raw| call!(cuMemsetD8Async(address, value, bytes, raw)))
        }
    }

    /// Queues a store of one word, made after the writes of all earlier work are visible.
    ///
    /// # Safety
    ///
    /// The word must be aligned, addressable by the device, valid until the store has run, and
    /// accessed only atomically meanwhile.
    #[doc(hidden)]
    pub unsafe fn write_u64(&self, address: u64, value: u64) -> Result<()> {
        // SAFETY: the caller vouches for the word.
        unsafe {
            if !self.device().is_cuda() {
                return self.run_on_host(move |_| {
                    AtomicU64::from_ptr(address as *mut u64).store(value, Ordering::Release);
                });
            }
            match self.device().word_kernel()? {
                Some(kernel) => kernel.write(self, address, value),
                None => self.enqueue(|raw| call!(cuStreamWriteValue64_v2(raw, address, value, 0))),
            }
        }
    }

    /// Queues a kernel's Rust twin on a stream of the host. `work` is called once, and must not
    /// call back into the device. A CUDA stream refuses it.
    #[doc(hidden)]
    pub fn run_on_host(&self, mut work: impl FnMut(&mut Link<'_>) + Send + 'static) -> Result<()> {
        match self.device().backend() {
            Backend::Host => {
                work(&mut Link::reliable());
                Ok(())
            }
            #[cfg(feature = "testing")]
            Backend::Simulated(simulator) => simulator.run(self.id(), Box::new(work)),
            Backend::Cuda(_) => Err(Error::Unsupported { what: "running Rust on a stream" }),
        }
    }
}
