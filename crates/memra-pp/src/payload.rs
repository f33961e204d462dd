use std::fmt;

use memra_pinned::wait::Ticket;
use memra_tensor::View;

use crate::ring::Lent;
use crate::{Error, Receiver};

/// Whether a payload passed its check: poll it, wait for it or `.await` it.
///
/// A failure is [`Error::Corrupt`].
pub type Verdict = Ticket<(), Error>;

/// A payload whose check is queued. Its bytes are reached only by choosing when to hear the verdict.
#[derive(Debug)]
#[must_use = "dropping an arrival consumes the payload unread"]
pub struct Arrival<'a> {
    pub(crate) receiver: &'a mut Receiver,
    pub(crate) payload: Payload,
    pub(crate) verdict: Verdict,
}

impl Arrival<'_> {
    /// Blocks until the payload is known to be right. One that fails is
    /// [redelivered](Receiver::redeliver), once.
    ///
    /// If that does not help either, the hop stays failed, to be redelivered or discarded.
    pub fn verified(self) -> Result<Payload, Error> {
        let Self { receiver, payload, verdict } = self;
        let hop = match verdict.wait() {
            Err(Error::Corrupt { hop }) => hop,
            outcome => return outcome.map(|()| payload),
        };
        drop(payload);
        let (payload, verdict) = receiver.send_again(hop)?;
        match verdict.wait() {
            Err(Error::Corrupt { hop }) => Err(Error::ResendFailed { hop }),
            outcome => outcome.map(|()| payload),
        }
    }

    /// The payload at once, to compute on while it is checked.
    ///
    /// Nothing derived from it may leave the engine until the verdict is `Ok`. If it is not, the
    /// step is redone, after [`Receiver::redeliver`] or [`Receiver::discard`].
    #[must_use = "the payload may be wrong until the verdict says otherwise"]
    pub fn provisional(self) -> (Payload, Verdict) {
        (self.payload, self.verdict)
    }
}

/// A received payload, read in place in its slot.
///
/// Queue the work that reads it on the receiving stage's stream, then drop it: the slot is written
/// again only after that work.
pub struct Payload {
    pub(crate) slot: Lent,
}

impl Payload {
    /// The elements, with the dtype and shape that were sent, aligned to 256 bytes.
    pub fn view(&self) -> View<'_> {
        self.slot.payload()
    }

    /// The payload's number at this boundary, from 0.
    pub fn hop(&self) -> u64 {
        self.slot.label.hop
    }

    /// Which slot it is in.
    pub fn slot(&self) -> usize {
        self.slot.index
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        let stream = &self.slot.ring.verifier().stream;
        match stream.record() {
            Ok(consumed) => self.slot.busy = Some(consumed),
            Err(_) => _ = self.slot.ring.recover(Some(stream)),
        }
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Payload").field("hop", &self.hop()).field("view", &self.view()).finish()
    }
}
