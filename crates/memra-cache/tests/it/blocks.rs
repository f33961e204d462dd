//! What a scheduler asks of a block manager: sharing, parking, forking and truncating.

use memra_cache::{BlockTable, Error, Layout, Lease, Place, Plane, Tier};
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, Device};

use crate::engine::{Engine, assert_idle, cached, dense, hybrid, open, sized, text};
use crate::paged::PagedEngine;

impl PagedEngine {
    /// How many blocks nothing can evict, once the work in flight has run.
    pub(crate) fn busy(&self) -> usize {
        self.cache.settle().unwrap();
        let busy = (self.cache.stats().device.leased_bytes / 256) as usize;
        assert_eq!(
            busy + self.cache.free_blocks(),
            (self.cache.stats().device.capacity_bytes / 256) as usize
        );
        busy
    }

    fn started(&mut self, tokens: &[u32]) -> BlockTable {
        let (mut table, _) = self.prefill(tokens).unwrap();
        self.publish(&mut table, tokens);
        table
    }

    fn parked(&mut self, mut table: BlockTable, position: usize) -> Lease {
        let stream = self.stream.clone();
        table.park(position, &self.state(), stream).unwrap().wait().unwrap()
    }
}

on_every_backend! {
    fn a_request_that_computed_what_another_published_keeps_only_its_own_blocks(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 28, |builder| builder);
        let [(mut first, _), (mut second, _)] = [(); 2].map(|()| engine.prefill(&text(1, 48)).unwrap());
        let blocks = second.blocks().to_vec();
        let _ = [&mut first, &mut second].map(|table| engine.publish(table, &text(1, 48)));
        drop(first);
        assert_eq!((engine.busy(), second.blocks()), (12, &blocks[..]));

        second.grow(60, &engine.stream).unwrap();
        engine.run(&second, &text(1, 60), 48);
        assert_eq!((engine.publish(&mut second, &text(1, 60)), engine.busy()), (60, 15));
        assert_eq!(engine.serve(&text(1, 61)), 60, "what it goes on to publish is shared");
        second.grow(112, &engine.stream).unwrap();
        engine.run(&second, &text(1, 112), 60);
        assert_eq!(engine.publish(&mut second, &text(1, 112)), 112);
        drop(second);
        assert_idle(&engine.cache);
        assert_eq!(engine.serve(&text(1, 112)), 108);
    }

    fn merging_gives_up_the_second_copy(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 16, |builder| builder);
        let [(mut first, _), (mut second, _)] = [12, 22].map(|len| engine.prefill(&text(1, len)).unwrap());
        engine.publish(&mut first, &text(1, 12));
        engine.publish(&mut second, &text(1, 22));
        assert_eq!((engine.busy(), first.merge(&engine.stream).unwrap(), second.merge(&engine.stream).unwrap()), (9, 0, 3));
        assert_eq!((engine.busy(), &second.blocks()[..3]), (6, first.blocks()));
        engine.run(&second, &text(1, 22), 22);
        drop((first, second));
        assert_idle(&engine.cache);
    }

    fn parking_copies_only_what_is_unpublished_and_resuming_shares_again(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 40, |builder| builder.host_budget(1 << 16));
        let prompt = |name| [text(1, 100), text(name, 3)].concat();
        let mut tables: Vec<_> = (2..7).map(|name| engine.started(&prompt(name))).collect();
        assert_eq!(engine.busy(), 30);
        let parked: Vec<_> = tables.drain(1..).map(|table| engine.parked(table, 103)).collect();
        assert_eq!((engine.busy(), engine.cache.stats().host.used_bytes), (26, 4 * 256));
        for (lease, name) in parked.into_iter().zip(3..) {
            let (table, hit) = engine.resume(lease, &prompt(name)).unwrap();
            assert_eq!(hit, 103);
            tables.push(table);
        }
        assert_eq!((engine.busy(), engine.cache.stats().host.used_bytes), (30, 0));
    }

    fn a_parked_request_keeps_no_block_and_loses_nothing_and_can_be_tried_again(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| builder.host_budget(6 * 256));
        let table = engine.started(&text(1, 22));
        let mut parked = engine.parked(table, 22);
        assert_eq!(engine.busy(), 0);
        (2..6).for_each(|name| _ = engine.serve(&text(name, 32)));
        let mut full = engine.started(&text(6, 12));
        assert!(matches!(full.park(12, Place::NONE, &engine.stream), Err(Error::NoRoom { tier: Tier::Host, .. })));
        assert!(matches!(parked.restore_paged(Place::NONE, &engine.stream), Err(Error::NoRoom { tier: Tier::Device, .. })));
        drop(full);
        engine.cache.settle().unwrap();
        assert_eq!(engine.resume(parked, &text(1, 24)).unwrap().1, 22);
        assert_idle(&engine.cache);
    }

    fn requests_with_one_host_hit_share_one_copy_of_it(rig) {
        for together in [true, false] {
            let mut engine = PagedEngine::new(&dense(rig.device()), 30, |builder| builder.host_budget(1 << 16));
            engine.serve(&text(1, 100));
            engine.cache.demote().unwrap();
            let (mut batch, mut tickets, mut tables) = (engine.cache.batch(), Vec::new(), Vec::new());
            for request in 0..4 {
                let mut lease = engine.cache.lookup(&engine.scope, &text(1, 101)).unwrap();
                tables.push(batch.add_paged(&mut lease, Place::NONE).unwrap());
                if !together || request == 3 {
                    let own_stream = rig.device().stream().unwrap();
                    tickets.push(std::mem::replace(&mut batch, engine.cache.batch()).launch(own_stream).unwrap());
                }
            }
            assert!(tickets.into_iter().rev().flat_map(|ticket| ticket.wait().unwrap()).all(|restored| restored.tokens() == 100));
            assert_eq!((engine.busy(), engine.cache.stats().promotions), (25, 25));
            tables.iter().for_each(|table| engine.run(table, &text(1, 100), 100));
        }
    }

    fn a_fork_shares_full_blocks_and_copies_the_partial_one(rig) {
        for (published, share) in [(0, 1.0), (4, 1.0), (10, 1.0), (10, 0.0)] {
            let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| builder.tenant_share(share));
            let (mut parent, _) = engine.prefill(&text(1, 10)).unwrap();
            engine.publish(&mut parent, &text(1, published));
            let mut child = parent.fork(10, &engine.stream).unwrap();
            assert_eq!((&child.blocks()[..2], child.tokens(), engine.busy()), (&parent.blocks()[..2], 10, 4));
            let stats = engine.cache.stats();
            assert_eq!((stats.lookups, stats.device.hits, stats.running_blocks[""]), (1, 0, 4));

            let [ours, theirs] = [2, 3].map(|name| [text(1, 10), text(name, 6)].concat());
            for (table, tokens) in [(&mut parent, &ours), (&mut child, &theirs)] {
                table.grow(16, &engine.stream).unwrap();
                engine.run(table, tokens, 10);
                assert_eq!(engine.publish(table, tokens), (16.0 * share) as usize);
            }
            engine.run(&parent, &ours, 16);
            drop(parent);
            assert_eq!(engine.busy(), 4);
            engine.run(&child, &theirs, 16);
            drop(child);
            assert_idle(&engine.cache);
        }
    }

    fn truncating_gives_blocks_back_and_never_writes_a_published_one(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 8, |builder| builder);
        let mut table = engine.started(&text(1, 12));
        table.grow(22, &engine.stream).unwrap();
        let blocks = table.blocks().to_vec();
        table.truncate(13, &engine.stream).unwrap();
        assert_eq!((table.blocks(), engine.busy()), (&blocks[..4], 4));

        table.truncate(6, &engine.stream).unwrap();
        assert!(table.blocks()[0] == blocks[0] && table.blocks()[1] != blocks[1] && engine.busy() == 2);
        let other = [text(1, 6), text(2, 6)].concat();
        table.grow(12, &engine.stream).unwrap();
        engine.run(&table, &other, 6);
        assert_eq!(engine.publish(&mut table, &other), 12);
        drop(table);
        assert_eq!([text(1, 13), [other, vec![0]].concat()].map(|tokens| engine.serve(&tokens)), [12, 12]);
        assert_idle(&engine.cache);
    }

    fn a_step_publishes_all_its_tables_in_one_call(rig) {
        let mut engine = PagedEngine::new(&dense(rig.device()), 16, |builder| builder);
        let prompts = [text(1, 9), text(2, 3), text(3, 12)];
        let mut tables = prompts.each_ref().map(|prompt| engine.prefill(prompt).unwrap().0);
        let too_long = [&prompts[0][..], &prompts[2], &prompts[2]];
        assert!(matches!(engine.cache.publish(tables.iter_mut().zip(too_long), &engine.stream), Err(Error::TableTooShort { .. })));
        assert_eq!(engine.cache.stats().device.entries, 0);
        let stored = engine.cache.publish(tables.iter_mut().zip(prompts.iter().map(Vec::as_slice)), &engine.stream).unwrap();
        assert_eq!(stored.wait().unwrap().iter().map(|stored| stored.tokens()).collect::<Vec<_>>(), [8, 0, 12]);
        assert_eq!([1, 3].map(|name| engine.serve(&text(name, 13))), [8, 12]);
    }
}

