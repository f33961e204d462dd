//! The leases that one client holds.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::Context;

use super::jobs::Work;
use super::peer::Outbox;
use crate::model::Prompt;
use crate::request::Offered;
use crate::service::protocol::{Hit, Offer, invalid};
use crate::{Cache, Error, Layout, Lease, Result, Scope};

#[derive(Default)]
pub(super) struct Leases {
    held: HashMap<u64, Held>,
    /// For each lease whose client waits for its load, that call.
    waits: HashMap<u64, u64>,
}

struct Held {
    lease: Lease,
    /// The tokens that the client last sent.
    tokens: Arc<Vec<u32>>,
}

impl Leases {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn insert(&mut self, number: u64, lease: Lease, tokens: Vec<u32>) {
        self.held.insert(number, Held { lease, tokens: tokens.into() });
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
                outbox.reply(call, Ok(Hit::of(lease.preview())));
            }
            status.is_pending()
        });
    }

    /// Answers a wait that the client has abandoned, so that it can drop that call from its table.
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
        Ok(Hit::of(lease.preview()))
    }

    pub(super) fn restore(&mut self, number: u64, start: usize) -> Result<Work> {
        let lease = &mut self.get(number)?.lease;
        if !lease.is_resident() {
            return Err(Error::Loading);
        }
        Ok(Work::Restore { restore: Box::new(lease.delegate_restore(start)), start })
    }

    /// Takes the tokens of an `offer`, and gives the whole prompt that the lease is to store.
    pub(super) fn extend(
        &mut self,
        number: u64,
        cache: &Cache,
        offer: &Offer,
    ) -> Result<(Scope, Arc<Vec<u32>>)> {
        let Held { lease, tokens } = self.get(number)?;
        if offer.unchanged > tokens.len() {
            return Err(invalid("a store goes on from tokens that were never sent"));
        }
        Arc::make_mut(tokens).truncate(offer.unchanged);
        offer.rest.append_to(cache.layout(), Arc::make_mut(tokens))?;
        Ok((lease.scope().clone(), tokens.clone()))
    }

    pub(super) fn store(
        &mut self,
        number: u64,
        layout: &Layout,
        prompt: &Prompt<'_>,
        offer: Offer,
    ) -> Result<Offered> {
        if offer.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.tokens != prompt.tail()) {
            return Err(invalid("a checkpoint is not at the end of its tokens"));
        }
        let checkpoint = offer.checkpoint.map(|checkpoint| checkpoint.build(layout)).transpose()?;
        self.get(number)?.lease.delegate_store(prompt.tokens, checkpoint, offer.reply_tokens)
    }
}
