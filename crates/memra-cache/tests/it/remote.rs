//! The remote tier, on a store in this process.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use memra_cache::{Cache, Layout, Model, Plane, RemoteError, RemoteStore, Scope, Tier};
use memra_core::{DType, Device};

use crate::engine::{Engine, and_next, assert_idle, cached, dense, open, sized, text};
use crate::shards::{engine_of_everything, everything};

#[derive(Clone, Default)]
pub(crate) struct Map {
    pub(crate) values: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    pub(crate) down: Arc<AtomicBool>,
}

impl Map {
    fn with<T>(
        &self,
        act: impl FnOnce(&mut HashMap<String, Vec<u8>>) -> T,
    ) -> Result<T, RemoteError> {
        if self.down.load(Ordering::SeqCst) {
            Err(RemoteError::new("down"))
        } else {
            Ok(act(&mut self.values.lock().unwrap()))
        }
    }
}

impl RemoteStore for Map {
    fn get(&self, keys: &[&str], _: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.with(|values| keys.iter().map(|key| values.get(*key).cloned()).collect())
    }

    fn put(&self, new: &[(&str, &[u8])], _: Instant) -> Result<(), RemoteError> {
        self.with(|values| {
            values.extend(new.iter().map(|(key, value)| (key.to_string(), value.to_vec())))
        })
    }

    fn touch(&self, keys: &[&str], _: Instant) -> Result<Vec<bool>, RemoteError> {
        self.with(|values| keys.iter().map(|key| values.contains_key(*key)).collect())
    }
}

pub(crate) fn machine(layout: &Layout, store: impl RemoteStore) -> (Cache, Scope) {
    open(Cache::builder(layout).device_budget(16 << 10).host_budget(64 << 20).remote(store))
}

/// Pages of 1.25 MiB, which are split into three values.
pub(crate) fn wide() -> Layout {
    Layout::new(16, [Plane::rows("k", &Device::cpu(), DType::U8, 80 << 10)]).unwrap()
}

pub(crate) fn from_remote(
    engine: &mut Engine,
    (cache, scope): (&Cache, &Scope),
    tokens: &[u32],
) -> usize {
    cache.clear();
    cache.prefetch(scope, &and_next(tokens), Duration::from_secs(20)).unwrap().wait();
    engine.restore(cache, scope, &and_next(tokens)).tokens_from(Tier::Remote)
}

/// What one machine stores, another of the same tenant and weights hits, until it is purged.
pub(crate) fn is_shared<S: RemoteStore>(store: impl Fn() -> S) {
    let sharded = everything(&[Device::cpu(), Device::separate_cpu()]);
    for (mut engine, len, hit) in
        [(engine_of_everything(&sharded), 15, 14), (Engine::new(&wide()), 130, 128)]
    {
        let [(first, ours), (second, theirs)] = [(); 2].map(|()| machine(&engine.layout, store()));
        engine.store(&first, &ours.tenant("a"), &text(1, len));
        first.flush().unwrap();
        assert_eq!(
            ["a", "b"].map(|tenant| from_remote(
                &mut engine,
                (&second, &theirs.tenant(tenant)),
                &text(1, len)
            )),
            [hit, 0]
        );
        let retrained =
            first.load_model(Model::new("model").with_fingerprint("new weights")).unwrap();
        assert_eq!(from_remote(&mut engine, (&first, &retrained.tenant("a")), &text(1, len)), 0);
        first.purge("a").unwrap();
        assert_eq!(from_remote(&mut engine, (&second, &theirs.tenant("a")), &text(1, len)), 0);
        assert_eq!(second.stats().remote.errors, 0);
        assert_idle(&second);
    }
}

#[test]
fn machines_share_through_a_store() {
    let map = Map::default();
    is_shared(|| map.clone());
    assert!(map.values.lock().unwrap().values().all(|value| value.len() <= 512 << 10));
}

#[test]
fn any_value_lost_or_damaged_shortens_the_hit_until_it_is_stored_again() {
    let (layout, map) = (dense(&Device::cpu()), Map::default());
    let ((cache, scope), mut engine) = (machine(&layout, map.clone()), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 12));
    cache.flush().unwrap();
    let keys: Vec<_> = map
        .with(|values| values.keys().filter(|key| !key.contains("epoch")).cloned().collect())
        .unwrap();
    assert_eq!(keys.len(), 6);
    for (key, damage) in keys.iter().flat_map(|key| (0..3).map(move |damage| (key, damage))) {
        let mut values = map.values.lock().unwrap();
        match damage {
            0 => values.get_mut(key).unwrap()[30] ^= 1,
            1 => values.get_mut(key).unwrap().truncate(30),
            _ => drop(values.remove(key)),
        }
        drop(values);
        assert!(from_remote(&mut engine, (&cache, &scope), &text(1, 12)) < 12);
        engine.store(&cache, &scope, &text(1, 12));
        cache.flush().unwrap();
        assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 12)), 12);
    }
}

