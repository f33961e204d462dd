use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memra_core::{Device, DeviceId};
use memra_pinned::{Arena, Blank};

use crate::backend::{Backend, Disk, DiskPlan, Remote};
use crate::index::{ByTier, EventPlan, Index, IndexPlan, TierPlan};
use crate::memory::{DeviceMemory, Grid, Memory, Slabs};
use crate::request::Runtime;
use crate::tiering::{Clock, Tiers};
use crate::transfer::Devices;
use crate::{Cache, Error, Eviction, Layout, Pool, RemoteStore, Result, Tier, WriteLimit};

const MOST_STAGING: u64 = 256 << 20;
/// The least that is written ahead by default, and the smallest device tier that is worth a thread.
const LEAST_WRITE_AHEAD: u64 = 2 << 30;
const SMALL_DEVICE_TIER: u64 = 64 << 20;
/// Packing reserves a little more than a page, which would cost a very small host tier a whole one.
const FEWEST_PACKED_PAGES: u64 = 16;

type Backends = Vec<Arc<dyn Backend>>;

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
    write_limit: Option<WriteLimit>,
    remote: Option<Box<dyn RemoteStore>>,
    io_timeout: Duration,
    write_ahead: Option<u64>,
    staging: Option<u64>,
    packing: Option<bool>,
    eviction: Eviction,
    tenant_share: f64,
    events: EventPlan,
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
            write_limit: None,
            remote: None,
            io_timeout: Duration::from_secs(10),
            write_ahead: None,
            staging: None,
            packing: None,
            eviction: Eviction::default(),
            tenant_share: 1.0,
            events: EventPlan::default(),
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

    /// Limits what the disk tier writes, to spare the drive. By default everything is written.
    pub fn disk_write_limit(self, limit: WriteLimit) -> Self {
        Self { write_limit: Some(limit), ..self }
    }

    /// Writes entries to a store that other machines share, and reads theirs on
    /// [`lookup_remote`](Cache::lookup_remote) and [`prefetch`](Cache::prefetch). This too needs a host tier.
    pub fn remote(self, store: impl RemoteStore) -> Self {
        Self { remote: Some(Box::new(store)), ..self }
    }

    /// How long a whole load from the disk may take, and each round trip of a write to the remote
    /// tier. A load that runs out of time gives the hit that has arrived. The default is ten seconds.
    pub fn io_timeout(self, timeout: Duration) -> Self {
        Self { io_timeout: timeout, ..self }
    }

    /// Bytes of each device's memory, beyond its budget, through which the copy engine carries
    /// entries to and from the host tier. With 256 MiB they barely slow the model's kernels. See
    /// [`Copier::with_staging`](memra_pinned::Copier::with_staging).
    ///
    /// On CUDA the default is a quarter of the host budget, and at most 256 MiB.
    pub fn staging(self, bytes: u64) -> Self {
        Self { staging: Some(bytes), ..self }
    }

    /// How many bytes of the device tier to keep ready for reuse. While the link is idle, a thread
    /// copies the next victims to the host, so that evicting them later waits for nothing.
    ///
    /// The copies use the host's free room, and displace at most 1/32 of it once it is full. On CUDA
    /// the default is an eighth of the tier and at least 2 GiB, unless the tier is under 64 MiB.
    /// Zero turns it off, which is the default on the CPU.
    pub fn write_ahead(self, bytes: u64) -> Self {
        Self { write_ahead: Some(bytes), ..self }
    }

    /// Whether bf16 state is [packed](memra_pinned::packing) as it leaves the device. Nothing is lost,
    /// and the host, the disk, a remote store and handoffs hold about 1.4 times as much. An entry
    /// that does not shrink takes up to 1% more room.
    ///
    /// It is on by default, unless the host tier has room for fewer than 16 pages. Either way the
    /// cache reads records of both kinds.
    pub fn packing(self, packs: bool) -> Self {
        Self { packing: Some(packs), ..self }
    }

    /// How each tier chooses what to evict.
    pub fn eviction(self, eviction: Eviction) -> Self {
        Self { eviction, ..self }
    }

    /// The share of each tier, from 0 to 1, that any one tenant may have. The default is all of it.
    pub fn tenant_share(self, share: f64) -> Self {
        Self { tenant_share: share, ..self }
    }

    /// Keeps the last `capacity` events of memory for [`Cache::take_events`], and as many of the disk.
    pub fn events(mut self, capacity: usize) -> Self {
        self.events.capacity = capacity;
        self
    }

    /// The time that policies and hints go by, from any start. The default is the system's.
    pub fn clock(self, now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self { clock: Box::new(now), ..self }
    }

    /// Reserves all the memory. If any of it is refused, what was taken is given back.
    pub fn build(self) -> Result<Cache> {
        if self.layout.ranks() > 1 {
            return Err(Error::WrongEngine("a layout of several ranks needs a shared cache"));
        }
        self.build_for_any_ranks()
    }

    /// Builds the cache of a shared cache's owner, whose host tier is `memory`.
    #[cfg(feature = "service")]
    pub(crate) fn build_shared(self, memory: Blank) -> Result<Cache> {
        let has_device_tier =
            self.device_budget > 0 || !self.device_budgets.is_empty() || self.pool.is_some();
        if has_device_tier || self.host_budget > 0 {
            let reason = "an owner has no device tier, and its host memory is given when it starts";
            return Err(Error::Configuration(reason.into()));
        }
        self.host_memory(memory).build_for_any_ranks()
    }

    fn build_for_any_ranks(mut self) -> Result<Cache> {
        check_share(self.tenant_share)?;
        let layout = self.layout.clone();
        let devices = Devices::open(layout.devices(), |device| {
            self.staging.unwrap_or(default_staging(device, self.host_budget))
        })?;
        let grid = self.grid(&devices)?;
        if (self.disk.is_some() || self.remote.is_some())
            && self.host_budget < u64::from(grid.page_cost.frames[Tier::Host]) * grid.host_frame
        {
            let reason = "a disk or remote tier is read through the host tier, which needs room for a page or more";
            return Err(Error::Configuration(reason.into()));
        }
        let (opaque, (disk, backends)) = (self.pool.is_some(), self.backends()?);
        let (device, device_frames) = self.device_memory(&grid)?;
        let host_frames = Grid::frames_in(self.host_budget, grid.host_frame);
        let host = self.host_memory_of(u64::from(host_frames) * grid.host_frame)?;
        let frames = ByTier([device_frames, host_frames]);
        let write_ahead = self.write_ahead_frames(&grid, frames);
        let index = self
            .index(&grid, frames)
            .with_events(&self.events)
            .with_write_ahead(write_ahead)
            .with_packing(grid.packing.clone());

        let layout_digest = layout.digest(opaque);
        let tiers = Tiers::new(
            index,
            self.clock,
            Memory { layout, grid, device, host },
            devices,
            backends,
        )?;
        let runtime = Arc::new(Runtime::start(tiers, self.io_timeout)?);
        if write_ahead > 0 {
            runtime.tiers.start_writing_ahead()?;
        }
        Ok(Cache { runtime, disk, models: Arc::default(), layout_digest })
    }

    fn grid(&self, devices: &Devices) -> Result<Grid> {
        let grid = Grid::new(&self.layout, self.pool.is_some());
        let is_small = (1..self.layout.page_bytes().saturating_mul(FEWEST_PACKED_PAGES))
            .contains(&self.host_budget);
        if !self.packing.unwrap_or(!is_small) {
            return Ok(grid);
        }
        let grid = grid.with_packing(&self.layout, self.host_budget);
        grid.packing.iter().try_for_each(|_| devices.prepare_packing())?;
        Ok(grid)
    }

    fn backends(&mut self) -> Result<(Option<Arc<Disk>>, Backends)> {
        let mut disk = None;
        let (layout, opaque, mut backends) = (&self.layout, self.pool.is_some(), Backends::new());
        if let Some((folder, budget)) = &self.disk {
            let plan = DiskPlan {
                layout: layout.clone(),
                opaque,
                eviction: self.eviction,
                tenant_share: self.tenant_share,
                events: self.events.clone(),
            };
            let opened = disk.insert(Arc::new(Disk::open(folder, *budget, plan)?));
            opened.set_write_limit(self.write_limit);
            backends.push(opened.clone());
        }
        if let Some(store) = self.remote.take() {
            backends.push(Arc::new(Remote::new(store, layout.clone(), opaque, self.io_timeout)));
        }
        Ok((disk, backends))
    }

    fn index(&self, grid: &Grid, frames: ByTier<u32>) -> Index {
        let plan = IndexPlan {
            key_len: self.layout.page_tokens() + self.layout.lookahead(),
            page_cost: grid.page_cost,
            pages_need_checkpoint: self.layout.needs_checkpoint(),
            default_share: self.tenant_share,
        };
        let tier = |tier| TierPlan {
            frames: frames[tier],
            budget: u64::from(frames[tier]) * grid.frame_bytes()[tier],
            policy: self.eviction.policy((frames[tier] / grid.page_cost.frames[tier]) as usize),
        };
        Index::new(plan, Tier::MEMORY.map(tier))
    }

    fn write_ahead_frames(&self, grid: &Grid, frames: ByTier<u32>) -> u64 {
        let (frame_bytes, device_frames) =
            (grid.frame_bytes()[Tier::Device].max(1), u64::from(frames[Tier::Device]));
        let device_bytes = device_frames * frame_bytes;
        let is_worthwhile = self.layout.devices()[0].is_cuda() && device_bytes >= SMALL_DEVICE_TIER;
        let bytes = self.write_ahead.unwrap_or(if is_worthwhile {
            (device_bytes / 8).max(LEAST_WRITE_AHEAD)
        } else {
            0
        });
        if frames[Tier::Host] == 0 { 0 } else { bytes.div_ceil(frame_bytes).min(device_frames) }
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

/// The bytes of `device` that stage copies to and from a host tier of `host_bytes`.
pub(crate) fn default_staging(device: &Device, host_bytes: u64) -> u64 {
    if device.is_cuda() { (host_bytes / 4).min(MOST_STAGING) } else { 0 }
}
