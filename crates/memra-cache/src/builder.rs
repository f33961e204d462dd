use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_core::{Device, DeviceId};
use memra_pinned::wait::{Completions, Watcher};
use memra_pinned::{Arena, Blank, Copier};
use parking_lot::Mutex;

use crate::index::{Index, TierPlan};
use crate::memory::{DeviceMemory, Grid, Memory, Slabs};
use crate::request::runtime::{Clock, Runtime, Shard};
use crate::tiering::lower::{Disk, DiskPlan, Lower, Remote};
use crate::tiering::mover::Mover;
use crate::{Cache, Error, Eviction, Layout, Pool, RemoteStore, Result};

const MOST_STAGING: u64 = 256 << 20;

/// A cache's budgets and choices. Every budget is zero until it is set.
#[must_use]
pub struct Builder {
    layout: Layout,
    device_budget: u64,
    device_budgets: Vec<(DeviceId, u64)>,
    pool: Option<Pool>,
    host_budget: u64,
    host_memory: Option<Blank>,
    disk: Option<(PathBuf, u64)>,
    remote: Option<Remote>,
    patience: Duration,
    staging: Option<u64>,
    eviction: Eviction,
    tenant_share: f64,
    events: usize,
    clock: Clock,
}

impl Builder {
    pub(crate) fn new(layout: &Layout) -> Self {
        let start = Instant::now();
        Self {
            layout: layout.clone(),
            device_budget: 0,
            device_budgets: Vec::new(),
            pool: None,
            host_budget: 0,
            host_memory: None,
            disk: None,
            remote: None,
            patience: Duration::from_secs(10),
            staging: None,
            eviction: Eviction::default(),
            tenant_share: 1.0,
            events: 0,
            clock: Box::new(move || start.elapsed()),
        }
    }

    /// Bytes of each device's memory to keep entries in.
    pub fn device_budget(self, bytes: u64) -> Self {
        Self { device_budget: bytes, ..self }
    }

    /// Another budget for one device. An entry has a part on each device, so the tier holds as much
    /// as its tightest budget allows, and allocates no more than that.
    pub fn device_budget_on(mut self, device: &Device, bytes: u64) -> Self {
        self.device_budgets.push((device.id(), bytes));
        self
    }

    /// Makes a paged engine's pool the device tier, in place of a device budget.
    pub fn pool(self, pool: Pool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    /// Bytes of host memory to pin and keep entries in.
    pub fn host_budget(self, bytes: u64) -> Self {
        Self { host_budget: bytes, host_memory: None, ..self }
    }

    /// Makes a lease from the engine's own [`Arena`] the host tier, in place of a host budget.
    pub fn host_memory(self, memory: Blank) -> Self {
        Self { host_budget: memory.len() as u64, host_memory: Some(memory), ..self }
    }

    /// Keeps up to `bytes` in `folder`, which is created if need be and is this cache's alone until
    /// it is dropped. What an earlier cache of the same layout left there is hit again.
    ///
    /// Entries come back through the host tier, so a hit is at most that large. Each model needs a
    /// [fingerprint](crate::Model::with_fingerprint), or [`Cache::load_model`] refuses it.
    ///
    /// ```
    /// # use memra_cache::{Attention, Cache, Layout, Model};
    /// # use memra_core::{DType, Device};
    /// # let layout = Layout::dense(&Device::cpu(), 16, 2, Attention::new(2, 8, DType::F16))?;
    /// # let folder = tempfile::tempdir()?;
    /// let cache = Cache::builder(&layout).host_budget(16 << 20).disk(folder.path(), 1 << 30).build()?;
    /// let scope = cache.load_model(Model::new("llama").with_fingerprint("sha256:9f2c"))?;
    /// // Look up, restore and store as ever. Then, before exiting:
    /// cache.flush()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn disk(self, folder: impl Into<PathBuf>, bytes: u64) -> Self {
        Self { disk: Some((folder.into(), bytes)), ..self }
    }

    /// Writes entries to a store that other machines share, and reads theirs on
    /// [`prefetch`](Cache::prefetch). This too needs a host tier.
    pub fn remote(self, store: impl RemoteStore) -> Self {
        Self { remote: Some(Remote(Box::new(store))), ..self }
    }

    /// How long a restore waits for one entry from a lower tier, and a write for the remote tier.
    /// The default is ten seconds.
    pub fn io_timeout(self, timeout: Duration) -> Self {
        Self { patience: timeout, ..self }
    }

    /// Bytes of each device's memory, beyond its budget, through which the copy engine carries
    /// entries to and from the host tier. With 256 MiB they barely slow the model's kernels. See
    /// [`Copier::with_staging`].
    ///
    /// On CUDA the default is a quarter of the host budget, and at most 256 MiB.
    pub fn staging(self, bytes: u64) -> Self {
        Self { staging: Some(bytes), ..self }
    }

    /// How each tier chooses what to evict.
    pub fn eviction(self, eviction: Eviction) -> Self {
        Self { eviction, ..self }
    }

    /// The share of each tier, from 0 to 1, that any one tenant may have. The default is all of it.
    pub fn tenant_share(self, share: f64) -> Self {
        Self { tenant_share: share, ..self }
    }

    /// Keeps the last `capacity` events for [`Cache::take_events`].
    pub fn events(self, capacity: usize) -> Self {
        Self { events: capacity, ..self }
    }

    /// The time that policies and hints go by, from any start. The default is the system's.
    pub fn clock(self, now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self { clock: Box::new(now), ..self }
    }

