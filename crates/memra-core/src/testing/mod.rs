//! Finding ordering bugs and exercising failures without a GPU.
//!
//! This module is outside the stable API: to use it, depend on an exact version.
//!
//! ```
//! memra_core::testing::on_every_backend! {
//!     fn an_event_completes_with_its_stream(rig) {
//!         let stream = rig.device().stream().unwrap();
//!         let event = stream.record().unwrap();
//!         stream.synchronize().unwrap();
//!         assert!(event.is_complete().unwrap());
//!     }
//! }
//! # fn main() {}
//! ```

mod allocator;
mod faults;
mod rig;
mod simulator;

#[doc(hidden)]
pub use allocator::CountingAllocator;
pub(crate) use faults::Faults;
pub use faults::{Crossing, Fault};
pub use rig::Rig;
pub(crate) use simulator::Mark;
pub use simulator::Simulator;

#[doc(inline)]
pub use crate::{__on_every_backend as on_every_backend, __on_every_pair as on_every_pair};
