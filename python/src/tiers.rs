//! The choices that a cache of one process and a shared one both have.

use std::path::PathBuf;

use memra_cache::{Builder, Eviction, RedisStore};

use crate::arguments::{Seconds, Size, choose, with_options};
use crate::error::{Result, invalid};

const EVICTIONS: [(&str, Eviction); 3] =
    [("adaptive", Eviction::Adaptive), ("lru", Eviction::Lru), ("segmented", Eviction::Segmented)];

/// The keywords of `Cache` and `Owner`, as they were given.
pub struct Tiers {
    pub disk: Option<PathBuf>,
    pub disk_size: Option<Size>,
    pub remote: Option<String>,
    pub eviction: String,
    pub packing: Option<bool>,
    pub tenant_share: Option<f64>,
    pub io_timeout: Option<Seconds>,
}

impl Tiers {
    /// Refuses mistakes now, and gives the function that applies the choices to a builder.
    pub fn checked(self) -> Result<impl Fn(Builder) -> memra_cache::Result<Builder> + Send> {
        let eviction = choose("eviction", &self.eviction, &EVICTIONS)?;
        if self.disk.is_some() != self.disk_size.is_some() {
            return Err(invalid("`disk` and `disk_size` go together"));
        }
        Ok(move |builder: Builder| {
            let builder = with_options!(
                builder.eviction(eviction),
                remote(self.remote.as_deref().map(RedisStore::new).transpose()?),
                packing(self.packing),
                tenant_share(self.tenant_share),
                io_timeout(self.io_timeout.map(|time| time.0)),
            );
            Ok(match self.disk.as_ref().zip(self.disk_size) {
                Some((folder, size)) => builder.disk(folder, size.0),
                None => builder,
            })
        })
    }
}
