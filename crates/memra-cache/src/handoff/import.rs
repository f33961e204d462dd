use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use crate::format::{Flaw, Header, Name, PREFIX_BYTES, header_size};
use crate::index::{Entry, Index, NodeId, NodeRef, Occasion};
use crate::tiering::{Growth, Pin};
use crate::{Cache, Checkpoint, Result, Scope, Tier};

const STORED: Occasion = Occasion::Store { reply_tokens: 0 };

/// An import under way. Dropping it keeps what has been admitted.
#[derive(Debug)]
#[must_use = "nothing is read until it is stepped or finished"]
pub struct Import<R> {
    cache: Cache,
    input: BufReader<R>,
    ended: bool,
    /// Whether the bytes being passed over have been counted as a damaged record.
    in_damage: bool,
    known: HashMap<Name, NodeRef>,
    /// The end of the prompt under way and its new entries, and the same for each before it.
    last: Option<Pin>,
    fresh: Vec<NodeRef>,
    prompts: Vec<Growth>,
    /// Host frames that it may still take. Beyond them it would evict its own hotter entries.
    frames: u64,
    imported: Imported,
}

/// What an import found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Pages and checkpoints admitted.
    pub entries: u64,
    /// How many records were passed over, by reason.
    pub skipped: BTreeMap<Skip, u64>,
    /// Whether the stream ended before its closing record.
    pub cut: bool,
}

/// Why a record was not imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Skip {
    /// It failed a check.
    Damaged,
    /// It is for another layout.
    OtherLayout,
    /// No model with its name, fingerprint, layout version and rank is loaded.
    OtherModel,
    /// The page before it is not in the cache.
    Orphaned,
    /// The cache has it already.
    Present,
    /// The host tier, or the tenant's share of it, has no room.
    NoRoom,
}

impl Cache {
    /// Starts admitting an [export](Self::export) to the host tier. Load its models first.
    ///
    /// Like a disk, the stream is trusted: checks catch faults, not forgery.
    pub fn import<R: Read>(&self, input: R) -> Import<R> {
        Import {
            cache: self.clone(),
            input: BufReader::new(input),
            ended: false,
            in_damage: false,
            known: HashMap::new(),
            last: None,
            fresh: Vec::new(),
            prompts: Vec::new(),
            frames: self.tiers().lock().capacity(Tier::Host),
            imported: Imported::default(),
        }
    }
}

impl<R: Read> Import<R> {
    /// Reads one record, and returns whether there may be more. A newer format is an error.
    pub fn step(&mut self) -> Result<bool> {
        self.cache.tiers().devices.check_alive()?;
        if !self.ended {
            match self.read_record() {
                Ok(more) => self.ended = !more,
                Err(Flaw::Damaged) => self.skip(Skip::Damaged),
                Err(Flaw::Cut) => (self.ended, self.imported.cut) = (true, true),
                Err(flaw) => return Err(flaw.into()),
            }
        }
        Ok(!self.ended)
    }

    /// Reads the rest.
    pub fn finish(mut self) -> Result<Imported> {
        while self.step()? {}
        self.end_prompt();
        // The hottest came first, and should be the last to go.
        for &Growth { last, .. } in self.prompts.iter().rev() {
            let mut index = self.cache.tiers().lock_last();
            index.resolve(last).into_iter().for_each(|id| index.touch_end(STORED, id));
        }
        self.prompts.iter().for_each(|prompt| self.cache.runtime.spillers.spill(|| prompt.clone()));
        Ok(self.imported)
    }

    fn read_record(&mut self) -> Result<bool, Flaw> {
        let prefix = self.find_prefix()?;
        let header = Header::read(&prefix, &mut self.input).inspect_err(|flaw| {
            // Its payload is passed over next, and is not a second fault.
            if matches!(flaw, Flaw::Damaged) {
                self.in_damage = true;
            }
        });
        let Some((header, _)) = header? else { return Ok(false) };
        let entry = match self.admit(&header) {
            Ok(entry) => entry,
            Err(reason) => {
                if io::copy(&mut self.input.by_ref().take(header.stored_bytes()), &mut io::sink())?
                    < header.stored_bytes()
                {
                    return Err(Flaw::Cut);
                }
                self.skip(reason);
                return Ok(true);
            }
        };
        let (entry, pin) = entry;
        let filled = self.fill(&entry, &header);
        let mut index = self.cache.tiers().lock_last();
        if filled.is_ok() && index.publish(entry.node, header.checksum) {
            self.imported.entries += 1;
            self.fresh.push(entry.node);
            self.known.insert(header.name(), entry.node);
            drop(index);
            self.last = Some(pin);
        } else {
            index.discard(pin.node());
            drop(index);
        }
        filled.map(|()| true)
    }

