//! Tests of memra-pinned, through its public API.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns its memory and drains it")]

mod arena;
mod checksum;
mod packing;
mod sections;
mod transfer;
mod wait;

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// bf16 values of either sign, about one in fifty of them too small for a packed tile's window.
fn state_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut value = move || {
        let exponent = 128 - rng.u16(..).leading_zeros() as u16;
        (rng.u16(..) & 0x807f | exponent << 7).to_le_bytes()
    };
    std::iter::repeat_with(&mut value).flatten().take(len).collect()
}

// Which types can cross threads is part of the API.
const _: () = {
    use memra_pinned::*;
    const fn shared<T: Send + Sync>() {}
    const fn sent<T: Send>() {}
    shared::<Arena>();
    shared::<Blank>();
    shared::<PinnedBuf>();
    shared::<Copier>();
    shared::<InFlight>();
    shared::<Error>();
    shared::<wait::Completions>();
    shared::<wait::Completion>();
    shared::<wait::Line>();
    shared::<wait::Waiter>();
    shared::<wait::Watcher>();
    sent::<wait::Ticket<()>>();
};
