//! A cache's figures as nested dictionaries.

use memra_cache::{Stats, Tier};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

/// A dictionary of these counters of a struct, under their own names.
macro_rules! counters {
    ($py:expr, $source:expr, $($field:ident),*) => {
        [$((stringify!($field), $source.$field)),*].into_py_dict($py)?
    };
}

pub fn to_dict<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Bound<'py, PyDict>> {
    #[rustfmt::skip]
    let all = counters!(
        py, stats, lookups, prompt_tokens, promotions, demotions, written_ahead,
        stores_without_checkpoint, checksum_failures
    );
    all.set_item("refusals", counters!(py, stats.refusals, full, quota, stale, unverified))?;
    for &tier in Tier::ALL {
        let figures = stats.tier(tier);
        #[rustfmt::skip]
        let one = counters!(
            py, figures, hits, hit_tokens, evictions, errors, entries, capacity_bytes, used_bytes,
            plain_bytes, leased_bytes, written_bytes
        );
        one.set_item("skipped", counters!(py, figures.skipped, behind, full, limit, failed))?;
        all.set_item(tier.to_string(), one)?;
    }
    Ok(all)
}
