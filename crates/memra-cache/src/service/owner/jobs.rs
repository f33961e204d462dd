//! Restores and stores that wait for their ranks.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_core::ErrorKind;

use super::peer::{Caller, Peers, reply};
use super::reports::{Totals, total};
use crate::index::{Entry, NodeRef};
use crate::request::{DelegatedRestore, DelegatedStore};
use crate::service::protocol::{
    CheckpointDescription, Copied, Job, Plan, PlannedEntry, Refusal, encode_reply, invalid,
};
use crate::transfer::Way;
use crate::{Error, Layout, Result};

/// How long a store may keep another scheduler from storing the same pages. A store that takes
/// another's place gets twice as long as that had, so that slow engines cannot undo each other for ever.
const FIRST_CLAIM: Duration = Duration::from_secs(1);

pub(super) struct Jobs {
    pub(super) owner: u64,
    last_serial: u64,
    open: HashMap<Job, Open>,
}

pub(super) enum Work {
    Restore {
        restore: Box<DelegatedRestore>,
        start: usize,
    },
    /// Each rank that is writing has a reference too.
    Store(Arc<DelegatedStore>),
}

struct Open {
    work: Work,
    scheduler: Caller,
    ranks: Vec<Progress>,
    made: Instant,
    /// For a store, how long no other scheduler may displace it.
    claim: Duration,
}

enum Progress {
    NotFetched,
    Copying { peer: u64 },
    Reported(Caller, Copied),
}

impl Jobs {
    pub(super) fn new(owner: u64) -> Self {
        Self { owner, last_serial: 0, open: HashMap::new() }
    }

    /// The verdict will go to `scheduler`, and to each rank.
    pub(super) fn add(
        &mut self,
        work: Work,
        layout: &Layout,
        scheduler: Caller,
        claim: Duration,
    ) -> Job {
        self.last_serial += 1;
        let job = Job { owner: self.owner, serial: self.last_serial };
        let ranks = (0..layout.ranks()).map(|_| Progress::NotFetched).collect();
        self.open.insert(job, Open { work, scheduler, ranks, made: Instant::now(), claim });
        job
    }

    fn get(&mut self, job: Job) -> Result<&mut Open> {
        let reason =
            "the job has ended: it was cancelled or timed out, or one of its processes failed";
        self.open.get_mut(&job).ok_or_else(|| gave_up(reason))
    }

    /// Gives `peer` the plan, and for a store, what keeps the frames while it writes.
    pub(super) fn fetch(
        &mut self,
        job: Job,
        rank: usize,
        way: Way,
        peer: u64,
    ) -> Result<(Plan, Option<Arc<DelegatedStore>>)> {
        let Open { work, ranks, .. } = self.get(job)?;
        if work.way() != way {
            return Err(invalid("a restore's job was given to `store`, or a store's to `restore`"));
        }
        match ranks.get_mut(rank) {
            Some(progress @ Progress::NotFetched) => *progress = Progress::Copying { peer },
            _ => return Err(invalid(format!("rank {rank} has had this job already"))),
        }
        let entries = work.entries().iter().map(planned).collect();
        Ok(match work {
            Work::Restore { restore, start } => {
                (Plan { entries, start: *start, needs_logits: restore.needs_logits }, None)
            }
            Work::Store(store) => {
                (Plan { entries, start: 0, needs_logits: false }, Some(store.clone()))
            }
        })
    }

    /// Takes a rank's report. If it is accepted, `caller` gets the verdict when there is one.
    pub(super) fn report(
        &mut self,
        (job, rank): (Job, usize),
        copied: Result<Copied, Refusal>,
        caller: Caller,
        layout: &Layout,
        peers: &mut Peers,
    ) -> Result<()> {
        let ranks = &mut self.get(job)?.ranks;
        if !matches!(ranks.get(rank), Some(Progress::Copying { peer }) if *peer == caller.peer) {
            return Err(invalid(format!("rank {rank} reported a job that it was not given")));
        }
        let copied = match copied {
            Ok(copied) => copied,
            Err(refusal) => {
                let error = refusal.on_rank(rank).into();
                self.fail(job, &error, peers);
                return Err(error);
            }
        };
        ranks[rank] = Progress::Reported(caller, copied);
        if ranks.iter().all(|progress| matches!(progress, Progress::Reported(..))) {
            self.open.remove(&job).into_iter().for_each(|open| open.finish(layout, peers));
        }
        Ok(())
    }

    pub(super) fn cancel(&mut self, job: Job, peers: &mut Peers) {
        self.fail(job, &gave_up("the job was cancelled"), peers);
    }

