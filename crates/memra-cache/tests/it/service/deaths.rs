//! Processes that are killed, stopped or slow.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use memra_cache::service::{Admin, Job, Scheduler};
use memra_cache::{Error, Result};
use memra_core::Device;
use memra_core::testing::Simulator;
use rustix::process::Signal;

use super::{
    Process, Replica, WAIT, Worker, eventually, model, nothing_stays_leased, owner, place,
    two_ranks,
};
use crate::disk::{FOLDER, test_process};
use crate::engine::{and_next, dense, text};

const RANK: &str = "MEMRA_TEST_RANK";
const ON_GPU: &str = "MEMRA_TEST_ON_GPU";
const TOKENS: usize = 24;
/// Room for about six prompts, so that frames are reused all the time.
const SMALL_OWNER: &str = "--host 1MiB --job-timeout 1";

fn client(name: &str, folder: &Path, rank: usize, on_gpu: bool) -> Process {
    let mut command = test_process(&format!("service::deaths::{name}"), folder);
    command.env(RANK, rank.to_string()).envs(on_gpu.then_some((ON_GPU, "1")));
    Process::start(command.stdout(Stdio::null()))
}

/// Tries again if the owner is killed meanwhile.
fn connected<T>(mut connect: impl FnMut() -> Result<T>) -> T {
    std::iter::repeat_with(&mut connect).take(100).find_map(Result::ok).unwrap()
}

/// Stores and restores a dozen prompts for ever, and sends each job to the ranks as an engine would.
#[test]
#[ignore = "a process that another test kills"]
fn scheduler() {
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else { return };
    let scheduler =
        connected(|| Scheduler::connect(folder.join("socket"), &two_ranks(&Device::cpu()), WAIT));
    let (scope, to_ranks) = (scheduler.scope(model()).unwrap(), UnixDatagram::unbound().unwrap());
    to_ranks.set_nonblocking(true).unwrap();
    let (mut random, patience) =
        (fastrand::Rng::with_seed(std::process::id().into()), Duration::from_millis(50));
    let send = |job: Job, is_store: bool, name: u8| {
        let message = [&job.to_bytes()[..], &[is_store.into(), name]].concat();
        (0..2).for_each(|rank| _ = to_ranks.send_to(&message, folder.join(format!("rank{rank}"))));
    };
    loop {
        let name = random.u8(..12);
        let tokens = text(name.into(), TOKENS);
        let mut lease = scheduler.lookup(&scope, &and_next(&tokens)).unwrap();
        if let Ok((job, mut verdict)) = lease.restore(0) {
            send(job, false, name);
            verdict.wait_timeout(patience).is_err().then(|| scheduler.cancel(job));
        }
        if let Ok((Some(job), mut verdict)) = lease.store(&tokens) {
            send(job, true, name);
            verdict.wait_timeout(patience).is_err().then(|| scheduler.cancel(job));
        }
        thread::sleep(Duration::from_micros(500));
    }
}

/// Carries out the jobs that it is sent, and adds a byte to a file for each hit that it has checked.
#[test]
#[ignore = "a process that another test kills"]
fn rank() {
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else { return };
    let number: usize = std::env::var(RANK).unwrap().parse().unwrap();
    let device = std::env::var_os(ON_GPU).map_or_else(Device::cpu, |_| Device::cuda(0).unwrap());
    let mut worker =
        connected(|| Worker::connect(&folder.join("socket"), &two_ranks(&device), number));
    let path = folder.join(format!("rank{number}"));
    let _ = fs::remove_file(&path);
    let (from_scheduler, mut message) = (UnixDatagram::bind(path).unwrap(), [0; 18]);
    let mut hits = fs::File::options().append(true).open(folder.join("hits")).unwrap();
    while from_scheduler.recv(&mut message).is_ok() {
        let [job @ .., is_store, name] = message;
        let (job, tokens) = (Job::from_bytes(job), text(name.into(), TOKENS));
        if is_store == 1 {
            worker.compute(&tokens);
            let _ = worker.store(job).and_then(|copy| copy.wait());
        } else if let Ok(restored) = worker.restore(job, 0).and_then(|copy| copy.wait()) {
            assert!(!restored.failed(), "a frame was written while it was another entry's");
            worker.check(&tokens[..restored.tokens()], 0);
            hits.write_all(&b"."[..restored.tokens().min(1)]).unwrap();
        }
    }
}