#[test]
fn a_store_that_is_down_or_slow_is_a_miss_and_a_counter_and_comes_back() {
    let (layout, map) = (dense(&Device::cpu()), Map::default());
    let ((cache, scope), mut engine) = (machine(&layout, map.clone()), Engine::new(&layout));
    map.down.store(true, Ordering::SeqCst);
    engine.store(&cache, &scope, &text(1, 12));
    assert!(cache.flush().is_err() && cache.purge("other").is_err());
    map.down.store(false, Ordering::SeqCst);
    assert!(cache.flush().is_ok() && cache.stats().remote.errors > 0);

    cache.clear();
    let stalled = map.values.lock().unwrap();
    cache.prefetch(&scope, &text(1, 13), Duration::from_millis(20)).unwrap().wait();
    assert_eq!(engine.hit(&cache, &scope, &text(1, 12)), 0);
    drop(stalled);
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 12)), 12);
}

type Errand = Box<dyn FnOnce() + Send>;

/// Runs an errand in the middle of the next call.
#[derive(Clone, Default)]
struct Interrupted(Map, Arc<Mutex<Option<Errand>>>);

impl RemoteStore for Interrupted {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.1.lock().unwrap().take().into_iter().for_each(|errand| errand());
        self.0.get(keys, deadline)
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        self.0.put(values, deadline)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        self.0.touch(keys, deadline)
    }
}

#[test]
fn a_flush_writes_what_is_left_of_a_prompt_whose_end_is_evicted_meanwhile() {
    let (layout, store) = (dense(&Device::cpu()), Interrupted::default());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 0, 4).remote(store.clone())), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 4));
    engine.store(&cache, &scope, &text(2, 12));
    cache.settle().unwrap();
    store.0.values.lock().unwrap().clear();

    let (busy, its_scope) = (cache.clone(), scope.clone());
    *store.1.lock().unwrap() = Some(Box::new(move || {
        busy.hint_finished(&its_scope, &text(2, 12)).unwrap();
        Engine::new(busy.layout()).store(&busy, &its_scope, &text(3, 4));
    }));
    cache.flush().unwrap();
    assert_eq!(cached(&cache, &scope, &text(2, 12)), (0, 8));
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(2, 12)), 8);
}

/// Answers nothing until the deadline.
struct Hung(Arc<AtomicUsize>);

impl RemoteStore for Hung {
    fn get(&self, _: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.0.fetch_add(1, Ordering::SeqCst);
        std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
        Err(RemoteError::new("hung"))
    }

    fn put(&self, _: &[(&str, &[u8])], _: Instant) -> Result<(), RemoteError> {
        Err(RemoteError::new("hung"))
    }

    fn touch(&self, _: &[&str], _: Instant) -> Result<Vec<bool>, RemoteError> {
        Err(RemoteError::new("hung"))
    }
}

#[test]
fn a_flush_does_not_wait_for_a_hung_store_once_for_each_prompt() {
    let (layout, waits) = (dense(&Device::cpu()), Arc::<AtomicUsize>::default());
    let builder = Cache::builder(&layout).host_budget(1 << 20).remote(Hung(waits.clone()));
    let ((cache, scope), mut engine) =
        (open(builder.io_timeout(Duration::from_millis(100))), Engine::new(&layout));
    (0..100).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 4)));
    cache.settle().unwrap();
    waits.store(0, Ordering::SeqCst);
    assert!(matches!(cache.flush(), Err(memra_cache::Error::Unwritten { prompts: 100, .. })));
    assert!(waits.load(Ordering::SeqCst) < 50);
}

