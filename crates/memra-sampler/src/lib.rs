#![doc = include_str!("../README.md")]

mod arithmetic;
mod cpu;
mod device;
mod edit;
mod error;
mod logprobs;
mod request;
mod row;
mod settings;

pub use arithmetic::{ARITHMETIC, MAX_VOCABULARY};
pub use cpu::{CpuPath, CpuSampler, Verified};
pub use device::{Batch, Builder, Draw, Draws, Sampler};
pub use error::{Error, Result, RowError};
pub use half::{bf16, f16};
pub use logprobs::{Logprobs, MAX_LOGPROBS, Report};
pub use request::Request;
pub use row::Row;
pub use settings::Settings;

// So that one dependency is enough.
pub use {memra_core, memra_pinned, memra_tensor};

/// A draw in flight. Poll it, wait for it, `.await` it or drop it: the work goes on.
pub type Ticket<T> = memra_pinned::wait::Ticket<T, Error>;
