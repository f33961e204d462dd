//! Brings entries' stored bytes within the CPU's reach, for a lower tier or a handoff.

use std::sync::Arc;

use memra_core::Device;
use memra_pinned::{Direction, PinnedBuf};
use parking_lot::Mutex;

use super::{Holds, Tiers};
use crate::backend::Payloads;
use crate::error::Result;
use crate::format::Payload;
use crate::index::{Batches, Entry, NodeRef, Tier};
use crate::memory::Located;
use crate::transfer::{HostCopy, Launch};

/// Entries start at multiples of this in scratch memory, so that they can be written directly.
const ALIGNMENT: u64 = 512;
/// The sizes of scratch memory that are kept for reuse.
const LEAST_SCRATCH: u64 = 1 << 20;
const MOST_SCRATCH: u64 = 32 << 20;

/// Memory for the copies of device entries, which is pinned when it is first needed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scratch(Arc<Mutex<Vec<PinnedBuf>>>);

/// Host entries where they are, and copies of device entries.
pub(crate) struct Fetched {
    tiers: Arc<Tiers>,
    entries: Vec<(Entry, Located)>,
    _held: Holds,
    copies: Option<(PinnedBuf, Scratch)>,
}

impl Scratch {
    fn take(&self, device: &Device, bytes: u64) -> Result<PinnedBuf> {
        let kept = self.0.lock().pop().filter(|buffer| buffer.len() as u64 >= bytes);
        let size =
            if bytes > MOST_SCRATCH { bytes } else { bytes.max(LEAST_SCRATCH).next_power_of_two() };
        Ok(kept.map_or_else(|| PinnedBuf::zeroed(device, size as usize), Ok)?)
    }
}

impl Tiers {
    /// Fetches the first of `nodes`, as far as they are still cached. It holds only the frames that
    /// it reads, so it costs nothing for the entries before.
    pub(crate) fn fetch(self: &Arc<Self>, nodes: &[NodeRef], scratch: &Scratch) -> Result<Fetched> {
        let open = self.enter();
        let (entries, [on_device, on_host]) =
            self.hold(if open.is_some() { nodes } else { &[] })?;
        let mut moves = Batches::default();
        entries.iter().for_each(|entry| moves.add(&entry.after));
        self.finish_moves(&moves)?;
        let locate = |entry: Entry| {
            let located = self.memory.locate_entry(&entry);
            (entry, located)
        };
        let mut entries: Vec<_> = entries.into_iter().map(locate).collect();
        let copies = self.download(&mut entries, scratch)?.map(|buffer| (buffer, scratch.clone()));
        drop(on_device);
        Ok(Fetched { tiers: self.clone(), entries, _held: on_host, copies })
    }

    /// Holds the copy of each of `nodes` that is nearest the CPU, once its size is known.
    fn hold(self: &Arc<Self>, nodes: &[NodeRef]) -> Result<(Vec<Entry>, [Holds; 2])> {
        let (mut entries, mut held) =
            (Vec::new(), Tier::MEMORY.map(|tier| Holds::own(self, tier, Vec::new())));
        let mut index = self.lock_last();
        while let Some(id) = nodes.get(entries.len()).and_then(|&node| index.resolve(node)) {
            let entry = index.farthest_copy(id);
            if entry.packed.is_reserved && !entry.after.is_empty() {
                drop(index);
                self.finish_moves(&entry.after)?;
                index = self.lock_last();
                continue;
            }
            held[entry.tier as usize].push(index.hold_copy(id, entry.tier));
            // A lower tier's copy is not known to be bad just because this one is.
            entries.push(Entry { source: entry.tier, ..entry });
            index.pause();
        }
        drop(index);
        Ok((entries, held))
    }

