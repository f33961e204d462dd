//! The disk tier: a file for each record, and a book of them in memory.

mod folder;
mod inspect;
mod rebuild;

use std::io::Seek;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use memra_pinned::Checksum;
use parking_lot::{Condvar, Mutex};

use folder::{BLOCK, Folder, Incoming};
pub use inspect::{DiskReport, inspect_disk, verify_disk};

use super::fetch::{Arrival, Wanted};
use super::spill::{Chain, Sink};
use crate::book::{Book, Cost, Level, NodeRef, Prompt, Refusal, TierPlan};
use crate::lease::Hit;
use crate::policy::Occasion;
use crate::read::Reader;
use crate::record::{Flaw, Header, Name};
use crate::shared::{Entry, Shared};
use crate::table::{NodeId, Table};
use crate::{Checkpoint, Eviction, Layout, Result, Stats, Tier};

/// Set aside for the folder itself, and for each file's entry in it.
const FOLDER_BYTES: u64 = 16 << 10;
const ENTRY_BYTES: u64 = 160;
/// Less than this is not worth a second writer.
const BYTES_A_WRITER: u64 = 4 << 20;

pub(crate) struct Disk {
    /// Held while files are renamed or removed, so that those happen in the book's order. It comes
    /// before the catalog's lock, which lookups take and no I/O holds.
    folder: Mutex<Folder>,
    files: folder::Files,
    catalog: Mutex<Catalog>,
}

struct Catalog {
    book: Book,
    names: Table<Name>,
    /// Files that the book no longer has, children before their parents.
    doomed: Vec<Name>,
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
        let layout = plan.layout;
        let folder = Folder::open(path, &layout.digest(plan.opaque))?;
        let key_len = layout.page_tokens() + layout.lookahead();
        let page_cost = cost((key_len * 4 + 512).next_multiple_of(BLOCK), layout.page_bytes());
        let blocks = budget.saturating_sub(FOLDER_BYTES) as f64
            / (page_cost.bytes + ENTRY_BYTES) as f64
            * f64::from(page_cost.frames[1]);
        let frames = (blocks as u32).min(u32::MAX - 1);
        let tier = TierPlan {
            frames,
            budget,
            policy: plan.eviction.policy((frames / page_cost.frames[1]) as usize),
        };
        let mut book = Book::single_tier(key_len, page_cost, tier, plan.tenant_share);
        (book.pages_need_checkpoint, book.discarded) =
            (layout.needs_checkpoint(), Some(Vec::new()));
        let mut catalog = Catalog { book, names: Table::default(), doomed: Vec::new() };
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
    pub(crate) fn probe(&self, shared: &Shared, prompt: &Prompt<'_>) -> usize {
        Hit::best_of(shared, prompt, self.catalog.lock().book.find(prompt)).tokens
    }

    /// Counts as a use of what matches. Returns the hit if it is of more than `resident` tokens.
    pub(super) fn find(
        &self,
        shared: &Shared,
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
            .and_then(|(node, checkpoint)| Some((book.index.resolve(node)?, checkpoint)));
        book.touch(Occasion::Lookup, last, checkpoint.as_ref().map(|&(id, _)| id));
        (hit.tokens > resident).then(|| Wanted {
            tier: Tier::Disk,
            pages: book
                .index
                .path(book.page_at(last, hit.pages))
                .into_iter()
                .map(|id| names[id])
                .collect(),
            checkpoint: checkpoint.map(|(id, checkpoint)| (names[id], checkpoint)),
            purges,
        })
    }

    pub(super) fn read(
        &self,
        shared: &Shared,
        arrival: &Arrival,
        memory: &mut [&mut [u8]],
    ) -> Result<Checksum> {
        let mut read = || -> Result<Checksum, Flaw> {
            let mut file = self.files.open(&arrival.name)?;
            let (header, _) = Header::read_whole(&mut file)?;
            let checksum = arrival.accept(shared, &header)?;
            let start = file.stream_position()?;
            folder::read_at(&file, start, memory)?;
            Ok(checksum)
        };
        read().map_err(|flaw| {
            self.forget(shared, &arrival.entry);
            flaw.into()
        })
    }