    /// Reads up to and including the next record's prefix, passing over whatever is not one.
    fn find_prefix(&mut self) -> Result<[u8; PREFIX_BYTES], Flaw> {
        let mut prefix = [0; PREFIX_BYTES];
        self.input.read_exact(&mut prefix)?;
        while matches!(header_size(&prefix), Err(Flaw::Damaged)) {
            if !std::mem::replace(&mut self.in_damage, true) {
                self.skip(Skip::Damaged);
            }
            prefix.rotate_left(1);
            self.input.read_exact(&mut prefix[PREFIX_BYTES - 1..])?;
        }
        self.in_damage = false;
        Ok(prefix)
    }

    /// Gives a record its frames.
    fn admit(&mut self, header: &Header) -> Result<(Entry, Pin), Skip> {
        let (cache, origin) = (self.cache.clone(), &header.origin);
        if origin.layout != cache.layout_digest {
            return Err(Skip::OtherLayout);
        }
        let generation = cache.models.lock().get(&origin.model.name).cloned();
        let generation = generation
            .filter(|loaded| loaded.model == origin.model && !origin.model.fingerprint.is_empty());
        let owner =
            Scope::owner_in(generation.ok_or(Skip::OtherModel)?, &origin.tenant, &origin.namespace);
        let checkpoint = header
            .fit(cache.layout(), cache.tiers().memory.pool().is_some())
            .map_err(|_| Skip::Damaged)?;
        let parent = self.known.get(&header.parent).copied();
        if parent != self.last.as_ref().map(|last| cache.tiers().lock_last().reference(last.node()))
        {
            self.end_prompt();
        }
        let name = header.name();
        let mut index = cache.tiers().lock_last();
        let parent = match parent {
            _ if header.parent == owner.name => {
                index.pin_root(&owner).map_err(|_| Skip::OtherModel)?
            }
            parent => parent
                .and_then(|parent| index.resolve(parent))
                .inspect(|&parent| index.pin(parent))
                .ok_or(Skip::Orphaned)?,
        };
        let id = self
            .append(&mut index, parent, header, name, checkpoint)
            .inspect_err(|_| index.unpin(parent))?;
        Ok((index.entry(id), cache.tiers().own_pin(id)))
    }

    fn append(
        &mut self,
        index: &mut Index,
        parent: NodeId,
        header: &Header,
        name: Name,
        checkpoint: Option<Arc<Checkpoint>>,
    ) -> Result<NodeId, Skip> {
        if index.depth(parent) != header.pages_before as usize || index.checkpoint(parent).is_some()
        {
            return Err(Skip::Damaged);
        }
        if let Some(present) = index.child(parent, &header.key()) {
            self.known.insert(name, index.reference(present));
            return Err(Skip::Present);
        }
        let body = self.cache.tiers().memory.grid.record(
            checkpoint,
            header.tokens.len(),
            &header.packed(),
        );
        let frames = self
            .frames
            .checked_sub(body.first_cost().frames[Tier::Host].into())
            .ok_or(Skip::NoRoom)?;
        let id = index.admit_to_host(parent, &header.key(), &body).map_err(|_| Skip::NoRoom)?;
        self.frames = frames;
        Ok(id)
    }

    fn fill(&mut self, entry: &Entry, header: &Header) -> Result<(), Flaw> {
        self.cache
            .tiers()
            .finish_moves(&entry.after)
            .map_err(|error| Flaw::Io(io::Error::other(error)))?;
        // SAFETY: the frames are pinned, unpublished and ours alone, now that the moves have run.
        let mut frames = unsafe { self.cache.tiers().memory.locate_entry(entry).slices() };
        let checksum = if entry.packed == header.packed() {
            frames.iter_mut().try_for_each(|bytes| self.input.read_exact(bytes))?;
            header.payload(frames.iter().map(|bytes| &**bytes).collect()).checksum()
        } else {
            let mut stored = vec![0; header.stored_bytes() as usize];
            self.input.read_exact(&mut stored)?;
            header.payload(vec![&stored]).unpack_into(&mut frames)
        };
        if checksum == header.checksum { Ok(()) } else { Err(Flaw::Damaged) }
    }

    fn end_prompt(&mut self) {
        if let Some(last) = self.last.take() {
            let mut index = self.cache.tiers().lock_last();
            index.touch_end(STORED, last.node());
            let (last, fresh) = (index.reference(last.node()), std::mem::take(&mut self.fresh));
            self.prompts.push(Growth { known: last, fresh, last });
        }
    }

    fn skip(&mut self, reason: Skip) {
        *self.imported.skipped.entry(reason).or_default() += 1;
    }
}
