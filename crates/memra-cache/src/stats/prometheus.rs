use std::collections::HashSet;
use std::fmt::Display;

use super::{Stats, Tier, TierStats};
use crate::{Error, Histogram, Result, Skipped};

type Labels = Vec<(&'static str, String)>;
type TierMetric = (&'static str, &'static str, fn(&TierStats) -> u64);

const TIER_METRICS: [TierMetric; 10] = [
    ("hits_total", "Restores that took tokens from the tier.", |tier| tier.hits),
    ("hit_tokens_total", "Tokens restored and verified.", |tier| tier.hit_tokens),
    ("evictions_total", "Entries evicted to make room.", |tier| tier.evictions),
    ("errors_total", "Reads and writes that failed or timed out.", |tier| tier.errors),
    ("written_bytes_total", "Bytes written to a lower tier.", |tier| tier.written_bytes),
    ("entries", "Pages and checkpoints held.", |tier| tier.entries),
    ("capacity_bytes", "The size of the tier.", |tier| tier.capacity_bytes),
    ("used_bytes", "Bytes in use.", |tier| tier.used_bytes),
    ("plain_bytes", "The size of the entries before packing.", |tier| tier.plain_bytes),
    ("leased_bytes", "Bytes that cannot be evicted now.", |tier| tier.leased_bytes),
];

impl Stats {
    /// The figures in Prometheus's text format, each name starting with `memra_cache_`.
    pub fn to_prometheus(&self) -> String {
        self.text(&[])
    }

    /// Like [`to_prometheus`](Self::to_prometheus), with these names and values as labels of every
    /// sample. It refuses a name that Prometheus would, one given twice, and one that the cache uses.
    pub fn to_prometheus_with(&self, labels: &[(&str, &str)]) -> Result<String> {
        let mut taken = HashSet::from(["tier", "cause", "tenant", "le"]);
        for &(name, _) in labels {
            let is_a_word = name.starts_with(|first: char| !first.is_ascii_digit())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_a_word || name.starts_with("__") || !taken.insert(name) {
                return Err(Error::Configuration(format!(
                    "{name:?} cannot be the name of another label"
                )));
            }
        }
        Ok(self.text(labels))
    }

    fn text(&self, labels: &[(&str, &str)]) -> String {
        let mut text = Text { lines: String::new(), labels };
        for (name, help, value) in [
            ("lookups_total", "Lookups.", self.lookups),
            ("prompt_tokens_total", "Tokens looked up.", self.prompt_tokens),
            ("promotions_total", "Entries copied from the host to the device.", self.promotions),
            ("demotions_total", "Entries copied from the device to the host.", self.demotions),
            ("written_ahead_total", "Demotions made ahead of need.", self.written_ahead),
            (
                "stores_without_checkpoint_total",
                "Stores that lacked a needed checkpoint.",
                self.stores_without_checkpoint,
            ),
            ("checksum_failures_total", "Entries that failed their check.", self.checksum_failures),
        ] {
            text.family(name, help, [(Vec::new(), value)]);
        }
        for (name, help, value) in TIER_METRICS {
            let samples = Tier::ALL
                .iter()
                .map(|&tier| (vec![("tier", tier.to_string())], value(self.tier(tier))));
            text.family(name, help, samples);
        }
        let samples = [Tier::Disk, Tier::Remote].into_iter().flat_map(|tier| {
            let Skipped { behind, full, limit, failed } = self.tier(tier).skipped;
            [("behind", behind), ("full", full), ("limit", limit), ("failed", failed)].map(
                |(cause, count)| {
                    (vec![("tier", tier.to_string()), ("cause", cause.to_owned())], count)
                },
            )
        });
        text.family("skipped_total", "Stored entries that the tier did not get.", samples);
        let super::Refusals { full, quota, stale, unverified } = self.refusals;
        let causes =
            [("full", full), ("quota", quota), ("stale", stale), ("unverified", unverified)];
        let samples = causes.map(|(cause, count)| (vec![("cause", cause.to_owned())], count));
        text.family("refusals_total", "Stores refused, wholly or in part.", samples);
        let samples = self.tenants.iter().flat_map(|(tenant, tiers)| {
            tiers.iter().map(|(tier, &bytes)| {
                (vec![("tenant", tenant.clone()), ("tier", tier.to_string())], bytes)
            })
        });
        text.family("tenant_bytes", "Bytes charged to the tenant.", samples);
        let samples = self
            .running_blocks
            .iter()
            .map(|(tenant, &blocks)| (vec![("tenant", tenant.clone())], blocks));
        text.family("tenant_running_blocks", "Blocks that its requests keep in the pool.", samples);
        for (name, help, histogram) in [
            ("lookup_seconds", "How long lookups took.", &self.latency.lookup),
            ("load_seconds", "How long loads from a lower tier took.", &self.latency.load),
            ("restore_seconds", "How long restores took to verify.", &self.latency.restore),
            ("store_seconds", "How long stores took to show.", &self.latency.store),
        ] {
            text.histogram(name, help, histogram);
        }
        text.lines
    }
}

/// Prometheus text, with the labels that every sample has.
struct Text<'a> {
    lines: String,
    labels: &'a [(&'a str, &'a str)],
}

impl Text<'_> {
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        self.describe(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        samples.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.describe(name, help, "histogram");
        let buckets =
            histogram.buckets().map(|(bound, count)| (bound.as_secs_f64().to_string(), count));
        for (bound, count) in buckets.chain([("+Inf".to_owned(), histogram.count())]) {
            self.sample(&format!("{name}_bucket"), &[("le", bound)], count);
        }
        self.sample(&format!("{name}_sum"), &[], histogram.sum().as_secs_f64());
        self.sample(&format!("{name}_count"), &[], histogram.count());
    }

    fn describe(&mut self, name: &str, help: &str, kind: &str) {
        self.lines +=
            &format!("# HELP memra_cache_{name} {help}\n# TYPE memra_cache_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, own: &[(&str, String)], value: impl Display) {
        let labels =
            self.labels.iter().copied().chain(own.iter().map(|(label, value)| (*label, &**value)));
        let labels: Vec<_> =
            labels.map(|(label, value)| format!("{label}=\"{}\"", escaped(value))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.lines += &format!("memra_cache_{name}{labels} {value}\n");
    }
}

fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
