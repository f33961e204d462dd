#![doc = include_str!("../README.md")]

mod arithmetic;
mod cpu;
mod device;
mod drafts;
mod dry;
mod edit;
mod error;
mod logprobs;
mod request;
mod row;
mod rules;
mod score;
mod sequences;
mod settings;

pub use arithmetic::{ARITHMETIC, MAX_VOCABULARY};
pub use cpu::{CpuPath, CpuSampler, Verified};
pub use device::{
    Batch, Builder, Draw, Draws, MAX_SCORED, RowScores, Sampler, Scorer, ScorerBuilder, Scores,
    Scoring,
};
pub use drafts::Drafts;
pub use dry::MAX_REPEAT;
pub use error::{Error, Result, RowError};
pub use half::{bf16, f16};
pub use logprobs::{Logprobs, MAX_LOGPROBS, Report};
pub use request::Request;
pub use row::Row;
pub use score::Score;
pub use sequences::MAX_SEQUENCE;
pub use settings::{Acceptance, Settings};

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};

/// A draw or a scoring in flight. Poll it, wait for it, `.await` it or drop it: the work goes on.
pub type Ticket<T> = memra_pinned::wait::Ticket<T, Error>;
