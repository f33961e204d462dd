//! The remote tier: records as values in a key-value store.

mod health;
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
use health::Watched;
pub use store::{RemoteError, RemoteStore};

use super::{Backend, Chain, Match, Query, Source, Written};
use crate::error::Result;
use crate::format::{Name, hex};
use crate::index::Tier;
use crate::model::Layout;

/// Starts every key. Records of every format share the keys, so that a purge by any version reaches
/// them all.
const PREFIX: &str = "memra:1";
/// Payloads are split into values of this size, which is under the least that Redis can be limited to.
const VALUE_BYTES: u64 = 512 << 10;
/// One round trip moves about this much.
const BATCH_BYTES: u64 = 8 << 20;
const MOST_KEYS: usize = 1024;
/// How many lengths of tail are listed for the checkpoints after one page.
const MOST_TAILS: usize = 256;

/// Renewing a key sends about a hundredth of this, so this much new state pays for it.
const BYTES_A_RENEWAL: u64 = 16 << 10;
/// A prompt in use is also renewed at this pace for each of its keys, to keep its place among the recent.
const TIME_A_RENEWAL: Duration = Duration::from_millis(20);
/// A page this far into its prompt has three quarters of the first page's life.
const FAR_PAGE: f64 = (1 << 20) as f64;
/// The size of an epoch, and of the era that it starts with once the store has been cleared.
const EPOCH_BYTES: usize = 16;
const ERA_BYTES: usize = 8;

pub(crate) struct Remote {
    store: Arc<Watched>,
    layout: Layout,
    /// Whether pages are a pool's blocks, in the engine's own order.
    opaque: bool,
    /// How long each round trip of a write may take.
    timeout: Duration,
}

/// A tenant's keys. They start with a random epoch, which a purge replaces.
#[derive(Clone)]
struct Keys(String);

impl Keys {
    fn of(epoch: &[u8]) -> Self {
        Self(format!("{PREFIX}:{}", hex(epoch)))
    }

    fn header(&self, name: &Name) -> String {
        format!("{}:{}", self.0, hex(name))
    }

    fn values(&self, name: &Name, bytes: u64) -> impl Iterator<Item = String> + use<> {
        let header = self.header(name);
        (0..bytes.div_ceil(VALUE_BYTES)).map(move |part| format!("{header}:{part}"))
    }

    /// A record's values, and then its header.
    fn all(&self, name: &Name, bytes: u64) -> impl Iterator<Item = String> + use<> {
        self.values(name, bytes).chain([self.header(name)])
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

    fn readers(&self) -> usize {
        4
    }

    fn find(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        self.search(query)
    }

    fn write(&self, chain: &Chain, source: &dyn Source) -> Written {
        let mut written = Written::default();
        written.stop = self.write_chain(chain, source, &mut written).err();
        written
    }

    fn purge(&self, tenant: Option<&str>, deadline: Instant) -> Result<()> {
        // It is tried even while the store seems silent, since a purge must not be put off.
        let store = &self.store.store;
        let Some(tenant) = tenant else {
            return Ok(store.put(&[(&era_key(), &random()[..ERA_BYTES])], deadline)?);
        };
        let epoch = new_epoch(&era_of(store.get(&[&era_key()], deadline)?.pop().flatten()));
        Ok(store.put(&[(&epoch_key(tenant), &epoch)], deadline)?)
    }

    fn needs_renewal(&self, age: Duration, old_pages: u64, new_pages: u64) -> bool {
        let page_bytes = self.layout.page_bytes();
        let old_keys = old_pages * (1 + page_bytes.div_ceil(VALUE_BYTES));
        age > (self.store.store.expiry() / 4).min(TIME_A_RENEWAL.mul_f64(old_keys as f64))
            || new_pages * 2 >= old_pages
            || new_pages * page_bytes >= old_keys * BYTES_A_RENEWAL
    }

    fn is_answering(&self) -> bool {
        self.store.is_answering()
    }

    fn revive(&self) {
        self.store.await_probe();
    }
}

impl Remote {
    pub(crate) fn new(
        store: Box<dyn RemoteStore>,
        layout: Layout,
        opaque: bool,
        timeout: Duration,
    ) -> Self {
        Self { store: Watched::new(store, timeout), layout, opaque, timeout }
    }

