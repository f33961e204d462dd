use std::fmt;

use memra_cache::{Stats, Tier, TierStats};
use serde_json::{Map, Value, json};

use super::Options;
use super::batching::Scheduling;
use super::calls::Percentiles;
use super::planes::Kind;
use crate::percent;
use crate::size::{bytes, count};

pub(super) struct Report<'a> {
    pub(super) options: &'a Options,
    pub(super) kind: Kind,
    pub(super) device: String,
    pub(super) token_bytes: u64,
    pub(super) requests: u64,
    /// Those longer than a paged engine's pool.
    pub(super) cut_requests: u64,
    pub(super) prompt_tokens: u64,
    pub(super) hit_tokens: u64,
    pub(super) wrong_bytes: u64,
    pub(super) seconds: f64,
    pub(super) stats: Stats,
    pub(super) scheduling: Option<Scheduling>,
}

impl Report<'_> {
    pub(super) fn to_json(&self) -> Value {
        let by_tier = |figure: fn(&TierStats) -> u64| -> Map<String, Value> {
            Tier::ALL
                .iter()
                .map(|&tier| (tier.to_string(), figure(self.stats.tier(tier)).into()))
                .collect()
        };
        let mut report = json!({
            "device": self.device,
            "policy": self.options.policy.name(),
            "page_tokens": self.options.page_tokens,
            "bytes_per_token": self.token_bytes,
            "requests": self.requests,
            "cut_requests": self.cut_requests,
            "prompt_tokens": self.prompt_tokens,
            "hit_tokens": self.hit_tokens,
            "hit_tokens_by_tier": by_tier(|tier| tier.hit_tokens),
            "evictions_by_tier": by_tier(|tier| tier.evictions),
            "errors_by_tier": by_tier(|tier| tier.errors),
            "plain_bytes_by_tier": by_tier(|tier| tier.plain_bytes),
            "used_bytes_by_tier": by_tier(|tier| tier.used_bytes),
            "written_bytes_by_tier": by_tier(|tier| tier.written_bytes),
            "skipped_by_tier": by_tier(|tier| skipped(tier).iter().sum()),
            "promotions": self.stats.promotions,
            "demotions": self.stats.demotions,
            "checksum_failures": self.stats.checksum_failures,
            "wrong_bytes": self.wrong_bytes,
            "seconds": self.seconds,
        });
        if let Some(Scheduling { concurrency, preemptions, calls }) = &self.scheduling {
            report["concurrency"] = json!(concurrency);
            report["preemptions"] = json!(preemptions);
            report["scheduler_us"] =
                json!({ "p50": calls.p50, "p99": calls.p99, "max": calls.max });
        }
        report
    }
}

fn skipped(TierStats { skipped, .. }: &TierStats) -> [u64; 4] {
    [skipped.behind, skipped.full, skipped.limit, skipped.failed]
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { options, device, stats, seconds, .. } = self;
        let kind = format!("{:?} engine, {:?} model", options.engine, self.kind).to_lowercase();
        writeln!(
            f,
            "Replayed {} requests from {} on {device} in {seconds:.1} s",
            count(self.requests),
            options.source.name()
        )?;
        writeln!(
            f,
            "{kind}, {} a token, {}-token pages, {} eviction\n",
            bytes(self.token_bytes),
            options.page_tokens,
            options.policy.name()
        )?;
        let row = |f: &mut fmt::Formatter<'_>, cells: [&str; 5]| {
            let [name, size, tokens, share, evicted] = cells;
            writeln!(
                f,
                "{}",
                format!("  {name:<8}{size:>11}{tokens:>16}{share:>9}{evicted:>12}").trim_end()
            )
        };
        let share = |tokens| format!("{:.2}%", percent(tokens, self.prompt_tokens));
        row(f, ["tier", "size", "tokens hit", "share", "evictions"])?;
        for &tier in Tier::ALL {
            let figures = stats.tier(tier);
            if tier <= Tier::Host || *figures != Default::default() {
                let size = if tier == Tier::Remote {
                    String::new()
                } else {
                    bytes(figures.capacity_bytes)
                };
                row(
                    f,
                    [
                        &tier.to_string(),
                        &size,
                        &count(figures.hit_tokens),
                        &share(figures.hit_tokens),
                        &count(figures.evictions),
                    ],
                )?;
            }
        }
        row(f, ["all", "", &count(self.hit_tokens), &share(self.hit_tokens), ""])?;
        writeln!(
            f,
            "\n{} prompt tokens; {} restored and compared",
            count(self.prompt_tokens),
            bytes(self.hit_tokens * self.token_bytes)
        )?;
        let TierStats { plain_bytes, used_bytes, .. } = stats.host;
        if plain_bytes > used_bytes {
            writeln!(
                f,
                "The host tier holds {} packed in {}",
                bytes(plain_bytes),
                bytes(used_bytes)
            )?;
        }
        if let Some(Scheduling { concurrency, preemptions, calls }) = &self.scheduling {
            let Percentiles { p50, p99, max } = calls;
            writeln!(f, "{concurrency} requests in flight, {} preemptions", count(*preemptions))?;
            writeln!(
                f,
                "A cache call held the scheduler for {p50:.1} µs at the median, {p99:.1} at the 99th percentile and {max:.1} at most"
            )?;
        }
        if self.cut_requests > 0 {
            writeln!(
                f,
                "{} prompts were longer than the pool, and were cut to fit it",
                count(self.cut_requests)
            )?;
        }
        for (tier, figures) in [Tier::Disk, Tier::Remote].map(|tier| (tier, stats.tier(tier))) {
            if figures.written_bytes > 0 {
                writeln!(f, "{} were written to the {tier} tier", bytes(figures.written_bytes))?;
            }
            let causes = ["it was behind", "it was full", "of its write limit", "writes failed"];
            for (entries, cause) in
                skipped(figures).into_iter().zip(causes).filter(|&(entries, _)| entries > 0)
            {
                writeln!(f, "The {tier} tier skipped {} entries because {cause}", count(entries))?;
            }
        }
        for &tier in Tier::ALL.iter().filter(|&&tier| stats.tier(tier).errors > 0) {
            writeln!(
                f,
                "{} reads or writes of the {tier} tier failed",
                count(stats.tier(tier).errors)
            )?;
        }
        writeln!(
            f,
            "{} failed checks, {} wrong bytes",
            count(stats.checksum_failures),
            count(self.wrong_bytes)
        )
    }
}
