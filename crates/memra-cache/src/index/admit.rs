//! Adding entries: deciding what of a prompt is stored and where, and publishing it once written.

use std::sync::Arc;

use memra_pinned::Checksum;

use super::node::{Extra, Status};
use super::{ByTier, Cost, Entry, Grip, Index, NodeId, NodeRef, Refusal, Tier};
use crate::model::{Checkpoint, Key, Packed, Prompt, Role};

/// A paged request has its own blocks for the pages that it publishes after. To put a few new pages
/// on the device, no more than this many of those are promoted.
const FEW_PAGES: usize = 8;

/// What an entry holds, and what that costs.
#[derive(Clone, Debug)]
pub(crate) struct Body {
    /// `None` for a page.
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
    pub(crate) cost: Cost,
    /// The frames and the form of a host copy that comes ready-made.
    arriving: Option<(u32, Packed)>,
}

impl Body {
    pub(crate) fn new(checkpoint: Option<Arc<Checkpoint>>, cost: Cost) -> Self {
        Self { checkpoint, cost, arriving: None }
    }

    pub(crate) fn arriving(self, frames: u32, packed: Packed) -> Self {
        Self { arriving: Some((frames, packed)), ..self }
    }

    /// What its first copy takes.
    pub(crate) fn first_cost(&self) -> Cost {
        self.arriving.as_ref().map_or(self.cost, |&(frames, _)| self.cost.on_host(frames))
    }
}

/// A prompt's state, offered to the cache.
pub(crate) struct Offer<'a> {
    pub(crate) prompt: Prompt<'a>,
    pub(crate) checkpoint: Option<Body>,
    /// A paged engine's blocks, which become device copies as they are.
    pub(crate) blocks: Option<&'a [u32]>,
}

/// How far an [`Offer`] has been taken.
#[derive(Debug)]
pub(crate) struct Admission {
    /// The furthest entry of the prompt that is in the tree. The caller owns a pin on it.
    pub(crate) last: NodeId,
    /// The entries to write and then publish, first to last.
    pub(crate) fresh: Vec<Entry>,
    pub(crate) refused: bool,
}

impl Admission {
    /// Starts after `last`, taking over the caller's pin on it.
    pub(crate) fn after(last: NodeId) -> Self {
        Self { last, fresh: Vec::new(), refused: false }
    }
}

impl Index {
    /// Adds up to `most` more pages of the offer, as far as they fit, and then its checkpoint.
    /// Returns whether to call again. It evicts only for what it adds.
    pub(crate) fn admit(&mut self, offer: &Offer<'_>, state: &mut Admission, most: usize) -> bool {
        let prompt = &offer.prompt;
        if !self.tree[state.last].is_live() {
            return false;
        }
        let known = self.descend(state.last, prompt, usize::MAX);
        self.move_pin(std::mem::replace(&mut state.last, known), known);
        let known_pages = self.depth(known);

        let checkpoint_key =
            |body: &Body| Some(prompt.checkpoint_key(body.checkpoint.as_ref()?.position()));
        let checkpoint =
            offer.checkpoint.as_ref().and_then(|body| Some((checkpoint_key(body)?, body)));
        let twin = checkpoint
            .filter(|_| known_pages == prompt.pages())
            .and_then(|(key, _)| self.tree.child(known, &key));
        if let (Some(twin), Some((_, Body { checkpoint: Some(new), .. }))) = (twin, checkpoint)
            && self.tree[twin].checkpoint().is_some_and(|old| old.covers(&new.sizes))
        {
            self.move_pin(std::mem::replace(&mut state.last, twin), twin);
            return false;
        }

        // Pages that are of no use without their checkpoint are stored only if all of it fits.
        let all_or_nothing =
            self.pages_need_checkpoint && checkpoint.is_some() && state.fresh.is_empty();
        let (mut tiers, refusal) =
            self.place(offer, known, if all_or_nothing { usize::MAX } else { most });
        if let Some(why) = refusal {
            self.count_refusal(why);
            state.refused = true;
            tiers.truncate(if all_or_nothing { 0 } else { tiers.len() });
        }
        tiers.truncate(most);
        if tiers.first() == Some(&Tier::Device) {
            self.promote(known, false);
        }
        let page = Body::new(None, self.page_cost);
        for (number, &tier) in (known_pages..).zip(&tiers) {
            state.last = match checkpoint.filter(|_| number == prompt.pages()) {
                Some((key, body)) => {
                    // A checkpoint with more planes replaces one with fewer.
                    twin.into_iter().for_each(|poorer| self.discard(poorer));
                    self.append(state.last, &key, body, tier, None)
                }
                None => {
                    let block =
                        offer.blocks.filter(|_| tier == Tier::Device).map(|blocks| blocks[number]);
                    self.append(state.last, &prompt.page_key(number), &page, tier, block)
                }
            };
            self.tree[state.last].computed = true;
            self.note_bindings(state.last, prompt);
            state.fresh.push(self.entry(state.last));
        }
        !state.refused
            && known_pages + tiers.len() < prompt.pages() + usize::from(checkpoint.is_some())
    }

