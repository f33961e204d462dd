//! Bringing entries from a lower tier into the host tier.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use memra_pinned::Checksum;

use super::lower::after;
use crate::format::{Flaw, Header, Name};
use crate::index::node_map::NodeId;
use crate::index::policy::Occasion;
use crate::index::{Key, Level, Prompt, Status};
use crate::request::runtime::{Entry, Pin, Runtime};
use crate::{Cache, Checkpoint, Error, Result, Scope, Tier};

const THREADS: usize = 4;

/// Threads that read, in the order asked. They end when this is dropped.
pub(crate) struct Workers(Sender<Box<dyn FnOnce() + Send>>);

impl Workers {
    pub(crate) fn start(name: &str) -> Result<Self> {
        let (tasks, inbox) = unbounded::<Box<dyn FnOnce() + Send>>();
        for inbox in std::iter::repeat_n(inbox, THREADS) {
            let serve = move || inbox.into_iter().for_each(|task| task());
            thread::Builder::new()
                .name(name.to_owned())
                .spawn(serve)
                .map_err(Error::io("start a thread"))?;
        }
        Ok(Self(tasks))
    }

    pub(crate) fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }
}

/// What a lower tier has of a prompt, if that is a better hit than memory has.
pub(crate) struct Wanted {
    pub(crate) tier: Tier,
    /// From the prompt's first page.
    pub(crate) pages: Vec<Name>,
    pub(crate) checkpoint: Option<(Name, Arc<Checkpoint>)>,
    /// The count of purges before the tier was asked.
    pub(crate) purges: u64,
}

/// An entry that has its host frames and waits for its bytes. Dropped unfilled, it is discarded.
pub(crate) struct Arrival {
    pub(crate) name: Name,
    pub(crate) entry: Entry,
    shared: Arc<Runtime>,
    /// Pinned until the arrival is dropped.
    id: NodeId,
    /// The moves that must run before the frames are written.
    last_batch: u64,
    checksum: Option<Checksum>,
    _prefetch: Option<Sender<()>>,
}

/// A [`prefetch`](Cache::prefetch) under way. Dropping it does not stop it.
#[derive(Debug)]
pub struct Prefetch {
    /// Disconnects when the last task ends.
    tasks: Receiver<()>,
    deadline: Instant,
}

impl Prefetch {
    /// Whether it has ended, or its time is up.
    pub fn is_done(&self) -> bool {
        self.tasks.try_recv() == Err(TryRecvError::Disconnected) || Instant::now() >= self.deadline
    }

    /// Blocks until [`is_done`](Self::is_done).
    pub fn wait(self) {
        let _ = self.tasks.recv_deadline(self.deadline);
    }
}

impl Cache {
    /// Starts bringing the longest hit for `prompt` from the disk and remote tiers into the host
    /// tier, for a later [`lookup`](Self::lookup). The remote tier is given up on after `timeout`.
    ///
    /// A lookup finds the disk by itself, but only a prefetch asks the remote tier.
    pub fn prefetch(&self, scope: &Scope, prompt: &[u32], timeout: Duration) -> Result<Prefetch> {
        let (shared, prompt) = (&self.shared, self.prompt(scope, prompt)?);
        let ((waiter, tasks), deadline) = (bounded(0), after(timeout));
        shared.fetch_from_disk(&prompt, Some(&waiter));
        if let Some((remote, workers)) = &shared.lower.remote {
            let (shared, remote, scope, tokens) =
                (shared.clone(), remote.clone(), scope.clone(), prompt.tokens.to_vec());
            workers.run(move || {
                let prompt = Prompt::new(&shared.layout, &scope, &tokens);
                if let Err(error) = remote.fetch(&shared, &prompt, deadline, &waiter) {
                    shared.count_error(Tier::Remote, &error);
                }
            });
        }
        Ok(Prefetch { tasks, deadline })
    }
}

impl Runtime {
    /// Starts reading what the disk can add to the prompt's hit, and returns a hold on it.
    pub(crate) fn fetch_from_disk(
        &self,
        prompt: &Prompt<'_>,
        waiter: Option<&Sender<()>>,
    ) -> Option<Pin> {
        let (disk, workers) = self.lower.disk.as_ref()?;
        let arrivals =
            self.expect(prompt, disk.find(self, prompt, self.resident_tokens(prompt))?, waiter);
        let last = arrivals.last()?.id;
        self.book.lock().pin(last);
        for arrival in arrivals {
            let disk = disk.clone();
            workers.run(move || {
                arrival.fill(|shared, arrival, memory| disk.read(shared, arrival, memory))
            });
        }
        Some(self.hold(last))
    }

    pub(crate) fn purges(&self) -> u64 {
        self.lower.purges.load(Ordering::SeqCst)
    }

