//! Valkey and Redis as the remote tier.

mod advice;
mod link;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use link::Link;
use parking_lot::Mutex;
use redis::{Client, ClientTlsConfig, Cmd, RedisError, RedisResult, TlsCertificates, Value, cmd};

use super::{RemoteError, RemoteStore};
use crate::backend::after;
use crate::error::{Error, Result};

/// After the server refuses a write, reads go without renewing anything for this long.
const READ_ONLY_FOR: Duration = Duration::from_secs(1);

/// Valkey, or Redis from 6.2 on: one server or a cluster, which it tells apart by itself.
///
/// Give the server `maxmemory-policy volatile-ttl` and `maxmemory-samples 32`, so that when it is full
/// it gives up the ends of the least recently used prompts. A warning is logged if it has other
/// settings, and [`advice`](Self::advice) returns it.
///
/// | its user needs | for |
/// |---|---|
/// | `~memra:* +getex +set +pexpire +ping` | Everything |
/// | `+get +exists` | Hits while the server refuses writes, as with `NOREPLICAS` |
/// | `+select` | A `/database` in the URL |
/// | `+asking +cluster\|slots` | A cluster |
/// | `+info +config\|get` | The warning |
///
/// With TLS, a cluster's node is reached by the host name that it announces
/// (`cluster-announce-hostname`), or else by a host of the URLs that has its address, so that its
/// certificate can name a host.
///
/// ```
/// use memra_cache::RedisStore;
/// use std::time::Duration;
///
/// let store = RedisStore::new("rediss://:password@cache.internal:6379")?.with_expiry(Duration::from_secs(3600));
/// assert!(!format!("{store:?}").contains("password"));
/// # Ok::<(), memra_cache::Error>(())
/// ```
pub struct RedisStore {
    urls: Vec<String>,
    /// Which of them last served, and is tried first.
    preferred: AtomicUsize,
    root_certificate: Option<Vec<u8>>,
    client_certificate: Option<ClientTlsConfig>,
    expiry: Duration,
    idle: Mutex<Vec<Link>>,
    read_only_until: Mutex<Option<Instant>>,
    has_advised: AtomicBool,
}

impl RedisStore {
    /// Takes `redis://[user:password@]host[:port][/database]`, or `rediss://` for TLS. Several of a
    /// cluster's nodes, or a primary and its replicas, can be given, parted by spaces. Nothing
    /// connects until the store is used.
    pub fn new(url: &str) -> Result<Self> {
        let urls: Vec<String> = url.split_whitespace().map(str::to_owned).collect();
        // The text is not repeated, since it may hold a password.
        if urls.is_empty() || urls.iter().any(|url| Client::open(&**url).is_err()) {
            return Err(Error::Configuration(
                "the remote store's URL is not like redis://user:password@host:6379".into(),
            ));
        }
        Ok(Self {
            urls,
            preferred: AtomicUsize::new(0),
            root_certificate: None,
            client_certificate: None,
            expiry: Duration::from_secs(24 * 3600),
            idle: Mutex::default(),
            read_only_until: Mutex::default(),
            has_advised: AtomicBool::new(false),
        })
    }

    /// How long a value lasts after its last use. The default is a day. Pages far into a prompt last a
    /// little less.
    #[must_use]
    pub fn with_expiry(self, expiry: Duration) -> Self {
        Self { expiry: expiry.min(Duration::from_millis(1 << 48)), ..self }
    }

