//! The disk tier: a file for each record, and a catalog of them in memory.

mod catalog;
mod direct;
mod folder;
mod inspect;
mod rebuild;
mod scan;
mod write;

use std::io::Seek;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use memra_pinned::Checksum;
use parking_lot::Mutex;

use catalog::Catalog;
use folder::{BLOCK, Folder};
pub use inspect::{DiskReport, inspect_disk, verify_disk};

use super::{Backend, Chain, Match, Query, Records, Source, Wanted, Written};
use crate::error::Result;
use crate::format::{Flaw, Header, Name};
use crate::index::{ByTier, Eviction, Hint, NodeId, Tier, TierStats, Usage};
use crate::lock::PriorityMutex;
use crate::model::{Layout, Prompt};

pub(crate) struct Disk {
    plan: DiskPlan,
    /// Held throughout each write. It is false once the folder has been given up.
    writable: Mutex<bool>,
    /// Held while files are renamed or removed, so that those happen in the catalog's order. It
    /// comes before the catalog's lock, which lookups take and no I/O holds.
    folder: Mutex<Folder>,
    files: folder::Files,
    catalog: PriorityMutex<Catalog>,
}

/// How a disk tier is set up.
pub(crate) struct DiskPlan {
    pub(crate) layout: Layout,
    /// Whether pages are a pool's blocks, in the engine's own order.
    pub(crate) opaque: bool,
    pub(crate) eviction: Eviction,
    pub(crate) tenant_share: f64,
}

impl Disk {
    pub(crate) fn open(path: &Path, budget: u64, plan: DiskPlan) -> Result<Self> {
        let folder = Folder::open(path, &plan.layout.digest(plan.opaque))?;
        let mut catalog = Catalog::new(budget, &plan);
        catalog.rebuild(&folder.files, &plan)?;
        let disk = Self {
            plan,
            writable: Mutex::new(true),
            files: folder.files.clone(),
            folder: Mutex::new(folder),
            catalog: PriorityMutex::new(catalog),
        };
        // A folder that cannot be written can still be read.
        let _ = disk.sweep(&mut disk.folder.lock());
        Ok(disk)
    }

    /// Removes the files that the catalog has let go of.
    fn sweep(&self, folder: &mut Folder) -> Result<()> {
        let doomed = self.catalog.lock_last().take_doomed();
        doomed.iter().map(|name| folder.remove(name)).fold(Ok(()), Result::and)
    }

    fn read_record(&self, wanted: &mut Wanted<'_>) -> Result<Checksum, Flaw> {
        let mut file = self.files.open(&wanted.name)?;
        let (header, _) = Header::read_whole(&mut file)?;
        let checksum = wanted.accept(&header, &self.plan.layout, self.plan.opaque)?;
        let start = file.stream_position()?;
        direct::read_at(&file, start, &mut wanted.memory)?;
        Ok(checksum)
    }
}

impl Backend for Disk {
    fn tier(&self) -> Tier {
        Tier::Disk
    }

    fn is_local(&self) -> bool {
        true
    }

    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        Ok(self.catalog.lock().find(query, self.clone()))
    }

    fn write(&self, chain: &Chain, source: &dyn Source) -> Result<Written> {
        let writable = self.writable.lock();
        if *writable { self.write_chain(chain, source) } else { Ok(Written::Links(0)) }
    }

    fn purge(&self, tenant: Option<&str>, _deadline: Instant) -> Result<()> {
        let mut folder = self.folder.lock();
        self.catalog.lock_last().index.purge(tenant);
        self.settle();
        self.sweep(&mut folder)?;
        folder.remove_stuck()?;
        folder.sync()
    }

    fn probe(&self, prompt: &Prompt<'_>) -> usize {
        self.catalog.lock().index.find(prompt).best(prompt).tokens
    }

    fn forget(&self, name: &Name) {
        let mut catalog = self.catalog.lock();
        catalog.resolve(name).into_iter().for_each(|id| catalog.index.discard(id));
    }

    fn settle(&self) {
        let mut catalog = self.catalog.lock_last();
        while catalog.close_oldest() {
            catalog.pause();
        }
    }

    fn sync(&self) -> Result<()> {
        let mut folder = self.folder.lock();
        self.sweep(&mut folder).and(folder.sync())
    }

    fn set_share(&self, tenant: &str, share: f64) {
        self.catalog.lock().index.set_share(tenant, share);
    }

    fn hint(&self, prompt: &Prompt<'_>, hint: Hint) {
        self.catalog.lock().index.hint(prompt, hint);
    }

    fn contents(&self) -> Option<(TierStats, Vec<Usage>)> {
        let (mut catalog, mut usage) = (self.catalog.lock_last(), Vec::new());
        catalog.in_steps(|catalog, numbers| catalog.index.usage(numbers, &mut usage));
        Some((catalog.index.counters(ByTier([0, BLOCK as u64])).tiers[Tier::Host], usage))
    }

    fn close(&self) {
        *self.writable.lock() = false;
        self.folder.lock().unlock();
    }
}

impl Records for Disk {
    fn read(
        &self,
        wanted: &mut [Wanted<'_>],
        _deadline: Instant,
        arrived: &mut dyn FnMut(Checksum),
    ) -> Result<()> {
        for wanted in wanted {
            arrived(self.read_record(wanted).inspect_err(|flaw| {
                // A record outlives a passing refusal, such as for too many open files.
                if !matches!(flaw, Flaw::Io(error) if !scan::is_lost(error)) {
                    self.forget(&wanted.name);
                }
            })?);
        }
        Ok(())
    }

    fn keep(self: Arc<Self>, last: &Name) -> Option<Box<dyn Send>> {
        let mut catalog = self.catalog.lock();
        let last = catalog.resolve(last).inspect(|&last| catalog.index.pin(last))?;
        Some(Box::new(Kept(self.clone(), last)))
    }
}

/// A pin on records that are being loaded.
struct Kept(Arc<Disk>, NodeId);

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.catalog.lock().index.unpin(self.1);
    }
}
