//! One device allocation, cut into buffers with guard words between them.

use memra_core::{DType, Stream};
use memra_tensor::{Root, View};

use crate::{Error, Result};

const GUARD_BYTE: u8 = 0xA5;
/// The least size of a guard, and the alignment of every buffer.
const GUARD: usize = 256;

#[derive(Clone, Copy, Debug)]
struct Extent {
    name: &'static str,
    start: usize,
    len: usize,
}

#[derive(Debug)]
pub(super) struct Scratch {
    pub(super) root: Root,
    stream: Stream,
    extents: Vec<Extent>,
}

impl Scratch {
    /// Zeroed buffers of these names and sizes in bytes, and their addresses.
    pub(super) fn new<const N: usize>(
        stream: &Stream,
        buffers: [(&'static str, usize); N],
    ) -> Result<(Self, [u64; N])> {
        let mut end = 0;
        let extents = buffers.map(|(name, len)| {
            let start = (end + GUARD).next_multiple_of(GUARD);
            end = start + len;
            Extent { name, start, len }
        });
        let root = Root::alloc(stream.device(), end + GUARD)?;
        let base = root.view(DType::U8, &[end + GUARD])?.address();
        let scratch = Self { root, stream: stream.clone(), extents: extents.to_vec() };
        // SAFETY: the ranges are the root's, and dropping the scratch waits for the stream.
        unsafe {
            stream.fill(base, GUARD_BYTE, end + GUARD)?;
            for extent in extents {
                stream.fill(base + extent.start as u64, 0, extent.len)?;
            }
        }
        Ok((scratch, extents.map(|extent| base + extent.start as u64)))
    }

    pub(super) fn buffer(&self, index: usize, dtype: DType) -> View<'_> {
        let Extent { start, len, .. } = self.extents[index];
        self.view(start, len, dtype).expect("a buffer lies inside the root, aligned")
    }

    pub(super) fn check_guards(&self) -> Result<()> {
        self.stream.refuse_capture("check the guards")?;
        let check = |start, end: usize, side, buffer| -> Result<()> {
            let guard = self.view(start, end - start, DType::U8)?.download::<u8>(&self.stream)?;
            let intact = guard.iter().all(|&byte| byte == GUARD_BYTE);
            if intact { Ok(()) } else { Err(Error::GuardOverwritten { side, buffer }) }
        };
        check(0, GUARD, "before", self.extents[0].name)?;
        let ends =
            self.extents[1..].iter().map(|next| next.start).chain([self.root.extent().len()]);
        let mut guards = self.extents.iter().zip(ends);
        guards.try_for_each(|(extent, end)| {
            check(extent.start + extent.len, end, "after", extent.name)
        })
    }

    fn view(&self, start: usize, bytes: usize, dtype: DType) -> Result<View<'_>> {
        let span = self.root.span(start, bytes)?;
        Ok(self.root.view_strided(span, dtype, &[bytes / dtype.size()], &[1])?)
    }
}

impl Drop for Scratch {
    /// Draws fence the root, but updates do not, and CUDA does not promise that a free waits.
    fn drop(&mut self) {
        if self.stream.is_capturing() == Ok(false) && self.stream.synchronize().is_err() {
            std::mem::forget(self.root.keep_alive());
        }
    }
}