    /// A tenant's keys, or if it has no epoch, the era to start one with.
    fn keys(&self, tenant: &str, deadline: Instant) -> Result<Result<Keys, Vec<u8>>, RemoteError> {
        let keys = [&era_key()[..], &epoch_key(tenant)];
        let mut values =
            self.in_batches(&keys, deadline, |store, keys| store.get(keys, deadline))?;
        let (epoch, era) = (values.pop().flatten(), era_of(values.pop().flatten()));
        let epoch = epoch.filter(|epoch| epoch.len() == EPOCH_BYTES && epoch.starts_with(&era));
        Ok(epoch.as_deref().map(Keys::of).ok_or(era))
    }

    /// Whatever was under a lost epoch may have been purged, so it is given up.
    fn keys_for_writing(&self, tenant: &str, deadline: Instant) -> Result<Keys, RemoteError> {
        self.keys(tenant, deadline)?.or_else(|era| {
            let epoch = new_epoch(&era);
            self.store
                .call(deadline, |store| store.put(&[(&epoch_key(tenant), &epoch)], deadline))?;
            Ok(Keys::of(&epoch))
        })
    }

    /// The life of a record that follows so many pages, which were renewed at that time. It ends
    /// before theirs.
    fn life(&self, renewed: Instant, pages_before: u32) -> Duration {
        let (expiry, pages) = (self.store.store.expiry(), f64::from(pages_before) + 1.0);
        let shortening = expiry.mul_f64(pages / (pages + FAR_PAGE) / 2.0);
        (expiry - shortening).saturating_sub(renewed.elapsed().min(expiry / 4))
    }

    fn peek(
        &self,
        keys: &[String],
        deadline: Instant,
    ) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        self.in_batches(&keys, deadline, |store, keys| store.peek(keys, deadline))
    }

    fn touch(
        &self,
        keys: &[(String, Duration)],
        deadline: Instant,
    ) -> Result<Vec<bool>, RemoteError> {
        let keys: Vec<_> = keys.iter().map(|(key, life)| (key.as_str(), *life)).collect();
        self.in_batches(&keys, deadline, |store, keys| store.touch_for(keys, deadline))
    }

    fn put(
        &self,
        values: &[(String, Vec<u8>, Duration)],
        deadline: Instant,
    ) -> Result<(), RemoteError> {
        let values: Vec<_> =
            values.iter().map(|(key, value, life)| (&**key, &**value, *life)).collect();
        let put = |values| self.store.call(deadline, |store| store.put_for(values, deadline));
        values.chunks(MOST_KEYS).try_for_each(put)
    }

    fn in_batches<K, T>(
        &self,
        keys: &[K],
        deadline: Instant,
        ask: impl Fn(&dyn RemoteStore, &[K]) -> Result<Vec<T>, RemoteError>,
    ) -> Result<Vec<T>, RemoteError> {
        let mut answers = Vec::with_capacity(keys.len());
        for keys in keys.chunks(MOST_KEYS) {
            let answered = self.store.call(deadline, |store| ask(store, keys))?;
            if answered.len() != keys.len() {
                return Err(RemoteError::new("the store did not answer once for each key"));
            }
            answers.extend(answered);
        }
        Ok(answers)
    }
}

fn new_epoch(era: &[u8]) -> Vec<u8> {
    [era, &random()[era.len()..]].concat()
}

fn random() -> Vec<u8> {
    [(); 2].map(|()| RandomState::new().hash_one(SystemTime::now()).to_le_bytes()).concat()
}

/// Clearing the store sets this key. An epoch that does not start with its value is from before.
fn era_key() -> String {
    format!("{PREFIX}:era")
}

fn era_of(value: Option<Vec<u8>>) -> Vec<u8> {
    value.filter(|era| era.len() == ERA_BYTES).unwrap_or_default()
}

fn epoch_key(tenant: &str) -> String {
    format!("{PREFIX}:epoch:{}", hex(&Sha256::digest(tenant)))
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
