//! Rebuilding the catalog from the records' headers.

use std::collections::{HashMap, HashSet};

use super::folder::Files;
use super::scan::{Scanned, Survey, survey};
use super::{Catalog, DiskPlan};
use crate::error::Result;
use crate::format::Name;
use crate::index::{Occasion, Tier};
use crate::model::Scope;

impl Catalog {
    /// Lists for removal what is damaged, orphaned or over the budget.
    /// What was written last counts as used last.
    pub(super) fn rebuild(&mut self, files: &Files, plan: &DiskPlan) -> Result<()> {
        let layout = plan.layout.digest(plan.opaque);
        let Survey { records, unusable } = survey(files, &layout)?;
        unusable.into_iter().for_each(|name| self.reject(name));
        let mut origins = HashSet::new();
        let mut children = HashMap::<Name, Vec<Scanned>>::with_capacity(records.len());
        for record in records {
            if record.header.pages_before == 0 {
                origins.insert(record.header.origin.clone());
            }
            children
                .entry(record.header.parent)
                .or_insert_with(|| Vec::with_capacity(1))
                .push(record);
        }

        let mut leaves = Vec::new();
        for origin in origins {
            let scope = Scope::first(origin.model.clone(), layout, Default::default())
                .tenant(&origin.tenant)
                .namespace(&origin.namespace);
            let root = self.index.pin_root(&scope.owner).expect("this generation never ends");
            // Each entry on the way down is pinned until its children have been added.
            let mut way = vec![(root, children.remove(&scope.owner.name).unwrap_or_default())];
            while let Some((parent, waiting)) = way.last_mut() {
                let (parent, Some(record)) = (*parent, waiting.pop()) else {
                    way.pop().into_iter().for_each(|(done, _)| self.index.unpin(done));
                    continue;
                };
                let Scanned { name, header, header_bytes, written } = record;
                let in_place = header.origin == origin
                    && header.pages_before == self.index.depth(parent) as u32;
                let (true, Ok(checkpoint)) = (in_place, header.fit(&plan.layout, plan.opaque))
                else {
                    self.reject(name);
                    continue;
                };
                self.index.pin(parent);
                let Ok(id) = self.add(parent, &header, header_bytes, checkpoint, name) else {
                    self.index.unpin(parent);
                    // What follows it has no room either, and is not damaged.
                    let mut surplus = vec![name];
                    while let Some(name) = surplus.pop() {
                        surplus
                            .extend(children.remove(&name).iter().flatten().map(|next| next.name));
                        self.doomed.push(name);
                    }
                    continue;
                };
                self.index.publish(self.index.reference(id), header.checksum);
                let below = header.checkpoint.is_none().then(|| children.remove(&name)).flatten();
                if below.is_none() {
                    leaves.push((written, name, self.index.reference(id)));
                }
                way.push((id, below.unwrap_or_default()));
            }
        }
        children.into_values().flatten().for_each(|orphan| self.reject(orphan.name));

        leaves.sort_unstable_by_key(|&(written, name, _)| (written, name));
        for (.., leaf) in leaves {
            self.index
                .resolve(leaf)
                .into_iter()
                .for_each(|id| self.index.touch_end(Occasion::Store { reply_tokens: 0 }, id));
        }
        Ok(())
    }

    fn reject(&mut self, name: Name) {
        self.index.count(|counters| counters.tiers[Tier::Host].errors += 1);
        self.doomed.push(name);
    }
}
