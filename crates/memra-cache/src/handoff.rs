//! Passing the warm set to another process, through any stream of bytes.

mod export;
mod import;

pub use export::{Export, Exported};
pub use import::{Import, Imported, Skip};