/// After each kill, a replica in this process must work again, and so must the one that was hit.
fn kill_at_random(kills: u32, on_gpu: bool) {
    let (folder, socket) = place();
    let hits = fs::File::create(folder.path().join("hits")).unwrap();
    let start = |role| match role {
        0 | 1 => client("rank", folder.path(), role, on_gpu),
        2 => client("scheduler", folder.path(), 0, false),
        _ => Process::serve(&socket, SMALL_OWNER),
    };
    let (mut processes, mut random) = ([0, 1, 2, 3].map(start), fastrand::Rng::with_seed(7));
    let mut survivor = Replica::connect(&socket, &two_ranks(&Device::cpu()));
    for kill in 0..kills {
        survivor.recover(&text(100 + kill, TOKENS));
        let before = hits.metadata().unwrap().len();
        eventually("the other replica has hits again", || {
            assert!(processes.iter_mut().all(|process| process.0.try_wait().unwrap().is_none()));
            hits.metadata().unwrap().len() > before + 2
        });
        thread::sleep(Duration::from_micros(random.u64(..5000)));
        assert_eq!(
            survivor.scheduler.admin().stats().map_or(0, |stats| stats.checksum_failures),
            0
        );
        let role = kill as usize % 4;
        // The owner's death would hide a leak, so first every client goes and is accounted for.
        if kill % 20 == 19 {
            processes[..3].iter_mut().for_each(|client| client.0.kill().unwrap());
            nothing_stays_leased(survivor.scheduler.admin());
            survivor.recover(&text(99, 120));
            (0..3).for_each(|role| processes[role] = start(role));
        }
        processes[role].0.kill().unwrap();
        assert_eq!(processes[role].0.wait().unwrap().signal(), Some(9));
        processes[role] = start(role);
    }
    let [first, second, scheduler, _owner] = processes;
    drop((first, second, scheduler));
    nothing_stays_leased(survivor.scheduler.admin());
    survivor.recover(&text(99, 120));
}

