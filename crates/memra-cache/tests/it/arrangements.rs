//! The ways that an engine's memory can be laid out, and the ways that it can be wrong.

use memra_cache::{Arrangement, Error, Layout, Plane, PlaneProblem, State, Tier};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Device, Stream};
use memra_tensor::{Root, ViewMut};

use crate::engine::{Engine, and_next, bytes_from, dense, hybrid, open, sized, text};

const TOKENS: usize = 96;
const HEADS: usize = 3;
const TABLE: [u32; 16] = [5, 0, 15, 3, 9, 1, 14, 2, 8, 13, 4, 12, 6, 11, 7, 10];

#[derive(Clone, Copy, Debug)]
enum Order {
    Contiguous,
    HeadMajor,
    Blocks,
    HeadMajorBlocks,
}

impl Order {
    const ALL: [Self; 4] = [Self::Contiguous, Self::HeadMajor, Self::Blocks, Self::HeadMajorBlocks];

    fn state<'a>(self, layout: &Layout, root: &'a mut Root, dim: usize) -> State<'a> {
        let (shape, axes): (&[usize], &[usize]) = match self {
            Self::Contiguous => (&[TOKENS, HEADS, dim], &[0, 1, 2]),
            Self::HeadMajor => (&[HEADS, TOKENS, dim], &[1, 0, 2]),
            Self::Blocks => (&[16, 6, HEADS, dim], &[0, 1, 2, 3]),
            Self::HeadMajorBlocks => (&[16, HEADS, 6, dim], &[0, 2, 1, 3]),
        };
        let arrangement = if shape.len() == 4 { Arrangement::Blocks } else { Arrangement::From(0) };
        let mut state = State::new(layout);
        state
            .bind_as(
                0,
                root.view_mut(DType::U8, shape).unwrap().permute(axes).unwrap(),
                arrangement,
            )
            .unwrap();
        state
    }

    fn contents(self, dim: usize) -> Vec<u8> {
        let mut memory = vec![0; TOKENS * HEADS * dim];
        for (token, head) in (0..TOKENS).flat_map(|token| (0..HEADS).map(move |head| (token, head)))
        {
            let block = TABLE[token / 6] as usize;
            let place = match self {
                Self::Contiguous => token * HEADS + head,
                Self::HeadMajor => head * TOKENS + token,
                Self::Blocks => (block * 6 + token % 6) * HEADS + head,
                Self::HeadMajorBlocks => (block * HEADS + head) * 6 + token % 6,
            };
            memory[place * dim..][..dim].copy_from_slice(&bytes_from((token, head), dim));
        }
        memory
    }
}

fn holding(stream: &Stream, bytes: &[u8]) -> Root {
    let mut root = Root::alloc(stream.device(), bytes.len()).unwrap();
    root.view_mut(DType::U8, &[bytes.len()]).unwrap().upload(bytes, stream).unwrap();
    root
}

fn contents(stream: &Stream, root: &Root) -> Vec<u8> {
    root.view(DType::U8, &[root.extent().len()]).unwrap().download(stream).unwrap()
}

