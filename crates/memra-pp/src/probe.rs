//! Proving a route by comparing every byte on the host, independently of the payloads' checksum.

use std::sync::Arc;
use std::time::Duration;

use memra_core::HostMemory;
use memra_tensor::Root;

use crate::check::HEADER_BYTES;
use crate::deadline::Deadline;
use crate::label::fresh_seed;
use crate::link::{Crossing, Link};
use crate::ring::{Lent, Ring};
use crate::schedule::SIZES;
use crate::slot::{Slot, address, bytes};
use crate::{Error, Route};

/// Probes the first slot at every size, and each other slot at the smallest.
pub(crate) fn at_start(ring: &Arc<Ring>) -> Result<(), Error> {
    for index in 0..ring.config.slots {
        let mut slot = ring.lend(&mut ring.lock(), index)?;
        run(&mut slot, if index == 0 { &SIZES } else { &SIZES[..1] })?;
    }
    Ok(())
}

/// Probes the boundary's route through a free slot, and leaves the peer route if it fails.
pub(crate) fn run(slot: &mut Lent, sizes: &[usize]) -> Result<(), Error> {
    let route = slot.ring.lock().stats.route;
    match prove(slot, route, sizes) {
        Err(Error::NoRoute { route: Route::Peer, .. }) => fall_back(slot),
        result => result,
    }
}

/// Moves a boundary that is on the peer route to the host route for good, once that is proved.
/// The slot's inbox is overwritten, and its outbox is kept.
pub(crate) fn fall_back(slot: &mut Lent) -> Result<(), Error> {
    let ring = slot.ring.clone();
    let (Some(link), Route::Peer) = (&ring.gear.link, ring.lock().stats.route) else {
        return Ok(());
    };
    let stand_in = Root::alloc(link.from.device(), slot.size())?;
    let kept = slot.outbox.replace(stand_in);
    let proved = prove(slot, Route::Host, &SIZES);
    let stand_in = std::mem::replace(&mut slot.outbox, kept);
    if proved.is_err() && !ring.recover(None) {
        std::mem::forget(stand_in);
    }
    proved?;
    ring.lock().stats.route = Route::Host;
    let (from, to) = (link.from.device().id(), link.to.device().id());
    tracing::warn!(%from, %to, "peer copies delivered wrong bytes, so the host route takes over");
    Ok(())
}

fn prove(slot: &mut Lent, route: Route, sizes: &[usize]) -> Result<(), Error> {
    let ring = slot.ring.clone();
    let Some(link) = &ring.gear.link else { return Ok(()) };
    slot.drain()?;
    slot.prepare(0, route, Some(link))?;
    let room = slot.size() - HEADER_BYTES;
    let Slot { inbox, outbox, bounce, .. } = &mut **slot;
    let outbox = outbox.as_mut().expect("a slot on a link has an outbox");
    let bounce = bounce.as_ref().filter(|_| route == Route::Host);
    for &size in sizes {
        let bytes = HEADER_BYTES + size.min(room);
        let timeout = ring.config.timeout;
        let wrong = wrong_bytes(link, [outbox, inbox], bounce, bytes, timeout)
            .and_then(|there| {
                Ok(there + wrong_bytes(&link.reversed(), [inbox, outbox], bounce, bytes, timeout)?)
            })
            .inspect_err(|error| match error {
                // A copy cannot be cancelled, and whatever follows it on the link would hang too.
                Error::Timeout { .. } => ring.abandon(error.clone()),
                _ => _ = ring.recover(None),
            })?;
        if wrong > 0 {
            ring.lock().stats.failures += 1;
            return Err(Error::NoRoute { route, bytes: 2 * bytes, wrong });
        }
        if size >= room {
            break;
        }
    }
    Ok(())
}

/// Sends a new pattern into its own inverse, so that any byte that does not arrive is wrong.
fn wrong_bytes(
    link: &Link,
    [from, to]: [&mut Root; 2],
    bounce: Option<&HostMemory>,
    len: usize,
    timeout: Duration,
) -> Result<usize, Error> {
    let mut pattern = vec![0; len];
    fastrand::Rng::with_seed(fresh_seed()).fill(&mut pattern);
    let inverse: Vec<u8> = pattern.iter().map(|byte| !byte).collect();
    bytes(from, 0, len)?.upload(&pattern, &link.from)?;
    bytes(to, 0, len)?.upload(&inverse, &link.to)?;
    let crossing = Crossing { from: address(from), to: address(to), bytes: len, bounce };
    // SAFETY: the buffers are borrowed and idle, and after an error the caller drains the link or
    // leaks them.
    let crossed = unsafe { link.carry(&crossing)? };
    Deadline::for_a_copy(timeout).wait_for(&crossed, "end of a probe's copy")?;
    let arrived = bytes(to, 0, len)?.as_view().download::<u8>(&link.to)?;
    Ok(arrived.iter().zip(&pattern).filter(|(got, sent)| got != sent).count())
}
