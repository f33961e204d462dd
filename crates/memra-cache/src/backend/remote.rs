//! The remote tier: records as values in a key-value store.

mod read;
#[cfg(feature = "redis")]
mod redis;
mod store;
mod write;

use std::hash::{BuildHasher, RandomState};
use std::time::{Instant, SystemTime};

use sha2::{Digest, Sha256};

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use store::{RemoteError, RemoteStore};

use crate::format::{FORMAT, Name, hex};

/// Payloads are split into values of this size, which is under the least that Redis can be limited to.
const VALUE_BYTES: u64 = 512 << 10;
/// One round trip moves about this much.
const BATCH_BYTES: u64 = 8 << 20;
const MOST_KEYS: usize = 1024;
/// How many lengths of tail are listed for the checkpoints after one page.
const MOST_TAILS: usize = 256;

pub(crate) struct Remote(pub(crate) Box<dyn RemoteStore>);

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

impl Remote {
    fn keys(&self, tenant: &str, deadline: Instant) -> Result<Keys, RemoteError> {
        let epoch = match self.get(&[epoch_key(tenant)], deadline)?.pop().flatten() {
            Some(epoch) if epoch.len() == 16 => epoch,
            // Whatever was under a lost epoch may have been purged, so it is given up.
            _ => self.new_epoch(tenant, deadline)?,
        };
        Ok(Keys(format!("memra:{FORMAT}:{}", hex(&epoch))))
    }

    fn new_epoch(&self, tenant: &str, deadline: Instant) -> Result<Vec<u8>, RemoteError> {
        let epoch =
            [(); 2].map(|()| RandomState::new().hash_one(SystemTime::now()).to_le_bytes()).concat();
        self.0.put(&[(&epoch_key(tenant), &epoch)], deadline).map(|()| epoch)
    }

    pub(crate) fn purge(&self, tenant: &str, deadline: Instant) -> Result<(), RemoteError> {
        self.new_epoch(tenant, deadline).map(drop)
    }

    fn get(&self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        in_batches(keys, deadline, |keys| self.0.get(keys, deadline))
    }

    fn touch(&self, keys: &[String], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        in_batches(keys, deadline, |keys| self.0.touch(keys, deadline))
    }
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
