//! Limiting what the disk tier writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memra_cache::{Cache, Error, Scope, Tier, WriteLimit};
use memra_core::Device;
use tempfile::{TempDir, tempdir};

use crate::engine::{Engine, dense, open, sized, text};

const MINUTE: Duration = Duration::from_secs(60);

/// The clock is in seconds.
fn limited(limit: WriteLimit) -> (Cache, Scope, Arc<AtomicU64>, TempDir) {
    let (folder, clock) = (tempdir().unwrap(), Arc::new(AtomicU64::new(0)));
    let builder =
        sized(&dense(&Device::cpu()), 0, 64).disk(folder.path(), 1 << 30).disk_write_limit(limit);
    let seconds = clock.clone();
    let (cache, scope) =
        open(builder.clock(move || Duration::from_secs(seconds.load(Ordering::SeqCst))));
    (cache, scope, clock, folder)
}

#[test]
fn no_period_has_more_than_the_limit_and_the_rest_is_counted() {
    let (cache, scope, clock, _folder) = limited(WriteLimit::new(100 << 10, MINUTE));
    let (mut engine, mut totals) = (Engine::new(cache.layout()), vec![0]);
    for second in 0..300 {
        clock.store(second.into(), Ordering::SeqCst);
        engine.store(&cache, &scope, &text(second, 16));
        cache.settle().unwrap();
        totals.push(cache.stats().disk.written_bytes);
    }
    assert!(totals.windows(62).all(|period| period[60] - period[0] <= 100 << 10));
    let disk = cache.stats().disk;
    assert!(disk.written_bytes > 350 << 10);
    assert_eq!((disk.entries + disk.skipped.limit, disk.errors), (1200, 0));

    assert!(matches!(cache.flush(), Err(Error::Unwritten { tier: Tier::Disk, .. })));
    cache.set_disk_write_limit(None).unwrap();
    cache.flush().unwrap();
}

/// One prompt in four is long and comes back. The others are short and never do.
fn tokens_from_disk(limit: WriteLimit) -> u64 {
    let (cache, scope, clock, _folder) = limited(limit);
    let mut engine = Engine::new(cache.layout());
    for second in 0..1600u32 {
        clock.store(second.into(), Ordering::SeqCst);
        let tokens = text(second, if second % 4 == 0 { 64 } else { 28 });
        engine.hit(&cache, &scope, &tokens);
        engine.store(&cache, &scope, &tokens);
        cache.settle().unwrap();
        if let Some(earlier) = second.checked_sub(40).filter(|earlier| earlier % 4 == 0) {
            let tokens = text(earlier, 64);
            if engine.hit(&cache, &scope, &tokens) == 0 {
                engine.store(&cache, &scope, &tokens);
            }
            cache.settle().unwrap();
        }
    }
    cache.stats().disk.hit_tokens
}

#[test]
fn the_limit_is_spent_on_prompts_like_those_that_came_back() {
    let limit = WriteLimit::new(300 << 10, MINUTE);
    let [chosen, random] = [limit, limit.at_random()].map(tokens_from_disk);
    assert!(chosen > random * 3 / 2, "{chosen} against {random}");
}
