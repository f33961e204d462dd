//! What the engine says of a prompt's future.

use std::time::Duration;

use memra_cache::{Cache, Eviction, Layout, Scope};
use memra_core::Device;

use crate::engine::{Engine, cached, dense, hybrid, open, sized, text};

const MINUTE: Duration = Duration::from_secs(60);

/// A host tier that evicts in order of use, and whose clock stands at one minute.
fn holding(layout: fn(&Device) -> Layout, prompts: &[&[u32]]) -> (Cache, Scope) {
    let layout = layout(&Device::cpu());
    let (cache, scope) = open(sized(&layout, 0, 40).eviction(Eviction::Lru).clock(|| MINUTE));
    prompts.iter().for_each(|tokens| _ = Engine::new(&layout).store(&cache, &scope, tokens));
    (cache, scope)
}

/// Stores other prompts until each of these has lost tokens, and tells the order in which they did.
fn order_of_loss(cache: &Cache, scope: &Scope, prompts: &[&[u32]]) -> Vec<usize> {
    let (mut engine, mut order) = (Engine::with_state(cache.layout(), 1), Vec::new());
    for name in 100..200 {
        let is_lost = |&index: &usize| {
            !order.contains(&index) && cached(cache, scope, prompts[index]).1 < prompts[index].len()
        };
        let lost: Vec<usize> = (0..prompts.len()).filter(is_lost).collect();
        assert!(lost.len() < 2, "{lost:?} went at once");
        order.extend(lost);
        engine.store(cache, scope, &text(name, 4));
    }
    order
}

#[test]
fn a_finished_prompt_goes_first_unless_it_is_used_again() {
    for layout in [dense, hybrid] {
        for (used_again, order) in [(false, [1, 0]), (true, [0, 1])] {
            let prompts = [&text(1, 8)[..], &text(2, 8)];
            let (cache, scope) = holding(layout, &prompts);
            cache.hint_finished(&scope, prompts[1]).unwrap();
            if used_again {
                cache.lookup(&scope, &text(2, 9)).unwrap();
            }
            assert_eq!(order_of_loss(&cache, &scope, &prompts), order);
        }
    }
}

#[test]
fn finishing_spares_the_pages_and_checkpoints_that_others_share() {
    for layout in [dense, hybrid] {
        let (shared, older) = (text(1, 8), text(2, 8));
        let [sibling, finished] = [3, 4].map(|name| [text(1, 8), text(name, 4)].concat());
        let (cache, scope) = holding(layout, &[&sibling, &older, &shared, &finished]);
        cache.hint_finished(&scope, &finished).unwrap();
        assert_eq!(order_of_loss(&cache, &scope, &[&finished, &older, &shared]), [0, 1, 2]);
    }
}

#[test]
fn a_finished_prompt_shorter_than_a_page_goes_first_too() {
    let prompts = [&text(1, 3)[..], &text(2, 3)];
    let (cache, scope) = holding(hybrid, &prompts);
    cache.hint_finished(&scope, prompts[1]).unwrap();
    assert_eq!(order_of_loss(&cache, &scope, &prompts), [1, 0]);
}

#[test]
fn keeping_covers_the_last_checkpoint_and_outlasts_a_use() {
    let prompts = [&text(1, 4)[..], &text(1, 8), &text(2, 8)];
    let (cache, scope) = holding(hybrid, &prompts);
    cache.hint_keep(&scope, prompts[1], MINUTE).unwrap();
    cache.lookup(&scope, &text(1, 9)).unwrap();
    assert_eq!(order_of_loss(&cache, &scope, &prompts), [0, 2]);
}

#[test]
fn a_later_hint_can_lengthen_the_keeping_but_not_shorten_it() {
    let lapsed = Duration::ZERO;
    for (first, then, order) in [
        (MINUTE, Some(lapsed), &[0][..]),
        (lapsed, Some(MINUTE), &[0]),
        (MINUTE, None, &[0]),
        (lapsed, None, &[1, 0]),
    ] {
        let prompts = [&text(1, 4)[..], &text(2, 4)];
        let (cache, scope) = holding(dense, &prompts);
        cache.hint_keep(&scope, prompts[1], first).unwrap();
        match then {
            Some(duration) => cache.hint_keep(&scope, prompts[1], duration).unwrap(),
            None => cache.hint_finished(&scope, prompts[1]).unwrap(),
        }
        assert_eq!(order_of_loss(&cache, &scope, &prompts), order, "{first:?}, then {then:?}");
    }
}
