//! All the crates at once, under faults: threads, tenants, every tier, cancellations and reloads.

use std::collections::HashMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use memra_cache::{Cache, Layout, Model, Plane, RemoteError, RemoteStore, Scope, State, Tier};
use memra_core::testing::{CountingAllocator, Fault, Rig};
use memra_core::{DType, Stream};
use memra_pp::{Config, Placement, Receiver, Sender};
use memra_sampler::{Batch, CpuSampler, Request, Sampler, Settings};
use memra_tensor::Root;

const THREADS: u64 = 4;
const ROW: usize = 52;
const TOKENS: usize = 40;
const STATE: usize = 1000;
/// A device's rows and then its state. No copy of the product's has this size.
const SHARD: usize = TOKENS * ROW + STATE;
const VOCABULARY: usize = 302;

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[test]
fn a_short_soak() {
    soak(&Rig::simulated(1), 12_000);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_operations() {
    soak(&Rig::simulated(1), 1_000_000);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_two_contexts_soak() {
    soak(&Rig::gpu_two_contexts(), 800);
}

fn soak(rig: &Rig, operations: u64) {
    let shard = |(number, device)| {
        [
            Plane::rows(format!("k{number}"), device, DType::U8, ROW),
            Plane::state(format!("s{number}"), device, DType::U8),
        ]
    };
    let (layout, folder) = (
        Layout::new(4, rig.devices().iter().enumerate().flat_map(shard)).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let builder =
        Cache::builder(&layout).device_budget(16 << 10).host_budget(96 << 10).tenant_share(0.6);
    let cache = builder.disk(folder.path(), 2 << 20).remote(Forgetful::default()).build().unwrap();
    let model = RwLock::new(load(&cache, 0));
    let mut workers: Vec<_> =
        (0..THREADS).map(|seed| Worker::new(rig, &cache, &model, seed)).collect();
    if let Some(simulator) = rig.simulator() {
        let mut rng = fastrand::Rng::with_seed(1);
        simulator.corrupt_copies(move |copy| {
            let is_checked = copy.peer || [4 * ROW, STATE].contains(&copy.bytes);
            (is_checked && rng.u8(..) == 0)
                .then(|| [Fault::FlipBit, Fault::Garble, Fault::Drop][rng.usize(..3)])
        });
    }

    let refused = AtomicU64::new(0);
    let memory = [(); 10].map(|()| {
        let work = |worker: &mut Worker<'_>| {
            (0..operations / THREADS / 10).for_each(|_| {
                _ = refused.fetch_add(worker.step().is_err().into(), Ordering::Relaxed)
            })
        };
        std::thread::scope(|threads| {
            workers.iter_mut().for_each(|worker| _ = threads.spawn(|| work(worker)))
        });
        let memory = (HEAP.held_bytes(), resident_bytes());
        println!("heap and resident bytes: {memory:?}");
        memory
    });
    rig.simulator().into_iter().for_each(|simulator| simulator.fail_call(u64::MAX));
    drop(workers);

    // Prefetches that nobody waited for may still be landing.
    let (stats, start) = (cache.stats(), Instant::now());
    while cache.stats().device.used_bytes + cache.stats().host.used_bytes > 0 {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "memory has not come back: {:?}",
            cache.stats()
        );
        cache.settle().unwrap();
        cache.clear();
    }
    println!("{refused:?} refused, {stats:?}");
    assert_eq!(cache.check_books(), 0);
    assert!(refused.into_inner() < operations / 10 && stats.host.hits > 0);
    if rig.simulator().is_some() {
        assert!(
            Tier::ALL.iter().all(|&tier| stats.tier(tier).hits > 0) && stats.checksum_failures > 0
        );
    }
    // A short run is still filling the adaptive policy's histories. Resident memory swings by a
    // tenth as threads take and leave the allocator's arenas, so the halves' medians are compared.
    if operations >= 1_000_000 {
        let growth = |part: fn(&(usize, usize)) -> usize| {
            let median = |half: &[_]| {
                let mut samples: Vec<_> = half.iter().map(part).collect();
                *samples.select_nth_unstable(2).1
            };
            median(&memory[5..]).saturating_sub(median(&memory[..5]))
        };
        assert!(growth(|&(heap, _)| heap) < 2 << 20, "the heap grew by 4 bytes an operation");
        assert!(growth(|&(_, resident)| resident) < 8 << 20, "resident memory grew by 8 MiB");
    }
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn load(cache: &Cache, weights: u8) -> (Scope, u8) {
    (cache.load_model(Model::new("soak").with_fingerprint([weights])).unwrap(), weights)
}

fn bytes_from(seed: impl Hash, len: usize) -> Vec<u8> {
    let (mut hasher, mut bytes) = (DefaultHasher::new(), vec![0; len]);
    seed.hash(&mut hasher);
    fastrand::Rng::with_seed(hasher.finish()).fill(&mut bytes);
    bytes
}

/// A shard's rows and state, which depend on the weights, the tenant and every earlier token.
fn computed(owner: (u8, u8, usize), tokens: &[u32]) -> (Vec<u8>, Vec<u8>) {
    (
        (1..=tokens.len()).flat_map(|end| bytes_from((owner, &tokens[..end]), ROW)).collect(),
        bytes_from((tokens, owner), STATE),
    )
}

struct Worker<'a> {
    rig: &'a Rig,
    cache: &'a Cache,
    model: &'a RwLock<(Scope, u8)>,
    rng: fastrand::Rng,
    streams: Vec<Stream>,
    shards: Vec<Root>,
    placement: Placement,
    link: Option<(Sender, Receiver)>,
    sampler: Sampler,
}

impl<'a> Worker<'a> {
    fn new(rig: &'a Rig, cache: &'a Cache, model: &'a RwLock<(Scope, u8)>, seed: u64) -> Self {
        let placement = Placement::new(rig.devices()).unwrap();
        let streams: Vec<_> =
            placement.stages().iter().map(|stage| stage.stream().clone()).collect();
        let shards =
            rig.devices().iter().map(|device| Root::alloc(device, SHARD).unwrap()).collect();
        let sampler = Sampler::builder(VOCABULARY).build(&streams[1]).unwrap();
        Self {
            rig,
            cache,
            model,
            rng: fastrand::Rng::with_seed(seed),
            streams,
            shards,
            placement,
            link: None,
            sampler,
        }
    }

    /// An error is a refusal, which is allowed. A wrong byte or token panics.
    fn step(&mut self) -> Outcome {
        let ((scope, weights), tenant) = (self.model.read().unwrap().clone(), self.rng.u8(..3));
        let scope = scope.tenant(tenant.to_string());
        let tokens =
            [vec![self.rng.u32(..2); 6], vec![self.rng.u32(2..14); 7 * self.rng.usize(..5)]]
                .concat();
        match self.rng.u32(..1000) {
            0 => *self.model.write().unwrap() = load(self.cache, self.rng.u8(..2)),
            1 => self.cache.purge(&tenant.to_string())?,
            2..6 => _ = self.cache.regrow(self.cache.reclaim(4000)?.max(1 << 20))?,
            6..30 => self
                .rig
                .simulator()
                .into_iter()
                .for_each(|simulator| simulator.fail_call(self.rng.u64(..40))),
            30..150 => self.hop_and_sample()?,
            150..550 => self.store(&scope, (weights, tenant), &tokens)?,
            _ => self.restore(&scope, (weights, tenant), &tokens)?,
        }
        Ok(())
    }

    fn store(&mut self, scope: &Scope, (weights, tenant): (u8, u8), tokens: &[u32]) -> Outcome {
        for (number, (shard, stream)) in self.shards.iter_mut().zip(&self.streams).enumerate() {
            let (mut bytes, state) = computed((weights, tenant, number), tokens);
            bytes.resize(TOKENS * ROW, 0);
            shard.view_mut(DType::U8, &[SHARD])?.upload(&[bytes, state].concat(), stream)?;
        }
        let ticket = self.cache.store(
            scope,
            tokens,
            &state(self.cache, &mut self.shards)?,
            &self.streams,
        )?;
        if self.rng.bool() {
            ticket.wait()?;
        }
        Ok(())
    }

    fn restore(&mut self, scope: &Scope, (weights, tenant): (u8, u8), tokens: &[u32]) -> Outcome {
        let prompt = [tokens, &[99]].concat();
        if self.rng.bool() {
            self.cache.prefetch(scope, &prompt, Duration::from_millis(self.rng.u64(..50)))?.wait();
        }
        let ticket = self
            .cache
            .lookup(scope, &prompt)?
            .restore(&state(self.cache, &mut self.shards)?, &self.streams)?;
        if self.rng.u8(..8) == 0 {
            return Ok(());
        }
        let hit = ticket.wait()?.tokens();
        for (number, (shard, stream)) in
            self.shards.iter().zip(&self.streams).enumerate().filter(|_| hit > 0)
        {
            let (found, (rows, state)) = (
                shard.view(DType::U8, &[SHARD])?.download::<u8>(stream)?,
                computed((weights, tenant, number), &tokens[..hit]),
            );
            assert!(
                found.starts_with(&rows) && found.ends_with(&state),
                "a hit of {hit} tokens is wrong"
            );
        }
        Ok(())
    }

    /// Logits cross to the second stage, and must give the token that the CPU draws from them.
    fn hop_and_sample(&mut self) -> Outcome {
        let [first, second] = self.placement.stages() else { unreachable!() };
        let (mut sender, mut receiver) =
            self.link.take().map_or_else(|| first.connect(second, &Config::new()), Ok)?;
        let logits: Vec<f32> = (0..VOCABULARY).map(|_| self.rng.f32() * 8.0).collect();
        let mut sent = Root::alloc(first.device(), VOCABULARY * 4)?;
        sent.view_mut(DType::F32, &[VOCABULARY])?.upload(&logits, first.stream())?;
        sender.send(&sent.view(DType::F32, &[1, VOCABULARY])?)?;
        let payload = receiver.recv()?.verified()?;
        assert_eq!(payload.view().download::<f32>(second.stream())?, logits);

        let mut request = Request::new(Settings::new().top_p(0.9).seed(self.rng.u64(..)))?;
        self.sampler.load(0, &request)?;
        let draws = self.sampler.sample(Batch::new(payload.view()), second.stream())?.wait()?;
        assert_eq!(
            draws.tokens().next(),
            Some(Ok(CpuSampler::new(VOCABULARY)?.sample(&logits, &mut request)?))
        );
        drop(payload);
        self.link = Some((sender, receiver));
        Ok(())
    }
}

fn state<'a>(cache: &Cache, shards: &'a mut [Root]) -> Outcome<State<'a>> {
    let mut state = State::new(cache.layout());
    for (number, shard) in shards.iter_mut().enumerate() {
        let (rows, rest) = shard.view_mut(DType::U8, &[SHARD])?.split_at(0, TOKENS * ROW)?;
        state.bind(2 * number, rows.reshape(&[TOKENS, ROW])?)?;
        state.bind(2 * number + 1, rest)?;
    }
    Ok(state)
}

/// A remote store that loses everything whenever it fills.
#[derive(Default)]
struct Forgetful(Mutex<HashMap<String, Vec<u8>>>);

impl RemoteStore for Forgetful {
    fn get(&self, keys: &[&str], _: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        let values = self.0.lock().unwrap();
        Ok(keys.iter().map(|key| values.get(*key).cloned()).collect())
    }

    fn put(&self, new: &[(&str, &[u8])], _: Instant) -> Result<(), RemoteError> {
        let mut values = self.0.lock().unwrap();
        if values.len() > 3000 {
            values.clear();
        }
        values.extend(new.iter().map(|(key, value)| (key.to_string(), value.to_vec())));
        Ok(())
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        Ok(self.get(keys, deadline)?.iter().map(Option::is_some).collect())
    }
}
