//! One cache for all the processes of a machine.
//!
//! An [`Owner`] has the index and the host, disk and remote tiers, and needs no GPU. An engine's
//! [`Scheduler`] looks each prompt up once, and passes a [`Job`] of 16 bytes to its ranks. Each
//! [`Rank`] copies its own planes between its GPU and the owner's memory, which it has mapped and
//! pinned. Only control messages cross the socket.
//!
//! Only the owner's user may connect, and **every client is trusted with every tenant's bytes**.
//!
//! Any process may die. The others then see misses and errors, and clients reconnect by themselves.
//!
//! ```
//! use std::time::Duration;
//!
//! use memra_cache::service::{Owner, Rank, Scheduler};
//! use memra_cache::{Layout, Model, Plane, State};
//! use memra_core::{DType, Device};
//! use memra_tensor::Root;
//!
//! # let folder = tempfile::tempdir()?;
//! # let (socket, wait) = (folder.path().join("memra.sock"), Duration::from_secs(5));
//! let gpu = Device::cpu();
//! let layout = Layout::new(16, [Plane::rows("kv", &gpu, DType::BF16, 128)])?;
//! let owner = Owner::builder(&socket, 64 << 20).start()?; // or run `memra-cache serve`
//!
//! // In the scheduler's process:
//! let scheduler = Scheduler::connect(&socket, &layout, wait)?;
//! let scope = scheduler.scope(Model::new("llama").with_fingerprint("sha256:9f2c"))?;
//! let prompt: Vec<u32> = (0..40).collect();
//! let (job, stored) = scheduler.lookup(&scope, &prompt)?.store(&prompt)?;
//! let job = job.expect("the prompt is new");
//!
//! // In each rank's, once the prefill is queued:
//! let rank = Rank::connect(&socket, &layout, 0, wait)?;
//! let (stream, mut kv) = (gpu.stream()?, Root::alloc(&gpu, 48 * 256)?);
//! let mut state = State::new(&layout);
//! state.bind(0, kv.view_mut(DType::BF16, &[48, 128])?)?;
//! rank.store(job, &state, &stream)?;
//! assert_eq!(stored.wait()?.tokens(), 32);
//!
//! // A later request, of this replica or another:
//! let (job, _) = scheduler.lookup(&scope, &prompt)?.restore(0)?;
//! assert_eq!(rank.restore(job, &state, &stream)?.wait()?.tokens(), 32);
//! # owner.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod client;
mod owner;
mod protocol;

pub use client::{Admin, Lease, Pending, Rank, Scheduler};
pub use owner::{Owner, OwnerBuilder};
pub use protocol::Job;
