//! Zero-copy exchange with NumPy, PyTorch, JAX and anything else that speaks DLPack.
//!
//! ```
//! use memra_core::Device;
//! use memra_tensor::dlpack::{Abi, Tensor};
//! use memra_tensor::{DType, Root};
//!
//! let root = Root::from_vec(vec![1.0f32, 2.0, 3.0, 4.0]);
//! let tensor = Tensor::new(root, |root| root.view(DType::F32, &[2, 2]))?;
//! let managed = tensor.export(&Device::cpu(), Abi::Versioned)?;
//!
//! // SAFETY: the tensor was just exported, and nothing else has it.
//! let tensor = unsafe { Tensor::import(&Device::cpu(), managed, Abi::Versioned)? };
//! assert_eq!(tensor.view().select(0, 1)?.as_slice::<f32>()?, [3.0, 4.0]);
//! # Ok::<(), memra_tensor::Error>(())
//! ```

mod export;
mod ffi;
mod import;

use std::ffi::CStr;
use std::sync::Arc;

use crate::layout::Layout;
use crate::{Error, Refused, Root, View, ViewMut};

/// A root with one view of it: what DLPack carries.
#[derive(Debug)]
pub struct Tensor {
    root: Root,
    layout: Layout,
    /// Whether the root may span bytes of a peer's that are not among the elements.
    has_foreign_gaps: bool,
}

/// Which of DLPack's two structs a pointer refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// `DLManagedTensorVersioned`, major version 1.
    Versioned,
    /// `DLManagedTensor`, which cannot say that memory is read-only.
    Legacy,
}

impl Abi {
    /// The name of a Python capsule that holds such a pointer.
    pub fn capsule_name(self) -> &'static CStr {
        match self {
            Self::Versioned => c"dltensor_versioned",
            Self::Legacy => c"dltensor",
        }
    }
}

impl Tensor {
    /// Joins `root` with the view of it that `choose` returns.
    pub fn new(
        root: Root,
        choose: impl FnOnce(&Root) -> Result<View<'_>, Error>,
    ) -> Result<Self, Refused<Root>> {
        let layout = choose(&root).and_then(|view| {
            if Arc::ptr_eq(view.storage, &root.storage) {
                return Ok(view.layout);
            }
            Err(Error::ForeignRoot { expected: root.id(), actual: view.root_id() })
        });
        match layout {
            Ok(layout) => Ok(Self { root, layout, has_foreign_gaps: false }),
            Err(error) => Err(Refused { error, owner: root }),
        }
    }

    /// The elements, to read.
    pub fn view(&self) -> View<'_> {
        self.root.view_of(self.layout.clone()).expect("the layout was checked against this root")
    }

    /// The elements, to write, unless they are read-only or overlap.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_>, Error> {
        ViewMut::new(self.view())
    }

    /// The root alone. Refused for an imported tensor whose elements overlap or have gaps, which
    /// may belong to someone else.
    pub fn into_root(self) -> Result<Root, Refused<Box<Self>>> {
        if self.has_foreign_gaps {
            return Err(Refused { error: Error::NotContiguous, owner: Box::new(self) });
        }
        Ok(self.root)
    }
}
