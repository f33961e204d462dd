//! What the two ends of a boundary share: the slots, and whose turn it is with each.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::{HostMemory, Stream};
use memra_pinned::wait::{Completion, Completions};
use memra_tensor::Root;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::check::{Checker, Parcel};
use crate::deadline::Deadline;
use crate::link::Link;
use crate::slot::{Slot, address};
use crate::{Config, Error, Route, Stats};

/// Hop `n` passes through slot `n % slots`. A slot is lent out of the ring to be worked on, so no
/// copy is queued or made under the lock.
pub(crate) struct Ring {
    state: Mutex<State>,
    changed: Condvar,
    /// What work in flight uses besides the slots. An `Arc`, so that it can be leaked with them.
    pub(crate) gear: Arc<Gear>,
    pub(crate) config: Config,
    salt: u64,
}

pub(crate) struct Gear {
    /// Each end is absent when it is in another process.
    packer: Option<Checker>,
    verifier: Option<Checker>,
    pub(crate) link: Option<Link>,
    pub(crate) completions: Completions,
    /// A word for each slot, which its latest check writes.
    verdicts: HostMemory,
}

pub(crate) struct State {
    pub(crate) cells: Vec<Cell>,
    pub(crate) stats: Stats,
    /// The checks that failed and whose tickets have not said so yet.
    pub(crate) failed_checks: BTreeSet<u64>,
    /// Why the other end will do nothing more.
    pub(crate) ended: Option<Error>,
    /// A device that may still be using the slots, and cannot be waited for.
    lost: Option<Error>,
}

pub(crate) struct Cell {
    /// `None` while it is lent.
    pub(crate) slot: Option<Slot>,
    pub(crate) phase: Phase,
}

#[derive(Clone, Debug)]
pub(crate) enum Phase {
    /// The sender can take it.
    Free,
    /// The receiver can take it.
    Sent,
    /// The receiver has queued a check.
    Checking { hop: u64, check: u64, done: Completion },
    /// It passed or was discarded, so it is free once its guard is dropped.
    Done,
    /// It failed, and stays as it is until it is redelivered or discarded.
    Failed { hop: u64 },
    /// It is the other process's turn.
    #[cfg(feature = "nccl")]
    Away,
    /// The receiver wants it again, from the other process.
    #[cfg(feature = "nccl")]
    Requested,
}

impl Ring {
    pub(crate) fn new(
        (from, to): (Option<Stream>, Option<Stream>),
        route: Route,
        link: Option<Link>,
        salt: u64,
        config: &Config,
    ) -> Result<Self, Error> {
        let device = to.as_ref().or(from.as_ref()).expect("one end is here").device().clone();
        let cell = |_| {
            let mut slot = Slot::new(&device)?;
            slot.prepare(config.planned_bytes, route, link.as_ref())?;
            Ok(Cell { slot: Some(slot), phase: Phase::Free })
        };
        let state = State {
            cells: (0..config.slots).map(cell).collect::<Result<_, Error>>()?,
            stats: Stats::new(route),
            failed_checks: BTreeSet::new(),
            ended: None,
            lost: None,
        };
        let gear = Arc::new(Gear {
            packer: from.map(|stream| Checker::packer(stream, config.slots)).transpose()?,
            verifier: to.map(|stream| Checker::verifier(stream, config.slots)).transpose()?,
            link,
            completions: Completions::new(&device)?,
            verdicts: HostMemory::new(&device, 8 * config.slots)?,
        });
        Ok(Self {
            state: state.into(),
            changed: Condvar::new(),
            gear,
            config: config.clone(),
            salt,
        })
    }

    pub(crate) fn packer(&self) -> &Checker {
        self.gear.packer.as_ref().expect("a sender's ring has its stream")
    }

    pub(crate) fn verifier(&self) -> &Checker {
        self.gear.verifier.as_ref().expect("a receiver's ring has its stream")
    }

    pub(crate) fn index_of(&self, hop: u64) -> usize {
        (hop % self.config.slots as u64) as usize
    }

    pub(crate) fn verdict(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the memory is zeroed, has a word for each slot, and is only accessed atomically.
        unsafe { self.gear.verdicts.as_ptr().cast().add(index).as_ref() }
    }

    /// The state, with every verdict that has reached the host taken into it.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        self.collect_verdicts(&mut state);
        state
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Waits until the state may have changed. `false` once `deadline` has passed.
    pub(crate) fn wait(&self, state: &mut MutexGuard<'_, State>, deadline: Deadline) -> bool {
        let left = deadline.left();
        if !left.is_zero() {
            self.changed.wait_for(state, left);
            self.collect_verdicts(state);
        }
        !left.is_zero()
    }

