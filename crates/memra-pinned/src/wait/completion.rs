use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memra_core::{Device, Event, Stream, StreamId};
use parking_lot::Mutex;

use super::{CompletionPort, Error, Line, Slot, Watcher};

/// Makes [`Completion`]s for any number of one device's streams. Clones share everything.
///
/// Each stream with work in flight has a word, and any number of waits share it. Nothing is
/// allocated, except a pinned page when more streams are busy at once than ever before.
#[derive(Clone)]
pub struct Completions {
    device: Device,
    pages: Arc<Mutex<Vec<Arc<Page>>>>,
    watcher: Watcher,
    blocking: bool,
}

/// The moment at which everything queued on a stream before some point has run.
///
/// Turn it into a [`Ticket`](super::Ticket) to wait for it. Cloning does not allocate.
#[derive(Clone)]
pub struct Completion {
    page: Arc<Page>,
    slot: Slot,
    sequence: u64,
    event: Event,
    blocking: bool,
    pub(super) watcher: Watcher,
}

/// Where a kernel says that it has finished, and what it writes there.
///
/// Its last thread makes the results visible with `__threadfence_system()`, then stores `value` to
/// `address` with one volatile 64-bit write. It can be a field of the kernel's argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Word {
    /// The word's device address.
    pub address: u64,
    /// The sequence number.
    pub value: u64,
}

impl Word {
    /// Makes the store from a kernel's Rust twin.
    ///
    /// # Safety
    ///
    /// The caller is the work that [`Completions::written_by`] was queuing when it gave this word.
    pub unsafe fn write(self) {
        // SAFETY: the page is kept until that work has run.
        unsafe { AtomicU64::from_ptr(self.address as *mut u64) }
            .store(self.value, Ordering::Release);
    }
}

impl Completions {
    /// Pins one page, which serves eight busy streams.
    pub fn new(device: &Device) -> Result<Self, Error> {
        let pages = Arc::new(Mutex::new(vec![Page::new(device)?]));
        Ok(Self { device: device.clone(), pages, watcher: Watcher::new(), blocking: false })
    }

    /// Has `watcher` serve the tickets made of these completions, in place of one of their own.
    #[must_use]
    pub fn with_watcher(self, watcher: &Watcher) -> Self {
        Self { watcher: watcher.clone(), ..self }
    }

    /// Records events that [`Method::Block`](super::Method::Block) can sleep on in the driver.
    #[must_use]
    pub fn with_blocking_events(self) -> Self {
        Self { blocking: true, ..self }
    }

    /// The watcher that serves these completions.
    pub fn watcher(&self) -> &Watcher {
        &self.watcher
    }

    /// The completion of everything queued on `stream` so far. Queues one store and one event.
    pub fn after(&self, stream: &Stream) -> Result<Completion, Error> {
        self.queue(stream, |line, slot, sequence| Ok(line.store(stream, slot, sequence)?))
    }

    /// Like [`after`](Self::after), but the last kernel that `launch` queues on `stream` writes the
    /// word itself, which the host sees a microsecond or two sooner.
    ///
    /// If the kernel does not, the wait ends late but well. When this fails, what `launch` queued
    /// may be in flight.
    pub fn written_by<E: From<Error>>(
        &self,
        stream: &Stream,
        launch: impl FnOnce(Word) -> Result<(), E>,
    ) -> Result<Completion, E> {
        self.queue(stream, |line, slot, value| {
            launch(Word { address: line.lend(stream, slot).map_err(Error::from)?, value })
        })
    }

    fn queue<E: From<Error>>(
        &self,
        stream: &Stream,
        write: impl FnOnce(&Line, Slot, u64) -> Result<(), E>,
    ) -> Result<Completion, E> {
        let (page, slot, sequence) = self.claim(stream)?;
        let written = write(&page.line, slot, sequence);
        // Recorded even after a failure, since part of the work may have been queued.
        let event = if self.blocking { stream.record_blocking() } else { stream.record() };
        let state = event.as_ref().map_or(Last::Unknown, |event| Last::Until(event.clone()));
        page.uses.lock()[slot.index()].last = state;
        written?;
        let (event, watcher) = (event.map_err(Error::from)?, self.watcher.clone());
        Ok(Completion { page, slot, sequence, event, blocking: self.blocking, watcher })
    }

