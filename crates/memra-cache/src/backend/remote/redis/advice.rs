//! Whether a server evicts in a way that leaves its values usable.

use std::time::Instant;

use redis::{RedisResult, cmd};

use super::link::{Link, text};

/// The server evicts the worst of a sample of keys, so about one key in this many is at risk.
const LEAST_SAMPLES: u32 = 16;

/// `None` if the settings suit, or if the server withholds them.
pub(super) fn ask(link: &mut Link, deadline: Instant) -> RedisResult<Option<String>> {
    let info = link.ask_seed(cmd("INFO").arg("memory"), deadline)?;
    let field = |name| text(&info)?.lines().find_map(|line| line.strip_prefix(name));
    let fault = match (field("maxmemory:"), field("maxmemory_policy:")) {
        (None, _) | (_, None) => return Ok(None),
        (Some("0"), _) => "has no `maxmemory`, so it will grow until values expire".to_owned(),
        (_, Some("noeviction")) => {
            "has `noeviction`, so once full it refuses stores and purges".to_owned()
        }
        (_, Some("volatile-ttl")) => {
            let answer =
                link.ask_seed(cmd("CONFIG").arg("GET").arg("maxmemory-samples"), deadline)?;
            let mut pairs = answer.as_map_iter().into_iter().flatten();
            match pairs.find_map(|(_, samples)| text(samples)?.parse::<u32>().ok()) {
                Some(samples @ ..LEAST_SAMPLES) => {
                    format!(
                        "samples only {samples} keys, so once full it loses the middles of some prompts"
                    )
                }
                _ => return Ok(None),
            }
        }
        (_, Some(policy)) => {
            format!("has `{}`, so once full it loses the middles of prompts", policy.escape_debug())
        }
    };
    Ok(Some(format!(
        "the remote store {fault}: set `maxmemory`, `maxmemory-policy volatile-ttl` and `maxmemory-samples 32`"
    )))
}
