//! `plan`: hit ratios by size and policy, from the cache's own index.

mod chart;
mod packing;
mod report;
mod search;
mod targets;
mod workload;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use memra_cache::Eviction;

use crate::model_config::{ModelFlags, ModelSizes};
use crate::{Policy, progress, size, trace};
use packing::Stored;
use targets::{Question, Targets};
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
    /// How many times smaller packed state is on the host and on disk. The sizes that reach most hits
    /// always count it; --sizes and the table do only if it is given [default: 1.39 for a config
    /// with bf16 keys and values, or else 1].
    #[arg(long, value_name = "RATIO", value_parser = packing::parse_ratio)]
    packing: Option<f64>,
    /// The host memory in front of the disk, when finding the disk that reaches most hits
    /// [default: about the least that will do].
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    host_cache: Option<u64>,
    /// Do not search for the sizes that reach most hits, which plays the trace many times.
    #[arg(long, conflicts_with = "host_cache")]
    no_targets: bool,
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
    /// The sizes that the rows go by, if the model's are known.
    stored: Option<Stored>,
    prompt_tokens: u64,
    /// A capacity in pages, with a figure for each policy.
    rows: Vec<(usize, Vec<u64>)>,
    targets: Option<Targets>,
    /// For a chart whose targets count packing while its rows do not: the hits of each row's memory
    /// with packing, under the targets' policy.
    packed_hits: Vec<(usize, u64)>,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (model, page_tokens) = (options.model.read()?, options.page_tokens as usize);
    options.check(&model)?;
    model.introduce(options.json, out)?;
    if model.config.is_some()
        && packing::default_ratio(&model) == 1.0
        && options.packing > Some(1.0)
    {
        eprintln!(
            "memra-cache: warning: counting --packing, though the cache packs only bf16 keys and \
             values"
        );
    }
    let stored = Stored::new(&model, page_tokens, options.packing.unwrap_or(1.0));
    let requests = options.source.read()?;
    let workload = Workload::new(&requests, page_tokens, stored);
    let sizes = options.sizes.iter().map(|size| (size / workload.bytes(1)) as usize);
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
    let mut plan = Plan {
        options,
        model,
        stored,
        prompt_tokens: requests.iter().map(|request| request.len as u64).sum(),
        rows: capacities.into_iter().map(row).collect::<Result<_>>()?,
        targets: None,
        packed_hits: Vec::new(),
    };
    // The search takes far longer than the table, which need not wait for it.
    if !options.json {
        bar.suspend(|| plan.write_table(out))?;
    }
    if !options.no_targets {
        bar.set_message("finding the sizes that reach most hits (--no-targets skips this)");
        plan.find_targets(&requests)?;
    }
    bar.finish_and_clear();

    if options.json {
        plan.write_json(out)?
    } else {
        plan.write_conclusion(out)?
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&plan))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

impl Options {
    fn check(&self, model: &ModelSizes) -> Result<()> {
        for (flag, is_given) in [
            ("--sizes", !self.sizes.is_empty()),
            ("--checkpoint-bytes", model.state_bytes() > 0),
            ("--packing", self.packing.is_some()),
            ("--host-cache", self.host_cache.is_some()),
        ] {
            ensure!(
                !is_given || model.token_bytes.is_some(),
                "{flag} needs --model-config or --bytes-per-token"
            );
        }
        ensure!(
            self.pages.is_empty() || model.token_bytes != Some(0),
            "this model keeps only checkpoints, so give its capacities with --sizes, not --pages"
        );
        Ok(())
    }

    /// The cache's default policy, unless only others that a cache can run were asked for.
    fn target_policy(&self) -> (Policy, Eviction) {
        let first = self.policy.iter().find_map(|&policy| Some((policy, policy.eviction()?)));
        let other = first.filter(|_| !self.policy.contains(&Policy::Adaptive));
        other.unwrap_or((Policy::Adaptive, Eviction::Adaptive))
    }
}

impl Plan<'_> {
    /// The size of so many of the rows' pages, if a page's is known.
    fn bytes(&self, pages: usize) -> Option<u64> {
        self.stored.map(|stored| stored.page_bytes.saturating_mul(pages as u64))
    }

    /// Does nothing if the model's sizes are not known.
    fn find_targets(&mut self, requests: &[trace::Request]) -> Result<()> {
        let (options, page_tokens) = (self.options, self.options.page_tokens as usize);
        let ratio = options.packing.unwrap_or(packing::default_ratio(&self.model));
        let Some(stored) = Stored::new(&self.model, page_tokens, ratio) else { return Ok(()) };
        let workload = Workload::new(requests, page_tokens, Some(stored));
        let (policy, eviction) = options.target_policy();
        let differs = self.stored.is_some_and(|rows| !rows.has_sizes_of(stored));
        if differs && options.chart.is_some() {
            for &(pages, _) in &self.rows {
                let packed_pages = self.bytes(pages).unwrap_or(0) / stored.page_bytes;
                self.packed_hits.push((pages, workload.hit_tokens(packed_pages as usize, policy)?));
            }
        }
        let question =
            Question { workload, stored, policy, eviction, front_bytes: options.host_cache };
        self.targets = Some(question.answer()?);
        Ok(())
    }
}
