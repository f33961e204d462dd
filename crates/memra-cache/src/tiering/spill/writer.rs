//! What one tier's thread does with each prompt, and what it remembers of them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::Growth;
use super::receipt::unwritten;
use crate::backend::{Backend, Chain, Payloads, Source, Stop};
use crate::error::{Error, Result};
use crate::format::{Name, Origin};
use crate::index::{Ancestry, Index, NodeId, NodeMap, NodeRef, Skipped};
use crate::model::Owner;
use crate::tiering::{Scratch, Tiers};

/// A long prompt is described and written this many entries at a time.
const WINDOW: usize = 4096;

pub(super) struct Writer {
    /// Its number among the back ends.
    backend: usize,
    /// What has become of each entry, so that the pages that follow cost only themselves.
    marks: NodeMap<Option<(NodeRef, Mark)>>,
    /// Prompts that go through an entry whose bytes had not arrived yet.
    waiting: Vec<Growth>,
    scratch: Scratch,
    /// How many flushes have begun, or begun again.
    flushes: u64,
}

#[derive(Clone)]
enum Mark {
    Written(Record),
    /// It has been counted as skipped. `visit` tells whether a request has used it since.
    Skipped {
        cause: Cause,
        visit: u32,
    },
}

#[derive(Clone)]
struct Record {
    owner: Arc<Owner>,
    name: Name,
    renewal: Arc<Renewal>,
    /// The number of the flush that last made sure of it and of all before it, or zero.
    flush: u64,
}

/// The last time that the tier was asked about the whole of a prompt. Its branches share this.
struct Renewal {
    at: Instant,
    /// How many entries have been written after it since, in all its branches.
    grown: AtomicU64,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Behind,
    Full,
    Limit,
    Failed,
}

/// Whether to take the tier's word for entries that it was given earlier.
#[derive(Clone, Copy, PartialEq)]
enum Scrutiny {
    NewEntries,
    WholePrompt,
    Flush,
}

impl Writer {
    pub(super) fn new(backend: usize) -> Self {
        let (marks, waiting, scratch) = Default::default();
        Self { backend, marks, waiting, scratch, flushes: 0 }
    }

    pub(super) fn write(&mut self, tiers: &Arc<Tiers>, growth: Growth) {
        let earlier = std::mem::take(&mut self.waiting);
        std::iter::once(growth).chain(earlier).for_each(|growth| self.write_growth(tiers, growth));
    }

    pub(super) fn settle(&mut self, tiers: &Arc<Tiers>) {
        std::mem::take(&mut self.waiting)
            .into_iter()
            .for_each(|growth| self.write_growth(tiers, growth));
        tiers.backends[self.backend].settle();
    }

    /// A local tier keeps what it is given first. A store that evicts by itself keeps what came last.
    pub(super) fn flush(&mut self, tiers: &Arc<Tiers>, hottest_first: &[Growth]) -> Result<()> {
        let backend = &*tiers.backends[self.backend];
        backend.revive();
        self.flushes += 1;
        let (mut order, mut prompts, mut disk_full) = (Vec::from_iter(hottest_first), 0, None);
        if !backend.is_local() {
            order.reverse();
        }
        for growth in order {
            match self.flush_prompt(tiers, growth) {
                None | Some(Stop::Gone) => {}
                Some(Stop::Failed(error @ Error::DiskFull(_))) => disk_full = Some(error),
                Some(_) => prompts += 1,
            }
        }
        backend.settle();
        backend.end_flush().inspect_err(|error| tiers.count_error(backend.tier(), error))?;
        let unwritten = (prompts > 0).then_some(Error::Unwritten { tier: backend.tier(), prompts });
        disk_full.or(unwritten).map_or(Ok(()), Err)
    }

