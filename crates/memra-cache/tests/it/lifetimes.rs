//! When work shows, and when the cache lets go of memory.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use memra_cache::{Error, RemoteError, RemoteStore, State};
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device};
use memra_pinned::Arena;
use memra_tensor::{AllocationId, Description, Domain, Provider, ProviderKind, Root};

use crate::engine::{Engine, cached, dense, hybrid, open, sized, text};
use crate::loads::until;
use crate::moves::link_bytes;
use crate::paged::PagedEngine;
use crate::remote::Map;

on_every_backend! {
    fn two_paged_requests_of_a_batch_cannot_have_one_state_slot(rig) {
        let mut engine = PagedEngine::new(&hybrid(rig.device()), 32, |builder| builder);
        let _ = [1, 2].map(|name| engine.serve(&text(name, 8)));
        let [mut first, mut second] = [1, 2].map(|name| engine.cache.lookup(&engine.scope, &text(name, 9)).unwrap());
        let (cache, stream) = (engine.cache.clone(), engine.stream.clone());
        let (state, mut batch) = (engine.state(), cache.batch());
        let _table = batch.add_paged(&mut first, &state).unwrap();
        assert!(matches!(batch.add_paged(&mut second, &state), Err(Error::SameMemory)));
        assert_eq!(batch.launch(stream).unwrap().wait().unwrap().iter().map(|restored| restored.tokens()).collect::<Vec<_>>(), [8]);
    }
}

#[test]
fn a_store_shows_when_it_lands_however_many_older_ones_have_not() {
    let rig = Rig::simulated(0);
    let layout = dense(rig.device());
    let (cache, scope) = open(sized(&layout, 64, 0));
    let mut engines: Vec<_> = (0..12).map(|_| Engine::new(&layout)).collect();
    engines.iter_mut().zip(0..).for_each(|(engine, name)| engine.compute(&text(name, 8)));
    let store = |(engine, name): (&mut Engine, u32)| {
        let stream = engine.streams[0].clone();
        // A backlog that polling cannot get through holds all but the last store back.
        (0..if name < 11 { 2000 } else { 0 }).for_each(|_| stream.run_on_host(|_| ()).unwrap());
        cache.store(&scope, &text(name, 8), &engine.state(), stream).unwrap()
    };
    let _held: Vec<_> = engines.iter_mut().zip(0..).map(store).collect();
    engines[11].streams[0].synchronize().unwrap();
    assert_eq!([11, 0].map(|name| cache.lookup(&scope, &text(name, 9)).unwrap().tokens()), [8, 0]);
}

/// Says when a write has begun, and goes on only when told to.
struct Paused(Map, Sender<()>, Mutex<Receiver<()>>);

impl RemoteStore for Paused {
    fn get(&self, keys: &[&str], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>, RemoteError> {
        self.0.get(keys, deadline)
    }

    fn put(&self, values: &[(&str, &[u8])], deadline: Instant) -> Result<(), RemoteError> {
        let _ = (self.1.send(()), self.2.lock().unwrap().recv());
        self.0.put(values, deadline)
    }

    fn touch(&self, keys: &[&str], deadline: Instant) -> Result<Vec<bool>, RemoteError> {
        self.0.touch(keys, deadline)
    }
}

#[test]
fn a_cache_that_is_dropped_while_it_spills_reads_its_pool_no_more() {
    let (rig, (began, has_begun), (go_on, told)) = (Rig::simulated(0), channel(), channel());
    let store = Paused(Map::default(), began, Mutex::new(told));
    let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| {
        builder.host_budget(1 << 16).remote(store)
    });
    let (mut table, _) = engine.prefill(&text(1, 16)).unwrap();
    engine.publish(&mut table, &text(1, 16));
    has_begun.recv().unwrap();
    drop((table, engine));
    let crossed = link_bytes(&rig);
    drop(go_on);
    // The channel closes when the writer has ended and dropped the store.
    has_begun.iter().for_each(drop);
    assert_eq!(crossed(), 0);
}

#[test]
fn a_table_that_could_not_be_released_is_freed_with_its_cache() {
    let (rig, folder) = (Rig::simulated(0), tempfile::tempdir().unwrap());
    let arena = Arena::reserve(rig.device(), 1 << 16).unwrap();
    for _ in 0..2 {
        let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| {
            builder.host_memory(arena.lease(1 << 16).unwrap()).disk(folder.path(), 1 << 20)
        });
        let (table, _) = engine.prefill(&text(1, 16)).unwrap();
        // As during a graph capture, its stream cannot be marked.
        rig.simulator().unwrap().fail_call(0);
        drop(table);
        assert_eq!(engine.cache.check_books(), 4);
        drop(engine);
        until(|| arena.stats().leased == 0);
    }
}

/// Memory that claims to be the allocation that it is told to.
struct Impostor(Arc<Root>, AllocationId);

unsafe impl Provider for Impostor {
    fn describe(&mut self) -> Description {
        let view = self.0.view(DType::U8, &[0]).unwrap();
        Description::bytes(ProviderKind::Cpu, self.0.extent().len())
            .with_domain(Domain::of(view.device_id()))
            .with_allocation(self.1)
            .with_address(view.device_id(), view.address())
            .with_host_access()
    }
}

#[test]
fn two_roots_with_one_id_are_both_fenced() {
    let (rig, id) = (Rig::simulated(0), AllocationId::unique());
    let layout = dense(rig.device());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 8)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 8));
    let mut roots = [48, 16].map(|row| {
        Root::import(Impostor(Arc::new(Root::alloc(rig.device(), 8 * row).unwrap()), id)).unwrap()
    });
    let mut state = State::new(&layout);
    for (plane, (root, row)) in roots.iter_mut().zip([48, 16]).enumerate() {
        state.bind(plane, root.view_mut(DType::U8, &[8, row]).unwrap()).unwrap();
    }
    let _ticket =
        cache.lookup(&scope, &text(1, 9)).unwrap().restore(&state, &engine.streams).unwrap();
    drop(state);
    assert_eq!(
        roots[1].view(DType::U8, &[128]).unwrap().as_slice::<u8>().unwrap(),
        engine.expected(1, &text(1, 8), 8).0
    );
}

#[test]
fn among_many_tenants_each_is_counted_and_purged_alone() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 20_000)), Engine::new(&layout));
    let (stream, tenant) =
        (engine.streams[0].clone(), |number: u32| scope.tenant(number.to_string()));
    engine.compute(&text(1, 4));
    let state = engine.state();
    for number in 0..20_000 {
        cache
            .store(
                &tenant(number / 2).namespace((number % 2).to_string()),
                &text(1, 4),
                &state,
                &stream,
            )
            .unwrap()
            .wait()
            .unwrap();
    }
    (0..10_000).step_by(2).for_each(|number| cache.purge(&number.to_string()).unwrap());
    let stats = cache.stats();
    assert_eq!((stats.tenants.len(), stats.host.entries, cache.check_books()), (5000, 10_000, 0));
    assert_eq!(
        [8, 9].map(|number| cached(&cache, &tenant(number).namespace("1"), &text(1, 4)).1),
        [0, 4]
    );
}
