//! What differs between machines, and so which driver calls a CUDA device uses.

use std::num::NonZeroUsize;

use crate::Result;
use crate::cuda::sys::DeviceAttribute as Attribute;
use crate::cuda::{self, Context};

/// Drivers from 580 on are reported to refuse one registration of 512 GiB or more.
const PART_BYTES: NonZeroUsize = NonZeroUsize::new(256 << 30).unwrap();

/// The ways in which a CUDA device does what not every machine does alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// How host memory is pinned.
    pub pinning: Pinning,
    /// Whether a stream can write a 64-bit word. If not, a kernel does.
    pub stream_writes: bool,
    /// Whether the driver takes many copies in one call, as those from 570 on do.
    pub batched_copies: bool,
}

/// How host memory comes to be pinned at one address for the host and every GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// Memra maps it, on huge pages, and `cuMemHostRegister` pins it.
    Registered {
        /// A larger mapping is registered in parts, which meet at the addresses that are multiples
        /// of this. It is itself a multiple of the page size.
        part_bytes: NonZeroUsize,
    },
    /// `cuMemHostAlloc` supplies it, because registered memory would have another address on a GPU,
    /// as under WSL2.
    Allocated,
}

impl Abilities {
    pub(crate) fn of(context: &Context) -> Result<Self> {
        // Pinned memory is shared by all the cards, so each of them has a say.
        let mut registers = true;
        for card in cuda::cards()? {
            registers &= cuda::attribute(card, Attribute::HostRegisterSupported)? != 0
                && cuda::attribute(card, Attribute::CanUseHostPointerForRegisteredMem)? != 0;
        }
        let registered = Pinning::Registered { part_bytes: PART_BYTES };
        Ok(Self {
            pinning: if registers { registered } else { Pinning::Allocated },
            stream_writes: context.attribute(Attribute::CanUse64BitStreamMemOps)? != 0,
            batched_copies: cuda::driver_version()? >= (12, 8),
        })
    }
}

impl Pinning {
    /// Cuts `bytes` bytes wherever a range that begins at one of `starts` may cross from one
    /// registered part into the next. Gives each piece's offset and length.
    ///
    /// The seams are at fixed addresses, so a copy finds them without knowing whose memory it moves.
    pub(crate) fn pieces<const N: usize>(
        self,
        starts: [u64; N],
        bytes: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let part = match self {
            Self::Registered { part_bytes } => part_bytes.get(),
            Self::Allocated => usize::MAX,
        };
        let mut offset = 0;
        std::iter::from_fn(move || {
            let to_seams = starts.iter().map(|&start| part - (start as usize + offset) % part);
            let len = to_seams.fold(bytes - offset, usize::min);
            offset += len;
            (len > 0).then_some((offset - len, len))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terabyte_is_cut_into_parts_that_the_driver_takes() {
        const GIB: usize = 1 << 30;
        let start = 0x7f00_0000_0000 + 200 * GIB as u64;
        let parts = Pinning::Registered { part_bytes: PART_BYTES }.pieces([start], 1024 * GIB);
        let parts: Vec<_> = parts.map(|(offset, len)| (offset / GIB, len / GIB)).collect();
        assert_eq!(parts, [(0, 56), (56, 256), (312, 256), (568, 256), (824, 200)]);
    }

    #[test]
    fn a_copy_is_cut_at_the_seams_of_both_its_sides() {
        let pinning = Pinning::Registered { part_bytes: NonZeroUsize::new(100).unwrap() };
        let pieces = |starts, bytes| pinning.pieces(starts, bytes).collect::<Vec<_>>();
        assert_eq!(pieces([190, 570], 120), [(0, 10), (10, 20), (30, 80), (110, 10)]);
        assert_eq!(pieces([100, 500], 100), [(0, 100)]);
        assert_eq!(pieces([199, 0], 0), []);
        assert_eq!(Pinning::Allocated.pieces([190, 570], 120).collect::<Vec<_>>(), [(0, 120)]);
    }
}
