use std::any::Any;
use std::fmt;
use std::sync::Arc;

use memra_core::{Event, Stream};
use parking_lot::Mutex;

use crate::fence::Fences;
use crate::{Description, Error, Provider, ProviderKind, RootId, Span};

/// Keeps a root's memory allocated for work in flight. It can neither read nor write it.
///
/// Cloning does not allocate. Dropping the last handle of a root that is gone waits for the root's
/// fences, then frees the memory.
#[derive(Clone)]
pub struct KeepAlive(pub(crate) Arc<Storage>);

impl KeepAlive {
    /// Tells the root that work on `stream` uses its memory until `event`.
    ///
    /// Host access, export and the final drop then wait for `event`, whatever becomes of this
    /// handle. So an asynchronous call can take a borrowed view: it queues its work, records an
    /// event, and fences before it returns.
    ///
    /// A fence never shortens the wait for an earlier one, and does not order one stream after
    /// another.
    pub fn fence(&self, stream: &Stream, event: &Event) {
        self.0.fences.add(stream, event);
    }

    /// The root's identity.
    pub fn id(&self) -> RootId {
        self.0.extent.root()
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

/// Takes a dying root's vector.
pub(crate) type Recycle = Box<dyn FnOnce(&mut dyn Any) + Send>;

/// What a root shares with its keep-alive handles.
pub(crate) struct Storage {
    pub(crate) extent: Span,
    pub(crate) description: Description,
    pub(crate) fences: Fences,
    /// `None` only once it has been given back or dropped.
    pub(crate) provider: Option<Box<dyn Provider>>,
    pub(crate) provider_name: &'static str,
    pub(crate) recycle: Mutex<Option<Recycle>>,
}

impl Storage {
    pub(crate) fn provider(&self) -> &dyn Provider {
        self.provider.as_deref().expect("a live root has its provider")
    }

    pub(crate) fn unsupported(&self, operation: &'static str) -> Error {
        Error::Unsupported { operation, provider: self.description.kind }
    }

    pub(crate) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("provider", &format_args!("{} ({})", self.description.kind, self.provider_name))
            .field("id", &format_args!("{}", self.extent.root()))
            .field("bytes", &self.extent.len())
            .field("dtype", &self.description.dtype)
            .finish_non_exhaustive()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let Some(mut provider) = self.provider.take() else { return };
        if self.fences.wait().is_err() {
            // The device may still write the memory, so nobody else can ever have it.
            return std::mem::forget(provider);
        }
        if let Some(recycle) = self.recycle.get_mut().take()
            && let Some(vec) = provider.vec_mut()
        {
            recycle(vec);
        }
    }
}