#[test]
fn misusing_fork_or_truncate_changes_nothing() {
    let mut engine = PagedEngine::new(&dense(&Device::cpu()), 3, |builder| builder);
    let (mut table, stream) = (engine.started(&text(1, 10)), engine.stream.clone());
    let before = (table.blocks().to_vec(), engine.cache.stats().device);
    assert!(matches!(table.truncate(11, &stream), Err(Error::PastTheEnd { tokens: 11, len: 10 })));
    assert!(matches!(table.fork(11, &stream), Err(Error::PastTheEnd { .. })));
    assert!(matches!(table.fork(10, &stream), Err(Error::NoRoom { .. })));
    assert!(matches!(table.truncate(7, &stream), Err(Error::NoRoom { .. })));
    assert_eq!(
        ((table.blocks().to_vec(), engine.cache.stats().device), table.tokens()),
        (before, 10)
    );
    drop(table);

    let lease = engine.cache.lookup(&engine.scope, &text(1, 9)).unwrap();
    assert!(lease.flip_bit(1, 0).unwrap());
    let (mut failed, restored) = lease.into_table(Place::NONE, &stream).unwrap();
    assert!(restored.wait().unwrap().failed());
    assert!(matches!(failed.fork(4, &stream), Err(Error::Unverified)));
}

