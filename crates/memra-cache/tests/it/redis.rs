//! Real servers, started on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use memra_cache::{Layout, LoadStatus, Plane, RedisStore, RemoteStore};
use memra_core::{DType, Device};

use crate::engine::{Engine, and_next, assert_idle, dense, text};
use crate::remote::{from_remote, is_shared, machine, wide};

pub(crate) struct Server {
    process: Child,
    port: String,
    folder: tempfile::TempDir,
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    assert!((0..600).any(|_| holds() || (std::thread::sleep(Duration::from_millis(50)), false).1));
}

impl Server {
    pub(crate) fn start(flags: &[&str]) -> Self {
        Self::start_on(free_port(), flags)
    }

    fn start_on(port: String, flags: &[&str]) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("redis-server"));
        let command =
            command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]).args(flags);
        let process =
            command.current_dir(folder.path()).stdout(Stdio::null()).spawn().expect("redis-server");
        eventually(|| TcpStream::connect(format!("127.0.0.1:{port}")).is_ok());
        Self { process, port, folder }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn store(&self) -> RedisStore {
        RedisStore::new(&self.url()).unwrap()
    }

    fn say(&self, words: &[&str]) -> String {
        let output = Command::new("redis-cli")
            .args(["-h", "127.0.0.1", "-p", &self.port])
            .args(words)
            .current_dir(self.folder.path())
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
#[ignore = "needs redis-server"]
fn one_server_with_the_least_limits_shares_and_expires() {
    let server =
        Server::start(&["--proto-max-bulk-len", "1mb", "--client-query-buffer-limit", "1mb"]);
    is_shared(|| server.store().with_expiry(Duration::from_secs(500)));
    let key = server.say(&["randomkey"]);
    assert!((1..=500).contains(&server.say(&["ttl", key.trim()]).trim().parse::<i64>().unwrap()));
    gives_up_on_a_stall(&server.store(), std::slice::from_ref(&server));
}

/// Waiting out the deadline once for each reply would take 200 seconds.
fn gives_up_on_a_stall(store: &RedisStore, servers: &[Server]) {
    let within = |milliseconds| Instant::now() + Duration::from_millis(milliseconds);
    store.touch(&["key"], within(20_000)).unwrap();
    // The servers still answer a ping, and stall only once the batch is under way.
    servers.iter().for_each(|server| _ = server.say(&["client", "pause", "600000", "write"]));
    let limit = within(60_000);
    assert!(store.touch(&["key"; 1000], within(200)).is_err() && Instant::now() < limit);
}

fn soon() -> Instant {
    Instant::now() + Duration::from_secs(20)
}

#[test]
#[ignore = "needs redis-server"]
fn a_connection_that_the_server_closed_while_idle_costs_nothing() {
    let (server, layout) = (Server::start(&[]), dense(&Device::cpu()));
    let ((cache, scope), mut engine) = (machine(&layout, server.store()), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 12));
    cache.flush().unwrap();
    assert_ne!(server.say(&["client", "kill", "type", "normal"]).trim(), "0");
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 12)), 12);
    assert_eq!(cache.stats().remote.errors, 0);
}

#[test]
fn a_server_that_never_answers_the_tls_handshake_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = RedisStore::new(&format!("rediss://{}", silent.local_addr().unwrap())).unwrap();
    let error = store.touch(&["key"], Instant::now() + Duration::from_secs(1)).unwrap_err();
    assert!(error.to_string().contains("in time"), "{error}");
}

#[test]
#[ignore = "needs redis-server"]
fn a_silent_server_leaves_time_for_the_next() {
    let (silent, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), Server::start(&[]));
    let urls = format!("redis://{} {}", silent.local_addr().unwrap(), server.url());
    let deadline = Instant::now() + Duration::from_secs(6);
    assert_eq!(RedisStore::new(&urls).unwrap().touch(&["key"], deadline), Ok(vec![false]));
}

