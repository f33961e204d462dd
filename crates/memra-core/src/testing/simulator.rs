use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Crossing, Fault, Faults};
use crate::device::Backend;
use crate::{Device, DeviceId, Error, Link, Result, StreamId};

/// `CUDA_ERROR_OUT_OF_MEMORY`: a failure that leaves the device usable.
const TRANSIENT: u32 = 2;
/// `CUDA_ERROR_ILLEGAL_ADDRESS`: a fault that ends the context.
const FAULTED: u32 = 700;

type Work = Box<dyn FnMut(&mut Link<'_>) + Send>;

/// Host devices that behave as badly as CUDA's rules allow.
///
/// Queued work runs only when the host waits for it or polls it, so a missing fence shows as wrong
/// bytes. With an even seed nothing else runs; with an odd one, unrelated streams also advance, in
/// an order drawn from the seed.
#[derive(Clone)]
pub struct Simulator(Arc<Mutex<State>>);

struct State {
    rng: fastrand::Rng,
    interleave: bool,
    queues: Vec<Queue>,
    queue_of: HashMap<StreamId, usize>,
    /// Queues whose streams have gone. Each is used again once its work has run.
    closed: Vec<usize>,
    faults: Faults,
    calls: u64,
    failing_call: Option<u64>,
    lost: HashSet<DeviceId>,
    ignore_waits: bool,
    /// How many more peer copies can be queued before one hangs.
    peer_copies_left: Option<u64>,
    hung: bool,
    /// Work that has run. It is dropped outside the lock, since it may own memory with a fence.
    spent: Vec<Work>,
}

struct Queue {
    device: DeviceId,
    steps: VecDeque<Step>,
    finished: u64,
}

enum Step {
    Run(Work),
    Wait(Mark),
}

/// The point at which a queue has finished so many steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    queue: usize,
    steps: u64,
}

impl Simulator {
    /// A simulator with no devices yet.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: fastrand::Rng::with_seed(seed),
            interleave: seed % 2 == 1,
            queues: Vec::new(),
            queue_of: HashMap::new(),
            closed: Vec::new(),
            faults: Faults::new(seed),
            calls: 0,
            failing_call: None,
            lost: HashSet::new(),
            ignore_waits: false,
            peer_copies_left: None,
            hung: false,
            spent: Vec::new(),
        })))
    }

    /// Adds a device.
    pub fn device(&self) -> Device {
        Device::new(DeviceId::separate_cpu(), Backend::Simulated(self.clone()))
    }

    /// Fails one call, after letting `skip` succeed. Calls that allocate, create, queue or record
    /// count; those that query or wait on the host do not.
    pub fn fail_call(&self, skip: u64) {
        self.with(|state| state.failing_call = state.calls.checked_add(skip));
    }

    /// How many calls that [`fail_call`](Self::fail_call) counts have been made.
    pub fn calls(&self) -> u64 {
        self.with(|state| state.calls)
    }

    /// Damages one copy, after letting `skip` through. Each piece of a transfer is a copy.
    pub fn corrupt_copy(&self, skip: u64, fault: Fault) {
        self.corrupt_copies(move |copy| (copy.index == skip).then_some(fault));
    }

    /// Asks `rule` about each copy as it runs, in place of any earlier rule.
    pub fn corrupt_copies(&self, rule: impl FnMut(Crossing) -> Option<Fault> + Send + 'static) {
        self.with(|state| state.faults.set_rule(Box::new(rule)));
    }

    /// How many copies have been damaged.
    pub fn faults_injected(&self) -> u64 {
        self.with(|state| state.faults.injected)
    }

    /// How many peer copies have run.
    pub fn peer_copies(&self) -> u64 {
        self.with(|state| state.faults.peer_copies)
    }

    /// Faults a device: its queued work never runs, and every later call on it fails.
    pub fn lose(&self, device: &Device) {
        self.with(|state| state.lost.insert(device.id()));
    }

    /// Makes a peer copy hang, after letting `skip` through. From then on nothing runs, and a call
    /// that CUDA would block in for ever panics.
    pub fn hang_at_peer_copy(&self, skip: u64) {
        self.with(|state| state.peer_copies_left = Some(skip));
    }

    /// Ends a hang, so that a test can clean up.
    pub fn resume(&self) {
        self.with(|state| (state.peer_copies_left, state.hung) = (None, false));
    }

    pub(crate) fn before_peer_copy(&self) {
        self.with(|state| {
            state.hung |= state.peer_copies_left == Some(0);
            state.peer_copies_left = state.peer_copies_left.map(|left| left.saturating_sub(1));
        });
    }

    /// Makes [`Stream::wait`](crate::Stream::wait) do nothing, to show that a test notices.
    pub fn break_fences(&self) {
        self.with(|state| state.ignore_waits = true);
    }

    /// Runs all queued work.
    pub fn drain(&self) {
        self.with(|state| state.drain(|_| true));
    }

    pub(crate) fn drain_device(&self, device: DeviceId) -> Result<()> {
        self.with(|state| {
            state.drain(|queue| queue.device == device);
            state.check_alive("cuCtxSynchronize", device)
        })
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn call(&self, call: &'static str, device: DeviceId) -> Result<()> {
        self.with(|state| {
            state.check_alive(call, device)?;
            state.calls += 1;
            if state.failing_call == Some(state.calls - 1) {
                return Err(Error::Driver { call, code: TRANSIENT });
            }
            Ok(())
        })
    }

    pub(crate) fn run(&self, stream: StreamId, work: Work) -> Result<()> {
        self.call("cuLaunchKernel", stream.device())?;
        self.with(|state| state.push(stream, Step::Run(work)));
        Ok(())
    }

    pub(crate) fn wait(&self, stream: StreamId, mark: Mark) -> Result<()> {
        self.call("cuStreamWaitEvent", stream.device())?;
        self.with(|state| {
            if !state.ignore_waits {
                state.push(stream, Step::Wait(mark));
            }
        });
        Ok(())
    }

    pub(crate) fn close(&self, stream: StreamId) {
        self.with(|state| state.closed.extend(state.queue_of.remove(&stream)));
    }

    pub(crate) fn mark(&self, stream: StreamId) -> Mark {
        self.with(|state| {
            let queue = state.queue(stream);
            state.end_of(queue)
        })
    }

    pub(crate) fn finish(&self, mark: Mark) -> Result<()> {
        self.with(|state| {
            while !state.reached(mark) {
                state.advance(mark.queue);
            }
            state.check_alive("cuEventSynchronize", state.queues[mark.queue].device)
        })
    }

    /// Makes some progress now and then, so that a polling loop ends.
    pub(crate) fn query(&self, mark: Mark) -> Result<bool> {
        self.with(|state| {
            let progress = state.rng.bool() && !state.hung;
            while progress && !state.reached(mark) && state.rng.u8(..8) != 0 {
                state.advance(mark.queue);
            }
            state.check_alive("cuEventQuery", state.queues[mark.queue].device)?;
            Ok(state.reached(mark))
        })
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock();
        let result = change(&mut state);
        let spent = std::mem::take(&mut state.spent);
        drop(state);
        drop(spent);
        result
    }
}

