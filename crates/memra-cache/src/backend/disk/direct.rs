//! Moving many pieces of memory to or from a stretch of a file in one call, past the page cache.
//!
//! What is aligned as the drive needs goes straight. The rest, and the gaps between pieces, go
//! through a buffer that is.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{Errno, preadv, pwritev, retry_on_intr};

use super::files::{BLOCK, SECTOR};

/// Smaller transfers go through the page cache, which spares them a wait for the drive.
const LEAST_DIRECT: u64 = 64 << 10;
/// The most that Linux takes in one call.
const MOST_VECTORS: usize = 1024;

/// Fills each piece from its offset in `file`. The pieces are in order, and do not overlap.
pub(super) fn read(file: &File, pieces: &mut [(u64, &mut [u8])]) -> io::Result<()> {
    let (Some(&(first, _)), Some((last, bytes))) = (pieces.first(), pieces.last()) else {
        return Ok(());
    };
    let end = last + bytes.len() as u64;
    directly(file, end - first, |alignment| {
        let span = first - first % alignment..end.next_multiple_of(alignment);
        let shapes = pieces.iter().map(|(offset, bytes)| (*offset, &**bytes));
        let mut plan = Plan::new(span.clone(), shapes, alignment);
        let (mut vectors, mut spare) = (Vec::new(), aligned(&mut plan.buffer));
        for ((_, bytes), split) in
            pieces.iter_mut().zip(&plan.splits).filter(|(_, split)| split.straight > 0)
        {
            vectors.extend(spare.split_off_mut(..split.gap).map(IoSliceMut::new));
            vectors.push(IoSliceMut::new(&mut bytes[..split.straight]));
        }
        vectors.push(IoSliceMut::new(spare));
        vectors.retain(|vector| !vector.is_empty());
        let (mut offset, mut rest) = (span.start, &mut vectors[..]);
        while offset < end {
            let count = rest.len().min(MOST_VECTORS);
            match retry_on_intr(|| preadv(file, &mut rest[..count], offset))? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                done => {
                    IoSliceMut::advance_slices(&mut rest, done);
                    offset += done as u64;
                }
            }
        }
        let buffer = aligned(&mut plan.buffer);
        for ((_, bytes), split) in pieces.iter_mut().zip(&plan.splits) {
            bytes[split.straight..].copy_from_slice(&buffer[split.buffered.clone()]);
        }
        Ok(())
    })
}

/// Writes all of `span`, which is whole blocks: the pieces at their offsets, and zeros between them.
pub(super) fn write(file: &File, span: Range<u64>, pieces: &[(u64, &[u8])]) -> io::Result<()> {
    directly(file, span.end - span.start, |alignment| {
        let mut plan = Plan::new(span.clone(), pieces.iter().copied(), alignment);
        let buffer = aligned(&mut plan.buffer);
        for ((_, bytes), split) in pieces.iter().zip(&plan.splits) {
            buffer[split.buffered.clone()].copy_from_slice(&bytes[split.straight..]);
        }
        let (mut vectors, mut spare) = (Vec::new(), &*buffer);
        for ((_, bytes), split) in
            pieces.iter().zip(&plan.splits).filter(|(_, split)| split.straight > 0)
        {
            vectors.extend(spare.split_off(..split.gap).map(IoSlice::new));
            vectors.push(IoSlice::new(&bytes[..split.straight]));
        }
        vectors.push(IoSlice::new(spare));
        vectors.retain(|vector| !vector.is_empty());
        let (mut offset, mut rest) = (span.start, &mut vectors[..]);
        while offset < span.end {
            match retry_on_intr(|| pwritev(file, &rest[..rest.len().min(MOST_VECTORS)], offset))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                done => {
                    IoSlice::advance_slices(&mut rest, done);
                    offset += done as u64;
                }
            }
        }
        Ok(())
    })
}

/// Runs `transfer` with the alignment that it must keep: in direct mode with the least that the drive
/// takes, or if that is refused or not worth it for so few `bytes`, through the page cache.
fn directly(
    file: &File,
    bytes: u64,
    mut transfer: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    if bytes >= LEAST_DIRECT && fcntl_setfl(file, OFlags::DIRECT).is_ok() {
        let is_refusal = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::INVAL);
        let mut attempts = [SECTOR, BLOCK].into_iter().map(&mut transfer);
        let taken = attempts.find(|result| !result.as_ref().is_err_and(is_refusal));
        fcntl_setfl(file, OFlags::empty())?;
        if let Some(result) = taken {
            return result;
        }
    }
    transfer(1)
}

/// How a span of a file divides between the pieces' own memory and a buffer.
struct Plan {
    splits: Vec<Split>,
    /// Zeros for all that does not go straight, and a block more so that they can be [`aligned`].
    buffer: Vec<u8>,
}

/// How one piece moves.
struct Split {
    /// How many of its first bytes go straight.
    straight: usize,
    /// How much of the buffer lies between those and the last bytes that went straight.
    gap: usize,
    /// Where the rest of it is in the buffer.
    buffered: Range<usize>,
}

impl Plan {
    fn new<'a>(
        span: Range<u64>,
        pieces: impl Iterator<Item = (u64, &'a [u8])>,
        alignment: u64,
    ) -> Self {
        let (mut all_straight, mut straight_end) = (0, span.start);
        let split = |(offset, bytes): (u64, &[u8])| {
            let is_aligned = (bytes.as_ptr().addr() as u64 | offset).is_multiple_of(alignment);
            let straight =
                if is_aligned { bytes.len() - bytes.len() % alignment as usize } else { 0 };
            let (gap, start) =
                ((offset - straight_end) as usize, (offset - span.start) as usize - all_straight);
            if straight > 0 {
                (all_straight, straight_end) = (all_straight + straight, offset + straight as u64);
            }
            Split { straight, gap, buffered: start..start + bytes.len() - straight }
        };
        let splits = pieces.map(split).collect();
        Self { splits, buffer: vec![0; (span.end - span.start + BLOCK) as usize - all_straight] }
    }
}

/// All but one block of `buffer`, starting at a multiple of a block.
fn aligned(buffer: &mut [u8]) -> &mut [u8] {
    let (start, len) = (buffer.as_ptr().addr().wrapping_neg() % BLOCK as usize, buffer.len());
    &mut buffer[start..start + len - BLOCK as usize]
}
