//! A small seeded workload, for trying the cache with no trace at hand.

use std::sync::Arc;
use std::time::Duration;

use super::{Prompt, Request};

const CONVERSATIONS: u64 = 400;
const SYSTEM_PROMPTS: usize = 4;
/// Tokens to an id. Turns end on this grid.
const GRAIN: usize = 64;

/// Conversations that start from one of a few system prompts, and come back after a pause or not.
pub(super) fn generate() -> Vec<Request> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut fresh_ids = 0..;
    let mut text = |grains: usize| -> Vec<u32> { fresh_ids.by_ref().take(grains).collect() };
    let system_prompts: Vec<_> = (0..SYSTEM_PROMPTS).map(|_| text(rng.usize(16..40))).collect();
    let mut requests = Vec::new();
    for conversation in 0..CONVERSATIONS {
        let mut arrival = Duration::from_millis(conversation * 1500 + rng.u64(..1500));
        let mut ids = system_prompts[rng.usize(..SYSTEM_PROMPTS)].clone();
        ids.extend(text(rng.usize(2..120)));
        loop {
            let reply = text(rng.usize(2..12));
            let (len, reply_tokens) = (ids.len() * GRAIN, reply.len() * GRAIN);
            requests.push(Request {
                arrival,
                tenant: String::new(),
                reply_tokens,
                len,
                prompt: Arc::new(Prompt::new(ids.clone(), GRAIN, len, u32::MAX)),
                grain: GRAIN,
            });
            if rng.u8(..4) == 0 {
                break;
            }
            ids.extend(reply.into_iter().chain(text(rng.usize(1..16))));
            arrival += Duration::from_secs(rng.u64(5..120));
        }
    }
    requests.sort_by_key(|request| request.arrival);
    requests
}
