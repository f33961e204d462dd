#![doc = include_str!("../README.md")]

mod arena;
mod buffer;
mod checksum;
mod error;
mod extents;
mod headroom;
pub mod packing;
mod transfer;
pub mod wait;

pub use arena::{Arena, ArenaStats};
pub use buffer::{Blank, PinnedBuf};
pub use checksum::Checksum;
pub use error::{Error, Result};
pub use headroom::Headroom;
pub use transfer::{Copier, Direction, InFlight, Part, Piece, Section, Transfer};
// For `memra-cache` alone.
#[doc(hidden)]
pub use {
    extents::Extents,
    transfer::grid::{Column, Row},
};

// So that one dependency is enough.
pub use {memra_core, memra_tensor};
