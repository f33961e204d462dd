//! The fastest peer's time in each cell, from the file that `--peers` names.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// Microseconds a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Times {
    pub(super) device: f64,
    pub(super) wall: f64,
}

/// `None` when no file was given.
pub(super) struct Peers(Option<HashMap<String, Times>>);

impl Peers {
    /// Reads lines of `mode,rows,vocab,batch,best_peer,device_us,wall_us`, after a header.
    pub(super) fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            eprintln!("No --peers file: the sampler's peers are reported as NaN");
            return Ok(Self(None));
        };
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let parse = |line: &str| {
            let fields: Vec<&str> = line.split(',').collect();
            let number = |at: usize| fields.get(at)?.parse().ok();
            let times = Times { device: number(5)?, wall: number(6)? };
            Some((fields[..4].join("/"), times))
        };
        let cells = text
            .lines()
            .skip(1)
            .map(|line| parse(line).with_context(|| format!("bad line: {line}")));
        Ok(Self(Some(cells.collect::<Result<_>>()?)))
    }

    /// The times of a cell such as `top-p/zipf/32000/8`.
    pub(super) fn of(&self, cell: &str) -> Result<Times> {
        let Some(cells) = &self.0 else { return Ok(Times { device: f64::NAN, wall: f64::NAN }) };
        cells.get(cell).copied().with_context(|| format!("the peers' file has no cell {cell}"))
    }
}
