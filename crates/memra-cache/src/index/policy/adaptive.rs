//! Evicting by hit density, learned from which requests came back and when.
//!
//! After Beckmann, Chen and Cidon's LHD. The entries that one request touches form a few *runs*,
//! each with a [`Class`] and each one sample. A [`Survival`] model of those samples gives a class's
//! chance of reuse at each age, and so its expected hits for each page-second from now on. The leaf
//! with the fewest goes.
//!
//! A [`Duel`] plays the same requests under that rule and under LRU. The tier follows LRU unless
//! the learned rule is clearly ahead.

mod class;
mod duel;
mod history;
mod leaves;
mod lottery;
mod survival;

use std::collections::HashMap;
use std::time::Duration;

use class::{Class, Part, Request};
use duel::Duel;
use history::{History, Run};
use leaves::Leaves;
use survival::Survival;

use super::{Candidate, Occasion, Policy, Step, Visit};
use crate::index::TenantId;
use crate::index::{NodeId, NodeMap};

#[derive(Debug)]
pub(super) struct Adaptive {
    /// Milliseconds. It also ticks for each visit at which the caller's clock has not moved.
    clock: u64,
    callers_clock: u64,
    marks: NodeMap<Mark>,
    history: History,
    survival: Survival,
    duel: Duel,
    leaves: Leaves,
    /// For each checkpoint: how much of what a hit on it needs kept is pages. A larger one is worth less.
    worth: HashMap<NodeId, f32>,
}

/// What is kept for each cached entry, since its run may leave the history before it does.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    /// The low bits of its run's number and time.
    run: u32,
    time: u32,
    /// The default for an entry that has never been visited.
    class: Class,
}

/// Adjacent entries of a visit that have the same past.
#[derive(Clone, Copy, Debug)]
struct Stretch {
    entries: u32,
    /// The run that they were last in, if the history has it.
    run: Option<u64>,
    /// Whether this is a new use of them, and not the request that just used them going on.
    reuse: bool,
}

impl Adaptive {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            clock: 0,
            callers_clock: 0,
            marks: NodeMap::default(),
            history: History::new(pages),
            survival: Survival::default(),
            duel: Duel::new(pages),
            leaves: Leaves::default(),
            worth: HashMap::new(),
        }
    }

    fn time_at(&self, now: Duration) -> u64 {
        self.clock.wrapping_add((now.as_millis() as u64).wrapping_sub(self.callers_clock))
    }

    /// Finds the past of `steps`, the first of which is at `depth`.
    fn recall(&mut self, steps: &[Step], depth: usize, occasion: Occasion) -> Vec<Stretch> {
        let mut stretches = Vec::<Stretch>::new();
        let mut extend = |entries: usize, run, reuse| match stretches.last_mut() {
            Some(last) if (last.run, last.reuse) == (run, reuse) => last.entries += entries as u32,
            _ => stretches.push(Stretch { entries: entries as u32, run, reuse }),
        };
        let mut known = 0;
        while let Some(mark) = steps
            .get(known)
            .map(|step| self.marks.grow_to(step.id)[0])
            .filter(|mark| mark.class.is_set())
        {
            let run = self.history.widen(mark.run);
            extend(1, self.history.get(run).map(|_| run), occasion == Occasion::Lookup);
            known += 1;
        }
        while let Some((entries, run)) = self.history.take_ghost(&steps[known..], depth + known) {
            extend(entries, Some(run), true);
            known += entries;
        }
        if known < steps.len() {
            extend(steps.len() - known, None, false);
        }
        stretches
    }

    /// Works out where in its conversation a request is, from the furthest run that it continues.
    fn infer(&self, visit: &Visit<'_>, stretches: &[Stretch]) -> Request {
        let pages = visit.pages.len() as u32;
        let unknown =
            stretches.last().filter(|last| last.run.is_none()).map_or(0, |last| last.entries);
        let furthest = stretches.iter().rfind(|stretch| stretch.run.is_some());
        let before =
            furthest.and_then(|stretch| Some((self.history.get(stretch.run?)?, stretch.reuse)));
        let reply_tokens = match visit.occasion {
            Occasion::Store { reply_tokens } => reply_tokens,
            Occasion::Lookup => 0,
        };
        let request = Request::first(pages, unknown, reply_tokens);
        match before {
            Some((run, false)) if run.request.pages == pages - unknown => {
                request.going_on_from(run.request)
            }
            Some((run, true))
                if run.class.part() != Part::Shared
                    && (pages - unknown) * 2 > run.request.pages =>
            {
                request.following(run.request, self.clock.wrapping_sub(run.time))
            }
            _ => request,
        }
    }

    /// Ends the stretches' time in their old runs, and returns the new runs, first to last.
    fn renew(&mut self, stretches: &[Stretch], request: Request, checkpoint: bool) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        for stretch in stretches {
            let old = stretch.run.and_then(|run| self.history.get_mut(run));
            let uses = old.map_or(1, |old| old.give_up(stretch.entries, stretch.reuse, self.clock));
            let class = Class::new(request, uses, checkpoint);
            match runs.last_mut() {
                Some(last) if last.class == class => last.grow(stretch.entries, uses),
                _ => runs.push(Run::new(class, request, uses, stretch.entries, self.clock)),
            }
        }
        runs
    }

    /// Furthest first, so that run numbers are LRU's order.
    fn record(&mut self, runs: Vec<Run>, mut steps: &[Step], are_pages: bool) {
        for run in runs.into_iter().rev() {
            let (class, members) =
                (run.class, steps.split_off(steps.len() - run.left as usize..).unwrap_or_default());
            let number = self.history.push(run);
            if are_pages {
                self.duel.admit(&mut self.history, number);
            }
            let mark = Mark { run: number as u32, time: self.clock as u32, class };
            members.iter().for_each(|step| self.marks.grow_to(step.id)[0] = mark);
        }
    }

    fn recency(&mut self, id: NodeId) -> u64 {
        self.history.widen(self.marks.grow_to(id)[0].run)
    }
}

