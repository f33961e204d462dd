//! The shared memory, and the cache that is built in it for the first client's layout.

use std::os::fd::{AsFd, OwnedFd};

use memra_core::{Device, ErrorKind};
use memra_pinned::{Arena, Headroom};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::service::protocol::{Query, invalid};
use crate::{Builder, Cache, Error, Layout, Result, Scope};

/// By default the cache keeps the events of about this many tokens, and at most [`MOST_EVENTS`].
const EVENT_TOKENS: usize = 1 << 22;
pub(super) const MOST_EVENTS: usize = 1 << 16;

pub(super) type Configure = Box<dyn FnMut(Builder) -> Result<Builder> + Send>;

pub(super) struct Holdings {
    pub(super) file: OwnedFd,
    pub(super) host_bytes: usize,
    arena: Arena,
    configure: Configure,
    pub(super) cache: Option<Cache>,
}

impl Holdings {
    pub(super) fn new(host_bytes: u64, configure: Configure) -> Result<Self> {
        if host_bytes == 0 {
            return Err(Error::Configuration("a shared cache needs host memory".into()));
        }
        Headroom::check(host_bytes as usize)?;
        let host_bytes = (host_bytes as usize).next_multiple_of(Arena::ALIGNMENT);
        let file = sealed_file(host_bytes)
            .map_err(|cause| Error::io("create shared memory")(cause.into()))?;
        // SAFETY: the file's size is sealed. A rank writes only the frames of its store, which this
        // process does not read until the rank has reported, or reuse until it has stopped.
        let arena = unsafe { Arena::share(&Device::cpu(), file.as_fd(), host_bytes) }?;
        Ok(Self { file, host_bytes, arena, configure, cache: None })
    }

    /// Builds the cache for the first layout, and refuses any other.
    pub(super) fn admit(&mut self, layout: &Layout) -> Result<()> {
        match &self.cache {
            Some(cache) if cache.layout_digest == layout.digest(false) => Ok(()),
            Some(cache) => Err(other_layout(cache.layout(), layout)),
            None if layout.page_bytes() > self.host_bytes as u64 => {
                Err(Error::Configuration(format!(
                    "a host tier of {} bytes has no room for a page of {}",
                    self.host_bytes,
                    layout.page_bytes()
                )))
            }
            None => {
                let events = (EVENT_TOKENS / layout.page_tokens()).min(MOST_EVENTS);
                let builder = (self.configure)(Cache::builder(layout).events(events))?;
                self.cache = Some(builder.build_shared(self.arena.lease(self.host_bytes)?)?);
                Ok(())
            }
        }
    }

    pub(super) fn cache(&self) -> Result<&Cache> {
        self.cache.as_ref().ok_or_else(|| Error::Owner {
            kind: ErrorKind::TryLater,
            reason: "no engine has connected yet, so its tiers are not open".into(),
        })
    }

    /// The cache, and a query's scope and tokens in it.
    pub(super) fn resolve(&self, query: &Query) -> Result<(&Cache, Scope, Vec<u32>)> {
        let (cache, mut tokens) = (self.cache()?, Vec::new());
        query.tokens.append_to(cache.layout(), &mut tokens)?;
        let model =
            Scope::first(query.model.clone(), cache.layout_digest, cache.runtime.id.clone());
        Ok((cache, query.scope(&model)?, tokens))
    }
}

/// A file in memory that no process can shrink under another's mapping.
fn sealed_file(bytes: usize) -> rustix::io::Result<OwnedFd> {
    let file = memfd_create("memra-cache", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, bytes as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn other_layout(held: &Layout, given: &Layout) -> Error {
    let describe = |layout: &Layout| {
        format!(
            "{} planes on {} ranks, in pages of {} tokens and {} bytes",
            layout.planes().len(),
            layout.ranks(),
            layout.page_tokens(),
            layout.page_bytes()
        )
    };
    let (held, given) = (describe(held), describe(given));
    let given =
        if held == given { "other names, types, windows, keys or alignment" } else { &given };
    invalid(format!(
        "it holds another layout ({held}), and this one has {given}: give each layout an owner of its own"
    ))
}
