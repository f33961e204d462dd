//! Writing the records that the store lacks.

use super::{BATCH_BYTES, MOST_KEYS, MOST_TAILS, Remote, VALUE_BYTES, tails};
use crate::Result;
use crate::format::{Header, Name};
use crate::request::runtime::Runtime;
use crate::tiering::lower::after;
use crate::tiering::read::Reader;
use crate::tiering::spill::{Chain, Sink};

impl Sink for Remote {
    fn write(&self, shared: &Runtime, chain: &mut Chain, readers: &mut [Reader]) -> Result<bool> {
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
                .tree
                .resolve(*node)
                .is_some_and(|id| std::mem::take(&mut book.tree[id].own_work));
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