    fn fail(&mut self, job: Job, error: &Error, peers: &mut Peers) {
        self.open.remove(&job).into_iter().for_each(|open| open.fail(error, peers));
    }

    /// Fails the overdue stores of schedulers other than `peer` that hold some of its `unwritten`
    /// pages, so that it can write those itself. Returns the claim that its own store gets.
    pub(super) fn displace(
        &mut self,
        peer: u64,
        unwritten: impl FnOnce() -> HashSet<NodeRef>,
        peers: &mut Peers,
    ) -> Duration {
        let unwritten = LazyCell::new(unwritten);
        let in_the_way = self.open.extract_if(|_, open| {
            open.work.way() == Way::Store
                && open.scheduler.peer != peer
                && open.made.elapsed() > open.claim
                && unwritten.contains(&open.work.entries()[0].node)
        });
        in_the_way.fold(FIRST_CLAIM, |claim, (_, open)| {
            let claim = claim.max(2 * open.claim);
            open.fail(&gave_up("the store was slow, and another replica has taken it over"), peers);
            claim
        })
    }

    /// Fails the jobs that `peer` made or is copying.
    pub(super) fn fail_those_of(&mut self, peer: u64, peers: &mut Peers) {
        let is_copying = |progress: &Progress| matches!(progress, Progress::Copying { peer: its } if *its == peer);
        let its = self
            .open
            .extract_if(|_, open| open.scheduler.peer == peer || open.ranks.iter().any(is_copying));
        its.for_each(|(_, open)| {
            open.fail(&gave_up("the job's scheduler or one of its ranks has gone"), peers)
        });
    }

    pub(super) fn expire(&mut self, timeout: Duration, peers: &mut Peers) {
        for (_, open) in self.open.extract_if(|_, open| open.made.elapsed() > timeout) {
            let late = open
                .ranks
                .iter()
                .take_while(|progress| matches!(progress, Progress::Reported(..)))
                .count();
            let error = gave_up(format!("rank {late} did not finish its job within {timeout:?}"));
            tracing::warn!(%error, "a job timed out");
            open.fail(&error, peers);
        }
    }
}

impl Open {
    fn callers(&self) -> Vec<Caller> {
        let ranks = self.ranks.iter().filter_map(|progress| match progress {
            Progress::Reported(caller, _) => Some(*caller),
            _ => None,
        });
        ranks.chain([self.scheduler]).collect()
    }

    fn finish(self, layout: &Layout, peers: &mut Peers) {
        let reports = self.ranks.iter().filter_map(|progress| match progress {
            Progress::Reported(_, copied) => Some(copied),
            _ => None,
        });
        let Totals { checksums, packed_sizes } =
            match total(layout, self.work.way(), self.work.entries(), reports) {
                Ok(totals) => totals,
                Err(error) => return self.fail(&error, peers),
            };
        let callers = self.callers();
        let verdict = match self.work {
            Work::Restore { restore, .. } => encode_reply(Ok(restore.land(&checksums))),
            Work::Store(store) => {
                let store =
                    Arc::into_inner(store).expect("a rank gives up its reference when it reports");
                encode_reply(Ok(store.publish(&checksums, packed_sizes)))
            }
        };
        callers.into_iter().for_each(|caller| reply(peers, caller, &verdict));
    }

    fn fail(self, error: &Error, peers: &mut Peers) {
        if let Work::Store(store) = &self.work {
            store.abandon();
        }
        let verdict = encode_reply::<()>(Err(error));
        self.callers().into_iter().for_each(|caller| reply(peers, caller, &verdict));
    }
}

impl Work {
    fn way(&self) -> Way {
        match self {
            Self::Restore { .. } => Way::Restore,
            Self::Store(_) => Way::Store,
        }
    }

    fn entries(&self) -> &[Entry] {
        match self {
            Self::Restore { restore, .. } => restore.entries(),
            Self::Store(store) => store.entries(),
        }
    }
}

fn planned(entry: &Entry) -> PlannedEntry {
    PlannedEntry {
        frames: entry.frames.runs().to_vec(),
        packed_sizes: entry.packed.sizes().to_vec(),
        page: entry.page,
        checkpoint: entry
            .checkpoint
            .as_deref()
            .map(|checkpoint| CheckpointDescription::of(checkpoint).into()),
    }
}

fn gave_up(reason: impl Into<String>) -> Error {
    Error::Owner { kind: ErrorKind::TryLater, reason: reason.into() }
}
