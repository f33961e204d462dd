//! Moving whole blocks past the page cache where the memory, the offset and the file system allow
//! it, and the rest through it.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_setfl};

use super::folder::BLOCK;

/// Smaller transfers go through the page cache, which spares them a wait for the disk.
const LEAST_DIRECT: usize = 64 << 10;

/// Fills `memory` from `file`, starting at `offset`.
pub(super) fn read_at(file: &File, mut offset: u64, memory: &mut [&mut [u8]]) -> io::Result<()> {
    for bytes in memory {
        let (blocks, _) = bytes.split_at_mut(direct_len(offset, bytes));
        let len = blocks.len();
        let done = if len > 0 && directly(file, || file.read_exact_at(blocks, offset).is_ok())? {
            len
        } else {
            0
        };
        file.read_exact_at(&mut bytes[done..], offset + done as u64)?;
        offset += bytes.len() as u64;
    }
    Ok(())
}

/// Writes `header`, which is whole blocks or nothing, and then `bytes`, in one call if it can.
pub(super) fn write_at(file: &File, offset: u64, header: &[u8], bytes: &[u8]) -> io::Result<()> {
    let blocks = &bytes[..direct_len(offset, bytes)];
    let write_both = || {
        let mut room = vec![0; header.len() + BLOCK];
        let start = room.as_ptr().addr().wrapping_neg() % BLOCK;
        let aligned = &mut room[start..start + header.len()];
        aligned.copy_from_slice(header);
        let parts = [IoSlice::new(aligned), IoSlice::new(blocks)];
        let skipped = usize::from(header.is_empty());
        rustix::io::pwritev(file, &parts[skipped..], offset) == Ok(header.len() + blocks.len())
    };
    let done = if !blocks.is_empty() && directly(file, write_both)? {
        blocks.len()
    } else {
        file.write_all_at(header, offset).map(|()| 0)?
    };
    file.write_all_at(&bytes[done..], offset + (header.len() + done) as u64)
}

/// How much of `bytes`, which go at `offset`, to move directly.
fn direct_len(offset: u64, bytes: &[u8]) -> usize {
    let aligned = (bytes.as_ptr().addr() | offset as usize).is_multiple_of(BLOCK);
    // Linux moves just under 2 GiB in one call.
    let blocks = (bytes.len() - bytes.len() % BLOCK).min(1 << 30);
    if aligned && blocks >= LEAST_DIRECT { blocks } else { 0 }
}

/// Whether `transfer` succeeded with the file in direct mode.
fn directly(file: &File, transfer: impl FnOnce() -> bool) -> io::Result<bool> {
    if fcntl_setfl(file, OFlags::DIRECT).is_err() {
        return Ok(false);
    }
    let succeeded = transfer();
    fcntl_setfl(file, OFlags::empty())?;
    Ok(succeeded)
}
