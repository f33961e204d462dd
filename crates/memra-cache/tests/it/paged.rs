//! The cache as the block manager of an engine's own pool.

use memra_cache::{
    BlockTable, Builder, Cache, Error, Layout, Lease, Place, Pool, Scope, State, Tier,
};
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device, Stream};
use memra_tensor::Root;

use crate::engine::{Engine, PAGE, assert_idle, cached, dense, hybrid, open, text};

/// The rows are in the pool. The state plane, if any, is in `model`, which also says what is right.
pub(crate) struct PagedEngine {
    pub(crate) cache: Cache,
    pub(crate) scope: Scope,
    pub(crate) stream: Stream,
    pub(crate) pool: [Root; 2],
    pub(crate) model: Engine,
}

impl PagedEngine {
    pub(crate) fn new(
        layout: &Layout,
        blocks: usize,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Self {
        let mut pool =
            [192, 64].map(|block| Root::alloc(&layout.devices()[0], blocks * block).unwrap());
        let views = pool
            .iter_mut()
            .zip([192, 64])
            .map(|(root, block)| root.view_mut(DType::U8, &[blocks, block]).unwrap());
        let (cache, scope) = open(configure(
            Cache::builder(layout).pool(unsafe { Pool::register(layout, views) }.unwrap()),
        ));
        let model = Engine::new(layout);
        Self { cache, scope, stream: model.streams[0].clone(), pool, model }
    }

    pub(crate) fn state(&mut self) -> State<'_> {
        let mut state = State::new(&self.model.layout);
        if let Some(root) = self.model.roots.get_mut(2) {
            state.bind(2, root.view_mut(DType::U8, &[1000]).unwrap()).unwrap();
        }
        state
    }

    /// Checks the tokens before `from`, and writes the rest.
    pub(crate) fn run(&mut self, table: &BlockTable, tokens: &[u32], from: usize) {
        for (plane, row_bytes) in [(0, 48), (1, 16)] {
            let (expected, _) = self.model.expected(plane, tokens, tokens.len());
            for (token, row) in expected.chunks(row_bytes).enumerate() {
                let start =
                    (table.blocks()[token / PAGE] as usize * PAGE + token % PAGE) * row_bytes;
                let mut view = self.pool[plane]
                    .view_mut(DType::U8, &[start + row_bytes])
                    .unwrap()
                    .narrow(0, start, row_bytes)
                    .unwrap();
                if token < from {
                    assert_eq!(
                        view.as_view().download::<u8>(&self.stream).unwrap(),
                        row,
                        "token {token}"
                    );
                } else {
                    view.upload(row, &self.stream).unwrap();
                }
            }
        }
        if self.model.roots.len() > 2 {
            assert!(
                from == 0 || self.model.read(2, 1000) == self.model.expected(2, tokens, from).0
            );
            self.model.write(2, &self.model.expected(2, tokens, tokens.len()).0);
        }
    }

    pub(crate) fn resume(
        &mut self,
        lease: Lease,
        tokens: &[u32],
    ) -> Result<(BlockTable, usize), Error> {
        let stream = self.stream.clone();
        let (mut table, restored) = lease.into_table(&self.state(), &stream)?;
        let hit = restored.wait()?.tokens();
        table.grow(tokens.len(), &stream)?;
        self.run(&table, tokens, hit);
        Ok((table, hit))
    }

    pub(crate) fn prefill(&mut self, tokens: &[u32]) -> Result<(BlockTable, usize), Error> {
        self.resume(self.cache.lookup(&self.scope, tokens)?, tokens)
    }

    pub(crate) fn publish(&mut self, table: &mut BlockTable, tokens: &[u32]) -> usize {
        let stream = self.stream.clone();
        table.publish(tokens, &self.state(), stream).unwrap().wait().unwrap().tokens()
    }

    pub(crate) fn serve(&mut self, tokens: &[u32]) -> usize {
        let (mut table, hit) = self.prefill(tokens).unwrap();
        self.publish(&mut table, tokens);
        drop(table);
        self.cache.settle().unwrap();
        hit
    }
}

