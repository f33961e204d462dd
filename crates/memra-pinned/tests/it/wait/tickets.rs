use std::sync::{Arc, mpsc};
use std::time::Duration;

use memra_core::testing::{Rig, on_every_backend, on_every_pair};
use memra_core::{Device, ErrorKind, HostMemory, Stream};
use memra_pinned::wait::*;

use super::gate::{Gate, kernel, launch, with_pending_work};

const BRIEFLY: Duration = Duration::from_millis(2);

/// Queues a fill of one byte, and returns the ticket that reads it.
fn fill(memory: &Arc<HostMemory>, at: usize, stream: &Stream, on: &Completions) -> Ticket<u8> {
    unsafe { stream.fill(memory.address() + at as u64, at as u8 + 1, 1).unwrap() };
    let memory = memory.clone();
    let read = move |()| unsafe { memory.as_ptr().add(at).read() };
    Ticket::new([on.after(stream).unwrap()], |outcome| outcome.map(read))
}

fn block_on<T>(future: impl IntoFuture<Output = T>) -> T {
    let mut executor = Executor::new();
    executor.spawn(future);
    executor.next().unwrap()
}

type Way<T> = fn(Ticket<T>) -> Result<T, Error>;

fn every_way<T>() -> [Way<T>; 8] {
    [
        Ticket::wait,
        |mut ticket| ticket.wait_timeout(Duration::MAX),
        |mut ticket| ticket.wait_with(&mut Waiter::new(Plan::new(Method::Block))),
        |mut ticket| ticket.wait_with(&mut Waiter::new(Plan::new(Method::Poll))),
        |mut ticket| ticket.wait_with(&mut Waiter::predicting(Plan::new(Method::Watch))),
        |mut ticket| std::iter::repeat_with(|| ticket.poll()).flatten().next().unwrap(),
        block_on,
        |mut ticket| block_on(ticket.timeout(Duration::MAX)),
    ]
}

on_every_backend! {
    fn every_way_of_waiting_sees_the_work_done(rig) {
        let (stream, spinning) = (rig.device().stream().unwrap(), Completions::new(rig.device()).unwrap());
        for completions in [spinning.clone(), spinning.with_blocking_events()] {
            let memory = Arc::new(HostMemory::new(rig.device(), 8).unwrap());
            for (at, wait) in every_way().into_iter().enumerate() {
                assert_eq!(wait(fill(&memory, at, &stream, &completions)), Ok(at as u8 + 1));
            }
        }
    }

    fn many_waits_on_many_streams_each_end_with_their_own_work(rig) {
        let streams: Vec<_> = (0..20).map(|_| rig.device().stream().unwrap()).collect();
        let completions = Completions::new(rig.device()).unwrap();
        let memory = Arc::new(HostMemory::new(rig.device(), 240).unwrap());
        std::thread::scope(|scope| {
            for first in [0, 80, 160] {
                let (streams, completions, memory) = (&streams, &completions, &memory);
                scope.spawn(move || {
                    let queue = |at: usize| (at, fill(memory, at, &streams[at * 7 % 20], completions));
                    let tickets: Vec<_> = (first..first + 80).map(queue).collect();
                    for (at, ticket) in tickets.into_iter().rev() {
                        assert_eq!(ticket.wait(), Ok(at as u8 + 1));
                    }
                });
            }
        });
    }

    fn a_kernel_can_write_the_word_itself_or_fail_to(rig) {
        let (stream, completions) = (rig.device().stream().unwrap(), Completions::new(rig.device()).unwrap());
        let delay = rig.device().is_cuda().then(|| kernel(rig.device(), c"delay"));
        for writes in [true, false, true] {
            let completion = completions.written_by(&stream, |word| {
                match &delay {
                    Some(delay) if writes => launch(&stream, delay, [0, 0, word.address, word.value]),
                    None if writes => stream.run_on_host(move |_| unsafe { word.write() })?,
                    _ => {}
                }
                Ok::<_, Error>(())
            });
            let completion = [completion.unwrap()];
            assert_eq!(completion[0].wait(), Ok(()));
            assert_eq!(completion.word_arrived(), writes);
        }
    }

    fn a_ticket_gives_its_result_once(rig) {
        let completions = Completions::new(rig.device()).unwrap();
        let mut ticket = Ticket::from(completions.after(&rig.device().stream().unwrap()).unwrap());
        assert_eq!(ticket.wait_timeout(Duration::MAX), Ok(()));
        assert_eq!(ticket.poll(), Some(Err(Error::Spent)));
        assert_eq!(block_on(ticket), Err(Error::Spent));
    }
}

