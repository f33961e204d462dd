//! Which stores a failed restore keeps out of the cache, where requests share an engine's blocks.

use memra_cache::{Arrangement, Cache, Error, Layout, Plane, Scope, State, Stored};
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Stream};
use memra_tensor::Root;

use crate::engine::{PAGE, cached, open, sized, text};

/// A cache that has the first three pages of `text(1, ..)`, and an engine with 16 blocks.
struct Blocks {
    cache: Cache,
    scope: Scope,
    stream: Stream,
    root: Root,
}

impl Blocks {
    fn new(rig: &Rig) -> Self {
        let layout = Layout::new(PAGE, [Plane::rows("k", rig.device(), DType::U8, 16)]).unwrap();
        let (cache, scope) = open(sized(&layout, 0, 32));
        let (stream, mut root) =
            (rig.device().stream().unwrap(), Root::alloc(rig.device(), 1024).unwrap());
        root.view_mut(DType::U8, &[1024]).unwrap().upload(&[7u8; 1024], &stream).unwrap();
        let mut blocks = Self { cache, scope, stream, root };
        blocks.store(&text(1, 12), &[13, 14, 15]).unwrap();
        blocks
    }

    fn state<'a>(cache: &Cache, root: &'a mut Root) -> State<'a> {
        let mut state = State::new(cache.layout());
        state
            .bind_as(0, root.view_mut(DType::U8, &[16, PAGE, 16]).unwrap(), Arrangement::Blocks)
            .unwrap();
        state
    }

    /// Restores into `table`, with page `bad` damaged, and never reads the result.
    fn restore(&mut self, prompt: &[u32], table: &[u32], bad: Option<usize>) {
        let mut lease = self.cache.lookup(&self.scope, prompt).unwrap();
        assert!(bad.is_none_or(|page| lease.flip_bit(page, 0).unwrap()));
        let (state, mut batch) = (Self::state(&self.cache, &mut self.root), self.cache.batch());
        batch.add(&mut lease, state.blocks(table)).unwrap();
        drop(batch.launch_by_layer(&self.stream).unwrap());
        self.cache.settle().unwrap();
    }

    fn store(&mut self, tokens: &[u32], table: &[u32]) -> Result<Stored, Error> {
        let state = Self::state(&self.cache, &mut self.root);
        self.cache.store(&self.scope, tokens, state.blocks(table), &self.stream)?.wait()
    }
}

on_every_backend! {
    fn another_requests_good_restore_into_a_shared_block_excuses_nothing(rig) {
        for (bad, restored_into) in [(0, &[0, 1, 2, 3][..]), (1, &[0, 1, 2, 3]), (1, &[0, 1, 2])] {
            let mut engine = Blocks::new(rig);
            engine.restore(&text(1, 16), restored_into, Some(bad));
            engine.restore(&text(1, 16), &[0, 4, 5, 6], None);
            assert!(matches!(engine.store(&text(1, 16), &[0, 1, 2, 3]), Err(Error::Unverified)));
            assert_eq!(cached(&engine.cache, &engine.scope, &text(1, 16)), (0, bad * PAGE));
            assert_eq!(engine.store(&text(1, 16), &[0, 4, 5, 6]).unwrap().tokens(), 16);
        }
    }

    fn a_request_that_shares_only_verified_blocks_with_a_failed_one_is_stored(rig) {
        let mut engine = Blocks::new(rig);
        engine.restore(&text(1, 16), &[0, 4, 5, 6], None);
        engine.restore(&text(1, 16), &[0, 1, 2, 3], Some(1));
        assert!(matches!(engine.store(&text(1, 16), &[0, 1, 2, 9]), Err(Error::Unverified)));
        assert_eq!(engine.store(&text(1, 16), &[0, 4, 5, 6]).unwrap().tokens(), 16);
    }

    fn each_memory_that_one_lease_was_restored_into_is_guarded(rig) {
        let mut engine = Blocks::new(rig);
        let mut lease = engine.cache.lookup(&engine.scope, &text(1, 16)).unwrap();
        assert!(lease.flip_bit(1, 0).unwrap());
        let state = Blocks::state(&engine.cache, &mut engine.root);
        drop(lease.restore(state.blocks(&[0, 1, 2, 3]), &engine.stream).unwrap());
        engine.cache.settle().unwrap();
        lease.truncate(usize::MAX);
        assert!(!lease.restore_and_wait(state.blocks(&[4, 5, 6, 7]), &engine.stream).unwrap().failed());
        assert!(matches!(lease.store(&text(1, 16), state.blocks(&[0, 1, 2, 3]), &engine.stream), Err(Error::Unverified)));
        drop(state);
        assert!(matches!(engine.store(&text(1, 16), &[0, 1, 2, 3]), Err(Error::Unverified)));
        assert_eq!(engine.store(&text(1, 16), &[4, 5, 6, 7]).unwrap().tokens(), 16);
    }

    fn the_next_owner_of_a_cancelled_requests_blocks_is_stored(rig) {
        let mut engine = Blocks::new(rig);
        engine.restore(&text(1, 16), &[0, 1, 2, 3], Some(0));
        let with_the_same_start = [text(1, 2), text(2, 14)].concat();
        assert_eq!(engine.store(&with_the_same_start, &[0, 1, 2, 3]).unwrap().tokens(), 16);
        engine.restore(&text(1, 20), &[0, 1, 2, 3, 4], None);
        assert_eq!(engine.store(&text(1, 20), &[0, 1, 2, 3, 4]).unwrap().tokens(), 20);
    }
}
