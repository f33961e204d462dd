//! Queuing a batch of restores.

use std::sync::atomic::Ordering;

use memra_core::Stream;

use super::{Landing, Layers, Request, RestoreBatch};
use crate::error::Result;
use crate::index::Tier;
use crate::request::{Restored, Ticket};
use crate::tiering::Started;
use crate::transfer::{Flight, Launch, Route, Way};

impl RestoreBatch<'_> {
    pub(super) fn queue<T: Send + 'static>(
        mut self,
        streams: &[Stream],
        by_layer: bool,
        present: fn(Vec<Restored>) -> T,
    ) -> Result<(Layers, Ticket<T>)> {
        let streams = self.runtime.tiers.devices.streams(streams)?;
        for Request { table, landing, .. } in &self.requests {
            landing.verdict.overlapped.store(by_layer, Ordering::Release);
            table.iter().for_each(|(_, known)| known.add(&streams));
        }
        // Only now are all the batch's hits pinned, so that no promotion evicts another of them.
        if !self.runtime.rules.paged {
            if let Some(Request { landing, .. }) = self.requests.first_mut().filter(|_| !by_layer)
                && let Some(head) = landing.head()
            {
                landing.send_ahead(&self.runtime, head)?;
            }
            let mut index = self.runtime.tiers.lock();
            self.requests
                .iter_mut()
                .for_each(|request| request.landing.promote(&self.runtime, &mut index));
        }
        let mut layers = Layers::default();
        let flight = self.copy_out(&streams, by_layer.then_some(&mut layers))?;

        let Self { runtime, requests, .. } = self;
        let (guards, landings): (Vec<_>, Vec<_>) =
            requests.into_iter().map(|request| (request.guard, request.landing)).unzip();
        let verdicts: Vec<_> = landings.iter().map(|landing| landing.verdict.clone()).collect();
        let (tiers, rules) = (runtime.tiers.clone(), runtime.rules);
        let job = runtime.jobs.start(&runtime.tiers.devices, flight, Vec::new(), move |landed| {
            let mut checksums = landed.as_ref().map(|landed| &landed.checksums[..]);
            for landing in landings {
                let ours =
                    checksums.as_mut().and_then(|rest| rest.split_off(..landing.entries.len()));
                landing.land(&tiers, &rules, ours);
            }
        });
        verdicts.iter().for_each(|verdict| _ = verdict.job.set(job.clone()));
        guards.into_iter().flatten().for_each(|guard| runtime.guards.add(guard));
        Ok((
            layers,
            job.ticket(move || Ok(present(verdicts.into_iter().map(Restored::of).collect()))),
        ))
    }

    fn copy_out(&self, streams: &[Stream], layers: Option<&mut Layers>) -> Result<Flight> {
        let (tiers, memory) = (&self.runtime.tiers, &self.runtime.tiers.memory);
        let entries = || self.requests.iter().flat_map(|request| &request.landing.entries);
        let slots = entries().count();
        if slots == 0 {
            return Ok(Flight::default());
        }
        // Device entries are waited for as they come. The rest must be in place before the start.
        let mut first = self.vacating.clone();
        entries()
            .filter(|entry| entry.tier == Tier::Host)
            .for_each(|entry| first.add(&entry.after));
        let mut all = first.clone();
        entries().for_each(|entry| all.add(&entry.after));
        let moves = tiers.start_moves(&all, layers.is_some())?;

        let sides = self.requests.iter().map(|request| {
            memory.engine(request.place, request.table.as_ref().map(|(blocks, _)| &**blocks))
        });
        let sides = sides.collect::<Result<Vec<_>>>()?;
        let routes: Vec<_> =
            sides.iter().map(|&engine| Route::new(memory, engine, Way::Restore)).collect();
        let list_layer = |launch: &mut Launch<'_>, layer| -> Result<()> {
            // Each change of direction is another launch, so all the device's entries go first.
            for tier in Tier::MEMORY {
                let mut first_slot = 0;
                for (Request { landing, .. }, route) in self.requests.iter().zip(&routes) {
                    landing.list(launch, route, &moves, (tier, first_slot), layer)?;
                    first_slot += landing.entries.len();
                }
            }
            Ok(())
        };
        tiers.devices.launch(
            streams,
            slots,
            &moves.events(&first, None),
            memory.roots(sides.iter().copied()),
            |launch| {
                let Some(layers) = layers else { return list_layer(launch, None) };
                for layer in memory.layout.layers() {
                    list_layer(launch, Some(layer))?;
                    layers.arrivals.insert(layer, launch.mark()?);
                }
                Ok(())
            },
        )
    }
}

impl Landing {
    /// Lists the entries that are in `tier`. The request's first entry has slot `slot`.
    fn list(
        &self,
        launch: &mut Launch<'_>,
        route: &Route<'_>,
        moves: &Started,
        (tier, mut slot): (Tier, usize),
        layer: Option<usize>,
    ) -> Result<()> {
        let mut arrivals = self.load.arrivals().iter().peekable();
        let runs = self.entries.chunk_by(|a, b| {
            a.tier == b.tier && a.after == b.after && a.checksum.and(b.checksum).is_some()
        });
        for run in runs {
            let (first, first_slot) = (&run[0], slot);
            slot += run.len();
            if first.tier != tier {
                continue;
            }
            if let Some(arrival) = arrivals.next_if(|arrival| arrival.node() == first.node) {
                // What has arrived from a lower tier goes up while the rest is read.
                if arrival.outcome().is_none() {
                    launch.mark()?;
                }
                if self.load.wait_for(arrival).is_none() {
                    return Ok(());
                }
            } else if first.checksum.is_none() {
                return Ok(());
            }
            if tier == Tier::Device {
                launch.wait(&moves.events(&first.after, layer))?;
            }
            launch.entries(route, first_slot, run, layer)?;
        }
        Ok(())
    }
}
