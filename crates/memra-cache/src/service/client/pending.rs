//! A reply that is still to come.

use std::future::IntoFuture;
use std::pin::Pin;

use flume::{Receiver, RecvTimeoutError, Sender, TryRecvError};
use serde::de::DeserializeOwned;

use crate::service::protocol::decode_reply;
use crate::{Error, Result};

/// A result that the owner has yet to send. Poll it, wait for it, `.await` it or drop it: the work
/// goes on.
///
/// It ends with [`Error::Disconnected`] if the owner dies or stops answering.
#[derive(Debug)]
pub struct Pending<T> {
    reply: Receiver<Vec<u8>>,
    decode: fn(&[u8]) -> Result<T>,
}

/// Where a reply's body is to be sent. Dropping it gives [`Error::Disconnected`].
pub(super) type Slot = Sender<Vec<u8>>;

pub(super) fn pending<T: DeserializeOwned>() -> (Slot, Pending<T>) {
    let (slot, reply) = flume::bounded(1);
    (slot, Pending { reply, decode: decode_reply })
}

impl<T> Pending<T> {
    /// Whether the result is ready. It never blocks.
    pub fn is_ready(&self) -> bool {
        self.reply.is_disconnected() || !self.reply.is_empty()
    }

    /// Takes the result if it is ready, which can be done once. It never blocks.
    pub fn poll(&mut self) -> Option<Result<T>> {
        match self.reply.try_recv() {
            Ok(body) => Some((self.decode)(&body)),
            Err(TryRecvError::Disconnected) => Some(Err(Error::Disconnected)),
            Err(TryRecvError::Empty) => None,
        }
    }

    /// Blocks until the result is ready.
    pub fn wait(self) -> Result<T> {
        (self.decode)(&self.reply.recv().map_err(|_| Error::Disconnected)?)
    }

    /// Takes the result, unless the future is dropped first.
    pub(super) async fn arrival(&mut self) -> Result<T> {
        (self.decode)(&self.reply.recv_async().await.map_err(|_| Error::Disconnected)?)
    }

    /// Like [`poll`](Self::poll), and blocks for at most `timeout`.
    pub fn wait_timeout(&mut self, timeout: std::time::Duration) -> Option<Result<T>> {
        match self.reply.recv_timeout(timeout) {
            Ok(body) => Some((self.decode)(&body)),
            Err(RecvTimeoutError::Disconnected) => Some(Err(Error::Disconnected)),
            Err(RecvTimeoutError::Timeout) => None,
        }
    }
}

impl<T: 'static> IntoFuture for Pending<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.arrival().await })
    }
}