    /// Drops the disk's copy of a pinned entry, which is unreadable or wrong.
    pub(crate) fn forget(&self, shared: &Shared, entry: &Entry) {
        let Some((owner, keys)) = shared.book.lock().keys_to(entry.node) else { return };
        let book = &mut self.catalog.lock().book;
        let found = book.root(&owner).and_then(|root| {
            keys.iter().try_fold(root, |parent, key| book.index.child(parent, &key.as_key()))
        });
        found.into_iter().for_each(|id| book.discard(id));
    }

    pub(super) fn purge(&self, tenant: &str) -> Result<()> {
        self.change(|catalog| catalog.book.discard_trees(|owner| owner.tenant == tenant)).1?;
        self.folder.lock().remove_stuck()?;
        self.sync()
    }

    pub(super) fn sync(&self) -> Result<()> {
        let mut folder = self.folder.lock();
        self.sweep(&mut folder).and(folder.sync())
    }

    /// Gives up the folder, which threads that are still ending must not touch.
    pub(crate) fn close(&self) {
        self.folder.lock().unlock();
    }

    pub(crate) fn with_book(&self, change: impl FnOnce(&mut Book)) {
        change(&mut self.catalog.lock().book);
    }

    pub(crate) fn describe(&self, stats: &mut Stats) {
        let book = &self.catalog.lock().book;
        book.describe(Level::Host, Tier::Disk, BLOCK as u64, stats);
        (stats.disk.entries, stats.disk.evictions) =
            (book.stats.host.entries, book.stats.host.evictions);
        stats.disk.errors += book.stats.host.errors;
    }

    /// Writes one record under a temporary name. `None` if its entry has gone or is damaged.
    fn write_incoming(
        &self,
        shared: &Shared,
        reader: &mut Reader,
        (node, header): &(NodeRef, Header),
        name: &Name,
    ) -> Result<Option<Incoming>> {
        let mut incoming = self.files.create(name)?;
        incoming.append(&header.encode(BLOCK))?;
        Ok(reader.read_node(shared, *node, |bytes| incoming.append(bytes))?.then_some(incoming))
    }

    /// Puts a written record in place, or discards its entry and all that follow it.
    fn commit(
        &self,
        id: NodeId,
        header: &Header,
        incoming: Result<Option<Incoming>>,
    ) -> Result<()> {
        let mut folder = self.folder.lock();
        let swept = self.sweep(&mut folder);
        let wanted = self.catalog.lock().book.index[id].is_live();
        let placed = incoming.and_then(|incoming| {
            incoming.filter(|_| wanted).map(|incoming| folder.commit(incoming)).transpose()
        });
        let book = &mut self.catalog.lock().book;
        match placed {
            Ok(Some(())) => _ = book.publish(id, header.checksum),
            _ => book.discard(id),
        }
        placed.and(swept)
    }
}

