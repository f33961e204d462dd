//! The disk tier: a file for each run of a prompt's records, and a catalog of them in memory.
//!
//! Locks are taken in this order: `writable`, `folder`, `catalog`. Lookups take only the last, and
//! no I/O holds it.

mod catalog;
mod direct;
mod files;
mod folder;
mod inspect;
mod limit;
mod manifest;
mod read;
mod rebuild;
mod runs;
mod scan;
mod write;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use catalog::Catalog;
use files::{Files, SECTOR};
use folder::Folder;
pub use inspect::{DiskReport, inspect_disk, verify_disk};
use limit::Limiter;
pub use limit::WriteLimit;
use read::Loads;

use super::{Backend, Chain, Match, Query, Source, Stop, Written};
use crate::error::{Error, Result};
use crate::format::Name;
use crate::index::{ByTier, CacheEvents, EventPlan, Eviction, Hint, Tier, TierStats, Usage};
use crate::lock::PriorityMutex;
use crate::model::{Layout, Prompt};

/// A process that is still exiting may hold the folder for a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Disk {
    plan: DiskPlan,
    files: Files,
    /// Held throughout each write. It is false once the cache has closed.
    writable: Mutex<bool>,
    /// Held while files are made, shortened or removed, so that those happen in the catalog's order.
    /// It is `None` while the folder is missing, or another cache's.
    folder: Mutex<Option<Folder>>,
    catalog: PriorityMutex<Catalog>,
    limiter: Mutex<Limiter>,
    loads: Loads,
}

/// How a disk tier is set up.
pub(crate) struct DiskPlan {
    pub(crate) layout: Layout,
    /// Whether pages are a pool's blocks, in the engine's own order.
    pub(crate) opaque: bool,
    pub(crate) eviction: Eviction,
    pub(crate) tenant_share: f64,
    pub(crate) events: EventPlan,
}

impl Disk {
    pub(crate) fn open(path: &Path, budget: u64, plan: DiskPlan) -> Result<Self> {
        let disk = Self {
            files: Files::create_at(path)?,
            writable: Mutex::new(true),
            folder: Mutex::new(None),
            catalog: PriorityMutex::new(Catalog::new(budget, &plan)),
            limiter: Mutex::default(),
            loads: Loads::default(),
            plan,
        };
        let mut folder = disk.take_over(LOCK_PATIENCE)?;
        // A folder that cannot be written can still be read. The first write reports it.
        let _ = folder.prepare();
        let _ = disk.sweep(&mut folder);
        *disk.folder.lock() = Some(folder);
        Ok(disk)
    }

    /// Evicts down to the new budget, as far as loads allow.
    pub(crate) fn set_budget(&self, budget: u64) -> Result<()> {
        let _writing = self.writable.lock();
        self.settle();
        let mut catalog = self.catalog.lock_last();
        catalog.set_budget(budget);
        while catalog.index.evict_excess() {
            catalog.pause();
        }
        drop(catalog);
        self.with_folder(|folder| self.sweep(folder))
    }

    pub(crate) fn set_write_limit(&self, limit: Option<WriteLimit>) {
        self.limiter.lock().set(limit);
    }

    /// As for the index of memory.
    pub(crate) fn take_events(&self, with_snapshot: bool) -> [CacheEvents; 2] {
        let mut taken = self.catalog.lock().index.take_events(with_snapshot);
        let events = taken.iter_mut().flat_map(|taken| &mut taken.events);
        events.for_each(|event| event.tier = Tier::Disk);
        taken
    }

    /// Locks the folder, and fills the empty catalog from its files.
    fn take_over(&self, patience: Duration) -> Result<Folder> {
        let layout = self.plan.layout.digest(self.plan.opaque);
        let mut folder = Folder::lock(&self.files, layout, patience)?;
        let survey = scan::survey(&self.files)?;
        if !folder.has_manifest() && survey.iter().any(|file| !file.is_of(&layout)) {
            return Err(Error::OtherLayout(self.files.root().to_owned()));
        }
        folder.note_found(&survey);
        folder.strays = self.catalog.lock_last().rebuild(survey, &self.plan);
        Ok(folder)
    }

