//! The remote tier: records as values in a key-value store.

mod read;
#[cfg(feature = "redis")]
mod redis;
mod store;
mod write;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use sha2::{Digest, Sha256};

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use store::{RemoteError, RemoteStore};

use super::{Backend, Chain, Match, Query, Source, Written};
use crate::error::Result;
use crate::format::{FORMAT, Name, hex};
use crate::index::Tier;
use crate::model::Layout;

/// Payloads are split into values of this size, which is under the least that Redis can be limited to.
const VALUE_BYTES: u64 = 512 << 10;
/// One round trip moves about this much.
const BATCH_BYTES: u64 = 8 << 20;
const MOST_KEYS: usize = 1024;
/// How many lengths of tail are listed for the checkpoints after one page.
const MOST_TAILS: usize = 256;

/// A prompt that goes on growing has the life of its earlier values renewed this often.
const RENEW_AFTER: Duration = Duration::from_secs(30);
/// The size of an epoch, and of the era that it starts with once the store has been cleared.
const EPOCH_BYTES: usize = 16;
const ERA_BYTES: usize = 8;

pub(crate) struct Remote {
    pub(crate) store: Box<dyn RemoteStore>,
    pub(crate) layout: Layout,
    /// Whether pages are a pool's blocks, in the engine's own order.
    pub(crate) opaque: bool,
    /// How long each round trip of a write may take.
    pub(crate) timeout: Duration,
}

/// A tenant's keys. They start with a random epoch, which a purge replaces.
#[derive(Clone)]
struct Keys(String);

impl Keys {
    fn header(&self, name: &Name) -> String {
        format!("{}:{}", self.0, hex(name))
    }

    fn values(&self, name: &Name, bytes: u64) -> impl Iterator<Item = String> + use<> {
        let header = self.header(name);
        (0..bytes.div_ceil(VALUE_BYTES)).map(move |part| format!("{header}:{part}"))
    }

    fn tails(&self, parent: &Name) -> String {
        format!("{}:tails", self.header(parent))
    }
}

impl Backend for Remote {
    fn tier(&self) -> Tier {
        Tier::Remote
    }

    fn is_local(&self) -> bool {
        false
    }

    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        self.search(query)
    }

    fn write(&self, chain: &Chain, source: &dyn Source) -> Result<Written> {
        self.write_chain(chain, source)
    }

    fn purge(&self, tenant: Option<&str>, deadline: Instant) -> Result<()> {
        let Some(tenant) = tenant else {
            return Ok(self.store.put(&[(&era_key(), &random()[..ERA_BYTES])], deadline)?);
        };
        let era = self.get(&[era_key()], deadline)?.pop().flatten();
        Ok(self.new_epoch(tenant, &era_of(era), deadline).map(drop)?)
    }

    fn renew_after(&self) -> Duration {
        RENEW_AFTER
    }
}

impl Remote {
    fn keys(&self, tenant: &str, deadline: Instant) -> Result<Keys, RemoteError> {
        let mut values = self.get(&[era_key(), epoch_key(tenant)], deadline)?;
        let (epoch, era) = (values.pop().flatten(), era_of(values.pop().flatten()));
        let epoch = match epoch {
            Some(epoch) if epoch.len() == EPOCH_BYTES && epoch.starts_with(&era) => epoch,
            // Whatever was under a lost epoch may have been purged, so it is given up.
            _ => self.new_epoch(tenant, &era, deadline)?,
        };
        Ok(Keys(format!("memra:{FORMAT}:{}", hex(&epoch))))
    }

    fn new_epoch(
        &self,
        tenant: &str,
        era: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>, RemoteError> {
        let epoch = [era, &random()[era.len()..]].concat();
        self.store.put(&[(&epoch_key(tenant), &epoch)], deadline).map(|()| epoch)
    }

    fn get(&self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        in_batches(keys, deadline, |keys| self.store.get(keys, deadline))
    }

    fn touch(&self, keys: &[String], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        in_batches(keys, deadline, |keys| self.store.touch(keys, deadline))
    }
}

fn random() -> Vec<u8> {
    [(); 2].map(|()| RandomState::new().hash_one(SystemTime::now()).to_le_bytes()).concat()
}

/// Clearing the store sets this key. An epoch that does not start with its value is from before.
fn era_key() -> String {
    format!("memra:{FORMAT}:era")
}

fn era_of(value: Option<Vec<u8>>) -> Vec<u8> {
    value.filter(|era| era.len() == ERA_BYTES).unwrap_or_default()
}

fn epoch_key(tenant: &str) -> String {
    format!("memra:{FORMAT}:epoch:{}", hex(&Sha256::digest(tenant)))
}

fn tails(list: Option<Vec<u8>>) -> Vec<u32> {
    list.unwrap_or_default()
        .as_chunks()
        .0
        .iter()
        .take(MOST_TAILS)
        .copied()
        .map(u32::from_le_bytes)
        .collect()
}

fn in_batches<T>(
    keys: &[String],
    deadline: Instant,
    ask: impl Fn(&[&str]) -> Result<Vec<T>, RemoteError>,
) -> Result<Vec<T>, RemoteError> {
    let mut answers = Vec::with_capacity(keys.len());
    for keys in keys.chunks(MOST_KEYS) {
        if Instant::now() >= deadline {
            return Err(RemoteError::new("the time allowed has passed"));
        }
        let answered = ask(&keys.iter().map(String::as_str).collect::<Vec<_>>())?;
        if answered.len() != keys.len() {
            return Err(RemoteError::new("the store did not answer once for each key"));
        }
        answers.extend(answered);
    }
    Ok(answers)
}
