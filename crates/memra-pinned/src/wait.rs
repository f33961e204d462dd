//! Waiting for GPU work without burning a core.
//!
//! A stream writes a sequence number into pinned memory behind its work, and the host watches that
//! word. An event is the backstop: it turns a fault into an error and a lost write into a late
//! success.
//!
//! ```
//! use memra_core::Device;
//! use memra_pinned::wait::{Completions, Error, Ticket};
//!
//! let device = Device::cpu();
//! let (stream, completions) = (device.stream()?, Completions::new(&device)?);
//! // Queue work on `stream`, then:
//! let done = completions.after(&stream)?;
//! let ticket: Ticket<&str> = Ticket::new([done], |outcome| outcome.map(|()| "finished"));
//! assert_eq!(ticket.wait()?, "finished"); // or `ticket.poll()`, or `ticket.await`
//! # Ok::<(), Error>(())
//! ```
//!
//! | to wait | use |
//! |---|---|
//! | on this thread | [`Ticket::wait`], [`Ticket::wait_timeout`] |
//! | on this thread, asleep for most of a step | [`Ticket::wait_with`] and a [`Waiter`] |
//! | on any async executor | `.await`, [`Ticket::timeout`] |
//! | for several jobs, with no runtime | [`Executor`] |
//! | in an epoll or io_uring loop | [`ReadyFd`] |

mod completion;
mod driver;
mod error;
mod estimator;
mod executor;
#[cfg(target_os = "linux")]
mod fd;
mod line;
mod mailbox;
mod plan;
mod ticket;
mod waiter;
mod watcher;
mod word;

// The loom tests compile `mailbox` and `word` again beside a `sync` of their own.
use std::sync;

pub use completion::{Completion, Completions, Word};
pub use driver::Driver;
pub use error::Error;
pub use estimator::Estimator;
pub use executor::Executor;
#[cfg(target_os = "linux")]
pub use fd::ReadyFd;
pub use line::{Line, Slot};
pub use plan::{Clock, CompletionPort, Method, Outcome, Plan};
pub use ticket::Ticket;
pub use waiter::{SystemClock, Waiter};
pub use watcher::Watcher;
