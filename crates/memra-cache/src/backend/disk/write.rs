//! Writing a prompt's records.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::Disk;
use super::folder::{BLOCK, Incoming};
use crate::Result;
use crate::format::{Header, Name};
use crate::index::NodeRef;
use crate::index::node_map::NodeId;
use crate::request::runtime::Runtime;
use crate::tiering::read::Reader;
use crate::tiering::spill::{Chain, Sink};

/// Less than this is not worth a second writer.
const BYTES_A_WRITER: u64 = 4 << 20;

impl Sink for Disk {
    fn write(&self, shared: &Runtime, chain: &mut Chain, readers: &mut [Reader]) -> Result<bool> {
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

        let written = self.write_records(shared, readers, links, &names, &ids);
        let released = self.change(|catalog| catalog.book.unpin(last)).1;
        swept.and(written).and(released).map(|()| ids.len() == links.len())
    }
}

impl Disk {
    /// Writes the first of `links`, which the catalog has as `ids`, side by side. They are put in
    /// place in order, so none is ever an orphan.
    fn write_records(
        &self,
        shared: &Runtime,
        readers: &mut [Reader],
        links: &[(NodeRef, Header)],
        names: &[Name],
        ids: &[NodeId],
    ) -> Result<()> {
        let (next, committed, turn) = (AtomicUsize::new(0), Mutex::new(0), Condvar::new());
        let work = |reader: &mut Reader| {
            let mut result = Ok(());
            while let Some(link) =
                Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&link| link < ids.len())
            {
                let wanted = self.catalog.lock().book.tree[ids[link]].is_live();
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
        thread::scope(|threads| {
            let spawn = |reader| thread::Builder::new().spawn_scoped(threads, || work(reader)).ok();
            let helpers: Vec<_> =
                spare.iter_mut().take(helpers as usize).filter_map(spawn).collect();
            let ours = work(ours);
            helpers
                .into_iter()
                .map(|helper| helper.join().expect("a disk writer panicked"))
                .fold(ours, Result::and)
        })
    }

    /// Writes one record under a temporary name. `None` if its entry has gone or is damaged.
    fn write_incoming(
        &self,
        shared: &Runtime,
        reader: &mut Reader,
        (node, header): &(NodeRef, Header),
        name: &Name,
    ) -> Result<Option<Incoming>> {
        let mut incoming = self.files.create(name, header.encode(BLOCK))?;
        let sound = reader.read_node(shared, *node, |bytes| incoming.append(bytes))?;
        // An entry of no bytes still has its header to write.
        incoming.append(&[])?;
        Ok(sound.then_some(incoming))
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
        let wanted = self.catalog.lock().book.tree[id].is_live();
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
