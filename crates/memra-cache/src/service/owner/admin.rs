//! What the owner does for calls that concern the whole cache.

use std::thread;

use super::holdings::MOST_EVENTS;
use super::peer::Caller;
use super::requests::{Answer, now};
use super::server::Server;
use crate::service::protocol::{AdminRequest, LayoutDescription};
use crate::{Cache, CacheEvents, Error, Result};

impl Server {
    pub(super) fn answer_admin(&mut self, caller: Caller, request: AdminRequest) -> Answer {
        let cache = self.holdings.cache.as_ref();
        match request {
            AdminRequest::Stats => now(cache.map(Cache::stats).unwrap_or_default()),
            AdminRequest::Layout => {
                now(cache.map(|cache| LayoutDescription::of(cache.layout())).transpose()?)
            }
            AdminRequest::Events => now(self.take_events(caller.peer)?),
            AdminRequest::Clear => {
                cache.into_iter().for_each(Cache::clear);
                now(())
            }
            AdminRequest::Flush if cache.is_none() => now(()),
            AdminRequest::Flush => self.on_a_thread(caller, Cache::flush),
            AdminRequest::ClearAll => self.on_a_thread(caller, Cache::clear_all),
            AdminRequest::Purge(tenant) => {
                self.on_a_thread(caller, move |cache| cache.purge(&tenant))
            }
        }
    }

    fn on_a_thread(
        &mut self,
        caller: Caller,
        work: impl FnOnce(&Cache) -> Result<()> + Send + 'static,
    ) -> Answer {
        let (cache, (done, result)) = (self.holdings.cache()?.clone(), flume::bounded(1));
        let worker = thread::Builder::new()
            .name("memra-admin".into())
            .spawn(move || drop(done.send(work(&cache))));
        self.workers.push(worker.map_err(Error::io("start a thread"))?);
        self.defer(
            caller,
            async move { result.recv_async().await.unwrap_or(Err(Error::Disconnected)) },
        )
    }

    /// The events that one client has not had, or a snapshot if some of them are lost.
    fn take_events(&mut self, peer: u64) -> Result<CacheEvents> {
        self.collect_events(false);
        if let Some(events) = self.peer(peer)?.events.as_mut().map(std::mem::take) {
            return Ok(CacheEvents { events, ..CacheEvents::default() });
        }
        let snapshot = self.collect_events(true);
        self.peer(peer)?.events = Some(Vec::new());
        Ok(CacheEvents { is_snapshot: true, ..snapshot })
    }

    /// Gives the cache's new events to every client that follows them, and returns the snapshot.
    fn collect_events(&mut self, with_snapshot: bool) -> CacheEvents {
        let taken = self.holdings.cache.as_ref().map(|cache| cache.events(with_snapshot));
        let [new, snapshot] = taken.unwrap_or_default();
        for peer in self.peers.values_mut() {
            peer.events.take_if(|events| new.missed > 0 || events.len() > MOST_EVENTS);
            peer.events.iter_mut().for_each(|events| events.extend_from_slice(&new.events));
        }
        snapshot
    }
}
