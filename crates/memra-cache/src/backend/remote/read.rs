//! Finding a prompt's records in the store, and reading them.

use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::{BATCH_BYTES, Keys, MOST_KEYS, Remote, VALUE_BYTES, tails};
use crate::format::{Flaw, Header, Name, chain};
use crate::index::Prompt;
use crate::index::hit::Hit;
use crate::request::runtime::Runtime;
use crate::tiering::load::{Arrival, Wanted};
use crate::{Checkpoint, Error, Result, Tier};

/// How many checkpoints' headers are read for one prompt.
const MOST_CANDIDATES: usize = 16;

impl Remote {
    /// Finds the store's hit and, if it beats what is resident, starts reading it.
    pub(crate) fn fetch(
        self: &Arc<Self>,
        shared: &Runtime,
        prompt: &Prompt<'_>,
        deadline: Instant,
        waiter: &Sender<()>,
    ) -> Result<()> {
        let (purges, owner) = (shared.purges(), &prompt.scope.owner);
        let keys = self.keys(&owner.tenant, deadline)?;
        let mut names = vec![owner.name];
        (0..prompt.pages())
            .for_each(|page| names.push(chain(&names[page], &prompt.page_key(page))));
        let found = shared.book.lock().find(prompt);
        let (resident_pages, resident) = (found.pages, Hit::best_of(shared, prompt, found).tokens);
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
        shared: &Runtime,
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
