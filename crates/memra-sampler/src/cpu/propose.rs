//! Drawing without top-k: propose tokens from the whole row until top-p and min-p keep one.
//! CUDA twin: `kernels/sampler/propose.cuh`.

use super::survey::Survey;
use crate::arithmetic::{CHUNK, Key, MASS_OF_ONE, PROPOSALS, Random, mass, passing, pick, portion};
use crate::rules::Rules;

/// The first proposal that is kept. `exact_cut` finds the last token that is kept, and is called
/// only if estimates cannot tell.
pub(super) fn first_kept(
    row: &Survey<'_>,
    rules: &Rules,
    random: Random,
    mut exact_cut: impl FnMut() -> Key,
) -> Option<Key> {
    let total = row.chunk_masses().sum();
    let nucleus = rules.top_p().map(|share| Nucleus::new(row, total, share));
    let mut weights = [0.0; CHUNK];
    // What is kept is a ranked prefix, so a dropped token settles every key below it.
    let (mut highest_out, mut cut) = (Key::NONE, None);
    for proposal in 0..PROPOSALS {
        let start = CHUNK * passing(row.chunk_masses(), portion(total, random.word(2 * proposal)));
        let chunk = &row.logits[start..row.logits.len().min(start + CHUNK)];
        let masses = row.loops.weights(chunk, row.scale, &mut weights).iter().copied().map(mass);
        let id = start + pick(masses, random.word(2 * proposal + 1));
        let key = Key::new(row.logits[id], id);
        if key <= highest_out || row.scale.depth(key.logit()) > rules.max_depth {
            continue;
        }
        let Some(nucleus) = nucleus else { return Some(key) };
        let estimate = if cut.is_none() { nucleus.keeps(row, key) } else { None };
        if estimate.unwrap_or_else(|| key >= *cut.get_or_insert_with(&mut exact_cut)) {
            return Some(key);
        }
        highest_out = key;
    }
    None
}

/// Top-p's test for estimated weights. It answers only where the exact test must agree:
/// `docs/sampler.md` bounds the error that the margin covers.
#[derive(Clone, Copy)]
struct Nucleus {
    surely_in: f64,
    surely_out: f64,
}

impl Nucleus {
    fn new(row: &Survey<'_>, total: u64, share: u64) -> Self {
        let limit = portion(total, share) as f64 / f64::from(MASS_OF_ONE);
        let margin = limit / f64::from(1 << 15) + row.tops.len() as f64 / f64::from(1 << 29);
        Self { surely_in: (limit - margin).max(0.0), surely_out: limit + margin }
    }

    fn keeps(self, row: &Survey<'_>, key: Key) -> Option<bool> {
        self.judge(bounds_from_summaries(row, key.logit())).or_else(|| {
            let before = weight_before(row, key);
            self.judge((before, before))
        })
    }

    fn judge(self, (least, most): (f64, f64)) -> Option<bool> {
        if most <= self.surely_in { Some(true) } else { (least > self.surely_out).then_some(false) }
    }
}

/// The least and the most weight that can rank before a token, which settles nearly every draw
/// from a peaked row.
fn bounds_from_summaries(row: &Survey<'_>, logit: f32) -> (f64, f64) {
    let (mut least, mut most) = (0.0, 0.0);
    for ((&top, &peak), &sum) in row.tops.iter().zip(row.peaks).zip(row.sums) {
        if top >= logit {
            least += if top > logit { f64::from(peak) } else { 0.0 };
            most += f64::from(peak * sum);
        }
    }
    // `most` counts the token itself. Taking off a little less keeps the bound after cancellation.
    (least, most - f64::from(row.scale.weight(logit)) * 0.999)
}

fn weight_before(row: &Survey<'_>, key: Key) -> f64 {
    let (logit, id) = (key.logit(), key.id() as usize);
    let of_chunk = |(start, chunk): (usize, &[f32])| {
        let (earlier, later) = chunk.split_at(id.saturating_sub(start).min(chunk.len()));
        let parts = [(earlier, logit), (later, logit.next_up())];
        let parts = parts.into_iter().filter(|(part, _)| !part.is_empty());
        parts
            .map(|(part, floor)| f64::from(row.loops.weight_from(part, row.scale, floor)))
            .sum::<f64>()
    };
    row.chunks(|top| top >= logit).map(of_chunk).sum()
}
