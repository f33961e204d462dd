//! Taking turns at a GPU, so that its NCCL transfers run one at a time.
//!
//! NCCL's kernels wait for their peers. If a stage launches on its two communicators in one order
//! and its neighbours in another, each can be stuck behind a kernel that waits for the other, so
//! NCCL requires one order on all GPUs. Here a transfer holds the turn of both its GPUs, and takes
//! first that of the GPU with the lower rank. As with any locks that are taken in one order, no
//! ring of stages can then wait for itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::out_of_turn;
use super::wire::{Message, Wire};
use crate::Error;
use crate::deadline::Deadline;
use crate::label::fresh_seed;

/// What a process that knows nothing of turns sends in place of a rank.
const NO_RANK: u64 = 1;
/// How often a thread that waits for its turn looks whether the other process is still there.
const LOOK_EVERY: Duration = Duration::from_millis(10);
const AWAITED: &str = "turn for an NCCL transfer";

/// The right to launch on one GPU.
pub(super) struct Turn {
    /// Random, so that GPUs in any processes are ordered without agreeing on anything.
    pub(super) rank: u64,
    lock: Mutex<()>,
}

impl Turn {
    /// The turn at one of this process's GPUs. Stages that know nothing of each other still share
    /// the card, so they must share this too.
    pub(super) fn at(ordinal: usize) -> Arc<Self> {
        static TURNS: Mutex<BTreeMap<usize, Arc<Turn>>> = Mutex::new(BTreeMap::new());
        let new = || Self::ranked(fresh_seed().max(NO_RANK + 1));
        TURNS.lock().entry(ordinal).or_insert_with(new).clone()
    }

    fn ranked(rank: u64) -> Arc<Self> {
        Arc::new(Self { rank, lock: Mutex::new(()) })
    }
}

/// How one end of a boundary comes by its turn.
pub(super) struct Protocol {
    turn: Arc<Turn>,
    their_rank: u64,
    /// Where another thread reads the socket, it puts a value here for each [`Message::Ready`].
    ready: Option<Receiver<()>>,
}

impl Protocol {
    pub(super) fn new(turn: Arc<Turn>, their_rank: u64, ready: Option<Receiver<()>>) -> Self {
        Self { turn, their_rank, ready }
    }

    /// Waits, up to the timeout, for the turn. Hold it until the transfer's kernel has ended.
    ///
    /// The end of lower rank says when it has its turn, and the other waits to hear that.
    pub(super) fn take_turn(&self, wire: &Wire) -> Result<MutexGuard<'_, ()>, Error> {
        let deadline = Deadline::after(wire.timeout);
        let ordered = self.their_rank != NO_RANK;
        if ordered && self.their_rank < self.turn.rank {
            self.hear_ready(wire, deadline)?;
        }
        let turn = loop {
            match self.turn.lock.try_lock_for(LOOK_EVERY) {
                Some(turn) => break turn,
                None => wire.nap(deadline, AWAITED)?,
            }
        };
        if ordered && self.turn.rank < self.their_rank {
            wire.send(&Message::Ready)?;
        }
        Ok(turn)
    }

    fn hear_ready(&self, wire: &Wire, deadline: Deadline) -> Result<(), Error> {
        let Some(ready) = &self.ready else {
            return matches!(wire.receive_due()?, Message::Ready)
                .then_some(())
                .ok_or_else(out_of_turn);
        };
        ready.recv_timeout(deadline.left()).map_err(|error| match error {
            RecvTimeoutError::Timeout => deadline.missed(AWAITED),
            RecvTimeoutError::Disconnected => Error::Disconnected,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    const TRANSFERS: usize = 100;
    const PATIENCE: Duration = Duration::from_secs(20);

    fn wires(timeout: Duration) -> [Wire; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        [near, listener.accept().unwrap().0].map(|socket| Wire::new(socket, timeout).unwrap())
    }

    /// Runs one end's transfers on a GPU that has room for one kernel. Like NCCL's, each kernel
    /// ends only once the other end's is running too.
    fn transfer(
        protocol: &Protocol,
        wire: &Wire,
        kernels: &AtomicU32,
        (started, theirs): (mpsc::Sender<()>, Receiver<()>),
    ) {
        for _ in 0..TRANSFERS {
            let _turn = protocol.take_turn(wire).unwrap();
            assert_eq!(kernels.fetch_add(1, Ordering::SeqCst), 0, "two kernels on one GPU");
            started.send(()).unwrap();
            theirs.recv_timeout(PATIENCE).expect("the stages are deadlocked");
            kernels.fetch_sub(1, Ordering::SeqCst);
        }
    }

    #[test]
    fn a_ring_of_stages_runs_one_kernel_a_gpu_and_never_waits_for_itself() {
        for ranks in [&[2, 3][..], &[2, 3, 4], &[4, 3, 2], &[3, 5, 2, 4]] {
            let gpus: Vec<_> =
                ranks.iter().map(|&rank| (Turn::ranked(rank), AtomicU32::new(0))).collect();
            let wires: Vec<_> = ranks.iter().map(|_| wires(PATIENCE)).collect();
            thread::scope(|scope| {
                for (index, [near, far]) in wires.iter().enumerate() {
                    let (from, to) = (&gpus[index], &gpus[(index + 1) % gpus.len()]);
                    let [heard, down, up] = [(); 3].map(|()| mpsc::channel());
                    let sender = Protocol::new(from.0.clone(), to.0.rank, Some(heard.1));
                    let receiver = Protocol::new(to.0.clone(), from.0.rank, None);
                    scope.spawn(move || {
                        while let Ok(Message::Ready) = near.receive() {
                            heard.0.send(()).unwrap();
                        }
                    });
                    scope.spawn(move || transfer(&sender, near, &from.1, (down.0, up.1)));
                    scope.spawn(move || {
                        // The listener must end even if this fails.
                        let run = || transfer(&receiver, far, &to.1, (up.0, down.1));
                        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
                        far.send(&Message::Close).unwrap();
                        outcome.unwrap();
                    });
                }
            });
        }
    }

    #[test]
    fn a_turn_that_never_comes_is_a_timeout() {
        let ([near, _far], turn) = (wires(Duration::from_millis(20)), Turn::ranked(5));
        let (_silent, ready) = mpsc::channel();
        let assert_times_out = |their_rank, ready| {
            let protocol = Protocol::new(turn.clone(), their_rank, ready);
            assert!(matches!(protocol.take_turn(&near), Err(Error::Timeout { .. })));
        };
        assert_times_out(2, Some(ready));
        assert_times_out(2, None);
        let _held = turn.lock.lock();
        assert_times_out(9, None);
    }

    #[test]
    fn a_peer_that_knows_no_turns_is_neither_awaited_nor_sent_a_new_message() {
        let [near, far] = wires(PATIENCE);
        drop(Protocol::new(Turn::ranked(5), NO_RANK, None).take_turn(&near).unwrap());
        near.send(&Message::Close).unwrap();
        assert!(matches!(far.receive(), Ok(Message::Close)));
    }
}
