//! The result of one write, for a thread or a task to wait on.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};
use crate::index::Tier;

#[derive(Debug)]
pub(crate) struct Receipt(Arc<Slot>);

/// The writer's end. If it is dropped unanswered, as when the cache closes, the write has failed.
pub(super) struct Reply(Arc<Slot>, Option<Result<()>>);

#[derive(Debug, Default)]
struct Slot {
    state: Mutex<(Option<Result<()>>, Option<Waker>)>,
    answered: Condvar,
}

pub(super) fn pair() -> (Reply, Receipt) {
    let slot = Arc::<Slot>::default();
    (Reply(slot.clone(), None), Receipt(slot))
}

pub(super) fn unwritten() -> Error {
    Error::Unwritten { tier: Tier::Remote, prompts: 1 }
}

impl Reply {
    pub(super) fn send(mut self, result: Result<()>) {
        self.1 = Some(result);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let answer = self.1.take().unwrap_or_else(|| Err(unwritten()));
        let (_, waker) = std::mem::replace(&mut *self.0.state.lock(), (Some(answer), None));
        self.0.answered.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Receipt {
    pub(crate) fn is_done(&self) -> bool {
        self.0.state.lock().0.is_some()
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let mut state = self.0.state.lock();
        loop {
            match state.0.take() {
                Some(answer) => return answer,
                None => self.0.answered.wait(&mut state),
            }
        }
    }

    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        let mut state = self.0.state.lock();
        state.1 = Some(context.waker().clone());
        state.0.take().map_or(Poll::Pending, Poll::Ready)
    }
}