on_every_pair! {
    fn a_ticket_spans_devices_and_refuses_a_foreign_stream(rig) {
        let [a, b] = rig.devices() else { unreachable!() };
        let (on_a, on_b) = (Completions::new(a).unwrap(), Completions::new(b).unwrap());
        let (stream_a, stream_b) = (a.stream().unwrap(), b.stream().unwrap());
        assert_eq!(on_a.after(&stream_b).unwrap_err().kind(), ErrorKind::Invalid);
        for wait in every_way() {
            let memory = Arc::new(HostMemory::new(a, 2).unwrap());
            let parts = [fill(&memory, 0, &stream_a, &on_a), fill(&memory, 1, &stream_b, &on_b)];
            let both = parts.iter().flat_map(Ticket::completions).cloned();
            let read = move |()| unsafe { memory.as_ptr().cast::<[u8; 2]>().read() };
            assert_eq!(wait(Ticket::new(both, |outcome| outcome.map(read))), Ok([1, 2]));
        }
    }
}

with_pending_work! {
    fn a_timeout_leaves_the_ticket_as_it_was(rig) {
        let gate = Gate::closed(rig);
        let mut ticket = gate.ticket();
        assert_eq!(ticket.poll(), None);
        assert_eq!(ticket.wait_timeout(BRIEFLY), Err(Error::Timeout(BRIEFLY)));
        assert_eq!(block_on(ticket.timeout(BRIEFLY)), Err(Error::Timeout(BRIEFLY)));
        gate.open();
        assert_eq!(ticket.wait(), Ok(()));
    }

    fn a_dropped_ticket_does_not_block_and_is_finished_later(rig) {
        let gate = Gate::closed(rig);
        let (finished, outcomes) = mpsc::channel();
        let report = move |outcome| Ok(finished.send(outcome).is_ok());
        drop(Ticket::<bool>::new([gate.completion()], report));
        assert_eq!(gate.completion().is_complete(), Ok(false));
        assert_eq!(outcomes.try_recv(), Err(mpsc::TryRecvError::Empty));
        gate.open();
        gate.completions.watcher().flush();
        assert_eq!(outcomes.iter().collect::<Vec<_>>(), [Ok(())]);
    }

    fn a_finishing_step_that_panics_strands_no_other_ticket(rig) {
        let gate = Gate::closed(rig);
        drop(Ticket::<()>::new([gate.completion()], |_| panic!("on purpose")));
        gate.open();
        gate.completions.watcher().flush();
        let next = Gate::closed(rig);
        let mut ticket = next.ticket().with_watcher(gate.completions.watcher());
        assert_eq!(block_on(ticket.timeout(BRIEFLY)), Err(Error::Timeout(BRIEFLY)));
    }

    fn a_busy_slot_is_never_lent_to_another_stream(rig) {
        let others: Vec<_> = (0..3).map(|_| rig.device().stream().unwrap()).collect();
        let gate = Gate::closed(rig);
        let held = gate.completion();
        others.iter().for_each(|other| gate.completions.after(other).unwrap().wait().unwrap());
        assert_eq!(held.is_complete(), Ok(false));
    }
}