    fn collect_verdicts(&self, state: &mut State) {
        for index in 0..state.cells.len() {
            if let Phase::Checking { check, .. } = state.cells[index].phase {
                let verdict = self.verdict(index).load(Ordering::Acquire);
                if verdict >> 1 == check {
                    state.conclude(index, check, verdict & 1 == 1);
                    self.changed.notify_all();
                }
            }
        }
    }

    /// Concludes a check whose completion has been reached. One that left no verdict has failed.
    pub(crate) fn settle(&self, index: usize, wanted: u64) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.lock();
        if let Phase::Checking { check, done, .. } = &state.cells[index].phase
            && *check == wanted
        {
            // The verdict can trail the completion's word, but not its event.
            let event = done.event().clone();
            MutexGuard::unlocked(&mut state, || event.synchronize())?;
            self.collect_verdicts(&mut state);
            state.conclude(index, wanted, false);
            self.changed.notify_all();
        }
        Ok(state)
    }

    pub(crate) fn lend(self: &Arc<Self>, state: &mut State, index: usize) -> Result<Lent, Error> {
        if let Some(lost) = &state.lost {
            return Err(lost.clone());
        }
        let slot = state.cells[index].slot.take();
        assert!(slot.is_some(), "a slot is lent to one holder at a time");
        Ok(Lent { ring: self.clone(), index, slot, then: None })
    }

    /// Tells whoever waits that the other end is finished. The first reason stands.
    pub(crate) fn end(&self, why: Error) {
        self.update(|state| _ = state.ended.get_or_insert(why));
    }

    /// After a failed call, waits for whatever was queued before it, since no event marks that.
    /// Returns whether all is quiet; if not, the boundary is over and its memory will be leaked.
    pub(crate) fn recover(&self, stream: Option<&Stream>) -> bool {
        if self.lock().lost.is_some() {
            return false;
        }
        let copiers = self.gear.link.iter().flat_map(|link| [&link.from, &link.to]);
        let drained = stream.into_iter().chain(copiers).try_for_each(Stream::synchronize);
        drained.map_err(|error| self.abandon(error.into())).is_ok()
    }

    /// Ends a boundary whose memory a device may go on using. That memory will be leaked.
    pub(crate) fn abandon(&self, why: Error) {
        self.update(|state| {
            state.ended.get_or_insert(why.clone());
            state.lost = Some(why);
        });
    }
}

impl State {
    fn conclude(&mut self, index: usize, wanted: u64, passed: bool) {
        let cell = &mut self.cells[index];
        match cell.phase {
            Phase::Checking { check, .. } if check == wanted && passed => cell.phase = Phase::Done,
            Phase::Checking { hop, check, .. } if check == wanted => {
                cell.phase = Phase::Failed { hop };
                self.failed_checks.insert(check);
                self.stats.failures += 1;
            }
            _ => {}
        }
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        self.ended.clone().map_or(Ok(()), Err)
    }
}

impl Cell {
    pub(crate) fn is_free(&self) -> bool {
        self.slot.is_some() && matches!(self.phase, Phase::Free | Phase::Done)
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.slot.is_some() && matches!(self.phase, Phase::Sent)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let deadline = Deadline::for_a_copy(self.config.timeout);
        let mut uses = state.cells.iter().flat_map(|cell| cell.slot.as_ref()?.busy.as_ref());
        if state.lost.is_some() || uses.any(|busy| deadline.wait_for(busy, "idle slot").is_err()) {
            std::mem::forget((std::mem::take(&mut state.cells), self.gear.clone()));
        }
    }
}

/// A slot that is out of the ring. It goes back on drop.
pub(crate) struct Lent {
    pub(crate) ring: Arc<Ring>,
    pub(crate) index: usize,
    slot: Option<Slot>,
    then: Option<Phase>,
}

impl Lent {
    /// The slot's payload as it lies in `buffer`, one of the slot's own.
    pub(crate) fn parcel(&self, buffer: &Root) -> Parcel {
        let (bytes, key) = (self.label.bytes, self.label.key(self.ring.salt));
        Parcel { index: self.index, slot: address(buffer), bytes, key }
    }

    pub(crate) fn return_as(mut self, phase: Phase) {
        self.then = Some(phase);
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.ring.update(|state| {
            if let (Some(Phase::Sent), Some(slot)) = (&self.then, &self.slot) {
                state.stats.copies += 1;
                state.stats.bytes += slot.label.bytes as u64;
            }
            let cell = &mut state.cells[self.index];
            cell.slot = self.slot.take();
            if let Some(phase) = self.then.take() {
                cell.phase = phase;
            }
        });
    }
}

impl Deref for Lent {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        self.slot.as_ref().expect("the slot is here until the drop")
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut Slot {
        self.slot.as_mut().expect("the slot is here until the drop")
    }
}