/// Takes so long to answer, counts keys, and notes when each value would expire.
#[derive(Clone, Default)]
struct Timed {
    map: Map,
    delay: Duration,
    keys: Arc<AtomicUsize>,
    expiries: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Timed {
    fn travel(&self, keys: usize, deadline: Instant) -> Result<(), RemoteError> {
        self.keys.fetch_add(keys, Ordering::SeqCst);
        let left = deadline.saturating_duration_since(Instant::now());
        std::thread::sleep(self.delay.min(left));
        if self.delay > left { Err(RemoteError::new("late")) } else { Ok(()) }
    }

    fn note<'a>(&self, lives: impl Iterator<Item = (&'a str, Duration)>) {
        self.expiries
            .lock()
            .unwrap()
            .extend(lives.map(|(key, life)| (key.to_owned(), Instant::now() + life)));
    }
}

impl RemoteStore for Timed {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.travel(keys.len(), deadline).and_then(|()| self.map.get(keys, deadline))
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        self.travel(values.len(), deadline).and_then(|()| self.map.put(values, deadline))
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        self.travel(keys.len(), deadline).and_then(|()| self.map.touch(keys, deadline))
    }

    fn put_for(
        &self,
        values: &[(&str, &[u8], Duration)],
        deadline: Instant,
    ) -> Result<(), RemoteError> {
        self.note(values.iter().map(|&(key, _, life)| (key, life)));
        self.put(&values.iter().map(|&(key, value, _)| (key, value)).collect::<Vec<_>>(), deadline)
    }

    fn touch_for(
        &self,
        keys: &[(&str, Duration)],
        deadline: Instant,
    ) -> Result<Vec<bool>, RemoteError> {
        self.note(keys.iter().copied());
        self.touch(&keys.iter().map(|&(key, _)| key).collect::<Vec<_>>(), deadline)
    }
}

#[test]
fn a_hurried_lookup_costs_a_slow_store_none_of_its_writes() {
    let (layout, store) =
        (dense(&Device::cpu()), Timed { delay: Duration::from_millis(120), ..Timed::default() });
    let ((cache, scope), mut engine) = (machine(&layout, store), Engine::new(&layout));
    (0..4).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 16)));
    cache.prefetch(&scope, &text(77, 17), Duration::from_millis(20)).unwrap().wait();
    cache.settle().unwrap();
    assert_eq!(cache.stats().remote.skipped, Default::default());
}

#[test]
fn a_shared_prefix_is_renewed_by_its_branches_and_a_flush_asks_about_it_once() {
    let (layout, store) = (dense(&Device::cpu()), Timed::default());
    let ((cache, scope), mut engine) = (machine(&layout, store.clone()), Engine::new(&layout));
    let mut write = |tokens: &[u32]| {
        let before = store.expiries.lock().unwrap().clone();
        engine.store(&cache, &scope, tokens);
        cache.settle().unwrap();
        let after = store.expiries.lock().unwrap().clone();
        after.into_keys().filter(|key| !before.contains_key(key)).collect::<Vec<_>>()
    };
    let prefix = write(&text(0, 200));
    std::thread::sleep(Duration::from_millis(100));
    let cold = write(&text(1, 8));
    std::thread::sleep(Duration::from_millis(100));
    (100..130).for_each(|name| _ = write(&[text(0, 200), text(name, 4)].concat()));
    let expiries =
        |keys: Vec<String>| keys.into_iter().map(|key| store.expiries.lock().unwrap()[&key]);
    assert!(expiries(prefix).min() > expiries(cold).max());

    store.keys.store(0, Ordering::SeqCst);
    cache.flush().unwrap();
    assert!(store.keys.load(Ordering::SeqCst) <= 3 * 82 + 3 * 31);
}

#[test]
fn the_resident_start_of_a_prompt_stays_while_the_store_is_asked_for_the_rest() {
    let (layout, store) = (dense(&Device::cpu()), Interrupted::default());
    let ((cache, scope), mut engine) =
        (open(sized(&layout, 0, 8).remote(store.clone())), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 32));
    cache.flush().unwrap();
    assert_eq!(from_remote(&mut engine, (&cache, &scope), &text(1, 8)), 8);
    let (same, leased) = (cache.clone(), Arc::new(AtomicUsize::new(0)));
    let seen = leased.clone();
    *store.1.lock().unwrap() = Some(Box::new(move || {
        seen.store(same.stats().host.leased_bytes as usize, Ordering::SeqCst)
    }));
    cache.prefetch(&scope, &text(1, 33), Duration::from_secs(20)).unwrap().wait();
    assert_eq!(
        (leased.load(Ordering::SeqCst), engine.hit(&cache, &scope, &text(1, 32))),
        (2 * 256, 32)
    );
}
