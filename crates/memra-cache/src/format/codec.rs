//! A header to bytes, and back.

use std::io::Read;
use std::sync::Arc;

use memra_pinned::Checksum;
use memra_pinned::packing::{MAX_SECTION_BYTES, most_bytes};
use sha2::{Digest, Sha256};

use super::{CheckpointHeader, Flaw, Header, Origin, Section, token_bytes};
use crate::model::{Metadata, Model, Value};

/// A header has the oldest format that can describe it, so that older versions read what they can.
const PLAIN_FORMAT: u32 = 1;
const NEWEST_FORMAT: u32 = 2;
const MAGIC: &[u8; 8] = b"MEMRAREC";
/// The magic, the format, the header's size, and a check on those three.
pub(crate) const PREFIX_BYTES: usize = 20;
const DIGEST_BYTES: usize = 32;
const MAX_HEADER_BYTES: usize = 16 << 20;
const ABSENT: u64 = u64::MAX;
const MAX_PAYLOAD_BYTES: u64 = 1 << 44;

impl Header {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let Origin { layout, model, tenant, namespace } = &*self.origin;
        let mut out = Writer(vec![1 + u8::from(self.checkpoint.is_some())]);
        out.raw(&self.plain_bytes.to_le_bytes()).raw(&self.checksum.to_bits().to_le_bytes());
        out.raw(layout).raw(&self.parent).number(self.pages_before);
        out.number(model.layout_version)
            .number(model.rank)
            .sized(model.name.as_bytes())
            .sized(&model.fingerprint);
        out.sized(tenant.as_bytes()).sized(namespace.as_bytes());
        out.sized(&token_bytes(&self.tokens))
            .sized(self.binding.as_ref().map_or(&[], |binding| binding));
        if let Some(CheckpointHeader { tail_len, sizes, metadata }) = &self.checkpoint {
            out.number(*tail_len).number(sizes.len() as u32);
            sizes.iter().for_each(|size| {
                _ = out.raw(&size.map_or(ABSENT, |size| size as u64).to_le_bytes())
            });
            out.number(metadata.iter().len() as u32);
            for (name, value) in metadata.iter() {
                let (tag, bytes) = value.to_tagged();
                out.sized(name.as_bytes()).raw(&[tag]).sized(&bytes);
            }
        }
        if self.sections.is_empty() {
            return seal(PLAIN_FORMAT, &out.0);
        }
        out.number(self.sections.len() as u32);
        for Section { plain, packed } in &self.sections {
            out.raw(&plain.to_le_bytes()).raw(&packed.to_le_bytes());
        }
        seal(NEWEST_FORMAT, &out.0)
    }

    /// Reads the rest of a header that starts with `prefix`, with its size. `None` ends a stream.
    pub(crate) fn read(
        prefix: &[u8; PREFIX_BYTES],
        input: &mut impl Read,
    ) -> Result<Option<(Self, usize)>, Flaw> {
        let bytes = unseal(prefix, input)?;
        let is_packed = prefix[MAGIC.len()..].starts_with(&NEWEST_FORMAT.to_le_bytes());
        match &bytes[PREFIX_BYTES..bytes.len() - DIGEST_BYTES] {
            [0, ..] => Ok(None),
            [kind @ 1..=2, fields @ ..] => {
                let header = Fields(fields).header(*kind == 2, is_packed).ok_or(Flaw::Damaged)?;
                Ok(Some((header, bytes.len())))
            }
            _ => Err(Flaw::Damaged),
        }
    }

    /// Reads a record's header from its first byte.
    pub(crate) fn read_whole(input: &mut impl Read) -> Result<(Self, usize), Flaw> {
        let mut prefix = [0; PREFIX_BYTES];
        input.read_exact(&mut prefix)?;
        Self::read(&prefix, input)?.ok_or(Flaw::Damaged)
    }
}

/// The record that tells a whole stream from one that was cut between records.
pub(crate) fn end_of_stream() -> Vec<u8> {
    seal(PLAIN_FORMAT, &[0])
}

/// The first header of a batch of records in a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchStart {
    pub(crate) records: u32,
    /// The distance from this header to the first payload.
    pub(crate) head_bytes: u32,
}

impl BatchStart {
    pub(crate) const BYTES: usize = PREFIX_BYTES + 9 + DIGEST_BYTES;

    pub(crate) fn encode(self) -> Vec<u8> {
        seal(NEWEST_FORMAT, &Writer(vec![3]).number(self.records).number(self.head_bytes).0)
    }

    pub(crate) fn read(prefix: &[u8; PREFIX_BYTES], input: &mut impl Read) -> Result<Self, Flaw> {
        let bytes = unseal(prefix, input)?;
        let mut fields = Fields(&bytes[PREFIX_BYTES..bytes.len() - DIGEST_BYTES]);
        match (fields.raw(), fields.number(), fields.number()) {
            (Some([3]), Some(records), Some(head_bytes)) => Ok(Self { records, head_bytes }),
            _ => Err(Flaw::Damaged),
        }
    }
}

