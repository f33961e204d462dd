//! One line of a trace.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memra_cache::Scope;
use serde_json::Value;

use super::{BLOCK_TOKENS, Request};

const MAX_TOKENS: u64 = 1 << 24;
/// How long after the one before it a request with no timestamp arrives.
const UNTIMED_GAP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Parser {
    /// Numbers the block ids, so that any id fits in a token.
    blocks: HashMap<String, u32>,
    grain: Option<usize>,
    first_timestamp: Option<f64>,
    last_arrival: Duration,
}

impl Parser {
    pub(super) fn parse(&mut self, line: &[u8]) -> Result<Request> {
        let line: Value =
            serde_json::from_str(&String::from_utf8_lossy(line)).map_err(|error| {
                let cause = error.to_string().replace(" at line 1 column", " at column");
                anyhow!("it is not JSON, one object to a line: {cause}")
            })?;
        ensure!(line.is_object(), "it is not a JSON object; a trace has one to a line");
        let (ids, len, grain) = match (&line["hash_ids"], &line["tokens"]) {
            (Value::Array(ids), _) => self.block_ids(ids, &line["input_length"])?,
            (Value::Null, Value::Array(tokens)) => token_ids(tokens)?,
            _ => bail!("it has neither `hash_ids` nor `tokens` as a list"),
        };
        ensure!(
            *self.grain.get_or_insert(grain) == grain,
            "the trace mixes `hash_ids` and `tokens`"
        );
        let reply_tokens = match &line["output_length"] {
            Value::Null => 0,
            value => whole_number(value)
                .with_context(|| format!("`output_length` is {}, not a count", brief(value)))?,
        };
        let tenant = text(&line["tenant"]).unwrap_or_default();
        ensure!(
            tenant.len() <= Scope::MAX_FIELD_BYTES,
            "`tenant` is over the limit of {} bytes",
            Scope::MAX_FIELD_BYTES
        );
        Ok(Request {
            arrival: self.arrival(&line["timestamp"])?,
            tenant,
            reply_tokens: reply_tokens as usize,
            len,
            ids,
            grain,
        })
    }

    fn block_ids(&mut self, ids: &[Value], length: &Value) -> Result<(Vec<u32>, usize, usize)> {
        let len = whole_number(length)
            .with_context(|| format!("`input_length` is {}, not a count", brief(length)))?;
        let len = checked_length(len)?;
        let (needed, given) = (len.div_ceil(BLOCK_TOKENS), ids.len());
        ensure!(
            given == needed,
            "{len} tokens need {needed} `hash_ids` of {BLOCK_TOKENS} tokens each, and it has {given}"
        );
        let number = |id: &Value| {
            let name = text(id).filter(|_| id.is_number() || id.is_string());
            let name =
                name.with_context(|| format!("`hash_ids` has {}, which is not an id", brief(id)))?;
            let next = self.blocks.len() as u32;
            Ok(*self.blocks.entry(name).or_insert(next))
        };
        Ok((ids.iter().map(number).collect::<Result<_>>()?, len, BLOCK_TOKENS))
    }

    /// Timestamps are in milliseconds. One that runs backwards counts as no time passing.
    fn arrival(&mut self, timestamp: &Value) -> Result<Duration> {
        if timestamp.is_null() || timestamp == "" {
            self.last_arrival = self.last_arrival.saturating_add(UNTIMED_GAP);
            return Ok(self.last_arrival);
        }
        let milliseconds = real_number(timestamp)
            .with_context(|| format!("`timestamp` is {}, not milliseconds", brief(timestamp)))?;
        let since_first =
            (milliseconds - *self.first_timestamp.get_or_insert(milliseconds)).max(0.0);
        self.last_arrival =
            self.last_arrival.max(Duration::from_micros((since_first * 1e3).round() as u64));
        Ok(self.last_arrival)
    }
}

fn token_ids(tokens: &[Value]) -> Result<(Vec<u32>, usize, usize)> {
    let token = |token: &Value| {
        let id = whole_number(token).and_then(|id| u32::try_from(id).ok());
        id.with_context(|| format!("`tokens` has {}, which is not a 32-bit token id", brief(token)))
    };
    let len = checked_length(tokens.len() as u64)?;
    Ok((tokens.iter().map(token).collect::<Result<_>>()?, len, 1))
}

fn checked_length(len: u64) -> Result<usize> {
    ensure!(len <= MAX_TOKENS, "a prompt of {len} tokens is over the limit of {MAX_TOKENS}");
    Ok(len as usize)
}

/// Takes `7`, `7.0` and `"7"`.
pub(crate) fn whole_number(value: &Value) -> Option<u64> {
    let exact =
        |number: &f64| number.fract() == 0.0 && (0.0..=(1u64 << 53) as f64).contains(number);
    value
        .as_u64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .or_else(|| real_number(value).filter(exact).map(|number| number as u64))
}

fn real_number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|number| number.is_finite())
}

/// A name, the same whether or not it is quoted.
fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => {
            Some(whole_number(other).map_or_else(|| other.to_string(), |number| number.to_string()))
        }
    }
}

fn brief(value: &Value) -> String {
    if value.is_null() {
        "missing".to_owned()
    } else {
        value.to_string().chars().take(40).collect()
    }
}
