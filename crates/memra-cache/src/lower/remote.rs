//! The shared tier: records as values in a key-value store.

#[cfg(feature = "redis")]
mod redis;
mod store;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use crossbeam_channel::Sender;
use sha2::{Digest, Sha256};

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
pub use store::{SharedStore, StoreError};

use super::after;
use super::fetch::{Arrival, Wanted};
use super::spill::{Chain, Sink};
use crate::book::Prompt;
use crate::lease::Hit;
use crate::read::Reader;
use crate::record::{FORMAT, Flaw, Header, Name, chain, hex};
use crate::shared::Shared;
use crate::{Checkpoint, Error, Result, Tier};

/// Payloads are split into values of this size, which is under the least that Redis can be limited to.
const VALUE_BYTES: u64 = 512 << 10;
/// One round trip moves about this much.
const BATCH_BYTES: u64 = 8 << 20;
const MOST_KEYS: usize = 1024;
/// How many lengths of tail are listed for the checkpoints after one page, and how many are tried.
const MOST_TAILS: usize = 256;
const MOST_CANDIDATES: usize = 16;

pub(crate) struct Remote(pub(crate) Box<dyn SharedStore>);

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
    fn keys(&self, tenant: &str, deadline: Instant) -> Result<Keys, StoreError> {
        let epoch = match self.get(&[epoch_key(tenant)], deadline)?.pop().flatten() {
            Some(epoch) if epoch.len() == 16 => epoch,
            // Whatever was under a lost epoch may have been purged, so it is given up.
            _ => self.new_epoch(tenant, deadline)?,
        };
        Ok(Keys(format!("memra:{FORMAT}:{}", hex(&epoch))))
    }

    fn new_epoch(&self, tenant: &str, deadline: Instant) -> Result<Vec<u8>, StoreError> {
        let epoch =
            [(); 2].map(|()| RandomState::new().hash_one(SystemTime::now()).to_le_bytes()).concat();
        self.0.put(&[(&epoch_key(tenant), &epoch)], deadline).map(|()| epoch)
    }

    pub(super) fn purge(&self, tenant: &str, deadline: Instant) -> Result<(), StoreError> {
        self.new_epoch(tenant, deadline).map(drop)
    }

    fn get(&self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        in_batches(keys, deadline, |keys| self.0.get(keys, deadline))
    }

    fn touch(&self, keys: &[String], deadline: Instant) -> Result<Vec<bool>, StoreError> {
        in_batches(keys, deadline, |keys| self.0.touch(keys, deadline))
    }

    /// Finds the store's hit and, if it beats what is resident, starts reading it.
    pub(super) fn fetch(
        self: &Arc<Self>,
        shared: &Shared,
        prompt: &Prompt<'_>,
        deadline: Instant,
        waiter: &Sender<()>,
    ) -> Result<()> {
        let (purges, owner) = (shared.purges(), &prompt.scope.owner);
        let keys = self.keys(&owner.tenant, deadline)?;
        let mut names = vec![owner.name];
        (0..prompt.pages())
            .for_each(|page| names.push(chain(&names[page], &prompt.page_key(page))));
        let resident_pages = shared.book.lock().find(prompt).pages;
        let resident = shared.resident_tokens(prompt);
        let headers: Vec<_> =
            names[resident_pages + 1..].iter().map(|name| keys.header(name)).collect();
        let pages = resident_pages
            + self.touch(&headers, deadline)?.into_iter().take_while(|&there| there).count();
        let checkpoints =
            self.checkpoints(shared, prompt, &keys, &names[..=pages], resident, deadline)?;

        let (tokens, pages, chosen) = Hit::choose(
            shared,
            prompt.tokens.len(),
            pages,
            checkpoints.iter().map(|(_, checkpoint)| &**checkpoint),
            usize::MAX,
        );
        if tokens <= resident {
            return Ok(());
        }
        let checkpoint = chosen.map(|chosen| checkpoints[chosen].clone());
        let wanted =
            Wanted { tier: Tier::Remote, pages: names[1..=pages].to_vec(), checkpoint, purges };
        let mut arrivals = shared.expect(prompt, wanted, Some(waiter)).into_iter().peekable();
        let per_batch = (BATCH_BYTES / shared.layout.page_bytes().max(1))
            .clamp(1, MOST_KEYS as u64 / 2) as usize;
        while let Some((_, workers)) =
            shared.lower.remote.as_ref().filter(|_| arrivals.peek().is_some())
        {
            let (remote, keys, batch) =
                (self.clone(), keys.clone(), arrivals.by_ref().take(per_batch).collect());
            workers.run(move || remote.read(&keys, batch, deadline));
        }
        Ok(())
    }

    /// The last few checkpoints beyond `resident` tokens that follow one of `parents`, earliest first.
    fn checkpoints(
        &self,
        shared: &Shared,
        prompt: &Prompt<'_>,
        keys: &Keys,
        parents: &[Name],
        resident: usize,
        deadline: Instant,
    ) -> Result<Vec<(Name, Arc<Checkpoint>)>> {
        if shared.layout.planes().iter().all(|plane| plane.is_paged()) {
            return Ok(Vec::new());
        }
        let first = (resident / prompt.page_tokens).min(parents.len());
        let lists: Vec<_> = parents[first..].iter().map(|parent| keys.tails(parent)).collect();
        let mut candidates = Vec::new();
        for (page, list) in (first..).zip(self.get(&lists, deadline)?) {
            let lengths = tails(list)
                .into_iter()
                .map(|len| len as usize)
                .filter(|&len| len < prompt.page_tokens);
            let positions = lengths
                .map(|len| page * prompt.page_tokens + len)
                .filter(|&at| resident < at && at <= prompt.position());
            candidates.extend(positions.map(|position| {
                (position, chain(&parents[page], &prompt.checkpoint_key(position)))
            }));
        }
        candidates.sort_unstable();
        let headers: Vec<_> = candidates.iter().map(|(_, name)| keys.header(name)).collect();
        let there = candidates
            .into_iter()
            .zip(self.touch(&headers, deadline)?)
            .filter_map(|(candidate, there)| there.then_some(candidate));
        let mut candidates: Vec<_> = there.collect();
        candidates.drain(..candidates.len().saturating_sub(MOST_CANDIDATES));
        let headers: Vec<_> = candidates.iter().map(|(_, name)| keys.header(name)).collect();
        let describe = |((position, name), value): ((usize, Name), Option<Vec<u8>>)| {
            let (header, _) = Header::read_whole(&mut &value?[..])
                .ok()
                .filter(|(header, _)| header.name() == name)?;
            let checkpoint = header.fit(&shared.layout, shared.memory.pool().is_some()).ok()??;
            (checkpoint.position() == position).then_some((name, checkpoint))
        };
        Ok(candidates.into_iter().zip(self.get(&headers, deadline)?).filter_map(describe).collect())
    }

    fn read(&self, keys: &Keys, batch: Vec<Arrival>, deadline: Instant) {
        let record_keys = |arrival: &Arrival| {
            std::iter::once(keys.header(&arrival.name))
                .chain(keys.values(&arrival.name, arrival.bytes()))
        };
        let all: Vec<String> = batch.iter().flat_map(record_keys).collect();
        let round_trip = (all.len() as u64 * BATCH_BYTES
            / batch.iter().map(Arrival::bytes).sum::<u64>().max(BATCH_BYTES))
            as usize;
        let mut values =
            all.chunks(round_trip.max(1)).flat_map(|keys| match self.get(keys, deadline) {
                Ok(values) => {
                    values.into_iter().map(|value| value.ok_or(Flaw::Cut.into())).collect()
                }
                Err(error) => vec![Err(Error::from(error))],
            });
        let mut failed = false;
        for arrival in batch {
            if failed {
                break;
            }
            failed = true;
            arrival.fill(|shared, arrival, memory| {
                let mut next = || values.next().unwrap_or(Err(Flaw::Cut.into()));
                let checksum = arrival.accept(shared, &Header::read_whole(&mut &next()?[..])?.0)?;
                let (mut value, mut used, mut left) = (Vec::new(), 0, arrival.bytes());
                for mut room in memory.iter_mut().map(|room| &mut **room) {
                    while !room.is_empty() {
                        if used == value.len() {
                            (value, used) = (next()?, 0);
                            if value.len() as u64 != left.min(VALUE_BYTES) {
                                return Err(Flaw::Damaged.into());
                            }
                            left -= value.len() as u64;
                        }
                        let part = room
                            .split_off_mut(..room.len().min(value.len() - used))
                            .unwrap_or_default();
                        part.copy_from_slice(&value[used..used + part.len()]);
                        used += part.len();
                    }
                }
                failed = false;
                Ok(checksum)
            });
        }
    }
}