#[test]
fn equal_prompts_wait_for_the_first_and_go_on_if_it_is_cancelled() {
    for (layout, coming) in [(dense(&Device::cpu()), 12), (hybrid(&Device::cpu()), 11)] {
        let mut engine = PagedEngine::new(&layout, 32, |builder| builder);
        let (cache, scope) = (engine.cache.clone(), engine.scope.clone());
        let ask = |scope, tokens: &[u32]| {
            cache
                .probe(scope, tokens)
                .map(|probe| (probe.tokens(), probe.upcoming_tokens()))
                .unwrap()
        };
        for cancelled in [true, false] {
            let mut lease = cache.lookup(&scope, &text(1, 14)).unwrap();
            lease.plan_checkpoints(3);
            let (mut table, _) = engine.resume(lease, &text(1, coming)).unwrap();
            assert_eq!(ask(&scope, &text(1, 14)), (0, coming));
            let forks_early = ask(&scope, &[text(1, 9), text(2, 9)].concat()).1;
            assert_eq!(forks_early, if layout.needs_checkpoint() { 0 } else { 8 });
            let strangers = [scope.tenant("other"), scope.clone().adapter(0, "a")];
            assert!(
                strangers.iter().all(|scope| cache
                    .probe(scope, &text(1, 14))
                    .unwrap()
                    .upcoming_tokens()
                    == 0)
            );
            if cancelled {
                drop(table);
                assert_eq!(ask(&scope, &text(1, 14)), (0, 0));
            } else {
                engine.publish(&mut table, &text(1, coming));
                assert_eq!(ask(&scope, &text(1, 14)), (coming, coming));
                cache.clear();
                assert_eq!(ask(&scope, &text(1, 14)), (0, 0));
            }
        }
    }
}

