//! One batch of records: making room for it, writing its payloads, and committing it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use memra_pinned::Checksum;

use super::Progress;
use crate::backend::disk::files::{BLOCK, FileName, SECTOR, padded};
use crate::backend::disk::runs::{Place, Slot};
use crate::backend::disk::scan::batch_overhead;
use crate::backend::disk::{Disk, direct};
use crate::backend::{Chain, Link, Payloads, Record, Source, Stop, Written};
use crate::error::Error;
use crate::format::BatchStart;
use crate::index::{NodeRef, Refusal};

pub(super) struct Batch {
    file: File,
    /// Where its headers go.
    head: Range<u64>,
    records: Vec<Planned>,
    payloads: Box<dyn Payloads>,
    /// How many of the records have their payloads in the file.
    sound: io::Result<usize>,
}

/// A record that the catalog has made room for.
struct Planned {
    node: NodeRef,
    header: Vec<u8>,
    checksum: Checksum,
    room: Range<u64>,
}

impl Disk {
    /// Fetches `links`, evicts for them and opens their file. If the batch has only the first of
    /// them, the reason comes with it.
    pub(super) fn admit(
        &self,
        chain: &Chain,
        links: Range<usize>,
        source: &dyn Source,
        may_append: bool,
        progress: &mut Progress,
    ) -> Result<(Batch, Option<Stop>), Stop> {
        let payloads = source.fetch(links.clone())?;
        let fetched = chain.links[links.clone()].iter().zip(payloads.list());
        let headers: Vec<_> = fetched
            .map(|(Link { name, header, bindings, .. }, payload)| {
                (*name, header.with_sections(&payload.sections), bindings)
            })
            .map(|(name, header, bindings)| (name, header.encode(), header, bindings))
            .collect();
        let mut refusal = (headers.len() < links.len()).then_some(Stop::Gone);
        let encoded: usize = headers.iter().map(|(_, encoded, ..)| encoded.len()).sum();
        let head_bytes = ((BatchStart::BYTES + encoded) as u64).next_multiple_of(BLOCK);
        let (mut limiter, mut overhead) = (self.limiter.lock(), batch_overhead(head_bytes));

        let mut catalog = self.catalog.lock_last();
        catalog.note_discards();
        let parent = catalog.place(progress.last).filter(|_| may_append);
        let appended = parent.and_then(|parent| catalog.runs.after(parent));
        let (mut place, start) = appended.map_or((None, 0), |(place, start)| (Some(place), start));
        let (head, mut records) = (start..start + head_bytes, Vec::<Planned>::new());
        let name = place
            .map_or_else(FileName::random, |place| catalog.runs.get_mut(place.run).file.clone());
        for (record_name, encoded, header, bindings) in headers {
            let offset = records.last().map_or(head.end, |last| last.room.end);
            let bytes = header.stored_bytes();
            let room = padded(bytes) + std::mem::take(&mut overhead);
            if !limiter.allows(room) {
                refusal = Some(Stop::Limit);
                break;
            }
            let checkpoint = header.fit(&self.plan.layout, self.plan.opaque).ok().flatten();
            let node = match catalog.admit(progress.last, &header, checkpoint, room) {
                Ok(node) => node,
                Err(why) => {
                    refusal = Some(if why == Refusal::Stale { Stop::Gone } else { Stop::Full });
                    break;
                }
            };
            limiter.spend(room);
            catalog.index.set_bindings(node, bindings);
            let here = place.unwrap_or_else(|| {
                let run = catalog.runs.start(name.clone(), header.pages_before, SystemTime::now());
                Place { run, position: 0 }
            });
            let record = Record { name: record_name, packed: header.packed() };
            catalog.list(record, here, Slot { node, offset, bytes });
            place = Some(Place { position: here.position + 1, ..here });
            (progress.last, progress.admitted) = (node, progress.admitted + 1);
            let (node, room) = (catalog.index.reference(node), offset..offset + padded(bytes));
            records.push(Planned { node, header: encoded, checksum: header.checksum, room });
            catalog.pause();
        }
        drop((catalog, limiter));
        let Some(first) = records.first() else { return Err(refusal.unwrap_or(Stop::Gone)) };

        let file = self.with_folder(|folder| {
            self.sweep(folder)?;
            // After a purge nothing would ever remove the file.
            let is_wanted = self.catalog.lock_last().index.resolve(first.node).is_some();
            is_wanted.then(|| folder.open_run(&name, appended.is_none())).transpose()
        })?;
        Ok((
            Batch { file: file.ok_or(Stop::Gone)?, head, records, payloads, sound: Ok(0) },
            refusal,
        ))
    }

    /// Writes the headers of the records that are sound and still wanted, which makes them part of the
    /// store. The others are discarded, with all that follow them.
    pub(super) fn commit(&self, mut batch: Batch, written: &mut Written) {
        let _no_sweeping = self.folder.lock();
        let catalog = self.catalog.lock_last();
        let is_wanted = |record: &&Planned| catalog.index.resolve(record.node).is_some();
        let wanted = batch.records.iter().take_while(is_wanted).count();
        drop(catalog);
        let sound = std::mem::replace(&mut batch.sound, Ok(0)).map(|sound| sound.min(wanted));
        let count = sound.and_then(|count| batch.write_head(count).map(|()| count)).unwrap_or_else(
            |error| {
                written.stop.get_or_insert(Error::io("write a file of records")(error).into());
                0
            },
        );

        let (committed, rest) = batch.records.split_at(count);
        let mut catalog = self.catalog.lock_last();
        for record in committed {
            catalog.index.publish(record.node, record.checksum);
        }
        if let Some(first) = rest.first() {
            catalog.index.resolve(first.node).into_iter().for_each(|id| catalog.index.discard(id));
            written.stop.get_or_insert(Stop::Gone);
        }
        written.links += count;
        written.bytes += committed
            .last()
            .map_or(0, |last| last.room.end.next_multiple_of(BLOCK) - batch.head.start);
    }
}

impl Batch {
    pub(super) fn write_payloads(mut self) -> Self {
        let sound = &self.records[..self.payloads.verify().min(self.records.len())];
        // Padding from elsewhere would break the write into many small pieces, which drives take slowly.
        self.payloads.pad(SECTOR);
        let (payloads, mut pieces) = (self.payloads.list(), Vec::new());
        for (record, payload) in sound.iter().zip(payloads) {
            let mut offset = record.room.start;
            for piece in payload.pieces {
                pieces.push((offset, piece));
                offset += piece.len() as u64;
            }
        }
        let end = sound.last().map_or(self.head.end, |last| last.room.end.next_multiple_of(BLOCK));
        self.sound = direct::write(&self.file, self.head.end..end, &pieces).map(|()| sound.len());
        self
    }

    /// The first block goes last, so a batch that a kill cuts short still starts with zeros.
    fn write_head(&self, count: usize) -> io::Result<()> {
        if count == 0 {
            return Ok(());
        }
        let head_bytes = (self.head.end - self.head.start) as u32;
        let mut head = BatchStart { records: count as u32, head_bytes }.encode();
        self.records[..count].iter().for_each(|record| head.extend(&record.header));
        head.resize(head_bytes as usize, 0);
        let (first, rest) = head.split_at(BLOCK as usize);
        self.file.write_all_at(rest, self.head.start + BLOCK)?;
        self.file.write_all_at(first, self.head.start)?;
        // The kernel's own clock for files is coarser than the one that uses are timed by.
        self.file.set_modified(SystemTime::now())
    }
}
