use super::sync::atomic::{AtomicU64, Ordering};

/// Whether `word` has reached `sequence`, counting with wrap-around. If so, what was written before
/// the word is visible.
pub(super) fn has_reached(word: &AtomicU64, sequence: u64) -> bool {
    word.load(Ordering::Acquire).wrapping_sub(sequence) as i64 >= 0
}
