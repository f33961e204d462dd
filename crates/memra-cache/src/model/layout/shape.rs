//! Where each plane's bytes lie in a page or a checkpoint.

use std::ops::Range;

use super::{Kind, Layout, Plane};

/// Segments whose size is a multiple of this come first, so that they stay aligned for the kernel.
const WIDE: u64 = 16;

/// The arrangement of one entry's bytes: its segments end to end, with no padding.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    /// In the order of their offsets.
    pub(crate) segments: Vec<Segment>,
    pub(crate) parts: Vec<Part>,
    pub(crate) bytes: u64,
    pub(crate) shard_bytes: Vec<u64>,
}

/// One plane's rows, in order, each row in row-major order. State and logits are a single row.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) plane: usize,
    pub(crate) shard: usize,
    /// For a page, as if it were the first.
    pub(crate) rows: Range<usize>,
    pub(crate) row_bytes: usize,
    pub(crate) offset: u64,
}

/// Adjacent segments of one shard.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) shard: usize,
    pub(crate) bytes: Range<u64>,
    /// Where the part starts among that shard's bytes alone.
    pub(crate) shard_offset: u64,
}

impl Shape {
    pub(super) fn page(planes: &[Plane], shards: usize, page_tokens: usize) -> Self {
        let paged = planes.iter().enumerate().filter(|(_, plane)| plane.is_paged());
        Self::pack(
            paged.map(|(number, plane)| Segment::of_rows(number, plane, 0..page_tokens)),
            shards,
        )
    }

    /// A checkpoint at `tokens.end`, whose pages end at `tokens.start`. It holds the rows between,
    /// the windows, and each state or logits plane that `sizes` gives a size.
    ///
    /// An `opaque` block cannot be cut, so a partial one is kept whole.
    pub(crate) fn checkpoint(
        layout: &Layout,
        tokens: Range<usize>,
        sizes: &[Option<usize>],
        opaque: bool,
    ) -> Self {
        let rows_end =
            if opaque { tokens.end.next_multiple_of(layout.page_tokens()) } else { tokens.end };
        let segments = layout.planes().iter().enumerate().filter_map(|(number, plane)| {
            Some(match (plane.kind, plane.window) {
                (Kind::Rows, None) => Segment::of_rows(number, plane, tokens.start..rows_end),
                (Kind::Rows, Some(window)) => {
                    Segment::of_rows(number, plane, tokens.end.saturating_sub(window)..tokens.end)
                }
                _ => Segment {
                    plane: number,
                    shard: plane.shard,
                    rows: 0..1,
                    row_bytes: sizes[number]?,
                    offset: 0,
                },
            })
        });
        Self::pack(segments.filter(|segment| !segment.rows.is_empty()), layout.devices().len())
    }

    fn pack(segments: impl Iterator<Item = Segment>, shards: usize) -> Self {
        let mut segments: Vec<Segment> = segments.collect();
        segments.sort_by_key(|segment| (!segment.bytes().is_multiple_of(WIDE), segment.shard));
        let (mut parts, mut bytes, mut shard_bytes) =
            (Vec::<Part>::new(), 0u64, vec![0u64; shards]);
        for segment in &mut segments {
            let shard = segment.shard;
            segment.offset = bytes;
            bytes = bytes.saturating_add(segment.bytes());
            match parts.last_mut() {
                Some(part) if part.shard == shard => part.bytes.end = bytes,
                _ => parts.push(Part {
                    shard,
                    bytes: segment.offset..bytes,
                    shard_offset: shard_bytes[shard],
                }),
            }
            shard_bytes[shard] = shard_bytes[shard].saturating_add(segment.bytes());
        }
        Self { segments, parts, bytes, shard_bytes }
    }
}

impl Segment {
    fn of_rows(number: usize, plane: &Plane, tokens: Range<usize>) -> Self {
        Self {
            plane: number,
            shard: plane.shard,
            rows: tokens.start / plane.tokens_per_row..tokens.end / plane.tokens_per_row,
            row_bytes: plane.row_bytes().unwrap_or(0),
            offset: 0,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.rows.len() as u64).saturating_mul(self.row_bytes as u64)
    }

    /// The rows of this page segment in page number `page`.
    pub(crate) fn rows_in(&self, page: usize) -> Range<usize> {
        let skipped = page * self.rows.len();
        self.rows.start + skipped..self.rows.end + skipped
    }
}
