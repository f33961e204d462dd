//! Random scheduling on a pool, against a model that only keeps each request's tokens.

use std::collections::HashSet;

use memra_cache::{BlockTable, Error, Eviction, Lease, Place, Tier};
use memra_core::testing::Rig;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::engine::{PAGE, assert_idle, dense};
use crate::paged::PagedEngine;

#[derive(Clone, Copy, Debug)]
enum Action {
    Admit,
    Grow,
    Publish,
    Fork,
    Truncate,
    Merge,
    Park,
    Resume,
    Drop,
}

struct World {
    engine: PagedEngine,
    blocks: usize,
    running: Vec<(BlockTable, Vec<u32>)>,
    parked: Vec<(Lease, Vec<u32>)>,
}

impl World {
    fn in_tables(&self) -> HashSet<u32> {
        self.running.iter().flat_map(|(table, _)| table.blocks()).copied().collect()
    }

    /// Restores a lease. It may be refused only if the model finds too few blocks for it.
    fn restore(&mut self, lease: &mut Lease) -> Option<(BlockTable, usize)> {
        let (free, promoted) =
            (self.blocks - self.in_tables().len(), self.engine.cache.stats().promotions);
        match lease.restore_paged(Place::NONE, &self.engine.stream) {
            Ok((table, restored)) => {
                let restored = restored.wait().unwrap();
                let brought_in = (self.engine.cache.stats().promotions - promoted) as usize;
                assert!(
                    !restored.failed() && brought_in * PAGE <= restored.tokens_from(Tier::Host)
                );
                Some((table, restored.tokens()))
            }
            Err(error) => {
                assert!(
                    matches!(error, Error::NoRoom { .. }) && lease.tokens().div_ceil(PAGE) > free,
                    "{error}"
                );
                None
            }
        }
    }

    /// Grows the last running request by `more`, which must succeed just if there are free blocks.
    fn grow(&mut self, more: &[u32]) -> bool {
        self.engine.cache.settle().unwrap();
        let free = self.blocks - self.in_tables().len();
        let (table, tokens) = self.running.last_mut().unwrap();
        let (from, end) = (tokens.len(), tokens.len() + more.len());
        let fits = end.div_ceil(PAGE) - table.blocks().len() <= free;
        assert_eq!(table.grow(end, &self.engine.stream).is_ok(), fits);
        if fits {
            tokens.extend(more);
            self.engine.run(table, tokens, from);
        }
        fits
    }

    fn act(&mut self, action: Action, pick: usize, words: &[u32]) {
        let stream = self.engine.stream.clone();
        if !self.running.is_empty() {
            let count = self.running.len();
            self.running.swap(pick % count, count - 1);
        }
        let is_full = self.in_tables().len() == self.blocks;
        match (action, self.running.last_mut()) {
            (Action::Admit, _) => {
                let on_device = self
                    .engine
                    .cache
                    .probe(&self.engine.scope, words)
                    .unwrap()
                    .tokens_from(Tier::Device);
                let mut lease = self.engine.cache.lookup(&self.engine.scope, words).unwrap();
                let promoted = self.engine.cache.stats().promotions;
                if let Some((table, hit)) = self.restore(&mut lease) {
                    assert!(
                        (self.engine.cache.stats().promotions - promoted) as usize * PAGE
                            <= hit - on_device
                    );
                    drop(lease);
                    self.running.push((table, words[..hit].to_vec()));
                    self.grow(&words[hit..]);
                }
            }
            (Action::Resume, _) if !self.parked.is_empty() => {
                let (mut lease, tokens) = self.parked.swap_remove(pick % self.parked.len());
                match self.restore(&mut lease) {
                    Some((table, hit)) => {
                        assert_eq!(hit, tokens.len(), "a parked request comes back whole");
                        self.running.push((table, tokens));
                    }
                    None => self.parked.push((lease, tokens)),
                }
            }
            (Action::Grow, Some(_)) => _ = self.grow(&words[..words.len().min(7)]),
            (Action::Publish, Some((table, tokens))) => _ = self.engine.publish(table, tokens),
            (Action::Merge, Some((table, _))) => _ = table.merge(&stream).unwrap(),
            (Action::Fork, Some((table, tokens))) => {
                let kept = tokens[..tokens.len().saturating_sub(pick % 3)].to_vec();
                let forked = table.fork(kept.len(), &stream);
                assert_eq!(forked.is_err(), is_full && kept.len() % PAGE > 0);
                self.running.extend(forked.map(|table| (table, kept)));
            }
            (Action::Truncate, Some((table, tokens))) => {
                let len = tokens.len().saturating_sub(pick);
                match table.truncate(len, &stream) {
                    Ok(()) => tokens.truncate(len),
                    Err(error) => assert!(is_full && matches!(error, Error::NoRoom { .. })),
                }
            }
            (Action::Park, Some((table, tokens))) => {
                match table.park(tokens.len(), Place::NONE, &stream) {
                    Ok(ticket) => {
                        self.parked.push((ticket.wait().unwrap(), self.running.pop().unwrap().1))
                    }
                    Err(error) => assert!(matches!(error, Error::NoRoom { tier: Tier::Host, .. })),
                }
            }
            (Action::Drop, _) => _ = self.running.pop(),
            _ => {}
        }
    }

    fn check(&mut self) {
        assert_eq!(
            self.engine.busy(),
            self.in_tables().len(),
            "requests keep only their tables' blocks"
        );
        self.engine.cache.check_books();
        for (table, tokens) in &self.running {
            assert_eq!(
                (table.tokens(), table.blocks().len()),
                (tokens.len(), tokens.len().div_ceil(PAGE))
            );
            self.engine.run(table, tokens, tokens.len());
        }
    }
}

fn step() -> impl Strategy<Value = (Action, usize, Vec<u32>)> {
    use Action::*;
    let actions = vec![
        Admit, Admit, Admit, Grow, Grow, Publish, Publish, Publish, Fork, Truncate, Merge, Park,
        Resume, Drop, Drop,
    ];
    (prop::sample::select(actions), 0..10usize, crate::model::prompt())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 200, ..Default::default() })]

    #[test]
    fn requests_keep_only_their_blocks_and_one_that_fits_alone_finishes(
        (seed, blocks, host) in (0..4u64, 2..20usize, 0..40u64),
        (share, policy) in (prop::sample::select(vec![0.3, 1.0, 1.0]), prop::sample::select(vec![Eviction::Adaptive, Eviction::Lru])),
        write_ahead in prop::sample::select(vec![0, 1024, u64::MAX]),
        steps in prop::collection::vec(step(), 1..150),
    ) {
        let rig = Rig::simulated(seed);
        let engine = PagedEngine::new(&dense(rig.device()), blocks, |builder| {
            builder.host_budget(host * 256).tenant_share(share).eviction(policy).write_ahead(write_ahead)
        });
        let mut world = World { engine, blocks, running: Vec::new(), parked: Vec::new() };
        for (action, pick, words) in steps {
            world.act(action, pick, &words);
            world.check();
        }
        // Each request that is left, alone, can grow to the whole pool.
        while !world.running.is_empty() || !world.parked.is_empty() {
            world.running.truncate(1);
            world.check();
            if world.running.is_empty() {
                world.act(Action::Resume, 0, &[]);
            }
            let len = world.running[0].1.len();
            prop_assert!(world.grow(&vec![9; blocks * PAGE - len]));
            world.act(Action::Publish, 0, &[]);
            world.running.clear();
        }
        assert_idle(&world.engine.cache);
        prop_assert_eq!(world.engine.cache.stats().checksum_failures, 0);
    }
}
