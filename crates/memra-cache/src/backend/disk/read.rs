//! Reading records, as many in one call as lie together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_pinned::Checksum;
use parking_lot::{Condvar, Mutex};

use super::files::{FileName, padded};
use super::scan::is_lost;
use super::{Disk, direct};
use crate::backend::{Backend, Records, Wanted};
use crate::error::Result;
use crate::format::{Flaw, Name};
use crate::index::NodeId;

/// Records that lie one after another in a file.
struct Stretch {
    file: FileName,
    offsets: Vec<u64>,
    checksums: Vec<Checksum>,
}

impl Records for Disk {
    fn read(
        &self,
        mut wanted: &mut [Wanted<'_>],
        _deadline: Instant,
        arrived: &mut dyn FnMut(&[Checksum]),
    ) -> Result<()> {
        let mut most = usize::MAX;
        while !wanted.is_empty() {
            let stretch = self.first_stretch(&wanted[..most.min(wanted.len())]).ok_or(Flaw::Cut)?;
            let count = stretch.offsets.len();
            match self.read_stretch(&stretch, &mut wanted[..count]) {
                Ok(()) => {
                    arrived(&stretch.checksums);
                    wanted = &mut wanted[count..];
                }
                // The records before the fault may be sound.
                Err(_) if count > 1 => most = 1,
                Err(flaw) => {
                    // A record outlives a passing refusal, such as for too many open files.
                    if !matches!(&flaw, Flaw::Io(error) if !is_lost(error)) {
                        self.forget(&wanted[0].record.name);
                    }
                    return Err(flaw.into());
                }
            }
        }
        Ok(())
    }

    fn keep(self: Arc<Self>, last: &Name) -> Option<Box<dyn Send>> {
        let mut catalog = self.catalog.lock();
        let last = catalog.resolve(last).inspect(|&last| catalog.index.pin(last))?;
        *self.loads.count.lock() += 1;
        Some(Box::new(Kept(self.clone(), last)))
    }
}

impl Disk {
    /// `None` if the catalog no longer has the first record as it was found.
    fn first_stretch(&self, wanted: &[Wanted<'_>]) -> Option<Stretch> {
        let mut catalog = self.catalog.lock();
        let (mut run, mut offsets, mut checksums) = (None, Vec::new(), Vec::new());
        let mut add = |wanted: &Wanted<'_>| {
            let id = catalog.resolve(&wanted.record.name)?;
            let (place, checksum) = (catalog.place(id)?, catalog.index.checksum(id)?);
            let slot = catalog.runs.slot(place);
            let is_same = catalog.record(id) == *wanted.record && slot.bytes == wanted.bytes;
            (is_same && *run.get_or_insert(place.run) == place.run).then(|| {
                offsets.push(slot.offset);
                checksums.push(checksum);
            })
        };
        wanted.iter().try_for_each(&mut add);
        Some(Stretch { file: catalog.runs.get(run?)?.file.clone(), offsets, checksums })
    }

    fn read_stretch(&self, stretch: &Stretch, wanted: &mut [Wanted<'_>]) -> Result<(), Flaw> {
        let mut pieces = Vec::with_capacity(wanted.len());
        for (wanted, mut offset) in wanted.iter_mut().zip(stretch.offsets.iter().copied()) {
            // With its padding, a payload is whole sectors and needs no buffer. Format 1 has none.
            let is_padded = matches!(stretch.file, FileName::Run(_));
            for memory in wanted.first(if is_padded { padded(wanted.bytes) } else { wanted.bytes })
            {
                let len = memory.len() as u64;
                pieces.push((offset, memory));
                offset += len;
            }
        }
        Ok(direct::read(&self.files.open(&stretch.file)?, &mut pieces)?)
    }
}

/// The loads under way, which writes give way to.
#[derive(Default)]
pub(super) struct Loads {
    count: Mutex<usize>,
    ended: Condvar,
}

impl Loads {
    /// Waits up to `patience` for there to be none, and returns whether there still are some.
    pub(super) fn outlast(&self, patience: Duration) -> bool {
        let mut count = self.count.lock();
        self.ended.wait_while_for(&mut count, |count| *count > 0, patience);
        *count > 0
    }
}

/// A pin on records that are being loaded.
struct Kept(Arc<Disk>, NodeId);

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.catalog.lock().index.unpin(self.1);
        *self.0.loads.count.lock() -= 1;
        self.0.loads.ended.notify_all();
    }
}
