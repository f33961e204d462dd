use memra_core::Event;
use parking_lot::Mutex;
use smallvec::SmallVec;

/// Finished fences are not looked for until there are this many.
const PRUNE_FROM: usize = 16;

/// The latest event of each stream that has work on a root.
#[derive(Default)]
pub(crate) struct Fences(Mutex<State>);

#[derive(Default)]
struct State {
    latest: SmallVec<[Fence; 4]>,
    issued: u64,
}

#[derive(Clone)]
struct Fence {
    number: u64,
    event: Event,
}

impl Fences {
    pub(crate) fn add(&self, event: &Event) {
        let mut state = self.0.lock();
        state.issued += 1;
        let fence = Fence { number: state.issued, event: event.clone() };
        let latest = &mut state.latest;
        // Fences can arrive in any order, and from safe code, so only the events can say which
        // is the later.
        if latest.iter().any(|held| held.event.covers(event)) {
            return;
        }
        latest.retain(|held| !event.covers(&held.event));
        if latest.len() >= PRUNE_FROM && latest.len() == latest.capacity() {
            latest.retain(|earlier| !matches!(earlier.event.is_complete(), Ok(true)));
        }
        latest.push(fence);
    }

    /// Blocks until everything fenced before this call has finished. A fence that fails stays.
    pub(crate) fn wait(&self) -> Result<(), memra_core::Error> {
        let (pending, issued) = {
            let state = self.0.lock();
            if state.latest.is_empty() {
                return Ok(());
            }
            (state.latest.clone(), state.issued)
        };
        pending.iter().try_for_each(|fence| fence.event.synchronize())?;
        self.0.lock().latest.retain(|fence| fence.number > issued);
        Ok(())
    }
}
