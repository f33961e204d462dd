//! Rows into requests, with each later turn of a session joined to its history.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use sha2::{Digest, Sha256};

use super::parse::{Names, Row};
use super::{MAX_TOKENS, Prompt, Reading, Request, block_size, common_divisor};

/// A session as its last turn left it.
struct History {
    prompt: usize,
    /// With the last reply.
    len: usize,
    names: Names,
}

/// One request for each entry of `order`.
pub(super) fn requests(
    mut rows: Vec<Row>,
    order: &[(usize, Duration)],
    reading: &Reading,
    notes: &mut Vec<String>,
) -> Result<Vec<Request>> {
    let sizes: HashSet<usize> =
        rows.iter().filter(|row| !row.ids.is_empty()).filter_map(|row| row.block_tokens).collect();
    let common_size = sizes.iter().copied().reduce(common_divisor).unwrap_or(block_size::USUAL);
    let (prompts, prompt_of_request) = join_turns(&mut rows, order, common_size, notes)?;
    let mut turns = vec![0usize; prompts.len()];
    prompt_of_request.iter().for_each(|&prompt| turns[prompt] += 1);
    let prompts: Vec<_> = prompts.into_iter().map(Arc::new).collect();

    let request = |(number, (&(index, arrival), prompt)): (usize, (_, usize))| {
        let grain = if turns[prompt] > 1 { 1 } else { prompts[prompt].block_tokens };
        let (row, prompt): (&Row, _) = (&rows[index], prompts[prompt].clone());
        let stated = || row.names.tenant.as_deref().unwrap_or_default().to_owned();
        let tenant = reading.tenant(number).unwrap_or_else(stated);
        // Equal ids for blocks of different sizes are not equal tokens.
        let block_tokens = (sizes.len() > 1).then_some(prompt.block_tokens);
        let tenant = scope(tenant, &row.names, block_tokens);
        Request { arrival, tenant, reply_tokens: row.reply_tokens, len: row.len, prompt, grain }
    };
    Ok(order.iter().zip(prompt_of_request).enumerate().map(request).collect())
}

/// Gives each later turn its whole length and its session's names. Returns the prompts, and the
/// index of one for each entry of `order`. A row with no ids gets blocks of `common_size`.
fn join_turns(
    rows: &mut [Row],
    order: &[(usize, Duration)],
    common_size: usize,
    notes: &mut Vec<String>,
) -> Result<(Vec<Prompt>, Vec<usize>)> {
    let mut own_ids = unused_ids(rows);
    let mut histories = HashMap::<u32, History>::default();
    let (mut prompts, mut prompt_of_request) = (Vec::<Prompt>::new(), Vec::new());
    let (mut without_ids, mut first_repeat) = (0, None);
    for &(index, _) in order {
        let row = &mut rows[index];
        let ids = mem::take(&mut row.ids);
        let block_tokens = row.block_tokens.filter(|_| !ids.is_empty()).unwrap_or(common_size);
        let history = row.delay_ns.and(row.session).and_then(|session| histories.get(&session));
        let prompt = if let Some(history) = history {
            let prompt = &mut prompts[history.prompt];
            let len = history.len.saturating_add(row.len);
            ensure!(
                len <= MAX_TOKENS,
                "line {}: with its session's history, a prompt of {len} tokens is over the limit \
                 of {MAX_TOKENS}",
                row.line
            );
            if prompt.is_repeated_by(&ids) {
                first_repeat.get_or_insert(row.line);
            }
            prompt.append(history.len, &ids, block_tokens, row.len);
            row.len = len;
            inherit(&mut row.names, &history.names);
            history.prompt
        } else {
            without_ids += usize::from(ids.is_empty() && row.len > 0);
            prompts.push(Prompt::new(ids, block_tokens, row.len, own_ids.next().unwrap_or(0)));
            prompts.len() - 1
        };
        prompt_of_request.push(prompt);
        if let Some(session) = row.session {
            let len = row.len.saturating_add(row.reply_tokens);
            histories.insert(session, History { prompt, len, names: row.names.clone() });
        }
    }
    if without_ids > 0 {
        notes.push(format!(
            "no `hash_ids` or token ids in {without_ids} of {} rows: assuming that those share \
             nothing with earlier rows",
            rows.len()
        ));
    }
    if let Some(line) = first_repeat {
        notes.push(format!(
            "line {line} repeats its session's first ids, but its `delay` marks it as only new \
             input; if rows hold whole prompts, give them a `timestamp` instead"
        ));
    }
    Ok((prompts, prompt_of_request))
}

/// Token values that are in no row. Real ids are nearly always small, and `replay` takes the very
/// largest for the replies that it decodes.
fn unused_ids(rows: &[Row]) -> impl Iterator<Item = u32> + use<> {
    let ids = rows.iter().flat_map(|row| &row.ids).copied();
    let taken: HashSet<u32> = ids.filter(|&id| id >= 1 << 31).collect();
    (1 << 31..=u32::MAX).filter(move |id| !taken.contains(id))
}

fn inherit(names: &mut Names, earlier: &Names) {
    names.tenant = names.tenant.take().or_else(|| earlier.tenant.clone());
    names.model = names.model.take().or_else(|| earlier.model.clone());
    names.salt = names.salt.take().or_else(|| earlier.salt.clone());
}

/// One name for everything that keeps requests apart. A digest fits in a scope's field, however
/// long the parts are.
fn scope(tenant: String, names: &Names, block_tokens: Option<usize>) -> String {
    if names.model.is_none() && names.salt.is_none() && block_tokens.is_none() {
        return tenant;
    }
    let parts = (tenant, names.model.as_deref(), names.salt.as_deref(), block_tokens);
    format!("{:x}", Sha256::digest(serde_json::json!(parts).to_string()))
}
