//! Writing published entries to a lower tier, on a thread of its own.

use std::cmp::Reverse;
use std::iter::successors;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Sender, bounded};
use smallvec::{SmallVec, smallvec};

use crate::format::{Header, Name, Origin};
use crate::index::node_map::NodeId;
use crate::index::{Index, Level, NodeRef, Role, Status};
use crate::model::scope::Owner;
use crate::request::runtime::{Entry, Runtime};
use crate::tiering::read::Reader;
use crate::{Error, Result, Tier};

/// Prompts waiting to be written. They hold no memory: one that is evicted meanwhile is skipped.
const BACKLOG: usize = 4096;

/// The end of a prompt, and then entries before it to fall back on if it has been evicted.
pub(crate) type Branch = SmallVec<[NodeRef; 1]>;

/// A tier that can be written to.
pub(crate) trait Sink: Send + Sync + 'static {
    /// Writes what it lacks of `chain`, and returns whether it now has all that is still resident.
    fn write(&self, shared: &Runtime, chain: &mut Chain, readers: &mut [Reader]) -> Result<bool>;
}

pub(crate) struct Spiller {
    pub(crate) tier: Tier,
    messages: Sender<Message>,
}

enum Message {
    Write(Weak<Runtime>, Branch),
    /// Answers with how many prompts have not been written, in all.
    Report(Sender<u64>),
}

impl Spiller {
    /// The thread ends when the spiller is dropped.
    pub(crate) fn start(tier: Tier, sink: Arc<impl Sink>) -> Result<Self> {
        let (messages, inbox) = bounded(BACKLOG);
        let serve = move || {
            let (mut readers, mut unwritten) = ([(); 4].map(|()| Reader::default()), 0);
            let mut resting_until = Instant::now();
            for message in inbox {
                match message {
                    Message::Report(reply) => {
                        resting_until = Instant::now();
                        let _ = reply.send(unwritten);
                    }
                    Message::Write(shared, branch) => {
                        let Some(shared) = shared.upgrade() else { continue };
                        let start = Instant::now();
                        if start < resting_until {
                            shared.count_error(tier, &"it did not answer a moment ago");
                            unwritten += 1;
                            continue;
                        }
                        let chain = branch.iter().find_map(|&last| Chain::to(&shared, last));
                        let written = chain.map_or(Ok(true), |mut chain| {
                            sink.write(&shared, &mut chain, &mut readers)
                        });
                        // A store that hangs costs a backlog one wait, not one for each prompt.
                        if matches!(written, Err(Error::Remote(_)))
                            && start.elapsed() >= shared.lower.patience
                        {
                            resting_until = super::lower::after(shared.lower.patience);
                        }
                        unwritten += u64::from(
                            !written
                                .inspect_err(|error| shared.count_error(tier, error))
                                .unwrap_or(false),
                        );
                    }
                }
            }
        };
        thread::Builder::new()
            .name(format!("memra-{tier}-out"))
            .spawn(serve)
            .map_err(Error::io("start a thread"))?;
        Ok(Self { tier, messages })
    }

    pub(crate) fn try_queue(&self, shared: &Runtime, last: NodeRef) -> bool {
        self.messages.try_send(Message::Write(shared.this.clone(), smallvec![last])).is_ok()
    }

    pub(crate) fn queue(&self, shared: &Runtime, branch: Branch) {
        let _ = self.messages.send(Message::Write(shared.this.clone(), branch));
    }

    /// Waits for what is queued. Returns how many prompts have ever gone unwritten, or `None` if
    /// the thread has died.
    pub(crate) fn drain(&self) -> Option<u64> {
        let (reply, answer) = bounded(1);
        let _ = self.messages.send(Message::Report(reply));
        answer.recv().ok()
    }
}

/// The published entries from a root to one node, described and not held.
#[derive(Debug)]
pub(crate) struct Chain {
    pub(crate) owner: Arc<Owner>,
    pub(crate) links: Vec<(NodeRef, Header)>,
}

impl Chain {
    /// `None` if `last` has gone.
    pub(crate) fn to(shared: &Runtime, last: NodeRef) -> Option<Self> {
        Self::below(shared, last, |_| false).map(|(chain, _)| chain)
    }

    /// Only the entries after the last that is `known`, which is returned too.
    pub(crate) fn below(
        shared: &Runtime,
        last: NodeRef,
        known: impl Fn(&NodeRef) -> bool,
    ) -> Option<(Self, Option<NodeRef>)> {
        let book = shared.book.lock();
        let (index, last) = (&book.tree, book.tree.resolve(last)?);
        let owner = index[index.ancestors(last).last()?].owner()?.clone();
        let (origin, path) = (Origin::of(&owner), index.path(last));
        let first = path.iter().rposition(|&id| known(&index.reference(id)));
        let published = path[first.map_or(0, |known| known + 1)..]
            .iter()
            .take_while(|&&id| index[id].status == Status::Ready);
        let links = published
            .map(|&id| (index.reference(id), Header::of(&book, id, &origin, &shared.layout)))
            .collect();
        Some((Self { owner, links }, first.map(|known| index.reference(path[known]))))
    }

    /// Names the links from number `first` on, whose parent is `parent`, and returns the names.
    pub(crate) fn name_from(&mut self, first: usize, mut parent: Name) -> Vec<Name> {
        let name = |(_, header): &mut (NodeRef, Header)| {
            header.parent = parent;
            parent = header.name();
            parent
        };
        self.links[first..].iter_mut().map(name).collect()
    }
}

impl Reader {
    /// Holds an entry while giving `sink` its bytes. Returns whether it was still there, and right.
    pub(crate) fn read_node(
        &mut self,
        shared: &Runtime,
        node: NodeRef,
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let mut book = shared.book.lock();
        let Some(id) = book.tree.resolve(node) else { return Ok(false) };
        book.pin(id);
        let entry = Entry::at(
            &book,
            id,
            if book.tree[id].is_in(Level::Host) { Level::Host } else { Level::Device },
        );
        drop(book);
        let _hold = shared.hold(id);
        self.read(shared, &entry, sink)
    }
}

/// The end of every cached prompt, the most recently used first.
pub(crate) fn warm_leaves(book: &Index) -> Vec<NodeRef> {
    let index = &book.tree;
    let is_entry =
        |id| index[id].is_live() && matches!(index[id].role, Role::Page | Role::Checkpoint);
    let mut leaves: Vec<_> =
        index.ids().filter(|&id| is_entry(id) && index.children(id).next().is_none()).collect();
    leaves.sort_by_key(|&id| Reverse(book.recency(id)));
    leaves.into_iter().map(|id| index.reference(id)).collect()
}

/// A branch for each of the [`warm_leaves`], such that every entry is in just one.
pub(crate) fn warm_branches(book: &Index) -> Vec<Branch> {
    let index = &book.tree;
    let up = |&id: &NodeId| {
        index[id].parent.filter(|&parent| {
            index[parent].role == Role::Page && index.children(parent).next() == Some(id)
        })
    };
    let branch = |leaf| successors(index.resolve(leaf), up).map(|id| index.reference(id)).collect();
    warm_leaves(book).into_iter().map(branch).collect()
}
