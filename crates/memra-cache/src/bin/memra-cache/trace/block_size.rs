//! How many tokens each of a trace's `hash_ids` stands for.

use anyhow::{Result, bail, ensure};

use super::MAX_TOKENS;
use super::parse::Row;

/// Mooncake's size, which is taken whenever it fits.
pub(super) const USUAL: usize = 512;

/// Gives a size to each row that has ids and none yet.
pub(super) fn fill_in(rows: &mut [Row], notes: &mut Vec<String>) -> Result<()> {
    let needs_size = |row: &Row| row.block_tokens.is_none() && !row.ids.is_empty();
    let unknown: Vec<&Row> = rows.iter().filter(|row| needs_size(row)).collect();
    let stated = rows.iter().filter(|row| !row.ids.is_empty()).find_map(|row| row.block_tokens);
    let fits = |size: &usize| unknown.iter().all(|row| row.len.div_ceil(*size) == row.ids.len());
    let size = match stated.into_iter().chain([USUAL]).find(fits) {
        Some(size) => size,
        None => {
            let size = infer(&unknown)?;
            notes.push(format!(
                "assuming {size} tokens for each of the `hash_ids`, which fits the lengths; \
                 --block-tokens sets it"
            ));
            size
        }
    };
    rows.iter_mut().filter(|row| needs_size(row)).for_each(|row| row.block_tokens = Some(size));
    Ok(())
}

/// With the size stated, a partial last block may go without an id.
pub(super) fn check_stated(len: usize, given: usize, size: usize) -> Result<()> {
    ensure!(given == len.div_ceil(size) || given == len / size, mismatch(len, given, size));
    Ok(())
}

/// The one size that fits every row, or else the one power of two that does.
fn infer(rows: &[&Row]) -> Result<usize> {
    let (mut least, mut most) = (1, MAX_TOKENS);
    let only_size = |least: usize, most: usize| {
        let power = least.next_power_of_two();
        (least == most).then_some(least).or((power <= most && most < 2 * power).then_some(power))
    };
    for row in rows {
        let (len, given) = (row.len, row.ids.len());
        let so_far = only_size(least, most);
        least = least.max(len.div_ceil(given));
        most = most.min((len - 1).checked_div(given - 1).unwrap_or(MAX_TOKENS));
        if least > most {
            let cause = match so_far {
                Some(size) => mismatch(len, given, size),
                None => format!("it has {given} `hash_ids` for {len} tokens"),
            };
            bail!(
                "line {}: {cause}. No block size fits every line so far; if partial blocks have \
                 no id, give the size with --block-tokens",
                row.line
            );
        }
    }
    if let Some(size) = only_size(least, most) {
        return Ok(size);
    }
    let Some(row) = rows.iter().find(|row| row.len.div_ceil(USUAL) != row.ids.len()) else {
        return Ok(USUAL);
    };
    bail!(
        "line {}: {}. Any block size from {least} to {most} fits the trace: give it with \
         --block-tokens",
        row.line,
        mismatch(row.len, row.ids.len(), USUAL)
    )
}

fn mismatch(len: usize, given: usize, size: usize) -> String {
    let needed = len.div_ceil(size);
    format!("{len} tokens need {needed} `hash_ids` of {size} tokens each, and it has {given}")
}
