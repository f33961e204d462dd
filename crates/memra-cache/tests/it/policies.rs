//! Hit ratios on generated workloads, with a token standing for a page.

use std::time::Duration;

use fastrand::Rng;
use memra_cache::{Cache, Eviction, Planner};
use memra_core::Device;

use crate::engine::{Engine, PAGE, assert_idle, dense, hybrid, open, sized};

#[derive(Clone)]
struct Request {
    seconds: f64,
    pages: Vec<u32>,
    reply: usize,
}

fn document(name: u32, pages: usize) -> Vec<u32> {
    vec![name; pages]
}

fn pause(rng: &mut Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}

/// `pick` names the document that each request reads.
fn readers(seed: u64, count: usize, mut pick: impl FnMut(&mut Rng, usize) -> u32) -> Vec<Request> {
    let (mut rng, mut seconds) = (Rng::with_seed(seed), 0.0);
    let request = |index| {
        seconds += pause(&mut rng, 0.3);
        let name = pick(&mut rng, index);
        Request {
            seconds,
            pages: document(name, 2 + name as usize * 7 % 29),
            reply: rng.usize(1..900),
        }
    };
    (0..count).map(request).collect()
}

/// Conversations where `returns` gives the chance of another turn, from the time and the reply.
fn chats(seed: u64, count: u32, returns: impl Fn(f64, usize) -> f64) -> Vec<Request> {
    let (mut rng, mut requests) = (Rng::with_seed(seed), Vec::new());
    for name in 1..=count {
        let (mut seconds, mut pages) = (f64::from(name) * 0.6, vec![0]);
        for turn in 0..30 {
            pages
                .extend(document(name, if turn == 0 { rng.usize(1..25) } else { rng.usize(1..4) }));
            let reply = [10, 1000][rng.usize(..2)];
            requests.push(Request { seconds, pages: pages.clone(), reply });
            if rng.f64() > returns(seconds, reply) {
                break;
            }
            seconds += pause(&mut rng, 90.0);
        }
    }
    requests.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    requests
}

fn telling(_seconds: f64, reply: usize) -> f64 {
    if reply > 100 { 0.9 } else { 0.1 }
}

fn untimed(mut requests: Vec<Request>) -> Vec<Request> {
    requests.iter_mut().for_each(|request| request.seconds = 0.0);
    requests
}

fn percent_hit(mut planner: Planner, requests: &[Request]) -> f64 {
    let hit = |request: &Request| {
        planner.request("", &request.pages, request.reply, Duration::from_secs_f64(request.seconds))
    };
    100.0 * requests.iter().map(hit).sum::<usize>() as f64
        / requests.iter().map(|request| request.pages.len()).sum::<usize>() as f64
}

fn under(eviction: Eviction, pages: usize, requests: &[Request]) -> f64 {
    percent_hit(Planner::new(pages, 1, eviction).unwrap(), requests)
}

#[test]
fn adaptive_is_never_far_under_lru_and_never_over_the_optimum() {
    let workloads = [
        ("memoryless", readers(1, 8000, |rng, _| rng.u32(..600))),
        ("memoryless chats", chats(2, 3000, |_, _| 0.6)),
        (
            "recency",
            readers(3, 8000, |rng, index| (index as f64 / 3.0 + 500.0 - pause(rng, 50.0)) as u32),
        ),
        (
            "scans",
            readers(
                4,
                8000,
                |rng, index| if index % 1000 < 300 { 1000 + index as u32 } else { rng.u32(..100) },
            ),
        ),
        ("loop", readers(5, 8000, |_, index| index as u32 % 120)),
        (
            "moving favourites",
            readers(6, 8000, |rng, index| {
                index as u32 / 500 * 1000 + rng.u32(1..150) * rng.u32(..150) / 150
            }),
        ),
        (
            "loop, then recency",
            readers(7, 8000, |rng, index| {
                if index < 4000 {
                    index as u32 % 300
                } else {
                    (index as f64 / 3.0 - pause(rng, 20.0)) as u32
                }
            }),
        ),
        (
            "a sign that flips",
            chats(
                8,
                4000,
                |seconds, reply| if (seconds < 1200.0) == (reply > 100) { 0.9 } else { 0.1 },
            ),
        ),
        ("no timestamps", untimed(chats(9, 3000, |_, _| 0.6))),
    ];
    let mut report = Vec::new();
    for (name, requests) in &workloads {
        for pages in [300, 1500, 6000] {
            let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive]
                .map(|eviction| under(eviction, pages, requests));
            let optimal =
                Planner::optimal(pages, 1, requests.iter().map(|request| ("", &request.pages)))
                    .unwrap();
            let in_range = (lru - 0.3..=percent_hit(optimal, requests)).contains(&adaptive);
            report
                .push((in_range, format!("{name}, {pages} pages: {adaptive:.2} against {lru:.2}")));
        }
    }
    println!("{report:#?}");
    assert!(report.iter().all(|(in_range, _)| *in_range));
}

