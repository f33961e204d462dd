use std::collections::HashMap;
use std::hash::Hash;

const DRAWS: usize = 32;
const SHORTLIST: usize = 16;

/// A set that finds a member with a low score in constant time.
///
/// Each search scores a few members at random, and keeps the runners-up for the next.
#[derive(Debug)]
pub(super) struct Lottery<K> {
    members: Vec<K>,
    places: HashMap<K, u32, foldhash::fast::RandomState>,
    /// Lowest last.
    shortlist: Vec<(Score, K)>,
    rng: fastrand::Rng,
}

/// Hit density, and recency to settle ties.
pub(super) type Score = (f32, u64);

impl<K> Default for Lottery<K> {
    fn default() -> Self {
        Self {
            members: Vec::new(),
            places: HashMap::default(),
            shortlist: Vec::new(),
            rng: fastrand::Rng::with_seed(1),
        }
    }
}

impl<K: Copy + Eq + Hash> Lottery<K> {
    pub(super) fn insert(&mut self, member: K) {
        self.places.insert(member, self.members.len() as u32);
        self.members.push(member);
    }

    pub(super) fn remove(&mut self, member: K) {
        let Some(place) = self.places.remove(&member) else { return };
        self.members.swap_remove(place as usize);
        if let Some(&moved) = self.members.get(place as usize) {
            self.places.insert(moved, place);
        }
        self.shortlist.retain(|&(_, listed)| listed != member);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn lowest(&mut self, score: impl Fn(K) -> Score) -> Option<K> {
        // A runner-up's score may be old, so the one that would win is scored again.
        let favourite = self.shortlist.last().map(|&(_, member)| member);
        let (start, count) = (self.rng.usize(..self.members.len().max(1)), self.members.len());
        let drawn = (0..DRAWS.min(count))
            .map(|draw| self.members[(start + draw * (count / DRAWS).max(1)) % count]);
        for member in drawn.chain(favourite) {
            self.shortlist.retain(|&(_, listed)| listed != member);
            let score = score(member);
            self.shortlist.insert(
                self.shortlist.partition_point(|&(other, _)| other > score),
                (score, member),
            );
        }
        self.shortlist.drain(..self.shortlist.len().saturating_sub(SHORTLIST));
        self.shortlist.last().map(|&(_, member)| member)
    }
}
