//! Loading a hit from a lower tier as a step of its own, and what spilling costs.

use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use memra_cache::{Cache, Layout, LoadStatus, Plane, RemoteError, RemoteStore, Scope, State, Tier};
use memra_core::{DType, Device};
use memra_pinned::wait::Executor;
use memra_tensor::Root;
use tempfile::tempdir;

use crate::disk::{four_pages, on_disk};
use crate::engine::{Engine, assert_idle, dense, open, text};
use crate::remote::Map;

const LONG: Duration = Duration::from_secs(600);

/// A store whose reads of records wait while it is shut, and that logs how many keys each call has.
#[derive(Clone, Default)]
pub(crate) struct Gated {
    pub(crate) map: Map,
    shut: Arc<(Mutex<bool>, Condvar)>,
    reads: Arc<Mutex<Vec<usize>>>,
    touched: Arc<Mutex<usize>>,
}

impl Gated {
    fn set_shut(&self, shut: bool) {
        *self.shut.0.lock().unwrap() = shut;
        self.shut.1.notify_all();
    }

    fn reads(&self) -> Vec<usize> {
        self.reads.lock().unwrap().clone()
    }
}

impl RemoteStore for Gated {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        if keys.iter().any(|key| key.ends_with(":0")) {
            self.reads.lock().unwrap().push(keys.len());
            drop(self.shut.1.wait_while(self.shut.0.lock().unwrap(), |shut| *shut));
            std::thread::sleep(Duration::from_millis(2));
        }
        self.map.get(keys, deadline)
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        self.map.put(values, deadline)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        *self.touched.lock().unwrap() += keys.len();
        self.map.touch(keys, deadline)
    }
}

pub(crate) fn until(is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut executor = Executor::new();
    executor.spawn(future);
    executor.next().unwrap()
}

/// A page for each token, of one byte.
fn tiny() -> Layout {
    Layout::new(1, [Plane::rows("k", &Device::cpu(), DType::U8, 1)]).unwrap()
}

