//! Handing one prompt to another machine.

use std::pin::Pin as Pinned;
use std::task::{Context, Poll};

use super::{Lease, Runtime};
use crate::error::{Error, Result};
use crate::model::{Prompt, Role};
use crate::tiering::{Pin, Receipt};

/// A prompt on its way to the remote tier: see [`Cache::share`](crate::Cache::share).
///
/// Wait for it or await it. The result is how many of its tokens the remote tier has. Dropping it
/// does not stop the write.
#[derive(Debug)]
pub struct Sharing {
    tokens: usize,
    /// `None` if there is nothing to write.
    receipt: Option<Receipt>,
}

impl Runtime {
    /// Pins the last entry that is of use of what memory has of `prompt`, and gives its tokens.
    pub(crate) fn pin_end(&self, prompt: &Prompt<'_>) -> Option<(Pin, usize)> {
        self.reap();
        let mut index = self.tiers.lock();
        let found = index.find(prompt);
        let pages = (found.last?, found.pages * self.rules.page_tokens);
        let checkpoint =
            found.checkpoints.last().map(|(node, checkpoint)| (node.id(), checkpoint.position()));
        let (end, tokens) = match checkpoint {
            Some((_, position)) if self.rules.needs_checkpoint || position >= pages.1 => {
                checkpoint?
            }
            None if self.rules.needs_checkpoint => return None,
            _ => pages,
        };
        (tokens > 0).then(|| (self.tiers.pin(&mut index, end), tokens))
    }

    pub(crate) fn share(&self, prompt: &Prompt<'_>) -> Result<Sharing> {
        let (pin, tokens) = self.pin_end(prompt).unzip();
        Ok(Sharing { tokens: tokens.unwrap_or(0), receipt: self.spillers.confirm(pin)? })
    }

    /// Another pin on the end of a lease's hit.
    pub(crate) fn pin_hit(&self, lease: &Lease) -> Result<Option<Pin>> {
        if !std::ptr::eq(self, &*lease.runtime) {
            return Err(Error::Foreign("lease"));
        }
        let Some(end) = lease.pin.as_ref().map(Pin::node) else { return Ok(None) };
        let mut index = self.tiers.lock();
        if index.role(end) == Role::Parked {
            return Err(Error::WrongEngine(
                "a parked request can be resumed only by its own cache",
            ));
        }
        Ok(Some(self.tiers.pin(&mut index, end)))
    }
}

impl Sharing {
    /// Whether the result is ready. It never blocks.
    pub fn is_ready(&self) -> bool {
        self.receipt.as_ref().is_none_or(Receipt::is_done)
    }

    /// Blocks until the remote tier has the prompt, or has failed to take it.
    pub fn wait(self) -> Result<usize> {
        self.receipt.as_ref().map_or(Ok(()), Receipt::wait).map(|()| self.tokens)
    }
}

impl Future for Sharing {
    type Output = Result<usize>;

    fn poll(self: Pinned<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let polled =
            self.receipt.as_ref().map_or(Poll::Ready(Ok(())), |receipt| receipt.poll(context));
        polled.map_ok(|()| self.tokens)
    }
}
