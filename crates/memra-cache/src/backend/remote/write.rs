//! Writing the records that the store lacks.

use super::{BATCH_BYTES, MOST_KEYS, MOST_TAILS, Remote, VALUE_BYTES, tails};
use crate::backend::{Chain, Link, Source, Written, after};
use crate::error::Result;

impl Remote {
    pub(super) fn write_chain(&self, chain: &Chain, source: &dyn Source) -> Result<Written> {
        let deadline = || after(self.timeout);
        // The epoch comes first: if a purge has replaced it, the entries are gone too.
        let keys = self.keys(&chain.owner.tenant, deadline())?;
        let record_keys = |Link { name, header, .. }: &Link| {
            keys.values(name, header.payload_bytes).chain([keys.header(name)]).collect()
        };
        let records: Vec<Vec<String>> = chain.links.iter().map(record_keys).collect();
        let parent = (chain.parent != chain.owner.name).then(|| keys.header(&chain.parent));
        let asked: Vec<_> = parent.iter().chain(records.iter().flatten()).cloned().collect();
        let mut there = self.touch(&asked, deadline())?.into_iter();
        if parent.is_some() && there.next() != Some(true) {
            return Ok(Written::Orphaned);
        }

        let mut batch = Vec::<(&str, Vec<u8>)>::new();
        let send = |batch: &mut Vec<(&str, Vec<u8>)>, least: u64| -> Result<()> {
            if batch.len() >= MOST_KEYS
                || batch.iter().map(|(_, value)| value.len() as u64).sum::<u64>() >= least
            {
                self.store.put(
                    &batch.iter().map(|(key, value)| (*key, &value[..])).collect::<Vec<_>>(),
                    deadline(),
                )?;
                batch.clear();
            }
            Ok(())
        };
        let mut links = 0;
        for (Link { header, replaces, .. }, record) in chain.links.iter().zip(&records) {
            let whole =
                there.by_ref().take(record.len()).filter(|&there| there).count() == record.len();
            if whole && !replaces {
                links += 1;
                continue;
            }
            let (mut record, mut value) = (record.iter(), Vec::new());
            let mut left = header.payload_bytes;
            let read = source.read(links, &mut |mut bytes| {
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
            links += 1;
        }
        send(&mut batch, 1)?;

        if let Some((parent, checkpoint)) = chain
            .links
            .last()
            .and_then(|last| Some((last.header.parent, last.header.checkpoint.as_ref()?)))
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
            self.store.put(&[(&key, &list)], deadline())?;
        }
        Ok(Written::Links(links))
    }
}