    /// Reserves all the memory. If any of it is refused, what was taken is given back.
    pub fn build(mut self) -> Result<Cache> {
        check_share(self.tenant_share)?;
        let layout = self.layout.clone();
        let grid = Grid::new(&layout, self.pool.is_some());
        if (self.disk.is_some() || self.remote.is_some())
            && self.host_budget < u64::from(grid.page_cost.frames[1]) * grid.host_frame
        {
            let reason = "a disk or remote tier is read through the host tier, which needs room for a page or more";
            return Err(Error::Configuration(reason.into()));
        }
        let plan = DiskPlan {
            layout: &layout,
            opaque: self.pool.is_some(),
            eviction: self.eviction,
            tenant_share: self.tenant_share,
        };
        let disk = self
            .disk
            .as_ref()
            .map(|(folder, budget)| Disk::open(folder, *budget, &plan))
            .transpose()?;
        let (device, device_frames) = self.device_memory(&grid)?;
        let host_frames = Grid::frames_in(self.host_budget, grid.host_frame);
        let host = self.host_memory_of(u64::from(host_frames) * grid.host_frame)?;

        let tiers = [
            (device_frames, grid.device_frames.iter().sum(), 0),
            (host_frames, grid.host_frame, 1),
        ];
        let tiers = tiers.map(|(frames, frame_bytes, level): (u32, u64, usize)| TierPlan {
            frames,
            budget: u64::from(frames) * frame_bytes,
            policy: self.eviction.policy((frames / grid.page_cost.frames[level]) as usize),
        });
        let mut book = Index::new(
            layout.page_tokens() + layout.lookahead(),
            grid.page_cost,
            tiers,
            self.tenant_share,
        );
        book.journal.capacity = self.events;
        book.pages_need_checkpoint = layout.needs_checkpoint();

        let watcher = Watcher::new();
        let shard = |device: &Device| -> Result<Shard> {
            let default =
                if device.is_cuda() { (self.host_budget / 4).min(MOST_STAGING) } else { 0 };
            let copier = Copier::with_staging(device, self.staging.unwrap_or(default) as usize)?;
            Ok(Shard { copier, completions: Completions::new(device)?.with_watcher(&watcher) })
        };
        let shards = layout.devices().iter().map(shard).collect::<Result<_>>()?;
        let streams =
            layout.devices().iter().map(Device::urgent_stream).collect::<Result<_, _>>()?;
        let lower = Lower::start(disk, self.remote, self.patience)?;
        let memory = Memory { grid, device, host };
        let shared = Arc::new_cyclic(|this| Runtime {
            this: this.clone(),
            id: Default::default(),
            layout_digest: layout.digest(memory.pool().is_some()),
            layout,
            book: Mutex::new(book),
            clock: self.clock,
            memory,
            shards,
            mover: Mover::new(streams),
            lower,
            jobs: Default::default(),
            models: Default::default(),
            guards: Default::default(),
            unreleased: Default::default(),
            lost: Default::default(),
        });
        Ok(Cache { shared })
    }

    fn device_memory(&mut self, grid: &Grid) -> Result<(DeviceMemory, u32)> {
        let devices = self.layout.devices();
        if let Some((stranger, _)) = self
            .device_budgets
            .iter()
            .find(|(id, _)| devices.iter().all(|device| device.id() != *id))
        {
            return Err(Error::Configuration(format!("{stranger} has a budget and no plane")));
        }
        if let Some(pool) = self.pool.take() {
            if !pool.layout.has_planes_of(&self.layout)
                || pool.layout.page_tokens() != self.layout.page_tokens()
            {
                return Err(Error::Configuration(
                    "the pool was registered for another layout".into(),
                ));
            }
            if self.device_budget > 0 || !self.device_budgets.is_empty() {
                return Err(Error::Configuration(
                    "a pool is the device tier, so it takes no device budget".into(),
                ));
            }
            let frames = Grid::frames_in(pool.blocks as u64, 1);
            return Ok((DeviceMemory::Pool(pool), frames));
        }
        let frames = devices.iter().zip(&grid.device_frames).map(|(device, &frame)| {
            let own = self.device_budgets.iter().rfind(|(id, _)| *id == device.id());
            Grid::frames_in(own.map_or(self.device_budget, |&(_, bytes)| bytes), frame)
        });
        let frames = frames.min().unwrap_or(0);
        Ok((DeviceMemory::Own(Slabs::allocate(devices, &grid.device_frames, frames)?), frames))
    }

    fn host_memory_of(&mut self, bytes: u64) -> Result<Option<Blank>> {
        let device = &self.layout.devices()[0];
        match self.host_memory.take() {
            Some(memory) if device.is_cuda() && !memory.device().is_cuda() => Err(
                Error::Configuration("the host memory was not pinned through a CUDA device".into()),
            ),
            None if bytes > 0 => {
                Ok(Some(Arena::reserve(device, bytes as usize)?.lease(bytes as usize)?))
            }
            memory => Ok(memory),
        }
    }
}

pub(crate) fn check_share(share: f64) -> Result<()> {
    if (0.0..=1.0).contains(&share) {
        return Ok(());
    }
    Err(Error::Configuration(format!("a tenant's share is from 0 to 1, not {share}")))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("device_budget", &self.device_budget)
            .field("host_budget", &self.host_budget)
            .field("eviction", &self.eviction)
            .finish_non_exhaustive()
    }
}