#[test]
#[ignore = "needs redis-server"]
fn of_a_primary_and_its_replica_whichever_takes_writes_is_used() {
    let [first, second] = [(); 2].map(|()| Server::start(&["--repl-diskless-sync-delay", "0"]));
    let store = RedisStore::new(&format!("{} {}", first.url(), second.url())).unwrap();
    store.put(&[("key", b"value")], soon()).unwrap();
    for (primary, replica) in [(&first, &second), (&second, &first), (&first, &second)] {
        primary.say(&["replicaof", "no", "one"]);
        replica.say(&["replicaof", "127.0.0.1", &primary.port]);
        eventually(|| replica.say(&["info", "replication"]).contains("master_link_status:up"));
        assert_eq!(store.get(&["key"], soon()), Ok(vec![Some(b"value".to_vec())]));
    }
}

/// The first three nodes share the slots.
fn cluster<const N: usize>(flags: &[&str]) -> [Server; N] {
    let buses = [(); N].map(|()| free_port());
    let nodes = buses.each_ref().map(|bus| {
        Server::start(&[&["--cluster-enabled", "yes", "--cluster-port", bus], flags].concat())
    });
    for (node, [first, last]) in
        nodes.iter().zip([["0", "5000"], ["5001", "11000"], ["11001", "16383"]])
    {
        node.say(&["cluster", "addslotsrange", first, last]);
    }
    for node in &nodes {
        node.say(&["cluster", "meet", "127.0.0.1", &nodes[0].port, &buses[0]]);
    }
    let whole = |info: String| {
        info.contains("cluster_state:ok") && info.contains(&format!("cluster_known_nodes:{N}"))
    };
    eventually(|| nodes.iter().all(|node| whole(node.say(&["cluster", "info"]))));
    nodes
}

/// Its nodes name only their ports, and its user has only the documented rights.
#[test]
#[ignore = "needs redis-server"]
fn a_cluster_is_followed_through_a_failover() {
    let flags = "--cluster-preferred-endpoint-type unknown-endpoint --repl-diskless-sync-delay 0 \
        --user memra on >secret ~memra:* +getex +set +pexpire +ping +asking +cluster|slots +info +config|get";
    let [first, second, third, replica] = cluster(&flags.split(' ').collect::<Vec<_>>());
    let first_id = first.say(&["cluster", "myid"]);
    eventually(|| replica.say(&["cluster", "replicate", first_id.trim()]).trim() == "OK");
    let urls = format!("{} {}", first.url(), second.url()).replace("//", "//memra:secret@");
    let layout = dense(&Device::cpu());
    let (cache, scope) = machine(&layout, RedisStore::new(&urls).unwrap());
    let mut engine = Engine::new(&layout);
    engine.store(&cache, &scope, &text(1, 200));
    cache.flush().unwrap();
    eventually(|| replica.say(&["dbsize"]) == first.say(&["dbsize"]));

    drop(first);
    replica.say(&["cluster", "failover", "takeover"]);
    eventually(|| {
        [&second, &third].iter().all(|node| node.say(&["get", "b"]).contains(&replica.port))
    });
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 200)), 200);
    assert_eq!(cache.stats().remote.errors, 0);
    assert!([second, third, replica].iter().all(|node| node.say(&["acl", "log"]).trim() == ""));
}

#[test]
#[ignore = "needs redis-server"]
fn a_cluster_of_three_shares() {
    let nodes = cluster(&[]);
    is_shared(|| nodes[1].store());
    assert!(nodes.iter().all(|node| node.say(&["dbsize"]).trim() != "0"));
    follows_a_slot_that_moves(&nodes);
    gives_up_on_a_stall(&nodes[1].store(), &nodes);
}

