//! Writes published entries through to each lower tier, on a thread for each.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;

use super::{Reader, Tiers};
use crate::backend::{Backend, Chain, Source, Written, after};
use crate::error::{Error, Result};
use crate::format::{Name, Origin};
use crate::index::{Ancestry, NodeMap, NodeRef, Tier};
use crate::model::Owner;

/// Prompts waiting to be written. They hold no memory: what is evicted meanwhile is skipped.
const BACKLOG: usize = 4096;
/// A long prompt is described and written this many entries at a time.
const WINDOW: usize = 1024;

/// The queues of the writing threads, which end when this is dropped.
#[derive(Debug)]
pub(crate) struct Spillers {
    tiers: Weak<Tiers>,
    queues: Vec<(Tier, Sender<Message>)>,
}

enum Message {
    /// The end of a prompt, and then the entries before it to fall back on if it has been evicted.
    Write { branch: Arc<[NodeRef]>, scrutiny: Scrutiny },
    /// Answers with how many prompts have not been written, in all.
    Report(Sender<u64>),
}

/// Whether to take the tier's word for entries that it was given earlier.
#[derive(Clone, Copy, PartialEq)]
enum Scrutiny {
    NewEntries,
    WholePrompt,
}

impl Spillers {
    /// `timeout` is how long a write may wait for a remote store.
    pub(crate) fn start(tiers: &Arc<Tiers>, timeout: Duration) -> Result<Self> {
        let start = |backend: &Arc<dyn Backend>| {
            let ((queue, inbox), tier) = (bounded(BACKLOG), backend.tier());
            let (tiers, mut writer) = (Arc::downgrade(tiers), Writer::new(timeout));
            let serve = move || {
                for message in inbox {
                    let Some(tiers) = tiers.upgrade().filter(|tiers| tiers.enter().is_some())
                    else {
                        return;
                    };
                    let backend = tiers.backends.iter().find(|backend| backend.tier() == tier);
                    writer.take(&tiers, &**backend.expect("it has this tier"), message);
                }
            };
            let spawned = thread::Builder::new().name(format!("memra-{tier}-out")).spawn(serve);
            spawned.map(|_| (tier, queue)).map_err(Error::io("start a thread"))
        };
        let queues = tiers.backends.iter().map(start).collect::<Result<_>>()?;
        Ok(Self { tiers: Arc::downgrade(tiers), queues })
    }

    /// Starts writing a prompt, given its last entries from the end backwards. It never waits: a
    /// tier that is too far behind goes without, and counts an error.
    pub(crate) fn spill(&self, branch: impl IntoIterator<Item = NodeRef>) {
        if self.queues.is_empty() {
            return;
        }
        let branch: Arc<[NodeRef]> = branch.into_iter().collect();
        for (tier, queue) in &self.queues {
            let message = Message::Write { branch: branch.clone(), scrutiny: Scrutiny::NewEntries };
            if let (Err(_), Some(tiers)) = (queue.try_send(message), self.tiers.upgrade()) {
                tiers.count_error(*tier, &"its writer is too far behind");
            }
        }
    }

    /// Blocks until what has been queued has been written, or given up.
    pub(crate) fn drain(&self) {
        self.queues.iter().for_each(|(_, queue)| _ = report(queue));
    }

    /// Writes every resident entry that a tier lacks, the most recently used last, and syncs.
    pub(crate) fn flush(&self, tiers: &Tiers) -> Result<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        let branch = |leaf| tiers.lock_last().branch(leaf).into();
        let branches: Vec<Arc<[NodeRef]>> = tiers.warm_leaves().into_iter().map(branch).collect();
        let mut short = None;
        for &(tier, ref queue) in &self.queues {
            let before = report(queue).unwrap_or(0);
            for branch in branches.iter().rev().cloned() {
                let _ = queue.send(Message::Write { branch, scrutiny: Scrutiny::WholePrompt });
            }
            let prompts = report(queue).map_or(branches.len() as u64, |total| total - before);
            if prompts > 0 {
                short.get_or_insert(Error::Unwritten { tier, prompts });
            }
        }
        for backend in &tiers.backends {
            backend.sync().inspect_err(|error| tiers.count_error(backend.tier(), error))?;
        }
        short.map_or(Ok(()), Err)
    }
}

/// Waits for what is queued. Returns how many prompts have ever gone unwritten, or `None` if the
/// thread has died.
fn report(queue: &Sender<Message>) -> Option<u64> {
    let (reply, answer) = bounded(1);
    let _ = queue.send(Message::Report(reply));
    answer.recv().ok()
}