    /// Reserves a slot and its next number, so that no lock is held while the write is queued.
    fn claim(&self, stream: &Stream) -> Result<(Arc<Page>, Slot, u64), Error> {
        self.device.check_owns("the stream", stream.device().id())?;
        stream.refuse_capture("queue a completion")?;
        loop {
            for take_idle in [false, true] {
                let claim = |page: &Arc<Page>| {
                    let (slot, sequence) = page.claim(stream.id(), take_idle)?;
                    Some((page.clone(), slot, sequence))
                };
                if let Some(claimed) = self.pages.lock().iter().find_map(claim) {
                    return Ok(claimed);
                }
            }
            let page = Page::new(&self.device)?;
            self.pages.lock().push(page);
        }
    }
}

impl Completion {
    /// The backstop event, for fences and for other streams to wait on.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// Whether the work has run. Never blocks; a device fault is an error.
    pub fn is_complete(&self) -> Result<bool, Error> {
        Ok(self.word_arrived() || self.event.is_complete()?)
    }

    fn word_arrived(&self) -> bool {
        self.page.line.has_reached(self.slot, self.sequence)
    }

    /// A simulated device makes progress only when it is asked.
    pub(super) fn runs_unasked(&self) -> bool {
        self.event.device().is_cuda()
    }
}

/// Finished when all are; failed as soon as one has.
impl CompletionPort for [Completion] {
    type Error = Error;

    fn word_arrived(&self) -> bool {
        self.iter().all(Completion::word_arrived)
    }

    fn query(&self) -> Result<bool, Error> {
        self.iter().try_fold(true, |all, completion| Ok(completion.is_complete()? && all))
    }

    fn block(&self) -> Result<(), Error> {
        if let [only] = self
            && only.blocking
        {
            return Ok(only.event.synchronize()?);
        }
        // The driver would spin on these events, or miss another device's fault.
        while !self.query()? {
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

/// A line, and who is using each of its slots.
struct Page {
    line: Line,
    uses: Mutex<[Use; Slot::COUNT]>,
}

#[derive(Default)]
struct Use {
    stream: Option<StreamId>,
    sequence: u64,
    last: Last,
}

/// What is known of a slot's latest write.
#[derive(Default)]
enum Last {
    #[default]
    Never,
    BeingQueued,
    Until(Event),
    Unknown,
}

impl Page {
    fn new(device: &Device) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { line: Line::new(device.clone())?, uses: Mutex::default() }))
    }

    /// A slot passes to another stream only when its last write has landed, so it never runs
    /// backwards or ahead, and old completions stay true.
    fn claim(&self, stream: StreamId, take_idle: bool) -> Option<(Slot, u64)> {
        let mut uses = self.uses.lock();
        let (slot, free) = Slot::ALL.into_iter().zip(uses.iter_mut()).find(|(slot, used)| {
            !matches!(used.last, Last::BeingQueued)
                && (used.stream == Some(stream)
                    || take_idle && self.line.has_reached(*slot, used.sequence))
        })?;
        let sequence = free.sequence.wrapping_add(1);
        *free = Use { stream: Some(stream), sequence, last: Last::BeingQueued };
        Some((slot, sequence))
    }
}

impl Drop for Page {
    /// Waits on events, or leaks: draining the context would break a graph capture, and this
    /// may be the watcher's thread.
    fn drop(&mut self) {
        let landed = |(slot, used): (Slot, &Use)| {
            self.line.has_reached(slot, used.sequence)
                || matches!(&used.last, Last::Until(event) if event.synchronize().is_ok())
        };
        if Slot::ALL.into_iter().zip(self.uses.get_mut().iter()).all(landed) {
            // SAFETY: each slot's last write has run, and so have those before it.
            unsafe { self.line.assume_drained() };
        } else {
            self.line.leak();
        }
    }
}

impl fmt::Debug for Completions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("device", self.event.device())
            .field("sequence", &self.sequence)
            .field("word", &self.page.line.load(self.slot))
            .finish()
    }
}
