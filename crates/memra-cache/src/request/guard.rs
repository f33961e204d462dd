//! Keeps state that was computed from a failed restore out of the cache.
//!
//! A block table and a lease know their own restore. `Cache::store` is given neither, so it finds
//! the request that it belongs to by what a request is made of: its scope, its tokens and its
//! memory. Sharing only some blocks with a failed restore, or taking over its memory for another
//! prompt, is not enough to be refused.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::verdict::Verdict;
use crate::memory::{EngineSide, Footprint};
use crate::model::Scope;

/// A failure that its engine never reads is remembered until this many later ones are.
const MOST_GUARDS: usize = 4096;
const MOST_SUCCESSORS: usize = 16;

/// The restores that are in flight, or that failed without their engine knowing.
#[derive(Debug, Default)]
pub(crate) struct Guards(Mutex<VecDeque<Guard>>);

#[derive(Debug)]
pub(crate) struct Guard {
    /// The lease's prompt, which also identifies the lease. A parked request's is empty.
    prompt: Arc<[u32]>,
    scope: [u8; 32],
    memory: Arc<Footprint>,
    verdict: Arc<Verdict>,
    /// The memory of later restores that overlap this one. A store from there belongs to them.
    successors: VecDeque<Arc<Footprint>>,
}

/// How much of a restore a store may be built on.
#[derive(Clone, Debug)]
pub(crate) struct Dependency {
    pub(crate) verdict: Arc<Verdict>,
    /// How many tokens are stored.
    len: usize,
    /// For how many leading tokens the two have the same memory, and the same tokens.
    same_memory: usize,
    same_tokens: usize,
}

impl Guard {
    pub(crate) fn new(
        scope: &Scope,
        prompt: &Arc<[u32]>,
        engine: &EngineSide<'_>,
        verdict: &Arc<Verdict>,
    ) -> Self {
        Self {
            prompt: prompt.clone(),
            scope: scope.owner.name,
            memory: Arc::new(Footprint::of(engine)),
            verdict: verdict.clone(),
            successors: VecDeque::new(),
        }
    }
}

impl Guards {
    /// Notes a restore that has been queued. It replaces any into the same memory.
    pub(crate) fn add(&self, new: Guard) {
        let mut guards = self.0.lock();
        guards.retain(|old| !old.verdict.is_harmless() && old.memory != new.memory);
        for old in guards.iter_mut().filter(|old| {
            new.memory.block_count() >= old.memory.block_count()
                && old.memory.shared_tokens(&new.memory) > 0
        }) {
            old.successors.truncate(MOST_SUCCESSORS - 1);
            old.successors.push_front(new.memory.clone());
        }
        guards.truncate(MOST_GUARDS - 1);
        guards.push_front(new);
    }

    /// The restores that `len` tokens of state in this memory may have been computed from. A
    /// request that is being parked gives no `tokens`. One that knows its `lease`, by the lease's
    /// prompt, depends on no other lease's restores.
    pub(crate) fn dependencies(
        &self,
        scope: &Scope,
        tokens: &[u32],
        len: usize,
        engine: &EngineSide<'_>,
        lease: Option<&Arc<[u32]>>,
    ) -> Vec<Dependency> {
        let mut guards = self.0.lock();
        guards.retain(|guard| !guard.verdict.is_harmless());
        if guards.is_empty() {
            return Vec::new();
        }
        let memory = Footprint::of(engine);
        let depend = |guard: &Guard| {
            let same_memory = guard.memory.shared_tokens(&memory);
            if same_memory == 0
                || lease.is_some_and(|prompt| !Arc::ptr_eq(prompt, &guard.prompt))
                || guard.scope != scope.owner.name
                || guard.successors.iter().any(|later| later.is_continued_by(&memory))
            {
                return None;
            }
            let differs = guard.prompt.iter().zip(tokens).position(|(ours, theirs)| ours != theirs);
            let same_tokens = differs.unwrap_or(usize::MAX);
            Some(Dependency { verdict: guard.verdict.clone(), len, same_memory, same_tokens })
        };
        guards.iter().filter_map(depend).collect()
    }
}

impl Dependency {
    /// A dependency on the request's own restore.
    pub(crate) fn on(verdict: &Arc<Verdict>) -> Self {
        let all = usize::MAX;
        Self { verdict: verdict.clone(), len: all, same_memory: all, same_tokens: all }
    }

    /// Whether the stored state is free of anything that failed, once that is known.
    pub(crate) fn is_sound(&self) -> Option<bool> {
        let Some(outcome) = self.verdict.outcome.get() else {
            // A restore that was planned and never launched has filled nothing.
            return self.verdict.job.get().is_none().then_some(false);
        };
        Some(outcome.failure.is_none_or(|failure| {
            self.len <= outcome.tokens()
                || self.same_memory <= failure.start
                || self.same_tokens < failure.end
        }))
    }
}