/// `bar` is in slot 5061, which passes from the second node to the third.
fn follows_a_slot_that_moves(nodes: &[Server; 3]) {
    let (store, [_, from, to]) = (nodes[0].store(), nodes);
    let [from_id, to_id] = [from, to].map(|node| node.say(&["cluster", "myid"]).trim().to_owned());
    let deadline = Instant::now() + Duration::from_secs(60);
    let read = || store.get(&["bar", "absent", "bar"], deadline).unwrap();
    let twice = |value: &[u8]| [Some(value.to_vec()), None, Some(value.to_vec())];
    assert_eq!(read(), [None, None, None]);
    from.say(&["flushall"]);
    to.say(&["cluster", "setslot", "5061", "importing", &from_id]);
    from.say(&["cluster", "setslot", "5061", "migrating", &to_id]);
    store.put(&[("bar", b"on the way")], deadline).unwrap();
    assert_eq!(to.say(&["cluster", "countkeysinslot", "5061"]).trim(), "1");
    assert_eq!(read(), twice(b"on the way"));
    nodes
        .iter()
        .rev()
        .for_each(|node| _ = node.say(&["cluster", "setslot", "5061", "node", &to_id]));
    assert_eq!(read(), twice(b"on the way"));

    // Once it has the new map, no node is asked for another's key.
    nodes.iter().for_each(|node| _ = node.say(&["config", "resetstat"]));
    assert_eq!(read(), twice(b"on the way"));
    assert!(nodes.iter().all(|node| !node.say(&["info", "errorstats"]).contains("MOVED")));
}

#[test]
#[ignore = "needs redis-server and openssl"]
fn tls_and_passwords_work_and_a_wrong_password_is_never_repeated() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let [key, certificate] =
        ["key", "certificate"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl")
            .args(request.split(' '))
            .args(["-keyout", &key, "-out", &certificate])
            .output()
            .unwrap()
            .status
            .success()
    );
    let tls = [
        "--tls-port",
        &port,
        "--tls-key-file",
        &key,
        "--tls-cert-file",
        &certificate,
        "--tls-auth-clients",
        "no",
    ];
    let _server = Server::start(&[&tls[..], &["--requirepass", "hunter2"]].concat());
    let untrusting = |password: &str| {
        RedisStore::new(&format!("rediss://:{password}@127.0.0.1:{port}")).unwrap()
    };
    let store = |password: &str| {
        untrusting(password).with_root_certificate(std::fs::read(&certificate).unwrap())
    };
    is_shared(|| store("hunter2"));
    for (store, cause) in [(store("hunter3"), "WRONGPASS"), (untrusting("hunter2"), "certificate")]
    {
        let error = machine(&dense(&Device::cpu()), store).0.purge("a").unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter"), "{error}");
    }
}

#[test]
fn a_url_that_is_refused_is_not_repeated() {
    assert!(
        !format!("{:?}", RedisStore::new("http://:hunter2@127.0.0.1").unwrap_err())
            .contains("hunter")
    );
}

#[test]
#[ignore = "needs redis-server"]
fn a_server_killed_mid_restore_or_full_is_a_miss_and_the_tier_comes_back() {
    let (mut server, tokens) = (Server::start(&[]), text(1, 240));
    let ((cache, scope), mut engine) = (machine(&wide(), server.store()), Engine::new(&wide()));
    for delay in [0, 2, 8] {
        engine.store(&cache, &scope, &tokens);
        eventually(|| cache.flush().is_ok());
        assert_eq!(from_remote(&mut engine, (&cache, &scope), &tokens), 240);
        cache.clear();
        let (prefetch, port) = (
            cache.prefetch(&scope, &and_next(&tokens), Duration::from_secs(20)).unwrap(),
            server.port.clone(),
        );
        std::thread::sleep(Duration::from_millis(delay));
        drop(server);
        engine.hit(&cache, &scope, &tokens);
        prefetch.wait();
        assert_eq!(from_remote(&mut engine, (&cache, &scope), &tokens), 0);
        server = Server::start_on(port, &[]);
    }
    server.say(&["config", "set", "maxmemory", "4mb"]);
    let errors = cache.stats().remote.errors;
    engine.store(&cache, &scope, &tokens);
    assert!(cache.flush().is_err() && cache.stats().remote.errors > errors && errors > 0);
    assert!(from_remote(&mut engine, (&cache, &scope), &tokens) < 240);
    assert_idle(&cache);
}

