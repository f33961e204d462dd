//! The receiving process's threads, which stand in for the sender.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::wire::{Message, Wire};
use super::{Carrier, NAP, out_of_turn};
use crate::deadline::Deadline;
use crate::ring::{Cell, Lent, Phase, Ring};
use crate::{Error, Route};

/// Fills slots with what the sender transmits.
pub(super) fn accept(ring: &Arc<Ring>, mut carrier: Carrier) {
    ring.end(accept_all(ring, &mut carrier).err().unwrap_or(Error::Disconnected));
    carrier.wire.close();
}

fn accept_all(ring: &Arc<Ring>, carrier: &mut Carrier) -> Result<(), Error> {
    let take = |hop, expected: fn(&Phase) -> bool| {
        let (index, mut state) = (ring.index_of(hop), ring.lock());
        let Cell { slot, phase } = &state.cells[index];
        if slot.is_some() && expected(phase) {
            ring.lend(&mut state, index)
        } else {
            Err(out_of_turn())
        }
    };
    let mut next_hop = 0;
    loop {
        match carrier.wire.receive()? {
            Message::Payload(label, route) if label.hop == next_hop => {
                let mut slot = take(label.hop, |phase| matches!(phase, Phase::Free))?;
                slot.prepare(label.bytes, route, None)?;
                slot.label = label;
                match &mut carrier.nccl {
                    Some(nccl) if route == Route::Nccl => nccl.carry(&mut slot, &carrier.wire)?,
                    _ => carrier.wire.receive_slot(&mut slot, &carrier.copier)?,
                }
                slot.return_as(Phase::Sent);
                next_hop += 1;
            }
            Message::Again { hop } => {
                let mut slot = take(hop, |phase| matches!(phase, Phase::Away))?;
                carrier.wire.receive_slot(&mut slot, &carrier.copier)?;
                slot.return_as(Phase::Failed { hop });
            }
            Message::Close => return Ok(()),
            _ => return Err(out_of_turn()),
        }
    }
}

/// Tells the sender which slots are free and which payloads are wanted again.
pub(super) fn report(ring: &Arc<Ring>, wire: &Wire) {
    let mut state = ring.lock();
    while state.ended.is_none() {
        let route = state.stats.route;
        let news = state.cells.iter_mut().find_map(|cell| {
            let hop = cell.slot.as_ref()?.label.hop;
            let (message, phase) = match cell.phase {
                Phase::Done => (Message::Freed { hop, route }, Phase::Free),
                Phase::Requested => (Message::Resend { hop }, Phase::Away),
                _ => return None,
            };
            cell.phase = phase;
            Some(message)
        });
        if let Some(message) = news {
            // A sender that has closed can still have payloads on their way, which `accept` reads.
            let sent = MutexGuard::unlocked(&mut state, || wire.send(&message));
            if let Err(error @ (Error::Timeout { .. } | Error::Connection(_))) = sent {
                state.ended.get_or_insert(error);
            }
            continue;
        }
        // A verdict is a write to memory, which wakes nobody.
        let checking = state.cells.iter().find_map(|cell| match &cell.phase {
            Phase::Checking { done, .. } => Some(done.clone()),
            _ => None,
        });
        ring.wait(
            &mut state,
            Deadline::after(if checking.is_some() { NAP } else { Duration::MAX }),
        );
        if let Some(Err(fault)) = checking.map(|done| done.is_complete()) {
            state.ended.get_or_insert(fault.into());
        }
    }
    drop(state);
    ring.end(Error::Disconnected);
    wire.close();
}

/// Has a failed payload sent again through the socket, and returns its slot, refilled. After an
/// error the hop is still failed.
pub(crate) fn request_again(slot: Lent) -> Result<Lent, Error> {
    let (ring, index, hop) = (slot.ring.clone(), slot.index, slot.label.hop);
    let deadline = Deadline::after(ring.config.timeout);
    slot.return_as(Phase::Requested);
    let mut state = ring.lock();
    while !matches!(state.cells[index].phase, Phase::Failed { .. }) {
        let why = match state.check_open() {
            Ok(()) if ring.wait(&mut state, deadline) => continue,
            Ok(()) => deadline.missed("resend"),
            Err(ended) => ended,
        };
        state.cells[index].phase = Phase::Failed { hop };
        drop(state);
        ring.end(why.clone());
        return Err(why);
    }
    ring.lend(&mut state, index)
}
