//! What an engine knows of a request when it ends, coarsely.

/// A request's place in its conversation, as far as the cache can tell.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Request {
    pub(super) pages: u32,
    /// Those that no remembered request had.
    new_pages: u32,
    turn: u8,
    /// On log scales: the reply's length, and the pause before this turn. 0 is none.
    reply: u8,
    gap: u8,
}

impl Request {
    pub(super) fn first(pages: u32, new_pages: u32, reply_tokens: usize) -> Self {
        // Most replies are from 64 to 2,000 tokens, so that range has two steps to an octave.
        let reply = match reply_tokens as u64 {
            short @ ..64 => octaves(short) / 2,
            long => octaves(long.saturating_mul(long)) - 9,
        };
        Self { pages, new_pages, turn: 0, reply, gap: 0 }
    }

    /// As the next turn after `earlier`.
    pub(super) fn following(self, earlier: Self, gap_milliseconds: u64) -> Self {
        Self {
            turn: earlier.turn.saturating_add(1),
            gap: 1 + octaves(gap_milliseconds / 500),
            ..self
        }
    }

    /// As more of the same turn as `earlier`: the store after a lookup, or a second store.
    pub(super) fn going_on_from(self, earlier: Self) -> Self {
        Self {
            new_pages: earlier.new_pages.saturating_add(self.new_pages),
            turn: earlier.turn,
            gap: earlier.gap,
            ..self
        }
    }
}

/// Which part of its request a run is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    New = 1,
    UsedTwice,
    Inherited,
    /// Used more often than its conversation has had turns, as a system prompt is.
    Shared,
    NewCheckpoint,
    UsedCheckpoint,
}

impl Part {
    pub(super) fn is_checkpoint(self) -> bool {
        matches!(self, Self::NewCheckpoint | Self::UsedCheckpoint)
    }
}

pub(super) const FEATURES: usize = 7;
pub(super) const VALUES: usize = 16;
/// The value of a feature that does not apply.
const NONE: u8 = VALUES as u8 - 1;

/// A value of four bits for each feature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Class(u32);

impl Class {
    pub(super) fn new(request: Request, uses: u8, checkpoint: bool) -> Self {
        let part = match uses {
            ..=1 if checkpoint => Part::NewCheckpoint,
            _ if checkpoint => Part::UsedCheckpoint,
            ..=1 => Part::New,
            2 => Part::UsedTwice,
            _ if uses > request.turn.saturating_mul(2).saturating_add(3) => Part::Shared,
            _ => Part::Inherited,
        };
        let (pages, new_pages) = (octaves(request.pages.into()), octaves(request.new_pages.into()));
        let turn = if request.turn < 4 { request.turn } else { 1 + octaves(request.turn.into()) };
        // What many share comes back whatever the last request to pass through it was like.
        let features: [u8; FEATURES] = match part {
            Part::Shared => [part as u8, octaves(uses.into()), NONE, NONE, NONE, NONE, NONE],
            _ => [part as u8, 0, turn, pages, new_pages, request.reply, request.gap]
                .map(|value| value.min(NONE - 1)),
        };
        Self(features.iter().rev().fold(0, |bits, &value| bits << 4 | u32::from(value)))
    }

    pub(super) fn is_set(self) -> bool {
        self.0 != 0
    }

    pub(super) fn part(self) -> Part {
        use Part::{Inherited, New, NewCheckpoint, Shared, UsedCheckpoint, UsedTwice};
        [New, New, UsedTwice, Inherited, Shared, NewCheckpoint, UsedCheckpoint][self.values()[0]]
    }

    #[inline]
    pub(super) fn values(self) -> [usize; FEATURES] {
        std::array::from_fn(|feature| (self.0 >> (4 * feature)) as usize % VALUES)
    }
}

/// How many bits `number` takes.
fn octaves(number: u64) -> u8 {
    (u64::BITS - number.leading_zeros()) as u8
}
