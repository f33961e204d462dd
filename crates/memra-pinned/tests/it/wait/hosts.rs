//! Tickets under tokio, the small executor, epoll and io_uring.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use memra_core::testing::Rig;
use memra_pinned::wait::{Executor, ReadyFd, Ticket, Watcher};
use rustix::event::{Timespec, epoll};

use super::gate::{Gate, with_pending_work};

fn single_thread() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

/// Watches a ready ticket and a pending one. `readable` waits that long for the descriptor.
fn drive_a_loop(rig: &Rig, fd: &ReadyFd, mut readable: impl FnMut(Duration) -> bool) {
    let gate = Gate::closed(rig);
    let (mut pending, mut keys) = (gate.ticket(), Vec::new());
    fd.watch(&mut pending, 1).unwrap();
    fd.watch(&mut Ticket::<()>::ready(()), 2).unwrap();
    assert!(readable(Duration::from_secs(30)));
    fd.take_ready(&mut keys);
    assert_eq!(keys, [2]);
    assert!(!readable(Duration::from_millis(2)));
    gate.open();
    assert!(readable(Duration::from_secs(30)));
    fd.take_ready(&mut keys);
    assert_eq!((keys, pending.poll()), (vec![2, 1], Some(Ok(()))));
}

struct OnWake<F>(Mutex<Option<F>>);

impl<F: FnOnce() + Send + 'static> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().take().into_iter().for_each(|woken| woken());
    }
}

fn register(ticket: &mut Ticket<()>, woken: impl FnOnce() + Send + 'static) {
    let waker = Waker::from(Arc::new(OnWake(Mutex::new(Some(woken)))));
    assert!(Pin::new(ticket).poll(&mut Context::from_waker(&waker)).is_pending());
}

with_pending_work! {
    fn two_tokio_tasks_on_one_slot_both_wake_and_starve_nothing(rig) {
        let gate = Gate::closed(rig);
        let completion = gate.completion();
        single_thread().block_on(async {
            let tasks = [completion.clone(), completion].map(|c| tokio::spawn(c.into_future()));
            for _ in 0..100 {
                tokio::task::yield_now().await;
            }
            assert!(!tasks.iter().any(|task| task.is_finished()));
            gate.open();
            for task in tasks {
                assert_eq!(task.await.unwrap(), Ok(()));
            }
        });
    }

    fn a_cancelled_tokio_task_leaks_nothing(rig) {
        let gate = Gate::closed(rig);
        let kept = Arc::new(());
        let held = kept.clone();
        let ticket: Ticket<_> = Ticket::new([gate.completion()], |outcome| outcome.map(|()| held));
        let cancelled = async { tokio::time::timeout(Duration::from_millis(2), ticket).await };
        assert!(single_thread().block_on(cancelled).is_err());
        assert_eq!(Arc::strong_count(&kept), 2, "the work is still in flight");
        gate.open();
        gate.completions.watcher().flush();
        assert_eq!(Arc::strong_count(&kept), 1);
    }

    fn only_the_latest_waker_is_kept(rig) {
        let gate = Gate::closed(rig);
        let (mut ticket, (woken, wakes)) = (gate.ticket(), mpsc::channel());
        for name in ["first", "second"] {
            let woken = woken.clone();
            register(&mut ticket, move || woken.send(name).unwrap());
        }
        drop(woken);
        gate.completions.watcher().flush();
        gate.open();
        assert_eq!(wakes.iter().collect::<Vec<_>>(), ["second"]);
    }

    fn the_executor_runs_whichever_job_is_ready(rig) {
        let (gate, spins) = (Gate::closed(rig), Cell::new(0));
        let mut executor = Executor::new();
        executor.spawn(async { gate.ticket().await.map(|()| "slow") });
        executor.spawn(std::future::poll_fn(|context| {
            spins.set(spins.get() + 1);
            context.waker().wake_by_ref();
            std::task::Poll::Pending
        }));
        executor.spawn(async {
            let other = rig.device().stream().unwrap();
            gate.completions.after(&other).unwrap().await.map(|()| "quick")
        });
        assert_eq!(executor.next(), Some(Ok("quick")));
        gate.open();
        assert_eq!(executor.next(), Some(Ok("slow")));
        assert!(spins.get() > 0);
    }

    fn epoll_hears_of_ready_tickets(rig) {
        let (fd, poller) = (ReadyFd::new().unwrap(), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        epoll::add(&poller, &fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        drive_a_loop(rig, &fd, |limit| {
            let mut events = Vec::with_capacity(1);
            let limit = Timespec::try_from(limit).unwrap();
            epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), Some(&limit)) == Ok(1)
        });
    }

    fn io_uring_hears_of_ready_tickets(rig) {
        const POLLIN: u32 = 1;
        let Ok(mut ring) = IoUring::new(4) else {
            return eprintln!("not run: this kernel does not allow io_uring");
        };
        let fd = ReadyFd::new().unwrap();
        let poll = opcode::PollAdd::new(types::Fd(fd.as_raw_fd()), POLLIN).build();
        let mut armed = false;
        drive_a_loop(rig, &fd, |limit| {
            if !armed {
                unsafe { ring.submission().push(&poll).unwrap() };
            }
            let limit = types::Timespec::from(limit);
            let _ = ring.submitter().submit_with_args(1, &types::SubmitArgs::new().timespec(&limit));
            armed = ring.completion().next().is_none_or(|event| event.result() != POLLIN as i32);
            !armed
        });
    }
}

#[test]
fn a_waker_may_use_the_watcher_that_called_it() {
    let (rigs, watcher) = ([Rig::simulated(0), Rig::simulated(0)], Watcher::new());
    let [first, second] = [Gate::closed(&rigs[0]), Gate::closed(&rigs[1])];
    let [mut outer, mut inner] = [&first, &second].map(|gate| gate.ticket().with_watcher(&watcher));
    let ((handed, back), (woken, wakes)) = (mpsc::channel(), mpsc::channel());
    register(&mut outer, move || {
        register(&mut inner, move || woken.send(()).unwrap());
        handed.send(inner).unwrap();
    });
    first.open();
    let _inner = back.recv().unwrap();
    second.open();
    wakes.recv().unwrap();
}

#[test]
fn the_watcher_is_idle_with_nothing_pending_and_ends_with_its_last_handle() {
    let gate = Gate::closed(&Rig::simulated(0));
    let (mut ticket, (woken, wakes)) = (gate.ticket(), mpsc::channel());
    register(&mut ticket, move || woken.send(std::fs::canonicalize("/proc/thread-self")).unwrap());
    gate.open();
    let status = wakes.recv().unwrap().unwrap().join("status");
    // A thread that napped or spun would never show one count of switches for this long.
    let unchanged = || {
        let switches = || {
            let status = std::fs::read_to_string(&status).unwrap();
            let wanted = |line: &&str| line.contains("ctxt_switches") || line.starts_with("State");
            status.lines().filter(wanted).collect::<String>()
        };
        let before = switches();
        std::thread::sleep(Duration::from_millis(20));
        before.contains("sleeping") && switches() == before
    };
    assert!((0..200).any(|_| unchanged()));
    drop((ticket, gate));
    let gone = || {
        std::thread::sleep(Duration::from_millis(5));
        !status.exists()
    };
    assert!((0..2000).any(|_| gone()));
}
