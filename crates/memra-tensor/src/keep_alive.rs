use std::fmt;
use std::sync::Arc;

use memra_core::Event;

use crate::storage::Storage;
use crate::{ProviderKind, RootId, Span};

/// Keeps a root's memory allocated for work in flight. It can neither read nor write it.
///
/// Cloning does not allocate. Dropping the last handle of a root that is gone waits for the root's
/// fences, then frees the memory.
#[derive(Clone)]
pub struct KeepAlive(pub(crate) Arc<Storage>);

impl KeepAlive {
    /// Tells the root that queued work uses its memory until `event`.
    ///
    /// Host access, export and the final drop then wait for `event`, whatever becomes of this
    /// handle. So an asynchronous call can take a borrowed view: it queues its work, records an
    /// event, and fences before it returns.
    ///
    /// A fence never shortens the wait for an earlier one, and does not order one stream after
    /// another.
    pub fn fence(&self, event: &Event) {
        self.0.fences.add(event);
    }

    /// The root's identity.
    pub fn root_id(&self) -> RootId {
        self.0.extent.root_id()
    }

    /// All of the root's bytes.
    pub fn extent(&self) -> Span {
        self.0.extent
    }

    /// Who supplied the memory.
    pub fn provider_kind(&self) -> ProviderKind {
        self.0.description.kind
    }
}

impl fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("KeepAlive", f)
    }
}
