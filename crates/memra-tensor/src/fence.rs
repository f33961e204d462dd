use std::thread::{self, ThreadId};

use memra_core::{Event, Stream, StreamId};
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
    /// Two threads may fence one stream in the opposite order to their work, so neither replaces
    /// the other's event.
    source: (StreamId, ThreadId),
    number: u64,
    event: Event,
}

impl Fences {
    pub(crate) fn add(&self, stream: &Stream, event: &Event) {
        thread_local!(static THREAD: ThreadId = thread::current().id());
        let source = (stream.id(), THREAD.with(|id| *id));
        let mut state = self.0.lock();
        state.issued += 1;
        let fence = Fence { source, number: state.issued, event: event.clone() };
        let latest = &mut state.latest;
        if let Some(earlier) = latest.iter_mut().find(|earlier| earlier.source == source) {
            *earlier = fence;
            return;
        }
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
