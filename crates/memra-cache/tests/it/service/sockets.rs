//! Who may connect, and what becomes of a client that misbehaves.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use memra_cache::service::{Admin, Owner, Rank, Scheduler};
use memra_cache::{Error, Layout, Plane};
use memra_core::testing::Simulator;
use memra_core::{DType, Device};

use super::{Replica, WAIT, owner, place, two_ranks};
use crate::engine::{dense, text};

/// A greeting with no layout, no memory and no earlier connection.
const HELLO: [u8; 3] = [0; 3];

fn message(version: u32, bytes: usize, body: &[u8]) -> Vec<u8> {
    [&(bytes as u32).to_le_bytes()[..], &version.to_le_bytes(), &1u64.to_le_bytes(), body].concat()
}

fn greet(socket: &Path) -> UnixStream {
    let mut client = UnixStream::connect(socket).unwrap();
    client.set_read_timeout(Some(WAIT)).unwrap();
    let _ = client.write_all(&message(1, HELLO.len(), &HELLO));
    client
}

#[test]
fn a_bad_message_closes_only_its_own_connection() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    replica.store(&text(1, 8)).unwrap();
    for (bad, reason) in [
        (message(2, 1, &[0]), "protocol 2"),
        (message(1, 1 << 30, &[]), "over the limit"),
        (message(1, 2, &[0x7f, 0]), "malformed"),
    ] {
        let (mut client, mut answer) = (greet(&socket), Vec::new());
        client.write_all(&bad).unwrap();
        client.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains(reason), "{reason}");
        assert_eq!(replica.hit(&text(1, 8)), 8);
    }
    // Small numbers make many of these well-formed, with leases and jobs that do not exist.
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let body: Vec<_> =
            (0..24).map(|place| random.u8(..if place == 0 { 9 } else { 3 })).collect();
        let mut client = greet(&socket);
        client.write_all(&message(1, body.len(), &body)).unwrap();
        client.read_exact(&mut [0]).unwrap();
    }
    assert_eq!(replica.hit(&text(1, 8)), 8);
}

#[test]
fn a_client_that_never_reads_or_never_finishes_holds_up_nobody() {
    let (_folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let [mut deaf, mut halting] = [(); 2].map(|()| greet(&socket));
    halting.write_all(&message(1, 100, &[1, 2, 3])).unwrap();
    deaf.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let pings = message(1, 1, &[0]).repeat(10_000);
    let batches = (0..1000).take_while(|_| deaf.write_all(&pings).is_ok()).count();
    assert!(batches < 1000, "the owner keeps any number of replies");
    replica.store(&text(1, 8)).unwrap();
    assert_eq!(replica.hit(&text(1, 8)), 8);
}

#[test]
fn an_owner_holds_one_layout_and_one_socket() {
    let ((folder, socket), cpu) = (place(), Device::cpu());
    assert!(matches!(Admin::connect(&socket, Duration::ZERO), Err(Error::Io { .. })));
    let first = owner(&socket).start().unwrap();
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(owner(&socket).start().unwrap_err().to_string().contains("another owner"));

    let scheduler = Scheduler::connect(&socket, &two_ranks(&cpu), WAIT).unwrap();
    assert_eq!(scheduler.admin().layout().unwrap().unwrap().planes(), two_ranks(&cpu).planes());
    let refusal = Rank::connect(&socket, &dense(&cpu), 0, WAIT).unwrap_err().to_string();
    assert!(refusal.contains("another layout (3 planes on 2 ranks"), "{refusal}");
    assert!(matches!(
        Rank::connect(&socket, &two_ranks(&cpu), 2, WAIT),
        Err(Error::Configuration(_))
    ));
    let planes = [("k", cpu), ("v", Simulator::new(0).device())]
        .map(|(name, device)| Plane::rows(name, &device, DType::F16, 8));
    let two_devices = Scheduler::connect(&socket, &Layout::new(4, planes).unwrap(), WAIT);
    assert!(matches!(two_devices, Err(Error::Configuration(_))));
    let only_rank_1 =
        Layout::new(4, [Plane::rows("k", &Device::cpu(), DType::F16, 8).on_ranks(1..2)]).unwrap();
    assert!(
        Scheduler::connect(&socket, &only_rank_1, WAIT)
            .unwrap_err()
            .to_string()
            .contains("rank 0 has no")
    );
    drop(first);
    let tiny = Owner::builder(&socket, 4096).start().unwrap();
    let refusal = Scheduler::connect(&socket, &two_ranks(&Device::cpu()), WAIT).unwrap_err();
    assert!(refusal.to_string().contains("no room for a page"));
    drop(tiny);
    assert!(!socket.exists());

    let file = folder.path().join("notes");
    fs::write(&file, "keep").unwrap();
    assert!(
        Owner::builder(&file, 1 << 20).start().unwrap_err().to_string().contains("not a socket")
    );
    assert_eq!(fs::read(&file).unwrap(), b"keep");
    let _owner =
        owner(&socket).configure(|cache| Ok(cache.device_budget(1 << 20))).start().unwrap();
    let refusal = Scheduler::connect(&socket, &dense(&Device::cpu()), WAIT).unwrap_err();
    assert!(refusal.to_string().contains("no device tier"));
}

#[test]
#[ignore = "needs root, to act as another user"]
fn another_user_is_refused_even_if_the_socket_is_opened_to_all() {
    let (folder, socket) = place();
    let _owner = owner(&socket).start().unwrap();
    for path in [folder.path(), &socket] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    assert!(greet(&socket).read_exact(&mut [0]).is_ok());
    let (mut theirs, refusal) = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(65534)).unwrap();
        (greet(&socket), Admin::connect(&socket, WAIT).unwrap_err())
    })
    .join()
    .unwrap();
    assert!(theirs.read_exact(&mut [0]).is_err());
    assert!(refusal.to_string().contains("user 65534 cannot share a cache with user 0"));
}