impl Sink for Disk {
    fn write(&self, shared: &Shared, chain: &mut Chain, readers: &mut [Reader]) -> Result<bool> {
        let now = (shared.clock)();
        let start = self.change(|catalog| {
            catalog.book.now = catalog.book.now.max(now);
            catalog.follow(chain)
        });
        let Some((known, parent, parent_name)) = start.0 else { return Ok(true) };
        let names = chain.name_from(known, parent_name);
        let links = &chain.links[known..];
        let described = |(_, header): &(_, Header)| {
            (
                header.encode(BLOCK).len(),
                header.fit(&shared.layout, shared.memory.pool().is_some()).ok().flatten(),
            )
        };
        let described: Vec<_> = links.iter().map(described).collect();
        let ((ids, last), swept) = self.change(|catalog| {
            let (mut ids, mut last) = (Vec::new(), parent);
            for (((_, header), name), (header_bytes, checkpoint)) in
                links.iter().zip(&names).zip(described)
            {
                let Ok(id) = catalog.add(last, header, header_bytes, checkpoint, *name) else {
                    break;
                };
                last = id;
                ids.push(id);
            }
            catalog.book.touch_end(last);
            (ids, last)
        });

        // Records are written side by side, and put in place in order, so none is ever an orphan.
        let (next, committed, turn) = (AtomicUsize::new(0), Mutex::new(0), Condvar::new());
        let work = |reader: &mut Reader| {
            let mut result = Ok(());
            while let Some(link) =
                Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&link| link < ids.len())
            {
                let wanted = self.catalog.lock().book.index[ids[link]].is_live();
                let incoming = if wanted {
                    self.write_incoming(shared, reader, &links[link], &names[link])
                } else {
                    Ok(None)
                };
                let mut committed = committed.lock();
                turn.wait_while(&mut committed, |committed| *committed != link);
                result = result.and(self.commit(ids[link], &links[link].1, incoming));
                *committed += 1;
                turn.notify_all();
            }
            result
        };
        let helpers =
            links.iter().map(|(_, header)| header.payload_bytes).sum::<u64>() / BYTES_A_WRITER;
        let (ours, spare) = readers.split_first_mut().expect("a spiller has readers");
        let written = thread::scope(|threads| {
            let spawn = |reader| thread::Builder::new().spawn_scoped(threads, || work(reader)).ok();
            let helpers: Vec<_> =
                spare.iter_mut().take(helpers as usize).filter_map(spawn).collect();
            let ours = work(ours);
            helpers
                .into_iter()
                .map(|helper| helper.join().expect("a disk writer panicked"))
                .fold(ours, Result::and)
        });
        let released = self.change(|catalog| catalog.book.unpin(last)).1;
        swept.and(written).and(released).map(|()| ids.len() == links.len())
    }
}

impl Catalog {
    /// Pins the last of `chain` that the disk has, or the root. Returns how many links that is.
    fn follow(&mut self, chain: &Chain) -> Option<(usize, NodeId, Name)> {
        let root = self.book.pin_root(&chain.owner).ok()?;
        let (mut known, mut last) = (0, root);
        while let Some(child) = chain
            .links
            .get(known)
            .and_then(|(_, header)| self.book.index.child(last, &header.key()))
        {
            // A checkpoint that has gained its logits replaces the one without.
            if self.book.index[child]
                .checkpoint()
                .is_some_and(|old| chain.links[known].1.has_planes_beyond(old))
            {
                self.book.discard(child);
                break;
            }
            (known, last) = (known + 1, child);
        }
        self.book.move_pin(root, last);
        Some((known, last, if known == 0 { chain.owner.name } else { self.names[last] }))
    }

    /// Makes room for a record after `parent`, whose pin passes to it.
    fn add(
        &mut self,
        parent: NodeId,
        header: &Header,
        header_bytes: usize,
        checkpoint: Option<std::sync::Arc<Checkpoint>>,
        name: Name,
    ) -> Result<NodeId, Refusal> {
        if !self.book.index[parent].is_live() {
            return Err(Refusal::Stale);
        }
        let cost = cost(header_bytes, header.payload_bytes);
        let special =
            (checkpoint.is_some() || cost != self.book.page_cost).then_some((checkpoint, cost));
        let id = self.book.admit_to_host(parent, &header.key(), special)?;
        // The new entry may have the id of one that was evicted for it.
        self.note_discards();
        self.names.grow_to(id)[0] = name;
        Ok(id)
    }

    fn note_discards(&mut self) {
        let discarded = self.book.discarded.iter_mut().flat_map(|discarded| discarded.drain(..));
        self.doomed.extend(discarded.map(|id| self.names[id]));
    }
}

fn cost(header_bytes: usize, payload_bytes: u64) -> Cost {
    let blocks = (header_bytes as u64 + payload_bytes).div_ceil(BLOCK as u64);
    Cost { frames: [u32::MAX, blocks.try_into().unwrap_or(u32::MAX)], bytes: blocks * BLOCK as u64 }
}
