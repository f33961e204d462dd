//! A reply that is still to come.

use std::future::IntoFuture;
use std::pin::Pin;
use std::time::{Duration, Instant};

use flume::{Receiver, RecvTimeoutError, Sender};
use memra_pinned::wait;
use serde::de::DeserializeOwned;

use crate::service::protocol::decode_reply;
use crate::{Error, Result};

/// A result that the owner has yet to send. Poll it, wait for it, `.await` it or drop it: the work
/// goes on.
///
/// It ends with [`Error::Disconnected`] if the owner dies or stops answering. Like a
/// [`Ticket`](crate::Ticket), it gives its result once, and [`wait::Error::Spent`] after that.
#[derive(Debug)]
pub struct Pending<T> {
    /// `None` once the result has been taken.
    reply: Option<Receiver<Vec<u8>>>,
    decode: fn(&[u8]) -> Result<T>,
}

/// Where a reply's body is to be sent. Dropping it gives [`Error::Disconnected`].
pub(super) type Slot = Sender<Vec<u8>>;

pub(super) fn pending<T: DeserializeOwned>() -> (Slot, Pending<T>) {
    let (slot, reply) = flume::bounded(1);
    (slot, Pending { reply: Some(reply), decode: decode_reply })
}

impl<T> Pending<T> {
    /// Whether the work has ended, well or badly, so that taking the result will not wait.
    pub fn is_ready(&self) -> bool {
        self.reply.as_ref().is_none_or(|reply| reply.is_disconnected() || !reply.is_empty())
    }

    /// The result, if the work has ended. It never blocks.
    pub fn poll(&mut self) -> Option<Result<T>> {
        self.is_ready().then(|| self.take())
    }

    /// Blocks until the work ends.
    pub fn wait(mut self) -> Result<T> {
        self.take()
    }

    /// Blocks for at most `timeout`. After [`wait::Error::Timeout`] it can be waited for again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T> {
        let Some(deadline) = Instant::now().checked_add(timeout) else { return self.take() };
        match self.reply()?.recv_deadline(deadline) {
            Err(RecvTimeoutError::Timeout) => Err(wait::Error::Timeout(timeout).into()),
            body => self.finish(body.ok()),
        }
    }

    /// Takes the result, unless the future is dropped first.
    pub(super) async fn arrival(&mut self) -> Result<T> {
        let body = self.reply()?.recv_async().await;
        self.finish(body.ok())
    }

    fn take(&mut self) -> Result<T> {
        let body = self.reply()?.recv();
        self.finish(body.ok())
    }

    fn reply(&self) -> Result<&Receiver<Vec<u8>>> {
        Ok(self.reply.as_ref().ok_or(wait::Error::Spent)?)
    }

    fn finish(&mut self, body: Option<Vec<u8>>) -> Result<T> {
        self.reply = None;
        (self.decode)(&body.ok_or(Error::Disconnected)?)
    }
}

impl<T: 'static> IntoFuture for Pending<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.arrival().await })
    }
}
