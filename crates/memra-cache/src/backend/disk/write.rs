//! Writing a prompt's records.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::Disk;
use super::folder::{BLOCK, Incoming};
use crate::backend::{Chain, Link, Source, Written};
use crate::error::Result;
use crate::index::NodeRef;

const MOST_WRITERS: u64 = 4;
/// Less than this is not worth another writer.
const BYTES_A_WRITER: u64 = 4 << 20;

/// A record that the catalog has made room for.
struct Planned<'a> {
    /// Its number in the chain.
    number: usize,
    link: &'a Link,
    node: NodeRef,
}

impl Disk {
    pub(super) fn write_chain(&self, chain: &Chain, source: &dyn Source) -> Result<Written> {
        let mut catalog = self.catalog.lock_last();
        while catalog.close_overdue() {
            catalog.pause();
        }
        let Some((mut last, since)) = catalog.open(chain) else { return Ok(Written::Orphaned) };
        let mut known = 0;
        while let Some(Link { header, .. }) = chain.links.get(known)
            && let Some(child) = catalog.index.child(last, &header.key())
        {
            // A checkpoint that has gained its logits replaces the one without.
            if catalog.index.checkpoint(child).is_some_and(|old| header.has_planes_beyond(old)) {
                catalog.index.discard(child);
                break;
            }
            catalog.index.move_pin(last, child);
            (known, last) = (known + 1, child);
            catalog.pause();
        }
        drop(catalog);

        let mut planned = Vec::new();
        for (number, link) in chain.links.iter().enumerate().skip(known) {
            let Link { name, header, .. } = link;
            let checkpoint = header.fit(&self.plan.layout, self.plan.opaque).ok().flatten();
            let header_bytes = header.encode(BLOCK).len();
            let mut catalog = self.catalog.lock_last();
            let Ok(id) = catalog.add(last, header, header_bytes, checkpoint, *name) else { break };
            last = id;
            planned.push(Planned { number, link, node: catalog.index.reference(id) });
        }
        let refused = known + planned.len() < chain.links.len()
            && self.catalog.lock_last().index.is_live(last);

        let swept = self.sweep(&mut self.folder.lock());
        let written = self.write_records(&planned, source);
        let mut catalog = self.catalog.lock_last();
        let links = known
            + planned
                .iter()
                .take_while(|record| catalog.index.resolve(record.node).is_some())
                .count();
        // Records that were not written must give their room back at once.
        match catalog.index.last_live(last) {
            Some(live) => {
                catalog.index.move_pin(last, live);
                catalog.keep_open(live, since);
            }
            None => catalog.index.unpin(last),
        }
        swept
            .and(written)
            .map(|()| if refused { Written::Full(links) } else { Written::Links(links) })
    }

    /// Writes the records side by side. They are put in place in order, so none is ever an orphan.
    fn write_records(&self, planned: &[Planned<'_>], source: &dyn Source) -> Result<()> {
        let (next, committed, turn) = (AtomicUsize::new(0), Mutex::new(0), Condvar::new());
        let work = || {
            let mut result = Ok(());
            loop {
                let place = next.fetch_add(1, Ordering::Relaxed);
                let Some(record) = planned.get(place) else { return result };
                let incoming = self.write_incoming(record, source);
                let mut committed = committed.lock();
                turn.wait_while(&mut committed, |committed| *committed != place);
                result = result.and(self.commit(record, incoming));
                *committed += 1;
                turn.notify_all();
            }
        };
        let bytes: u64 = planned.iter().map(|record| record.link.header.payload_bytes).sum();
        thread::scope(|threads| {
            let spawn = |_| thread::Builder::new().spawn_scoped(threads, work).ok();
            let helpers: Vec<_> =
                (1..MOST_WRITERS.min(1 + bytes / BYTES_A_WRITER)).filter_map(spawn).collect();
            let ours = work();
            helpers
                .into_iter()
                .map(|helper| helper.join().expect("a disk writer panicked"))
                .fold(ours, Result::and)
        })
    }

    fn is_wanted(&self, record: &Planned<'_>) -> bool {
        self.catalog.lock_last().index.resolve(record.node).is_some()
    }

    /// Writes one record under a temporary name. `None` if its entry has gone or is damaged.
    fn write_incoming(
        &self,
        record: &Planned<'_>,
        source: &dyn Source,
    ) -> Result<Option<Incoming>> {
        if !self.is_wanted(record) {
            return Ok(None);
        }
        let mut incoming =
            self.files.create(&record.link.name, record.link.header.encode(BLOCK))?;
        let sound = source.read(record.number, &mut |bytes| incoming.append(bytes))?;
        // An entry of no bytes still has its header to write.
        incoming.append(&[])?;
        Ok(sound.then_some(incoming))
    }

    /// Puts a written record in place, or discards its entry and all that follow it.
    fn commit(&self, record: &Planned<'_>, incoming: Result<Option<Incoming>>) -> Result<()> {
        let mut folder = self.folder.lock();
        let swept = self.sweep(&mut folder);
        let placed = incoming.and_then(|incoming| {
            incoming
                .filter(|_| self.is_wanted(record))
                .map(|incoming| folder.commit(incoming))
                .transpose()
        });
        let index = &mut self.catalog.lock_last().index;
        match placed {
            Ok(Some(())) => _ = index.publish(record.node, record.link.header.checksum),
            _ => index.discard(record.node.id()),
        }
        placed.and(swept)
    }
}
