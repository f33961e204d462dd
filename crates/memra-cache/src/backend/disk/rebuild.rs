//! Rebuilding the catalog from the records' headers.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;

use super::files::{BLOCK, FileName};
use super::runs::{Place, RunId, Slot};
use super::scan::{Scanned, ScannedFile};
use super::{Catalog, DiskPlan};
use crate::backend::Record;
use crate::format::{Flaw, Name, Origin};
use crate::index::{NodeId, Occasion, Tier};
use crate::model::{Owner, Scope};

/// A record's file and its position there.
type Address = (usize, usize);

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Undecided,
    Kept(NodeId),
    /// The budget has no room for it, or for a record before it.
    Surplus,
    /// A record before it is missing, or it does not suit its place.
    Unreachable,
}

struct Rebuild<'a> {
    catalog: &'a mut Catalog,
    plan: &'a DiskPlan,
    files: &'a [ScannedFile],
    runs: Vec<RunId>,
    /// Of several copies of a record, the one in the file that was used last.
    addresses: HashMap<Name, Address, foldhash::fast::RandomState>,
    fates: Vec<Vec<Fate>>,
    owners: HashMap<Arc<Origin>, Arc<Owner>>,
}

impl Catalog {
    /// Keeps the most recently used prompts that the budget has room for, and has the rest cut off.
    /// Tenants' shares play no part, since they may be raised once the cache is open.
    ///
    /// Returns the files that are neither in the catalog nor known to be useless, with their sizes.
    pub(super) fn rebuild(
        &mut self,
        mut files: Vec<ScannedFile>,
        plan: &DiskPlan,
    ) -> Vec<(FileName, u64)> {
        let layout = plan.layout.digest(plan.opaque);
        let is_unread = |file: &ScannedFile| matches!(&file.flaw, Some(Flaw::Io(error)) if error.kind() != ErrorKind::NotFound);
        let stray = |file: &ScannedFile| (file.name.clone(), file.len);
        let some_are_unread = files.iter().any(is_unread);
        let mut strays: Vec<_> = files
            .extract_if(.., |file| is_unread(file) || !file.is_of(&layout))
            .map(|file| stray(&file))
            .collect();
        strays.iter().for_each(|_| self.count_error());
        files.sort_unstable_by(|a, b| (b.used, &b.name).cmp(&(a.used, &a.name)));

        self.index.suspend_shares(true);
        let evictions = self.index.evictions(Tier::Host);
        let mut rebuild = Rebuild::new(self, plan, &files);
        let ends: Vec<_> = (0..files.len()).filter_map(|file| rebuild.keep_file(file)).collect();
        let Rebuild { runs, fates, .. } = rebuild;
        // A reused id would put a record after another prompt's page.
        assert_eq!(self.index.evictions(Tier::Host), evictions, "rebuilding evicts nothing");
        self.index.suspend_shares(false);
        for &end in ends.iter().rev() {
            self.index.touch_end(Occasion::Store { reply_tokens: 0 }, end);
        }

        for ((file, id), fates) in files.iter().zip(runs).zip(fates) {
            if file.flaw.is_some() || fates.contains(&Fate::Unreachable) {
                self.count_error();
            }
            let run = self.runs.get_mut(id);
            run.may_grow = false;
            if some_are_unread && fates.first() == Some(&Fate::Unreachable) {
                self.runs.abandon(id);
                strays.push(stray(file));
            } else if !matches!(fates.last(), Some(Fate::Kept(_)))
                || file.flaw.is_some()
                || file.len > run.end().next_multiple_of(BLOCK)
            {
                self.runs.shorten(id);
            }
        }
        strays
    }
}

impl<'a> Rebuild<'a> {
    fn new(catalog: &'a mut Catalog, plan: &'a DiskPlan, files: &'a [ScannedFile]) -> Self {
        let mut addresses = HashMap::default();
        addresses.reserve(files.iter().map(|file| file.records.len()).sum());
        for (number, file) in files.iter().enumerate().rev() {
            let records = file.records.iter().enumerate();
            addresses.extend(records.map(|(position, record)| (record.name, (number, position))));
        }
        let start = |file: &ScannedFile| {
            let pages_before = file.records.first().map_or(0, |first| first.header.pages_before);
            catalog.runs.start(file.name.clone(), pages_before, file.used)
        };
        let runs = files.iter().map(start).collect();
        let fates = files.iter().map(|file| vec![Fate::Undecided; file.records.len()]).collect();
        Self { catalog, plan, files, runs, addresses, fates, owners: HashMap::new() }
    }

    fn record(&self, (file, position): Address) -> &'a Scanned {
        &self.files[file].records[position]
    }

    /// Decides on a file's records and all that they follow. Returns the last that it added.
    fn keep_file(&mut self, file: usize) -> Option<NodeId> {
        let (mut next, mut path) = (self.files[file].records.last()?.name, Vec::new());
        let mut fate = loop {
            let Some(&(file, position)) = self.addresses.get(&next) else {
                break Fate::Unreachable;
            };
            if self.fates[file][position] != Fate::Undecided {
                break self.fates[file][position];
            }
            path.push((file, position));
            let header = &self.record((file, position)).header;
            if header.pages_before == 0 {
                break Fate::Undecided;
            }
            next = header.parent;
        };
        let origin = &self.record(*path.last()?).header.origin;
        let owner = self.owner(origin);
        let index = &mut self.catalog.index;
        match fate {
            Fate::Undecided => {
                fate = Fate::Kept(index.pin_root(&owner).expect("this generation never ends"))
            }
            Fate::Kept(parent) => index.pin(parent),
            _ => {}
        }
        let first = fate;
        let mut last = first;
        for address in path.into_iter().rev() {
            if let Fate::Kept(parent) = fate {
                fate = self.keep_record(parent, address);
                last = if matches!(fate, Fate::Kept(_)) { fate } else { last };
            }
            self.fates[address.0][address.1] = fate;
        }
        let Fate::Kept(end) = last else { return None };
        self.catalog.index.unpin(end);
        (last != first).then_some(end)
    }

    /// Adds a record after `parent`, whose pin passes to it. It evicts nothing.
    fn keep_record(&mut self, parent: NodeId, address: Address) -> Fate {
        let &Scanned { name, ref header, offset, room } = self.record(address);
        let follows = header.pages_before == 0 || {
            let before = &self.record(self.addresses[&header.parent]).header;
            before.checkpoint.is_none()
                && before.pages_before + 1 == header.pages_before
                && before.origin == header.origin
        };
        let (true, Ok(checkpoint)) = (follows, header.fit(&self.plan.layout, self.plan.opaque))
        else {
            return Fate::Unreachable;
        };
        let catalog = &mut *self.catalog;
        let fits = room <= catalog.free_bytes();
        let Some(Ok(node)) = fits.then(|| catalog.admit(parent, header, checkpoint, room)) else {
            return Fate::Surplus;
        };
        let place = Place { run: self.runs[address.0], position: address.1 };
        let slot = Slot { node, offset, bytes: header.stored_bytes() };
        catalog.list(Record { name, packed: header.packed() }, place, slot);
        catalog.index.publish(catalog.index.reference(node), header.checksum);
        Fate::Kept(node)
    }

    fn owner(&mut self, origin: &Arc<Origin>) -> Arc<Owner> {
        let make = || {
            let scope = Scope::first(origin.model.clone(), origin.layout, Default::default());
            scope.tenant(&origin.tenant).namespace(&origin.namespace).owner
        };
        self.owners.entry(origin.clone()).or_insert_with(make).clone()
    }
}
