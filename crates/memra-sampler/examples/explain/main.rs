//! Shows what the sampler does with a row.
//!
//! Reads one JSON case a line from standard input, and prints for each either the tokens that can
//! be drawn, their probabilities and one draw, or the error:
//!
//! ```text
//! $ echo '{"logits": [1, 2, "-inf"], "top_p": 0.9}' | cargo run -p memra-sampler --example explain
//! {"ids":[0,1],"probs":[0.26894143,0.73105854],"token":1}
//! ```

mod case;

use std::io::{self, BufRead, Write};

use anyhow::Result;
use case::Case;
use memra_sampler::{CpuSampler, Row};
use serde::Serialize;

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Drawn { ids: Vec<usize>, probs: Vec<f32>, token: u32 },
    Refused { error: String },
}

fn main() -> Result<()> {
    let mut output = io::stdout().lock();
    for line in io::stdin().lock().split(b'\n') {
        let line = line?;
        if line.trim_ascii().is_empty() {
            continue;
        }
        let answer =
            explain(&line).unwrap_or_else(|error| Answer::Refused { error: error.to_string() });
        writeln!(output, "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(())
}

fn explain(line: &[u8]) -> Result<Answer> {
    let case = Case::parse(line)?;
    let (logits, request) = (case.logits()?, case.request()?);
    let mut sampler = CpuSampler::new(logits.len())?;
    let mask = case.mask(logits.len());
    let row = mask.as_ref().map_or(Row::from(&logits), |mask| Row::masked(&logits, mask));

    let token = sampler.peek(row, &request)?;
    let mut probabilities = vec![0.0; logits.len()];
    sampler.distribution(row, &request, &mut probabilities)?;
    let (ids, probs) = probabilities.into_iter().enumerate().filter(|&(_, p)| p > 0.0).unzip();
    Ok(Answer::Drawn { ids, probs, token })
}