fn commands(server: &Server) -> u64 {
    let info = server.say(&["info", "stats"]);
    info.lines()
        .find_map(|line| line.strip_prefix("total_commands_processed:"))
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs redis-server"]
fn a_full_server_gives_up_the_ends_of_prompts() {
    let server = Server::start(&[
        "--maxmemory-policy",
        "volatile-ttl",
        "--maxmemory-samples",
        "32",
        "--maxmemory",
        "12mb",
    ]);
    let layout = Layout::new(4, [Plane::rows("k", &Device::cpu(), DType::U8, 4000)]).unwrap();
    let ((cache, scope), mut engine) = (machine(&layout, server.store()), Engine::new(&layout));
    for name in 0..26 {
        (1..=4).for_each(|part| {
            _ = (engine.store(&cache, &scope, &text(name, 64 * part)), cache.settle())
        });
    }
    let held = server.say(&["keys", "*:0"]).lines().count();
    server.say(&["config", "set", "maxmemory", "0"]);
    let hit: usize =
        (0..26).map(|name| from_remote(&mut engine, (&cache, &scope), &text(name, 256)) / 4).sum();
    assert!(held < 26 * 32 && hit * 100 >= held * 85, "{hit} of {held}");
}

#[test]
#[ignore = "needs redis-server"]
fn a_server_that_would_lose_the_middles_of_prompts_is_reported() {
    let server = Server::start(&[]);
    let advice = |name, value| {
        server.say(&["config", "set", name, value]);
        server.store().advice(Duration::from_secs(20)).unwrap().unwrap_or_default()
    };
    assert!(advice("maxmemory", "0").contains("no `maxmemory`"));
    assert!(advice("maxmemory", "1gb").contains("`noeviction`"));
    assert!(advice("maxmemory-policy", "allkeys-lfu").contains("`allkeys-lfu`"));
    assert!(advice("maxmemory-policy", "volatile-ttl").contains("only 5 keys"));
    assert_eq!(advice("maxmemory-samples", "32"), "");
}

#[test]
#[ignore = "needs redis-server"]
fn a_long_context_that_grows_costs_commands_for_its_new_pages_alone() {
    let server = Server::start(&[]);
    let layout = Layout::new(1, [Plane::rows("k", &Device::cpu(), DType::U8, 16)]).unwrap();
    let ((cache, scope), mut engine) = (machine(&layout, server.store()), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 200));
    cache.settle().unwrap();
    let before = commands(&server);
    (201..=250)
        .for_each(|tokens| _ = (engine.store(&cache, &scope, &text(1, tokens)), cache.settle()));
    // A slow run may renew the 200 pages twice.
    assert!(commands(&server) - before <= 50 * 6 + 2 * 750);
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 250)), 250);
}

#[test]
#[ignore = "needs redis-server"]
fn the_documented_rights_reach_a_database_and_read_while_writes_are_refused() {
    let rights = "--user memra on >secret ~memra:* +getex +set +pexpire +ping +get +exists +select +info +config|get";
    let (server, layout) =
        (Server::start(&rights.split(' ').collect::<Vec<_>>()), dense(&Device::cpu()));
    let store =
        RedisStore::new(&format!("{}/3", server.url().replace("//", "//memra:secret@"))).unwrap();
    let ((cache, scope), mut engine) = (machine(&layout, store), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 12));
    cache.flush().unwrap();
    server.say(&["config", "set", "min-replicas-to-write", "1"]);
    assert_eq!(
        [1, 2].map(|name| from_remote(&mut engine, (&cache, &scope), &text(name, 12))),
        [12, 0]
    );
    assert_eq!(from_remote(&mut engine, (&cache, &scope.tenant("new")), &text(1, 12)), 0);
    assert_eq!((cache.stats().remote.errors, server.say(&["acl", "log"]).trim()), (0, ""));
    engine.store(&cache, &scope, &text(2, 12));
    assert!(cache.flush().is_err() && cache.stats().remote.skipped.failed == 3);
}

