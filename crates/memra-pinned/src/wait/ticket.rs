use std::fmt;
use std::future::{IntoFuture, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use smallbox::space::S16;
use smallbox::{SmallBox, smallbox};
use smallvec::SmallVec;

use super::watcher::{Action, Watch};
use super::{Completion, CompletionPort, Error, Plan, Waiter, Watcher};

/// Called once. It is `FnMut` only because a `SmallBox` cannot call an `FnOnce`.
type Finish<T, E> = SmallBox<dyn FnMut(Result<(), Error>) -> Result<T, E> + Send, S16>;

/// Work in flight that ends in a `T`. Poll it, wait for it, or `.await` it on any executor.
///
/// Dropping a ticket neither cancels the work nor waits for it. Its [`Watcher`] finishes the ticket
/// when the work ends, and discards the result.
#[must_use = "the work goes on, but its result and its errors are lost"]
pub struct Ticket<T: 'static, E: 'static = Error> {
    completions: SmallVec<[Completion; 2]>,
    finish: Option<Finish<T, E>>,
    watcher: Option<Watcher>,
    /// The ticket's name with its watcher, once it has been awaited.
    key: Option<u64>,
}

impl<T, E> Ticket<T, E> {
    /// Work that ends when all of `completions` have, and that `finish` turns into a result.
    ///
    /// `finish` runs once, unless the ticket is forgotten: on the thread that takes the result, or,
    /// for a dropped ticket, at once if the work has ended and otherwise on the watcher's thread.
    /// It should not block. It is given an error as soon as one device fails. Work may then still
    /// be in flight, so it must leak any memory that no fence protects.
    ///
    /// With up to two completions and a closure of up to 120 bytes, nothing is allocated.
    pub fn new(
        completions: impl IntoIterator<Item = Completion>,
        finish: impl FnOnce(Result<(), Error>) -> Result<T, E> + Send + 'static,
    ) -> Self {
        let completions: SmallVec<_> = completions.into_iter().collect();
        let watcher = completions.first().map(|first: &Completion| first.watcher.clone());
        let mut finish = Some(finish);
        let finish = move |outcome| finish.take().expect("a ticket finishes once")(outcome);
        Self { completions, finish: Some(smallbox!(finish)), watcher, key: None }
    }

    /// A ticket for work that needed no device.
    pub fn ready(value: T) -> Self
    where
        T: Send,
    {
        Self::new([], |_| Ok(value))
    }

    /// Has `watcher` serve this ticket, so that one thread can serve tickets of any origin.
    pub fn with_watcher(mut self, watcher: &Watcher) -> Self {
        (self.watcher, self.key) = (Some(watcher.clone()), None);
        self
    }

    /// What the ticket waits for: empty once it has given its result.
    pub fn completions(&self) -> &[Completion] {
        &self.completions
    }

    /// Whether the work has ended, well or badly, so that taking the result will not wait.
    pub fn is_ready(&self) -> bool {
        self.ended().is_some()
    }

    fn ended(&self) -> Option<Result<(), Error>> {
        self.completions.query().map(|done| done.then_some(())).transpose()
    }

    /// Asks the watcher to wake `waker` when the work ends or `deadline` passes.
    pub(super) fn wake_later(
        &mut self,
        waker: &Waker,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        self.watch(Action::Wake { waker: waker.clone(), deadline })
    }

    fn watch(&mut self, action: Action) -> Result<(), Error> {
        let watcher = self.watcher.as_ref().expect("only a ticket with completions is pending");
        let key = *self.key.get_or_insert_with(|| watcher.new_key());
        watcher.watch(key, Watch::new(self.completions.clone(), action))
    }
}

impl<T, E: From<Error>> Ticket<T, E> {
    /// The result, if the work has ended. Never blocks.
    pub fn poll(&mut self) -> Option<Result<T, E>> {
        self.ended().map(|outcome| self.finish(outcome))
    }

    /// Blocks until the work ends, by the default [`Plan`].
    pub fn wait(mut self) -> Result<T, E> {
        self.wait_with(&mut Waiter::default())
    }

    /// Blocks for at most `timeout`. After [`Error::Timeout`] the ticket is as it was.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T, E> {
        self.wait_with(&mut Waiter::new(Plan::default().timeout(timeout)))
    }

    /// Blocks in the way that `waiter` says. After [`Error::Timeout`] the ticket is as it was.
    pub fn wait_with(&mut self, waiter: &mut Waiter) -> Result<T, E> {
        match waiter.wait(&self.completions) {
            Err(timeout @ Error::Timeout(_)) => Err(timeout.into()),
            outcome => self.finish(outcome),
        }
    }

    /// Awaits the result for at most `timeout` from now, on any executor. After [`Error::Timeout`],
    /// or if the future is dropped, the ticket is as it was.
    pub fn timeout(&mut self, timeout: Duration) -> impl Future<Output = Result<T, E>> {
        let deadline = Instant::now().checked_add(timeout);
        poll_fn(move |context| match self.poll() {
            Some(result) => Poll::Ready(result),
            None if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                Poll::Ready(Err(Error::Timeout(timeout).into()))
            }
            None => self.pend(context, deadline),
        })
    }

    fn pend(&mut self, context: &Context<'_>, deadline: Option<Instant>) -> Poll<Result<T, E>> {
        match self.wake_later(context.waker(), deadline) {
            Ok(()) => Poll::Pending,
            Err(error) => Poll::Ready(Err(error.into())),
        }
    }

    fn finish(&mut self, outcome: Result<(), Error>) -> Result<T, E> {
        let mut finish = self.finish.take().ok_or(Error::Spent)?;
        self.completions.clear();
        finish(outcome)
    }
}

impl<T, E: From<Error>> Future for Ticket<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let ticket = self.get_mut();
        ticket.poll().map_or_else(|| ticket.pend(context, None), Poll::Ready)
    }
}

impl<T, E> Unpin for Ticket<T, E> {}

impl<T, E> Drop for Ticket<T, E> {
    fn drop(&mut self) {
        let Some(mut finish) = self.finish.take() else { return };
        if let Some(outcome) = self.ended() {
            return drop(finish(outcome));
        }
        // If the watcher cannot start, the closure and all that it keeps alive are leaked.
        let _ = self.watch(Action::Finish(Box::new(move |outcome| drop(finish(outcome)))));
    }
}

impl<T, E> fmt::Debug for Ticket<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("completions", &self.completions)
            .field("spent", &self.finish.is_none())
            .finish()
    }
}

impl From<Completion> for Ticket<()> {
    fn from(completion: Completion) -> Self {
        Self::new([completion], |outcome| outcome)
    }
}

impl IntoFuture for Completion {
    type Output = Result<(), Error>;
    type IntoFuture = Ticket<()>;

    fn into_future(self) -> Ticket<()> {
        self.into()
    }
}

impl Completion {
    /// Blocks until the work ends, by the default [`Plan`].
    pub fn wait(&self) -> Result<(), Error> {
        Waiter::default().wait(std::slice::from_ref(self))
    }
}