    /// Chooses a tier for each of up to `most` new entries after `last`, until one fits in neither.
    fn place(&self, offer: &Offer<'_>, last: NodeId, most: usize) -> (Vec<Tier>, Option<Refusal>) {
        let pages = self.depth(last)..offer.prompt.pages();
        let [mut device, mut host] =
            Tier::MEMORY.map(|tier| self.room(tier, self.tree[last].tenant));
        let most_promoted =
            if offer.blocks.is_some() { pages.len().max(FEW_PAGES) } else { usize::MAX };
        // The device holds whole prefixes, so what is only on the host must come up first.
        let mut on_device =
            self.host_only_ancestors(last).enumerate().try_for_each(|(count, id)| {
                if self.tree[id].status != Status::Ready || count == most_promoted {
                    return Err(Refusal::Full);
                }
                device.reserve(self.cost(id))
            });
        let page_costs = pages.map(|page| match offer.blocks {
            Some(blocks) => (
                self.is_unpublished(blocks[page]).then(|| self.page_cost.without_frames()),
                self.page_cost,
            ),
            None => (Some(self.page_cost), self.page_cost),
        });
        let checkpoint_cost = offer.checkpoint.iter().map(|body| (Some(body.cost), body.cost));
        let mut tiers = Vec::new();
        for (device_cost, host_cost) in page_costs.chain(checkpoint_cost).take(most) {
            on_device = on_device.and_then(|()| device.reserve(device_cost.ok_or(Refusal::Full)?));
            match on_device
                .map(|()| Tier::Device)
                .or_else(|_| host.reserve(host_cost).map(|()| Tier::Host))
            {
                Ok(tier) => tiers.push(tier),
                Err(_) if on_device == Err(Refusal::Quota) => return (tiers, Some(Refusal::Quota)),
                Err(why) => return (tiers, Some(why)),
            }
        }
        (tiers, None)
    }

    /// How many entries of these costs the host tier could add after `parent`. If that is not all
    /// of them, it counts a refusal.
    pub(crate) fn fit_on_host(
        &mut self,
        parent: NodeId,
        costs: impl Iterator<Item = Cost>,
    ) -> usize {
        let (mut room, mut count) = (self.room(Tier::Host, self.tree[parent].tenant), 0);
        for cost in costs {
            if let Err(why) = room.reserve(cost) {
                self.count_refusal(why);
                break;
            }
            count += 1;
        }
        count
    }

    /// Adds one entry to the host tier after `parent`, whose pin passes to it.
    pub(crate) fn admit_to_host(
        &mut self,
        parent: NodeId,
        key: &Key<'_>,
        body: &Body,
    ) -> Result<NodeId, Refusal> {
        let mut room = self.room(Tier::Host, self.tree[parent].tenant);
        let admitted = if self.tree[parent].is_live() {
            room.reserve(body.first_cost())
        } else {
            Err(Refusal::Stale)
        };
        admitted.inspect_err(|&why| self.count_refusal(why))?;
        Ok(self.append(parent, key, body, Tier::Host, None))
    }

    /// Like [`admit_to_host`](Self::admit_to_host), for a preempted request's own state. The new
    /// entry also gets a [`Grip::Parked`], for which the host must have room for its whole prefix.
    pub(crate) fn park(&mut self, parent: NodeId, body: &Body) -> Result<NodeId, Refusal> {
        self.grip(parent, Grip::Parked);
        let parked = self.admit_to_host(parent, &Key::bare(Role::Parked, &[]), body);
        parked.iter().for_each(|&id| self.grip(id, Grip::Parked));
        self.let_go(parent, Grip::Parked);
        parked
    }

    fn append(
        &mut self,
        parent: NodeId,
        key: &Key<'_>,
        body: &Body,
        tier: Tier,
        block: Option<u32>,
    ) -> NodeId {
        let Body { checkpoint, cost, arriving } = body;
        let room = if block.is_some() { cost.without_frames() } else { body.first_cost() };
        let packed = match arriving {
            Some((_, packed)) => packed.clone(),
            None if tier == Tier::Host => self.worst_case(checkpoint.as_deref()),
            None => Packed::default(),
        };
        let frames = self.make_room(tier, self.tree[parent].tenant, room, &packed);
        let extra = (checkpoint.is_some() || *cost != self.page_cost).then(|| {
            Box::new(Extra {
                checkpoint: checkpoint.clone(),
                cost: Some(*cost),
                ..Extra::default()
            })
        });
        let id = self.tree.insert(Some(parent), key, extra);
        // The caller's pin on the parent becomes the one that a parent has for a pinned child.
        self.tree[id].pins = 1;
        self.set_packed(id, packed);
        match block {
            Some(block) => self.adopt(id, block),
            None => self.occupy(id, tier, frames),
        }
        id
    }

    /// Lets lookups hit a new entry while its bytes come from `tier`.
    pub(crate) fn start_loading(&mut self, id: NodeId, tier: Tier) {
        (self.tree[id].status, self.tree[id].came_from) = (Status::Loading, Some(tier));
    }

    /// Makes an entry that has been written visible. Returns false if it was discarded meanwhile.
    pub(crate) fn publish(&mut self, node: NodeRef, checksum: Checksum) -> bool {
        let Some(id) = self.tree.resolve(node) else { return false };
        (self.tree[id].status, self.tree[id].checksum) = (Status::Ready, checksum);
        self.announce(id);
        true
    }

    /// Notes a restore that verified `entries`, and took so many tokens from each tier.
    pub(crate) fn count_hit(&mut self, entries: &[Entry], tokens: ByTier<usize, 4>) {
        for entry in entries {
            if let Some(id) = self.tree.resolve(entry.node) {
                self.tree[id].came_from = None;
                self.tree[id].unverified &= entry.tier != Tier::Device;
            }
        }
        for (figures, tokens) in self.counters.tiers.0.iter_mut().zip(tokens.0) {
            figures.hits += u64::from(tokens > 0);
            figures.hit_tokens += tokens as u64;
        }
    }
}
