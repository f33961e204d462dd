//! Deciding what of a prompt is stored, and where.

use std::sync::Arc;

use super::{Cost, Extra, Frames, Index, Key, Level, Prompt, Refusal, Status};
use crate::Checkpoint;
use crate::index::node_map::NodeId;
use crate::index::policy::Occasion;

/// A prompt's state, offered to the cache.
pub(crate) struct Offer<'a> {
    pub(crate) prompt: Prompt<'a>,
    pub(crate) checkpoint: Option<(Arc<Checkpoint>, Cost)>,
    /// Whether the pages are of no use without that checkpoint.
    pub(crate) all_or_nothing: bool,
    /// A paged engine's blocks, which become device copies as they are.
    pub(crate) blocks: Option<&'a [u32]>,
    pub(crate) reply_tokens: usize,
}

/// What was taken of an [`Offer`].
#[derive(Debug)]
pub(crate) struct Admitted {
    /// The furthest entry of the prompt that is now in the tree. The caller owns a pin on it.
    pub(crate) last: NodeId,
    /// The entries to write and then publish, first to last.
    pub(crate) fresh: Vec<NodeId>,
}

impl Index {
    /// Adds as much of the offer as fits, evicting only for what it adds.
    pub(crate) fn admit(&mut self, offer: &Offer<'_>) -> Result<Admitted, Refusal> {
        let prompt = &offer.prompt;
        let root = self.pin_root(&prompt.scope.owner)?;
        let mut last = self.descend(root, prompt);
        self.move_pin(root, last);

        let known_pages = self.tree[last].depth as usize;
        let mut checkpoint = offer.checkpoint.clone();
        let mut twin = None;
        if let Some((new, _)) = &checkpoint
            && known_pages == prompt.pages()
        {
            twin = self.tree.child(last, &prompt.checkpoint_key(new.position()));
            if let Some(twin) = twin
                && self.tree[twin].checkpoint().is_some_and(|old| old.covers(&new.sizes))
            {
                self.move_pin(last, twin);
                (last, checkpoint) = (twin, None);
            }
        }

        let page_cost = |level| match (level, offer.blocks) {
            (Level::Device, Some(_)) => Cost { frames: [0; 2], ..self.page_cost },
            _ => self.page_cost,
        };
        let page_costs = Level::BOTH.map(page_cost);
        let costs = std::iter::repeat_n(page_costs, prompt.pages() - known_pages);
        let (mut levels, refusal) =
            self.place(last, costs.chain(checkpoint.iter().map(|&(_, cost)| [cost; 2])));
        if let Some(why) = refusal {
            self.count_refusal(why);
            if offer.all_or_nothing {
                levels.clear();
            }
        }
        if levels.first() == Some(&Level::Device) {
            self.promote(last);
        }

        let mut fresh = Vec::with_capacity(levels.len());
        for (page, level) in (known_pages..).zip(levels) {
            last = if page < prompt.pages() {
                let block =
                    offer.blocks.filter(|_| level == Level::Device).map(|blocks| blocks[page]);
                self.append(last, &prompt.page_key(page), level, None, block)
            } else {
                let (checkpoint, cost) =
                    checkpoint.take().expect("only a checkpoint follows the pages");
                twin.into_iter().for_each(|poorer| self.discard(poorer));
                let key = prompt.checkpoint_key(checkpoint.position());
                self.append(last, &key, level, Some((Some(checkpoint), cost)), None)
            };
            fresh.push(last);
        }
        let page = self.page_at(last, usize::MAX);
        let occasion = Occasion::Store { reply_tokens: offer.reply_tokens };
        self.visit(occasion, page, (page != last).then_some(last));
        Ok(Admitted { last, fresh })
    }

    /// Chooses a tier for each new entry after `last`, until one fits in neither.
    fn place(
        &self,
        last: NodeId,
        costs: impl Iterator<Item = [Cost; 2]>,
    ) -> (Vec<Level>, Option<Refusal>) {
        let [mut device, mut host] =
            Level::BOTH.map(|level| self.room(level, self.tree[last].tenant));
        // The device holds whole prefixes, so what is only on the host must come up first.
        let mut on_device = self
            .tree
            .ancestors(last)
            .take_while(|&id| !self.tree[id].is_in(Level::Device))
            .try_for_each(|id| {
                if self.tree[id].status == Status::Ready {
                    device.reserve(self.cost(id))
                } else {
                    Err(Refusal::Full)
                }
            });
        let mut levels = Vec::new();
        for [device_cost, host_cost] in costs {
            on_device = on_device.and_then(|()| device.reserve(device_cost));
            match on_device
                .map(|()| Level::Device)
                .or_else(|_| host.reserve(host_cost).map(|()| Level::Host))
            {
                Ok(level) => levels.push(level),
                Err(why) => {
                    return (
                        levels,
                        Some(if on_device == Err(Refusal::Quota) { Refusal::Quota } else { why }),
                    );
                }
            }
        }
        (levels, None)
    }

    /// Adds one entry to the host tier after `parent`, whose pin passes to it.
    pub(crate) fn admit_to_host(
        &mut self,
        parent: NodeId,
        key: &Key<'_>,
        special: Option<(Option<Arc<Checkpoint>>, Cost)>,
    ) -> Result<NodeId, Refusal> {
        let cost = special.as_ref().map_or(self.page_cost, |&(_, cost)| cost);
        let mut room = self.room(Level::Host, self.tree[parent].tenant);
        room.reserve(cost).inspect_err(|&why| self.count_refusal(why))?;
        Ok(self.append(parent, key, Level::Host, special, None))
    }

    /// `special` is for anything but a page of the usual cost.
    fn append(
        &mut self,
        parent: NodeId,
        key: &Key<'_>,
        level: Level,
        special: Option<(Option<Arc<Checkpoint>>, Cost)>,
        block: Option<u32>,
    ) -> NodeId {
        let (tenant, cost) =
            (self.tree[parent].tenant, special.as_ref().map_or(self.page_cost, |&(_, cost)| cost));
        let frames = match block {
            Some(block) => {
                self.make_room(level, tenant, Cost { frames: [0; 2], ..cost });
                Frames::one(block)
            }
            None => self.make_room(level, tenant, cost),
        };
        let extra = special.map(|(checkpoint, cost)| {
            Box::new(Extra { checkpoint, cost: Some(cost), ..Extra::default() })
        });
        let id = self.tree.insert(Some(parent), key, extra);
        // The pin that the parent had is now the one that it has for a pinned child.
        self.tree[id].pins = 1;
        self.occupy(id, level, frames);
        id
    }

    pub(crate) fn move_pin(&mut self, from: NodeId, to: NodeId) {
        self.pin(to);
        self.unpin(from);
    }

    pub(super) fn count_refusal(&mut self, why: Refusal) {
        let refusals = &mut self.stats.refusals;
        *match why {
            Refusal::Full => &mut refusals.full,
            Refusal::Quota => &mut refusals.quota,
            Refusal::Stale => &mut refusals.stale,
        } += 1;
    }
}
