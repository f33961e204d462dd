//! Records as bytes: the one format of everything that leaves the process.
//! `docs/storage-format.md` specifies it.

mod codec;
mod payload;

use std::io;
use std::sync::Arc;

use memra_pinned::Checksum;
use sha2::{Digest, Sha256};

pub(crate) use codec::{BatchStart, PREFIX_BYTES, end_of_stream, header_size};
pub(crate) use payload::{Payload, Section};

use crate::error::Error;
use crate::model::{
    Checkpoint, Key, Kind, Layout, Metadata, Model, Owner, Packed, Plane, Role, Shape, scope_name,
};

/// A link in the SHA-256 chain that starts with a scope's name.
pub(crate) type Name = [u8; 32];

/// Everything about an entry but its bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub(crate) origin: Arc<Origin>,
    pub(crate) parent: Name,
    /// How many pages come before it.
    pub(crate) pages_before: u32,
    pub(crate) tokens: Vec<u32>,
    pub(crate) binding: Option<[u8; 32]>,
    pub(crate) checkpoint: Option<CheckpointHeader>,
    /// The size and the checksum of its plain bytes.
    pub(crate) plain_bytes: u64,
    pub(crate) checksum: Checksum,
    /// Empty if the payload is plain.
    pub(crate) sections: Vec<Section>,
}

/// The layout and scope that a record belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub(crate) layout: [u8; 32],
    pub(crate) model: Model,
    pub(crate) tenant: String,
    pub(crate) namespace: String,
}

#[derive(Clone, Debug)]
pub(crate) struct CheckpointHeader {
    pub(crate) tail_len: u32,
    sizes: Box<[Option<usize>]>,
    metadata: Metadata,
}

/// Metadata is compared by its bytes, so that a NaN equals itself.
impl PartialEq for CheckpointHeader {
    fn eq(&self, other: &Self) -> bool {
        (self.tail_len, &self.sizes, self.metadata.to_tagged())
            == (other.tail_len, &other.sizes, other.metadata.to_tagged())
    }
}

/// Why bytes are not a record that this version can use.
#[derive(Debug)]
pub(crate) enum Flaw {
    Damaged,
    Cut,
    Newer(u32),
    Io(io::Error),
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Cut } else { Self::Io(error) }
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Damaged => Self::Corrupt,
            Flaw::Cut => Self::io("read a record")(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "it is cut short",
            )),
            Flaw::Newer(format) => Self::NewerFormat(format),
            Flaw::Io(cause) => Self::io("read a record")(cause),
        }
    }
}

pub(crate) fn chain(parent: &Name, key: &Key<'_>) -> Name {
    let mut hash = Sha256::new_with_prefix("memra record 1").chain_update(parent);
    hash.update([u8::from(key.role == Role::Checkpoint), u8::from(key.binding.is_some())]);
    hash.update(key.binding.unwrap_or_default());
    hash.update(key.tail_len.to_le_bytes());
    hash.update(token_bytes(key.tokens));
    hash.finalize().into()
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

fn token_bytes(tokens: &[u32]) -> Vec<u8> {
    tokens.iter().flat_map(|token| token.to_le_bytes()).collect()
}

impl Origin {
    pub(crate) fn of(owner: &Owner) -> Arc<Self> {
        let (layout, model) = (owner.generation.layout, owner.generation.model.clone());
        Arc::new(Self {
            layout,
            model,
            tenant: owner.tenant.clone(),
            namespace: owner.namespace.clone(),
        })
    }

    pub(crate) fn name(&self) -> Name {
        scope_name(&self.layout, &self.model, &self.tenant, &self.namespace)
    }
}

impl Header {
    /// Describes a checkpoint, or with none, a page. `follows` is the name of the record before
    /// it, and how many pages that completes.
    pub(crate) fn new(
        layout: &Layout,
        origin: &Arc<Origin>,
        (parent, pages_before): (Name, u32),
        key: &Key<'_>,
        checkpoint: Option<&Checkpoint>,
        checksum: Checksum,
    ) -> Self {
        Self {
            origin: origin.clone(),
            parent,
            pages_before,
            tokens: key.tokens.to_vec(),
            binding: key.binding,
            checkpoint: checkpoint.map(|checkpoint| CheckpointHeader {
                tail_len: key.tail_len,
                sizes: checkpoint.sizes.clone(),
                metadata: checkpoint.metadata.clone(),
            }),
            plain_bytes: checkpoint
                .map_or(layout.page_bytes(), |checkpoint| checkpoint.shape.bytes),
            checksum,
            sections: Vec::new(),
        }
    }

    pub(crate) fn with_sections(&self, sections: &[Section]) -> Self {
        Self { sections: sections.to_vec(), ..self.clone() }
    }

    pub(crate) fn packed(&self) -> Packed {
        self.sections.iter().map(|section| section.packed).collect()
    }

    /// The size of the payload as it is stored.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.packed().stored_bytes(self.plain_bytes)
    }

    /// The payload that this header describes, given its stored bytes.
    pub(crate) fn payload<'a>(&self, pieces: Vec<&'a [u8]>) -> Payload<'a> {
        Payload { sections: self.sections.clone(), pieces }
    }

    pub(crate) fn key(&self) -> Key<'_> {
        let role = if self.checkpoint.is_some() { Role::Checkpoint } else { Role::Page };
        let tail_len = self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.tail_len);
        Key { role, tokens: &self.tokens, tail_len, binding: self.binding }
    }

    pub(crate) fn name(&self) -> Name {
        chain(&self.parent, &self.key())
    }

    /// Whether this is a checkpoint with a plane that `other` lacks.
    pub(crate) fn has_planes_beyond(&self, other: &Checkpoint) -> bool {
        self.checkpoint.as_ref().is_some_and(|ours| !other.covers(&ours.sizes))
    }

    /// Checks every size against `layout`, and returns the checkpoint if this is one.
    pub(crate) fn fit(
        &self,
        layout: &Layout,
        opaque: bool,
    ) -> Result<Option<Arc<Checkpoint>>, Flaw> {
        let (page_tokens, own_tokens) =
            (layout.page_tokens(), self.tokens.len().checked_sub(layout.lookahead()));
        let Some(CheckpointHeader { tail_len, sizes, metadata }) = &self.checkpoint else {
            let fits = own_tokens == Some(page_tokens) && self.has_shape(layout.page());
            return if fits { Ok(None) } else { Err(Flaw::Damaged) };
        };
        let start = self.pages_before as usize * page_tokens;
        let tokens = start..start + *tail_len as usize;
        let sized = |(plane, size): (&Plane, &Option<usize>)| {
            plane.optional || size.is_some() == (plane.kind != Kind::Rows)
        };
        if own_tokens != Some(tokens.len())
            || tokens.len() >= page_tokens
            || tokens.end == 0
            || !tokens.end.is_multiple_of(layout.alignment())
            || sizes.len() != layout.planes().len()
            || !layout.planes().iter().zip(sizes).all(sized)
        {
            return Err(Flaw::Damaged);
        }
        let checkpoint = Checkpoint::new(layout, tokens, sizes.clone(), metadata.clone(), opaque);
        if self.has_shape(&checkpoint.shape) {
            Ok(Some(Arc::new(checkpoint)))
        } else {
            Err(Flaw::Damaged)
        }
    }

    fn has_shape(&self, shape: &Shape) -> bool {
        let parts = shape.parts.iter().map(|part| part.bytes.end - part.bytes.start);
        self.plain_bytes == shape.bytes
            && (self.sections.is_empty()
                || parts.eq(self.sections.iter().map(|section| section.plain)))
    }
}
