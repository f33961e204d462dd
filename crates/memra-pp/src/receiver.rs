use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use memra_pinned::wait::{Completion, Ticket};

use crate::check::Report;
use crate::deadline::Deadline;
use crate::ring::{Lent, Phase, Ring};
use crate::{Arrival, Error, Payload, Route, Stats, Verdict, probe};

/// The end of a boundary that a stage's input comes out of.
pub struct Receiver {
    ring: Arc<Ring>,
    next_hop: u64,
    checks: u64,
    #[cfg(feature = "nccl")]
    pub(crate) pumps: crate::remote::Pumps,
}

impl Receiver {
    pub(crate) fn new(ring: Arc<Ring>) -> Self {
        Self {
            ring,
            next_hop: 0,
            checks: 0,
            #[cfg(feature = "nccl")]
            pumps: Default::default(),
        }
    }

    /// Orders the stage's stream after the next payload, and queues its check there.
    ///
    /// It waits, up to the boundary's timeout, for the sender's call and not for a device; between
    /// processes, for the bytes to land. While an earlier payload is known to have failed, it is
    /// [`Error::Corrupt`] for that hop, so a verdict that is ignored still stops the pipeline.
    pub fn recv(&mut self) -> Result<Arrival<'_>, Error> {
        let deadline = Deadline::after(self.ring.config.timeout);
        self.recv_by(deadline)?.ok_or_else(|| deadline.missed("payload"))
    }

    /// Like [`recv`](Self::recv), but `None` at once if nothing has been sent.
    pub fn try_recv(&mut self) -> Result<Option<Arrival<'_>>, Error> {
        self.recv_by(Deadline::after(Duration::ZERO))
    }

    /// Has a payload that failed sent again from the sender's copy, over the host route, which the
    /// boundary then keeps to. Drop the failed [`Payload`] first. Blocks while that route is proved.
    pub fn redeliver(&mut self, hop: u64) -> Result<Arrival<'_>, Error> {
        let (payload, verdict) = self.send_again(hop)?;
        Ok(Arrival { receiver: self, payload, verdict })
    }

    /// Gives up a payload that failed, for a step that is redone from an earlier stage. The boundary
    /// moves to the host route, as for [`redeliver`](Self::redeliver).
    pub fn discard(&mut self, hop: u64) -> Result<(), Error> {
        self.take_failed(hop).map(|slot| slot.return_as(Phase::Done))
    }

    /// What has happened at this boundary, and its route.
    pub fn stats(&self) -> Stats {
        self.ring.lock().stats
    }

    fn recv_by(&mut self, deadline: Deadline) -> Result<Option<Arrival<'_>>, Error> {
        let Some(slot) = self.take_sent(deadline)? else { return Ok(None) };
        let (payload, verdict) = self.check(slot)?;
        self.next_hop += 1;
        Ok(Some(Arrival { receiver: self, payload, verdict }))
    }

    fn take_sent(&self, deadline: Deadline) -> Result<Option<Lent>, Error> {
        self.ring.verifier().stream.refuse_capture("receive a payload")?;
        let index = self.ring.index_of(self.next_hop);
        let mut state = self.ring.lock();
        loop {
            let failed = state.cells.iter().filter_map(|cell| match cell.phase {
                Phase::Failed { hop } => Some(hop),
                _ => None,
            });
            if let Some(hop) = failed.min() {
                return Err(Error::Corrupt { hop });
            }
            if state.cells[index].is_sent() {
                return self.ring.lend(&mut state, index).map(Some);
            }
            state.check_open()?;
            if !self.ring.wait(&mut state, deadline) {
                return Ok(None);
            }
        }
    }

    pub(crate) fn send_again(&mut self, hop: u64) -> Result<(Payload, Verdict), Error> {
        let mut slot = self.take_failed(hop)?;
        match &self.ring.gear.link {
            Some(link) => {
                slot.prepare(0, Route::Host, Some(link))?;
                link.deliver(&mut slot, Route::Host, None)
                    .inspect_err(|_| _ = self.ring.recover(None))?;
            }
            #[cfg(feature = "nccl")]
            None if self.pumps.are_running() => slot = crate::remote::request_again(slot)?,
            None => return Err(Error::NoCopy { hop }),
        }
        self.ring.lock().stats.resends += 1;
        self.check(slot)
    }

    fn take_failed(&self, wanted: u64) -> Result<Lent, Error> {
        let index = self.ring.index_of(wanted);
        let mut state = self.ring.lock();
        let cell = &state.cells[index];
        if cell.slot.is_none() || !matches!(cell.phase, Phase::Failed { hop } if hop == wanted) {
            return Err(Error::NotFailed { hop: wanted });
        }
        let mut slot = self.ring.lend(&mut state, index)?;
        if state.stats.route == Route::Nccl {
            state.stats.route = Route::Host;
        }
        drop(state);
        probe::fall_back(&mut slot)?;
        Ok(slot)
    }

    fn check(&mut self, mut slot: Lent) -> Result<(Payload, Verdict), Error> {
        self.checks += 1;
        let (ring, check, index, hop) =
            (self.ring.clone(), self.checks, slot.index, slot.label.hop);
        let stream = &ring.verifier().stream;
        let done = self.queue_check(&mut slot).inspect_err(|_| _ = ring.recover(Some(stream)))?;
        slot.inbox.keep_alive().fence(done.event());
        ring.update(|state| {
            state.cells[index].phase = Phase::Checking { hop, check, done: done.clone() }
        });
        let verdict = Ticket::new([done], move |outcome| {
            outcome?;
            let failed = ring.settle(index, check)?.failed_checks.remove(&check);
            if failed { Err(Error::Corrupt { hop }) } else { Ok(()) }
        });
        Ok((Payload { slot }, verdict))
    }

    fn queue_check(&self, slot: &mut Lent) -> Result<Completion, Error> {
        let verifier = self.ring.verifier();
        slot.busy.iter().try_for_each(|sent| verifier.stream.wait(sent))?;
        let parcel = slot.parcel(&slot.inbox);
        let verdict = self.ring.verdict(slot.index).as_ptr() as u64;
        self.ring.gear.completions.written_by(&verifier.stream, |word| {
            // SAFETY: the ring outlives the slot's `busy` event, which the payload's drop records.
            unsafe { verifier.verify(parcel, Report { verdict, check: self.checks, word }) }
        })
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.ring.end(Error::Disconnected);
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.stats()).finish()
    }
}
