//! The client that copies: one for each GPU.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use memra_core::{Device, Stream};
use memra_pinned::Arena;
use serde::de::DeserializeOwned;

use super::lander::Lander;
use super::link::{Attached, Link};
use super::pending::{Pending, Slot, pending};
use crate::builder::default_staging;
use crate::index::Entry;
use crate::memory::{Access, DeviceMemory, EngineSide, Grid, Memory, Slabs};
use crate::service::protocol::{
    Assignment, Copied, Hello, Job, LayoutDescription, Plan, PlannedEntry, Request, Welcome,
    assignments, encode_reply, invalid,
};
use crate::transfer::{Devices, Flight, Jobs, Route, Way};
use crate::{Error, Layout, Place, PlaneProblem, Restored, Result, Stored};

/// One rank of an engine, as a client of a shared cache.
///
/// It maps and pins the owner's memory, and carries out its part of the scheduler's [jobs](Job).
/// Each call blocks for a round trip to the owner, and queues its copy behind the work on its stream.
/// Dropping it blocks until its copies have run.
#[derive(Debug)]
pub struct Rank {
    // The lander goes first, so that the last copies are reported before the connection closes.
    lander: Lander,
    link: Link<Arc<Memory>>,
    devices: Arc<Devices>,
    jobs: Jobs,
    layout: Layout,
    rank: usize,
}

impl Rank {
    /// Connects to the owner at `socket`, and waits at most `wait` for one to start there and open its
    /// tiers. An owner that is there gets at least five seconds to answer.
    /// Pinning the owner's memory then takes time in proportion to its size.
    ///
    /// `layout` has the planes of [all ranks](Layout::across_ranks). Those of `rank` must be on one
    /// device, of which up to 256 MiB are taken for [staging](crate::Builder::staging).
    pub fn connect(
        socket: impl AsRef<Path>,
        layout: &Layout,
        rank: usize,
        wait: Duration,
    ) -> Result<Self> {
        let device = device_of(layout, rank)?;
        let hello = Hello {
            layout: Some(LayoutDescription::of(layout)?),
            maps_memory: true,
            previous: None,
        };
        let mut mapper = Mapper { layout: layout.clone(), device: device.clone(), last: None };
        let attach = Box::new(move |welcome: &Welcome, file| mapper.map(welcome, file));
        let link = Link::connect(socket.as_ref(), hello, wait, attach)?;

        let host_bytes = link.connection()?.welcome.host_bytes as u64;
        let staging = default_staging(&device, host_bytes);
        let devices = Arc::new(Devices::open(&[device], |_| staging)?);
        devices.prepare_packing()?;
        let (lander, layout) = (Lander::start()?, layout.clone());
        Ok(Self { lander, link, devices, jobs: Jobs::default(), layout, rank })
    }

    /// The layout that it connected with.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether the owner is answering.
    pub fn is_connected(&self) -> bool {
        self.link.attached().is_ok()
    }

    /// Queues restoring this rank's [planes](Layout::planes_of) of a hit into `place`. Only those
    /// need be bound. `place` must be [after](Place::after) the same tokens as the job.
    ///
    /// The result comes once this rank's copy has run and every rank has reported. It is the same
    /// on all of them, unless one loses the owner. After an error, nothing restored may be used.
    pub fn restore<'a>(
        &self,
        job: Job,
        place: impl Into<Place<'a>>,
        stream: &Stream,
    ) -> Result<Pending<Restored>> {
        self.carry_out(job, Way::Restore, place.into(), stream)
    }

    /// Queues storing this rank's planes from `place`. Ranks that have the same bytes of a plane
    /// each store a part of it. Later work on the same stream may reuse the memory.
    ///
    /// The result comes once this rank's copy has run and every rank has reported.
    pub fn store<'a>(
        &self,
        job: Job,
        place: impl Into<Place<'a>>,
        stream: &Stream,
    ) -> Result<Pending<Stored>> {
        self.carry_out(job, Way::Store, place.into(), stream)
    }

    fn carry_out<T: DeserializeOwned>(
        &self,
        job: Job,
        way: Way,
        place: Place<'_>,
        stream: &Stream,
    ) -> Result<Pending<T>> {
        let (owner, rank) = (self.link.attached()?, self.rank);
        let plan = owner.connection.call(&Request::Fetch { job, rank, way })?;
        let flight = self.launch(&owner.attachment, plan, way, place, stream);
        let (slot, verdict) = pending();
        let reporter = Reporter { owner, devices: self.devices.clone(), job, rank, slot };
        let flight = match flight {
            Ok(flight) => flight,
            Err(error) => {
                reporter.report(Err(&error));
                return Err(error);
            }
        };
        let running = self.jobs.start(&self.devices, flight, Vec::new(), |landed| {
            let copied = landed.map(|landed| Copied {
                checksums: landed.checksums.iter().map(|checksum| checksum.to_bits()).collect(),
                packed_sizes: landed.packed_sizes.collect(),
            });
            reporter.report(copied.ok_or(&Error::Disconnected));
        });
        self.lander.watch(running.ticket(|| Ok(())));
        Ok(verdict)
    }

    fn launch(
        &self,
        memory: &Memory,
        plan: Plan,
        way: Way,
        place: Place<'_>,
        stream: &Stream,
    ) -> Result<Flight> {
        let streams = self.devices.streams(std::slice::from_ref(stream))?;
        let engine = memory.engine(place, None)?;
        if way == Way::Restore && place.start != plan.start {
            return Err(Error::WrongEngine("the place and the job start after different tokens"));
        }
        let entries =
            plan.entries.into_iter().map(|entry| self.entry(entry)).collect::<Result<Vec<_>>>()?;
        let access = match way {
            Way::Restore => Access::Write { logits: plan.needs_logits },
            Way::Store => Access::Read,
        };
        let part = |Assignment { shard, entries: range }| {
            (EngineSide { shard: Some(shard), ..engine }, &entries[range])
        };
        let parts: Vec<_> =
            assignments(&self.layout, self.rank, way, entries.len()).map(part).collect();
        parts.iter().try_for_each(|(engine, entries)| check(engine, entries, access))?;

        let slots = parts.iter().map(|(_, entries)| entries.len()).sum();
        let roots = memory.roots([engine].into_iter()).map(|(root, _)| (root, 0));
        self.devices.launch(&streams, slots, &[], roots, |launch| {
            let mut first_slot = 0;
            for &(engine, entries) in &parts {
                launch.entries(&Route::new(memory, engine, way), first_slot, entries, None)?;
                first_slot += entries.len();
            }
            Ok(())
        })
    }

    fn entry(
        &self,
        PlannedEntry { frames, packed_sizes, page, checkpoint }: PlannedEntry,
    ) -> Result<Entry> {
        let checkpoint = checkpoint.map(|checkpoint| checkpoint.build(&self.layout)).transpose()?;
        let packed = packed_sizes.into_iter().collect();
        Ok(Entry::foreign(frames.into_iter(), packed, page, checkpoint.map(Arc::new)))
    }
}

