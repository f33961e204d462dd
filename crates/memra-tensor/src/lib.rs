#![doc = include_str!("../README.md")]

mod access;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod element;
mod error;
mod fence;
mod host;
mod identity;
mod keep_alive;
mod layout;
mod provider;
mod root;
mod span;
mod storage;
mod transfer;
mod view;
mod view_mut;

pub use access::{Access, AccessRequest, CheckedRequest};
pub use element::{Element, F8E4M3, F8E5M2};
pub use error::{Error, Refused, Result};
pub use half::{bf16, f16};
pub use host::Recycler;
pub use identity::{AllocationId, Domain, RootId};
pub use keep_alive::KeepAlive;
pub use layout::MAX_RANK;
pub use memra_core::DType;
#[cfg(feature = "num-complex-0-4")]
pub use num_complex::{Complex32, Complex64};
#[cfg(feature = "cudarc-0-19")]
pub use provider::cudarc::OwnedCudaSlice;
pub use provider::{Description, HostAccess, Provider, ProviderKind};
pub use root::Root;
pub use span::Span;
pub use view::View;
pub use view_mut::ViewMut;

// So that one dependency is enough.
pub use memra_core;
