//! A small Llama-family engine on candle that keeps its state in Memra.
//!
//! `glue.rs` lets Memra use candle's memory and stream. `engine.rs` calls the cache and the
//! sampler, and `pipeline.rs` the transport. The other files know nothing of Memra.

mod config;
mod engine;
mod glue;
mod hub;
mod llama;
mod pipeline;
mod text;
mod weights;

pub use config::Config;
pub use engine::{Engine, Options, Reply};
pub use glue::Processor;
pub use hub::model_folder;
pub use text::{Message, Text};
pub use weights::Weights;
