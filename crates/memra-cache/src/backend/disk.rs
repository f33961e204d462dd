//! The disk tier: a file for each record, and a book of them in memory.

mod catalog;
mod direct;
mod folder;
mod inspect;
mod rebuild;
mod scan;
mod write;

use std::io::Seek;
use std::path::Path;

use memra_pinned::Checksum;
use parking_lot::Mutex;

use catalog::Catalog;
use folder::{BLOCK, Folder};
pub use inspect::{DiskReport, inspect_disk, verify_disk};

use crate::format::{Flaw, Header};
use crate::index::hit::Hit;
use crate::index::policy::Occasion;
use crate::index::{Index, Level, Prompt};
use crate::request::runtime::{Entry, Runtime};
use crate::tiering::load::{Arrival, Wanted};
use crate::{Eviction, Layout, Result, Stats, Tier};

pub(crate) struct Disk {
    /// Held while files are renamed or removed, so that those happen in the book's order. It comes
    /// before the catalog's lock, which lookups take and no I/O holds.
    folder: Mutex<Folder>,
    files: folder::Files,
    catalog: Mutex<Catalog>,
}

/// How a disk tier is set up.
pub(crate) struct DiskPlan<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) opaque: bool,
    pub(crate) eviction: Eviction,
    pub(crate) tenant_share: f64,
}

impl Disk {
    pub(crate) fn open(path: &Path, budget: u64, plan: &DiskPlan<'_>) -> Result<Self> {
        let folder = Folder::open(path, &plan.layout.digest(plan.opaque))?;
        let mut catalog = Catalog::new(budget, plan);
        catalog.rebuild(&folder.files, plan)?;
        let disk = Self {
            files: folder.files.clone(),
            folder: Mutex::new(folder),
            catalog: Mutex::new(catalog),
        };
        // A folder that cannot be written can still be read.
        let _ = disk.change(|_| ());
        Ok(disk)
    }

    /// Changes the catalog, then removes the files that it has let go of.
    fn change<T>(&self, change: impl FnOnce(&mut Catalog) -> T) -> (T, Result<()>) {
        let mut folder = self.folder.lock();
        let changed = change(&mut self.catalog.lock());
        (changed, self.sweep(&mut folder))
    }

    fn sweep(&self, folder: &mut Folder) -> Result<()> {
        let mut catalog = self.catalog.lock();
        catalog.note_discards();
        let doomed = std::mem::take(&mut catalog.doomed);
        drop(catalog);
        doomed.iter().map(|name| folder.remove(name)).fold(Ok(()), Result::and)
    }

    /// The length of the disk's hit.
    pub(crate) fn probe(&self, shared: &Runtime, prompt: &Prompt<'_>) -> usize {
        Hit::best_of(shared, prompt, self.catalog.lock().book.find(prompt)).tokens
    }

    /// Counts as a use of what matches. Returns the hit if it is of more than `resident` tokens.
    pub(crate) fn find(
        &self,
        shared: &Runtime,
        prompt: &Prompt<'_>,
        resident: usize,
    ) -> Option<Wanted> {
        let (purges, now) = (shared.purges(), (shared.clock)());
        let Catalog { book, names, .. } = &mut *self.catalog.lock();
        book.now = book.now.max(now);
        let found = book.find(prompt);
        let last = found.last?;
        let hit = Hit::best_of(shared, prompt, found);
        let checkpoint = hit
            .checkpoint
            .and_then(|(node, checkpoint)| Some((book.tree.resolve(node)?, checkpoint)));
        book.touch(Occasion::Lookup, last, checkpoint.as_ref().map(|&(id, _)| id));
        (hit.tokens > resident).then(|| Wanted {
            tier: Tier::Disk,
            pages: book
                .tree
                .path(book.page_at(last, hit.pages))
                .into_iter()
                .map(|id| names[id])
                .collect(),
            checkpoint: checkpoint.map(|(id, checkpoint)| (names[id], checkpoint)),
            purges,
        })
    }

    pub(crate) fn read(
        &self,
        shared: &Runtime,
        arrival: &Arrival,
        memory: &mut [&mut [u8]],
    ) -> Result<Checksum> {
        let mut read = || -> Result<Checksum, Flaw> {
            let mut file = self.files.open(&arrival.name)?;
            let (header, _) = Header::read_whole(&mut file)?;
            let checksum = arrival.accept(shared, &header)?;
            let start = file.stream_position()?;
            direct::read_at(&file, start, memory)?;
            Ok(checksum)
        };
        read().map_err(|flaw| {
            // A record outlives a passing refusal, such as for too many open files.
            if !matches!(&flaw, Flaw::Io(error) if !scan::is_lost(error)) {
                self.forget(shared, &arrival.entry);
            }
            flaw.into()
        })
    }

    /// Drops the disk's copy of a pinned entry, which is unreadable or wrong.
    pub(crate) fn forget(&self, shared: &Runtime, entry: &Entry) {
        let Some((owner, keys)) = shared.book.lock().keys_to(entry.node) else { return };
        let book = &mut self.catalog.lock().book;
        let found = book.root(&owner).and_then(|root| {
            keys.iter().try_fold(root, |parent, key| book.tree.child(parent, &key.as_key()))
        });
        found.into_iter().for_each(|id| book.discard(id));
    }

    pub(crate) fn purge(&self, tenant: &str) -> Result<()> {
        self.change(|catalog| catalog.book.discard_trees(|owner| owner.tenant == tenant)).1?;
        self.folder.lock().remove_stuck()?;
        self.sync()
    }

    pub(crate) fn sync(&self) -> Result<()> {
        let mut folder = self.folder.lock();
        self.sweep(&mut folder).and(folder.sync())
    }

    /// Gives up the folder, which threads that are still ending must not touch.
    pub(crate) fn close(&self) {
        self.folder.lock().unlock();
    }

    pub(crate) fn with_book(&self, change: impl FnOnce(&mut Index)) {
        change(&mut self.catalog.lock().book);
    }

    pub(crate) fn describe(&self, stats: &mut Stats) {
        let book = &self.catalog.lock().book;
        book.describe(Level::Host, Tier::Disk, BLOCK as u64, stats);
        (stats.disk.entries, stats.disk.evictions) =
            (book.stats.host.entries, book.stats.host.evictions);
        stats.disk.errors += book.stats.host.errors;
    }
}
