use std::any::Any;
use std::fmt;

use parking_lot::Mutex;

use crate::fence::Fences;
use crate::{Description, Error, Provider, Span};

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
            .field("id", &format_args!("{}", self.extent.root_id()))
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