#[test]
#[ignore = "needs redis-server"]
fn the_rights_of_the_first_release_are_still_enough() {
    let server = Server::start(
        &"--user memra on >secret ~memra:* +getex +set +pexpire +ping"
            .split(' ')
            .collect::<Vec<_>>(),
    );
    is_shared(|| RedisStore::new(&server.url().replace("//", "//memra:secret@")).unwrap());
}

#[test]
#[ignore = "needs redis-server"]
fn a_paused_server_is_a_quick_miss_and_serves_as_soon_as_it_resumes() {
    let (server, layout) = (Server::start(&[]), dense(&Device::cpu()));
    let ((cache, scope), mut engine) = (machine(&layout, server.store()), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 12));
    cache.flush().unwrap();
    cache.clear();
    let signal = |name: &str| {
        Command::new("kill").args([name, &server.process.id().to_string()]).status().unwrap()
    };
    let prefetch = |timeout| cache.prefetch(&scope, &text(1, 13), timeout).unwrap();
    signal("-STOP");
    prefetch(Duration::from_millis(100)).wait();
    eventually(|| prefetch(Duration::from_secs(3600)).status() == LoadStatus::GaveUp);
    engine.store(&cache, &scope, &text(2, 12));
    cache.settle().unwrap();
    signal("-CONT");
    cache.flush().unwrap();
    assert_eq!(
        [1, 2].map(|name| from_remote(&mut engine, (&cache, &scope), &text(name, 12))),
        [12, 12]
    );
}

#[test]
#[ignore = "needs redis-server and openssl"]
fn a_cluster_that_asks_for_a_certificate_and_has_one_for_a_host_name_works() {
    let folder = tempfile::tempdir().unwrap();
    let [key, certificate] =
        ["key", "certificate"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    let made = Command::new("openssl")
        .args(request.split(' '))
        .args(["-keyout", &key, "-out", &certificate])
        .output();
    assert!(made.unwrap().status.success());
    let nodes: [_; 3] = cluster(&[
        "--tls-key-file",
        &key,
        "--tls-cert-file",
        &certificate,
        "--tls-ca-cert-file",
        &certificate,
    ]);
    let ports = nodes.each_ref().map(|node| {
        let port = free_port();
        assert_eq!(
            node.say(&[
                "config",
                "set",
                "tls-port",
                &port,
                "tls-cluster",
                "yes",
                "cluster-announce-tls-port",
                &port
            ])
            .trim(),
            "OK"
        );
        port
    });
    let [key, certificate] = [key, certificate].map(|path| std::fs::read(path).unwrap());
    let anonymous = || {
        RedisStore::new(&format!("rediss://localhost:{}", ports[0]))
            .unwrap()
            .with_root_certificate(&*certificate)
    };
    let store = || anonymous().with_client_certificate(&*certificate, &*key);
    assert!(anonymous().touch(&["key"], soon()).is_err());
    // The nodes learn each other's new ports by gossip.
    eventually(|| store().touch(&["a", "b", "c"], Instant::now() + Duration::from_secs(1)).is_ok());
    is_shared(store);

    nodes.iter().for_each(|node| {
        _ = node.say(&["config", "set", "cluster-announce-hostname", "localhost"])
    });
    eventually(|| nodes[0].say(&["cluster", "slots"]).matches("localhost").count() == 3);
    is_shared(store);
}

#[test]
fn a_proxy_that_hangs_up_on_a_question_about_its_settings_is_still_used() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = RedisStore::new(&format!("redis://{}", proxy.local_addr().unwrap())).unwrap();
    let serve = move || {
        for mut client in proxy.incoming().take(2).map(Result::unwrap) {
            let mut request = [0; 256];
            while let Ok(len @ 1..) = client.read(&mut request)
                && !request[..len].windows(4).any(|word| word == b"INFO")
            {
                client.write_all(b":1\r\n").unwrap();
            }
        }
    };
    std::thread::spawn(serve);
    assert_eq!(store.touch(&["key"], soon()), Ok(vec![true]));
}