/// Reads the rest of a header that starts with `prefix`, and returns all of it if it is sound.
fn unseal(prefix: &[u8; PREFIX_BYTES], input: &mut impl Read) -> Result<Vec<u8>, Flaw> {
    let size = header_size(prefix)?;
    let mut bytes = Vec::with_capacity(size.min(8 << 10));
    bytes.extend(prefix);
    // Growing as bytes arrive, so that a size alone allocates nothing.
    input.take((size - PREFIX_BYTES) as u64).read_to_end(&mut bytes)?;
    let (body, digest) = bytes
        .split_at_checked(size - DIGEST_BYTES)
        .filter(|_| bytes.len() == size)
        .ok_or(Flaw::Cut)?;
    if *Sha256::digest(body) == *digest { Ok(bytes) } else { Err(Flaw::Damaged) }
}

fn seal(format: u32, fields: &[u8]) -> Vec<u8> {
    let size = PREFIX_BYTES + fields.len() + DIGEST_BYTES;
    let mut out = Writer(Vec::with_capacity(size));
    out.raw(MAGIC).number(format).number(size as u32);
    let check = Sha256::digest(&out.0);
    out.raw(&check[..4]).raw(fields);
    let digest = Sha256::digest(&out.0);
    out.raw(&digest);
    out.0
}

/// The prefix has its own check, so that a flipped bit is not taken for a newer format.
pub(crate) fn header_size(prefix: &[u8; PREFIX_BYTES]) -> Result<usize, Flaw> {
    if !prefix.starts_with(MAGIC) || Sha256::digest(&prefix[..16])[..4] != prefix[16..] {
        return Err(Flaw::Damaged);
    }
    let mut fields = Fields(&prefix[MAGIC.len()..]);
    match (fields.number(), fields.number().map(|size| size as usize)) {
        (Some(PLAIN_FORMAT..=NEWEST_FORMAT), Some(size))
            if (PREFIX_BYTES + DIGEST_BYTES..=MAX_HEADER_BYTES).contains(&size) =>
        {
            Ok(size)
        }
        (Some(format), _) if format > NEWEST_FORMAT => Err(Flaw::Newer(format)),
        _ => Err(Flaw::Damaged),
    }
}

struct Writer(Vec<u8>);

impl Writer {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn number(&mut self, number: u32) -> &mut Self {
        self.raw(&number.to_le_bytes())
    }

    fn sized(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u32).raw(bytes)
    }
}

/// Bytes still to parse. Nothing is allocated for a length until its bytes are known to be there.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn header(&mut self, is_checkpoint: bool, is_packed: bool) -> Option<Header> {
        let plain_bytes =
            Some(u64::from_le_bytes(self.raw()?)).filter(|&bytes| bytes <= MAX_PAYLOAD_BYTES)?;
        let checksum = Checksum::from_bits(u64::from_le_bytes(self.raw()?));
        let (layout, parent, pages_before) = (self.raw()?, self.raw()?, self.number()?);
        let model = Model {
            layout_version: self.number()?,
            rank: self.number()?,
            name: self.text()?,
            fingerprint: self.sized()?.to_vec(),
        };
        let origin =
            Arc::new(Origin { layout, model, tenant: self.text()?, namespace: self.text()? });
        let (tokens, []) = self.sized()?.as_chunks() else { return None };
        let tokens = tokens.iter().copied().map(u32::from_le_bytes).collect();
        let binding = Some(self.sized()?)
            .filter(|binding| !binding.is_empty())
            .map(TryInto::try_into)
            .transpose()
            .ok()?;
        let checkpoint = if is_checkpoint { Some(self.checkpoint()?) } else { None };
        let sections = if is_packed { self.sections(plain_bytes)? } else { Vec::new() };
        Some(Header {
            origin,
            parent,
            pages_before,
            tokens,
            binding,
            checkpoint,
            plain_bytes,
            checksum,
            sections,
        })
    }

    fn sections(&mut self, mut plain_bytes: u64) -> Option<Vec<Section>> {
        let count = self.number()?;
        let section = |_| {
            let (plain, packed) =
                (u64::from_le_bytes(self.raw()?), u64::from_le_bytes(self.raw()?));
            plain_bytes = plain_bytes.checked_sub(plain)?;
            let is_possible = plain <= MAX_SECTION_BYTES
                && packed.is_multiple_of(16)
                && (plain.div_ceil(4).max(1)..=most_bytes(plain)).contains(&packed);
            is_possible.then_some(Section { plain, packed })
        };
        (0..count).map(section).collect::<Option<_>>().filter(|_| plain_bytes == 0)
    }

    fn checkpoint(&mut self) -> Option<CheckpointHeader> {
        let (tail_len, planes) = (self.number()?, self.number()?);
        let size = |_| {
            Some(
                Some(u64::from_le_bytes(self.raw()?))
                    .filter(|&size| size != ABSENT)
                    .map(|size| size as usize),
            )
        };
        let (sizes, mut metadata) =
            ((0..planes).map(size).collect::<Option<_>>()?, Metadata::new());
        for _ in 0..self.number().filter(|&count| count as usize <= Metadata::MAX_BYTES / 9)? {
            let (name, [tag]) = (self.text()?, self.raw()?);
            metadata = metadata.with(name, Value::from_tagged(tag, self.sized()?)?).ok()?;
        }
        Some(CheckpointHeader { tail_len, sizes, metadata })
    }

    fn raw<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn number(&mut self) -> Option<u32> {
        self.raw().map(u32::from_le_bytes)
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.0.split_off(..len as usize)
    }

    fn text(&mut self) -> Option<String> {
        str::from_utf8(self.sized()?).ok().map(str::to_owned)
    }
}
