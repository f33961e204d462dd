//! The kernel that writes a word, on cards without 64-bit stream memory operations.

use crate::{Device, Kernel, Launch, Module, Ptx, Result, Stream};

const PTX: Ptx<'_> = Ptx::new(include_str!("../../ptx/word.sm_80.ptx"))
    .with_sm_90(include_str!("../../ptx/word.sm_90.ptx"));

pub(crate) struct WordKernel(Kernel);

impl WordKernel {
    pub(crate) fn load(device: &Device) -> Result<Self> {
        Module::load(device, PTX)?.kernel(c"write_word").map(Self)
    }

    /// # Safety
    ///
    /// As for [`Stream::write_u64`].
    pub(super) unsafe fn write(&self, stream: &Stream, address: u64, value: u64) -> Result<()> {
        // SAFETY: the kernel's argument is these two words, and the caller vouches for the address.
        unsafe { stream.launch(&self.0, Launch::new(1, 1), &[address, value]) }
    }
}
