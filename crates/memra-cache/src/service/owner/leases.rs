//! The leases that one client holds.

use std::collections::HashMap;
use std::pin::pin;
use std::task::Context;

use super::jobs::Work;
use super::peer::Outbox;
use crate::service::protocol::{CheckpointDescription, Hit, Offer, invalid};
use crate::{Cache, Lease, Result, Scope};

#[derive(Default)]
pub(super) struct Leases {
    held: HashMap<u64, Held>,
    /// For each lease whose client waits for its load, that call.
    waits: HashMap<u64, u64>,
}

struct Held {
    lease: Lease,
    scope: Scope,
    /// The tokens that the client last sent.
    tokens: Vec<u32>,
}

impl Leases {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn insert(
        &mut self,
        number: u64,
        mut lease: Lease,
        scope: Scope,
        tokens: Vec<u32>,
    ) -> Hit {
        let hit = hit_of(&mut lease);
        self.held.insert(number, Held { lease, scope, tokens });
        hit
    }

    fn get(&mut self, number: u64) -> Result<&mut Held> {
        self.held.get_mut(&number).ok_or_else(|| invalid("there is no such lease"))
    }

    pub(super) fn release(&mut self, number: u64, outbox: &mut Outbox) {
        self.end_wait(number, outbox);
        self.held.remove(&number);
    }

    /// Has [`answer_waits`](Self::answer_waits) reply to `call` once the lease's load has ended.
    pub(super) fn wait(&mut self, number: u64, call: u64) -> Result<()> {
        self.get(number)?;
        self.waits.insert(number, call);
        Ok(())
    }

    pub(super) fn answer_waits(&mut self, outbox: &mut Outbox, context: &mut Context<'_>) {
        self.waits.retain(|number, &mut call| {
            let Some(Held { lease, .. }) = self.held.get_mut(number) else { return false };
            let status = pin!(lease.loaded()).poll(context);
            if status.is_ready() {
                outbox.reply(call, Ok(hit_of(lease)));
            }
            status.is_pending()
        });
    }

    /// The client no longer reads this reply, and needs it only to forget the call.
    fn end_wait(&mut self, number: u64, outbox: &mut Outbox) {
        self.waits.remove(&number).into_iter().for_each(|call| outbox.push(call, &[]));
    }

    pub(super) fn truncate(
        &mut self,
        number: u64,
        tokens: usize,
        outbox: &mut Outbox,
    ) -> Result<Hit> {
        self.end_wait(number, outbox);
        let lease = &mut self.get(number)?.lease;
        lease.truncate(tokens);
        Ok(hit_of(lease))
    }

    pub(super) fn restore(&mut self, number: u64, start: usize) -> Result<Work> {
        let lease = &mut self.get(number)?.lease;
        if !lease.is_resident() {
            return Err(invalid("the lease is still loading"));
        }
        Ok(Work::Restore { restore: Box::new(lease.delegate_restore(start)), start })
    }

    pub(super) fn store(
        &mut self,
        number: u64,
        cache: &Cache,
        offer: Offer,
    ) -> Result<Option<Work>> {
        let Held { lease, scope, tokens } = self.get(number)?;
        if offer.unchanged > tokens.len() {
            return Err(invalid("a store goes on from tokens that were never sent"));
        }
        tokens.truncate(offer.unchanged);
        offer.rest.append_to(cache.layout(), tokens)?;
        let tail = cache.runtime.prompt(scope, tokens)?.tail();
        if offer.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.tokens != tail) {
            return Err(invalid("a checkpoint is not at the end of its tokens"));
        }
        let checkpoint =
            offer.checkpoint.map(|checkpoint| checkpoint.build(cache.layout())).transpose()?;
        let store = lease.delegate_store(tokens, checkpoint, offer.reply_tokens)?;
        Ok(store.map(|store| Work::Store(store.into())))
    }
}

fn hit_of(lease: &mut Lease) -> Hit {
    let status = lease.poll();
    let checkpoint = lease.checkpoint().map(CheckpointDescription::of);
    Hit { tokens: lease.tokens(), matched_tokens: lease.matched_tokens(), checkpoint, status }
}