    /// Trusts this PEM certificate for TLS, in place of the system's.
    #[must_use]
    pub fn with_root_certificate(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificate: Some(pem.into()), ..self }
    }

    /// Shows this PEM certificate chain and key to a server that asks for one, as Redis does by
    /// default with TLS.
    #[must_use]
    pub fn with_client_certificate(
        self,
        chain: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        let certificate = ClientTlsConfig { client_cert: chain.into(), client_key: key.into() };
        Self { client_certificate: Some(certificate), ..self }
    }

    /// What should be changed in the server's settings, if they can be read and do not suit a cache.
    /// It blocks for up to `timeout`. Of a cluster it asks one node.
    pub fn advice(&self, timeout: Duration) -> Result<Option<String>> {
        let deadline = after(timeout);
        let advice = self.ask_afresh(|mut link| advice::ask(&mut link, deadline), deadline);
        Ok(advice.map_err(|error| describe(&error))?)
    }

    fn connect(&self, url: &str, deadline: Instant) -> RedisResult<Link> {
        let (client_tls, root_cert) =
            (self.client_certificate.clone(), self.root_certificate.clone());
        let certificates = (client_tls.is_some() || root_cert.is_some())
            .then_some(TlsCertificates { client_tls, root_cert });
        // A program that has chosen its own provider keeps it.
        #[allow(deprecated, reason = "ring is the provider that builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = certificates.map_or_else(
            || Client::open(url),
            |certificates| Client::build_with_tls(url, certificates),
        )?;
        let mut link = Link::connect(client.clone(), &self.urls, deadline)?;
        if !self.has_advised.swap(true, Ordering::Relaxed) {
            match advice::ask(&mut link, deadline) {
                Ok(advice) => advice.into_iter().for_each(|advice| tracing::warn!("{advice}")),
                // Some proxies hang up on a command that they do not know.
                Err(_) => return Link::connect(client, &self.urls, deadline),
            }
        }
        Ok(link)
    }

    /// Sends the commands, each with its key, in one pipeline to each node.
    fn run<'k>(
        &self,
        commands: impl Iterator<Item = (&'k str, Cmd)>,
        deadline: Instant,
    ) -> RedisResult<Vec<Value>> {
        let commands: Vec<_> = commands.collect();
        let ask = |mut link: Link| Ok((link.run(&commands, deadline)?, link));
        let idle = self.idle.lock().pop();
        // Servers close idle connections and hand over to others. Every command can be repeated.
        let (answers, link) = match idle.map(ask) {
            Some(answered) if !answered.as_ref().is_err_and(another_may_serve) => answered,
            _ => self.ask_afresh(ask, deadline),
        }?;
        self.idle.lock().push(link);
        Ok(answers)
    }

    /// Runs commands that read, and that the server counts as writes. While it refuses writes, it is
    /// sent `plain` for each key instead.
    fn read<'k>(
        &self,
        commands: impl Iterator<Item = (&'k str, Cmd)> + Clone,
        plain: &str,
        deadline: Instant,
    ) -> Result<Vec<Value>, RemoteError> {
        if self.read_only_until.lock().is_none_or(|until| until < Instant::now()) {
            match self.run(commands.clone(), deadline) {
                Err(error)
                    if matches!(error.code(), Some("NOREPLICAS" | "MISCONF" | "READONLY")) =>
                {
                    *self.read_only_until.lock() = Some(after(READ_ONLY_FOR));
                }
                answered => return answered.map_err(|error| describe(&error)),
            }
        }
        let commands = commands.map(|(key, _)| command(plain, key, |_| {}));
        self.run(commands, deadline).map_err(|error| describe(&error))
    }

    fn get_with(
        &self,
        keys: &[&str],
        life: Option<Duration>,
        deadline: Instant,
    ) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        let option = life.map(|life| ("PX", milliseconds(life)));
        let commands =
            keys.iter().map(|key| command("GETEX", key, |command| _ = command.arg(option)));
        let bytes = |reply| if let Value::BulkString(bytes) = reply { Some(bytes) } else { None };
        Ok(self.read(commands, "GET", deadline)?.into_iter().map(bytes).collect())
    }

    /// Tries each URL in turn, until one serves.
    fn ask_afresh<T>(
        &self,
        ask: impl Fn(Link) -> RedisResult<T>,
        deadline: Instant,
    ) -> RedisResult<T> {
        let (mut number, mut left) = (self.preferred.load(Ordering::Relaxed), self.urls.len());
        loop {
            // Each gets a share of the time, so that one that is silent leaves some for the next.
            let now = Instant::now();
            let share = deadline.saturating_duration_since(now) / left as u32;
            match self.connect(&self.urls[number], now + share).map(&ask) {
                Err(_) if left > 1 => {}
                Ok(Err(error)) if left > 1 && another_may_serve(&error) => {}
                answered => {
                    return answered?.inspect(|_| self.preferred.store(number, Ordering::Relaxed));
                }
            }
            (number, left) = ((number + 1) % self.urls.len(), left - 1);
        }
    }
}

fn command<'k>(name: &str, key: &'k str, finish: impl FnOnce(&mut Cmd)) -> (&'k str, Cmd) {
    let mut command = cmd(name);
    finish(command.arg(key));
    (key, command)
}

fn milliseconds(life: Duration) -> u64 {
    life.as_millis().clamp(1, 1 << 48) as u64
}

/// A server's own words are left out, since it may echo a password.
fn describe(error: &RedisError) -> RemoteError {
    RemoteError::new(match error.code() {
        Some(code) => format!("the server answered {code}"),
        None if error.is_timeout() => "the server did not answer in time".to_owned(),
        None if error.is_connection_refusal() => "the server refused the connection".to_owned(),
        None if error.is_io_error() => error.to_string(),
        None => error.category().to_owned(),
    })
}

/// Whether the fault may be that of one connection or one server, and there is time to try another.
fn another_may_serve(error: &RedisError) -> bool {
    error.is_io_error() && !error.is_timeout()
        || matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "LOADING" | "CLUSTERDOWN"))
}

impl RemoteStore for RedisStore {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.get_with(keys, Some(self.expiry), deadline)
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        let values: Vec<_> = values.iter().map(|&(key, value)| (key, value, self.expiry)).collect();
        self.put_for(&values, deadline)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        self.touch_for(&keys.iter().map(|&key| (key, self.expiry)).collect::<Vec<_>>(), deadline)
    }

    fn expiry(&self) -> Duration {
        self.expiry
    }

    fn peek(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.get_with(keys, None, deadline)
    }

    fn put_for(
        &self,
        values: &[(&str, &[u8], Duration)],
        deadline: Instant,
    ) -> Result<(), RemoteError> {
        let set = |&(key, value, life): &(_, &[u8], _)| {
            command("SET", key, |command| _ = command.arg(value).arg("PX").arg(milliseconds(life)))
        };
        self.run(values.iter().map(set), deadline).map(drop).map_err(|error| describe(&error))
    }

    fn touch_for(
        &self,
        keys: &[(&str, Duration)],
        deadline: Instant,
    ) -> Result<Vec<bool>, RemoteError> {
        let renew =
            |&(key, life)| command("PEXPIRE", key, |command| _ = command.arg(milliseconds(life)));
        let replies = self.read(keys.iter().map(renew), "EXISTS", deadline)?;
        Ok(replies.iter().map(|reply| *reply == Value::Int(1)).collect())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("expiry", &self.expiry).finish_non_exhaustive()
    }
}