impl Sink for Remote {
    fn write(&self, shared: &Shared, chain: &mut Chain, readers: &mut [Reader]) -> Result<bool> {
        let deadline = || after(shared.lower.patience);
        // The epoch comes first: if a purge has replaced it, the entries are gone too.
        let keys = self.keys(&chain.owner.tenant, deadline())?;
        let names = chain.name_from(0, chain.owner.name);
        let record_keys = |(name, (_, header)): (&Name, &(_, Header))| {
            keys.values(name, header.payload_bytes).chain([keys.header(name)]).collect()
        };
        let records: Vec<Vec<String>> = names.iter().zip(&chain.links).map(record_keys).collect();
        let mut there = self.touch(&records.concat(), deadline())?.into_iter();

        let mut batch = Vec::<(&str, Vec<u8>)>::new();
        let send = |batch: &mut Vec<(&str, Vec<u8>)>, least: u64| -> Result<()> {
            if batch.len() >= MOST_KEYS
                || batch.iter().map(|(_, value)| value.len() as u64).sum::<u64>() >= least
            {
                self.0.put(
                    &batch.iter().map(|(key, value)| (*key, &value[..])).collect::<Vec<_>>(),
                    deadline(),
                )?;
                batch.clear();
            }
            Ok(())
        };
        for ((node, header), record) in chain.links.iter().zip(&records) {
            // What is recomputed after a bad copy must replace that copy.
            let whole =
                there.by_ref().take(record.len()).filter(|&there| there).count() == record.len();
            let mut book = shared.book.lock();
            let own_work = book
                .index
                .resolve(*node)
                .is_some_and(|id| std::mem::take(&mut book.index[id].own_work));
            drop(book);
            if whole && !own_work {
                continue;
            }
            let (mut record, mut value) = (record.iter(), Vec::new());
            let mut left = header.payload_bytes;
            let read = readers[0].read_node(shared, *node, |mut bytes| {
                while let Some(part) = bytes
                    .split_off(..bytes.len().min(VALUE_BYTES as usize - value.len()))
                    .filter(|part| !part.is_empty())
                {
                    value.extend(part);
                    left -= part.len() as u64;
                    if value.len() as u64 == VALUE_BYTES || left == 0 {
                        batch.extend(record.next().map(|key| (&**key, std::mem::take(&mut value))));
                        send(&mut batch, BATCH_BYTES)?;
                    }
                }
                Ok(())
            })?;
            if !read {
                break;
            }
            batch.extend(record.next().map(|key| (&**key, header.encode(1))));
        }
        send(&mut batch, 1)?;

        if let Some((parent, checkpoint)) =
            chain.links.last().and_then(|(_, last)| Some((last.parent, last.checkpoint.as_ref()?)))
        {
            // Two machines can lose each other's update here. That is a miss, until the next store.
            let key = keys.tails(&parent);
            let mut lengths =
                tails(self.get(std::slice::from_ref(&key), deadline())?.pop().flatten());
            lengths.retain(|&len| len != checkpoint.tail_len);
            let list: Vec<u8> = [checkpoint.tail_len]
                .iter()
                .chain(&lengths)
                .take(MOST_TAILS)
                .flat_map(|len| len.to_le_bytes())
                .collect();
            self.0.put(&[(&key, &list)], deadline())?;
        }
        Ok(true)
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
    ask: impl Fn(&[&str]) -> Result<Vec<T>, StoreError>,
) -> Result<Vec<T>, StoreError> {
    let mut answers = Vec::with_capacity(keys.len());
    for keys in keys.chunks(MOST_KEYS) {
        if Instant::now() >= deadline {
            return Err(StoreError::new("the time allowed has passed"));
        }
        let answered = ask(&keys.iter().map(String::as_str).collect::<Vec<_>>())?;
        if answered.len() != keys.len() {
            return Err(StoreError::new("the store did not answer once for each key"));
        }
        answers.extend(answered);
    }
    Ok(answers)
}
