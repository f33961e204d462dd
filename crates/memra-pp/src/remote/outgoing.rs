//! The sending process's threads, which stand in for the receiver.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::wire::{Message, Wire};
use super::{Carrier, out_of_turn};
use crate::deadline::Deadline;
use crate::ring::{Lent, Phase, Ring};
use crate::{Error, Route};

/// Passes on what the sender packs, and what the receiver asks for again.
pub(super) fn transmit(ring: &Arc<Ring>, mut carrier: Carrier) {
    match transmit_all(ring, &mut carrier) {
        // NCCL's buffers are ours until the receiver has everything, and then it hangs up.
        Ok(()) => _ = carrier.wire.closes_within(carrier.wire.timeout),
        Err(error) => ring.end(error),
    }
    carrier.wire.close();
}

fn transmit_all(ring: &Arc<Ring>, carrier: &mut Carrier) -> Result<(), Error> {
    let mut next_hop = 0;
    while let Some((mut slot, route)) = take_work(ring, next_hop)? {
        let hop = slot.label.hop;
        let is_new = hop == next_hop;
        next_hop += u64::from(is_new);
        // The receiver's timeout is for the transfer, not for the compute queued before the pack.
        slot.drain()?;
        let message =
            if is_new { Message::Payload(slot.label, route) } else { Message::Again { hop } };
        carrier.wire.send(&message)?;
        match &mut carrier.nccl {
            Some(nccl) if route == Route::Nccl => nccl.carry(&mut slot, &carrier.wire)?,
            _ => carrier.wire.send_slot(&mut slot, &carrier.copier)?,
        }
    }
    carrier.wire.send(&Message::Close)
}

/// The next slot to transmit, or `None` once the ring has ended and none is left.
fn take_work(ring: &Arc<Ring>, next_hop: u64) -> Result<Option<(Lent, Route)>, Error> {
    let (next, mut state) = (ring.index_of(next_hop), ring.lock());
    loop {
        let requested = state.cells.iter().position(|cell| matches!(cell.phase, Phase::Requested));
        if let Some(index) = requested.or(state.cells[next].is_sent().then_some(next)) {
            state.cells[index].phase = Phase::Away;
            return Ok(Some((ring.lend(&mut state, index)?, state.stats.route)));
        } else if state.ended.is_some() {
            return Ok(None);
        }
        ring.wait(&mut state, Deadline::after(Duration::MAX));
    }
}

/// Frees the slots that the receiver has finished with, and passes on that it is `ready`.
pub(super) fn listen(ring: &Arc<Ring>, wire: &Wire, ready: &mpsc::SyncSender<()>) {
    let heed = |message| {
        let (hop, route, phase) = match message {
            Message::Freed { hop, route } => (hop, route, Phase::Free),
            Message::Resend { hop } => (hop, Route::Host, Phase::Requested),
            Message::Ready => return ready.try_send(()).map_err(|_| out_of_turn()),
            _ => return Err(out_of_turn()),
        };
        ring.update(|state| {
            let cell = &mut state.cells[ring.index_of(hop)];
            if !matches!(cell.phase, Phase::Away) {
                return Err(out_of_turn());
            }
            state.stats.resends += u64::from(matches!(phase, Phase::Requested));
            cell.phase = phase;
            if route == Route::Host {
                state.stats.route = route;
            }
            Ok(())
        })
    };
    let why = std::iter::repeat_with(|| wire.receive().and_then(heed)).find_map(Result::err);
    ring.end(why.unwrap_or(Error::Disconnected));
    wire.close();
}
