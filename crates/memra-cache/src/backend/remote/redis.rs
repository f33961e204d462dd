//! Valkey and Redis as the remote tier.

mod link;

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use link::Link;
use parking_lot::Mutex;
use redis::{Client, Cmd, RedisError, RedisResult, TlsCertificates, Value, cmd};

use super::{RemoteError, RemoteStore};
use crate::error::{Error, Result};

/// After a connection fails, calls fail at once for this long instead of each waiting for it.
const REST: Duration = Duration::from_millis(500);
/// A shorter silence may only mean that the caller was in a hurry.
const HUNG: Duration = Duration::from_secs(1);

/// Valkey, or Redis from 6.2 on: one server or a cluster, which it tells apart by itself.
///
/// Its user needs `~memra:* +getex +set +pexpire +ping`, and on a cluster `+asking +cluster|slots`.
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
    expiry_milliseconds: u64,
    idle: Mutex<Vec<Link>>,
    resting_until: Mutex<Option<(Instant, RemoteError)>>,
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
        let store = Self {
            urls,
            preferred: AtomicUsize::new(0),
            root_certificate: None,
            expiry_milliseconds: 0,
            idle: Mutex::default(),
            resting_until: Mutex::default(),
        };
        Ok(store.with_expiry(Duration::from_secs(24 * 3600)))
    }

    /// How long a value lasts after its last use. The default is a day.
    #[must_use]
    pub fn with_expiry(self, expiry: Duration) -> Self {
        Self { expiry_milliseconds: expiry.as_millis().clamp(1, 1 << 48) as u64, ..self }
    }

    /// Trusts this PEM certificate for TLS, in place of the system's.
    #[must_use]
    pub fn with_root_certificate(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificate: Some(pem.into()), ..self }
    }

    fn connect(&self, url: &str, deadline: Instant) -> RedisResult<Link> {
        let certificates = self
            .root_certificate
            .clone()
            .map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        // A program that has chosen its own provider keeps it.
        #[allow(deprecated, reason = "ring is the provider that builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = certificates.map_or_else(
            || Client::open(url),
            |certificates| Client::build_with_tls(url, certificates),
        )?;
        Link::connect(client, deadline)
    }

    /// Sends the commands, each with its key, in one pipeline to each node.
    fn run<'k>(
        &self,
        commands: impl Iterator<Item = (&'k str, Cmd)>,
        deadline: Instant,
    ) -> Result<Vec<Value>, RemoteError> {
        if let Some((_, error)) =
            self.resting_until.lock().as_ref().filter(|(until, _)| Instant::now() < *until)
        {
            return Err(error.clone());
        }
        let (start, commands) = (Instant::now(), commands.collect::<Vec<_>>());
        let ask = |mut link: Link| Ok((link.run(&commands, deadline)?, link));
        let idle = self.idle.lock().pop();
        // Servers close idle connections and hand over to others. Every command can be repeated.
        let answered = match idle.map(ask) {
            Some(answered) if !answered.as_ref().is_err_and(another_may_serve) => answered,
            _ => self.ask_afresh(ask, deadline),
        };
        let (answers, link) =
            answered.map_err(|error| self.note_failure(&error, start.elapsed()))?;
        self.idle.lock().push(link);
        Ok(answers)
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

    /// A server's own words are left out, since it may echo a password.
    fn note_failure(&self, error: &RedisError, waited: Duration) -> RemoteError {
        let failure = RemoteError::new(match error.code() {
            Some(code) => format!("the server answered {code}"),
            None if error.is_timeout() => "the server did not answer in time".to_owned(),
            None if error.is_connection_refusal() => "the server refused the connection".to_owned(),
            None if error.is_io_error() => error.to_string(),
            None => error.category().to_owned(),
        });
        if error.is_io_error() && (!error.is_timeout() || waited >= HUNG) {
            self.idle.lock().clear();
            *self.resting_until.lock() = Some((Instant::now() + REST.max(waited), failure.clone()));
        }
        failure
    }

    fn command<'k>(
        &self,
        name: &str,
        key: &'k str,
        value: Option<&[u8]>,
        unit: Option<&str>,
    ) -> (&'k str, Cmd) {
        let mut command = cmd(name);
        command.arg(key).arg(value).arg(unit).arg(self.expiry_milliseconds);
        (key, command)
    }
}

/// Whether the fault may be that of one connection or one server, and there is time to try another.
fn another_may_serve(error: &RedisError) -> bool {
    error.is_io_error() && !error.is_timeout()
        || matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "LOADING" | "CLUSTERDOWN"))
}

impl RemoteStore for RedisStore {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        let replies = self
            .run(keys.iter().map(|key| self.command("GETEX", key, None, Some("PX"))), deadline)?;
        let bytes = |reply| if let Value::BulkString(bytes) = reply { Some(bytes) } else { None };
        Ok(replies.into_iter().map(bytes).collect())
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        let set = |&(key, value)| self.command("SET", key, Some(value), Some("PX"));
        self.run(values.iter().map(set), deadline).map(drop)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        let replies =
            self.run(keys.iter().map(|key| self.command("PEXPIRE", key, None, None)), deadline)?;
        Ok(replies.iter().map(|reply| *reply == Value::Int(1)).collect())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("expiry_milliseconds", &self.expiry_milliseconds)
            .finish_non_exhaustive()
    }
}
