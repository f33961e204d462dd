//! Rebuilding the catalog from the records' headers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::folder::Files;
use super::{Catalog, DiskPlan};
use crate::record::{Flaw, Header, Name, Origin};
use crate::{Error, Result, Scope};

/// A record whose header is sound, and agrees with its file's name and size.
pub(super) struct Scanned {
    pub(super) name: Name,
    pub(super) header: Header,
    pub(super) header_bytes: usize,
    pub(super) written: SystemTime,
}

/// Reads no payload. Returns the open file too, just after the header.
pub(super) fn scan(files: &Files, name: Name) -> Result<(Scanned, std::fs::File), Flaw> {
    let mut file = files.open(&name)?;
    // Reading ahead would fetch the payload.
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
    let ((header, header_bytes), metadata) = (Header::read_whole(&mut file)?, file.metadata()?);
    if header.name() != name || header.pages_before == 0 && header.parent != header.origin.name() {
        return Err(Flaw::Damaged);
    }
    if metadata.len() != header_bytes as u64 + header.payload_bytes {
        return Err(Flaw::Cut);
    }
    Ok((Scanned { name, header, header_bytes, written: metadata.modified()? }, file))
}

impl Catalog {
    /// Dooms what is damaged, orphaned or over the budget. What was written last counts as used last.
    pub(super) fn rebuild(&mut self, files: &Files, plan: &DiskPlan<'_>) -> Result<()> {
        let layout = plan.layout.digest(plan.opaque);
        let mut children = HashMap::<Name, Vec<Scanned>>::new();
        let mut origins = HashMap::<Arc<Origin>, Arc<Origin>>::new();
        for name in files.names()? {
            match scan(files, name) {
                Ok((mut record, _)) if record.header.origin.layout == layout => {
                    let origin = &mut record.header.origin;
                    *origin =
                        origins.entry(origin.clone()).or_insert_with(|| origin.clone()).clone();
                    children
                        .entry(record.header.parent)
                        .or_insert_with(|| Vec::with_capacity(1))
                        .push(record);
                }
                Err(Flaw::Newer(format)) => return Err(Error::NewerFormat(format)),
                // It may be sound, and only out of reach for now.
                Err(Flaw::Io(error)) if error.kind() != std::io::ErrorKind::NotFound => {
                    return Err(Error::io(format!("read {}", files.path(&name).display()))(error));
                }
                _ => self.reject(name),
            }
        }

        let mut leaves = Vec::new();
        for origin in origins.into_values() {
            let scope = Scope::first(origin.model.clone(), layout, Default::default())
                .tenant(&origin.tenant)
                .namespace(&origin.namespace);
            let root = self.book.pin_root(&scope.owner).expect("this generation never ends");
            // Each entry on the way down is pinned until its children have been added.
            let mut way = vec![(root, children.remove(&scope.owner.name).unwrap_or_default())];
            while let Some((parent, waiting)) = way.last_mut() {
                let (parent, Some(record)) = (*parent, waiting.pop()) else {
                    way.pop().into_iter().for_each(|(done, _)| self.book.unpin(done));
                    continue;
                };
                let Scanned { name, header, header_bytes, written } = record;
                let in_place =
                    header.origin == origin && header.pages_before == self.book.index[parent].depth;
                let (true, Ok(checkpoint)) = (in_place, header.fit(plan.layout, plan.opaque))
                else {
                    self.reject(name);
                    continue;
                };
                self.book.pin(parent);
                let Ok(id) = self.add(parent, &header, header_bytes, checkpoint, name) else {
                    self.book.unpin(parent);
                    self.doomed.push(name);
                    continue;
                };
                self.book.publish(id, header.checksum);
                let below = header.checkpoint.is_none().then(|| children.remove(&name)).flatten();
                if below.is_none() {
                    leaves.push((written, name, self.book.index.reference(id)));
                }
                way.push((id, below.unwrap_or_default()));
            }
        }
        children.into_values().flatten().for_each(|orphan| self.reject(orphan.name));

        leaves.sort_unstable_by_key(|&(written, name, _)| (written, name));
        for (.., leaf) in leaves {
            self.book.index.resolve(leaf).into_iter().for_each(|id| self.book.touch_end(id));
        }
        Ok(())
    }

    fn reject(&mut self, name: Name) {
        self.book.stats.host.errors += 1;
        self.doomed.push(name);
    }
}
