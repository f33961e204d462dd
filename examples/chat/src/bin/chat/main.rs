//! The command line.

mod demo;
mod session;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use memra_chat::{Config, Engine, Options, Processor, Text, Weights, model_folder};
use memra_sampler::{Request, Settings};
use session::Session;

/// A small Llama engine that keeps its state in Memra. With no prompt, it plays a demo.
#[derive(Parser)]
#[command(name = "chat")]
struct Arguments {
    /// A folder, or a model on the Hugging Face hub.
    #[arg(long, value_name = "DIR_OR_HUB_NAME", default_value = DEFAULT_MODEL)]
    model: String,
    /// Run seeded random weights in the shape of this config.json, in place of a model.
    #[arg(long, value_name = "CONFIG", conflicts_with = "model")]
    random_weights: Option<PathBuf>,
    /// Answer this and exit.
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Chat, a line at a time, until the input ends.
    #[arg(long, conflicts_with = "prompt")]
    interactive: bool,
    /// 0 is greedy.
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// The sampler's seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The longest reply [default: 256, or 32 in the demo].
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// The most tokens in a conversation [default: the model's, up to 4096].
    #[arg(long)]
    context: Option<usize>,
    /// Keep state in this folder, for later runs too.
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// Split the layers into this many pipeline stages.
    #[arg(long, default_value_t = 1)]
    stages: usize,
    /// Where to compute. `cuda` needs a build with `--features cuda`.
    #[arg(long, value_enum, default_value = "cpu")]
    device: Processor,
    /// Print one JSON object a reply.
    #[arg(long)]
    json: bool,
}

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut arguments: Arguments) -> Result<()> {
    if let Some(prompt) = &arguments.prompt {
        let mut session = open(&arguments)?;
        session.answer(&mut Vec::new(), prompt)?;
        return session.close();
    }
    if arguments.interactive {
        let mut session = open(&arguments)?;
        session.chat()?;
        return session.close();
    }
    // The demo starts cold, so its disk tier is a new folder.
    let parent = arguments.disk.take().unwrap_or_else(std::env::temp_dir);
    let folder = std::fs::create_dir_all(&parent)
        .and_then(|()| tempfile::tempdir_in(&parent))
        .with_context(|| format!("cannot write in {}", parent.display()))?;
    arguments.disk = Some(folder.path().to_owned());
    arguments.max_tokens.get_or_insert(32);
    demo::play(&mut open(&arguments)?)
}

fn open(arguments: &Arguments) -> Result<Session> {
    let settings = Settings::new().temperature(arguments.temperature).seed(arguments.seed);
    // Bad settings are refused before a download, not after it.
    Request::new(settings)?;
    let (weights, text) = if let Some(path) = &arguments.random_weights {
        let config = Config::read(path)?;
        let vocabulary = config.vocab_size;
        (Weights::random(config), Text::Numbers { vocabulary })
    } else {
        let folder = model_folder(&arguments.model)?;
        (Weights::read(&folder)?, Text::read(&folder)?)
    };
    let options = Options {
        processor: arguments.device,
        stages: arguments.stages,
        context: arguments.context.unwrap_or(weights.config.max_position_embeddings.min(4096)),
        disk: arguments.disk.clone(),
    };
    Ok(Session {
        engine: Engine::new(&weights, &options)?,
        text,
        settings,
        max_tokens: arguments.max_tokens.unwrap_or(256) as usize,
        json: arguments.json,
    })
}
