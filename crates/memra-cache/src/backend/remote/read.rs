//! Finding a prompt's records in the store, and reading them.

use std::sync::Arc;
use std::time::Instant;

use memra_pinned::Checksum;

use super::{BATCH_BYTES, Keys, MOST_KEYS, Remote, VALUE_BYTES, tails};
use crate::backend::{Backend, Match, Query, Record, Records, Wanted};
use crate::error::{Error, Result};
use crate::format::{Flaw, Header, Name, chain};
use crate::model::{Checkpoint, Prompt};

/// A prompt's checkpoints are looked for from the last, so many at a time, until enough are found.
const CANDIDATES: usize = 64;
const ENOUGH_CHECKPOINTS: usize = 16;
/// How many pages the first round trip asks for. Most searches end within them.
const FIRST_PAGES: usize = 64;

/// One tenant's records, as of one epoch.
struct Tenancy {
    remote: Arc<Remote>,
    keys: Keys,
    /// The hit's checkpoint. Another machine may replace it with one that has other metadata.
    checkpoint: Option<Header>,
}

impl Remote {
    pub(super) fn search(self: Arc<Self>, query: &Query<'_>) -> Result<Option<Match>> {
        let &Query { ref prompt, resident_pages, resident_tokens, deadline, .. } = query;
        let owner = &prompt.scope.owner;
        let Ok(keys) = self.keys(&owner.tenant, deadline)? else { return Ok(None) };
        let mut names = vec![owner.name];
        (0..prompt.pages())
            .for_each(|page| names.push(chain(&names[page], &prompt.page_key(page))));
        let (resident, beyond) = names[1..].split_at(resident_pages);
        let mut pages: Vec<_> =
            resident.iter().map(|&name| Record { name, ..Record::default() }).collect();
        self.find_pages(&keys, beyond, deadline, &mut pages)?;
        let mut checkpoints =
            self.checkpoints(prompt, &keys, &names[..=pages.len()], resident_tokens, deadline)?;
        let hit =
            prompt.choose(pages.len(), checkpoints.iter().map(|(_, checkpoint)| &**checkpoint));
        if hit.tokens <= resident_tokens {
            return Ok(None);
        }
        pages.truncate(hit.pages);
        let (header, checkpoint) =
            hit.checkpoint.map(|chosen| checkpoints.swap_remove(chosen)).unzip();
        self.renew_hit(&keys, &pages, header.as_ref(), query);
        let record =
            header.as_ref().map(|header| Record { name: header.name(), packed: header.packed() });
        Ok(Some(Match {
            tokens: hit.tokens,
            pages,
            checkpoint: record.zip(checkpoint),
            records: Arc::new(Tenancy { remote: self, keys, checkpoint: header }),
        }))
    }

    /// Adds the first of `names` that the store has to `pages`.
    fn find_pages(
        &self,
        keys: &Keys,
        mut names: &[Name],
        deadline: Instant,
        pages: &mut Vec<Record>,
    ) -> Result<()> {
        let mut most = FIRST_PAGES;
        while let Some(names @ [_, ..]) = names.split_off(..most.min(names.len())) {
            let headers: Vec<_> = names.iter().map(|name| keys.header(name)).collect();
            for (&name, value) in names.iter().zip(self.peek(&headers, deadline)?) {
                let Some(value) = value else { return Ok(()) };
                // A damaged header is reported when its record is read.
                let packed = self.parse(&value, &name).map(|(header, _)| header.packed());
                pages.push(Record { name, packed: packed.unwrap_or_default() });
            }
            most = MOST_KEYS;
        }
        Ok(())
    }

