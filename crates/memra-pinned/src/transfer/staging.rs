//! Uploading through the copy engine, which needs no multiprocessors.
//!
//! A kernel that reads host memory holds its multiprocessors for as long as the link takes, and a
//! matrix product that was tiled for the whole card waits for them. Instead, long stretches of the
//! source are copied into one half of a device buffer while a brief kernel scatters the other.

use std::ops::Range;

use memra_core::{Device, DeviceMemory, Event, Result, Stream};

use super::piece::Entry;

/// A copy call costs about as much as this many bytes on the link. Shorter stretches are left for
/// the kernel to read.
const SHORTEST_STRETCH: u64 = 256 << 10;
const ALIGNMENT: u64 = 256;

#[derive(Debug)]
pub(super) struct Staging {
    pub(super) stream: Stream,
    memory: DeviceMemory,
    /// For each half, when the kernel that reads it will have run.
    scattered: [Option<Event>; 2],
    half: usize,
}

/// The first entries of a list, pointed at the staging buffer where that pays.
pub(super) struct Batch {
    pub(super) entries: usize,
    pub(super) all_staged: bool,
}

impl Staging {
    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self {
            stream: device.stream()?,
            memory: device.alloc(bytes)?,
            scattered: [None, None],
            half: 0,
        })
    }

    /// Queues copies for as many of `entries` as fit in a half, and makes `stream` wait for them.
    /// The caller launches the kernel and then calls [`launched`](Self::launched).
    ///
    /// # Safety
    ///
    /// The sources must lie in one allocation that outlives the copies.
    pub(super) unsafe fn fill(&mut self, entries: &mut [Entry], stream: &Stream) -> Result<Batch> {
        let half_bytes = self.memory.len() as u64 / 2 / ALIGNMENT * ALIGNMENT;
        let base = self.memory.address() + self.half as u64 * half_bytes;
        if let Some(scattered) = &self.scattered[self.half] {
            self.stream.wait(scattered)?;
        }
        let mut batch = Batch { entries: 0, all_staged: true };
        let mut used = 0;
        while batch.entries < entries.len()
            && (used == 0 || half_bytes - used >= 2 * SHORTEST_STRETCH)
        {
            let rest = &mut entries[batch.entries..];
            // Keeping the source's alignment keeps the kernel's loads wide.
            let start = used + rest[0].from % ALIGNMENT;
            let room = half_bytes.saturating_sub(start);
            let (count, source) = stretch(rest, room);
            let (members, bytes) = (&mut rest[..count], source.end - source.start);
            let wanted: u64 = members.iter().map(Entry::bytes).sum();
            batch.entries += count;
            if !(SHORTEST_STRETCH..=room).contains(&bytes) || wanted < bytes / 2 {
                batch.all_staged = false;
                continue;
            }
            // SAFETY: the stretch is within the caller's allocation, and fits in this half.
            unsafe { self.stream.copy(base + start, source.start, bytes as usize)? };
            members
                .iter_mut()
                .for_each(|entry| entry.from = base + start + (entry.from - source.start));
            used = (start + bytes).next_multiple_of(ALIGNMENT);
        }
        stream.wait(&self.stream.record()?)?;
        Ok(batch)
    }

    pub(super) fn launched(&mut self, stream: &Stream) -> Result<()> {
        self.scattered[self.half] = Some(stream.record()?);
        self.half ^= 1;
        Ok(())
    }
}

/// How many of the first entries, at least one, read one stretch of at most `room` bytes.
fn stretch(entries: &[Entry], room: u64) -> (usize, Range<u64>) {
    let mut source = entries[0].from..entries[0].source_end();
    let joins = entries[1..].iter().take_while(|entry| {
        let end = source.end.max(entry.source_end());
        let near = (source.start..=source.end + u64::from(entry.from_stride)).contains(&entry.from);
        let joins = near && end - source.start <= room;
        if joins {
            source.end = end;
        }
        joins
    });
    (1 + joins.count(), source)
}
