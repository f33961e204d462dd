//! The CPU sampler against candle's `LogitsProcessor`, on one core.

#[path = "../../../suite/src/harness.rs"]
mod harness;
#[path = "../../../suite/src/sampler/rows.rs"]
mod rows;

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use harness::{Bench, Figure, medians, seconds};
use memra_sampler::{CpuPath, CpuSampler, Request, Settings};
use rows::Kind;

const VOCABULARY: usize = 128_256;
/// One row of each steepness.
const ROWS: u64 = 5;
const DRAWS_A_ROW: usize = 8;

fn main() -> Result<()> {
    let bench = Bench::from_arguments();
    bench.on_cpu("sample-cpu", || {
        let (temperature, p, k) = (0.8, 0.9, 50);
        let plain = Settings::new().temperature(temperature as f32);
        let (top_p, theirs) = (plain.top_p(p as f32), Sampling::TopP { p, temperature });
        let fastest = CpuPath::fastest();
        for path in CpuPath::available().filter(|&path| path != fastest && path != CpuPath::Scalar)
        {
            let name = format!("sample-cpu/{path:?}").to_lowercase();
            bench.report(&name, compare(path, Kind::Zipf, top_p, theirs.clone())?);
        }
        for (name, kind, ours, theirs) in [
            ("flat", Kind::Flat, top_p, theirs.clone()),
            (
                "top-k-top-p",
                Kind::Zipf,
                top_p.top_k(k),
                Sampling::TopKThenTopP { k, p, temperature },
            ),
            ("temperature", Kind::Zipf, plain, Sampling::All { temperature }),
        ] {
            bench.report(&format!("sample-cpu/{name}"), compare(fastest, kind, ours, theirs)?);
        }
        compare(fastest, Kind::Zipf, top_p, theirs)
    });
    bench.finish()
}

/// The mean time of a draw in the median run. Each side is given its rows in its own form.
fn compare(path: CpuPath, kind: Kind, settings: Settings, sampling: Sampling) -> Result<Figure> {
    let mut rows = vec![vec![0.0; VOCABULARY]; ROWS as usize];
    (0..).zip(&mut rows).for_each(|(row, logits)| kind.fill(row, logits));
    let tensors = rows.iter().map(|row| Tensor::new(row.as_slice(), &Device::Cpu));
    let tensors = tensors.collect::<Result<Vec<_>, _>>()?;

    let (mut sampler, mut request) =
        (CpuSampler::with_path(VOCABULARY, path)?, Request::new(settings)?);
    let mut processor = LogitsProcessor::from_sampling(0, sampling);
    let (ours, theirs) = medians(
        7,
        || microseconds_a_draw(|row| Ok(sampler.sample(&rows[row], &mut request)?)),
        || microseconds_a_draw(|row| Ok(processor.sample(&tensors[row])?)),
    )?;
    Ok(Figure::cost(ours, theirs, "us"))
}

fn microseconds_a_draw(mut draw: impl FnMut(usize) -> Result<u32>) -> Result<f64> {
    let draws = ROWS as usize * DRAWS_A_ROW;
    let all = || (0..draws).map(|at| draw(at % ROWS as usize)).collect::<Result<Vec<_>>>();
    Ok(seconds(all)? * 1e6 / draws as f64)
}
