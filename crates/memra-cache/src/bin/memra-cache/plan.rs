//! `plan`: hit ratios by size and policy, from the cache's own index.

mod chart;
mod targets;
mod workload;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::model_config::{ModelFlags, ModelSizes, charged_token_bytes};
use crate::{Policy, percent, progress, size, trace};
use targets::Targets;
use workload::Workload;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    source: trace::Source,
    /// Capacities in pages [default: from a few prompts' worth to room for everything].
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pages: Vec<u32>,
    /// Capacities in bytes, with --model-config or --bytes-per-token.
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = size::parse, conflicts_with = "pages")]
    sizes: Vec<u64>,
    #[command(flatten)]
    model: ModelFlags,
    /// Tokens in a page.
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    page_tokens: u32,
    /// The policies to compare.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "lru,adaptive,optimal")]
    policy: Vec<Policy>,
    /// Print one JSON object for each point instead of a table.
    #[arg(long)]
    json: bool,
    /// Draw hit ratio against memory in this SVG file.
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

/// Hit tokens for each capacity and policy.
struct Plan<'a> {
    options: &'a Options,
    model: ModelSizes,
    page_bytes: Option<u64>,
    prompt_tokens: u64,
    /// A capacity in pages, with a figure for each policy.
    rows: Vec<(usize, Vec<u64>)>,
    targets: Option<Targets>,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (model, page_tokens) = (options.model.read()?, options.page_tokens as usize);
    let page_bytes =
        model.token_bytes.map(|bytes| charged_token_bytes(bytes, page_tokens) * page_tokens as u64);
    ensure!(
        options.sizes.is_empty() || page_bytes.is_some(),
        "--sizes needs --model-config or --bytes-per-token"
    );
    ensure!(
        model.state_bytes() == 0 || page_bytes.is_some(),
        "--checkpoint-bytes needs --model-config or --bytes-per-token"
    );
    ensure!(
        options.pages.is_empty() || model.token_bytes != Some(0),
        "this model keeps only checkpoints, so give its capacities with --sizes, not --pages"
    );
    model.introduce(options.json, out)?;
    let requests = options.source.read()?;
    let workload = Workload::new(&requests, page_tokens, page_bytes, model.state_bytes());
    let sizes = options.sizes.iter().map(|size| (size / page_bytes.unwrap_or(1)) as usize);
    let mut capacities: Vec<usize> =
        options.pages.iter().map(|&pages| pages as usize).chain(sizes).collect();
    if capacities.is_empty() {
        capacities = workload.sweep()?;
    }

    let bar = progress(capacities.len() * options.policy.len(), "points");
    let row = |pages| {
        let hits = options
            .policy
            .iter()
            .map(|&policy| workload.hit_tokens(pages, policy).inspect(|_| bar.inc(1)));
        Ok((pages, hits.collect::<Result<_>>()?))
    };
    let rows: Vec<(usize, Vec<u64>)> = capacities.into_iter().map(row).collect::<Result<_>>()?;
    let shows_targets = page_bytes.is_some() && (!options.json || options.chart.is_some());
    let find_targets = |column: usize| {
        bar.set_message("finding the sizes that reach most hits");
        let known = rows.iter().map(|(pages, hits)| (*pages, hits[column])).collect();
        Targets::find(&workload, options.policy[column], known)
    };
    let targets = target_column(&options.policy).filter(|_| shows_targets).map(find_targets);
    let targets = targets.transpose()?;
    bar.finish_and_clear();

    let plan = Plan {
        options,
        model,
        page_bytes,
        prompt_tokens: requests.iter().map(|request| request.len as u64).sum(),
        rows,
        targets,
    };
    if options.json {
        plan.write_json(out)?
    } else {
        plan.write_table(out)?
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&plan))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// The cache's default policy if it was asked for, or else the first that a cache can run.
fn target_column(policies: &[Policy]) -> Option<usize> {
    let adaptive = policies.iter().position(|&policy| policy == Policy::Adaptive);
    adaptive.or_else(|| policies.iter().position(|policy| policy.eviction().is_some()))
}

impl Plan<'_> {
    /// The size of so many pages, if a page's is known.
    fn memory(&self, pages: usize) -> Option<String> {
        self.page_bytes.map(|bytes| size::bytes(bytes.saturating_mul(pages as u64)))
    }

    fn write_json(&self, out: &mut impl Write) -> Result<()> {
        for (column, policy) in self.options.policy.iter().enumerate() {
            for (pages, hits) in &self.rows {
                let point = json!({
                    "policy": policy.name(),
                    "pages": pages,
                    "prompt_tokens": self.prompt_tokens,
                    "hit_tokens": hits[column],
                    "bytes_per_token": self.model.token_bytes,
                    "state_bytes": self.model.state_bytes(),
                });
                writeln!(out, "{point}")?;
            }
        }
        Ok(())
    }

    fn write_table(&self, out: &mut impl Write) -> Result<()> {
        let (tokens, source, page_tokens) =
            (size::count(self.prompt_tokens), self.options.source.name(), self.options.page_tokens);
        writeln!(
            out,
            "Share of {tokens} prompt tokens hit, from {source}, in {page_tokens}-token pages\n"
        )?;
        let header =
            ["pages".to_owned()].into_iter().chain(self.page_bytes.map(|_| "memory".to_owned()));
        let mut lines = vec![
            header
                .chain(self.options.policy.iter().map(|policy| policy.name()))
                .collect::<Vec<_>>(),
        ];
        for (pages, hits) in &self.rows {
            let memory = self.memory(*pages);
            let shares =
                hits.iter().map(|&hit| format!("{:.2}%", percent(hit, self.prompt_tokens)));
            lines.push(
                [size::count(*pages as u64)].into_iter().chain(memory).chain(shares).collect(),
            );
        }
        for cells in lines {
            writeln!(
                out,
                "{}",
                cells.iter().map(|cell| format!("{cell:>12}")).collect::<String>()
            )?;
        }
        if self.model.state_bytes() > 0 && self.options.policy.contains(&Policy::Optimal) {
            writeln!(
                out,
                "\n`optimal` is a loose bound here: it has a free checkpoint at every page."
            )?;
        }
        self.write_targets(out)
    }

    fn write_targets(&self, out: &mut impl Write) -> Result<()> {
        let Some(Targets { policy, possible, sizes }) = &self.targets else { return Ok(()) };
        let share = percent(*possible, self.prompt_tokens);
        writeln!(out, "\nA cache that never evicts hits {share:.2}%.")?;
        for &(target, pages) in sizes {
            let (memory, policy) = (self.memory(pages).unwrap_or_default(), policy.name());
            writeln!(out, "{target}% of those hits take {memory} of host memory ({policy}).")?;
        }
        Ok(())
    }
}
