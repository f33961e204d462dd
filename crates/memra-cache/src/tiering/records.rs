//! Describes cached entries as records, for a lower tier or a handoff.

use std::sync::Arc;

use super::Tiers;
use crate::backend::Link;
use crate::format::{Header, Name, Origin};
use crate::index::NodeRef;

impl Tiers {
    /// The end of every cached prompt, the most recently used first.
    pub(crate) fn warm_leaves(&self) -> Vec<NodeRef> {
        let mut leaves = Vec::new();
        self.lock_last().in_steps(|index, numbers| index.leaves(numbers, &mut leaves));
        leaves.sort_by_key(|&(age, _)| age);
        leaves.into_iter().map(|(_, leaf)| leaf).collect()
    }

    /// The records of `entries`, which follow the record `parent`, as far as they are still cached
    /// and have their bytes.
    pub(crate) fn links(
        &self,
        origin: &Arc<Origin>,
        mut parent: Name,
        entries: &[NodeRef],
        with_chances: bool,
    ) -> Vec<Link> {
        let mut index = self.lock_last();
        let describe = |&node: &NodeRef| {
            index.pause();
            let id = index.resolve(node)?;
            let entry = index.describe(id);
            Some((entry.checksum?, entry, with_chances.then(|| index.chance(id)).flatten()))
        };
        let entries: Vec<_> = entries.iter().map_while(describe).collect();
        drop(index);
        let links = entries.into_iter().map(|(checksum, entry, chance)| {
            let (follows, key) = ((parent, entry.pages_before), entry.key.as_key());
            let header = Header::new(
                &self.memory.layout,
                origin,
                follows,
                &key,
                entry.checkpoint.as_deref(),
                checksum,
            );
            parent = header.name();
            Link {
                name: parent,
                header,
                replaces: entry.computed,
                chance,
                bindings: entry.bindings,
            }
        });
        links.collect()
    }
}
