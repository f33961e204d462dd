//! `plan`: hit ratios by size and policy, from the cache's own index.

mod chart;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use memra_cache::{Eviction, Planner};
use serde_json::json;

use crate::model_config::TokenSize;
use crate::trace::{self, Request};
use crate::{Policy, percent, progress, size};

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
    token_size: TokenSize,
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
    page_bytes: Option<u64>,
    prompt_tokens: u64,
    /// A capacity in pages, with a figure for each policy.
    rows: Vec<(usize, Vec<u64>)>,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let page_bytes =
        options.token_size.bytes()?.map(|bytes| bytes * u64::from(options.page_tokens));
    ensure!(
        options.sizes.is_empty() || page_bytes.is_some(),
        "--sizes needs --model-config or --bytes-per-token"
    );
    let requests = options.source.read()?;
    let workload = Workload::new(&requests, options.page_tokens as usize);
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
    let rows = capacities.into_iter().map(row).collect::<Result<_>>()?;
    bar.finish_and_clear();

    let plan = Plan {
        options,
        page_bytes,
        prompt_tokens: requests.iter().map(|request| request.len as u64).sum(),
        rows,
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

impl Plan<'_> {
    fn write_json(&self, out: &mut impl Write) -> Result<()> {
        for (column, policy) in self.options.policy.iter().enumerate() {
            for (pages, hits) in &self.rows {
                let point = json!({"policy": policy.name(), "pages": pages, "prompt_tokens": self.prompt_tokens, "hit_tokens": hits[column]});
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
            let memory =
                self.page_bytes.map(|bytes| size::bytes(bytes.saturating_mul(*pages as u64)));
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
        Ok(())
    }
}

/// The requests, with one token standing for each `step` that always go together.
struct Workload<'a> {
    requests: &'a [Request],
    step: usize,
    page_tokens: usize,
}

impl<'a> Workload<'a> {
    fn new(requests: &'a [Request], page_tokens: usize) -> Self {
        // A grain is a power of two.
        let step = requests
            .first()
            .map_or(1, |request| request.grain)
            .min(1 << page_tokens.trailing_zeros());
        Self { requests, step, page_tokens }
    }

    fn hit_tokens(&self, pages: usize, policy: Policy) -> Result<u64> {
        let page = self.page_tokens / self.step;
        let mut planner = match policy.eviction() {
            Some(eviction) => Planner::new(pages, page, eviction)?,
            None => Planner::optimal(
                pages,
                page,
                self.requests.iter().map(|request| (&*request.tenant, request.tokens(self.step))),
            )?,
        };
        // As in the cache, a wholly cached prompt still has its last token to compute.
        let hits = self
            .requests
            .iter()
            .map(|request| self.play(&mut planner, request).min(request.len.saturating_sub(1)));
        Ok(hits.map(|tokens| tokens as u64).sum())
    }

    fn play(&self, planner: &mut Planner, request: &Request) -> usize {
        planner.request(
            &request.tenant,
            &request.tokens(self.step),
            request.reply_tokens,
            request.arrival,
        ) * self.step
    }

    /// Powers of two, up to room for every distinct page.
    fn sweep(&self) -> Result<Vec<usize>> {
        let mut unbounded = Planner::new(usize::MAX, self.page_tokens / self.step, Eviction::Lru)?;
        let new_pages = |request: &Request| {
            (request.len - self.play(&mut unbounded, request)) / self.page_tokens
        };
        let everything = self.requests.iter().map(new_pages).sum::<usize>().next_power_of_two();
        Ok((0..9).rev().map(|halvings| everything >> halvings).filter(|&pages| pages > 0).collect())
    }
}
