//! A digest of a whole hit, for tests and audits.

use std::fmt;

use sha2::{Digest, Sha256};

use super::{Lease, Runtime};
use crate::error::{Error, Result};
use crate::model::{Checkpoint, Key};
use crate::tiering::Reader;

/// The SHA-256 of everything that makes up a hit. See [`Lease::audit_digest`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AuditDigest([u8; 32]);

impl AuditDigest {
    /// Names what is hashed, and how. It is the first thing hashed.
    pub const VERSION: &str = "memra audit 1";

    /// The digest's bytes.
    pub fn to_bytes(self) -> [u8; 32] {
        self.0
    }
}

impl Lease {
    /// Hashes the scope, the layout with each plane's shard, the position, the tokens and bindings,
    /// the checkpoint's metadata and which planes it has, and every byte of state.
    ///
    /// It is the same from every tier and in every process. It blocks, takes 4 MiB of scratch or a packed entry's plain size, and
    /// runs at the speed of SHA-256. An entry that fails its check is dropped, and is an error.
    pub fn audit_digest(&self) -> Result<AuditDigest> {
        let Runtime { tiers, loader, .. } = &*self.runtime;
        let mut hash = Sha256::new_with_prefix(AuditDigest::VERSION);
        hash.update(self.scope.owner.name);
        hash.update((self.tokens() as u64).to_le_bytes());
        let Some(pin) = &self.pin else { return Ok(AuditDigest(hash.finalize().into())) };
        let mut index = tiers.lock();
        // A parked request's pages could otherwise leave the device while they are read.
        let _pin = tiers.pin(&mut index, pin.node());
        let (mut entries, mut described) = (index.entries_to(pin.node()), Vec::new());
        for entry in &entries {
            describe(
                &mut described,
                &index.describe(entry.node.id()).key.as_key(),
                entry.checkpoint.as_deref(),
            );
        }
        let load = loader.load_of(&index, Some(pin.node()));
        drop(index);
        load.wait(None);
        load.fill_in(&mut entries);
        hash.update(described);
        let mut reader = Reader::default();
        for entry in &entries {
            let verified = reader.read(tiers, entry, |bytes| {
                hash.update(bytes);
                Ok(())
            })?;
            if !verified {
                return Err(Error::Corrupt);
            }
        }
        Ok(AuditDigest(hash.finalize().into()))
    }
}

fn describe(out: &mut Vec<u8>, key: &Key<'_>, checkpoint: Option<&Checkpoint>) {
    let mut field =
        |bytes: &[u8]| out.extend((bytes.len() as u64).to_le_bytes().iter().chain(bytes));
    field(&key.tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>());
    field(key.binding.as_ref().map_or(&[], |binding| binding));
    let Some(checkpoint) = checkpoint else { return field(&[]) };
    field(
        &checkpoint
            .sizes
            .iter()
            .flat_map(|size| size.map_or(u64::MAX, |size| size as u64).to_le_bytes())
            .collect::<Vec<_>>(),
    );
    for (name, value) in checkpoint.metadata.iter() {
        field(name.as_bytes());
        let (tag, bytes) = value.to_tagged();
        field(&[&[tag], &bytes[..]].concat());
    }
}

impl fmt::Display for AuditDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::format::hex(&self.0))
    }
}

impl fmt::Debug for AuditDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AuditDigest({self})")
    }
}
