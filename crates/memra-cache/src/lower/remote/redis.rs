//! Valkey and Redis as the shared tier.

use std::fmt;
use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::cluster::{ClusterClient, ClusterConnection, cluster_pipe};
use redis::{
    Client, Cmd, Connection, FromRedisValue, RedisError, RedisResult, TlsCertificates, cmd,
};

use super::{SharedStore, StoreError};
use crate::{Error, Result};

/// After a connection fails, calls fail at once for this long instead of each waiting for it.
const REST: Duration = Duration::from_millis(500);
/// A shorter silence may only mean that the caller was in a hurry.
const HUNG: Duration = Duration::from_secs(1);

/// Valkey, or Redis from 6.2 on: one server or a cluster, which it tells apart by itself.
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
    root_certificate: Option<Vec<u8>>,
    expiry_milliseconds: u64,
    idle: Mutex<Vec<Link>>,
    resting_until: Mutex<Option<(Instant, StoreError)>>,
}

enum Link {
    Server(Box<Connection>),
    Cluster(Box<ClusterConnection>),
}

impl RedisStore {
    /// Takes `redis://[user:password@]host[:port][/database]`, or `rediss://` for TLS. Several of a
    /// cluster's nodes can be given, parted by spaces. Nothing connects until the store is used.
    pub fn new(url: &str) -> Result<Self> {
        let urls: Vec<String> = url.split_whitespace().map(str::to_owned).collect();
        // The text is not repeated, since it may hold a password.
        if urls.is_empty() || urls.iter().any(|url| Client::open(&**url).is_err()) {
            return Err(Error::Configuration(
                "the shared store's URL is not like redis://user:password@host:6379".into(),
            ));
        }
        let store = Self {
            urls,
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

    fn connect(&self, url: &str, timeout: Duration) -> RedisResult<Link> {
        let certificates = self
            .root_certificate
            .clone()
            .map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        // A program that has chosen its own provider keeps it.
        #[allow(deprecated, reason = "ring is the provider that builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = certificates.clone().map_or_else(
            || Client::open(url),
            |certificates| Client::build_with_tls(url, certificates),
        )?;
        let mut server = client.get_connection_with_timeout(timeout)?;
        server.set_read_timeout(Some(timeout))?;
        // Access to INFO may be withheld, and a cluster would then show by redirecting.
        match cmd("INFO").arg("cluster").query::<String>(&mut server) {
            Ok(info) if info.contains("cluster_enabled:1") => {}
            Err(error) if error.code() != Some("NOPERM") => return Err(error),
            _ => return Ok(Link::Server(Box::new(server))),
        }
        let builder = ClusterClient::builder(self.urls.clone())
            .connection_timeout(timeout)
            .retries(1)
            .max_retry_wait(100)
            .min_retry_wait(10);
        let builder = certificates
            .into_iter()
            .fold(builder, |builder, certificates| builder.certs(certificates));
        Ok(Link::Cluster(Box::new(builder.build()?.get_connection()?)))
    }

    /// Sends the commands in one pipeline.
    fn run<T: FromRedisValue>(
        &self,
        commands: impl Iterator<Item = Cmd>,
        deadline: Instant,
    ) -> Result<Vec<T>, StoreError> {
        if let Some((_, error)) =
            self.resting_until.lock().as_ref().filter(|(until, _)| Instant::now() < *until)
        {
            return Err(error.clone());
        }
        let timeout =
            || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let start = Instant::now();
        let idle = self.idle.lock().pop();
        let link = idle.map(Ok).unwrap_or_else(|| {
            let first = self.connect(&self.urls[0], timeout());
            self.urls[1..]
                .iter()
                .fold(first, |link, url| link.or_else(|_| self.connect(url, timeout())))
        });
        let answered = link.and_then(|mut link| Ok((link.run(commands, timeout())?, link)));
        let (answers, link) =
            answered.map_err(|error| self.note_failure(&error, start.elapsed()))?;
        self.idle.lock().push(link);
        Ok(answers)
    }

    /// A server's own words are left out, since it may echo a password.
    fn note_failure(&self, error: &RedisError, waited: Duration) -> StoreError {
        let failure = StoreError::new(match error.code() {
            Some(code) => format!("the server answered {code}"),
            None if error.is_timeout() => "the server did not answer in time".to_owned(),
            None if error.is_connection_refusal() => "the server refused the connection".to_owned(),
            None => error.category().to_owned(),
        });
        if error.is_io_error() && (!error.is_timeout() || waited >= HUNG) {
            self.idle.lock().clear();
            *self.resting_until.lock() = Some((Instant::now() + REST.max(waited), failure.clone()));
        }
        failure
    }

    fn command(&self, name: &str, key: &str, value: Option<&[u8]>, unit: Option<&str>) -> Cmd {
        let mut command = cmd(name);
        command.arg(key).arg(value).arg(unit).arg(self.expiry_milliseconds);
        command
    }
}

impl Link {
    fn run<T: FromRedisValue>(
        &mut self,
        commands: impl Iterator<Item = Cmd>,
        timeout: Duration,
    ) -> RedisResult<Vec<T>> {
        match self {
            Self::Server(server) => {
                server
                    .set_read_timeout(Some(timeout))
                    .and(server.set_write_timeout(Some(timeout)))?;
                let mut pipeline = redis::pipe();
                commands.for_each(|command| _ = pipeline.add_command(command));
                server.send_packed_command(&pipeline.get_packed_pipeline())?;
                // The client's own pipeline would wait out the timeout once for each reply.
                (0..pipeline.len())
                    .map(|_| Ok(T::from_redis_value(server.recv_response()?.extract_error()?)?))
                    .collect()
            }
            Self::Cluster(cluster) => {
                cluster
                    .set_read_timeout(Some(timeout))
                    .and(cluster.set_write_timeout(Some(timeout)))?;
                // Its pipeline waits out the timeout for each reply, so find a stalled node first.
                if !cluster.check_connection() {
                    return Err(io::Error::from(io::ErrorKind::TimedOut).into());
                }
                let mut pipeline = cluster_pipe();
                commands
                    .fold(&mut pipeline, |pipeline, command| pipeline.add_command(command))
                    .query(cluster)
            }
        }
    }
}

impl SharedStore for RedisStore {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        // As raw values, since converting to bytes would copy them.
        let values = self
            .run(keys.iter().map(|key| self.command("GETEX", key, None, Some("PX"))), deadline)?;
        Ok(values
            .into_iter()
            .map(
                |value| {
                    if let redis::Value::BulkString(bytes) = value { Some(bytes) } else { None }
                },
            )
            .collect())
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), StoreError> {
        self.run::<()>(
            values.iter().map(|(key, value)| self.command("SET", key, Some(value), Some("PX"))),
            deadline,
        )
        .map(drop)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, StoreError> {
        self.run(keys.iter().map(|key| self.command("PEXPIRE", key, None, None)), deadline)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("expiry_milliseconds", &self.expiry_milliseconds)
            .finish_non_exhaustive()
    }
}