fn with_state<T>(layout: &Layout, tokens: usize, act: impl FnOnce(&State<'_>) -> T) -> T {
    let (mut root, mut state) = (Root::from_vec(vec![7u8; tokens]), State::new(layout));
    state.bind(0, root.view_mut(DType::U8, &[tokens, 1]).unwrap()).unwrap();
    act(&state)
}

/// A cache whose only copies of prompts of these names and lengths are in a store that is shut.
fn only_remote(prompts: &[(u32, usize)]) -> (Cache, Scope, Gated) {
    let (layout, store) = (tiny(), Gated::default());
    let (cache, scope) = open(Cache::builder(&layout).host_budget(1 << 20).remote(store.clone()));
    let stream = Device::cpu().stream().unwrap();
    for &(name, len) in prompts {
        with_state(&layout, len, |state| {
            cache.store(&scope, &text(name, len), state, &stream).unwrap().wait().unwrap()
        });
    }
    cache.flush().unwrap();
    cache.clear();
    store.set_shut(true);
    (cache, scope, store)
}

#[test]
fn a_lease_is_polled_waited_for_or_awaited_until_it_is_resident_and_then_keeps_it() {
    for way in 0..3 {
        let (cache, scope, store) = only_remote(&[(1, 8)]);
        let mut lease = cache.lookup_remote(&scope, &text(1, 9), LONG).unwrap();
        until(|| !store.reads().is_empty());
        assert_eq!((lease.poll(), lease.is_resident()), (LoadStatus::Loading, false));
        store.set_shut(false);
        let status = match way {
            0 => std::iter::repeat_with(|| lease.poll())
                .find(|&status| status != LoadStatus::Loading)
                .unwrap(),
            1 => lease.wait(),
            _ => block_on(lease.loaded()),
        };
        assert_eq!((status, lease.tokens(), lease.is_resident()), (LoadStatus::Resident, 8, true));
        let stream = Device::cpu().stream().unwrap();
        with_state(&tiny(), 1 << 16, |state| {
            cache.store(&scope, &text(2, 1 << 16), state, &stream).unwrap().wait().unwrap()
        });
        let restored =
            with_state(&tiny(), 8, |state| lease.restore(state, &stream).unwrap().wait().unwrap());
        assert_eq!((restored.tokens_from(Tier::Remote), cache.stats().lookups), (8, 1));
    }
}

#[test]
fn dropping_a_lease_cancels_its_reads_unless_another_wants_them() {
    for shared in [false, true] {
        let (cache, scope, store) = only_remote(&[(1, 4096)]);
        let lease = cache.lookup_remote(&scope, &text(1, 4097), LONG).unwrap();
        until(|| store.reads().len() == 4);
        let other = shared.then(|| cache.lookup(&scope, &text(1, 4097)).unwrap());
        drop(lease);
        store.set_shut(false);
        assert!(
            other.is_none_or(
                |mut other| (other.wait(), other.tokens()) == (LoadStatus::Resident, 4096)
            )
        );
        until(|| cache.stats().host.leased_bytes == 0);
        assert_eq!(
            (store.reads().len(), cache.stats().remote.errors),
            (if shared { 16 } else { 4 }, 0)
        );
        assert_idle(&cache);
    }
}

#[test]
fn a_short_load_does_not_queue_behind_a_long_one() {
    let (cache, scope, store) = only_remote(&[(1, 32768), (100, 1)]);
    let mut long = cache.lookup_remote(&scope, &text(1, 32769), LONG).unwrap();
    until(|| store.reads().len() == 4);
    let mut short = cache.lookup_remote(&scope, &text(100, 2), LONG).unwrap();
    store.set_shut(false);
    assert_eq!([short.wait(), long.wait()], [LoadStatus::Resident; 2]);
    let reads = store.reads();
    assert!(
        reads.len() == 129 && reads.iter().position(|&keys| keys == 2).unwrap() < 100,
        "{reads:?}"
    );
}

#[test]
fn a_load_has_one_deadline_and_gives_what_arrived_before_it() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let files = four_pages(&layout, folder.path());
    let (cache, scope) =
        open(on_disk(&layout, folder.path(), 1 << 20).io_timeout(Duration::from_secs(1)));
    // Opening a pipe blocks until something opens its other end.
    for file in &files[1..] {
        std::fs::remove_file(file).unwrap();
        assert!(std::process::Command::new("mkfifo").arg(file).status().unwrap().success());
    }
    let mut lease = cache.lookup(&scope, &text(1, 17)).unwrap();
    assert_eq!((lease.tokens(), lease.poll()), (16, LoadStatus::Loading));
    assert_eq!(block_on(lease.loaded()), LoadStatus::GaveUp);
    assert_eq!((lease.tokens(), lease.is_resident(), cache.stats().disk.errors), (4, true, 1));
    let mut engine = Engine::new(&layout);
    let restored =
        lease.restore_and_wait(&engine.state(), Device::cpu().stream().unwrap()).unwrap();
    assert_eq!((restored.tokens(), restored.failed()), (4, false));
    files[1..]
        .iter()
        .for_each(|file| drop(std::fs::File::options().write(true).open(file).unwrap()));
}

#[test]
fn the_disk_does_not_evict_what_is_being_loaded() {
    let (layout, folder) = (dense(&Device::cpu()), tempdir().unwrap());
    let last = four_pages(&layout, folder.path()).remove(3);
    let ((cache, scope), mut engine) =
        (open(on_disk(&layout, folder.path(), 100 << 10)), Engine::new(&layout));
    std::fs::remove_file(&last).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&last).status().unwrap().success());
    let mut lease = cache.lookup(&scope, &text(1, 17)).unwrap();
    (2..14).for_each(|name| _ = (engine.store(&cache, &scope, &text(name, 16)), cache.settle()));
    assert!(cache.stats().disk.evictions >= 12 && last.exists());
    drop(std::fs::File::options().write(true).open(&last).unwrap());
    assert_eq!((lease.wait(), lease.tokens()), (LoadStatus::GaveUp, 12));
}

#[test]
fn a_prefetch_tells_what_arrived_from_what_it_gave_up_on() {
    let (cache, scope, store) = only_remote(&[(1, 8)]);
    let first = cache.prefetch(&scope, &text(1, 9), LONG).unwrap();
    until(|| !store.reads().is_empty());
    let second = cache.prefetch(&scope, &text(1, 9), LONG).unwrap();
    let hasty = cache.prefetch(&scope, &text(1, 9), Duration::from_millis(20)).unwrap();
    until(|| hasty.is_done());
    assert_eq!(
        [&first, &second, &hasty].map(|prefetch| prefetch.status()),
        [LoadStatus::Loading, LoadStatus::Loading, LoadStatus::GaveUp]
    );
    drop(first);
    store.set_shut(false);
    until(|| second.is_done());
    assert!(
        second.status() == LoadStatus::Resident
            && cache.lookup(&scope, &text(1, 9)).unwrap().is_resident()
    );
}