/// One thread's state.
struct Writer {
    /// What the tier has been given, so that the pages that follow cost only themselves.
    written: NodeMap<Option<Mark>>,
    readers: Mutex<Vec<Reader>>,
    unwritten: u64,
    timeout: Duration,
    resting_until: Instant,
}

#[derive(Clone)]
struct Mark {
    node: NodeRef,
    owner: Arc<Owner>,
    name: Name,
    /// When the tier was last asked about every entry before this one.
    renewed: Instant,
}

impl Writer {
    fn new(timeout: Duration) -> Self {
        let (written, readers) = Default::default();
        Self { written, readers, unwritten: 0, timeout, resting_until: Instant::now() }
    }

    fn take(&mut self, tiers: &Arc<Tiers>, backend: &dyn Backend, message: Message) {
        let start = Instant::now();
        let written = match message {
            Message::Report(reply) => {
                backend.settle();
                self.resting_until = start;
                let _ = reply.send(self.unwritten);
                return;
            }
            Message::Write { .. } if start < self.resting_until => {
                self.unwritten += 1;
                return tiers.count_error(backend.tier(), &"it did not answer a moment ago");
            }
            Message::Write { branch, scrutiny } => self.write(tiers, backend, &branch, scrutiny),
        };
        // A store that hangs costs a backlog one wait, not one for each prompt.
        if matches!(written, Err(Error::Remote(_))) && start.elapsed() >= self.timeout {
            self.resting_until = after(self.timeout);
        }
        let written = written.inspect_err(|error| tiers.count_error(backend.tier(), error));
        self.unwritten += u64::from(!written.unwrap_or(false));
    }

    fn mark(&self, node: NodeRef) -> Option<&Mark> {
        self.written.get(node.id())?.as_ref().filter(|mark| mark.node == node)
    }

    /// Returns whether the tier now has all of the prompt that is still resident.
    fn write(
        &mut self,
        tiers: &Arc<Tiers>,
        backend: &dyn Backend,
        branch: &[NodeRef],
        scrutiny: Scrutiny,
    ) -> Result<bool> {
        let now = Instant::now();
        let is_known = |node| {
            scrutiny == Scrutiny::NewEntries
                && self.mark(node).is_some_and(|mark| now - mark.renewed < backend.renew_after())
        };
        let index = tiers.lock_last();
        let Some(last) = branch.iter().find_map(|&node| index.resolve(node)) else {
            return Ok(true);
        };
        let Ancestry { start, entries } = index.ancestry(last, is_known);
        drop(index);
        let (owner, mut parent, renewed) =
            match start.map(|node| self.mark(node).expect("it is known")) {
                Ok(mark) => (mark.owner.clone(), mark.name, mark.renewed),
                Err(owner) => (owner.clone(), owner.name, now),
            };
        let (origin, mut rest) = (Origin::of(&owner), &entries[..]);
        // With nothing new, the tier is still asked whether it has the prompt's end.
        loop {
            let entries = rest.split_off(..rest.len().min(WINDOW)).unwrap_or_default();
            let mut links = tiers.links(&origin, parent, entries);
            links
                .iter_mut()
                .zip(entries)
                .for_each(|(link, &node)| link.replaces &= self.mark(node).is_none());
            let chain = Chain { owner: owner.clone(), parent, links, now: tiers.now() };
            let written =
                backend.write(&chain, &Bytes { tiers, entries, readers: &self.readers })?;
            let (Written::Links(count) | Written::Full(count)) = written else {
                let may_retry = scrutiny == Scrutiny::NewEntries;
                return if may_retry {
                    self.write(tiers, backend, branch, Scrutiny::WholePrompt)
                } else {
                    Ok(true)
                };
            };
            for (link, &node) in chain.links[..count].iter().zip(entries) {
                self.written.grow_to(node.id())[0] =
                    Some(Mark { node, owner: owner.clone(), name: link.name, renewed });
                parent = link.name;
            }
            if count < entries.len() || rest.is_empty() {
                return Ok(matches!(written, Written::Links(_)));
            }
        }
    }
}

/// The bytes of a chain's entries.
struct Bytes<'a> {
    tiers: &'a Arc<Tiers>,
    entries: &'a [NodeRef],
    readers: &'a Mutex<Vec<Reader>>,
}

impl Source for Bytes<'_> {
    fn read(&self, link: usize, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let mut reader = self.readers.lock().pop().unwrap_or_default();
        let read = reader.read_node(self.tiers, self.entries[link], sink);
        self.readers.lock().push(reader);
        read
    }
}
