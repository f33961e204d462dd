//! The unit of a trace's timestamps, which no format records.

use super::parse::Row;

const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;
const YEAR: f64 = 365.0 * DAY;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum TimeUnit {
    #[value(name = "s", alias = "seconds")]
    Seconds,
    #[value(name = "ms", alias = "milliseconds")]
    Milliseconds,
    #[value(name = "us", alias = "microseconds")]
    Microseconds,
    #[value(name = "ns", alias = "nanoseconds")]
    Nanoseconds,
}

use TimeUnit::{Microseconds, Milliseconds, Nanoseconds, Seconds};

impl TimeUnit {
    pub(super) fn nanoseconds(self) -> i128 {
        match self {
            Seconds => 1_000_000_000,
            Milliseconds => 1_000_000,
            Microseconds => 1_000,
            Nanoseconds => 1,
        }
    }

    /// Milliseconds, unless the timestamps are dates in another unit or their pace is implausible.
    pub(super) fn guess(rows: &[Row], notes: &mut Vec<String>) -> Self {
        let stamps = || rows.iter().filter_map(|row| row.timestamp);
        let (first, last) = (stamps().min().unwrap_or(0), stamps().max().unwrap_or(0));
        if first == last {
            return Milliseconds;
        }
        let span = |unit: Self| unit.seconds(last - first);
        let gaps = (stamps().count() - 1) as f64;
        let gap = |unit: Self| span(unit) / gaps;

        // Unix time is in this range from 2001 to 2096.
        let is_date = |&unit: &Self| (1e9..4e9).contains(&unit.seconds(first)) && span(unit) < YEAR;
        let dated = [Seconds, Milliseconds, Microseconds, Nanoseconds].into_iter().find(is_date);
        // Fractions suggest seconds, except in AIPerf's traces, which have fractional milliseconds.
        let has_fractions = stamps().any(|stamp| stamp % 1_000_000 != 0);
        let has_delays = rows.iter().any(|row| row.delay_ns.is_some());
        let too_fast = gap(Milliseconds) < 0.999e-3
            || (has_fractions && !has_delays && span(Milliseconds) < MINUTE);
        let too_slow = |unit| span(unit) > YEAR || (span(unit) > DAY && gap(unit) > 30.0);
        let unit = match dated {
            Some(unit) => unit,
            None if too_fast => Seconds,
            None if !too_slow(Milliseconds) => Milliseconds,
            None if !too_slow(Microseconds) => Microseconds,
            None => Nanoseconds,
        };

        // Any faster, and the same numbers would be a likely trace in seconds.
        let is_ordinary = (MINUTE..DAY).contains(&span(unit)) && (0.1..10.0).contains(&gap(unit));
        if unit != Milliseconds || !(dated.is_some() || (is_ordinary && !has_fractions)) {
            notes.push(format!(
                "assuming timestamps in {}, which makes them span {}; --time-unit sets it",
                format!("{unit:?}").to_lowercase(),
                describe(span(unit))
            ));
        }
        unit
    }

    fn seconds(self, millionths: i128) -> f64 {
        millionths as f64 * self.nanoseconds() as f64 / 1e15
    }
}

fn describe(seconds: f64) -> String {
    let units = [(DAY, "days"), (HOUR, "hours"), (MINUTE, "minutes")];
    match units.into_iter().find(|&(length, _)| seconds >= length) {
        Some((length, name)) => format!("{:.1} {name}", seconds / length),
        None => format!("{seconds:.3} seconds"),
    }
}
