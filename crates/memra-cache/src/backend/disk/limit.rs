//! Sparing the drive: a limit on what is written in a period, spent on what is likeliest to be read.

use std::collections::VecDeque;
use std::time::Duration;

use super::files::padded;
use crate::backend::Chain;

/// The period is tracked in this many slices, and chances in this many grades.
const SLICES: u32 = 64;
const GRADES: usize = 256;

/// The most that the disk tier may write in any period of a given length.
///
/// While less than half of it has been used, everything is written. Beyond that it goes to the
/// entries that the [adaptive policy](crate::Eviction::Adaptive) finds likeliest to be used again,
/// and under another policy to those that come first. What is held back is counted in
/// [`Skipped::limit`](crate::Skipped::limit), and is considered again when its prompt comes back.
///
/// ```
/// # use memra_cache::WriteLimit;
/// # use std::time::Duration;
/// // A drive that is rated for 4 TB a day, spread over the day's hours.
/// let limit = WriteLimit::new(4_000_000_000_000 / 24, Duration::from_secs(3600));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteLimit {
    bytes: u64,
    period: Duration,
    at_random: bool,
}

impl WriteLimit {
    /// At most `bytes` in any `period` of the [cache's clock](crate::Builder::clock). A restart
    /// begins a new period.
    pub fn new(bytes: u64, period: Duration) -> Self {
        Self { bytes, period, at_random: false }
    }

    /// Chooses prompts at random instead, to measure what the policy's choice gains.
    #[doc(hidden)]
    #[must_use]
    pub fn at_random(self) -> Self {
        Self { at_random: true, ..self }
    }
}

#[derive(Default)]
pub(super) struct Limiter {
    limit: Option<WriteLimit>,
    /// The last period and a little more, oldest first.
    slices: VecDeque<Slice>,
    /// The sum of what the slices have written.
    written: u64,
}

struct Slice {
    start: Duration,
    written: u64,
    /// The plain bytes that were offered, and those that were chosen, by the grade of their chance.
    offered: [u64; GRADES],
    chosen: [u64; GRADES],
}

impl Limiter {
    pub(super) fn set(&mut self, limit: Option<WriteLimit>) {
        self.limit = limit;
    }

    pub(super) fn has_limit(&self) -> bool {
        self.limit.is_some()
    }

    /// How many of the chain's links from `first` on are worth writing. If they are `all_or_nothing`,
    /// they are judged by the last.
    pub(super) fn choose(&mut self, chain: &Chain, first: usize, all_or_nothing: bool) -> usize {
        let links = &chain.links[first..];
        let Some(limit) = self.limit.filter(|_| !links.is_empty()) else { return links.len() };
        self.advance(chain.now, limit.period);
        let whole = match (limit.at_random, all_or_nothing) {
            _ if chain.flushing => return links.len(),
            (true, _) => links.last().map(|last| f32::from(last.name[0]) / 256.0),
            (_, true) => links.last().and_then(|last| last.chance),
            _ => None,
        };
        // A page that no request has been seen to use is as likely to be as the one before it.
        let mut chance = 1.0f32;
        let graded = links.iter().map(|link| {
            chance = whole.or(link.chance).map_or(chance, |own| own.min(chance));
            (((chance * GRADES as f32) as usize).min(GRADES - 1), padded(link.header.plain_bytes))
        });
        let graded: Vec<_> = graded.collect();
        let (mut count, mut planned, mut goes_on) = (0, self.written as f64, true);
        let (most, scale) = (limit.bytes as f64, self.written_for_each_byte());
        for alike in graded.chunk_by(|a, b| a.0 == b.0) {
            let (grade, bytes) = (alike[0].0, alike.iter().map(|(_, bytes)| bytes).sum::<u64>());
            planned += bytes as f64 * scale;
            let has_room =
                if all_or_nothing { planned <= most } else { self.written < limit.bytes };
            goes_on &= planned <= most / 2.0
                || has_room && self.claimed(grade, chain.now, limit.period) * scale < most;
            let slice = self.slices.back_mut().expect("it has advanced");
            slice.offered[grade] += bytes;
            if goes_on {
                slice.chosen[grade] += bytes;
                count += alike.len();
            }
        }
        count
    }

    /// The plain bytes of a period that an entry of this grade must leave to others: all the likelier
    /// ones at the rate that they have been coming, and those no likelier that have been chosen.
    fn claimed(&self, grade: usize, now: Duration, period: Duration) -> f64 {
        let claims = |slice: &Slice| {
            slice.offered[grade + 1..].iter().chain(&slice.chosen[..=grade]).sum::<u64>()
        };
        let seen = now.saturating_sub(self.slices[0].start).max(period / SLICES);
        self.slices.iter().map(claims).sum::<u64>() as f64 * period.div_duration_f64(seen)
    }

    /// What a plain byte has come to on the disk, with packing, headers and padding.
    fn written_for_each_byte(&self) -> f64 {
        let chosen: u64 = self.slices.iter().flat_map(|slice| &slice.chosen).sum();
        if chosen == 0 { 1.0 } else { (self.written as f64 / chosen as f64).max(0.5) }
    }

    fn advance(&mut self, now: Duration, period: Duration) {
        let width = period / SLICES;
        let is_older = |slice: &Slice, age: Duration| now.saturating_sub(slice.start) >= age;
        let old =
            self.slices.partition_point(|slice| is_older(slice, period.saturating_add(width)));
        self.written -= self.slices.drain(..old).map(|slice| slice.written).sum::<u64>();
        if self.slices.back().is_none_or(|slice| is_older(slice, width)) {
            self.slices.push_back(Slice {
                start: now,
                written: 0,
                offered: [0; GRADES],
                chosen: [0; GRADES],
            });
        }
    }

    pub(super) fn allows(&self, bytes: u64) -> bool {
        self.limit.is_none_or(|limit| self.written.saturating_add(bytes) <= limit.bytes)
    }

    pub(super) fn spend(&mut self, bytes: u64) {
        if let Some(slice) = self.slices.back_mut().filter(|_| self.limit.is_some()) {
            slice.written += bytes;
            self.written += bytes;
        }
    }
}
