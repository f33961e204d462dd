//! The checked transfer on the host. CUDA twin: `kernels/transfer.cu`.

use memra_core::Link;

use super::Direction;
use super::piece::Entry;
use crate::Checksum;

/// # Safety
///
/// Every range that `entries` name must be valid, and `sums` must hold each of their pages.
pub(super) unsafe fn run(
    entries: &[Entry],
    sums: *mut Checksum,
    direction: Direction,
    link: &mut Link<'_>,
) {
    for entry in entries {
        let bytes = entry.run as usize;
        for row in 0..u64::from(entry.rows) {
            let mut from = entry.from + row * u64::from(entry.from_stride);
            let mut to =
                if entry.to == 0 { 0 } else { entry.to + row * u64::from(entry.to_stride) };
            let position = entry.position.wrapping_add(row * u64::from(entry.position_stride));
            // SAFETY: the caller vouches for the ranges and the page.
            unsafe {
                if to != 0 && direction != Direction::Local && !link.is_reliable() {
                    link.copy(to, from, bytes);
                    // The kernel sums on the device's side of the link.
                    (from, to) = (if direction == Direction::Download { from } else { to }, 0);
                }
                *sums.add(entry.page as usize) +=
                    Checksum::carry(to as *mut u8, from as *const u8, bytes, position);
            }
        }
    }
}
