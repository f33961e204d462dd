//! Saving a preempted request's state until it is resumed.

use std::sync::Arc;
use std::time::Instant;

use memra_core::Stream;

use super::{Draft, Outcome, Store};
use crate::error::{Error, Result};
use crate::index::{Grip, Refusal, Tier};
use crate::memory::{Access, EngineSide, Place};
use crate::model::Scope;
use crate::request::cursor::Cursor;
use crate::request::guard::Dependency;
use crate::request::runtime::MAX_TOKENS;
use crate::request::{Lease, Runtime, Ticket};

impl Runtime {
    /// Parks a copying engine's request.
    pub(crate) fn park(
        self: &Arc<Self>,
        scope: &Scope,
        position: usize,
        place: Place<'_>,
        streams: &[Stream],
    ) -> Result<Ticket<Lease>> {
        let (engine, streams) =
            (self.tiers.memory.engine(place, None)?, self.tiers.devices.streams(streams)?);
        let dependencies =
            self.check_sound(self.guards.dependencies(scope, &[], position, &engine, None))?;
        self.park_after(None, scope, position, engine, &streams, dependencies)
    }

    /// The pages that `cursor` has published stay in the tree, where others may share them. Only
    /// what comes after them is copied.
    pub(in crate::request) fn park_after(
        self: &Arc<Self>,
        cursor: Option<&Cursor>,
        scope: &Scope,
        position: usize,
        engine: EngineSide<'_>,
        streams: &[Stream],
        dependencies: Vec<Dependency>,
    ) -> Result<Ticket<Lease>> {
        let (tiers, rules) = (&self.tiers, self.rules);
        scope.check(&self.id)?;
        Error::check_limit("a parked request's length in tokens", position, MAX_TOKENS)?;
        self.reap();
        let mut index = tiers.lock_last();
        let root = index.pin_root(&scope.owner).map_err(|_| Error::Stale)?;
        let parent = cursor.and_then(|cursor| {
            let (pinned, tip) = (
                cursor.pin.as_ref().map(|pin| pin.node()),
                cursor.tip.and_then(|tip| index.resolve(tip)),
            );
            // Beyond the table's own pages, another request may still be writing.
            let is_written = |&tip: &_| {
                index
                    .ancestors(tip)
                    .take_while(|&id| index.depth(id) > cursor.pinned_pages)
                    .all(|id| index.is_ready(id))
            };
            let last = tip.filter(is_written).or(pinned).filter(|&last| index.is_live(last))?;
            Some(index.page_at(last, position / rules.page_tokens))
        });
        let parent = parent.unwrap_or(root);
        index.move_pin(root, parent);
        let pages = index.depth(parent);
        drop(index);

        let mut pin = tiers.own_pin(parent);
        let checkpoint = Arc::new(
            engine.checkpoint(pages * rules.page_tokens..position, true)?.expect("it was wanted"),
        );
        engine.check(0..0, Some(&checkpoint), Access::Read)?;
        let body = tiers.memory.grid.body(Some(checkpoint.clone()), 0);
        let mut index = tiers.lock_last();
        let parked = index.park(parent, &body).map(|id| (id, index.entry(id)));
        drop(index);
        let (id, entry) = parked.map_err(|why| match why {
            Refusal::Stale => Error::Stale,
            Refusal::Full | Refusal::Quota => {
                Error::NoRoom { tier: Tier::Host, bytes: body.cost.bytes }
            }
        })?;
        pin.passed_to(id);

        let tokens = cursor.filter(|_| pages > 0).map_or(&[][..], |cursor| {
            &cursor.tokens[..pages * rules.page_tokens + rules.lookahead]
        });
        let mut lease = Lease::parked(
            self,
            scope,
            tokens,
            tiers.own_grip(id, Grip::Parked),
            (entry.node, checkpoint),
        );
        lease.clears = cursor.map_or(lease.clears, |cursor| cursor.clears);
        let outcome = Outcome::Draft(Draft {
            pin,
            fresh: vec![entry],
            spill_from: None,
            refused: false,
            start: Instant::now(),
        });
        let earlier = cursor.map_or(Vec::new(), |cursor| cursor.stores.clone());
        let store = Store { engine, outcome, dependencies, prefill: None };
        Ok(self.write(vec![store], streams, earlier, move |_| lease)?.1)
    }
}