#[test]
fn adaptive_learns_what_there_is_to_learn_the_same_way_each_time() {
    let a_loop = readers(1, 6000, |_, index| index as u32 % 200);
    for requests in [chats(1, 3000, telling), untimed(chats(1, 3000, telling)), a_loop] {
        let [lru, adaptive] =
            [Eviction::Lru, Eviction::Adaptive].map(|eviction| under(eviction, 1500, &requests));
        assert!(adaptive > lru + 5.0, "{adaptive} against {lru}");
        assert_eq!(adaptive, under(Eviction::Adaptive, 1500, &requests));
    }
}

#[test]
fn segmented_keeps_what_is_reused_through_a_scan() {
    let requests =
        readers(
            1,
            4000,
            |rng, index| if index % 200 < 120 { 1000 + index as u32 } else { rng.u32(..60) },
        );
    assert!(
        under(Eviction::Segmented, 1500, &requests) > under(Eviction::Lru, 1500, &requests) + 5.0
    );
}

/// Plays the requests through a real cache, over two tenants, and returns the tokens hit.
fn through(cache: &Cache, engines: &mut [Engine], requests: &[Request]) -> usize {
    let model = cache.load_model(memra_cache::Model::new("model")).unwrap();
    let serve = |request: &Request| {
        let name = *request.pages.last().unwrap() as usize;
        let (scope, engine) =
            (model.tenant((name % 2).to_string()), &mut engines[name / 2 % engines.len()]);
        let tokens: Vec<u32> =
            request.pages.iter().take(60).flat_map(|&page| [page; PAGE]).collect();
        let hit = cache.lookup(&scope, &[&tokens[..], &[0]].concat()).unwrap().tokens();
        let (streams, mut state) = (engine.streams.clone(), engine.state());
        state.set_reply_tokens(request.reply);
        cache.store(&scope, &tokens, &state, streams).unwrap().wait().unwrap();
        hit
    };
    let hits = requests.iter().map(serve).sum();
    assert_idle(cache);
    hits
}

#[test]
fn adaptive_gains_in_either_tier_under_quotas_and_with_checkpoints() {
    let requests = chats(1, 2500, telling);
    for (layout, device, host, share) in
        [(dense as fn(&_) -> _, 1500, 0, 1.0), (dense, 100, 2000, 0.4), (hybrid, 100, 2000, 1.0)]
    {
        let layout = layout(&Device::cpu());
        let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive].map(|eviction| {
            let (cache, _) = open(
                sized(&layout, device, host)
                    .tenant_share(share)
                    .eviction(eviction)
                    .clock(|| Duration::ZERO),
            );
            through(&cache, &mut [Engine::new(&layout)], &requests)
        });
        assert!(
            adaptive as f64 > 1.15 * lru as f64,
            "{adaptive} against {lru} with {device} and {host} pages"
        );
    }
}

#[test]
fn adaptive_lets_a_large_checkpoint_go_before_a_small_one() {
    let (layout, requests) = (hybrid(&Device::cpu()), chats(1, 2500, telling));
    let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive].map(|eviction| {
        let (cache, _) = open(sized(&layout, 0, 3000).eviction(eviction).clock(|| Duration::ZERO));
        through(
            &cache,
            &mut [Engine::with_state(&layout, 256), Engine::with_state(&layout, 12_800)],
            &requests[..3500],
        );
        cache.stats().host.entries
    });
    assert!(adaptive > lru * 23 / 20, "the same memory holds {adaptive} entries against {lru}");
}
