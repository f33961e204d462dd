//! The remote tier, on a `redis-server` of its own on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use memra_cache::{Model, RedisStore, Tier};

use super::disk::{LARGE, SMALL, engine, holding};
use super::engine::{GIB, PAGE_TOKENS};
use super::lookups::number_prompt;
use crate::harness::{Figure, medians, seconds};

/// The cache reads over this many connections.
const CONNECTIONS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(60);

struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(flags: &[&str]) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let started = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""])
            .args(flags)
            .stdout(Stdio::null())
            .spawn();
        let server = Self {
            process: started.context("cannot start redis-server")?,
            url: format!("redis://{address}"),
        };
        let is_up = |_: &_| {
            TcpStream::connect(address)
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
                .is_ok()
        };
        (0..1000).find(is_up).context("redis-server did not start")?;
        Ok(server)
    }

    fn connect(&self) -> Result<redis::Connection> {
        Ok(redis::Client::open(&*self.url)?.get_connection()?)
    }

    fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        Ok(redis::cmd("KEYS").arg(pattern).query(&mut self.connect()?)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub(super) fn restore() -> Result<Figure> {
    let (server, mut engine) = (Server::start(&[])?, engine(LARGE, GIB)?);
    let (cache, scope) = engine.cached(holding(&engine).remote(RedisStore::new(&server.url)?))?;
    cache.flush()?;
    let keys = server.keys("*")?;
    let restore = || {
        cache.clear();
        seconds(|| {
            cache.prefetch(&scope, &engine.prompt, TIMEOUT)?.wait();
            engine.restore(&cache, &scope, Tier::Remote)
        })
    };
    // About 8 MiB to a pipeline, as ours has.
    let get = |(keys, connection): (&[String], &mut redis::Connection)| {
        keys.chunks(24).try_for_each(|keys| {
            let mut pipeline = redis::pipe();
            keys.iter()
                .fold(&mut pipeline, |pipeline, key| pipeline.get(key))
                .query::<redis::Value>(connection)
                .map(drop)
        })
    };
    let mut connections = (0..CONNECTIONS).map(|_| server.connect()).collect::<Result<Vec<_>>>()?;
    let mut get_all = || {
        std::thread::scope(|scope| {
            let shares = keys.chunks(keys.len().div_ceil(CONNECTIONS)).zip(&mut connections);
            let started: Vec<_> = shares.map(|share| scope.spawn(|| get(share))).collect();
            Ok(started
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a thread panicked"))?)
        })
    };
    let (ours, baseline) = medians(5, restore, || seconds(&mut get_all))?;
    Ok(Figure::bandwidth(GIB, ours, baseline))
}

/// The share of 100 prompts' tokens that hit on a server with room for about 40% of them, against
/// the share that it holds. The server evicts the worst of so many `samples`.
pub(super) fn full(samples: u32) -> Result<Figure> {
    const PROMPTS: u32 = 100;
    const PROMPT_BYTES: usize = 8 << 20;
    // The allocator rounds a value of 64 KiB up by a quarter.
    let room = (PROMPTS as usize * PROMPT_BYTES / 2).to_string();
    let server = Server::start(&[
        "--maxmemory",
        &room,
        "--maxmemory-policy",
        "volatile-ttl",
        "--maxmemory-samples",
        &samples.to_string(),
    ])?;
    let mut engine = engine(SMALL, PROMPT_BYTES)?;
    let cache = holding(&engine).remote(RedisStore::new(&server.url)?).build()?;
    let scope = cache.load_model(Model::new("bench").with_fingerprint("random"))?;
    for number in 0..PROMPTS {
        number_prompt(&mut engine.prompt, number);
        engine.store(&cache, &scope)?;
        cache.settle()?;
    }
    let (held, mut hit) = (server.keys("*:0")?.len() * PAGE_TOKENS, 0);
    for number in 0..PROMPTS {
        number_prompt(&mut engine.prompt, number);
        cache.clear();
        cache.prefetch(&scope, &engine.prompt, TIMEOUT)?.wait();
        hit += cache.probe(&scope, &engine.prompt)?.tokens();
    }
    let percent =
        |tokens: usize| 100.0 * tokens as f64 / (PROMPTS as usize * engine.tokens().len()) as f64;
    Ok(Figure::rate(percent(hit), percent(held), "%"))
}
