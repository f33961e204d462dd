//! Dynamo's router, given the cache's KV events, must know what the cache holds.

use dynamo_kv_router::indexer::{
    LowerTierIndexers, LowerTierQueryOptions, RadixTree, query_lower_tiers_with_options,
};
use dynamo_kv_router::protocols::{BlockHashOptions, WorkerWithDpRank, compute_block_hash_for_seq};
use dynamo_kv_router::zmq_wire::{ZmqEventNormalizer, decode_event_batch};
use memra_cache::{Cache, CacheEvents, KvEvents, Layout, Model, Plane, Scope, State, Tier};
use memra_core::{DType, Device};
use memra_tensor::Root;

const PAGE: usize = 16;
const MOST_TOKENS: usize = 512;
const WORKER: WorkerWithDpRank = WorkerWithDpRank { worker_id: 1, dp_rank: 0 };

struct Router {
    encoder: KvEvents,
    normalizer: ZmqEventNormalizer,
    device: RadixTree,
    lower: LowerTierIndexers,
    runtime: tokio::runtime::Runtime,
    last_event: u64,
}

impl Router {
    fn new(layout: &Layout) -> Self {
        Self {
            encoder: KvEvents::new(layout),
            normalizer: ZmqEventNormalizer::new(PAGE as u32),
            device: RadixTree::new(),
            lower: LowerTierIndexers::new(1, PAGE as u32),
            runtime: tokio::runtime::Builder::new_current_thread().build().unwrap(),
            last_event: 0,
        }
    }

    fn follow(&mut self, events: &CacheEvents) {
        assert_eq!(events.missed, 0);
        let Some(batch) = self.encoder.encode(events) else { return };
        for raw in decode_event_batch(&batch).unwrap().events {
            self.last_event += 1;
            let event = self.normalizer.normalize(raw, self.last_event, WORKER).unwrap();
            let event = event.into_router_event().unwrap();
            if event.storage_tier.is_gpu() {
                self.device.apply_event(event).unwrap();
            } else {
                let indexer = self.lower.get_or_create(event.storage_tier);
                self.runtime.block_on(indexer.apply_event_and_wait(event)).unwrap();
            }
        }
    }

    /// The tokens that it expects to hit on the device, and in all tiers.
    fn matches(&self, request: &Request) -> [usize; 2] {
        let options = BlockHashOptions {
            lora_name: request.adapter,
            cache_namespace: request.tenant,
            ..Default::default()
        };
        let hashes = compute_block_hash_for_seq(&request.tokens, PAGE as u32, options);
        let device = self.device.find_match_details(hashes.clone(), false);
        let lower = query_lower_tiers_with_options(
            &self.lower,
            &hashes,
            &device,
            LowerTierQueryOptions::default(),
        );
        let on_device =
            device.overlap_scores.scores.get(&WORKER).map_or(0, |&blocks| blocks as usize);
        let below: usize = lower.values().filter_map(|tier| tier.hits.get(&WORKER)).sum();
        [on_device * PAGE, (on_device + below) * PAGE]
    }
}

#[derive(Clone, Debug)]
struct Request {
    tenant: Option<&'static str>,
    adapter: Option<&'static str>,
    /// Never whole pages, so that every page can hit.
    tokens: Vec<u32>,
}

impl Request {
    /// Conversations take turns, and each turn is longer. A conversation has one of three system prompts.
    fn number(number: u32) -> Self {
        let (conversation, turn) = (number / 40 * 8 + number % 8, number % 40 / 8);
        let system = (0..48).map(|position| conversation % 3 * 100 + position);
        let own = (0..32 * turn + 21).map(|position| (conversation + 1) * 1000 + position);
        Self {
            tenant: conversation.is_multiple_of(2).then_some("acme"),
            adapter: conversation.is_multiple_of(5).then_some("sql"),
            tokens: system.chain(own).collect(),
        }
    }

    fn scope(&self, model: &Scope) -> Scope {
        let scope = model.tenant(self.tenant.unwrap_or(""));
        self.adapter.into_iter().fold(scope, |scope, adapter| scope.adapter(0, adapter))
    }
}

#[test]
fn after_a_replay_the_routers_matches_equal_the_caches_probe() {
    let (cpu, folder) = (Device::cpu(), tempfile::tempdir().unwrap());
    let layout = Layout::new(PAGE, [Plane::rows("kv", &cpu, DType::U8, 256)]).unwrap();
    let builder = Cache::builder(&layout).device_budget(40 << 12).host_budget(80 << 12);
    let cache = builder.disk(folder.path(), 400 << 12).events(1 << 16).build().unwrap();
    let model = cache.load_model(Model::new("model").with_fingerprint("weights")).unwrap();
    let (stream, mut memory) =
        (cpu.stream().unwrap(), Root::alloc(&cpu, MOST_TOKENS * 256).unwrap());
    let mut state = State::new(&layout);
    state.bind(0, memory.view_mut(DType::U8, &[MOST_TOKENS, 256]).unwrap()).unwrap();

    let (requests, mut router): (Vec<_>, _) =
        ((0..400).map(Request::number).collect(), Router::new(&layout));
    for request in &requests {
        let mut lease = cache.lookup(&request.scope(&model), &request.tokens).unwrap();
        assert!(!lease.restore_and_wait(&state, &stream).unwrap().failed());
        lease.store(&request.tokens, &state, &stream).unwrap().wait().unwrap();
        cache.settle().unwrap();
        router.follow(&cache.take_events());
    }
    let mut late_router = Router::new(&layout);
    late_router.follow(&cache.snapshot_events());

    let (mut by_tier, mut misses) = ([0; 3], 0);
    for request in &requests {
        let probe = cache.probe(&request.scope(&model), &request.tokens).unwrap();
        let expected = [probe.tokens_from(Tier::Device), probe.tokens()];
        assert_eq!(
            [router.matches(request), late_router.matches(request)],
            [expected; 2],
            "{request:?}"
        );
        for (tokens, tier) in by_tier.iter_mut().zip([Tier::Device, Tier::Host, Tier::Disk]) {
            *tokens += probe.tokens_from(tier);
        }
        misses += usize::from(probe.tokens() + PAGE < request.tokens.len());
    }
    assert!(!by_tier.contains(&0) && misses > 0, "the replay must fill and overflow every tier");
}
