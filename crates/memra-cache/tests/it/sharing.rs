//! Handing one prompt to another cache, and to another process.

use std::process::Stdio;
use std::sync::atomic::Ordering;

use memra_cache::{Error, Layout};
use memra_core::Device;

use crate::disk::{FOLDER, test_process};
use crate::engine::{Engine, and_next, assert_idle, dense, hybrid, open, sized, text};
use crate::loads::block_on;
use crate::remote::{Map, from_remote, machine};

#[test]
fn an_export_of_one_prompt_or_lease_has_nothing_of_any_other() {
    for (layout, entries, hit) in [(dense as fn(&_) -> _, 3, 12), (hybrid, 4, 14)] {
        let layout = layout(&Device::cpu());
        let [(cache, scope), (lone, its_scope)] = [(); 2].map(|()| open(sized(&layout, 2, 64)));
        let (mut engine, mut expected) = (Engine::new(&layout), Vec::new());
        engine.store(&lone, &its_scope, &text(1, 14));
        assert_eq!(lone.export(&mut expected, u64::MAX).finish().unwrap().entries, entries);
        for tokens in [text(1, 6), text(1, 14), text(1, 30), [text(1, 8), text(2, 8)].concat()] {
            engine.store(&cache, &scope, &tokens);
        }
        engine.store(&cache, &scope.tenant("other"), &text(1, 14));

        let (mut of_prompt, mut of_lease) = (Vec::new(), Vec::new());
        let export = cache.export_prompt(&scope, &text(1, 14), &mut of_prompt).unwrap();
        (3..30).for_each(|name| _ = engine.store(&cache, &scope, &text(name, 14)));
        let lease = cache.lookup(&scope, &and_next(&text(1, 14))).unwrap();
        export.finish().unwrap();
        cache.export_lease(&lease, &mut of_lease).unwrap().finish().unwrap();
        assert!(lease.tokens() == hit && of_prompt == expected && of_lease == expected);
        assert!(matches!(lone.export_lease(&lease, Vec::new()), Err(Error::Foreign(_))));
        assert_eq!(
            cache
                .export_prompt(&scope, &text(99, 14), Vec::new())
                .unwrap()
                .finish()
                .unwrap()
                .entries,
            0
        );
        drop(lease);
        assert_idle(&cache);
    }
}

#[test]
fn a_parked_request_is_not_exported() {
    let layout = hybrid(&Device::cpu());
    let ((cache, scope), mut engine) = (open(sized(&layout, 0, 64)), Engine::new(&layout));
    let streams = engine.streams.clone();
    let parked = cache.park(&scope, 6, &engine.state(), streams).unwrap().wait().unwrap();
    assert!(matches!(cache.export_lease(&parked, Vec::new()), Err(Error::WrongEngine(_))));
}

#[test]
fn sharing_a_prompt_writes_that_one_or_says_why_not() {
    let (layout, map) = (hybrid(&Device::cpu()), Map::default());
    let [(cache, scope), (other, its_scope)] = [(); 2].map(|()| machine(&layout, map.clone()));
    let mut engine = Engine::new(&layout);
    map.down.store(true, Ordering::SeqCst);
    let _ = [1, 2].map(|name| engine.store(&cache, &scope, &text(name, 14)));
    assert!(matches!(cache.share(&scope, &text(1, 14)).unwrap().wait(), Err(Error::Remote(_))));
    map.down.store(false, Ordering::SeqCst);
    assert_eq!(
        [1, 3].map(|name| block_on(cache.share(&scope, &text(name, 14)).unwrap()).unwrap()),
        [14, 0]
    );
    assert_idle(&cache);
    assert_eq!(
        [1, 2].map(|name| from_remote(&mut engine, (&other, &its_scope), &text(name, 14))),
        [14, 0]
    );
    let (alone, scope) = open(sized(&layout, 0, 4));
    assert!(matches!(alone.share(&scope, &text(1, 14)), Err(Error::Configuration(_))));
}

fn layout() -> Layout {
    hybrid(&Device::cpu())
}

#[test]
#[ignore = "the process that decodes for another test"]
fn decoder_of_a_stream() {
    if std::env::var_os(FOLDER).is_some() {
        let (cache, scope) = open(sized(&layout(), 0, 64));
        assert_eq!(cache.import(std::io::stdin()).finish().unwrap().entries, 4);
        println!("hit {}", Engine::new(&layout()).hit(&cache, &scope, &text(1, 14)));
    }
}

#[test]
fn another_process_decodes_from_one_prompts_export() {
    let ((cache, scope), mut engine) = (open(sized(&layout(), 0, 64)), Engine::new(&layout()));
    let _ = [1, 2].map(|name| engine.store(&cache, &scope, &text(name, 14)));
    let mut decoder = test_process("sharing::decoder_of_a_stream", "-".as_ref())
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    cache
        .export_prompt(&scope, &text(1, 14), decoder.stdin.take().unwrap())
        .unwrap()
        .finish()
        .unwrap();
    assert!(
        String::from_utf8(decoder.wait_with_output().unwrap().stdout).unwrap().contains("hit 14")
    );
}

#[cfg(feature = "redis")]
mod redis {
    use memra_cache::RedisStore;

    use super::*;

    #[test]
    #[ignore = "the process that decodes for another test"]
    fn decoder() {
        let Ok(url) = std::env::var(FOLDER) else { return };
        let (cache, scope) = machine(&layout(), RedisStore::new(&url).unwrap());
        println!(
            "hit {}",
            from_remote(&mut Engine::new(&layout()), (&cache, &scope), &text(1, 14))
        );
    }

    #[test]
    #[ignore = "needs redis-server"]
    fn another_process_decodes_once_a_prompt_is_shared() {
        let server = crate::redis::Server::start(&[]);
        let (cache, scope) = machine(&layout(), RedisStore::new(&server.url()).unwrap());
        Engine::new(&layout()).store(&cache, &scope, &text(1, 14));
        assert_eq!(cache.share(&scope, &text(1, 14)).unwrap().wait().unwrap(), 14);
        let decoded =
            test_process("sharing::redis::decoder", server.url().as_ref()).output().unwrap();
        assert!(String::from_utf8(decoded.stdout).unwrap().contains("hit 14"));
    }
}