impl Policy for Adaptive {
    fn visit(&mut self, visit: &Visit<'_>) {
        self.leaves.end_streak();
        let time = self.time_at(visit.now);
        (self.clock, self.callers_clock) =
            (time.wrapping_add(u64::from(time == self.clock)), visit.now.as_millis() as u64);

        let checkpoint = visit.checkpoint.as_slice();
        let (stretches, its_past) = (
            self.recall(visit.pages, 1, visit.occasion),
            self.recall(checkpoint, 0, visit.occasion),
        );
        let request = self.infer(visit, &stretches);
        self.duel.score(&mut self.history, &stretches);
        let (runs, its_run) =
            (self.renew(&stretches, request, false), self.renew(&its_past, request, true));
        self.history.drop_superseded();
        self.duel.rewind(&self.history);
        self.record(its_run, checkpoint, false);
        self.record(runs, visit.pages, true);
        if let [Step { id, .. }] = *checkpoint {
            let pages = visit.pages.len().max(1) as f32;
            self.worth.insert(id, pages / (pages + visit.checkpoint_size));
        }

        while let Some(number) = self.history.overdue() {
            self.duel.drop_run(&mut self.history, number);
            self.history.pop();
        }
        self.survival.study(&self.history, self.clock);
        self.duel.evict(&mut self.history, &self.survival, self.clock);
    }

    fn offer(&mut self, candidate: Candidate) {
        let recency = self.recency(candidate.id);
        self.leaves.insert(candidate, recency);
    }

    fn withdraw(&mut self, candidate: Candidate) {
        let recency = self.recency(candidate.id);
        self.leaves.remove(candidate, recency);
    }

    fn victim(&mut self, tenant: Option<TenantId>, now: Duration) -> Option<NodeId> {
        let now = self.time_at(now) as u32;
        let density = |id| {
            let Mark { run, time, class } = self.marks[id];
            let worth = if class.part().is_checkpoint() { self.worth[&id] } else { 1.0 };
            (
                worth * self.survival.density(class, now.wrapping_sub(time).into()),
                self.history.widen(run),
            )
        };
        let victim = self.leaves.choose(tenant, self.duel.learned_is_ahead().then_some(density))?;
        let recency = self.recency(victim);
        self.leaves.start_streak(recency, tenant);
        Some(victim)
    }

    fn resize(&mut self, pages: usize) {
        self.duel.capacity = pages as u64;
    }

    fn chance(&self, id: NodeId) -> Option<f32> {
        let class = self.marks.get(id)?.class;
        class.is_set().then(|| self.survival.chance(class))
    }

    fn forget(&mut self, step: Step, depth: usize) {
        let Mark { run, class, .. } = std::mem::take(&mut self.marks.grow_to(step.id)[0]);
        if class.is_set() {
            let is_checkpoint =
                class.part().is_checkpoint() && self.worth.remove(&step.id).is_some();
            self.history.add_ghost(
                step.fingerprint,
                if is_checkpoint { 0 } else { depth },
                self.history.widen(run),
            );
        }
    }
}