    /// Copies those of `entries` that are on the device to scratch memory, packing them as the host
    /// tier would, and locates them there.
    fn download(
        &self,
        entries: &mut [(Entry, Located)],
        scratch: &Scratch,
    ) -> Result<Option<PinnedBuf>> {
        let on_device = entries.iter_mut().filter(|(entry, _)| entry.tier == Tier::Device);
        let (mut on_device, memory) = (on_device.collect::<Vec<_>>(), &self.memory);
        let shape = |entry: &Entry| memory.shape(entry.checkpoint.as_deref()).bytes;
        let size = |entry: &Entry| entry.packed.stored_bytes(shape(entry));
        for (entry, _) in &mut on_device {
            entry.packed = memory.grid.worst_case(entry.checkpoint.as_deref());
        }
        let bytes: u64 =
            on_device.iter().map(|(entry, _)| size(entry).next_multiple_of(ALIGNMENT)).sum();
        if bytes == 0 {
            return Ok(None);
        }
        let mut buffer = scratch.take(&memory.layout.devices()[0], bytes)?;
        let mut address = buffer.as_mut_ptr() as u64;
        let list = |launch: &mut Launch<'_>| {
            for (entry, located) in &mut on_device {
                let device =
                    std::mem::replace(located, Located::contiguous(0..size(entry), address));
                address += size(entry).next_multiple_of(ALIGNMENT);
                let copy = HostCopy {
                    shape: memory.shape(entry.checkpoint.as_deref()),
                    packed: &entry.packed,
                    located,
                };
                launch.with_host_copy(0, copy, Direction::Download, |launch, bytes, host| {
                    launch.across(0, &device, host, bytes, Tier::Host)
                })?;
            }
            Ok(())
        };
        let mut sizes = match self.run_now(list) {
            Err(error) if self.devices.check_alive().is_err() => {
                std::mem::forget(buffer);
                return Err(error);
            }
            landed => landed?.packed_sizes,
        };
        for (entry, located) in on_device.into_iter().filter(|(entry, _)| entry.packed.is_reserved)
        {
            let packed = entry.packed.settled(&mut sizes);
            (*located, entry.packed) = (located.shrunk(&entry.packed, &packed), packed);
        }
        Ok(Some(buffer))
    }
}

impl Payloads for Fetched {
    fn list(&self) -> Vec<Payload<'_>> {
        let payload = |(entry, located): &(Entry, Located)| {
            let shape = self.tiers.memory.shape(entry.checkpoint.as_deref());
            // SAFETY: the memory is held or our own, and nothing writes a published entry.
            Payload::new(shape, &entry.packed, unsafe { located.bytes() })
        };
        self.entries.iter().map(payload).collect()
    }

    fn pad(&mut self, multiple: u64) {
        for (entry, located) in &mut self.entries {
            let Some((bytes, end)) = located.end() else { continue };
            let spare = match entry.tier {
                Tier::Host => self.tiers.memory.spare_bytes(entry),
                _ => end.next_multiple_of(ALIGNMENT) - end,
            };
            if let zeros @ 1.. = bytes.next_multiple_of(multiple) - bytes
                && zeros <= spare
            {
                // SAFETY: the bytes are in the entry's held frame or its part of the scratch memory,
                // and are no part of the entry, so nothing else uses them.
                unsafe { std::ptr::write_bytes(end as *mut u8, 0, zeros as usize) };
                *located = std::mem::take(located).lengthened(zeros);
            }
        }
    }

    fn verify(&self) -> usize {
        let is_sound = |((entry, _), payload): &(&(Entry, Located), Payload<'_>)| {
            entry.checksum == Some(payload.checksum())
        };
        let sound = self.entries.iter().zip(self.list()).take_while(is_sound).count();
        if let Some((entry, _)) = self.entries.get(sound) {
            self.tiers.discard_corrupt(entry);
        }
        sound
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        if let Some((buffer, scratch)) =
            self.copies.take_if(|(buffer, _)| buffer.len() as u64 <= MOST_SCRATCH)
        {
            scratch.0.lock().push(buffer);
        }
    }
}
