//! One line of a trace.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use foldhash::{HashMap, HashSet};
use memra_cache::Scope;

use super::json::{self, Json};
use super::{MAX_TOKENS, block_size};

/// What one line says, before the others give it a block size, a time and a history.
#[derive(Default)]
pub(super) struct Row {
    pub(super) line: usize,
    pub(super) len: usize,
    pub(super) reply_tokens: usize,
    /// Empty if the row has none.
    pub(super) ids: Vec<u32>,
    pub(super) block_tokens: Option<usize>,
    /// In millionths of the trace's unit, which keeps a date in nanoseconds exact.
    pub(super) timestamp: Option<i128>,
    pub(super) delay_ns: Option<i128>,
    pub(super) session: Option<u32>,
    pub(super) names: Names,
}

/// What must be equal for two requests to share state.
#[derive(Clone, Default)]
pub(super) struct Names {
    pub(super) tenant: Option<Rc<str>>,
    pub(super) model: Option<Rc<str>>,
    pub(super) salt: Option<Rc<str>>,
}

#[derive(Default)]
pub(super) struct Parser {
    /// For rows that do not state theirs.
    block_tokens: Option<usize>,
    blocks: Numbering,
    sessions: Numbering,
    names: HashSet<Rc<str>>,
    has_token_ids: Option<bool>,
}

impl Parser {
    pub(super) fn new(block_tokens: Option<usize>) -> Self {
        Self { block_tokens, ..Self::default() }
    }

    pub(super) fn parse(&mut self, line: &[u8]) -> Result<Row> {
        let line = String::from_utf8_lossy(line);
        #[rustfmt::skip]
        let [
            hash_ids, tokens, prompt_token_ids, input_length, output_length, block_size,
            timestamp, delay, session_id, tenant, model, cache_salt,
        ] = json::fields(&line, [
            "hash_ids", "tokens", "prompt_token_ids", "input_length", "output_length", "block_size",
            "timestamp", "delay", "session_id", "tenant", "model", "cache_salt",
        ])?;
        // Beside another kind of ids, `tokens` is sometimes a count.
        let mut lists = [hash_ids, tokens.filter(|tokens| tokens.is_list()), prompt_token_ids];
        // An exporter may write an empty list for each kind of ids that it does not have.
        let filled = lists.map(|list| list.filter(|list| !list.is_empty_list()));
        if input_length.is_some() || filled.iter().any(Option::is_some) {
            lists = filled;
        }
        let [hash_ids, tokens, prompt_token_ids] = lists;
        let prompt = match (hash_ids, tokens, prompt_token_ids) {
            (None, Some(tokens), _) => token_ids("tokens", tokens)?,
            (None, None, Some(tokens)) => token_ids("prompt_token_ids", tokens)?,
            _ => self.block_ids(hash_ids, input_length, block_size)?,
        };
        if !prompt.ids.is_empty() {
            ensure!(
                *self.has_token_ids.get_or_insert(hash_ids.is_none()) == hash_ids.is_none(),
                "the trace mixes `hash_ids` and token ids"
            );
        }
        let delay_ns = time("delay", delay)?;
        if let (Some(delay), Some(..0)) = (delay, delay_ns) {
            bail!("`delay` is {delay}, which is negative");
        }
        Ok(Row {
            reply_tokens: count("output_length", output_length)?.unwrap_or(0),
            timestamp: time("timestamp", timestamp)?,
            delay_ns,
            session: text(session_id).map(|id| self.sessions.number(&id)).transpose()?,
            names: Names {
                tenant: self.name("tenant", tenant)?,
                model: self.name("model", model)?,
                salt: self.name("cache_salt", cache_salt)?,
            },
            ..prompt
        })
    }