    /// Makes room in the host tier for what memory lacks of `wanted`, as far as it fits.
    pub(crate) fn expect(
        &self,
        prompt: &Prompt<'_>,
        wanted: Wanted,
        waiter: Option<&Sender<()>>,
    ) -> Vec<Arrival> {
        let mut book = self.book();
        let root =
            (wanted.purges == self.purges()).then(|| book.pin_root(&prompt.scope.owner).ok());
        let Some(root) = root.flatten() else { return Vec::new() };
        let mut last = book.page_at(book.descend(root, prompt), wanted.pages.len());
        book.move_pin(root, last);

        let known = book.tree[last].depth as usize;
        let pages = (known..)
            .zip(&wanted.pages[known..])
            .map(|(page, &name)| (name, prompt.page_key(page), None));
        let checkpoint = wanted.checkpoint.map(|(name, checkpoint)| {
            let key = prompt.checkpoint_key(checkpoint.position());
            let cost = self.memory.grid.cost(&checkpoint, key.tokens.len());
            (name, key, Some((Some(checkpoint), cost)))
        });
        let is_new = |(_, key, _): &(_, Key<'_>, _)| {
            known < wanted.pages.len() || book.tree.child(last, key).is_none()
        };
        let mut missing: Vec<_> = pages.chain(checkpoint.filter(is_new)).collect();
        let (mut room, page_cost) =
            (book.room(Level::Host, book.tree[last].tenant), self.memory.grid.page_cost);
        let fitting = missing
            .iter()
            .take_while(|(_, _, special)| {
                room.reserve(special.as_ref().map_or(page_cost, |special| special.1)).is_ok()
            })
            .count();
        if fitting < missing.len() {
            book.stats.refusals.full += 1;
            missing.truncate(if self.layout.needs_checkpoint() { 0 } else { fitting });
        }

        let mut admitted = Vec::new();
        for (name, key, special) in missing {
            last = book.admit_to_host(last, &key, special).expect("there is room");
            (book.tree[last].status, book.tree[last].came_from) =
                (Status::Loading, Some(wanted.tier));
            book.pin(last);
            admitted.push((name, last, Entry::nearest(&book, last)));
        }
        if waiter.is_some() {
            let page = book.page_at(last, usize::MAX);
            book.visit(Occasion::Lookup, page, (page != last).then_some(last));
        }
        book.unpin(last);
        let last_batch = book.seal();
        drop(book);
        let arrival = |(name, id, entry)| Arrival {
            name,
            entry,
            shared: self.this.upgrade().expect("the caller has a handle"),
            id,
            last_batch,
            checksum: None,
            _prefetch: waiter.cloned(),
        };
        admitted.into_iter().map(arrival).collect()
    }

    /// The checksum of a pinned entry once its bytes are in its frames, or `None` if they will not
    /// be. `before_waiting` is called if that takes a wait.
    pub(crate) fn await_arrival(
        &self,
        entry: &Entry,
        before_waiting: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Checksum>> {
        if let Some(&known) = entry.checksum.get() {
            return Ok(known);
        }
        let is_fetching = |book: &mut crate::index::Index| {
            book.tree.resolve(entry.node).is_some_and(|id| book.tree[id].status == Status::Loading)
        };
        if is_fetching(&mut self.book.lock()) {
            before_waiting()?;
        }
        let mut book = self.book.lock();
        self.lower.arrivals.wait_while_until(&mut book, is_fetching, after(self.lower.patience));
        let id = book.tree.resolve(entry.node);
        if let Some(stalled) = id.filter(|&id| book.tree[id].status == Status::Loading) {
            tracing::warn!(tier = %entry.tier, "an entry did not arrive in time");
            book.stats.tier_mut(entry.tier).errors += 1;
            book.discard(stalled);
        }
        let checksum = book.tree.resolve(entry.node).map(|id| book.tree[id].checksum);
        Ok(*entry.checksum.get_or_init(|| checksum))
    }
}

impl Arrival {
    pub(crate) fn bytes(&self) -> u64 {
        self.shared.shape(self.entry.checkpoint.as_deref()).bytes
    }

    /// Returns the header's checksum, if it is this entry's header.
    pub(crate) fn accept(&self, shared: &Runtime, header: &Header) -> Result<Checksum, Flaw> {
        let described = |checkpoint: &Checkpoint| {
            (checkpoint.tokens.clone(), checkpoint.sizes.clone(), checkpoint.metadata.to_tagged())
        };
        let found = header.fit(&shared.layout, shared.memory.pool().is_some())?;
        let agrees = header.name() == self.name
            && found.as_deref().map(described) == self.entry.checkpoint.as_deref().map(described);
        if agrees { Ok(header.checksum) } else { Err(Flaw::Damaged) }
    }

    /// `read` fills the entry's memory and returns the checksum that the bytes should have. It is
    /// compared where they end up.
    pub(crate) fn fill(
        mut self,
        read: impl FnOnce(&Runtime, &Self, &mut [&mut [u8]]) -> Result<Checksum>,
    ) {
        let shared = self.shared.clone();
        if shared.book.lock().tree.resolve(self.entry.node).is_none() {
            return;
        }
        let filled = shared.finish_moves(self.last_batch).and_then(|()| {
            // SAFETY: the frames are pinned and this arrival's alone, now that the moves have run.
            let mut memory = unsafe { shared.locate(&self.entry).slices() };
            read(&shared, &self, &mut memory)
        });
        self.checksum = filled.inspect_err(|error| shared.count_error(self.entry.tier, error)).ok();
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let shared = &self.shared;
        let mut book = shared.book.lock();
        match self.checksum {
            Some(checksum) => _ = book.publish(self.id, checksum),
            None => book.discard(self.id),
        }
        book.unpin(self.id);
        shared.lower.arrivals.notify_all();
    }
}