#[test]
fn checkpoints_go_where_the_next_turn_can_hit_them() {
    let layout = hybrid(&Device::cpu()).with_alignment(8).unwrap();
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 256)), Engine::new(&layout));
    let template = [7, 7, 7];
    for (turn, hit, planned) in
        [(21, 0, vec![16]), (40, 16, vec![40]), (47, 40, vec![]), (61, 40, vec![56])]
    {
        let prompt = [&text(1, turn)[..], &template].concat();
        let mut lease = cache.lookup(&scope, &prompt).unwrap();
        assert_eq!(
            (lease.tokens(), lease.plan_checkpoints(template.len())),
            (hit, planned.clone())
        );
        assert!(
            planned
                .iter()
                .all(|&stop| engine.store(&cache, &scope, &prompt[..stop]).has_checkpoint())
        );
    }
    let forked = [text(1, 30), text(2, 20)].concat();
    assert_eq!(cache.lookup(&scope, &forked).unwrap().plan_checkpoints(0), [24, 48]);
    assert_eq!(cache.stats().stores_without_checkpoint, 0);
    assert!(!engine.store(&cache, &scope, &forked).has_checkpoint());
    assert_eq!(cache.stats().stores_without_checkpoint, 1);
}

#[test]
fn a_hit_never_ends_inside_an_image() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 64)), Engine::new(&layout));
    let scope = scope.media_span(6..19, "image");
    engine.store(&cache, &scope, &text(1, 16));
    assert_eq!(
        (engine.hit(&cache, &scope, &text(1, 24)), cached(&cache, &scope, &text(1, 24))),
        (6, (0, 6))
    );
    engine.store(&cache, &scope, &text(1, 24));
    assert_eq!(
        [19, 20, 25].map(|len| cache.lookup(&scope, &text(1, len)).unwrap().tokens()),
        [6, 19, 24]
    );
    assert!(cache.lookup(&scope, &text(1, 25)).unwrap().flip_bit(3, 0).unwrap());
    assert_eq!(
        engine.hit(&cache, &scope, &text(1, 24)),
        6,
        "nor does what is left after a failure"
    );

    let (cache, scope) = open(sized(&hybrid(&Device::cpu()), 0, 64));
    assert_eq!(
        cache.lookup(&scope.media_span(6..19, "image"), &text(1, 20)).unwrap().plan_checkpoints(3),
        [6]
    );
}

#[test]
fn a_plane_tells_all_that_it_was_given() {
    let cpu = Device::cpu();
    let plane = Plane::rows("k", &cpu, DType::BF16, 8).pooled(2).window(6).lookahead(1).layer(3);
    let layout = Layout::new(4, [plane, Plane::logits("logits", &cpu, DType::F32)]).unwrap();
    let told = |plane: &Plane| {
        let sizes = (
            plane.row_elements(),
            plane.tokens_per_row(),
            plane.window_tokens(),
            plane.lookahead_tokens(),
        );
        (sizes, plane.layer_index(), plane.is_optional(), plane.is_logits(), plane.is_paged())
    };
    assert_eq!(told(&layout.planes()[0]), ((Some(8), 2, Some(6), 1), 3, false, false, false));
    assert_eq!(told(&layout.planes()[1]), ((None, 1, None, 0), 0, true, true, false));
}