    fn block_ids(
        &mut self,
        ids: Option<Json>,
        length: Option<Json>,
        block_size: Option<Json>,
    ) -> Result<Row> {
        let len = count("input_length", length)?
            .context("it has no `input_length`, and no list of `tokens` or `prompt_token_ids`")?;
        check_length(len)?;
        let block_tokens = count("block_size", block_size)?.or(self.block_tokens);
        if let Some(size) = block_tokens {
            ensure!(
                (1..=MAX_TOKENS).contains(&size),
                "`block_size` is {size}, not 1 to {MAX_TOKENS}"
            );
        }
        let Some(ids) = ids else { return Ok(Row { len, ..Row::default() }) };
        let given = list_len("hash_ids", ids)?;
        ensure!(given <= len, "it has more `hash_ids`, {given}, than its {len} tokens");
        if let (Some(size), 1..) = (block_tokens, given) {
            block_size::check_stated(len, given, size)?;
        }
        let ids = ids.map_list(|id| {
            ensure!(id.is_number_or_string(), "`hash_ids` has {id}, which is not an id");
            self.blocks.number(&id.text())
        })?;
        Ok(Row { len, ids, block_tokens, ..Row::default() })
    }

    fn name(&mut self, key: &str, value: Option<Json>) -> Result<Option<Rc<str>>> {
        let Some(name) = text(value) else { return Ok(None) };
        let limit = Scope::MAX_FIELD_BYTES;
        ensure!(name.len() <= limit, "`{key}` is over the limit of {limit} bytes");
        if !self.names.contains(&*name) {
            self.names.insert(Rc::from(&*name));
        }
        Ok(self.names.get(&*name).cloned())
    }
}

/// Numbers names in order of appearance, so that an id of any width fits in a token.
#[derive(Default)]
struct Numbering(HashMap<Box<str>, u32>);

impl Numbering {
    fn number(&mut self, name: &str) -> Result<u32> {
        let next = self.0.len();
        match self.0.entry(name.into()) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) => {
                ensure!(next < 1 << 31, "the trace is over the limit of 2^31 distinct ids");
                Ok(*new.insert(next as u32))
            }
        }
    }
}

fn token_ids(key: &str, tokens: Json) -> Result<Row> {
    let len = list_len(key, tokens)?;
    check_length(len)?;
    let ids = tokens.map_list(|token| {
        let id = token.whole_number().and_then(|id| u32::try_from(id).ok());
        id.with_context(|| format!("`{key}` has {token}, which is not a 32-bit token id"))
    })?;
    Ok(Row { len, ids, block_tokens: Some(1), ..Row::default() })
}

fn list_len(key: &str, list: Json) -> Result<usize> {
    ensure!(list.is_list(), "`{key}` is {list}, not a list");
    list.list_len()
}

fn check_length(len: usize) -> Result<()> {
    ensure!(len <= MAX_TOKENS, "a prompt of {len} tokens is over the limit of {MAX_TOKENS}");
    Ok(())
}

fn count(key: &str, value: Option<Json>) -> Result<Option<usize>> {
    let Some(value) = value else { return Ok(None) };
    let count = value.whole_number().with_context(|| format!("`{key}` is {value}, not a count"))?;
    Ok(Some(count as usize))
}

/// In millionths.
fn time(key: &str, value: Option<Json>) -> Result<Option<i128>> {
    let (Some(value), Some(text)) = (value, text(value)) else { return Ok(None) };
    if let Ok(whole) = text.trim().parse::<i64>() {
        return Ok(Some(i128::from(whole) * 1_000_000));
    }
    let real = text.trim().parse::<f64>().ok().filter(|real| real.abs() < 1e19);
    let real = real.with_context(|| format!("`{key}` is {value}, not a time as a number"))?;
    Ok(Some(real.trunc() as i128 * 1_000_000 + (real.fract() * 1e6).round() as i128))
}

/// An empty string counts as absent, which is how a table's empty cell is often exported.
fn text(value: Option<Json<'_>>) -> Option<Cow<'_, str>> {
    value.map(Json::text).filter(|text| !text.is_empty())
}
