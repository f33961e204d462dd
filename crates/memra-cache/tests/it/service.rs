//! One cache for several processes.

mod deaths;
mod ranks;
mod serve;
mod sockets;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use memra_cache::service::{Admin, Job, Owner, OwnerBuilder, Pending, Rank, Scheduler};
use memra_cache::{Layout, Model, Plane, Restored, Result, Scope, Stored};
use memra_core::{DType, Device};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::engine::{Engine, PAGE, and_next};

const WAIT: Duration = Duration::from_secs(60);

/// Two ranks with a head each, and latent rows that both have. Its pages are packed.
fn two_ranks(device: &Device) -> Layout {
    let planes = [("heads", 1024), ("latent", 1536)]
        .map(|(name, row)| Plane::rows(name, device, DType::BF16, row));
    let replicas = |plane: &Plane| if plane.name() == "latent" { 2 } else { 1 };
    Layout::new(PAGE, planes).unwrap().across_ranks(2, replicas).unwrap()
}

fn model() -> Model {
    Model::new("model").with_fingerprint("weights")
}

/// A folder, and the path for a socket in it.
fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    (folder, socket)
}

fn owner(socket: &Path) -> OwnerBuilder {
    Owner::builder(socket, 4 << 20)
}

fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < WAIT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn nothing_stays_leased(admin: &Admin) {
    eventually("nothing is leased", || {
        admin.stats().is_ok_and(|stats| stats.host.leased_bytes == 0)
    });
}

/// A child that is killed when the test ends.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn serve(socket: &Path, flags: &str) -> Self {
        let mut command = crate::cli::command();
        Self::start(
            command
                .args(["serve", "--socket"])
                .arg(socket)
                .args(flags.split(' '))
                .stderr(Stdio::null()),
        )
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// One rank, with memory for every plane. Those of other ranks hold garbage, and must go on doing so.
struct Worker {
    rank: Rank,
    number: usize,
    engine: Engine,
}

impl Worker {
    fn connect(socket: &Path, layout: &Layout, number: usize) -> Result<Self> {
        let engine = Engine { is_lifelike: true, ..Engine::new(layout) };
        Ok(Self { rank: Rank::connect(socket, layout, number, WAIT)?, number, engine })
    }

    fn has(&self, plane: usize) -> bool {
        self.engine.layout.planes()[plane].ranks().contains(&self.number)
    }

    fn compute(&mut self, tokens: &[u32]) {
        self.engine.scribble();
        for plane in self.rank.layout().planes_of(self.number) {
            self.engine.write(plane, &self.engine.expected(plane, tokens, tokens.len()).0);
        }
    }

    fn store(&mut self, job: Job) -> Result<Pending<Stored>> {
        let stream = self.engine.streams[0].clone();
        self.rank.store(job, &self.engine.state(), &stream)
    }

    fn restore(&mut self, job: Job, start: usize) -> Result<Pending<Restored>> {
        self.engine.scribble();
        let stream = self.engine.streams[0].clone();
        self.rank.restore(job, self.engine.state().blocks(&[]).after(start), &stream)
    }

    /// Checks that it has the state of `tokens` from `start` on, and that nothing else was written.
    fn check(&self, tokens: &[u32], start: usize) {
        for (number, plane) in
            self.engine.layout.planes().iter().enumerate().filter(|_| !tokens.is_empty())
        {
            let (mut expected, first_needed) = self.engine.expected(number, tokens, tokens.len());
            let untouched = if self.has(number) {
                start * plane.row_bytes().unwrap_or(0)
            } else {
                expected.len()
            };
            expected[..untouched].fill(0xee);
            let held = self.engine.read(number, expected.len());
            assert!(
                held[first_needed..] == expected[first_needed..],
                "wrong bytes in {}",
                plane.name()
            );
        }
    }
}

/// A whole engine in this process.
struct Replica {
    scheduler: Scheduler,
    scope: Scope,
    workers: Vec<Worker>,
}

impl Replica {
    fn connect(socket: &Path, layout: &Layout) -> Self {
        let scheduler = Scheduler::connect(socket, layout, WAIT).unwrap();
        let workers = (0..layout.ranks())
            .map(|rank| Worker::connect(socket, layout, rank).unwrap())
            .collect();
        Self { scope: scheduler.scope(model()).unwrap(), scheduler, workers }
    }

    /// Offers `tokens`, of which the cache must lack some.
    fn store_job(&self, tokens: &[u32]) -> (Job, Pending<Stored>) {
        let (job, verdict) = self.offer(tokens).unwrap();
        (job.unwrap(), verdict)
    }

    fn offer(&self, tokens: &[u32]) -> Result<(Option<Job>, Pending<Stored>)> {
        let mut lease = self.scheduler.lookup(&self.scope, tokens)?;
        if self.scheduler.layout().needs_checkpoint() {
            lease.store_with_checkpoint(tokens, |_| Some(1000))
        } else {
            lease.store(tokens)
        }
    }

    /// How many entries were added.
    fn store(&mut self, tokens: &[u32]) -> Result<usize> {
        let (Some(job), verdict) = self.offer(tokens)? else { return Ok(0) };
        self.workers.iter_mut().for_each(|worker| worker.compute(tokens));
        let copies: Vec<_> = self.workers.iter_mut().map(|worker| worker.store(job)).collect();
        let ranks = wait_for_all(copies);
        let stored = verdict.wait()?;
        assert!(ranks?.iter().all(|theirs| *theirs == stored));
        Ok(stored.new_entries())
    }

    /// Restores a prompt that goes on from `tokens`, and checks every byte that is said to be good.
    fn restore(&mut self, tokens: &[u32], start: usize) -> Result<Restored> {
        let mut lease = self.scheduler.lookup(&self.scope, &and_next(tokens))?;
        lease.wait();
        let (job, verdict) = lease.restore(start)?;
        let copies: Vec<_> =
            self.workers.iter_mut().map(|worker| worker.restore(job, start)).collect();
        let ranks = wait_for_all(copies);
        let restored = verdict.wait()?;
        assert!(ranks?.iter().all(|theirs| theirs.tokens() == restored.tokens()));
        self.workers.iter().for_each(|worker| worker.check(&tokens[..restored.tokens()], start));
        Ok(restored)
    }

    fn hit(&mut self, tokens: &[u32]) -> usize {
        self.restore(tokens, 0).unwrap().tokens()
    }

    /// Waits until it can store `tokens` and get them back.
    fn recover(&mut self, tokens: &[u32]) {
        eventually("a stored prompt hits", || {
            let hit = self.store(tokens).and_then(|_| self.restore(tokens, 0));
            hit.is_ok_and(|restored| restored.tokens() == tokens.len())
        });
    }
}

fn wait_for_all<T>(copies: Vec<Result<Pending<T>>>) -> Result<Vec<T>> {
    let results: Vec<_> = copies.into_iter().map(|copy| copy?.wait()).collect();
    results.into_iter().collect()
}
