//! Staging packed sections.
//!
//! A download is queued before its size is known. So the copy engine carries as much as the sections
//! packed just before suggest, and the kernel writes the rest, a few percent, straight to the host.
//! Nothing waits for a size.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::{ALIGNMENT, Batch, Staging};
use crate::transfer::Direction;
use crate::transfer::section::Listed;

/// Host memory that one copy could carry.
struct Stretch {
    host: Range<u64>,
    /// The spans in it, as the number of a section and of one of its spans.
    spans: SmallVec<[(usize, usize); 2]>,
}

impl Staging {
    /// Gives places in the next half to as many of `sections` as fit, at least one, and points their
    /// spans there. Of a section larger than the half, only the start is staged.
    pub(in crate::transfer) fn plan_sections(
        &mut self,
        sections: &mut [Listed],
        direction: Direction,
    ) -> Batch {
        let half = self.next_half();
        let (count, stretches) = stretches(sections, direction, half.end - half.start);
        let (mut next, mut staged) = (half.start, 0);
        self.stretches.clear();
        for Stretch { host, spans } in stretches {
            if host.end - host.start < self.shortest {
                continue;
            }
            let start = next + host.start % ALIGNMENT;
            for (section, span) in spans {
                let span = &mut sections[section].spans[span];
                staged += span.end - span.start;
                *span = start + (span.start - host.start)..start + (span.end - host.start);
            }
            next += footprint(&host);
            self.stretches.push((start, host));
        }
        // The kernel gets the whole card only if little of its time goes on the link.
        let crossing: u64 = sections[..count].iter().map(|section| section.crossing_bytes).sum();
        Batch { entries: count, any_staged: staged > 0, all_staged: staged > crossing / 8 * 7 }
    }
}

/// How many of the first sections fit in `room` bytes, and the stretches that their stageable bytes
/// form. A span that is only partly in one is split.
fn stretches(
    sections: &mut [Listed],
    direction: Direction,
    mut room: u64,
) -> (usize, Vec<Stretch>) {
    let mut stretches = Vec::<Stretch>::new();
    for (number, section) in sections.iter_mut().enumerate() {
        let mut wanted = section.stageable_bytes;
        if number > 0 && wanted > 0 && wanted + 2 * ALIGNMENT > room {
            return (number, stretches);
        }
        for index in 0.. {
            let Some(span) = section.spans.get(index).cloned() else { break };
            let bytes = wanted.min(span.end - span.start).min(room.saturating_sub(2 * ALIGNMENT));
            if bytes == 0 {
                break;
            }
            let head = span.start..span.start + bytes;
            if head.end < span.end {
                section.spans[index].start = head.end;
                section.spans.insert(index, head.clone());
            }
            // An upload may carry small gaps. A download would overwrite them.
            let gap = if direction == Direction::Upload { bytes / 8 } else { 0 };
            let gap = gap.min(room - 2 * ALIGNMENT - bytes);
            match stretches.last_mut() {
                Some(last) if (last.host.end..=last.host.end + gap).contains(&head.start) => {
                    room += footprint(&last.host);
                    last.host.end = head.end;
                    last.spans.push((number, index));
                    room -= footprint(&last.host);
                }
                _ => {
                    room -= footprint(&head);
                    stretches.push(Stretch { host: head, spans: smallvec![(number, index)] });
                }
            }
            wanted -= bytes;
        }
    }
    (sections.len(), stretches)
}

/// The room that a stretch takes in the buffer, where it keeps the host's alignment.
fn footprint(host: &Range<u64>) -> u64 {
    host.end.next_multiple_of(ALIGNMENT) - host.start / ALIGNMENT * ALIGNMENT
}