#[test]
fn a_device_fault_ends_every_way_of_waiting_with_the_error() {
    for wait in every_way() {
        let rig = Rig::simulated(0);
        let gate = Gate::closed(&rig);
        let [healthy, doomed] = rig.devices() else { unreachable!() };
        assert_eq!(gate.stream.device(), healthy);
        let lost = Completions::new(doomed).unwrap().after(&doomed.stream().unwrap()).unwrap();
        rig.simulator().unwrap().lose(doomed);
        let ticket = Ticket::new([gate.completion(), lost], |outcome| outcome);
        assert_eq!(wait(ticket).unwrap_err().kind(), ErrorKind::DeviceLost);
    }
}

/// A fault can spoil every context of its process, so it happens in a child.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_kernel_that_faults_ends_every_way_of_waiting_with_the_error() {
    const CHILD: &str = "MEMRA_TEST_FAULT";
    if std::env::var_os(CHILD).is_none() {
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "gpu_a_kernel_that_faults"])
            .env(CHILD, "1")
            .output();
        let said = String::from_utf8(child.unwrap().stdout).unwrap();
        return assert!(said.contains(" 1 passed"), "{said}");
    }
    let rig = Rig::gpu();
    let fault = kernel(rig.device(), c"fault");
    let gate = Gate::closed(&rig);
    launch(&gate.stream, &fault, [0; 4]);
    let (awaited, tickets) = (gate.ticket(), every_way().map(|wait| (wait, gate.ticket())));
    let mut executor = Executor::new();
    executor.spawn(awaited);
    executor.spawn(async {
        gate.open();
        Ok(())
    });
    assert_eq!(executor.last().unwrap().unwrap_err().kind(), ErrorKind::DeviceLost);
    for (wait, ticket) in tickets {
        assert_eq!(wait(ticket).unwrap_err().kind(), ErrorKind::DeviceLost);
    }
}

#[test]
fn a_failure_while_queuing_leaves_later_completions_right() {
    for skip in 0..2 {
        let rig = Rig::simulated(0);
        let (stream, completions) =
            (rig.device().stream().unwrap(), Completions::new(rig.device()).unwrap());
        let memory = Arc::new(HostMemory::new(rig.device(), 1).unwrap());
        rig.simulator().unwrap().fail_call(skip);
        assert_eq!(completions.after(&stream).unwrap_err().kind(), ErrorKind::TryLater);
        assert_eq!(fill(&memory, 0, &stream, &completions).wait(), Ok(1));
    }
}

fn outlives_its_callers_handles(device: Device) {
    let memory = Arc::new(HostMemory::new(&device, 1).unwrap());
    let ticket = fill(&memory, 0, &device.stream().unwrap(), &Completions::new(&device).unwrap());
    drop((device, memory));
    assert_eq!(block_on(ticket), Ok(1));
}

#[test]
fn a_ticket_outlives_the_callers_context() {
    outlives_its_callers_handles(Rig::simulated(0).device().clone());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_ticket_outlives_the_callers_context() {
    outlives_its_callers_handles(Device::cuda_isolated(0).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_watcher_leaves_a_graph_capture_intact() {
    let rig = Rig::gpu();
    let (capturing, memory) = (rig.device().stream().unwrap(), rig.device().alloc(1).unwrap());
    let (own, freed) =
        (Completions::new(rig.device()).unwrap(), rig.device().alloc(1 << 22).unwrap());
    let gate = Gate::closed(&rig);
    let watcher = own.watcher().clone();
    // The watcher ends up with the last handle on a pinned page and on device memory.
    drop(Ticket::<_>::new([own.after(&gate.stream).unwrap()], |_| Ok(freed)));
    drop(own);
    let graph = capturing.capture(|| {
        unsafe { capturing.fill(memory.address(), 1, 1)? };
        assert!(matches!(
            gate.completions.after(&capturing),
            Err(Error::Device(memra_core::Error::Capturing { .. }))
        ));
        std::thread::sleep(BRIEFLY);
        gate.open();
        watcher.flush();
        unsafe { capturing.fill(memory.address(), 2, 1) }
    });
    graph.unwrap();
}
