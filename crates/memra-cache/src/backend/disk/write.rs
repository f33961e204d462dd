//! Writing a prompt's records, in batches that go to the drive side by side.

mod batch;

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use batch::Batch;

use super::Disk;
use crate::backend::{Chain, Link, Source, Stop, Written};
use crate::error::Error;
use crate::index::NodeId;

/// How many batches are in flight, each in a file of its own, and their size.
const WRITERS: usize = 4;
const SMALL_BATCH: u64 = 4 << 20;
const LARGE_BATCH: u64 = 16 << 20;
/// How many times a write evicts and tries again when the file system is full.
const MOST_RETRIES: usize = 3;

/// A write under way.
struct Progress {
    /// The furthest record of the chain in the catalog, which is pinned.
    last: NodeId,
    /// How many links are in the catalog, written or not.
    admitted: usize,
    written: Written,
}

impl Disk {
    pub(super) fn write_chain(&self, chain: &Chain, source: &dyn Source) -> Written {
        let mut written = self.try_writing(chain, source);
        for _ in 0..MOST_RETRIES {
            if !found_no_space(&written) {
                break;
            }
            self.catalog.lock_last().lower_ceiling();
            let bytes = written.bytes;
            written = self.try_writing(chain, source);
            written.bytes += bytes;
        }
        let is_full = matches!(written.stop, Some(Stop::Full));
        if found_no_space(&written) || is_full && self.catalog.lock_last().has_ceiling() {
            written.stop = Some(Error::DiskFull(self.files.root().to_owned()).into());
        }
        written
    }

    fn try_writing(&self, chain: &Chain, source: &dyn Source) -> Written {
        let followed = self.claim_folder().map_err(Stop::from).and_then(|()| self.follow(chain));
        let (mut progress, since) = match followed {
            Ok(followed) => followed,
            Err(stop) => return stop.into(),
        };
        let known = progress.admitted;
        let chosen = self.limiter.lock().choose(chain, known, self.plan.layout.needs_checkpoint());
        self.write_batches(chain, known + chosen, source, &mut progress);
        let Progress { last, mut written, .. } = progress;
        if written.links < chain.links.len() {
            written.stop.get_or_insert(Stop::Limit);
        }
        self.catalog.lock_last().finish(chain, last, since);
        if let Err(error) = self.with_folder(|folder| self.sweep(folder)) {
            written.stop.get_or_insert(error.into());
        }
        written
    }

    /// Passes over the links that the tier has, once their files are seen to be there. Also returns
    /// since when the prompt has been open.
    fn follow(&self, chain: &Chain) -> Result<(Progress, Instant), Stop> {
        loop {
            let mut catalog = self.catalog.lock_last();
            while catalog.close_overdue() {
                catalog.pause();
            }
            let (mut last, since) = catalog.open(chain).ok_or(Stop::Orphaned)?;
            // A prompt that is open has had its earlier files seen, and so has one in a flush.
            let earlier = if since.is_some() || chain.flushing { 1 } else { usize::MAX };
            let places =
                catalog.index.ancestors(last).take(earlier).filter_map(|id| catalog.place(id));
            let (mut known, mut runs) = (0, places.map(|place| place.run).collect::<Vec<_>>());
            runs.dedup();
            while let Some(Link { header, .. }) = chain.links.get(known)
                && let Some(child) = catalog.index.child(last, &header.key())
            {
                // A checkpoint that has gained its logits replaces the one without.
                if catalog.index.checkpoint(child).is_some_and(|old| header.has_planes_beyond(old))
                {
                    catalog.index.discard(child);
                    break;
                }
                catalog.index.move_pin(last, child);
                runs.extend(
                    catalog
                        .place(child)
                        .map(|place| place.run)
                        .filter(|run| runs.last() != Some(run)),
                );
                (known, last) = (known + 1, child);
                catalog.pause();
            }
            let files: Vec<_> = runs
                .into_iter()
                .filter_map(|id| Some((id, catalog.runs.get(id)?.file.clone())))
                .collect();
            drop(catalog);

            let was_cut = files.into_iter().any(|(run, file)| {
                let len = match self.files.path(&file).metadata() {
                    Ok(metadata) => metadata.len(),
                    Err(error) if error.kind() == ErrorKind::NotFound => 0,
                    Err(_) => return false,
                };
                self.catalog.lock_last().cut(run, len)
            });
            if !was_cut {
                let written = Written { links: known, ..Written::default() };
                return Ok((
                    Progress { last, admitted: known, written },
                    since.unwrap_or_else(Instant::now),
                ));
            }
            self.catalog.lock_last().index.unpin(last);
        }
    }

    /// Writes the links up to `end`. Batches are committed in order, so none is ever an orphan.
    fn write_batches(
        &self,
        chain: &Chain,
        end: usize,
        source: &dyn Source,
        progress: &mut Progress,
    ) {
        let links = &chain.links[progress.admitted..end];
        let bytes: u64 = links.iter().map(|link| link.header.plain_bytes).sum();
        let batch_bytes = (bytes / WRITERS as u64).clamp(SMALL_BATCH, LARGE_BATCH);
        // Loads hold a write back for as long as it would take at 1 GB/s, so it is never starved.
        let patience = Duration::from_nanos(bytes.min(batch_bytes));
        thread::scope(|threads| {
            let (mut writing, mut refusal) = (VecDeque::new(), None);
            let commit_beyond = |most: usize, writing: &mut VecDeque<_>, written: &mut Written| {
                while writing.len() > most {
                    let first: thread::ScopedJoinHandle<'_, Batch> =
                        writing.pop_front().expect("it has some");
                    self.commit(first.join().expect("a disk writer panicked"), written);
                }
            };
            while progress.admitted < end && refusal.is_none() {
                let others = if self.loads.outlast(patience) { 0 } else { WRITERS - 1 };
                commit_beyond(others, &mut writing, &mut progress.written);
                if progress.written.stop.is_some() {
                    break;
                }
                let links = chain.batch_from(progress.admitted, batch_bytes);
                let (links, may_append) = (links.start..links.end.min(end), writing.is_empty());
                let batch;
                (batch, refusal) = match self.admit(chain, links, source, may_append, progress) {
                    Ok((batch, refusal)) => (batch, refusal),
                    Err(stop) => {
                        refusal = Some(stop);
                        break;
                    }
                };
                if writing.is_empty() && progress.admitted == end {
                    self.commit(batch.write_payloads(), &mut progress.written);
                    break;
                }
                match thread::Builder::new().spawn_scoped(threads, || batch.write_payloads()) {
                    Ok(thread) => writing.push_back(thread),
                    Err(error) => refusal = Some(Error::io("start a thread")(error).into()),
                }
            }
            commit_beyond(0, &mut writing, &mut progress.written);
            progress.written.stop = progress.written.stop.take().or(refusal);
        });
    }
}

fn found_no_space(written: &Written) -> bool {
    matches!(&written.stop, Some(Stop::Failed(Error::Io { cause, .. }))
        if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}
