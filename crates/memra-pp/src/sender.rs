use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use memra_pinned::wait::{self, Ticket};
use memra_tensor::View;

use crate::check::HEADER_BYTES;
use crate::deadline::Deadline;
use crate::label::Label;
use crate::ring::{Lent, Phase, Ring};
use crate::schedule::{Activity, Decision, Schedule};
use crate::{Error, Route, Stats, probe};

/// The end of a boundary that a stage's output goes into.
///
/// Payloads already sent can still be received after it is dropped.
pub struct Sender {
    ring: Arc<Ring>,
    next_hop: u64,
    attempts: u64,
    schedule: Schedule,
    #[cfg(feature = "nccl")]
    pub(crate) pumps: crate::remote::Pumps,
}

impl Sender {
    pub(crate) fn new(ring: Arc<Ring>) -> Self {
        Self {
            schedule: Schedule::new(ring.config.probe_every),
            ring,
            next_hop: 0,
            attempts: 0,
            #[cfg(feature = "nccl")]
            pumps: Default::default(),
        }
    }

    /// Queues `payload` behind the work on the stage's stream, and returns its hop number.
    ///
    /// The view is contiguous, on the stage's device, and has at most eight dimensions. Later work
    /// on that stream may overwrite it. The call waits, up to the boundary's timeout, only while
    /// every slot holds a payload that is unread or unchecked, and is then [`Error::Full`].
    /// After an error nothing was sent.
    pub fn send(&mut self, payload: &View<'_>) -> Result<u64, Error> {
        self.send_within(payload, self.ring.config.timeout)
    }

    /// Like [`send`](Self::send), but [`Error::Full`] at once in place of waiting.
    pub fn try_send(&mut self, payload: &View<'_>) -> Result<u64, Error> {
        self.send_within(payload, Duration::ZERO)
    }

    /// Runs a probe if one is due, and says whether it did. Call it between steps.
    ///
    /// It blocks, and needs a free slot. A peer route that fails moves to the host route. There is
    /// nothing to probe within one context, and nothing is probed between processes.
    pub fn probe(&mut self, activity: Activity) -> Result<bool, Error> {
        if self.ring.gear.link.is_none() {
            return Ok(false);
        }
        let mut state = self.ring.lock();
        let free = state.cells.iter().enumerate().filter(|(_, cell)| cell.is_free());
        let rooms = free.flat_map(|(index, cell)| Some((cell.slot.as_ref()?.size(), index)));
        let roomiest = rooms.max();
        let room = roomiest.map(|(size, _)| size - HEADER_BYTES);
        match (self.schedule.decide(state.stats.copies, room, activity), roomiest) {
            (Decision::Run(size), Some((_, index))) => {
                let mut slot = self.ring.lend(&mut state, index)?;
                state.stats.probes += 1;
                drop(state);
                probe::run(&mut slot, &[size]).map(|()| true)
            }
            (decision, _) => {
                state.stats.deferrals += u64::from(decision == Decision::Defer);
                Ok(false)
            }
        }
    }

    /// What has happened at this boundary, and its route.
    pub fn stats(&self) -> Stats {
        self.ring.lock().stats
    }

    fn send_within(&mut self, payload: &View<'_>, patience: Duration) -> Result<u64, Error> {
        let stream = &self.ring.packer().stream;
        stream.device().check_owns("the payload", payload.device_id())?;
        if !payload.is_contiguous() {
            return Err(memra_tensor::Error::NotContiguous.into());
        }
        stream.refuse_capture("send a payload")?;
        self.attempts += 1;
        let label = Label::new(self.next_hop, self.attempts, payload.dtype(), payload.shape())?;
        let (mut slot, route) = self.take_slot(Deadline::after(patience))?;
        slot.prepare(label.bytes, route, self.ring.gear.link.as_ref())?;
        slot.label = label;
        self.queue(payload, &mut slot, route).inspect_err(|_| {
            if !self.ring.recover(Some(stream)) {
                std::mem::forget(payload.keep_alive());
            }
        })?;
        slot.return_as(Phase::Sent);
        self.next_hop += 1;
        Ok(label.hop)
    }

    fn take_slot(&self, deadline: Deadline) -> Result<(Lent, Route), Error> {
        let (ring, index) = (&self.ring, self.ring.index_of(self.next_hop));
        let full = || Error::Full { slots: ring.config.slots };
        let mut state = ring.lock();
        loop {
            state.check_open()?;
            if state.cells[index].is_free() {
                return Ok((ring.lend(&mut state, index)?, state.stats.route));
            }
            if let Phase::Checking { check, done, .. } = state.cells[index].phase.clone() {
                drop(state);
                let checked = match deadline.left() {
                    Duration::ZERO => done.is_complete()?,
                    left => match Ticket::from(done.clone()).wait_timeout(left) {
                        Err(wait::Error::Timeout(_)) => false,
                        outcome => outcome.map(|()| true)?,
                    },
                };
                if !checked {
                    return Err(full());
                }
                state = ring.settle(index, check)?;
            } else if !ring.wait(&mut state, deadline) {
                return Err(full());
            }
        }
    }

    fn queue(&self, payload: &View<'_>, slot: &mut Lent, route: Route) -> Result<(), Error> {
        let packer = self.ring.packer();
        // An outbox is idle once its verdict is in, but an inbox may still be being read.
        if slot.outbox.is_none() {
            slot.busy.iter().try_for_each(|consumed| packer.stream.wait(consumed))?;
        }
        let parcel = slot.parcel(slot.outbox.as_ref().unwrap_or(&slot.inbox));
        // SAFETY: the payload is fenced below, and the slot's `busy` event comes after this.
        unsafe { packer.pack(payload.address(), parcel)? };
        let packed = packer.stream.record()?;
        payload.keep_alive().fence(&packed);
        match &self.ring.gear.link {
            Some(link) => link.deliver(slot, route, Some(&packed))?,
            None => slot.busy = Some(packed),
        }
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.ring.end(Error::Disconnected);
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.stats()).finish()
    }
}
