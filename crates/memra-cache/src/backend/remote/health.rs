//! Sparing callers the wait for a store that has stopped answering, and noticing when it is back.
//!
//! A call that runs out of time, or a long silence, starts a probe. Lookups miss at once until the
//! probe has an answer, which a store that was only paused gives the moment that it resumes. Writes
//! wait for its first attempt, and after that fail at once too.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{RemoteError, RemoteStore, era_key};
use crate::backend::after;

const LONG_SILENCE: Duration = Duration::from_millis(500);
/// A call may have run out of time only because its caller was in a hurry. So lookups go on for this
/// long after the probe starts.
const GRACE: Duration = Duration::from_millis(50);

pub(super) struct Watched {
    pub(super) store: Box<dyn RemoteStore>,
    /// How long each attempt of a probe may take.
    timeout: Duration,
    state: Mutex<State>,
    answered: Condvar,
}

#[derive(Default)]
struct State {
    calls: usize,
    /// Since when there have been calls under way, and none has ended.
    silent_since: Option<Instant>,
    probing_since: Option<Instant>,
}

impl Watched {
    pub(super) fn new(store: Box<dyn RemoteStore>, timeout: Duration) -> Arc<Self> {
        let (state, answered) = Default::default();
        Arc::new(Self { store, timeout: timeout.max(GRACE), state, answered })
    }

    /// It never waits.
    pub(super) fn is_answering(self: &Arc<Self>) -> bool {
        self.review().probing_since.is_none_or(|since| since.elapsed() < GRACE)
    }

    /// Gives a probe that is under way the time for one attempt.
    pub(super) fn await_probe(self: &Arc<Self>) {
        let is_probing = |state: &mut State| state.probing_since.is_some();
        self.answered.wait_while_until(&mut self.review(), is_probing, after(self.timeout));
    }

    pub(super) fn call<T>(
        self: &Arc<Self>,
        deadline: Instant,
        ask: impl FnOnce(&dyn RemoteStore) -> Result<T, RemoteError>,
    ) -> Result<T, RemoteError> {
        let mut state = self.review();
        while let Some(since) = state.probing_since {
            if self
                .answered
                .wait_until(
                    &mut state,
                    deadline.min(after(self.timeout.saturating_sub(since.elapsed()))),
                )
                .timed_out()
            {
                return Err(RemoteError::silent());
            }
        }
        let start = Instant::now();
        if start >= deadline {
            return Err(RemoteError::new("the time allowed has passed"));
        }
        state.calls += 1;
        state.silent_since.get_or_insert(start);
        let answer = MutexGuard::unlocked(&mut state, || ask(&*self.store));
        state.calls -= 1;
        state.silent_since = (state.calls > 0).then(Instant::now);
        if answer.is_err() && ran_out(start, deadline) {
            self.start_probe(&mut state);
        }
        answer
    }

    fn review(self: &Arc<Self>) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.silent_since.is_some_and(|since| since.elapsed() > LONG_SILENCE) {
            self.start_probe(&mut state);
        }
        state
    }

    fn start_probe(self: &Arc<Self>, state: &mut State) {
        let watched = Arc::downgrade(self);
        let probe = move || while watched.upgrade().is_some_and(|watched| !watched.probe()) {};
        if state.probing_since.is_none()
            && thread::Builder::new().name("memra-probe".into()).spawn(probe).is_ok()
        {
            state.probing_since = Some(Instant::now());
        }
    }

    /// Returns whether the store answered. A quick refusal will do, since it keeps nobody waiting.
    fn probe(&self) -> bool {
        let (start, deadline) = (Instant::now(), after(self.timeout));
        if self.store.peek(&[&era_key()], deadline).is_err() && ran_out(start, deadline) {
            return false;
        }
        let mut state = self.state.lock();
        (state.probing_since, state.silent_since) = (None, (state.calls > 0).then(Instant::now));
        self.answered.notify_all();
        true
    }
}

/// A socket's timeout can end a little early.
fn ran_out(start: Instant, deadline: Instant) -> bool {
    start.elapsed() >= (deadline - start).mul_f64(0.75)
}
