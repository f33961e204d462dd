//! Events as routers read them.

use std::collections::HashSet;

use memra_cache::{CacheEvents, KvEvents, Layout, Plane};
use memra_core::{DType, Device};
use serde_json::{Value, json};

use crate::disk::on_disk;
use crate::engine::{Engine, dense, open, sized, text};

fn decoded(encoder: &mut KvEvents, events: &CacheEvents) -> Vec<Value> {
    let batch =
        encoder.encode(events).map(|batch| rmp_serde::from_slice::<(f64, _, Option<u32>)>(&batch));
    batch.map_or(Vec::new(), |batch| batch.unwrap().1)
}

#[test]
fn a_block_names_its_salt_adapter_and_media() {
    let layout = dense(&Device::cpu());
    let ((cache, scope), mut encoder) =
        (open(sized(&layout, 0, 8).events(64)), KvEvents::new(&layout));
    let scope = scope.tenant("acme").adapter(0, "sql").media_span(6..10, [0xff, 1]);
    Engine::new(&layout).store(&cache, &scope, &text(1, 16));
    let events = decoded(&mut encoder, &cache.take_events());
    let field = |name| events.iter().map(|event| event[name].clone()).collect::<Value>();
    assert_eq!(field("extra_keys"), json!([null, [[["ff01", 2]]], [[["ff01", -2]]], null]));
    assert_eq!(
        events[3],
        json!({
            "type": "BlockStored", "block_hashes": events[3]["block_hashes"],
            "parent_block_hash": events[2]["block_hashes"][0], "token_ids": [1012, 1013, 1014, 1015],
            "block_size": 4, "lora_id": null, "medium": "CPU", "lora_name": "sql", "cache_salt": "acme",
        })
    );
    assert!(decoded(&mut encoder, &cache.take_events()).is_empty());
}

#[test]
fn a_digest_is_shortened_as_vllm_shortens_it() {
    let planes = [Plane::rows("k", &Device::cpu(), DType::F16, 8)];
    let layout = Layout::new(16, planes).unwrap().with_digest_keys().unwrap();
    let (cache, scope) = open(sized(&layout, 4, 0).events(8));
    let digest = std::array::from_fn(|place| place as u8);
    Engine::new(&layout).store(&cache, &scope, &layout.digest_prompt(&[digest], 16).unwrap());
    let events = decoded(&mut KvEvents::new(&layout), &cache.take_events());
    assert_eq!(events[0]["block_hashes"][0], 0x1819_1a1b_1c1d_1e1f_u64);
}

#[test]
fn events_follow_their_parents_and_agree_with_a_snapshot_in_every_tier() {
    let (folder, layout) = (tempfile::tempdir().unwrap(), dense(&Device::cpu()));
    let builder =
        on_disk(&layout, folder.path(), 128 << 10).device_budget(6 * 256).host_budget(12 * 256);
    let ((cache, scope), mut engine) = (open(builder.events(4096)), Engine::new(&layout));
    let (mut encoder, mut random) = (KvEvents::new(&layout), fastrand::Rng::with_seed(3));
    let copy = |event: &Value| {
        (event["block_hashes"][0].as_u64().unwrap(), event["medium"].as_str().unwrap().to_owned())
    };
    let (mut known, mut media_removed) = (HashSet::new(), HashSet::new());
    for _ in 0..300 {
        let tokens =
            [text(random.u32(..4), 8), text(random.u32(..20), random.usize(..20))].concat();
        engine.hit(&cache, &scope, &tokens);
        engine.store(&cache, &scope, &tokens);
        cache.settle().unwrap();
        for event in decoded(&mut encoder, &cache.take_events()) {
            if event["type"] == "BlockRemoved" {
                assert!(known.remove(&copy(&event)));
                media_removed.insert(copy(&event).1);
            } else {
                let parent = event["parent_block_hash"].as_u64();
                assert!(parent.is_none_or(|parent| known.iter().any(|(hash, _)| *hash == parent)));
                assert!(known.insert(copy(&event)));
            }
        }
        let snapshot = decoded(&mut KvEvents::new(&layout), &cache.snapshot_events());
        assert_eq!(snapshot[0], json!({ "type": "AllBlocksCleared" }));
        assert_eq!(known, snapshot[1..].iter().map(copy).collect());
    }
    assert_eq!(media_removed.len(), 3);
}
