//! Finding a prompt's records in the store, and reading them.

use std::sync::Arc;
use std::time::Instant;

use memra_pinned::Checksum;

use super::{BATCH_BYTES, Keys, Remote, VALUE_BYTES, tails};
use crate::backend::{Match, Query, Records, Wanted};
use crate::error::{Error, Result};
use crate::format::{Flaw, Header, Name, chain};
use crate::model::{Checkpoint, Prompt};

/// How many checkpoints' headers are read for one prompt.
const MOST_CANDIDATES: usize = 16;

/// One tenant's records, as of one epoch.
struct Tenancy {
    remote: Arc<Remote>,
    keys: Keys,
}

impl Remote {
    pub(super) fn search(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        let &Query { ref prompt, resident_pages, resident_tokens, deadline, .. } = query;
        let owner = &prompt.scope.owner;
        let keys = self.keys(&owner.tenant, deadline)?;
        let mut names = vec![owner.name];
        (0..prompt.pages())
            .for_each(|page| names.push(chain(&names[page], &prompt.page_key(page))));
        let headers: Vec<_> =
            names[resident_pages + 1..].iter().map(|name| keys.header(name)).collect();
        let pages = resident_pages
            + self.touch(&headers, deadline)?.into_iter().take_while(|&there| there).count();
        let mut checkpoints =
            self.checkpoints(prompt, &keys, &names[..=pages], resident_tokens, deadline)?;
        let hit = prompt.choose(pages, checkpoints.iter().map(|(_, checkpoint)| &**checkpoint));
        Ok((hit.tokens > resident_tokens).then(|| Match {
            tokens: hit.tokens,
            pages: names[1..=hit.pages].to_vec(),
            checkpoint: hit.checkpoint.map(|chosen| checkpoints.swap_remove(chosen)),
            records: Arc::new(Tenancy { remote: self, keys }),
        }))
    }

    /// The last few checkpoints beyond `resident` tokens that follow one of `parents`, earliest first.
    fn checkpoints(
        &self,
        prompt: &Prompt<'_>,
        keys: &Keys,
        parents: &[Name],
        resident: usize,
        deadline: Instant,
    ) -> Result<Vec<(Name, Arc<Checkpoint>)>> {
        if self.layout.planes().iter().all(|plane| plane.is_paged()) {
            return Ok(Vec::new());
        }
        let page_tokens = prompt.rules.page_tokens;
        let first = (resident / page_tokens).min(parents.len());
        let lists: Vec<_> = parents[first..].iter().map(|parent| keys.tails(parent)).collect();
        let mut candidates = Vec::new();
        for (page, list) in (first..).zip(self.get(&lists, deadline)?) {
            let lengths =
                tails(list).into_iter().map(|len| len as usize).filter(|&len| len < page_tokens);
            let positions = lengths
                .map(|len| page * page_tokens + len)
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
            let checkpoint = header.fit(&self.layout, self.opaque).ok()??;
            (checkpoint.position() == position).then_some((name, checkpoint))
        };
        Ok(candidates.into_iter().zip(self.get(&headers, deadline)?).filter_map(describe).collect())
    }
}

impl Records for Tenancy {
    fn read(
        &self,
        wanted: &mut [Wanted<'_>],
        deadline: Instant,
        arrived: &mut dyn FnMut(Checksum),
    ) -> Result<()> {
        let Self { remote, keys } = self;
        let record_keys = |wanted: &Wanted<'_>| {
            std::iter::once(keys.header(&wanted.name))
                .chain(keys.values(&wanted.name, wanted.bytes()))
        };
        let all: Vec<String> = wanted.iter().flat_map(record_keys).collect();
        let bytes = wanted.iter().map(Wanted::bytes).sum::<u64>().max(BATCH_BYTES);
        let round_trip = (all.len() as u64 * BATCH_BYTES / bytes).max(1) as usize;
        let mut values = all.chunks(round_trip).flat_map(|keys| match remote.get(keys, deadline) {
            Ok(values) => values.into_iter().map(|value| value.ok_or(Flaw::Cut.into())).collect(),
            Err(error) => vec![Err(Error::from(error))],
        });
        let mut next = || values.next().unwrap_or(Err(Flaw::Cut.into()));
        for wanted in wanted {
            let (header, _) = Header::read_whole(&mut &next()?[..])?;
            let checksum = wanted.accept(&header, &remote.layout, remote.opaque)?;
            let (mut value, mut used, mut left) = (Vec::new(), 0, wanted.bytes());
            for mut room in wanted.memory.iter_mut().map(|room| &mut **room) {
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
            arrived(checksum);
        }
        Ok(())
    }
}
