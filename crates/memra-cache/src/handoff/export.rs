use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;

use crate::format::{Header, Name, end_of_stream};
use crate::index::NodeRef;
use crate::request::runtime::Runtime;
use crate::tiering::lower::{Chain, warm_leaves};
use crate::tiering::read::Reader;
use crate::{Cache, Error, Result};

/// An export under way. It holds nothing between steps, so the cache goes on serving.
#[derive(Debug)]
#[must_use = "nothing is written until it is stepped or finished"]
pub struct Export<W> {
    shared: Arc<Runtime>,
    output: W,
    room: u64,
    /// Prompts still to go, the hottest first, and the records of the one under way.
    leaves: std::vec::IntoIter<NodeRef>,
    records: VecDeque<((NodeRef, Header), Name)>,
    sent: HashMap<NodeRef, Name>,
    reader: Reader,
    exported: Exported,
}

/// What an export wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// Pages and checkpoints.
    pub entries: u64,
    /// The size of the stream.
    pub bytes: u64,
    /// Prompts left out because their model has no [fingerprint](crate::Model::with_fingerprint).
    pub unfingerprinted: u64,
}

impl Cache {
    /// Starts writing what the device and host tiers hold to `output`, the most recently used
    /// prompts first, in at most `max_bytes`. The closing record, of 53 bytes, is always written.
    ///
    /// ```
    /// # use memra_cache::{Attention, Cache, Layout, Model};
    /// # use memra_core::{DType, Device};
    /// # let layout = Layout::dense(&Device::cpu(), 16, 2, Attention::new(2, 8, DType::F16))?;
    /// # let [old, new] = [(); 2].map(|()| Cache::builder(&layout).host_budget(1 << 20).build().unwrap());
    /// let mut bytes = Vec::new(); // or a file, or a socket
    /// let exported = old.export(&mut bytes, u64::MAX).finish()?;
    ///
    /// let scope = new.load_model(Model::new("llama").with_fingerprint("sha256:9f2c"))?;
    /// let imported = new.import(bytes.as_slice()).finish()?;
    /// assert!(imported.entries == exported.entries && !imported.cut);
    /// # Ok::<(), memra_cache::Error>(())
    /// ```
    pub fn export<W: Write>(&self, output: W, max_bytes: u64) -> Export<W> {
        self.shared.reap();
        Export {
            shared: self.shared.clone(),
            output,
            room: max_bytes.saturating_sub(end_of_stream().len() as u64),
            leaves: warm_leaves(&self.shared.book.lock()).into_iter(),
            records: VecDeque::new(),
            sent: HashMap::new(),
            reader: Reader::default(),
            exported: Exported::default(),
        }
    }
}

impl<W: Write> Export<W> {
    /// Writes one record, and returns whether there may be more.
    pub fn step(&mut self) -> Result<bool> {
        while self.records.is_empty() {
            let Some(leaf) = self.leaves.next() else { return Ok(false) };
            let Some((mut chain, known)) =
                Chain::below(&self.shared, leaf, |node| self.sent.contains_key(node))
            else {
                continue;
            };
            if chain.owner.generation.model.fingerprint.is_empty() {
                self.exported.unfingerprinted += 1;
                continue;
            }
            let names =
                chain.name_from(0, known.map_or(chain.owner.name, |known| self.sent[&known]));
            let bytes = || {
                chain
                    .links
                    .iter()
                    .map(|(_, header)| header.encode(1).len() as u64 + header.payload_bytes)
                    .sum::<u64>()
            };
            if !self.shared.layout.needs_checkpoint() || bytes() <= self.room {
                self.records = chain.links.into_iter().zip(names).collect();
            }
        }
        let Some(((node, header), name)) = self.records.pop_front() else { return Ok(false) };
        let mut encoded = header.encode(1);
        let bytes = encoded.len() as u64 + header.payload_bytes;
        // The header goes with the first bytes, so that nothing is written of an entry that has gone.
        let mut write = |payload: &[u8]| {
            self.output
                .write_all(&std::mem::take(&mut encoded))
                .and_then(|()| self.output.write_all(payload))
                .map_err(Error::io("write the export"))
        };
        let sound = bytes <= self.room && self.reader.read_node(&self.shared, node, &mut write)?;
        if sound {
            write(&[])?;
            self.sent.insert(node, name);
            self.exported.entries += 1;
        } else {
            self.records.clear();
        }
        if encoded.is_empty() {
            (self.room, self.exported.bytes) = (self.room - bytes, self.exported.bytes + bytes);
        }
        Ok(true)
    }

    /// Writes the rest and the closing record, and flushes.
    pub fn finish(mut self) -> Result<Exported> {
        while self.step()? {}
        let end = end_of_stream();
        self.output
            .write_all(&end)
            .and_then(|()| self.output.flush())
            .map_err(Error::io("write the export"))?;
        Ok(Exported { bytes: self.exported.bytes + end.len() as u64, ..self.exported })
    }
}
