//! `memra-cache serve`, and the commands that talk to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use memra_cache::Tier;
use memra_cache::service::Admin;
use memra_core::Device;
use rustix::process::Signal;
use serde_json::Value;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::{Process, Replica, WAIT, place, two_ranks};
use crate::cli::command;
use crate::engine::{dense, text};

fn ask(socket: &Path, arguments: &str) -> Output {
    command().args(arguments.split(' ')).arg("--socket").arg(socket).output().unwrap()
}

fn printed(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// Starts a server, and gives the addresses that it logs until it is serving.
fn serve(arguments: &[&str]) -> (Process, Vec<String>) {
    let mut server = Process::start(command().arg("serve").args(arguments).stderr(Stdio::piped()));
    let log = BufReader::new(server.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let addresses = log.take_while(|line| !line.contains("serving"));
    let addresses =
        addresses.map(|line| line.split_once(" are at ").expect(&line).1.to_owned()).collect();
    (server, addresses)
}

#[test]
fn a_server_is_read_from_toml_answers_its_commands_and_flushes_when_it_ends() {
    let ((folder, socket), layout) = (place(), two_ranks(&Device::cpu()));
    let config = folder.path().join("memra.toml");
    let toml = "\u{feff}socket = 'socket'\r\nhost = 1\r\ndisk = 'kv'\r\ndisk-size = '64 MiB'\r\neviction = 'lru'\r\n";
    std::fs::write(&config, toml).unwrap();
    let arguments = ["--config", config.to_str().unwrap(), "--host", "4MiB"];
    let (mut server, _) = serve(&arguments);
    assert!(printed(&ask(&socket, "status").stdout).contains("No engine"));
    let mut replica = Replica::connect(&socket, &layout);
    for tenant in ["kept", "purged"] {
        replica.scope = replica.scope.tenant(tenant);
        replica.store(&text(1, 40)).unwrap();
    }
    assert!(
        ["flush", "purge --tenant purged"].iter().all(|call| ask(&socket, call).status.success())
    );
    let status: Value = serde_json::from_slice(&ask(&socket, "status --json").stdout).unwrap();
    assert!(status["host"]["entries"] == 10 && status["disk"]["entries"] == 10, "{status}");
    assert!(printed(&ask(&socket, "status").stdout).contains("of 4 MiB used"));

    replica.store(&text(2, 200)).unwrap();
    server.signal(Signal::TERM);
    assert!(server.0.wait().unwrap().success());
    assert!(printed(&ask(&socket, "status").stderr).contains("no shared cache answers"));
    let _server = serve(&arguments);
    let mut replica = Replica::connect(&socket, &layout);
    replica.scope = replica.scope.tenant("purged");
    assert_eq!(replica.restore(&text(2, 200), 0).unwrap().tokens_from(Tier::Disk), 200);
    assert_eq!(replica.hit(&text(1, 40)), 0);
    assert!(
        !ask(&socket, "purge").status.success() && ask(&socket, "purge --all").status.success()
    );
    assert_eq!(replica.hit(&text(2, 200)), 0);
}

#[test]
fn a_flag_overrides_the_files_packing_either_way() {
    for packs in [false, true] {
        let (folder, socket) = place();
        let config = folder.path().join("memra.toml");
        std::fs::write(&config, format!("packing = {}\ndisk = 'kv'", !packs)).unwrap();
        let flags = format!(
            "--config {} --packing {packs} --host-cache 4MiB --disk-cache 8MiB --policy lru --io-timeout 2.5",
            config.display()
        );
        let _server = Process::serve(&socket, &flags);
        let mut replica = Replica::connect(&socket, &two_ranks(&Device::cpu()));
        replica.store(&text(1, 40)).unwrap();
        let stats = replica.scheduler.admin().stats().unwrap();
        assert_eq!(stats.host.used_bytes < stats.host.plain_bytes, packs);
        assert!(stats.disk.capacity_bytes > stats.host.capacity_bytes, "{stats:?}");
    }
}

#[test]
fn a_hangup_ends_a_server_cleanly_unless_it_was_told_to_ignore_that() {
    for (handling, ends) in [("--default-signal=HUP", true), ("--ignore-signal=HUP", false)] {
        let (_folder, socket) = place();
        let mut env = Command::new("env");
        env.arg(handling).arg(command().get_program());
        env.args(["serve", "--host=1MiB", "--socket"]).arg(&socket).stderr(Stdio::piped());
        let mut server = Process::start(&mut env);
        // Its log can no longer be written, as when its terminal has closed.
        drop(server.0.stderr.take());
        let admin = Admin::connect(&socket, WAIT).unwrap();
        server.signal(Signal::HUP);
        if ends {
            assert!(server.0.wait().unwrap().success());
        } else {
            std::thread::sleep(Duration::from_millis(200));
            assert!(admin.stats().is_ok());
        }
    }
}

#[test]
fn a_mistake_in_the_settings_is_named_at_once() {
    let (folder, socket) = place();
    let config = folder.path().join("memra.toml");
    for (toml, reason) in [
        ("", "--host"),
        ("hots = '1MiB'", "unknown field `hots`"),
        ("host = '1 MiBs'", "not a size"),
        ("host = '1MiB'\nremote = redis://:secret@cache", "line 2"),
        ("disk = '~/kv'", "`~` is not expanded"),
        ("host = '1MiB'\ndisk = 'memra.toml/kv'\ndisk-size = 9", "cannot create"),
        ("host = -1", "whole number"),
        ("host = '7PiB'", "cannot pin"),
        ("host = '1MiB'\ndisk = 'kv'", "--disk-size"),
        ("host = '1MiB'\nremote = 'cache:6379'", "redis://"),
        ("host = '1MiB'\njob-timeout = 0", "job timeout"),
        ("host = '1MiB'\nio-timeout = -1", "--io-timeout"),
        ("host-cache = '1MiB'\npolicy = 'optimal'", "only `plan`"),
        ("host = '1MiB'\nlabel = ['tier=1']", "tier"),
        ("host = '1MiB'\nmetrics = 'localhost'", "not a port"),
    ] {
        std::fs::write(&config, toml).unwrap();
        let output = ask(&socket, &format!("serve --config {}", config.display()));
        assert!(
            !output.status.success() && printed(&output.stderr).contains(reason),
            "{toml}: {output:?}"
        );
        assert!(!socket.exists() && !printed(&output.stderr).contains("secret"));
    }
}

#[test]
fn metrics_are_on_loopback_with_the_callers_labels() {
    let (_folder, socket) = place();
    let (_server, addresses) = serve(&[
        "--socket",
        socket.to_str().unwrap(),
        "--host",
        "1MiB",
        "--metrics",
        "0",
        "--label",
        "pod=a=\"b",
    ]);
    let address = addresses[0].trim_start_matches("http://").trim_end_matches("/metrics");
    assert!(address.starts_with("127.0.0.1:"));
    Replica::connect(&socket, &dense(&Device::cpu())).hit(&text(1, 8));
    let _silent = TcpStream::connect(address).unwrap();
    for (path, expected) in
        [("/metrics", r#"memra_cache_lookups_total{pod="a=\"b"} 1"#), ("/", "404")]
    {
        let (mut client, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        // A body is neither waited for nor given room.
        write!(client, "GET {path} HTTP/1.1\r\nContent-Length: 1000000000000000\r\n\r\n").unwrap();
        client.read_to_string(&mut response).unwrap();
        assert!(response.contains(expected), "{response}");
    }
}

#[test]
fn events_are_published_in_sequence_and_replayed() {
    let (_folder, socket) = place();
    let (_server, endpoints) = serve(&[
        &format!("--socket={}", socket.display()),
        "--host=1MiB",
        "--events=tcp://127.0.0.1:0",
        "--events-replay=tcp://127.0.0.1:0",
        "--events-topic=kv@pod@model",
    ]);
    let mut replica = Replica::connect(&socket, &dense(&Device::cpu()));
    let router = async {
        let (mut events, mut replays) = (SubSocket::new(), DealerSocket::new());
        events.connect(&endpoints[0]).await.unwrap();
        events.subscribe("kv@").await.unwrap();
        // A subscription takes effect some time after it is made.
        let mut names = 1..;
        let live = loop {
            replica.store(&text(names.next().unwrap(), 4)).unwrap();
            if let Ok(message) =
                tokio::time::timeout(Duration::from_millis(100), events.recv()).await
            {
                break message.unwrap().into_vec();
            }
        };
        replays.connect(&endpoints[1]).await.unwrap();
        let mut request = ZmqMessage::from("");
        request.push_back(vec![0; 8].into());
        replays.send(request).await.unwrap();
        let mut replayed = Vec::new();
        while let frames = replays.recv().await.unwrap().into_vec()
            && frames[2][..] != [0xff; 8]
        {
            assert_eq!(frames[2][..], (replayed.len() as u64).to_be_bytes());
            replayed.push(frames[1..].to_vec());
        }
        (live, replayed)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (live, replayed) =
        runtime.block_on(async { tokio::time::timeout(WAIT, router).await }).unwrap();
    assert!(live[0] == "kv@pod@model" && replayed.contains(&live));
    let first: Value = rmp_serde::from_slice(&replayed[0][2]).unwrap();
    assert_eq!(first[1][0]["type"], "AllBlocksCleared");
}
