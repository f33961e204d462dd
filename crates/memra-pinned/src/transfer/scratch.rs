//! The buffers that a transfer works in, kept between transfers.

use memra_core::{Device, DeviceMemory, Event, HostMemory, Result};
use parking_lot::Mutex;

use super::piece::Entry;
use crate::Checksum;

/// Lists grow fourfold from the first size to the last, so that the device starts on a long transfer
/// while the host is still listing it. Each launch costs the device about 12 microseconds.
const FIRST_LIST: usize = 1 << 11;
const LONGEST_LIST: usize = 1 << 16;
/// The most columns and rows together in one launch of a grid.
pub(super) const GRID_ENTRIES: usize = 1 << 13;
const FEWEST_SUMS: usize = 512;
/// The smallest buffer for plans of packed sections.
const PLAN_BYTES: usize = 1 << 20;

/// One transfer's buffers.
#[derive(Debug)]
pub(super) struct Scratch {
    lists: Vec<HostMemory>,
    pub(super) sums: HostMemory,
    /// Where the kernel adds. PCIe cannot be relied on for atomics.
    pub(super) device_sums: Option<DeviceMemory>,
    /// The grid being moved, which every warp reads.
    device_grid: Option<DeviceMemory>,
    /// For the plans of packed sections, and their sizes.
    notes: Vec<Notes>,
    /// When the device will have finished with all of these.
    pub(super) busy_until: Option<Event>,
}

/// Pinned memory that is filled from its start, and as much on the device for copies of it.
#[derive(Debug)]
struct Notes {
    host: HostMemory,
    device: Option<DeviceMemory>,
    used: usize,
}

/// Where a note is, and where it may be copied to. On the host, those are the same.
pub(super) struct Note {
    pub(super) host: u64,
    pub(super) device: u64,
    pub(super) bytes: usize,
}

impl Scratch {
    /// The transfer's list number `index`. Each is asked for after the one before it.
    pub(super) fn list(&mut self, index: usize) -> Result<*mut [Entry]> {
        let entries = (FIRST_LIST << (2 * index.min(8))).min(LONGEST_LIST);
        if index == self.lists.len() {
            self.lists.push(HostMemory::new(self.sums.device(), entries * size_of::<Entry>())?);
        }
        Ok(std::ptr::slice_from_raw_parts_mut(self.lists[index].as_ptr().as_ptr().cast(), entries))
    }

    /// Where the kernel, or its twin, adds to the sums.
    pub(super) fn running_sums(&self) -> u64 {
        self.device_sums.as_ref().map_or(self.sums.address(), |sums| sums.address())
    }

    pub(super) fn device_grid(&mut self, device: &Device) -> Result<u64> {
        let allocate = || device.alloc(GRID_ENTRIES * size_of::<Entry>());
        let memory = self.device_grid.take().map_or_else(allocate, Ok)?;
        Ok(self.device_grid.insert(memory).address())
    }

    /// Writes `parts` one after another to pinned memory that lasts as long as the transfer. Their
    /// size is a multiple of 8.
    pub(super) fn note(&mut self, parts: &[&[u8]]) -> Result<Note> {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        let found = self.notes.iter().position(|notes| notes.host.len() - notes.used >= bytes);
        if found.is_none() {
            let (gpu, room) = (self.sums.device(), bytes.next_power_of_two().max(PLAN_BYTES));
            let device = gpu.is_cuda().then(|| gpu.alloc(room)).transpose()?;
            self.notes.push(Notes { host: HostMemory::new(gpu, room)?, device, used: 0 });
        }
        let index = found.unwrap_or(self.notes.len() - 1);
        let Notes { host, device, used } = &mut self.notes[index];
        let start = *used as u64;
        for part in parts {
            // SAFETY: the buffer has room, and the device has not been given this part of it.
            unsafe { host.as_ptr().add(*used).as_ptr().copy_from(part.as_ptr(), part.len()) };
            *used += part.len();
        }
        let device = device.as_ref().map_or(host.address(), DeviceMemory::address);
        Ok(Note { host: host.address() + start, device: device + start, bytes })
    }

    fn is_idle(&self) -> bool {
        self.busy_until.as_ref().is_none_or(|event| event.is_complete() == Ok(true))
    }
}

/// Scratch that no transfer holds. None is freed until the end, since freeing stalls the device.
#[derive(Debug, Default)]
pub(super) struct Shelf(Mutex<Vec<Scratch>>);

impl Shelf {
    pub(super) fn take(&self, device: &Device, pages: usize) -> Result<Scratch> {
        let bytes = pages.max(FEWEST_SUMS).next_power_of_two() * size_of::<Checksum>();
        let mut shelf = self.0.lock();
        if let Some(found) =
            shelf.iter().rposition(|scratch| scratch.sums.len() >= bytes && scratch.is_idle())
        {
            let mut scratch = shelf.remove(found);
            scratch.notes.iter_mut().for_each(|notes| notes.used = 0);
            return Ok(scratch);
        }
        drop(shelf);
        let device_sums = device.is_cuda().then(|| device.alloc(bytes)).transpose()?;
        Ok(Scratch {
            lists: Vec::new(),
            sums: HostMemory::new(device, bytes)?,
            device_sums,
            device_grid: None,
            notes: Vec::new(),
            busy_until: None,
        })
    }

    pub(super) fn put(&self, scratch: Scratch) {
        self.0.lock().push(scratch);
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        for scratch in self.0.get_mut().drain(..) {
            if scratch.busy_until.as_ref().is_some_and(|event| event.synchronize().is_err()) {
                std::mem::forget(scratch);
            }
        }
    }
}
