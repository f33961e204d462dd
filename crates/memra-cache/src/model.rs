//! Describes state: a model's layout, its checkpoints, whose state it is, and which of it a prompt
//! can use. Nothing here knows where state is kept.

mod checkpoint;
#[cfg(feature = "model-config")]
mod config;
mod hit;
mod key;
mod layout;
mod packed;
mod scope;

pub use checkpoint::{Checkpoint, Metadata, Value};
#[cfg(feature = "model-config")]
pub use config::{ConfigError, Heads, ModelConfig, ModelLayer, Recurrent};
pub(crate) use hit::{Choice, HitRules};
pub(crate) use key::{Key, OwnedKey, Prompt, Role};
#[cfg(any(feature = "kv-events", feature = "service"))]
pub(crate) use layout::DIGEST_WORDS;
pub use layout::{Attention, Layout, Plane};
pub(crate) use layout::{Kind, Segment, Shape};
pub(crate) use packed::{Packed, Packing};
pub use scope::{Binding, Model, Scope};
pub(crate) use scope::{CacheId, Generation, Owner, scope_name};
