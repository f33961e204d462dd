use std::time::{Duration, Instant};

/// A key-value store that several machines share.
///
/// The cache calls it from several threads at once, none of them the engine's. Keys are short and
/// ASCII, and values are at most 16 MiB and mostly 512 KiB. A store may lose any value at any time.
/// It should give up by `deadline`, and mend its own connections: after an error, the cache counts
/// a miss and simply calls again later.
///
/// The first three methods are enough. A store that evicts what expires soonest should implement
/// the rest too: the cache gives each page a shorter life than the one before it, so such a store
/// gives up the ends of prompts and not their middles.
///
/// The store is trusted. Checksums catch its faults, not its lies, and it can read the prompts.
pub trait RemoteStore: Send + Sync + 'static {
    /// The value of each key, in order. Reading a value should renew its life.
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError>;

    /// Sets each key, replacing any value that it has.
    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError>;

    /// Whether each key has a value, in order. This too should renew its life.
    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError>;

    /// How long a value lasts without being renewed, or less. A prompt that goes on growing is
    /// renewed within a quarter of this.
    fn expiry(&self) -> Duration {
        Duration::from_secs(120)
    }

    /// Like [`get`](Self::get), and it should leave each value's life as it is.
    fn peek(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.get(keys, deadline)
    }

    /// Like [`put`](Self::put), with a life for each value.
    fn put_for(
        &self,
        values: &[(&str, &[u8], Duration)],
        deadline: Instant,
    ) -> Result<(), RemoteError> {
        self.put(&values.iter().map(|&(key, value, _)| (key, value)).collect::<Vec<_>>(), deadline)
    }

    /// Like [`touch`](Self::touch), with a new life for each value.
    fn touch_for(
        &self,
        keys: &[(&str, Duration)],
        deadline: Instant,
    ) -> Result<Vec<bool>, RemoteError> {
        self.touch(&keys.iter().map(|&(key, _)| key).collect::<Vec<_>>(), deadline)
    }
}

/// Why a [`RemoteStore`] could not answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the remote store failed: {0}")]
pub struct RemoteError(String);

impl RemoteError {
    /// The message is logged, so it must hold no secret.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn silent() -> Self {
        Self::new("it has stopped answering")
    }
}