    /// The tier may drop a record that this flush has relied on, as after a damaged read. Then the
    /// prompt is offered once more, and nothing is taken to be known.
    fn flush_prompt(&mut self, tiers: &Arc<Tiers>, growth: &Growth) -> Option<Stop> {
        let stop = self.write_prompt(tiers, growth, Scrutiny::Flush);
        if !matches!(stop, Some(Stop::Orphaned)) {
            return stop;
        }
        self.flushes += 1;
        self.write_prompt(tiers, growth, Scrutiny::Flush)
    }

    /// Writes whatever the tier lacks of the prompt that ends at `end`, which is pinned.
    pub(super) fn confirm(&mut self, tiers: &Arc<Tiers>, end: NodeId) -> Result<()> {
        let last = tiers.lock_last().reference(end);
        match self.write_prompt(
            tiers,
            &Growth { known: last, fresh: Vec::new(), last },
            Scrutiny::WholePrompt,
        ) {
            Some(Stop::Failed(error)) => Err(error),
            None if self.record(last).is_some() && tiers.lock_last().is_ready(end) => Ok(()),
            _ => Err(unwritten()),
        }
    }

    fn write_growth(&mut self, tiers: &Arc<Tiers>, growth: Growth) {
        let index = tiers.lock_last();
        let visit = index.resolve(growth.known).map(|id| index.last_visit(id));
        drop(index);
        // A prompt that has been refused is not offered again for each page that it grows by.
        if let Some(&Mark::Skipped { cause: cause @ (Cause::Full | Cause::Limit), visit: then }) =
            self.mark(growth.known)
            && visit == Some(then)
        {
            return self.skip(tiers, &growth.fresh, cause);
        }
        self.write_prompt(tiers, &growth, Scrutiny::NewEntries);
        let index = tiers.lock_last();
        let is_unsettled = |node| index.resolve(node).is_some() && self.mark(node).is_none();
        let waits = growth.fresh.iter().copied().any(is_unsettled);
        drop(index);
        if waits {
            self.waiting.push(growth);
        } else {
            let lost = growth.fresh.iter().copied().filter(|&node| self.mark(node).is_none());
            self.skip(tiers, &lost.collect::<Vec<_>>(), Cause::Behind);
        }
    }

    /// Writes as much of a prompt as is resident and has its bytes, or returns why it did not.
    fn write_prompt(
        &mut self,
        tiers: &Arc<Tiers>,
        growth: &Growth,
        scrutiny: Scrutiny,
    ) -> Option<Stop> {
        let backend = &*tiers.backends[self.backend];
        let (mut parent, entries) =
            self.unwritten(&tiers.lock_last(), backend, growth, scrutiny)?;
        let (origin, mut rest) = (Origin::of(&parent.owner), &entries[..]);
        let is_resident = |&node: &NodeRef| tiers.lock_last().resolve(node).is_some();
        // With nothing new, the tier is still asked whether it has the prompt's end.
        loop {
            let window = &rest[..rest.len().min(WINDOW)];
            let mut links = tiers.links(&origin, parent.name, window, backend.wants_chances());
            for (link, &node) in links.iter_mut().zip(window) {
                link.replaces &= self.record(node).is_none();
            }
            let (owner, name, renewed) = (parent.owner.clone(), parent.name, parent.renewal.at);
            let flushing = scrutiny == Scrutiny::Flush;
            let chain = Chain { owner, parent: name, links, renewed, flushing, now: tiers.now() };
            let written =
                backend.write(&chain, &Bytes { tiers, entries: window, scratch: &self.scratch });
            for (link, &node) in chain.links[..written.links].iter().zip(window) {
                parent.name = link.name;
                self.marks.grow_to(node.id())[0] = Some((node, Mark::Written(parent.clone())));
            }
            rest = &rest[written.links..];
            tiers
                .lock_last()
                .count(|counters| counters.tiers[backend.tier()].written_bytes += written.bytes);
            let cause = match &written.stop {
                None if written.links == WINDOW && !rest.is_empty() => continue,
                Some(Stop::Gone) if rest.first().is_some_and(is_resident) => {
                    return Some(Stop::Orphaned);
                }
                None | Some(Stop::Gone) => return written.stop,
                Some(Stop::Orphaned) if scrutiny == Scrutiny::NewEntries => {
                    return self.write_prompt(tiers, growth, Scrutiny::WholePrompt);
                }
                Some(Stop::Full | Stop::Orphaned) => Cause::Full,
                Some(Stop::Limit) => Cause::Limit,
                Some(Stop::Failed(error)) => {
                    tiers.count_error(backend.tier(), error);
                    Cause::Failed
                }
            };
            self.skip(tiers, rest, cause);
            return written.stop;
        }
    }

