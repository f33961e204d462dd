//! A request's stop tokens, banned sequences and DRY breakers, in the one table that the host and
//! the kernels both read. CUDA twin: `Sequences` in `kernels/sampler/slots.cuh`.

use crate::Result;
use crate::error::check_range;

/// The most tokens of one banned sequence or sequence breaker.
pub const MAX_SEQUENCE: usize = 256;

/// The most tokens of all a request's sequences together.
pub(crate) const MAX_SEQUENCE_TOKENS: usize = 1 << 24;

/// In the order that the table has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Stop,
    Ban,
    Breaker,
}

/// How many sequences come up to the end of each kind.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Kinds {
    stops: u32,
    bans: u32,
    breakers: u32,
    /// Whether a banned sequence has more than one token.
    look_back: u32,
}

impl Kinds {
    pub(crate) fn looks_back(self) -> bool {
        self.look_back != 0
    }
}

/// Each sequence's key, then where each one's other tokens end, then those tokens. A key is the
/// sequence's last token, or its first if it is a breaker. Each kind is sorted by key and length.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    kinds: Kinds,
    words: Vec<u32>,
}

impl Table {
    pub(crate) fn view(&self) -> Sequences<'_> {
        Sequences { kinds: self.kinds, words: &self.words }
    }

    /// This table with `sequences` in place of those of their kind.
    pub(crate) fn with(&self, kind: Kind, sequences: &[impl AsRef<[u32]>]) -> Result<Self> {
        let view = self.view();
        let mut all: Vec<_> = view.entries().filter(|entry| entry.0 != kind).collect();
        for sequence in sequences.iter().map(AsRef::as_ref) {
            let (what, key, others) = match kind {
                Kind::Breaker => ("a sequence breaker's length", 0, 1),
                _ => ("a banned sequence's length", sequence.len().saturating_sub(1), 0),
            };
            check_range(what, sequence.len(), 1, MAX_SEQUENCE)?;
            all.push((kind, sequence[key], &sequence[others..][..sequence.len() - 1]));
        }
        all.sort_unstable_by_key(|&(kind, key, others)| (kind, key, others.len(), others));
        all.dedup();
        let tokens = all.iter().map(|entry| entry.2.len() + 1).sum();
        check_range("the number of tokens in sequences", tokens, 0, MAX_SEQUENCE_TOKENS)?;

        let up_to = |kind| all.partition_point(|entry| entry.0 <= kind) as u32;
        let look_back = all.iter().any(|entry| entry.0 == Kind::Ban && !entry.2.is_empty()).into();
        let ends = all.iter().scan(0, |end, entry| {
            *end += entry.2.len() as u32;
            Some(*end)
        });
        let others = all.iter().flat_map(|entry| entry.2).copied();
        Ok(Self {
            kinds: Kinds {
                stops: up_to(Kind::Stop),
                bans: up_to(Kind::Ban),
                breakers: up_to(Kind::Breaker),
                look_back,
            },
            words: all.iter().map(|entry| entry.1).chain(ends).chain(others).collect(),
        })
    }
}

/// A borrowed [`Table`]. In a slot, unused words may follow it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sequences<'a> {
    pub(crate) kinds: Kinds,
    pub(crate) words: &'a [u32],
}

impl<'a> Sequences<'a> {
    /// Each sequence's kind, key and other tokens.
    pub(crate) fn entries(self) -> impl Iterator<Item = (Kind, u32, &'a [u32])> {
        let kind = move |at| match at as u32 {
            at if at < self.kinds.stops => Kind::Stop,
            at if at < self.kinds.bans => Kind::Ban,
            _ => Kind::Breaker,
        };
        (0..self.len()).map(move |at| (kind(at), self.words[at], self.others(at)))
    }

    /// Of a table with no unused words.
    pub(crate) fn tokens(self) -> usize {
        self.words.len() - self.len()
    }

    /// The greatest stop token, or token that a sequence bans, of each of those kinds.
    pub(crate) fn greatest_banned(self) -> impl Iterator<Item = (Kind, u32)> {
        let Kinds { stops, bans, .. } = self.kinds;
        let kinds = [(Kind::Stop, 0..stops as usize), (Kind::Ban, stops as usize..bans as usize)];
        kinds.into_iter().filter_map(|(kind, range)| Some((kind, *self.words[range].last()?)))
    }

    /// The tokens that may not follow `history`, some perhaps twice.
    pub(crate) fn banned(self, history: &[u32], too_short: bool) -> impl Iterator<Item = u32> {
        let first = if too_short { 0 } else { self.kinds.stops };
        let bans = first as usize..self.kinds.bans as usize;
        bans.filter(move |&at| history.ends_with(self.others(at))).map(|at| self.words[at])
    }

    /// How many of the window's tokens follow its last breaker, or `longest` if that is less.
    pub(crate) fn unbroken(self, window: &[u32], longest: usize) -> usize {
        let after = |start: usize| {
            let rest = &window[start + 1..];
            let whole = self.breakers_from(window[start]).filter(|tail| rest.starts_with(tail));
            whole.last().map(|tail| rest.len() - tail.len())
        };
        let mut starts = (0..window.len()).rev().take(longest + MAX_SEQUENCE);
        starts.find_map(after).map_or(longest, |tokens| tokens.min(longest))
    }

    pub(crate) fn breaks_alone(self, token: u32) -> bool {
        self.breakers_from(token).next().is_some_and(<[u32]>::is_empty)
    }

    /// The other tokens of each breaker that starts with `token`, shortest first.
    fn breakers_from(self, token: u32) -> impl Iterator<Item = &'a [u32]> {
        let bans = self.kinds.bans as usize;
        let first = bans + self.words[bans..self.len()].partition_point(|&key| key < token);
        let matching = (first..self.len()).take_while(move |&at| self.words[at] == token);
        matching.map(move |at| self.others(at))
    }

    fn len(self) -> usize {
        self.kinds.breakers as usize
    }

    fn others(self, at: usize) -> &'a [u32] {
        let (ends, tokens) = self.words[self.len()..].split_at(self.len());
        &tokens[at.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[at] as usize]
    }
}
