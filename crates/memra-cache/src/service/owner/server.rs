//! The owner's loop, which waits for every socket at once and never for one client.

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind::WouldBlock;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::bell::Bell;
use super::holdings::Holdings;
use super::jobs::Jobs;
use super::listener::Listener;
use super::peer::{Caller, Peer, Peers, reply};
use super::writers::{LostWriter, has_exited};
use crate::service::protocol::decode;
use crate::{Cache, Error, Result};

/// How often deadlines and lost writers are looked at.
const TICK: Duration = Duration::from_millis(50);

/// The body of a reply that is not ready yet.
pub(super) type Deferred = Pin<Box<dyn Future<Output = Vec<u8>> + Send>>;

pub(super) struct Server {
    pub(super) holdings: Holdings,
    pub(super) peers: Peers,
    last_peer: u64,
    pub(super) jobs: Jobs,
    pub(super) lost_writers: Vec<LostWriter>,
    pub(super) deferred: Vec<(Caller, Deferred)>,
    /// The threads of calls that block.
    pub(super) workers: Vec<JoinHandle<()>>,
    bell: Arc<Bell>,
    /// Rings the bell, after which the loop polls the deferred replies and the leases that are loading.
    pub(super) waker: Waker,
    pub(super) timeout: Duration,
    /// Cleared until the next tick when a client cannot be accepted, as for want of descriptors.
    is_accepting: bool,
}

impl Server {
    pub(super) fn new(holdings: Holdings, bell: Arc<Bell>, timeout: Duration) -> Self {
        Self {
            holdings,
            peers: Peers::new(),
            last_peer: 0,
            jobs: Jobs::new(RandomState::new().hash_one(Instant::now())),
            lost_writers: Vec::new(),
            deferred: Vec::new(),
            workers: Vec::new(),
            waker: bell.clone().into(),
            bell,
            timeout,
            is_accepting: true,
        }
    }

    /// Serves until it is told to stop, and gives back the cache.
    pub(super) fn run(mut self, listener: &Listener) -> Result<Option<Cache>> {
        let (mut next_tick, mut served) = (Instant::now(), Ok(()));
        while served.is_ok() && !self.bell.should_stop() {
            served = self.turn(listener);
            if Instant::now() >= next_tick {
                self.tick();
                next_tick = Instant::now() + TICK;
            }
            self.close_where(|peer| peer.flush().is_err());
        }
        self.close_where(|_| true);
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
        // Lost writers may be forgotten now, since nothing will be given their frames again.
        served.map(|()| self.holdings.cache)
    }

    /// Waits for at most a tick, and handles what has come.
    fn turn(&mut self, listener: &Listener) -> Result<()> {
        let accepts = if self.is_accepting { PollFlags::IN } else { PollFlags::empty() };
        let mut files = vec![
            PollFd::new(&self.bell.file, PollFlags::IN),
            PollFd::new(&listener.socket, accepts),
        ];
        files.extend(self.peers.values().map(|peer| PollFd::new(&peer.socket, peer.interest())));
        match rustix::event::poll(&mut files, Timespec::try_from(TICK).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(Error::io("wait for clients")(cause.into())),
        }
        let is_readable = |file: &PollFd<'_>| !(file.revents() - PollFlags::OUT).is_empty();
        let (has_rung, has_visitor) = (is_readable(&files[0]), is_readable(&files[1]));
        let readable = self.peers.keys().zip(&files[2..]).filter(|(_, file)| is_readable(file));
        let readable: Vec<u64> = readable.map(|(&number, _)| number).collect();

        for number in readable {
            match self.listen_to(number) {
                Ok(()) => {}
                Err(Error::Disconnected) => self.close(number),
                Err(error) => self.expel(number, &error),
            }
        }
        if has_rung {
            self.bell.silence();
            self.answer_deferred();
        }
        if has_visitor {
            self.accept(listener);
        }
        Ok(())
    }

    fn accept(&mut self, listener: &Listener) {
        match listener.accept() {
            Ok(socket) => {
                self.last_peer += 1;
                self.peers.extend(socket.map(|socket| (self.last_peer, Peer::new(socket))));
            }
            Err(error) if error.kind() == WouldBlock => {}
            Err(error) => {
                tracing::warn!(%error, "cannot accept a client");
                self.is_accepting = false;
            }
        }
    }

    /// Reads once from a client, and handles its whole messages. An error ends its connection.
    fn listen_to(&mut self, number: u64) -> Result<()> {
        let peer = self.peer(number)?;
        peer.inbox.fill(&peer.socket)?;
        loop {
            let peer = self.peer(number)?;
            let Some((call, body)) = peer.inbox.next()? else { return peer.flush() };
            let caller = Caller { peer: number, call };
            peer.last_heard = Instant::now();
            if peer.has_greeted {
                let request = decode(body)?;
                self.handle(caller, request);
            } else {
                let hello = decode(body)?;
                self.greet(caller, hello)?;
            }
        }
    }

    pub(super) fn peer(&mut self, number: u64) -> Result<&mut Peer> {
        self.peers.get_mut(&number).ok_or(Error::Disconnected)
    }

    fn answer_deferred(&mut self) {
        let mut context = Context::from_waker(&self.waker);
        self.deferred.retain_mut(|(caller, body)| {
            let Poll::Ready(body) = body.as_mut().poll(&mut context) else { return true };
            reply(&mut self.peers, *caller, &body);
            false
        });
        for peer in self.peers.values_mut() {
            peer.leases.answer_waits(&mut peer.outbox, &mut context);
        }
    }

    fn tick(&mut self) {
        let timeout = self.timeout;
        self.jobs.expire(timeout, &mut self.peers);
        // A silent client that holds nothing does no harm. It may be pinning a large memory.
        self.close_where(|peer| {
            peer.last_heard.elapsed() > timeout && !(peer.has_greeted && peer.leases.is_empty())
        });
        // A forked child may keep a dead client's socket open.
        self.close_where(|peer| peer.process.as_ref().is_some_and(has_exited));
        self.lost_writers.retain_mut(|writer| !writer.has_stopped(timeout));
        self.workers.retain(|worker| !worker.is_finished());
        self.is_accepting = true;
    }

    /// Closes a connection, and tells the client why.
    fn expel(&mut self, number: u64, error: &Error) {
        tracing::warn!(%error, "a client was disconnected");
        if let Ok(peer) = self.peer(number) {
            peer.outbox.reply::<()>(u64::MAX, Err(error));
            let _ = peer.flush();
        }
        self.close(number);
    }

    fn close_where(&mut self, mut should_close: impl FnMut(&mut Peer) -> bool) {
        let closing = self
            .peers
            .iter_mut()
            .filter_map(|(&number, peer)| should_close(peer).then_some(number));
        closing.collect::<Vec<_>>().into_iter().for_each(|number| self.close(number));
    }

    /// Releases all that a client holds, but for the frames that it may still write.
    fn close(&mut self, number: u64) {
        self.jobs.fail_those_of(number, &mut self.peers);
        self.lost_writers
            .extend(self.peers.remove(&number).and_then(|peer| LostWriter::of(number, peer)));
    }

    /// Frees what a client was writing under an earlier connection, now that it has stopped.
    pub(super) fn forget(&mut self, number: u64) {
        self.close(number);
        self.lost_writers.retain(|writer| writer.peer != number);
    }
}