    /// Makes sure that the folder is still the one that was locked, and ready for records. If it has
    /// been replaced, the tier starts again from what the new one holds.
    fn claim_folder(&self) -> Result<()> {
        let mut held = self.folder.lock();
        if held.take_if(|folder| !folder.is_ours()).is_some() {
            tracing::warn!(folder = %self.files.root().display(), "the disk tier's folder was removed");
            self.catalog.lock_last().lose_everything();
        }
        match &mut *held {
            Some(folder) => folder,
            None => held.insert(self.take_over(Duration::ZERO)?),
        }
        .prepare()
    }

    /// Like [`claim_folder`](Self::claim_folder), for work that writes no record.
    fn hold_folder(&self) -> Result<()> {
        self.claim_folder().or_else(|error| self.folder.lock().as_ref().map(drop).ok_or(error))
    }

    fn with_folder<T>(&self, act: impl FnOnce(&mut Folder) -> Result<T>) -> Result<T> {
        let gone = || Error::NotAStore(self.files.root().to_owned());
        act(self.folder.lock().as_mut().ok_or_else(gone)?)
    }

    /// Brings the files in line with the catalog.
    fn sweep(&self, folder: &mut Folder) -> Result<()> {
        let mut catalog = self.catalog.lock_last();
        let (changes, free) = (catalog.take_changes(), catalog.free_bytes());
        drop(catalog);
        folder.remove_strays_beyond(free).and(folder.apply(changes))
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Disk").field(&self.files.root()).finish()
    }
}

impl Backend for Disk {
    fn tier(&self) -> Tier {
        Tier::Disk
    }

    fn is_local(&self) -> bool {
        true
    }

    /// With 8 MiB in each read, these keep an array of drives busy.
    fn readers(&self) -> usize {
        8
    }

    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        Ok(self.catalog.lock().find(query, self.clone()))
    }

    fn write(&self, chain: &Chain, source: &dyn Source) -> Written {
        let writable = self.writable.lock();
        if *writable { self.write_chain(chain, source) } else { Stop::Gone.into() }
    }

    fn wants_chances(&self) -> bool {
        self.limiter.lock().has_limit()
    }

    fn purge(&self, tenant: Option<&str>, _deadline: Instant) -> Result<()> {
        if !self.folder.lock().as_ref().is_some_and(Folder::is_ours) {
            let _writing = self.writable.lock();
            self.hold_folder()?;
        }
        self.with_folder(|folder| {
            self.catalog.lock_last().index.purge(tenant);
            self.settle();
            self.sweep(folder)?;
            folder.finish_purge()
        })
    }

    fn probe(&self, prompt: &Prompt<'_>) -> usize {
        self.catalog.lock().index.find(prompt).best(prompt).tokens
    }

    fn forget(&self, name: &Name) {
        let mut catalog = self.catalog.lock();
        catalog.resolve(name).into_iter().for_each(|id| catalog.index.discard(id));
    }

    fn revive(&self) {
        self.catalog.lock_last().lift_ceiling();
    }

    fn settle(&self) {
        let mut catalog = self.catalog.lock_last();
        while catalog.close_oldest() {
            catalog.pause();
        }
    }

    fn end_flush(&self) -> Result<()> {
        let _writing = self.writable.lock();
        let held = self.hold_folder();
        let mut catalog = self.catalog.lock_last();
        while catalog.release_coldest() || catalog.index.evict_excess() {
            catalog.pause();
        }
        catalog.runs.save_times();
        let prompts = std::mem::take(&mut catalog.flushed_in_vain);
        drop(catalog);
        held?;
        self.with_folder(|folder| self.sweep(folder).and(folder.sync()))?;
        if prompts > 0 { Err(Error::Unwritten { tier: Tier::Disk, prompts }) } else { Ok(()) }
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
        Some((
            catalog.index.counters(ByTier([0, SECTOR]), self.plan.layout.page_bytes()).tiers
                [Tier::Host],
            usage,
        ))
    }

    fn close(&self) {
        *self.writable.lock() = false;
        self.catalog.lock_last().runs.save_times();
        if let Some(mut folder) = self.folder.lock().take().filter(Folder::is_ours) {
            let _ = self.sweep(&mut folder);
        }
    }
}
