use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;

use crate::backend::{Link, Payloads};
use crate::format::{Name, Origin, end_of_stream};
use crate::index::{Ancestry, NodeRef};
use crate::tiering::{Pin, Scratch};
use crate::{Cache, Error, Lease, Result, Scope};

/// An export under way. The cache goes on serving between its steps.
#[derive(Debug)]
#[must_use = "nothing is written until it is stepped or finished"]
pub struct Export<W> {
    cache: Cache,
    output: W,
    room: u64,
    /// Prompts still to go, the hottest first, and the records of the one under way.
    leaves: std::vec::IntoIter<NodeRef>,
    records: VecDeque<(NodeRef, Link)>,
    /// The name and the scope of each entry that has been written.
    sent: HashMap<NodeRef, (Name, Arc<Origin>)>,
    scratch: Scratch,
    /// Keeps a prompt that is exported alone.
    _pin: Option<Pin>,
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
        self.runtime.reap();
        self.export_leaves(self.tiers().warm_leaves(), output, max_bytes)
    }

    /// Like [`export`](Self::export), for what memory has of one prompt: its pages and its last
    /// checkpoint. Nothing of any other prompt is written, and this one cannot be evicted meanwhile.
    pub fn export_prompt<W: Write>(
        &self,
        scope: &Scope,
        tokens: &[u32],
        output: W,
    ) -> Result<Export<W>> {
        let end = self.runtime.pin_end(&self.runtime.prompt(scope, tokens)?);
        Ok(self.export_pinned(end.map(|(pin, _)| pin), output))
    }

    /// Like [`export_prompt`](Self::export_prompt), for a lease's hit. What is still loading is left
    /// out, so [wait](Lease::wait) for the lease first. A parked request is refused.
    pub fn export_lease<W: Write>(&self, lease: &Lease, output: W) -> Result<Export<W>> {
        Ok(self.export_pinned(self.runtime.pin_hit(lease)?, output))
    }

    fn export_pinned<W: Write>(&self, end: Option<Pin>, output: W) -> Export<W> {
        let leaves = end.iter().map(|end| self.tiers().lock().reference(end.node())).collect();
        Export { _pin: end, ..self.export_leaves(leaves, output, u64::MAX) }
    }

    fn export_leaves<W: Write>(
        &self,
        leaves: Vec<NodeRef>,
        output: W,
        max_bytes: u64,
    ) -> Export<W> {
        Export {
            cache: self.clone(),
            output,
            room: max_bytes.saturating_sub(end_of_stream().len() as u64),
            leaves: leaves.into_iter(),
            records: VecDeque::new(),
            sent: HashMap::new(),
            scratch: Scratch::default(),
            _pin: None,
            exported: Exported::default(),
        }
    }
}

impl<W: Write> Export<W> {
    /// Writes one record, and returns whether there may be more.
    pub fn step(&mut self) -> Result<bool> {
        while self.records.is_empty() {
            let Some(leaf) = self.leaves.next() else { return Ok(false) };
            self.records = self.records_to(leaf).unwrap_or_default();
        }
        let Some((node, Link { name, header, .. })) = self.records.pop_front() else {
            return Ok(false);
        };
        let fetched = self.cache.tiers().fetch(&[node], &self.scratch)?;
        let payload = fetched.list().pop().filter(|_| fetched.verify() == 1);
        let record =
            payload.map(|payload| (header.with_sections(&payload.sections), payload.pieces));
        let sized = record.map(|(header, pieces)| (header.encode(), header.stored_bytes(), pieces));
        let fits =
            |(encoded, bytes, _): &(Vec<u8>, u64, _)| encoded.len() as u64 + bytes <= self.room;
        let Some((encoded, bytes, pieces)) = sized.filter(fits) else {
            self.records.clear();
            return Ok(true);
        };
        for piece in std::iter::once(&encoded[..]).chain(pieces) {
            self.output.write_all(piece).map_err(Error::io("write the export"))?;
        }
        self.sent.insert(node, (name, header.origin));
        let bytes = encoded.len() as u64 + bytes;
        self.room -= bytes;
        self.exported.bytes += bytes;
        self.exported.entries += 1;
        Ok(true)
    }

    /// The records of a prompt that have not been written, unless it is to be left out.
    fn records_to(&mut self, leaf: NodeRef) -> Option<VecDeque<(NodeRef, Link)>> {
        let tiers = self.cache.tiers();
        let index = tiers.lock_last();
        let Ancestry { start, entries } =
            index.ancestry(index.resolve(leaf)?, |node| self.sent.contains_key(&node));
        drop(index);
        let (parent, origin) = start.map_or_else(
            |owner| (owner.name, Origin::of(&owner)),
            |known| self.sent[&known].clone(),
        );
        if origin.model.fingerprint.is_empty() {
            self.exported.unfingerprinted += 1;
            return None;
        }
        let links = tiers.links(&origin, parent, &entries, false);
        let size = |Link { header, .. }: &Link| header.encode().len() as u64 + header.plain_bytes;
        // Where a hit needs its checkpoint, part of a prompt is of no use.
        let fits = !self.cache.layout().needs_checkpoint()
            || links.iter().map(size).sum::<u64>() <= self.room;
        fits.then(|| entries.into_iter().zip(links).collect())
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
