//! Real servers, started on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use memra_cache::{RedisStore, SharedStore};
use memra_core::Device;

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
    servers.iter().for_each(|server| _ = server.say(&["client", "pause", "600000"]));
    let limit = within(60_000);
    assert!(store.touch(&["key"; 1000], within(200)).is_err() && Instant::now() < limit);
}

#[test]
#[ignore = "needs redis-server"]
fn a_cluster_of_three_shares() {
    let buses = [(); 3].map(|()| free_port());
    let nodes = buses
        .each_ref()
        .map(|bus| Server::start(&["--cluster-enabled", "yes", "--cluster-port", bus]));
    for (node, [first, last]) in
        nodes.iter().zip([["0", "5000"], ["5001", "11000"], ["11001", "16383"]])
    {
        node.say(&["cluster", "addslotsrange", first, last]);
        node.say(&["cluster", "meet", "127.0.0.1", &nodes[0].port, &buses[0]]);
    }
    eventually(|| {
        nodes.iter().all(|node| node.say(&["cluster", "info"]).contains("cluster_state:ok"))
    });
    is_shared(|| nodes[1].store());
    assert!(nodes.iter().all(|node| node.say(&["dbsize"]).trim() != "0"));
    gives_up_on_a_stall(&nodes[1].store(), &nodes);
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
    for store in [store("hunter3"), untrusting("hunter2")] {
        let error = machine(&dense(&Device::cpu()), store).0.purge("a").unwrap_err();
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
        eventually(|| cache.flush().unwrap().unwritten_prompts() == 0);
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
    std::thread::sleep(Duration::from_millis(600));
    let errors = cache.stats().remote.errors;
    engine.store(&cache, &scope, &tokens);
    assert!(
        cache.flush().unwrap().unwritten_prompts() > 0
            && cache.stats().remote.errors > errors
            && errors > 0
    );
    assert!(from_remote(&mut engine, (&cache, &scope), &tokens) < 240);
    assert_idle(&cache);
}
