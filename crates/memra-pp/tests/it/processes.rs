//! Boundaries over a loopback socket, to a thread or to a child process.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use memra_core::Device;
use memra_core::testing::{Fault, Simulator};
use memra_pp::{Config, Error, Route, Stage};

use crate::{Pair, pattern, read, small, stage, uploaded, whole};

const LENS: [usize; 6] = [100, 0, 5000, (5 << 20) + 1, 16 << 10, 3];

fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

fn over_a_socket(from: &Device, to: &Device, config: &Config) -> Pair {
    let (from, to, (near, far)) = (stage(from), stage(to), sockets());
    let (sender, receiver) = std::thread::scope(|scope| {
        let sender = scope.spawn(|| from.connect_sender(near, config).unwrap());
        let receiver = to.connect_receiver(far, config).unwrap();
        (sender.join().unwrap(), receiver)
    });
    Pair { from, to, sender, receiver, sources: Vec::new() }
}

#[test]
fn payloads_cross_with_back_pressure_and_outlive_their_sender() {
    let mut pair =
        over_a_socket(&Simulator::new(0).device(), &Simulator::new(1).device(), &small());
    LENS.into_iter().for_each(|len| pair.assert_passes(len as u64, len));
    pair.send(&[1]).and(pair.send(&[2])).unwrap();
    assert!(matches!(pair.sender.try_send(&whole(&pair.sources[0])), Err(Error::Full { .. })));
    drop(pair.sender);
    for expected in [[1], [2]] {
        assert_eq!(read(&pair.receiver.recv().unwrap().verified().unwrap(), &pair.to), expected);
    }
    assert!(matches!(pair.receiver.recv(), Err(Error::Disconnected)));
}

#[test]
fn a_sender_gets_slots_back_from_verdicts_that_nobody_has_collected() {
    let mut pair = over_a_socket(&Device::cpu(), &Simulator::new(0).device(), &small().slots(1));
    let hop = |seed| {
        pair.send(&pattern(seed, 100)).unwrap();
        pair.receiver.recv().unwrap().provisional().1
    };
    [1, 2, 3].map(hop).into_iter().for_each(|verdict| verdict.wait().unwrap());
}

#[test]
fn a_payload_spoiled_between_processes_is_sent_again() {
    for fault in [Fault::Garble, Fault::Drop] {
        let simulator = Simulator::new(0);
        let mut pair = over_a_socket(&Device::cpu(), &simulator.device(), &small().slots(1));
        pair.assert_passes(1, 5000);
        simulator.corrupt_copy(0, fault);
        pair.assert_passes(2, 5000);
        assert_eq!((pair.receiver.stats().failures, pair.sender.stats().resends), (1, 1));
        pair.assert_passes(3, 5000);
    }
}

#[test]
fn a_payload_that_cannot_be_sent_again_is_not_skipped() {
    let simulator = Simulator::new(0);
    let mut pair = over_a_socket(&Device::cpu(), &simulator.device(), &small());
    simulator.corrupt_copy(0, Fault::Garble);
    pair.send(&[1]).and(pair.send(&[2])).unwrap();
    drop(pair.sender);
    assert!(matches!(pair.receiver.recv().unwrap().verified(), Err(Error::Disconnected)));
    assert!(matches!(pair.receiver.recv(), Err(Error::Corrupt { hop: 0 })));
    pair.receiver.discard(0).unwrap();
    assert_eq!(read(&pair.receiver.recv().unwrap().verified().unwrap(), &pair.to), [2]);
}

#[test]
fn a_silent_foreign_or_mismatched_peer_is_an_error() {
    let (stage, hasty) = (stage(&Device::cpu()), small().timeout(Duration::from_millis(20)));
    let (near, _silent) = sockets();
    assert!(matches!(stage.connect_sender(near, &hasty), Err(Error::Timeout { .. })));

    let (near, mut foreign) = sockets();
    foreign.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert!(matches!(stage.connect_receiver(near, &small()), Err(Error::Connection(_))));

    let (near, far) = sockets();
    std::thread::scope(|scope| {
        scope.spawn(|| stage.connect_sender(near, &small().slots(3)).unwrap_err());
        let refused = stage.connect_receiver(far, &small()).unwrap_err().to_string();
        assert!(refused.ends_with("it has 3 slots, and this end has 2"), "{refused}");
    });
}

