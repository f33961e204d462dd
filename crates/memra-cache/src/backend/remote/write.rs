//! Writing the records that the store lacks, and renewing those that it has.

use std::time::Instant;

use super::{BATCH_BYTES, Keys, MOST_TAILS, Remote, VALUE_BYTES, tails};
use crate::backend::{Chain, Link, Source, Stop, Written, after};
use crate::format::Header;

impl Remote {
    pub(super) fn write_chain(
        &self,
        chain: &Chain,
        source: &dyn Source,
        written: &mut Written,
    ) -> Result<(), Stop> {
        // The epoch comes first: if a purge has replaced it, the entries are gone too.
        let keys = self.keys_for_writing(&chain.owner.tenant, after(self.timeout))?;
        let present = self.renew_present(chain, &keys)?;
        while written.links < present.len() {
            if present[written.links] {
                written.links += 1;
                continue;
            }
            let batch = chain.batch_from(written.links, BATCH_BYTES);
            let absent = present[batch].iter().take_while(|&&present| !present).count();
            self.write_batch(chain, &keys, absent, source, written)?;
        }
        self.list_checkpoint(chain, &keys)
    }

    /// Which links the store has whole. It fails if the store has lost the record before them.
    fn renew_present(&self, chain: &Chain, keys: &Keys) -> Result<Vec<bool>, Stop> {
        let parent = (chain.parent != chain.owner.name).then_some(&chain.parent);
        let wanted = || chain.links.iter().filter(|link| !link.replaces);
        let names = parent.into_iter().chain(wanted().map(|link| &link.name));
        let asked: Vec<_> = names.map(|name| keys.header(name)).collect();
        let mut values = self.peek(&asked, after(self.timeout))?.into_iter();
        if parent.is_some() && values.next().flatten().is_none() {
            return Err(Stop::Orphaned);
        }
        let its_keys = |link: &Link| -> Option<Vec<_>> {
            let value = if link.replaces { None } else { values.next().flatten() };
            let (found, _) = Header::read_whole(&mut &value?[..]).ok()?;
            // Another machine may have just renewed it, and its life must not be cut.
            let life = self.life(Instant::now(), found.pages_before);
            let is_it = found.name() == link.name && found.checkpoint == link.header.checkpoint;
            is_it.then(|| {
                keys.all(&link.name, found.stored_bytes()).map(|key| (key, life)).collect()
            })
        };
        let records: Vec<_> = chain.links.iter().map(its_keys).collect();
        let all: Vec<_> = records.iter().flatten().flatten().cloned().collect();
        let mut there = self.touch(&all, after(self.timeout))?.into_iter();
        let mut is_whole =
            |keys: &Vec<_>| there.by_ref().take(keys.len()).filter(|&there| !there).count() == 0;
        Ok(records.iter().map(|keys| keys.as_ref().is_some_and(&mut is_whole)).collect())
    }

    /// Writes the next `count` links. Each header follows its payload, so it is never found first.
    fn write_batch(
        &self,
        chain: &Chain,
        keys: &Keys,
        count: usize,
        source: &dyn Source,
        written: &mut Written,
    ) -> Result<(), Stop> {
        let links = written.links..written.links + count;
        let payloads = source.fetch(links.clone())?;
        let (sound, mut values, mut bytes) = (payloads.verify(), Vec::new(), 0);
        for (link, payload) in chain.links[links].iter().zip(payloads.list()).take(sound) {
            let header = link.header.with_sections(&payload.sections);
            let life = self.life(chain.renewed, header.pages_before);
            let parts = in_values(&payload.pieces).chain([header.encode()]);
            for (key, value) in keys.all(&link.name, header.stored_bytes()).zip(parts) {
                bytes += value.len() as u64;
                values.push((key, value, life));
                if bytes >= BATCH_BYTES {
                    self.put(&std::mem::take(&mut values), after(self.timeout))?;
                    written.bytes += std::mem::take(&mut bytes);
                }
            }
        }
        self.put(&values, after(self.timeout))?;
        (written.links, written.bytes) = (written.links + sound, written.bytes + bytes);
        if sound < count { Err(Stop::Gone) } else { Ok(()) }
    }

    /// Two machines can lose each other's update here. That is a miss, until the next store.
    fn list_checkpoint(&self, chain: &Chain, keys: &Keys) -> Result<(), Stop> {
        let Some(Header { parent, pages_before, checkpoint: Some(checkpoint), .. }) =
            chain.links.last().map(|last| &last.header)
        else {
            return Ok(());
        };
        let key = keys.tails(parent);
        let listed = self.peek(std::slice::from_ref(&key), after(self.timeout))?.pop().flatten();
        let others = tails(listed).into_iter().filter(|&len| len != checkpoint.tail_len);
        let lengths = std::iter::once(checkpoint.tail_len).chain(others).take(MOST_TAILS);
        let life = self.life(Instant::now(), *pages_before);
        Ok(self.put(
            &[(key, lengths.flat_map(u32::to_le_bytes).collect(), life)],
            after(self.timeout),
        )?)
    }
}

/// Cuts a payload into values.
fn in_values<'a>(pieces: &'a [&[u8]]) -> impl Iterator<Item = Vec<u8>> + 'a {
    let (mut pieces, mut piece) = (pieces.iter(), &[][..]);
    std::iter::from_fn(move || {
        let mut value = Vec::new();
        while value.len() < VALUE_BYTES as usize {
            if piece.is_empty() {
                let Some(next) = pieces.next() else { break };
                piece = next;
            }
            value.extend(piece.split_off(..piece.len().min(VALUE_BYTES as usize - value.len()))?);
        }
        (!value.is_empty()).then_some(value)
    })
}