on_every_backend! {
    fn what_is_stored_in_one_order_is_restored_in_any_other(rig) {
        let stream = rig.device().stream().unwrap();
        for (dim, from) in [5, 256].into_iter().flat_map(|dim| Order::ALL.map(|order| (dim, order))) {
            // The logits plane makes frames smaller than pages, so that rows straddle them.
            let planes = [Plane::rows("k", rig.device(), DType::U8, HEADS * dim), Plane::logits("logits", rig.device(), DType::F32)];
            let layout = Layout::new(16, planes).unwrap();
            let (cache, scope) = open(sized(&layout, 3, 4));
            let mut source = holding(&stream, &from.contents(dim));
            let state = from.state(&layout, &mut source, dim);
            cache.store(&scope, &text(1, TOKENS), state.blocks(&TABLE), &stream).unwrap().wait().unwrap();
            for to in Order::ALL {
                let mut target = holding(&stream, &vec![0; TOKENS * HEADS * dim]);
                let state = to.state(&layout, &mut target, dim);
                let mut lease = cache.lookup(&scope, &text(1, TOKENS + 1)).unwrap();
                assert_eq!(lease.restore_and_wait(state.blocks(&TABLE), &stream).unwrap().tokens(), TOKENS);
                drop(state);
                assert!(contents(&stream, &target) == to.contents(dim), "{from:?} to {to:?}");
            }
        }
    }

    // Checksums cannot tell where a page was put, and hits this long are listed as a grid.
    fn long_device_hits_in_one_batch_land_where_each_request_wants_them(rig) {
        const PAGES: usize = 600;
        let stream = rig.device().stream().unwrap();
        let layout = Layout::new(2, (0..4).map(|plane| Plane::rows(format!("p{plane}"), rig.device(), DType::U8, 16))).unwrap();
        let (cache, scope) = open(sized(&layout, 3 * PAGES as u64, 0));
        let in_blocks = [[true; 4], [false, false, true, true], [true, false, false, false]];
        let tables = [7, 11, 13].map(|step| (0..PAGES as u32).map(|page| page * step % PAGES as u32).collect::<Vec<_>>());
        let memory = |prompt: usize, engine: usize, plane: usize| {
            let mut pages = vec![Vec::new(); PAGES];
            for (page, &block) in tables[engine].iter().enumerate() {
                pages[if in_blocks[engine][plane] { block as usize } else { page }] = bytes_from((prompt, plane, page), 32);
            }
            pages.concat()
        };
        fn bound<'a>(layout: &Layout, roots: &'a mut [Root; 4], in_blocks: [bool; 4]) -> State<'a> {
            let mut state = State::new(layout);
            for (plane, root) in roots.iter_mut().enumerate() {
                let (shape, arrangement): (&[usize], _) =
                    if in_blocks[plane] { (&[PAGES, 2, 16], Arrangement::Blocks) } else { (&[2 * PAGES, 16], Arrangement::From(0)) };
                state.bind_as(plane, root.view_mut(DType::U8, shape).unwrap(), arrangement).unwrap();
            }
            state
        }

        let mut engines = [0, 1, 2].map(|engine| [0, 1, 2, 3].map(|plane| holding(&stream, &memory(engine, engine, plane))));
        let states: Vec<_> = engines.iter_mut().zip(in_blocks).map(|(roots, in_blocks)| bound(&layout, roots, in_blocks)).collect();
        let place = |engine: usize| states[engine].blocks(&tables[engine]);
        for prompt in 0..3 {
            cache.store(&scope, &text(prompt as u32, 2 * PAGES), place(prompt), &stream).unwrap().wait().unwrap();
        }
        let mut batch = cache.batch();
        for prompt in 0..3 {
            let mut lease = cache.lookup(&scope, &text(prompt as u32, 2 * PAGES + 1)).unwrap();
            batch.add(&mut lease, place((prompt + 1) % 3)).unwrap();
        }
        let restored = batch.launch(&stream).unwrap().wait().unwrap();
        drop(states);
        for (prompt, restored) in restored.iter().enumerate() {
            assert_eq!(restored.tokens_from(Tier::Device), 2 * PAGES);
            let engine = (prompt + 1) % 3;
            for (plane, root) in engines[engine].iter().enumerate() {
                assert!(contents(&stream, root) == memory(prompt, engine, plane), "prompt {prompt}, plane {plane}");
            }
        }
    }

    fn a_window_needs_only_its_own_rows(rig) {
        let stream = rig.device().stream().unwrap();
        let layout = Layout::new(4, [Plane::rows("local", rig.device(), DType::U8, 1).window(6)]).unwrap();
        let (cache, scope) = open(memra_cache::Cache::builder(&layout).host_budget(1 << 20));
        let mut ring = holding(&stream, &[16, 17, 18, 19, 20, 13, 14, 15]);
        let mut state = State::new(&layout);
        state.bind_as(0, ring.view_mut(DType::U8, &[8, 1]).unwrap(), Arrangement::Ring).unwrap();
        assert!(cache.store(&scope, &text(1, 21), &state, &stream).unwrap().wait().unwrap().has_checkpoint());

        let (mut tail, mut state) = (holding(&stream, &[0; 6]), State::new(&layout));
        state.bind_as(0, tail.view_mut(DType::U8, &[6, 1]).unwrap(), Arrangement::From(15)).unwrap();
        let mut lease = cache.lookup(&scope, &text(1, 30)).unwrap();
        assert_eq!(lease.restore_and_wait(&state, &stream).unwrap().tokens(), 21);
        drop(state);
        assert_eq!(contents(&stream, &tail), [15, 16, 17, 18, 19, 20]);
    }

    fn many_requests_restore_in_one_batch(rig) {
        let layout = hybrid(rig.device());
        let (cache, scope) = open(sized(&layout, 8, 64));
        let mut engines = [(); 4].map(|()| Engine::new(&layout));
        let prompts = [text(1, 9), text(2, 20), text(3, 0), text(4, 3)];
        for (engine, prompt) in engines.iter_mut().zip(&prompts) {
            engine.store(&cache, &scope, prompt);
            engine.scribble();
        }
        let stream = rig.device().stream().unwrap();
        let (states, mut batch) = (engines.each_mut().map(Engine::state), cache.batch());
        for (state, prompt) in states.iter().zip(&prompts) {
            batch.add(&mut cache.lookup(&scope, &and_next(prompt)).unwrap(), state).unwrap();
        }
        let restored = batch.launch(&stream).unwrap().wait().unwrap();
        drop(states);
        assert_eq!(restored.iter().map(|restored| restored.tokens()).collect::<Vec<_>>(), [9, 20, 0, 3]);
        assert!(engines.iter().zip(&prompts).all(|(engine, prompt)| engine.holds(prompt, prompt.len())));
    }
}