on_every_backend! {
    fn published_blocks_are_shared_with_no_copy(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 6, |builder| builder);
        let (mut first, _) = engine.prefill(&text(1, 10)).unwrap();
        assert_eq!(engine.publish(&mut first, &text(1, 10)), 8);
        let (second, hit) = engine.prefill(&text(1, 12)).unwrap();
        assert_eq!((hit, &second.blocks()[..2]), (8, &first.blocks()[..2]));
        assert_ne!(second.blocks()[2], first.blocks()[2]);
        assert_eq!(engine.cache.stats().device.used_bytes, 4 * 256);

        first.grow(16, &engine.stream).unwrap();
        engine.run(&first, &text(1, 16), 10);
        assert_eq!(engine.publish(&mut first, &text(1, 16)), 16);
        drop((first, second));
        assert_idle(&engine.cache);
        assert_eq!(engine.serve(&text(1, 16)), 12, "the last token needs a block of its own");
    }

    fn growing_demotes_and_a_host_hit_lands_in_the_pool_once(rig) {
        for (layout, blocks, hit) in [(dense as fn(&_) -> _, 4, 12), (hybrid, 10, 13)] {
            let mut engine = PagedEngine::new(&layout(rig.device()), blocks, |builder| builder.host_budget(1 << 16));
            let _ = [1, 2, 3].map(|name| engine.serve(&text(name, 13)));
            assert_eq!(cached(&engine.cache, &engine.scope, &text(1, 13)), (0, hit));
            let (table, restored) = engine.prefill(&text(1, 14)).unwrap();
            assert_eq!((restored, cached(&engine.cache, &engine.scope, &text(1, 13)).0), (hit, 12));
            assert_eq!(engine.cache.check_books(), 1, "only the partial block is the request's own");
            drop(table);
            assert_idle(&engine.cache);
        }
    }

    fn growth_that_cannot_succeed_evicts_nothing(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 4, |builder| builder);
        engine.serve(&text(1, 8));
        let (mut table, _) = engine.prefill(&text(2, 4)).unwrap();
        assert!(matches!(table.grow(20, &engine.stream), Err(Error::NoRoom { tier: Tier::Device, .. })));
        assert_eq!((table.blocks().len(), cached(&engine.cache, &engine.scope, &text(1, 8))), (1, (8, 0)));
        table.grow(16, &engine.stream).unwrap();
    }

    fn a_stray_write_to_a_published_block_is_caught_and_the_request_goes_on(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| builder);
        engine.serve(&text(1, 12));
        let (mut bystander, _) = engine.prefill(&text(1, 16)).unwrap();
        let lease = engine.cache.lookup(&engine.scope, &text(1, 13)).unwrap();
        assert!(lease.flip_bit(1, 0).unwrap());
        let (mut table, hit) = engine.resume(lease, &text(1, 13)).unwrap();
        assert_eq!((hit, engine.cache.stats().checksum_failures), (4, 1));
        assert_eq!(engine.publish(&mut bystander, &text(1, 16)), 0, "it has been reading the bad block");
        assert_eq!(engine.publish(&mut table, &text(1, 13)), 12);
        drop((bystander, table));
        assert_idle(&engine.cache);
        assert_eq!(engine.serve(&text(1, 13)), 12);
    }

    fn a_preempted_request_gives_up_its_blocks_and_resumes(rig) {
        for layout in [dense, hybrid].map(|layout| layout(rig.device())) {
            let mut engine = PagedEngine::new(&layout, 4, |builder| builder.host_budget(1 << 16));
            let ((mut table, _), stream) = (engine.prefill(&text(1, 11)).unwrap(), engine.stream.clone());
            let parked = table.park(11, &engine.state(), stream).unwrap();
            drop(table);
            let parked = parked.wait().unwrap();
            engine.cache.settle().unwrap();
            engine.serve(&text(2, 16));
            assert_eq!(engine.resume(parked, &text(1, 15)).unwrap().1, 11);
            assert_idle(&engine.cache);
        }
    }
}

#[test]
fn a_dropped_tables_blocks_are_not_reused_while_its_stream_may_write_them() {
    let rig = Rig::simulated(0);
    let mut engine = PagedEngine::new(&dense(rig.device()), 1, |builder| builder);
    let (table, _) = engine.prefill(&text(1, 4)).unwrap();
    let address = engine.pool[0].view(DType::U8, &[0]).unwrap().address();
    unsafe { engine.stream.fill(address, 1, 192).unwrap() };
    drop(table);
    let other = rig.device().stream().unwrap();
    let (mut table, _) =
        engine.cache.lookup(&engine.scope, &[]).unwrap().into_table(Place::NONE, &other).unwrap();
    while table.grow(4, &other).is_err() {}
    unsafe { other.fill(address, 2, 192).unwrap() };
    other.synchronize().unwrap();
    assert_eq!(
        engine.pool[0].view(DType::U8, &[192]).unwrap().download::<u8>(&engine.stream).unwrap(),
        [2; 192]
    );
}

#[test]
fn misusing_a_table_is_refused() {
    let layout = dense(&Device::cpu());
    let mut engine = PagedEngine::new(&layout, 8, |builder| builder);
    engine.serve(&text(1, 8));
    let ((mut table, _), stream) = (engine.prefill(&text(1, 12)).unwrap(), engine.stream.clone());
    let other = [text(1, 4), text(2, 8)].concat();
    assert!(matches!(
        table.publish(&other, Place::NONE, &stream),
        Err(Error::Diverged { position: 4 })
    ));
    assert!(matches!(
        table.publish(&text(1, 13), Place::NONE, &stream),
        Err(Error::TableTooShort { tokens: 13, blocks: 3 })
    ));
    assert!(matches!(
        engine.cache.store(&engine.scope, &other, Place::NONE, &stream),
        Err(Error::WrongEngine(_))
    ));

    let mut lease = engine.cache.lookup(&engine.scope, &text(1, 9)).unwrap();
    let mut never_launched = engine.cache.batch().add_paged(&mut lease, Place::NONE).unwrap();
    assert!(matches!(never_launched.grow(12, &stream), Err(Error::Unverified)));

    let (copying, scope) = open(Cache::builder(&layout));
    assert!(matches!(
        copying.lookup(&scope, &[]).unwrap().into_table(Place::NONE, &stream),
        Err(Error::WrongEngine(_))
    ));
}