#[test]
fn a_table_that_has_read_a_damaged_block_publishes_nothing_however_it_goes_on() {
    for (way, duplicate) in (0..4).flat_map(|way| [(way, false), (way, true)]) {
        let mut engine =
            PagedEngine::new(&dense(&Device::cpu()), 16, |builder| builder.host_budget(1 << 16));
        let ((mut table, _), stream) =
            (engine.prefill(&text(1, 14)).unwrap(), engine.stream.clone());
        // After a page that another request published first, a table holds its blocks and pins none.
        engine.serve(&text(1, if duplicate { 4 } else { 0 }));
        engine.publish(&mut table, &text(1, 14));
        assert!(engine.cache.lookup(&engine.scope, &text(1, 13)).unwrap().flip_bit(1, 0).unwrap());
        assert_eq!(engine.prefill(&text(1, 13)).unwrap().1, 4);
        match way {
            0 => table = table.fork(7, &stream).unwrap(),
            1 => table.truncate(7, &stream).unwrap(),
            2 => table = engine.parked(table, 14).into_table(Place::NONE, &stream).unwrap().0,
            _ => {}
        }
        table.grow(14, &stream).unwrap();
        assert_eq!(
            (engine.publish(&mut table, &text(1, 14)), engine.serve(&text(1, 14))),
            (0, 4),
            "{way} {duplicate}"
        );
    }
}

#[test]
fn a_block_is_not_written_again_while_its_page_is_still_leaving_it() {
    for rig in (0..16).map(Rig::simulated) {
        let mut engine =
            PagedEngine::new(&dense(rig.device()), 4, |builder| builder.host_budget(1 << 16));
        let ((mut parent, _), stream) =
            (engine.prefill(&text(1, 8)).unwrap(), engine.stream.clone());
        let mut child = parent.fork(8, &stream).unwrap();
        engine.publish(&mut parent, &text(1, 8));
        drop(parent);
        engine.cache.settle().unwrap();
        let _ = engine.serve(&text(2, 8));
        let elsewhere = rig.device().stream().unwrap();
        let (mut other, _) = engine
            .cache
            .lookup(&engine.scope, &[])
            .unwrap()
            .into_table(Place::NONE, &elsewhere)
            .unwrap();
        other.grow(4, &elsewhere).unwrap();
        child.truncate(5, &stream).unwrap();
        engine.run(&child, &[text(1, 5), text(3, 3)].concat(), 5);
        drop((child, other));
        engine.cache.settle().unwrap();
        assert_eq!((engine.serve(&text(1, 9)), engine.cache.stats().checksum_failures), (8, 0));
    }
}

#[test]
fn a_fork_of_a_restore_that_then_fails_is_cut_and_never_lengthened() {
    let mut engine = PagedEngine::new(&dense(&Device::cpu()), 8, |builder| builder);
    engine.serve(&text(1, 12));
    let lease = engine.cache.lookup(&engine.scope, &text(1, 13)).unwrap();
    assert!(lease.flip_bit(2, 0).unwrap());
    let (mut table, restored) = lease.into_table(Place::NONE, &engine.stream).unwrap();
    let mut forks = [4, 12].map(|tokens| table.fork(tokens, &engine.stream).unwrap());
    assert_eq!(restored.wait().unwrap().tokens(), 8);
    forks.iter_mut().for_each(|fork| fork.grow(0, &engine.stream).unwrap());
    assert_eq!(forks.each_ref().map(|fork| (fork.tokens(), fork.blocks().len())), [(4, 1), (8, 2)]);
}

#[test]
fn a_tenant_whose_parked_pages_are_over_its_quota_goes_on() {
    let mut engine = PagedEngine::new(&dense(&Device::cpu()), 20, |builder| {
        builder.host_budget(8 * 256).tenant_share(0.3)
    });
    let table = engine.started(&text(1, 16));
    let parked = engine.parked(table, 16);
    drop(engine.prefill(&text(2, 80)).unwrap());
    engine.cache.settle().unwrap();
    let table = engine.started(&text(3, 4));
    let _also_parked = engine.parked(table, 4);
    assert_eq!(engine.resume(parked, &text(1, 17)).unwrap().1, 16);
}

#[test]
fn a_probe_does_not_wait_for_a_publish_that_has_landed() {
    let mut engine = PagedEngine::new(&dense(&Device::cpu()), 8, |builder| builder);
    let (mut table, _) = engine.prefill(&text(1, 13)).unwrap();
    let _held = table.publish(&text(1, 13), Place::NONE, &engine.stream).unwrap();
    assert_eq!(engine.cache.probe(&engine.scope, &text(1, 13)).unwrap().tokens(), 12);
}