const PART: &str = "MEMRA_TEST_PART";

/// A process that plays one part of `test`. It is killed on drop.
struct Player(Child);

impl Player {
    fn start(test: &str, part: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            "--include-ignored",
            "--nocapture",
            "--exact",
            &format!("processes::{test}"),
        ]);
        // NCCL refuses two ranks on one card unless they seem to be on different hosts.
        command.env("NCCL_HOSTID", part).env("NCCL_SOCKET_IFNAME", "lo").env(PART, part);
        if test.contains("nccl") {
            command.env("LD_LIBRARY_PATH", library_path());
        }
        if test.contains("blocking") {
            command.env("NCCL_COMM_BLOCKING", "1");
        }
        if test.contains("in_launch_order") {
            command.env("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
        }
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }
}

/// The library path, then the folder of NCCL's Python package if that is installed.
fn library_path() -> String {
    let ask = "import nvidia.nccl as n; print(list(n.__path__)[0] + '/lib', end='')";
    let wheel = Command::new("python3").args(["-c", ask]).output().map(|said| said.stdout);
    let wheel = String::from_utf8(wheel.unwrap_or_default()).unwrap();
    let folders = [std::env::var("LD_LIBRARY_PATH").unwrap_or_default(), wheel];
    folders.into_iter().filter(|folder| !folder.is_empty()).collect::<Vec<_>>().join(":")
}

impl Drop for Player {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The survivor starts a victim, trades payloads with it both ways, and kills it in mid-stream.
fn survive_a_killed_peer(test: &str, device: fn(usize) -> Device, route: Route) {
    let config = small().timeout(Duration::from_secs(60));
    match std::env::var(PART).as_deref() {
        Err(_) => assert!(Player::start(test, "survivor").0.wait().unwrap().success()),
        Ok("survivor") => survivor(test, &stage(&device(0)), &config, route),
        Ok(address) => victim(address, &stage(&device(1)), &config),
    }
}

/// Sends back whatever it gets.
fn victim(address: &str, stage: &Stage, config: &Config) {
    let socket = || TcpStream::connect(address).unwrap();
    let mut receiver = stage.connect_receiver(socket(), config).unwrap();
    let mut sender = stage.connect_sender(socket(), config).unwrap();
    while let Ok(arrival) = receiver.recv() {
        sender.send(&arrival.verified().unwrap().view()).unwrap();
    }
}

fn survivor(test: &str, stage: &Stage, config: &Config, route: Route) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let victim = Player::start(test, &listener.local_addr().unwrap().to_string());
    let sender = stage.connect_sender(listener.accept().unwrap().0, config).unwrap();
    let receiver = stage.connect_receiver(listener.accept().unwrap().0, config).unwrap();
    let (from, to) = (stage.clone(), stage.clone());
    let mut pair = Pair { from, to, sender, receiver, sources: Vec::new() };
    LENS.into_iter().for_each(|len| pair.assert_passes(len as u64, len));
    if stage.device().is_cuda() {
        let (capturing, memory) =
            (stage.device().stream().unwrap(), stage.device().alloc(1).unwrap());
        let graph = capturing.capture(|| {
            pair.sender.send(&whole(&pair.sources[0]))?;
            pair.receiver.recv()?.verified()?;
            unsafe { capturing.fill(memory.address(), 0, 1) }.map_err(Error::from)
        });
        graph.expect("the boundary's threads leave a capture intact");
    }
    let stats = pair.receiver.stats();
    assert_eq!((stats.route, stats.failures), (route, 0));

    // Large enough to be in flight at the kill.
    let contents = pattern(9, 64 << 20);
    let large = uploaded(stage, &contents);
    (0..2).for_each(|_| _ = pair.sender.send(&whole(&large)).unwrap());
    std::thread::sleep(Duration::from_millis(10));
    drop(victim);
    let mut echoes =
        std::iter::repeat_with(|| pair.receive().map(|echo| assert!(echo == contents)));
    let ended = echoes.find_map(Result::err).unwrap();
    assert!(matches!(ended, Error::Disconnected | Error::Nccl(_)), "{ended}");
    let refused = (0..3).find_map(|_| pair.sender.send(&whole(&large)).err()).unwrap();
    assert!(matches!(refused, Error::Disconnected | Error::Nccl(_)), "{refused}");
    drop(pair);
    Pair::new(stage.device(), stage.device(), config).assert_passes(1, 100);
}

