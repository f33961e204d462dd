//! What the owner does for each of a client's messages.

use std::time::Duration;

use serde::Serialize;

use super::jobs::Work;
use super::peer::{Caller, reply};
use super::server::Server;
use crate::request::Offered;
use crate::service::protocol::{Hello, Hit, LeaseRequest, Request, Session, Welcome, encode_reply};
use crate::{Error, Result};

/// The body of a reply, or `None` if that comes later.
pub(super) type Answer = Result<Option<Vec<u8>>>;

pub(super) fn now(value: impl Serialize) -> Answer {
    Ok(Some(encode_reply(Ok(value))))
}

impl Server {
    pub(super) fn greet(&mut self, caller: Caller, hello: Hello) -> Result<()> {
        let session = Session { owner: self.jobs.owner, peer: caller.peer };
        if let Some(previous) = hello.previous.filter(|previous| previous.owner == session.owner) {
            self.forget(previous.peer);
        }
        hello.layout.map_or(Ok(()), |layout| self.holdings.admit(&layout.build()?))?;
        let host_frame =
            self.holdings.cache.as_ref().map_or(0, |cache| cache.tiers().memory.grid.host_frame);
        let welcome = Welcome {
            session,
            timeout: self.timeout,
            host_bytes: self.holdings.host_bytes,
            host_frame,
        };
        let file = hello.maps_memory.then(|| self.holdings.file.try_clone()).transpose();

        let peer = self.peer(caller.peer)?;
        (peer.has_greeted, peer.process) = (true, peer.inbox.file.take());
        peer.outbox.file = file.map_err(Error::io("share the host memory"))?;
        peer.outbox.reply(caller.call, Ok(welcome));
        Ok(())
    }

    pub(super) fn handle(&mut self, caller: Caller, request: Request) {
        let answer = self.answer(caller, request);
        if let Some(body) = answer.unwrap_or_else(|error| Some(encode_reply::<()>(Err(&error)))) {
            reply(&mut self.peers, caller, &body);
        }
    }

    fn answer(&mut self, caller: Caller, request: Request) -> Answer {
        match request {
            Request::Ping => now(()),
            Request::Probe(query) => {
                let (cache, scope, tokens) = self.holdings.resolve(&query)?;
                now(cache.probe(&scope, &tokens)?)
            }
            Request::Lookup { query, remote } => {
                let (cache, scope, tokens) = self.holdings.resolve(&query)?;
                let peer = self.peers.get_mut(&caller.peer).ok_or(Error::Disconnected)?;
                let lease = cache.runtime.lookup(
                    &cache.runtime.prompt(&scope, &tokens)?,
                    remote,
                    |found| {
                        peer.outbox.reply(caller.call, Ok(Hit::of(found)));
                        let _ = peer.flush();
                    },
                );
                peer.leases.insert(caller.call, lease, tokens);
                Ok(None)
            }
            Request::Share(query) => {
                let (cache, scope, tokens) = self.holdings.resolve(&query)?;
                let sharing = cache.share(&scope, &tokens)?;
                self.defer(caller, sharing)
            }
            Request::Hint { query, keep } => {
                let (cache, scope, tokens) = self.holdings.resolve(&query)?;
                now(match keep {
                    Some(duration) => cache.hint_keep(&scope, &tokens, duration),
                    None => cache.hint_finished(&scope, &tokens),
                }?)
            }
            Request::Lease(number, request) => self.answer_for_lease(caller, number, request),
            Request::Cancel(job) => {
                self.jobs.cancel(job, &mut self.peers);
                now(())
            }
            Request::Fetch { job, rank, way } => {
                let (plan, store) = self.jobs.fetch(job, rank, way, caller.peer)?;
                self.peer(caller.peer)?.writes.extend(store.map(|store| ((job, rank), store)));
                now(plan)
            }
            Request::Report { job, rank, copied } => {
                self.peer(caller.peer)?.writes.remove(&(job, rank));
                let layout = self.holdings.cache()?.layout();
                self.jobs
                    .report((job, rank), copied, caller, layout, &mut self.peers)
                    .map(|()| None)
            }
            Request::Admin(request) => self.answer_admin(caller, request),
        }
    }

    fn answer_for_lease(&mut self, caller: Caller, number: u64, request: LeaseRequest) -> Answer {
        let cache = self.holdings.cache()?;
        let peer = self.peers.get_mut(&caller.peer).ok_or(Error::Disconnected)?;
        match request {
            LeaseRequest::Wait => {
                self.waker.wake_by_ref();
                peer.leases.wait(number, caller.call).map(|()| None)
            }
            LeaseRequest::Truncate(tokens) => {
                now(peer.leases.truncate(number, tokens, &mut peer.outbox)?)
            }
            LeaseRequest::Release => {
                peer.leases.release(number, &mut peer.outbox);
                now(())
            }
            LeaseRequest::Restore { start, verdict } => {
                let (work, scheduler) =
                    (peer.leases.restore(number, start)?, Caller { call: verdict, ..caller });
                now(self.jobs.add(work, cache.layout(), scheduler, Duration::ZERO))
            }
            LeaseRequest::Store { offer, verdict } => {
                let (scope, tokens) = peer.leases.extend(number, cache, &offer)?;
                let (prompt, scheduler) =
                    (cache.runtime.prompt(&scope, &tokens)?, Caller { call: verdict, ..caller });
                let unwritten = || cache.runtime.unwritten_pages(&prompt).into_iter().collect();
                let claim = self.jobs.displace(caller.peer, unwritten, &mut self.peers);
                let peer = self.peers.get_mut(&caller.peer).ok_or(Error::Disconnected)?;
                now(match peer.leases.store(number, cache.layout(), &prompt, offer)? {
                    Offered::ToCopy(store) => {
                        let work = Work::Store(store.into());
                        Some(self.jobs.add(work, cache.layout(), scheduler, claim))
                    }
                    Offered::Done(stored) => {
                        peer.outbox.reply(verdict, Ok(stored));
                        None
                    }
                })
            }
        }
    }

    /// Replies with `result` once it is ready.
    pub(super) fn defer<T: Serialize>(
        &mut self,
        caller: Caller,
        result: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Answer {
        self.deferred.push((caller, Box::pin(async { encode_reply(result.await.as_ref()) })));
        self.waker.wake_by_ref();
        Ok(None)
    }
}
