//! Putting a table's state in the cache: publishing its full blocks, and parking it.

use std::sync::Arc;

use memra_core::Stream;

use super::BlockTable;
use crate::error::{Error, Result};
use crate::memory::Place;
use crate::request::store::{Outcome, Store};
use crate::request::{Lease, Runtime, Stored, Ticket};

impl BlockTable {
    /// Publishes the full blocks of `tokens` with no copy, behind the work on `streams`. They are
    /// read-only from now on. Otherwise like [`Cache::store`](crate::Cache::store): `place` may have
    /// a checkpoint's planes, or be [`Place::NONE`].
    ///
    /// A call costs only its new pages. So `tokens` is compared with all of the table's hit the
    /// first time, and after that only with the first and last 256 tokens that it has published.
    ///
    /// Where another request has published the same page first, the table keeps its own block until
    /// it is told to [`merge`](Self::merge). Until then, each new page costs about a lookup.
    pub fn publish<'a>(
        &mut self,
        tokens: &[u32],
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Stored>> {
        self.runtime.clone().publish(
            vec![(self, tokens, place.into())],
            streams.as_ref(),
            |stored| stored[0],
        )
    }

    /// Like [`Cache::park`](crate::Cache::park). The table can be dropped as soon as this returns.
    ///
    /// Only what has not been published is copied. Published pages stay shared, and go to the host
    /// if the pool needs their blocks. The host must have room for them, which is set aside.
    pub fn park<'a>(
        &mut self,
        position: usize,
        place: impl Into<Place<'a>>,
        streams: impl AsRef<[Stream]>,
    ) -> Result<Ticket<Lease>> {
        let dependencies = self.check_restore()?;
        let tiers = &self.runtime.tiers;
        let streams = tiers.devices.streams(streams.as_ref())?;
        self.check_covers(position)?;
        self.streams.add(&streams);
        self.cursor.review(&tiers.lock(), &self.blocks);
        let engine = tiers.memory.engine(place.into(), Some(&self.blocks))?;
        self.runtime.park_after(
            Some(&self.cursor),
            &self.scope,
            position,
            engine,
            &streams,
            dependencies,
        )
    }

    fn check_covers(&self, tokens: usize) -> Result<()> {
        let blocks = self.blocks.len();
        if tokens > blocks * self.page_tokens() {
            Err(Error::TableTooShort { tokens, blocks })
        } else {
            Ok(())
        }
    }
}

impl Runtime {
    /// Publishes several tables in one launch. If any is refused, none is published.
    pub(crate) fn publish<T: Send + 'static>(
        self: &Arc<Self>,
        mut tables: Vec<(&mut BlockTable, &[u32], Place<'_>)>,
        streams: &[Stream],
        present: impl FnOnce(Vec<Stored>) -> T + Send + 'static,
    ) -> Result<Ticket<T>> {
        let (memory, streams) = (&self.tiers.memory, self.tiers.devices.pick(streams)?);
        let (mut dependencies, mut has_work) = (Vec::with_capacity(tables.len()), false);
        for (table, tokens, place) in &mut tables {
            if !Arc::ptr_eq(self, &table.runtime) {
                return Err(Error::Foreign("block table"));
            }
            dependencies.push(table.check_restore()?);
            let (prompt, engine) =
                (self.prompt(&table.scope, tokens)?, memory.engine(*place, Some(&table.blocks))?);
            table.check_covers(prompt.position())?;
            table.cursor.check(&prompt)?;
            has_work |=
                engine.has_checkpoint_planes() || prompt.pages() > table.cursor.pinned_pages;
        }
        if has_work {
            self.tiers.devices.streams(&streams)?;
            self.reap();
        }

        let (mut stores, mut cursors) = (Vec::with_capacity(tables.len()), Vec::new());
        for ((table, tokens, place), dependencies) in tables.iter_mut().zip(dependencies) {
            let BlockTable { scope, blocks, cursor, streams: known, prefill, .. } = &mut **table;
            let (prompt, engine) =
                (self.prompt(scope, tokens)?, memory.engine(*place, Some(blocks))?);
            known.add(&streams);
            let outcome = self.draft(&prompt, &engine, Some(cursor))?;
            let pending = prefill.clone();
            prefill.take_if(|prefill| prompt.position() >= prefill.end || !outcome.covers(&prompt));
            cursors.extend(matches!(outcome, Outcome::Draft(_)).then_some(cursor));
            stores.push(Store { engine, outcome, dependencies, prefill: pending });
        }
        let (job, ticket) = self.write(stores, &streams, Vec::new(), present)?;
        job.iter().for_each(|job| cursors.iter_mut().for_each(|cursor| cursor.note_store(job)));
        Ok(ticket)
    }
}