fn problem<T: std::fmt::Debug>(result: Result<T, Error>) -> PlaneProblem {
    match result {
        Err(Error::Plane { problem, .. }) => problem,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_view_that_does_not_suit_its_plane_is_refused() {
    let layout = dense(&Device::cpu());
    let [mut ours, mut foreign] =
        [Device::cpu(), Device::separate_cpu()].map(|device| Root::alloc(&device, 4096).unwrap());
    let bind = |view: ViewMut<'_>| State::new(&layout).bind(0, view);
    assert!(matches!(
        problem(bind(foreign.view_mut(DType::F16, &[4, 24]).unwrap())),
        PlaneProblem::Device { .. }
    ));
    assert!(matches!(
        problem(bind(ours.view_mut(DType::BF16, &[4, 24]).unwrap())),
        PlaneProblem::DType { .. }
    ));
    assert_eq!(
        problem(bind(ours.view_mut(DType::F16, &[4, 23]).unwrap())),
        PlaneProblem::Size { expected: 48, actual: 46 }
    );
    assert!(matches!(
        problem(bind(ours.view_mut(DType::F16, &[4, 24]).unwrap().flip(0).unwrap())),
        PlaneProblem::Shape(_)
    ));
    assert!(matches!(
        problem(bind(ours.view_mut(DType::F16, &[]).unwrap())),
        PlaneProblem::Shape(_)
    ));
    let beyond = State::new(&layout).bind(2, ours.view_mut(DType::F16, &[4, 24]).unwrap());
    assert!(matches!(beyond, Err(Error::NoSuchPlane { number: 2, planes: 2 })));
}

#[test]
fn a_restore_is_refused_before_anything_is_written_and_the_lease_stays_good() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 8, 0)), Engine::new(&layout));
    engine.store(&cache, &scope, &text(1, 8));
    let (mut lease, stream) =
        (cache.lookup(&scope, &text(1, 9)).unwrap(), engine.streams[0].clone());
    let [mut k, mut v] = [48, 16].map(|row| holding(&stream, &vec![7; 8 * row]));

    let mut state = State::new(&layout);
    state.bind(0, k.view_mut(DType::F16, &[8, 24]).unwrap()).unwrap();
    assert_eq!(problem(lease.restore(&state, &stream)), PlaneProblem::Unbound);
    state.bind_as(1, v.view_mut(DType::F16, &[2, 4, 8]).unwrap(), Arrangement::Blocks).unwrap();
    for table in [&[0][..], &[0, 2]] {
        assert_eq!(
            problem(lease.restore(state.blocks(table), &stream)),
            PlaneProblem::Rows { first: 0, end: 8 }
        );
    }
    assert!(matches!(
        problem(lease.restore(state.blocks(&[1, 1]), &stream)),
        PlaneProblem::Shape(_)
    ));
    let elsewhere = Device::separate_cpu().stream().unwrap();
    assert!(matches!(lease.restore(state.blocks(&[1, 0]), elsewhere), Err(Error::NoStream(_))));
    let read_only = holding(&stream, &[0; 128]);
    state
        .bind_read_only(1, read_only.view(DType::F16, &[8, 8]).unwrap(), Arrangement::From(0))
        .unwrap();
    assert_eq!(problem(lease.restore(&state, &stream)), PlaneProblem::ReadOnly);
    assert!(matches!(
        lease.restore(&State::new(&hybrid(&Device::cpu())), &stream),
        Err(Error::Foreign("state"))
    ));
    drop(state);
    assert!([&k, &v].iter().all(|root| contents(&stream, root).iter().all(|&byte| byte == 7)));
    assert_eq!(lease.restore_and_wait(&engine.state(), &stream).unwrap().tokens(), 8);
}

#[test]
fn a_layout_that_cannot_work_is_refused_with_the_reason() {
    let cpu = Device::cpu();
    let rows = |name| Plane::rows(name, &cpu, DType::U8, 4);
    for (page, planes, reason) in [
        (0, vec![rows("k")], "a token or more"),
        (4, vec![], "needs a plane"),
        (4, vec![rows("k"), rows("k")], "two planes are named `k`"),
        (4, vec![rows("k").pooled(3)], "does not divide"),
        (4, vec![rows("k").window(0)], "empty window"),
        (4, vec![Plane::state("s", &cpu, DType::U8).window(4)], "no rows"),
        (4, vec![Plane::rows("k", &cpu, DType::F64, usize::MAX)], "over the limit"),
        (usize::MAX, vec![rows("k")], "over the limit"),
    ] {
        let error = Layout::new(page, planes).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
