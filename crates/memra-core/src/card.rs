//! What the driver says of itself and of a card, for reports.

use crate::cuda::{self, call, output};
use crate::{Device, Result};

/// A GPU as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// The product name.
    pub name: String,
    /// Its address on the PCI bus, as `/sys` writes it: `0000:3b:00.0`.
    pub pci_address: String,
    /// Its memory, in bytes.
    pub total_bytes: usize,
    /// How much of that is free.
    pub free_bytes: usize,
}

impl Device {
    /// The newest version of CUDA that the driver supports, as in `(12, 4)`.
    #[doc(hidden)]
    pub fn cuda_driver_version() -> Result<(u32, u32)> {
        cuda::driver_version()
    }

    /// The GPU that this context is on.
    #[doc(hidden)]
    pub fn card(&self) -> Result<Card> {
        let context = self.context()?;
        let mut total_bytes = 0;
        // SAFETY: the call writes two sizes.
        let ask = || unsafe { output(|free| call!(cuMemGetInfo_v2(free, &mut total_bytes))) };
        let free_bytes = context.beside_capture(ask)?;
        let (name, pci_address) = (context.card_name()?, context.pci_address()?);
        Ok(Card { name, pci_address, total_bytes, free_bytes })
    }
}