#[test]
fn any_process_may_be_killed_at_any_point() {
    kill_at_random(200, false);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ranks_in_two_processes_may_be_killed_at_any_point() {
    kill_at_random(8, true);
}

#[test]
#[ignore = "a process that another test stops"]
fn holder() {
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else { return };
    let replica = Replica::connect(&folder.join("socket"), &dense(&Device::cpu()));
    loop {
        let mut lease = replica.scheduler.lookup(&replica.scope, &text(1, 9)).unwrap();
        while lease.truncate(usize::MAX) > 0 {
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_stopped_client_loses_its_leases_and_reconnects_when_it_goes_on() {
    let (folder, socket) = place();
    let _owner = owner(&socket).job_timeout(Duration::from_secs(1)).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    replica.recover(&text(1, 8));
    let (holder, admin) =
        (client("holder", folder.path(), 0, false), replica.scheduler.admin().clone());
    for name in 2..4 {
        eventually("it has a lease", || {
            admin.stats().is_ok_and(|stats| stats.host.leased_bytes > 0)
        });
        holder.signal(Signal::STOP);
        replica.recover(&text(name, 8));
        nothing_stays_leased(&admin);
        holder.signal(Signal::CONT);
    }
}

#[test]
fn a_stopped_owner_gives_misses_until_it_goes_on() {
    let (_folder, socket) = place();
    let owner = Process::serve(&socket, SMALL_OWNER);
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    replica.recover(&text(1, 8));
    let (_, verdict) = replica.store_job(&text(2, 8));
    owner.signal(Signal::STOP);
    assert!(matches!(verdict.wait(), Err(Error::Disconnected)));
    let mut miss = replica.scheduler.lookup(&replica.scope, &text(1, 9)).unwrap();
    assert!(miss.tokens() == 0 && matches!(miss.store(&text(1, 9)), Err(Error::Disconnected)));
    assert!(matches!(Admin::connect(&socket, Duration::ZERO), Err(Error::Disconnected)));
    owner.signal(Signal::CONT);
    eventually("its memory is warm", || {
        replica.restore(&text(1, 8), 0).is_ok_and(|hit| hit.tokens() == 8)
    });
    replica.recover(&text(2, 8));
}

/// Starts a store on a device that halts before it writes, until the sender is dropped.
fn halted_store(socket: &Path, job: Job) -> (mpsc::Sender<()>, JoinHandle<Worker>) {
    let simulator = Simulator::new(1);
    let mut worker = Worker::connect(socket, &dense(&simulator.device()), 0).unwrap();
    worker.compute(&text(1, 64));
    simulator.drain();
    let ((go_on, halt), (has_halted, halted)) = (mpsc::channel(), mpsc::channel());
    simulator.corrupt_copies(move |_| {
        let _ = (has_halted.send(()), halt.recv());
        None
    });
    let store = thread::spawn(move || {
        assert!(worker.store(job).and_then(|copy| copy.wait()).is_err());
        worker
    });
    halted.recv().unwrap();
    (go_on, store)
}

#[test]
fn a_slow_ranks_frames_are_not_reused_until_it_has_stopped_writing() {
    for loses_its_connection in [false, true] {
        let (_folder, socket) = place();
        let owner = Process::serve(&socket, "--host 8KiB --job-timeout 2");
        let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
        let (job, verdict) = replica.store_job(&text(1, 64));
        let (go_on, store) = halted_store(&socket, job);
        if loses_its_connection {
            owner.signal(Signal::STOP);
            thread::sleep(Duration::from_secs(4));
            owner.signal(Signal::CONT);
        }
        assert!(verdict.wait().is_err());

        // The tier has 32 pages, and the slow rank may still write 16 of them.
        replica.recover(&text(2, 64));
        replica.store(&text(2, 128)).unwrap();
        assert_eq!(replica.hit(&text(2, 128)), 64);
        drop(go_on);
        let _alive = store.join().unwrap();
        assert_eq!(replica.hit(&text(2, 64)), 64);
        replica.recover(&text(2, 128));
        assert_eq!(replica.scheduler.admin().stats().unwrap().checksum_failures, 0);
    }
}

#[test]
#[ignore = "a process that another test kills"]
fn halted_rank() {
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else { return };
    let job = Job::from_bytes(fs::read(folder.join("job")).unwrap().try_into().unwrap());
    let (_go_on, store) = halted_store(&folder.join("socket"), job);
    fs::remove_file(folder.join("job")).unwrap();
    let _ = store.join();
}

#[test]
fn a_rank_that_is_killed_while_it_writes_gives_its_frames_back() {
    let (folder, socket) = place();
    let _owner = Process::serve(&socket, "--host 8KiB --job-timeout 5");
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let (job, verdict) = replica.store_job(&text(1, 64));
    fs::write(folder.path().join("job"), job.to_bytes()).unwrap();
    let rank = client("halted_rank", folder.path(), 0, false);
    eventually("the rank is writing", || !folder.path().join("job").exists());
    assert_eq!(replica.store(&text(2, 128)).unwrap(), 16);
    drop(rank);
    assert!(verdict.wait().is_err());
    replica.recover(&text(2, 128));
}

#[test]
fn a_stalled_store_gives_way_to_another_replica_with_the_same_prefix() {
    let ((_folder, socket), layout) = (place(), dense(&Device::cpu()));
    let _owner = owner(&socket).job_timeout(WAIT).start().unwrap();
    let [stalled, mut other] = [(); 2].map(|()| Replica::connect(&socket, &layout));
    let (_, mut unrelated) = stalled.store_job(&text(2, 8));
    let (_, verdict) = stalled.store_job(&text(1, 8));
    let mut early = stalled.scheduler.lookup(&stalled.scope, &text(1, 48)).unwrap();
    let job = early.store(&text(1, 24)).unwrap().0.unwrap();
    other.workers[0].compute(&text(1, 48));
    assert_eq!(other.workers[0].store(job).unwrap().wait().unwrap().tokens(), 0);

    thread::sleep(Duration::from_millis(1100));
    assert_eq!((other.store(&text(1, 16)).unwrap(), other.hit(&text(1, 48))), (4, 16));
    assert!(
        verdict.wait().unwrap_err().to_string().contains("taken it over")
            && unrelated.poll().is_none()
    );

    // A lease makes up for a store that was dropped or cancelled, and not for one that was purged.
    stalled.scheduler.cancel(early.store(&text(1, 48)).unwrap().0.unwrap());
    let job = early.store(&text(1, 48)).unwrap().0.unwrap();
    other.workers[0].compute(&text(1, 48));
    assert_eq!(other.workers[0].store(job).unwrap().wait().unwrap().new_entries(), 8);
    assert_eq!(other.hit(&text(1, 48)), 48);
    other.scheduler.admin().purge("").unwrap();
    assert!([(); 2].iter().all(|()| early.store(&text(1, 60)).unwrap().0.is_none()));

    let mut first = other.scheduler.lookup(&other.scope, &text(3, 8)).unwrap();
    other.scheduler.cancel(first.store(&text(3, 8)).unwrap().0.unwrap());
    assert!(first.store(&text(3, 8)).unwrap().0.is_some());
}
