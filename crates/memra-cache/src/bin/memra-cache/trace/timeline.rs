//! When each row of a trace arrives.

use std::time::Duration;

use foldhash::HashMap;

use super::parse::Row;
use super::time_unit::TimeUnit;

/// How long after the one before it a request with no time arrives.
const UNTIMED_GAP_NS: i128 = 100_000_000;

/// Each row's index and arrival, in time order. Rows at one time keep the file's order.
pub(super) fn order(
    rows: &[Row],
    unit: Option<TimeUnit>,
    notes: &mut Vec<String>,
) -> Vec<(usize, Duration)> {
    let unit = unit.unwrap_or_else(|| TimeUnit::guess(rows, notes));
    let origin = rows.iter().filter_map(|row| row.timestamp).min();
    // Among timestamps, a row with none must sort next to the row before it, so its gap is added
    // after sorting.
    let (early_gap, late_gap) =
        if origin.is_some() { (0, UNTIMED_GAP_NS) } else { (UNTIMED_GAP_NS, 0) };

    let mut last_turns = HashMap::<u32, i128>::default();
    // The time of the last row that was not timed from its session.
    let mut clock = 0;
    let mut times = Vec::with_capacity(rows.len());
    for (index, row) in rows.iter().enumerate() {
        let last_turn = row.session.and_then(|session| last_turns.get(&session).copied());
        let time = match (row.timestamp.zip(origin), row.delay_ns, last_turn) {
            (Some((stamp, origin)), ..) => {
                clock = (stamp - origin) * unit.nanoseconds() / 1_000_000;
                clock
            }
            (None, Some(delay), Some(last_turn)) => last_turn + delay,
            (None, delay, _) => {
                clock += delay.unwrap_or(early_gap);
                clock.max(last_turn.unwrap_or(0))
            }
        };
        last_turns.extend(row.session.map(|session| (session, time)));
        times.push((time, index));
    }
    if last_turns.len() > 1 && rows.iter().any(|row| row.delay_ns.is_some()) {
        notes.extend(overlap_note(rows, origin, last_turns.len()));
    }

    times.sort_unstable();
    let mut now = 0;
    let arrive = |(time, index): (i128, usize)| {
        let is_untimed = rows[index].timestamp.is_none() && rows[index].delay_ns.is_none();
        now = time.max(now + if is_untimed { late_gap } else { 0 });
        (index, Duration::from_micros(u64::try_from((now + 500) / 1000).unwrap_or(u64::MAX)))
    };
    times.into_iter().map(arrive).collect()
}

/// A load generator's trace often leaves it to the generator to decide how many sessions run at
/// once, and that number decides how much memory they need.
fn overlap_note(rows: &[Row], origin: Option<i128>, sessions: usize) -> Option<String> {
    let start = match origin {
        None => "it has no timestamps: assuming that sessions start 100 ms apart".to_owned(),
        Some(_) if rows.iter().any(|row| row.timestamp > origin) => return None,
        Some(_) => {
            format!("its timestamps are all equal, so all {sessions} sessions start at once")
        }
    };
    Some(format!("{start}; if fewer run together, a smaller cache will do"))
}
