use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::mailbox::Mailbox;
use super::{Completion, CompletionPort, Error};

/// A wait younger than this is spun on: a nap would take as long.
const SPIN: Duration = Duration::from_micros(30);
/// Naps are this fraction of the youngest wait's age, so that lateness stays in proportion.
const NAP_DIVISOR: u32 = 16;
const SHORTEST_NAP: Duration = Duration::from_micros(10);
/// A core that idles longer goes cold, and is slow to wake.
const LONGEST_NAP: Duration = Duration::from_micros(150);
/// How often the driver is asked, and how soon a dropped ticket is looked at.
const BACKSTOP: Duration = Duration::from_millis(1);

/// One thread that watches the words of awaited and dropped tickets. Clones share it.
///
/// The thread starts when it is first needed, sleeps while nothing is pending, and ends after the
/// last clone and the last ticket. It calls wakers with no lock held. It never drains a stream or a
/// context, so it does not disturb a graph capture.
#[derive(Clone)]
pub struct Watcher(Arc<Handle>);

struct Handle {
    mailbox: Arc<Mailbox<Message>>,
    started: Mutex<bool>,
    keys: AtomicU64,
}

#[expect(clippy::large_enum_variant, reason = "a box would allocate for each wait")]
enum Message {
    /// Replaces any watch with the same key.
    Watch(u64, Watch),
    /// Asks for the sender to be dropped once no dropped ticket is left.
    Flush(mpsc::Sender<()>),
    Close,
}

pub(super) struct Watch {
    completions: SmallVec<[Completion; 2]>,
    action: Action,
    since: Instant,
    outcome: Result<(), Error>,
}

pub(super) enum Action {
    Wake { waker: Waker, deadline: Option<Instant> },
    Finish(Box<dyn FnOnce(Result<(), Error>) + Send>),
}

impl Watcher {
    /// A watcher whose thread has not started.
    pub fn new() -> Self {
        let mailbox = Arc::new(Mailbox::new());
        Self(Arc::new(Handle { mailbox, started: Mutex::new(false), keys: AtomicU64::new(0) }))
    }

    /// Blocks until every dropped ticket has been finished. A finishing step must not call it.
    pub fn flush(&self) {
        if *self.0.started.lock() {
            let (sender, receiver) = mpsc::channel();
            self.0.mailbox.send(Message::Flush(sender));
            let _ = receiver.recv();
        }
    }

    pub(super) fn new_key(&self) -> u64 {
        self.0.keys.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn watch(&self, key: u64, watch: Watch) -> Result<(), Error> {
        if let Err(error) = self.start() {
            if let Action::Finish(_) = watch.action {
                std::mem::forget(watch);
            }
            return Err(Error::System { what: "the watcher's thread", cause: error.kind() });
        }
        self.0.mailbox.send(Message::Watch(key, watch));
        Ok(())
    }

    fn start(&self) -> std::io::Result<()> {
        let mut started = self.0.started.lock();
        if !*started {
            let mailbox = self.0.mailbox.clone();
            thread::Builder::new().name("memra-watcher".into()).spawn(move || serve(&mailbox))?;
            *started = true;
        }
        Ok(())
    }
}

fn serve(mailbox: &Mailbox<Message>) {
    // By default Linux may stretch each nap by 50 microseconds.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1_000));
    let mut watches: HashMap<u64, Watch> = HashMap::new();
    let (mut mail, mut flushes) = (Vec::new(), Vec::new());
    let (mut open, mut asked_at) = (true, Instant::now());
    while open || !watches.is_empty() {
        match watches.values().map(Watch::patience).min() {
            Some(Duration::ZERO) => std::hint::spin_loop(),
            limit => mailbox.sleep(limit),
        }
        mailbox.receive(&mut mail);
        for message in mail.drain(..) {
            match message {
                Message::Watch(key, watch) => guarded(|| drop(watches.insert(key, watch))),
                Message::Flush(sender) => flushes.push(sender),
                Message::Close => open = false,
            }
        }
        let now = Instant::now();
        let ask_driver = now - asked_at >= BACKSTOP;
        if ask_driver {
            asked_at = now;
        }
        for (_, watch) in watches.extract_if(|_, watch| watch.is_due(now, ask_driver)) {
            guarded(|| watch.fire());
        }
        if !flushes.is_empty() && !watches.values().any(Watch::is_of_a_dropped_ticket) {
            flushes.clear();
        }
    }
}

/// One task's panic must not strand the others.
fn guarded(foreign_code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(foreign_code));
}

impl Watch {
    pub(super) fn new(completions: SmallVec<[Completion; 2]>, action: Action) -> Self {
        Self { completions, action, since: Instant::now(), outcome: Ok(()) }
    }

    fn is_due(&mut self, now: Instant, ask_driver: bool) -> bool {
        if matches!(self.action, Action::Wake { deadline: Some(deadline), .. } if now >= deadline) {
            return true;
        }
        if !ask_driver && self.completions.iter().all(Completion::runs_unasked) {
            return self.completions.word_arrived();
        }
        self.completions.query().unwrap_or_else(|fault| {
            self.outcome = Err(fault);
            true
        })
    }

    fn fire(self) {
        match self.action {
            Action::Wake { waker, .. } => waker.wake(),
            Action::Finish(finish) => finish(self.outcome),
        }
    }

    /// How long the watch can go unlooked at.
    fn patience(&self) -> Duration {
        if self.is_of_a_dropped_ticket() {
            return BACKSTOP;
        }
        let age = self.since.elapsed();
        if age < SPIN {
            Duration::ZERO
        } else {
            (age / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP)
        }
    }

    fn is_of_a_dropped_ticket(&self) -> bool {
        matches!(self.action, Action::Finish(_))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if *self.started.get_mut() {
            self.mailbox.send(Message::Close);
        }
    }
}

impl Default for Watcher {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").field("started", &*self.0.started.lock()).finish()
    }
}
