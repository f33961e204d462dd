//! Tests of memra-pinned, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns its memory and drains it")]

mod arena;
mod checksum;
mod transfer;
mod wait;

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
