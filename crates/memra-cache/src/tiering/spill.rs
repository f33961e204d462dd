//! Writes published entries through to each lower tier, on a thread for each.

mod receipt;
mod writer;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

pub(crate) use receipt::Receipt;
use receipt::Reply;
use writer::Writer;

use super::{Pin, Tiers};
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::index::{NodeRef, Tier};

/// How many stores may wait for a tier that has stalled. They hold no entry's memory.
const BACKLOG: usize = 1 << 20;
/// How many stores are taken from the queue together, so that those of one prompt can be merged.
const ROUND: usize = 4096;

/// The queues of the writing threads, which end when this is dropped.
#[derive(Debug)]
pub(crate) struct Spillers {
    tiers: Weak<Tiers>,
    queues: Vec<(Tier, Sender<Message>)>,
}

/// What a store added to a prompt.
#[derive(Clone, Debug)]
pub(crate) struct Growth {
    /// The entry that the new ones follow.
    pub(crate) known: NodeRef,
    /// First to last.
    pub(crate) fresh: Vec<NodeRef>,
    pub(crate) last: NodeRef,
}

enum Message {
    Write(Growth),
    /// Is answered once everything before it has been written, or given up.
    Drain(Sender<()>),
    /// The end of one prompt to write whole.
    Confirm(Pin, Reply),
    /// Prompts to write whole, the most recently used first.
    Flush(Arc<[Growth]>, Sender<Result<()>>),
}

impl Spillers {
    pub(crate) fn start(tiers: &Arc<Tiers>) -> Result<Self> {
        let start = |(number, backend): (usize, &Arc<dyn Backend>)| {
            let ((queue, inbox), tier, tiers) =
                (unbounded(), backend.tier(), Arc::downgrade(tiers));
            let named = thread::Builder::new().name(format!("memra-{tier}-out"));
            let spawned = named.spawn(move || serve(&tiers, number, &inbox));
            spawned.map(|_| (tier, queue)).map_err(Error::io("start a thread"))
        };
        let queues = tiers.backends.iter().enumerate().map(start).collect::<Result<_>>()?;
        Ok(Self { tiers: Arc::downgrade(tiers), queues })
    }

    /// Starts writing a prompt. It never waits.
    pub(crate) fn spill(&self, growth: impl Fn() -> Growth) {
        for &(tier, ref queue) in &self.queues {
            if queue.len() < BACKLOG {
                let _ = queue.send(Message::Write(growth()));
            } else if let Some(tiers) = self.tiers.upgrade() {
                let skipped = growth().fresh.len() as u64;
                tiers.lock().count(|counters| counters.tiers[tier].skipped.behind += skipped);
            }
        }
    }

    /// Blocks until what has been queued has been written, or given up.
    pub(crate) fn drain(&self) {
        self.ask(Message::Drain).into_iter().for_each(|answer| _ = answer.recv());
    }

    /// Has the remote tier's thread make sure of the prompt that ends at `end`, if there is one.
    pub(crate) fn confirm(&self, end: Option<Pin>) -> Result<Option<Receipt>> {
        let remote = self.queues.iter().find(|(tier, _)| *tier == Tier::Remote);
        let (_, queue) =
            remote.ok_or_else(|| Error::Configuration("this cache has no remote tier".into()))?;
        Ok(end.map(|end| {
            let (reply, receipt) = receipt::pair();
            let _ = queue.send(Message::Confirm(end, reply));
            receipt
        }))
    }

    /// Writes every resident entry that a tier lacks, and syncs.
    pub(crate) fn flush(&self, tiers: &Tiers) -> Result<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        // If a prompt's end is evicted meanwhile, what is left of its branch is written.
        let prompt = |last| {
            let fresh = tiers.lock_last().branch(last).into_iter().rev().collect();
            Growth { known: last, fresh, last }
        };
        let prompts: Arc<[Growth]> = tiers.warm_leaves().into_iter().map(prompt).collect();
        let answers = self.ask(|reply| Message::Flush(prompts.clone(), reply));
        let outcome = |(answer, &(tier, _)): (Receiver<_>, &(Tier, _))| {
            answer.recv().unwrap_or(Err(Error::Unwritten { tier, prompts: prompts.len() as u64 }))
        };
        answers.into_iter().zip(&self.queues).map(outcome).fold(Ok(()), Result::and)
    }

    fn ask<T>(&self, message: impl Fn(Sender<T>) -> Message) -> Vec<Receiver<T>> {
        let ask = |(_, queue): &(Tier, Sender<Message>)| {
            let (reply, answer) = bounded(1);
            let _ = queue.send(message(reply));
            answer
        };
        self.queues.iter().map(ask).collect()
    }
}

fn serve(tiers: &Weak<Tiers>, backend: usize, inbox: &Receiver<Message>) {
    let mut writer = Writer::new(backend);
    for first in inbox {
        for message in merged(std::iter::once(first).chain(inbox.try_iter().take(ROUND))) {
            let Some(tiers) = tiers.upgrade().filter(|tiers| tiers.enter().is_some()) else {
                return;
            };
            // The cache may be waiting to be freed, so it is let go of before anyone is answered.
            match message {
                Message::Write(growth) => writer.write(&tiers, growth),
                Message::Drain(reply) => {
                    writer.settle(&tiers);
                    drop(tiers);
                    let _ = reply.send(());
                }
                Message::Confirm(end, reply) => {
                    let confirmed = writer.confirm(&tiers, end.node());
                    drop((end, tiers));
                    reply.send(confirmed);
                }
                Message::Flush(prompts, reply) => {
                    let flushed = writer.flush(&tiers, &prompts);
                    drop(tiers);
                    let _ = reply.send(flushed);
                }
            }
        }
    }
}

/// Joins the stores that extend one prompt, so that a tier which is behind gets fewer, larger writes.
fn merged(messages: impl Iterator<Item = Message>) -> Vec<Message> {
    let (mut merged, mut ends) = (Vec::new(), HashMap::new());
    for message in messages {
        let Message::Write(growth) = message else {
            merged.push(message);
            ends.clear();
            continue;
        };
        let place = ends.remove(&growth.known).unwrap_or(merged.len());
        ends.insert(growth.last, place);
        match merged.get_mut(place) {
            Some(Message::Write(earlier)) => {
                earlier.fresh.extend(growth.fresh);
                earlier.last = growth.last;
            }
            _ => merged.push(Message::Write(growth)),
        }
    }
    merged
}