fn device_of(layout: &Layout, rank: usize) -> Result<Device> {
    let mut devices = layout.planes_of(rank).map(|plane| layout.planes()[plane].device());
    match devices.next() {
        Some(device) if devices.all(|other| other == device) => Ok(device.clone()),
        Some(_) => Err(Error::Configuration(format!("rank {rank} has planes on two devices"))),
        None => Err(Error::Configuration(format!("rank {rank} has no plane in this layout"))),
    }
}

/// Checks that the engine's memory suits one shard of `entries`.
fn check(engine: &EngineSide<'_>, entries: &[Entry], access: Access) -> Result<()> {
    let checkpoint = entries.last().and_then(|last| last.checkpoint.as_deref());
    let pages = &entries[..entries.len() - usize::from(checkpoint.is_some())];
    let pages =
        pages.first().zip(pages.last()).map_or(0..0, |(first, last)| first.page..last.page + 1);
    // The scheduler chose a stored checkpoint's planes, so even logits cannot be left out.
    let mut segments = checkpoint.iter().flat_map(|checkpoint| &checkpoint.shape.segments);
    match segments.find(|segment| engine.has(segment) && engine.plane(segment.plane).is_none()) {
        Some(unbound) if access == Access::Read => {
            Err(engine.layout.planes()[unbound.plane].problem(PlaneProblem::Unbound))
        }
        _ => engine.check(pages, checkpoint, access),
    }
}

/// Tells the owner that a rank has stopped touching a job's frames.
struct Reporter {
    owner: Arc<Attached<Arc<Memory>>>,
    devices: Arc<Devices>,
    job: Job,
    rank: usize,
    /// For the verdict.
    slot: Slot,
}

impl Reporter {
    fn report(self, copied: Result<Copied, &Error>) {
        let Self { owner, devices, job, rank, slot } = self;
        if let Err(lost) = devices.check_alive() {
            // A lost device may still write. So the frames stay this process's until it exits.
            owner.connection.tell(&Request::Cancel(job));
            let _ = slot.send(encode_reply::<()>(Err(&lost)));
            return std::mem::forget(owner);
        }
        let report = Request::Report { job, rank, copied: copied.map_err(Into::into) };
        let _ = owner.connection.send(owner.connection.expect(slot), &report);
    }
}

/// Maps each owner's memory once, however often the rank reconnects to it.
struct Mapper {
    layout: Layout,
    device: Device,
    last: Option<(u64, Arc<Memory>)>,
}

impl Mapper {
    fn map(&mut self, welcome: &Welcome, file: Option<OwnedFd>) -> Result<Arc<Memory>> {
        // A dead owner's memory is freed before the next one's is committed.
        self.last.take_if(|(owner, _)| *owner != welcome.session.owner);
        if let Some((_, memory)) = &self.last {
            return Ok(memory.clone());
        }
        let file =
            file.ok_or_else(|| invalid("the owner's memory did not arrive: too many open files?"))?;
        // SAFETY: the owner has sealed the file's size. This process makes no reference to its bytes,
        // and copies only the frames that the owner has set aside for a job.
        let arena = unsafe { Arena::share(&self.device, file.as_fd(), welcome.host_bytes) }?;
        let mut grid = Grid::new(&self.layout, false);
        grid.host_frame = welcome.host_frame;
        let device =
            DeviceMemory::Own(Slabs::allocate(self.layout.devices(), &grid.device_frames, 0)?);
        let host = Some(arena.lease(welcome.host_bytes)?);
        let memory = Arc::new(Memory { layout: self.layout.clone(), grid, device, host });
        self.last = Some((welcome.session.owner, memory.clone()));
        Ok(memory)
    }
}