    /// The entries of a prompt to offer the tier, and the record or the scope that they follow.
    fn unwritten(
        &self,
        index: &Index,
        backend: &dyn Backend,
        growth: &Growth,
        scrutiny: Scrutiny,
    ) -> Option<(Record, Vec<NodeRef>)> {
        let backwards = std::iter::once(&growth.last).chain(growth.fresh.iter().rev());
        let last = backwards.chain([&growth.known]).find_map(|&node| index.resolve(node))?;
        let flush = if scrutiny == Scrutiny::Flush { self.flushes } else { 0 };
        let is_known = |record: &Record| match scrutiny {
            Scrutiny::NewEntries => true,
            Scrutiny::WholePrompt => false,
            Scrutiny::Flush => record.flush == flush,
        };
        let Ancestry { start, mut entries } =
            index.ancestry(last, |node| self.record(node).is_some_and(is_known));
        let owner = match start {
            Err(owner) => owner,
            Ok(node) => {
                let (record, pages) = (self.record(node)?, index.depth(node.id()) as u64);
                let (Renewal { at, grown }, new) = (&*record.renewal, entries.len() as u64);
                let grown = grown.fetch_add(new, Ordering::Relaxed) + new;
                if flush > 0 || !backend.needs_renewal(at.elapsed(), pages, grown) {
                    return Some((Record { flush, ..record.clone() }, entries));
                }
                entries = index.ancestry(last, |_| false).entries;
                record.owner.clone()
            }
        };
        let renewal = Arc::new(Renewal { at: Instant::now(), grown: AtomicU64::new(0) });
        Some((Record { name: owner.name, owner, renewal, flush }, entries))
    }

    /// Counts those of `entries` that have not been counted, or written, before.
    fn skip(&mut self, tiers: &Tiers, entries: &[NodeRef], cause: Cause) {
        let (mut index, mut count) = (tiers.lock_last(), 0);
        for &node in entries {
            index.pause();
            count += u64::from(self.mark(node).is_none());
            // A failed renewal does not undo an earlier write.
            let is_kept = cause == Cause::Failed && self.record(node).is_some();
            if let Some(id) = index.resolve(node).filter(|_| !is_kept) {
                self.marks.grow_to(id)[0] =
                    Some((node, Mark::Skipped { cause, visit: index.last_visit(id) }));
            }
        }
        index.count(|counters| {
            let Skipped { behind, full, limit, failed } =
                &mut counters.tiers[tiers.backends[self.backend].tier()].skipped;
            *[behind, full, limit, failed][cause as usize] += count;
        });
    }

    fn mark(&self, node: NodeRef) -> Option<&Mark> {
        self.marks
            .get(node.id())?
            .as_ref()
            .filter(|(marked, _)| *marked == node)
            .map(|(_, mark)| mark)
    }

    fn record(&self, node: NodeRef) -> Option<&Record> {
        if let Mark::Written(record) = self.mark(node)? { Some(record) } else { None }
    }
}

/// The bytes of a chain's entries.
struct Bytes<'a> {
    tiers: &'a Arc<Tiers>,
    entries: &'a [NodeRef],
    scratch: &'a Scratch,
}

impl Source for Bytes<'_> {
    fn fetch(&self, links: Range<usize>) -> Result<Box<dyn Payloads>> {
        Ok(Box::new(self.tiers.fetch(&self.entries[links], self.scratch)?))
    }
}