    /// The last few checkpoints beyond `resident` tokens that follow one of `parents`, earliest first.
    fn checkpoints(
        &self,
        prompt: &Prompt<'_>,
        keys: &Keys,
        parents: &[Name],
        resident: usize,
        deadline: Instant,
    ) -> Result<Vec<(Header, Arc<Checkpoint>)>> {
        if self.layout.planes().iter().all(|plane| plane.is_paged()) {
            return Ok(Vec::new());
        }
        let page_tokens = prompt.rules.page_tokens;
        let first = (resident / page_tokens).min(parents.len());
        let lists: Vec<_> = parents[first..].iter().map(|parent| keys.tails(parent)).collect();
        let mut candidates = Vec::new();
        for (page, list) in (first..).zip(self.peek(&lists, deadline)?) {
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
        let mut found = Vec::new();
        for candidates in candidates.rchunks(CANDIDATES) {
            let headers: Vec<_> = candidates.iter().map(|(_, name)| keys.header(name)).collect();
            let describe = |(&(position, name), value): (&(usize, Name), Option<Vec<u8>>)| {
                let (header, checkpoint) = self.parse(&value?, &name).ok()?;
                Some((header, checkpoint.filter(|checkpoint| checkpoint.position() == position)?))
            };
            let values = self.peek(&headers, deadline)?;
            found.extend(candidates.iter().zip(values).rev().filter_map(describe));
            if found.len() >= ENOUGH_CHECKPOINTS {
                break;
            }
        }
        found.reverse();
        Ok(found)
    }

    /// A hit is a use. All of it is renewed or none, so that no page outlives the one before it.
    fn renew_hit(
        &self,
        keys: &Keys,
        pages: &[Record],
        checkpoint: Option<&Header>,
        query: &Query<'_>,
    ) {
        let old_pages = query.resident_pages.min(pages.len());
        let new_bytes = checkpoint.map_or(0, Header::stored_bytes);
        let new_pages =
            (pages.len() - old_pages) as u64 + new_bytes / self.layout.page_bytes().max(1);
        if old_pages > 0 && !self.needs_renewal(Default::default(), old_pages as u64, new_pages) {
            return;
        }
        let (now, mut all) = (Instant::now(), Vec::new());
        for (page, Record { name, packed }) in (0..).zip(pages) {
            let bytes = packed.stored_bytes(self.layout.page_bytes());
            all.extend(keys.all(name, bytes).map(|key| (key, self.life(now, page))));
        }
        if let Some(header) = checkpoint {
            let its_keys = keys.all(&header.name(), header.stored_bytes());
            let life = self.life(now, header.pages_before);
            all.extend(its_keys.chain([keys.tails(&header.parent)]).map(|key| (key, life)));
        }
        // A store that takes no writes can still be read.
        let _ = self.touch(&all, query.deadline);
    }

    /// The header of the record `name`, and its checkpoint if it is one.
    fn parse(
        &self,
        mut value: &[u8],
        name: &Name,
    ) -> Result<(Header, Option<Arc<Checkpoint>>), Flaw> {
        let (header, _) = Header::read_whole(&mut value)?;
        let checkpoint = header.fit(&self.layout, self.opaque)?;
        if header.name() == *name { Ok((header, checkpoint)) } else { Err(Flaw::Damaged) }
    }
}

impl Records for Tenancy {
    fn read(
        &self,
        wanted: &mut [Wanted<'_>],
        deadline: Instant,
        arrived: &mut dyn FnMut(&[Checksum]),
    ) -> Result<()> {
        let Self { remote, keys, checkpoint } = self;
        let record_keys = |wanted: &Wanted<'_>| {
            let name = &wanted.record.name;
            std::iter::once(keys.header(name)).chain(keys.values(name, wanted.bytes))
        };
        let all: Vec<String> = wanted.iter().flat_map(record_keys).collect();
        let bytes = wanted.iter().map(|wanted| wanted.bytes).sum::<u64>().max(BATCH_BYTES);
        let round_trip = (all.len() as u64 * BATCH_BYTES / bytes).max(1) as usize;
        let mut values =
            all.chunks(round_trip).flat_map(|keys| match remote.peek(keys, deadline) {
                Ok(values) => {
                    values.into_iter().map(|value| value.ok_or(Flaw::Cut.into())).collect()
                }
                Err(error) => vec![Err(Error::from(error))],
            });
        let mut next = || values.next().unwrap_or(Err(Flaw::Cut.into()));
        for wanted in wanted {
            let (header, _) = remote.parse(&next()?, &wanted.record.name)?;
            if header.packed() != wanted.record.packed
                || header.stored_bytes() != wanted.bytes
                || header.checkpoint.is_some() && checkpoint.as_ref() != Some(&header)
            {
                return Err(Flaw::Damaged.into());
            }
            let (mut value, mut used, mut left) = (Vec::new(), 0, wanted.bytes);
            for mut room in wanted.first(left) {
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
            arrived(&[header.checksum]);
        }
        Ok(())
    }
}