impl State {
    fn check_alive(&self, call: &'static str, device: DeviceId) -> Result<()> {
        if self.lost.contains(&device) {
            return Err(Error::Driver { call, code: FAULTED });
        }
        Ok(())
    }

    fn queue(&mut self, stream: StreamId) -> usize {
        *self.queue_of.entry(stream).or_insert_with(|| {
            let device = stream.device();
            let is_spare = |&queue: &usize| {
                self.queues[queue].device == device && self.queues[queue].steps.is_empty()
            };
            if let Some(spare) = self.closed.iter().position(is_spare) {
                return self.closed.swap_remove(spare);
            }
            self.queues.push(Queue { device, steps: VecDeque::new(), finished: 0 });
            self.queues.len() - 1
        })
    }

    fn push(&mut self, stream: StreamId, step: Step) {
        let queue = self.queue(stream);
        self.queues[queue].steps.push_back(step);
    }

    fn end_of(&self, queue: usize) -> Mark {
        let Queue { steps, finished, .. } = &self.queues[queue];
        Mark { queue, steps: finished + steps.len() as u64 }
    }

    fn reached(&self, mark: Mark) -> bool {
        self.queues[mark.queue].finished >= mark.steps
    }

    fn drain(&mut self, wanted: impl Fn(&Queue) -> bool) {
        for queue in 0..self.queues.len() {
            while wanted(&self.queues[queue]) && !self.queues[queue].steps.is_empty() {
                self.advance(queue);
            }
        }
    }

    /// Takes one step that brings `queue` nearer its end, or perhaps one of another queue.
    fn advance(&mut self, mut queue: usize) {
        if self.hung {
            // A drop during the unwinding may come here again, and must not panic too.
            self.hung = false;
            panic!("this call would wait for ever behind a copy that has hung");
        }
        if self.interleave && self.rng.bool() {
            let other = self.rng.usize(..self.queues.len());
            if !self.queues[other].steps.is_empty() {
                queue = other;
            }
        }
        while let Some(&Step::Wait(mark)) = self.queues[queue].steps.front()
            && !self.reached(mark)
        {
            queue = mark.queue;
        }
        let queue = &mut self.queues[queue];
        if let Some(Step::Run(mut work)) = queue.steps.pop_front() {
            if !self.lost.contains(&queue.device) {
                let mut link = Link::reliable();
                link.faults = Some(&mut self.faults);
                work(&mut link);
            }
            self.spent.push(work);
        }
        queue.finished += 1;
    }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulator").finish_non_exhaustive()
    }
}
