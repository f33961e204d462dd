use super::{Stats, Tier, TierStats};
use crate::Skipped;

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
        let mut text = String::new();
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
            family(&mut text, name, help, [(Vec::new(), value)]);
        }
        for (name, help, value) in TIER_METRICS {
            let samples = Tier::ALL
                .iter()
                .map(|&tier| (vec![("tier", tier.to_string())], value(self.tier(tier))));
            family(&mut text, name, help, samples);
        }
        let samples = [Tier::Disk, Tier::Remote].into_iter().flat_map(|tier| {
            let Skipped { behind, full, limit, failed } = self.tier(tier).skipped;
            [("behind", behind), ("full", full), ("limit", limit), ("failed", failed)].map(
                |(cause, count)| {
                    (vec![("tier", tier.to_string()), ("cause", cause.to_owned())], count)
                },
            )
        });
        family(&mut text, "skipped_total", "Stored entries that the tier did not get.", samples);
        let super::Refusals { full, quota, stale, unverified } = self.refusals;
        let causes =
            [("full", full), ("quota", quota), ("stale", stale), ("unverified", unverified)];
        let samples = causes.map(|(cause, count)| (vec![("cause", cause.to_owned())], count));
        family(&mut text, "refusals_total", "Stores refused, wholly or in part.", samples);
        let samples = self.tenants.iter().flat_map(|(tenant, tiers)| {
            tiers.iter().map(|(tier, &bytes)| {
                (vec![("tenant", tenant.clone()), ("tier", tier.to_string())], bytes)
            })
        });
        family(&mut text, "tenant_bytes", "Bytes charged to the tenant.", samples);
        let samples = self
            .running_blocks
            .iter()
            .map(|(tenant, &blocks)| (vec![("tenant", tenant.clone())], blocks));
        family(
            &mut text,
            "tenant_running_blocks",
            "Blocks that its requests keep in the pool.",
            samples,
        );
        text
    }
}

fn family(
    text: &mut String,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels, u64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    *text += &format!("# HELP memra_cache_{name} {help}\n# TYPE memra_cache_{name} {kind}\n");
    for (labels, value) in samples {
        let labels: Vec<_> =
            labels.iter().map(|(label, value)| format!("{label}=\"{}\"", escaped(value))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        *text += &format!("memra_cache_{name}{labels} {value}\n");
    }
}

fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