#[test]
fn a_process_survives_its_peer_being_killed() {
    survive_a_killed_peer(
        "a_process_survives_its_peer_being_killed",
        |_| Device::cpu(),
        Route::Host,
    );
}

#[test]
#[ignore = "needs a GPU, and NCCL"]
fn gpu_nccl_survives_a_killed_peer() {
    survive_a_killed_peer(
        "gpu_nccl_survives_a_killed_peer",
        |_| Device::cuda(0).unwrap(),
        Route::Nccl,
    );
}

#[test]
#[ignore = "needs two GPUs, and NCCL"]
fn gpu_two_cards_nccl_survives_a_killed_peer() {
    let card = |ordinal| Device::cuda(ordinal).unwrap();
    survive_a_killed_peer("gpu_two_cards_nccl_survives_a_killed_peer", card, Route::Nccl);
}

/// Two processes, each a middle stage of a ring, send to each other at the same moments.
fn cross_both_ways_at_once(test: &str, device: fn() -> Device, route: Route) {
    const PAYLOADS: u64 = 20;
    const BYTES: usize = 8 << 20;
    let Ok(part) = std::env::var(PART) else {
        return assert!(Player::start(test, "first").0.wait().unwrap().success());
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let second = (part == "first").then(|| Player::start(test, &address));
    let (stage, config) = (stage(&device()), small());
    // Both ends connect from one thread, which is gone before they are used.
    let connect = || {
        if part == "first" {
            let sender = stage.connect_sender(listener.accept().unwrap().0, &config);
            (sender, stage.connect_receiver(listener.accept().unwrap().0, &config))
        } else {
            let receiver = stage.connect_receiver(TcpStream::connect(&part).unwrap(), &config);
            (stage.connect_sender(TcpStream::connect(&part).unwrap(), &config), receiver)
        }
    };
    let (sender, receiver) = std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
    let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
    let sources: Vec<_> = (0..PAYLOADS).map(|hop| uploaded(&stage, &pattern(hop, BYTES))).collect();
    for (hop, source) in (0..).zip(&sources) {
        sender.send(&whole(source)).unwrap();
        let payload = receiver.recv().unwrap().verified().unwrap();
        assert!(read(&payload, &stage) == pattern(hop, BYTES));
    }
    assert_eq!((receiver.stats().route, receiver.stats().failures), (route, 0));
    drop(sender);
    assert!(matches!(receiver.recv(), Err(Error::Disconnected)));
    second.into_iter().for_each(|mut second| assert!(second.0.wait().unwrap().success()));
}

#[test]
fn payloads_cross_both_ways_at_once() {
    cross_both_ways_at_once("payloads_cross_both_ways_at_once", Device::cpu, Route::Host);
}

fn first_gpu() -> Device {
    Device::cuda(0).unwrap()
}

/// From 2.26 on, NCCL can run a card's kernels strictly in the order of their launches, which turns
/// two stages that launch in different orders into a certain deadlock.
#[test]
#[ignore = "needs a GPU, and NCCL"]
fn gpu_nccl_crosses_both_ways_in_launch_order() {
    cross_both_ways_at_once("gpu_nccl_crosses_both_ways_in_launch_order", first_gpu, Route::Nccl);
}

#[test]
#[ignore = "needs a GPU, and NCCL"]
fn gpu_nccl_crosses_both_ways_when_blocking() {
    cross_both_ways_at_once("gpu_nccl_crosses_both_ways_when_blocking", first_gpu, Route::Nccl);
}

#[test]
#[ignore = "needs a GPU, and NCCL"]
fn gpu_nccl_gives_up_on_a_silent_peer_when_blocking() {
    if std::env::var(PART).is_err() {
        let mut alone = Player::start("gpu_nccl_gives_up_on_a_silent_peer_when_blocking", "alone");
        return assert!(alone.0.wait().unwrap().success());
    }
    // A receiver of two slots that offers NCCL, and then never joins the communicator.
    let (near, mut silent) = sockets();
    let greeting = [u64::from_le_bytes(*b"memrapp1"), 1, 2, 1, 0];
    silent.write_all(greeting.map(u64::to_le_bytes).as_flattened()).unwrap();
    let config = small().timeout(Duration::from_secs(5));
    let outcome = stage(&first_gpu()).connect_sender(near, &config);
    assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
}