#[test]
fn a_context_that_grows_costs_the_lower_tiers_only_its_new_pages() {
    let (layout, store, folder) = (tiny(), Gated::default(), tempdir().unwrap());
    let (cache, scope) = open(
        Cache::builder(&layout)
            .host_budget(1 << 20)
            .disk(folder.path(), 1 << 30)
            .remote(store.clone()),
    );
    let (tokens, stream) = (text(1, 2100), Device::cpu().stream().unwrap());
    let mut lease = cache.lookup(&scope, &tokens[..2000]).unwrap();
    with_state(&layout, 2100, |state| {
        assert_eq!(
            lease.store(&tokens[..2000], state, &stream).unwrap().wait().unwrap().new_entries(),
            2000
        );
        cache.settle().unwrap();
        *store.touched.lock().unwrap() = 0;
        for len in 2001..=2100 {
            let stored = lease.store(&tokens[..len], state, &stream).unwrap().wait().unwrap();
            assert_eq!((stored.tokens(), stored.new_entries()), (len, 1));
        }
        let diverged = lease.store(&[&tokens[..2099], &[0, 0]].concat()[..2100], state, &stream);
        assert!(matches!(diverged, Err(memra_cache::Error::Diverged { position: 2099 })));
    });
    drop(lease);
    assert_idle(&cache);
    // A slow run may renew them all once.
    assert!(*store.touched.lock().unwrap() <= 4300);
    assert_eq!(cache.stats().disk.entries, 2100);
}

#[test]
fn a_prompt_of_a_quarter_of_a_million_pages_is_exported_whole() {
    let (layout, len) = (tiny(), 1 << 18);
    let (cache, scope) = open(Cache::builder(&layout).host_budget(16 << 20));
    let stream = Device::cpu().stream().unwrap();
    with_state(&layout, len, |state| {
        cache.store(&scope, &text(1, len), state, &stream).unwrap().wait().unwrap()
    });
    assert_eq!(cache.export(std::io::sink(), u64::MAX).finish().unwrap().entries, len as u64);
}

#[test]
fn clearing_every_tier_leaves_nothing_for_any_tenant_or_machine() {
    let (layout, map, folder) = (dense(&Device::cpu()), Map::default(), tempdir().unwrap());
    let build = || open(on_disk(&layout, folder.path(), 1 << 20).remote(map.clone()));
    let ((cache, scope), mut engine) = (build(), Engine::new(&layout));
    let hits = |(cache, scope): (&Cache, &Scope)| {
        ["a", "b"].map(|tenant| {
            let mut lease = cache.lookup_remote(&scope.tenant(tenant), &text(1, 9), LONG).unwrap();
            (lease.wait(), lease.tokens()).1
        })
    };
    let _ = ["a", "b"].map(|tenant| engine.store(&cache, &scope.tenant(tenant), &text(1, 8)));
    cache.flush().unwrap();
    let (other, its_scope) = crate::remote::machine(&layout, map.clone());
    assert_eq!(hits((&other, &its_scope)), [8, 8]);
    other.clear();

    let mut running = cache.lookup(&scope.tenant("a"), &text(2, 8)).unwrap();
    cache.clear_all().unwrap();
    let stream = engine.streams[0].clone();
    assert_eq!(
        running.store(&text(2, 8), &engine.state(), stream).unwrap().wait().unwrap().tokens(),
        0
    );
    assert_eq!([hits((&cache, &scope)), hits((&other, &its_scope))], [[0, 0]; 2]);
    drop((running, cache));
    let (cache, scope) = build();
    assert_eq!(hits((&cache, &scope)), [0, 0]);
    engine.store(&cache, &scope.tenant("b"), &text(1, 8));
    cache.flush().unwrap();
    assert_eq!(hits((&other, &its_scope)), [0, 8]);
}
